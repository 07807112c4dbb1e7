//! The metrics that count events, since this operator began to lead.

use std::time::Duration;

use pbs_syntax::RunId;
use prometheus_client::metrics::{counter::Counter, family::Family, histogram::Histogram};

use super::Overview;
use crate::state::{
    job::{Ending, Job},
    runs::Run,
};

const WAITS: [f64; 10] =
    [1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 604_800.0];
const LAUNCHES: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];
const STEPS: [f64; 6] = [0.0001, 0.001, 0.01, 0.1, 1.0, 10.0];

type Labels<const N: usize> = [(&'static str, String); N];

/// A clone counts along with the original.
#[derive(Clone)]
pub struct Tallies {
    pub waits: Family<Labels<1>, Histogram>,
    pub launches: Histogram,
    pub endings: Family<Labels<2>, Counter>,
    pub steps: Histogram,
}

impl Default for Tallies {
    fn default() -> Self {
        Self {
            waits: Family::new_with_constructor(|| Histogram::new(WAITS)),
            launches: Histogram::new(LAUNCHES),
            endings: Family::default(),
            steps: Histogram::new(STEPS),
        }
    }
}

fn queue_of(job: &Job) -> (&'static str, String) {
    ("queue", job.queue.clone().unwrap_or_default())
}

impl Overview {
    /// A run is stored, and on its way to its nodes.
    pub(in crate::state) fn run_launched(&mut self, job: &Job, id: RunId, instant: Duration) {
        let Some(run) = job.runs.get(&id.attempt) else { return };
        let wait = run.status.started_at.duration_since(job.eligible_at.unwrap_or(job.created_at));
        self.tallies.waits.get_or_create(&[queue_of(job)]).observe(wait.as_secs_f64().max(0.0));
        self.launching.insert(id, instant);
    }

    /// A run's script has started.
    pub(in crate::state) fn run_began(&mut self, id: RunId, instant: Duration) {
        if let Some(since) = self.launching.remove(&id) {
            self.tallies.launches.observe(instant.saturating_sub(since).as_secs_f64());
        }
    }

    /// A run is over on all its nodes. `ending` is `None` if it is queued again.
    pub(in crate::state) fn run_ended(&mut self, job: &Job, run: &Run, ending: Option<&Ending>) {
        self.launching.remove(&RunId { job: job.key.uid, attempt: run.status.attempt });
        let reason =
            ending.map_or("Requeued".into(), |ending| format!("{:?}", ending.remark.reason));
        self.tallies.endings.get_or_create(&[queue_of(job), ("reason", reason)]).inc();
    }
}
