//! Records made from the finished jobs in memory, and the view of a job made from its records.

use jiff::Timestamp;
use pbs_crds::{PbsJobStatus, Reason, Submission};
use pbs_protocol::{Answer, JobView, Record, RecordQuery, Tally};
use pbs_syntax::JobOptions;

use super::{close_of, heads};
use crate::state::{
    Caller, State,
    job::{Ending, Job, Remark},
};

/// Whose records a caller may see, which are those whose jobs `qstat` would list.
#[derive(Debug, Clone, PartialEq)]
pub struct Scope {
    pub is_everyones: bool,
    pub user: Option<String>,
    pub guest_of: Option<String>,
    pub guest_since: Timestamp,
}

fn summary_of(job: &Job) -> Option<Record> {
    let mut head = heads::of_job(job);
    (head.attempt, head.started_at) = (job.attempts, job.started_at);
    let elements = &job.elements;
    Some(Record {
        head: job.exec_host.clone().into_iter().fold(head, heads::placed),
        close: close_of(job.ending.as_ref()?, false),
        used: job.usage.unwrap_or_default().into(),
        place: None,
        array: job.is_array().then(|| Tally {
            succeeded: elements.succeeded,
            failed: elements.failed.len(),
            cancelled: elements.cancelled.len(),
        }),
    })
}

impl State {
    pub fn scope_of(&self, caller: &Caller) -> Answer<Scope> {
        let rights = self.authorise(caller)?;
        Ok(Scope {
            is_everyones: rights.may_list_all(),
            user: rights.user.map(str::to_owned),
            guest_of: rights.guest_of.map(str::to_owned),
            guest_since: rights.guest_since,
        })
    }

    /// One record for each finished job that matches, be it an array or run many times.
    pub fn kept_records(&self, caller: &Caller, query: &RecordQuery) -> Answer<Vec<Record>> {
        let rights = self.authorise(caller)?;
        let jobs: Vec<_> = match query.job {
            Some(id) => self.find(id).filter(|_| id.index().is_none()).into_iter().collect(),
            None => self.by_number.values().filter_map(|uid| self.jobs.get(uid)).collect(),
        };
        let is_meant = |job: &&Job| {
            let Some(Ending { at, .. }) = job.ending else { return false };
            query.since.is_none_or(|since| since <= at)
                && query.until.is_none_or(|until| at < until)
                && (query.owners.is_empty() || query.owners.iter().any(|user| user == job.owner()))
                && rights.may_list(job)
        };
        Ok(jobs.into_iter().filter(is_meant).filter_map(summary_of).collect())
    }
}

/// A job that is gone, as `qstat` is shown it.
pub fn view_of(record: Record) -> JobView {
    let (id, Record { head, close, used, .. }) = (record.id(), record);
    // The attempt was the last, whatever its node expected.
    let reason = if close.requeued { Reason::Cancelled } else { close.reason };
    let remark = Remark::new(reason, &close.comment);
    let phase = Ending { remark, exit_status: None, at: close.ended_at }.phase();
    let submission = head.submit_host.map(|host| Submission {
        number: id.number,
        host: Some(host),
        guest_of: head.guest_of,
        uid: None,
        group: None,
        server: None,
        args: String::new(),
        warnings: Vec::new(),
        start: None,
    });
    JobView {
        id,
        owner: head.owner,
        created_at: head.created_at,
        options: JobOptions {
            job_name: Some(head.job_name),
            queue: head.queue.clone(),
            account: head.account,
            project: head.project,
            ..head.options
        },
        submission,
        status: PbsJobStatus {
            id: Some(id),
            phase: Some(phase),
            reason: Some(reason),
            comment: Some(close.comment),
            queue: head.queue,
            eligible_at: head.eligible_at,
            started_at: head.started_at,
            finished_at: Some(close.ended_at),
            attempts: if head.element.is_some() { head.attempt.min(1) } else { head.attempt },
            exec_host: head.exec_host,
            exit_status: close.exit_status,
            usage: head.started_at.map(|_| used.into()),
            ..PbsJobStatus::default()
        },
        node_count: head.nodes,
        cores: head.cores,
        session: None,
        group: head.group_name,
        holds: Default::default(),
        outlook: None,
    }
}
