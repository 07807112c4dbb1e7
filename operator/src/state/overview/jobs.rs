//! The jobs and the queues. Each page looks once at every job, and describes only those that it shows.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use pbs_crds::{Phase, RunStatus};
use pbs_dashboard::{
    Backlog, Booking, JobFacts, JobList, QueueSummary, Search, Span, Standing, Stay, Timeline,
};
use pbs_protocol::{Answer, JobQuery, JobView, QueueView, Selector};
use pbs_syntax::{Duration, ErrorCode, JobId, JobNumber};

use crate::state::{Caller, State, access::Rights, job::Job};

/// Besides the jobs that the scheduler has planned, the timeline asks about so many of the oldest.
const ESTIMATED: usize = 50;

fn standing_of(job: &Job) -> Standing {
    match job.ending.as_ref().map(|ending| ending.phase()) {
        Some(Phase::Succeeded) => Standing::Succeeded,
        Some(Phase::Cancelled) => Standing::Cancelled,
        Some(_) => Standing::Failed,
        None if job.runs.is_empty() => Standing::Waiting,
        None => Standing::Running,
    }
}

/// What one run of the job holds.
fn cores_of(job: &Job) -> u64 {
    job.terms.as_ref().map_or(0, |terms| terms.request.cores())
}

/// The runs that use their cores.
fn at_work(job: &Job) -> impl Iterator<Item = &RunStatus> {
    job.runs.values().map(|run| &run.status).filter(|run| run.suspension.is_none())
}

/// When the walltime is up for a run that has used so much of it by `at`.
fn end_of(job: &Job, at: Timestamp, used: Duration) -> Option<Timestamp> {
    let limit = job.terms.as_ref()?.request.limits.walltime?;
    at.checked_add(limit.to_std().saturating_sub(used.to_std())).ok()
}

/// An array's elements count together.
fn stay_of(job: &Job, now: Timestamp) -> Option<Stay> {
    Some(Stay {
        start: at_work(job).map(|run| run.started_at).min()?,
        end: end_of(job, now, at_work(job).map(|run| run.elapsed(now)).min()?),
        cores: cores_of(job) * at_work(job).count() as u64,
    })
}

fn booking(job: &Job, stay: Stay, is_reserved: bool) -> Booking {
    let name = job.options.job_name.clone().unwrap_or_default();
    Booking { id: job.id(), name, owner: job.owner().to_owned(), stay, is_reserved }
}

/// Keeps the `count` least, in order, without sorting the rest.
fn keep_least<T, K: Ord>(items: &mut Vec<T>, count: usize, key: impl Fn(&T) -> K) {
    if count < items.len() {
        items.select_nth_unstable_by_key(count, &key);
        items.truncate(count);
    }
    items.sort_unstable_by_key(key);
}

impl State {
    /// In no order.
    fn search_jobs(&self, rights: &Rights, search: &Search) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| {
            rights.may_list(job)
                && search.finds(&JobFacts {
                    number: job.number,
                    name: job.options.job_name.as_deref().unwrap_or_default(),
                    owner: job.owner(),
                    queue: job.queue.as_deref().unwrap_or_default(),
                    account: job.options.account.as_deref().unwrap_or_default(),
                })
        })
    }

    /// As `qstat` is shown them, without their variables and arguments.
    fn job_views(
        &self,
        caller: &Caller,
        ids: impl Iterator<Item = JobId>,
        outlook: bool,
    ) -> impl Iterator<Item = Answer<JobView>> {
        let selectors = ids.map(Selector::Id).collect();
        let matches =
            self.query_jobs(caller, &JobQuery { selectors, outlook, ..JobQuery::default() });
        matches.into_iter().filter_map(|found| {
            found.map(|found| found.into_views().next().map(|view| *view)).transpose()
        })
    }

    pub(super) fn job_page(&self, caller: &Caller, id: JobId) -> Answer<JobView> {
        let view = self.job_views(caller, [id].into_iter(), true).next();
        view.unwrap_or_else(|| Err(ErrorCode::UnknownJob.because(id.to_string())))
    }

    pub(super) fn job_list(
        &self,
        caller: &Caller,
        rights: &Rights,
        search: Search,
        standing: Option<Standing>,
        page: usize,
    ) -> JobList {
        let (mut counts, mut found) = ([0; Standing::ALL.len()], Vec::new());
        for job in self.search_jobs(rights, &search) {
            let its = standing_of(job);
            counts[its as usize] += 1;
            found.extend(standing.is_none_or(|asked| asked == its).then_some((job.number, job)));
        }
        // The list shrinks under a page that is left open.
        let last_page = found.len().div_ceil(JobList::PAGE);
        let skipped = page.min(last_page).saturating_sub(1) * JobList::PAGE;
        keep_least(&mut found, skipped + JobList::PAGE, |(number, _)| Reverse(*number));
        let ids = found[skipped..].iter().map(|(_, job)| job.id());
        let jobs = self.job_views(caller, ids, false).flatten().collect();
        JobList { search, standing, counts, skipped, jobs }
    }

    pub(super) fn timeline(
        &self,
        rights: &Rights,
        search: Search,
        span: Option<&'static Span>,
    ) -> Timeline {
        let (mut running, mut waiting) = (Vec::new(), Vec::new());
        for job in self.search_jobs(rights, &search).filter(|job| job.ending.is_none()) {
            running.extend(stay_of(job, self.now).map(|stay| (job, stay)));
            waiting.extend((!job.elements.queued.is_empty()).then_some((job.number, job)));
        }
        let (stays, waiting_count) =
            (running.iter().map(|(_, stay)| *stay).collect(), waiting.len());
        keep_least(&mut running, Timeline::ROWS, |(job, stay)| (Reverse(stay.cores), job.number));
        running.sort_by_key(|(_, stay)| stay.end.unwrap_or(Timestamp::MAX));

        let mut forecast = self.scheduler.forecast(self.now);
        let next: BTreeSet<_> = forecast.planned().iter().map(|start| start.job).collect();
        let key = |(number, _): &(JobNumber, &Job)| (!next.contains(number), *number);
        keep_least(&mut waiting, next.len() + ESTIMATED, key);
        let plan = |(number, job)| {
            let outlook = forecast.outlook(number)?;
            let start = outlook.estimated_start?;
            let stay = Stay { cores: cores_of(job), start, end: end_of(job, start, Duration(0)) };
            Some(booking(job, stay, outlook.is_reserved))
        };
        let mut planned: Vec<_> = waiting.into_iter().filter_map(plan).collect();
        keep_least(&mut planned, Timeline::ROWS, |job| (job.stay.start, job.id.number));
        Timeline {
            search,
            span,
            stays,
            running: running.into_iter().map(|(job, stay)| booking(job, stay, false)).collect(),
            planned,
            waiting: waiting_count,
        }
    }

    pub(super) fn queue_summaries(&self) -> Vec<QueueSummary> {
        let mut summaries = BTreeMap::new();
        for (name, queue) in &self.queues {
            let (spec, jobs) = (queue.spec.clone(), self.counts_of(name));
            let queue = QueueView { name: name.clone(), spec, jobs };
            summaries
                .insert(name, QueueSummary { queue, cores: 0, longest_wait: 0, backlogs: vec![] });
        }
        for job in self.jobs.values().filter(|job| job.ending.is_none()) {
            let Some(summary) = job.queue.as_ref().and_then(|name| summaries.get_mut(name)) else {
                continue;
            };
            let (cores, jobs) = (cores_of(job), job.elements.queued.len());
            summary.cores += cores * at_work(job).count() as u64;
            if jobs == 0 {
                continue;
            }
            let is_free = job.listing.counts.as_ref().is_some_and(|(_, counts)| counts.queued > 0);
            if let Some(since) = job.eligible_at.filter(|_| is_free && job.started_at.is_none()) {
                summary.longest_wait = summary.longest_wait.max(self.age(since));
            }
            // The stored reason may lag, but working each out anew would take a look at every node.
            let reason = job.stored.status.reason;
            match summary.backlogs.iter_mut().find(|backlog| backlog.reason == reason) {
                Some(backlog) => {
                    backlog.jobs += jobs;
                    backlog.least_cores = backlog.least_cores.min(cores);
                }
                None => summary.backlogs.push(Backlog { reason, jobs, least_cores: cores }),
            }
        }
        summaries.into_values().collect()
    }
}
