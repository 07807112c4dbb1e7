//! Records in the Standard Workload Format, which `kube-pbs simulate` replays.

use std::{
    collections::HashMap,
    io::{self, Write},
    iter,
};

use pbs_protocol::Record;
use pbs_syntax::Size;

use super::figures::runs_in;

#[derive(Default)]
pub struct Trace {
    /// When each was submitted, and its fields from the third on.
    jobs: Vec<(i64, String)>,
    /// The format has numbers for users, groups and queues.
    numbers: [HashMap<String, usize>; 3],
}

impl Trace {
    fn number(&mut self, kind: usize, name: &str) -> usize {
        let next = self.numbers[kind].len() + 1;
        *self.numbers[kind].entry(name.to_owned()).or_insert(next)
    }

    /// Takes the last attempt of each job that ran. A summary gives its elements equal shares.
    pub fn add(&mut self, record: &Record) {
        let (Record { head, close, used, .. }, runs) = (record, runs_in(record));
        if runs == 0 || close.requeued {
            return;
        }
        let cores = head.cores.max(1);
        let known = |number: Option<u64>| number.map_or("-1".to_owned(), |known| known.to_string());
        let per_core = |bytes| Size(bytes).kilobytes().div_ceil(cores);
        let status = match record.tally() {
            tally if tally.failed > 0 => 0,
            tally if tally.succeeded > 0 => 1,
            _ => 5,
        };
        let (wait, time) = (record.wait().unwrap_or(0), used.walltime / runs);
        let (cpu, memory) = (used.cpu_time / runs / cores, per_core(used.peak_memory));
        let asked = [head.requested_walltime, head.requested_memory.map(per_core)].map(known);
        let (asked, user) = (asked.join(" "), self.number(0, &super::user_of(head)));
        let group = self.number(1, &head.group_name);
        let queue = self.number(2, head.queue.as_deref().unwrap_or_default());
        let fields = format!(
            "{wait} {time} {cores} {cpu} {memory} {cores} {asked} {status} {user} {group} -1 {queue} -1 -1 -1"
        );
        // The format has no holds, so a job counts as submitted once it was free to start.
        let submitted = head.eligible_at.unwrap_or(head.created_at).as_second();
        self.jobs.extend(iter::repeat_n((submitted, fields), runs as usize));
    }

    pub fn write(mut self, mut out: impl Write) -> io::Result<()> {
        self.jobs.sort_by_key(|(submitted, _)| *submitted);
        let (origin, count) = (self.jobs.first().map_or(0, |(first, _)| *first), self.jobs.len());
        writeln!(out, "; Version: 2.2\n; MaxJobs: {count}\n; UnixStartTime: {origin}")?;
        for (number, (submitted, fields)) in (1..).zip(self.jobs) {
            writeln!(out, "{number} {} {fields}", submitted - origin)?;
        }
        out.flush()
    }
}
