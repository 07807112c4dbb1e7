//! What a set of records adds up to.

use std::collections::BTreeMap;

use pbs_protocol::{Record, Used};

use super::sheet::{Cell, Row};

#[derive(Default)]
pub struct Figures {
    jobs: u64,
    failed: u64,
    cancelled: u64,
    requeues: u64,
    used: Used,
    core_seconds: f64,
    gpu_seconds: f64,
    /// Peak over request, in jobs that named their memory, weighted by their time.
    memory: Ratio,
    wait: Ratio,
    cores: Ratio,
    /// By how much the running jobs and their cores change at each second.
    changes: BTreeMap<i64, (i64, i64)>,
    /// The most of either in one record, for jobs so short that their two changes cancel out.
    largest: (i64, i64),
}

#[derive(Default, Clone, Copy)]
struct Ratio(f64, f64);

impl Ratio {
    fn add(&mut self, above: f64, below: f64) {
        *self = Self(self.0 + above, self.1 + below);
    }

    fn value(self) -> Option<f64> {
        (self.1 > 0.0).then(|| self.0 / self.1)
    }
}

/// How many jobs or elements the record says have run. A summary leaves that open for cancelled ones.
pub fn runs_in(record: &Record) -> u64 {
    let runs = record.array.map_or(1, |tally| (tally.succeeded + tally.failed).max(1));
    record.head.started_at.map_or(0, |_| runs)
}

impl Figures {
    pub fn add(&mut self, record: &Record) {
        let Record { head, close, used, .. } = record;
        let tally = record.tally();
        self.jobs += tally.total();
        self.failed += tally.failed;
        self.cancelled += tally.cancelled;
        self.requeues += u64::from(close.requeued);
        self.used = self.used.then(*used);
        let Some(started_at) = head.started_at else { return };

        let (walltime, runs) = (used.walltime as f64, runs_in(record));
        self.core_seconds += walltime * head.cores as f64;
        self.gpu_seconds += walltime * head.gpus as f64;
        if let Some(requested) = head.requested_memory.filter(|_| used.peak_memory > 0) {
            let weight = walltime.max(1.0);
            self.memory.add(used.peak_memory as f64 * weight, requested as f64 * weight);
        }
        if !close.requeued {
            self.wait.add(record.wait().unwrap_or(0) as f64, 1.0);
            self.cores.add(head.cores as f64 * runs as f64, runs as f64);
        }

        // Of a whole array, only how many elements ran at once on average is known.
        let (start, end) = (started_at.as_second(), close.ended_at.as_second());
        let jobs = used.walltime.div_ceil((end - start).max(1) as u64).clamp(1, runs) as i64;
        let cores = jobs.saturating_mul(head.cores as i64);
        self.largest = (self.largest.0.max(jobs), self.largest.1.max(cores));
        for (second, sign) in [(start, 1), (end, -1)] {
            let change = self.changes.entry(second).or_default();
            *change = (change.0 + sign * jobs, change.1 + sign * cores);
        }
    }

    fn peaks(&self) -> (i64, i64) {
        let (mut now, mut peak) = ((0, 0), self.largest);
        for (jobs, cores) in self.changes.values() {
            now = (now.0 + jobs, now.1 + cores);
            peak = (peak.0.max(now.0), peak.1.max(now.1));
        }
        peak
    }

    pub fn usage(&self) -> Row {
        let hours = |seconds: f64| Cell::Real(Some(seconds / 3600.0));
        let cpu_seconds = self.used.cpu_time as f64;
        vec![
            ("jobs", self.jobs.into()),
            ("failed", self.failed.into()),
            ("cancelled", self.cancelled.into()),
            ("requeues", self.requeues.into()),
            ("core_hours", hours(self.core_seconds)),
            ("cpu_hours", hours(cpu_seconds)),
            ("gpu_hours", hours(self.gpu_seconds)),
            ("cpu_efficiency", Cell::Share(Ratio(cpu_seconds, self.core_seconds).value())),
            ("memory_efficiency", Cell::Share(self.memory.value())),
            ("mean_wait", Cell::Seconds(self.wait.value().map(|seconds| seconds.round() as u64))),
        ]
    }

    /// The figures that a cluster is sized by.
    pub fn sizing(&self) -> Row {
        let ((jobs, cores), Used { bytes_read, bytes_written, .. }) = (self.peaks(), self.used);
        vec![
            ("mean_cores_per_job", Cell::Real(self.cores.value())),
            ("peak_concurrent_jobs", (jobs as u64).into()),
            ("peak_cores", (cores as u64).into()),
            ("bytes_read", Cell::Bytes(Some(bytes_read))),
            ("bytes_written", Cell::Bytes(Some(bytes_written))),
            (
                "read_write_ratio",
                Cell::Real(Ratio(bytes_read as f64, bytes_written as f64).value()),
            ),
        ]
    }
}
