//! Jobs, as `qstat` and the other commands are shown them. All is answered from memory.

use std::collections::{HashMap, HashSet};

use jiff::SignedDuration;
use pbs_crds::{PbsJobStatus, PbsQueue, Phase};
use pbs_protocol::{Answer, JobQuery, JobView, Outlook, Selector};
use pbs_syntax::{ErrorCode, Hold, IndexSet, JobId, JobOptions, Part, Usage, exec_host};
use uuid::Uuid;

use super::{
    Caller, State,
    access::Rights,
    job::{Job, Remark},
    runs::Run,
    status::{Reasons, element_phase},
};

/// How long a finished job stays in the plain table, unless its queue or the server says otherwise.
const LISTED_SECONDS: u32 = 300;

/// A job that a query has picked, and that has yet to be described.
pub struct Picked {
    uid: Uuid,
    id: JobId,
    /// Worked out for all at once, since it takes a plan of the whole queue.
    outlook: Option<Box<Outlook>>,
}

/// A job that matched a query. An array's elements are made from it outside the owning task.
pub struct Match {
    /// In a box, since a stream moves each of its items a dozen times.
    whole: Box<JobView>,
    /// The elements to show in its place.
    indices: Option<IndexSet>,
    /// Session and usage of the running elements.
    progress: HashMap<u32, (i32, Usage)>,
    /// Why the elements that wait do so.
    waiting: Option<Remark>,
}

impl Match {
    pub fn into_views(self) -> Box<dyn Iterator<Item = Box<JobView>> + Send> {
        let Some(indices) = self.indices.as_ref().map(|indices| indices.iter().collect::<Vec<_>>())
        else {
            return Box::new(std::iter::once(self.whole));
        };
        Box::new(indices.into_iter().map(move |index| Box::new(self.element(index))))
    }

    fn element(&self, index: u32) -> JobView {
        let JobView {
            id,
            owner,
            created_at,
            options,
            submission,
            status: whole,
            node_count,
            cores,
            ..
        } = &*self.whole;
        let phase = element_phase(whole, index);
        let run = whole.runs.iter().find(|run| run.index == Some(index));
        let failure = whole
            .array
            .iter()
            .flat_map(|array| &array.failures)
            .find(|failure| failure.index == index);
        let waiting = self
            .waiting
            .clone()
            .filter(|_| matches!(phase, Phase::Queued | Phase::Held | Phase::Waiting));
        let mut holds = whole.amendments.holds_on(Some(index));
        holds.0.extend((phase == Phase::Held && holds.0.is_empty()).then_some(Hold::System));
        let (reason, comment) = failure
            .map(|failure| (failure.reason, failure.comment.clone()))
            .or(waiting.map(|remark| (remark.reason, remark.comment)))
            .unzip();
        let (session, usage) = self.progress.get(&index).copied().unzip();
        let status = PbsJobStatus {
            phase: Some(phase),
            reason,
            comment,
            queue: whole.queue.clone(),
            warnings: whole.warnings.clone(),
            eligible_at: whole.eligible_at,
            started_at: run.map(|run| run.started_at),
            exec_host: run.map(|run| exec_host(run.nodes.iter().map(|placement| &placement.slice))),
            exit_status: if phase == Phase::Succeeded {
                Some(0)
            } else {
                failure.and_then(|failure| failure.exit_status)
            },
            usage,
            ..PbsJobStatus::default()
        };
        JobView {
            id: JobId { part: Part::Element(index), ..*id },
            owner: owner.clone(),
            created_at: *created_at,
            options: options.clone(),
            submission: submission.clone(),
            status,
            node_count: *node_count,
            cores: *cores,
            session,
            group: self.whole.group.clone(),
            holds,
            outlook: self.whole.outlook.clone().filter(|_| phase == Phase::Queued),
        }
    }
}

impl State {
    /// The job that an id names. An id is known once it can no longer change.
    pub(super) fn find(&self, id: JobId) -> Option<&Job> {
        let job = self.jobs.get(self.by_number.get(&id.number)?).filter(|job| is_numbered(job))?;
        match id.part {
            Part::Job => Some(job),
            Part::Array => job.is_array().then_some(job),
            Part::Element(index) => {
                (job.is_array() && job.indices().contains(index)).then_some(job)
            }
        }
    }

    fn listed_for(&self, job: &Job) -> SignedDuration {
        let own = job.queue.as_ref().and_then(|queue| self.queues.get(queue)?.spec.keep_completed);
        SignedDuration::from_secs(
            own.or(self.settings.keep_completed).unwrap_or(LISTED_SECONDS).into(),
        )
    }

    pub fn query_jobs(&self, caller: &Caller, query: &JobQuery) -> Vec<Answer<Match>> {
        self.describe_jobs(caller, query, self.pick_jobs(caller, query))
    }

    pub fn pick_jobs(&self, caller: &Caller, query: &JobQuery) -> Vec<Answer<Picked>> {
        let rights = match self.authorise(caller) {
            Ok(rights) => rights,
            Err(refusal) => return vec![Err(refusal)],
        };
        let mut already_listed = HashSet::new();
        let mut listed = |queue: Option<String>| {
            if !already_listed.insert(queue.clone()) {
                return Vec::new();
            }
            let is_recent = |job: &&Job| {
                query.history
                    || job
                        .ending
                        .as_ref()
                        .is_none_or(|ending| self.now < ending.at + self.listed_for(job))
            };
            let jobs =
                self.by_number.values().filter_map(|uid| self.jobs.get(uid)).filter(is_recent);
            let shown = jobs.filter(|job| {
                is_numbered(job)
                    && rights.may_list(job)
                    && (queue.is_none() || job.listed_queue() == queue)
            });
            shown.map(|job| Ok((job, None))).collect::<Vec<_>>()
        };
        let unknown = |name: String| ErrorCode::UnknownJob.because(name);
        let select = |selector: &Selector| match selector {
            Selector::All => listed(None),
            Selector::Id(id) => vec![
                self.find(*id).map(|job| (job, id.index())).ok_or_else(|| unknown(id.to_string())),
            ],
            Selector::Object { namespace, name } => {
                let job = self
                    .by_name
                    .get(&(namespace.clone(), name.clone()))
                    .and_then(|uid| self.jobs.get(uid));
                vec![
                    job.filter(|job| is_numbered(job))
                        .map(|job| (job, None))
                        .ok_or_else(|| unknown(format!("{namespace}/{name}"))),
                ]
            }
            Selector::Queue(asked) => match PbsQueue::object_name(asked) {
                name if self.queues.contains_key(&name) => listed(Some(name)),
                _ => vec![Err(
                    ErrorCode::UnknownQueue.because(format!("cannot locate queue {asked}"))
                )],
            },
        };
        let mut found = query.selectors.iter().flat_map(select).collect::<Vec<_>>();
        found.retain(|found| !matches!(found, Ok((job, _)) if !query.owners.is_empty() && !query.owners.iter().any(|owner| owner == job.owner())));

        let mut forecast = self.scheduler.forecast(self.now);
        let pick = |found: Answer<(&Job, Option<u32>)>| {
            let (job, index) = found?;
            let outlook = query.outlook.then(|| forecast.outlook(job.number)).flatten().map(
                |pbs_scheduler::Outlook { estimated_start, is_reserved, position, priority }| {
                    Box::new(Outlook { estimated_start, is_reserved, position, priority })
                },
            );
            Ok(Picked { uid: job.key.uid, id: job.id_of(index), outlook })
        };
        found.into_iter().map(pick).collect()
    }

    /// The jobs as they are now. One that has gone since it was picked is missed only if it was named.
    pub fn describe_jobs(
        &self,
        caller: &Caller,
        query: &JobQuery,
        picked: Vec<Answer<Picked>>,
    ) -> Vec<Answer<Match>> {
        let rights = match self.authorise(caller) {
            Ok(rights) => rights,
            Err(refusal) => return vec![Err(refusal)],
        };
        let is_listing = query
            .selectors
            .iter()
            .any(|selector| matches!(selector, Selector::All | Selector::Queue(_)));
        let (mut reasons, mut no_reasons) = (Reasons::for_caller(self), Reasons::unasked(self));
        let describe = |picked: Answer<Picked>| {
            let Picked { uid, id, outlook } = picked?;
            match self.jobs.get(&uid) {
                None if is_listing => Ok(None),
                None => Err(ErrorCode::UnknownJob.because(id.to_string())),
                Some(job) if !rights.may_list(job) => Err(ErrorCode::Unauthorized
                    .because(format!("operation not permitted {}", job.id()))),
                Some(job) if query.brief && !job.is_array() => {
                    Ok(Some(self.sketch(job, &mut no_reasons)))
                }
                Some(job) => {
                    let mut found = self.describe(job, id.index(), query, &rights, &mut reasons);
                    found.whole.outlook = outlook.map(|outlook| *outlook);
                    Ok(Some(found))
                }
            }
        };
        let mut matches = Vec::with_capacity(picked.len());
        matches.extend(picked.into_iter().map(describe).filter_map(Result::transpose));
        matches
    }

    /// See [`JobQuery::brief`].
    fn sketch(&self, job: &Job, reasons: &mut Reasons) -> Match {
        let name = job.amendments.shown_name.as_ref().or(job.options.job_name.as_ref());
        let live = job.runs.values().next().map(|run| self.progress_of(run).1);
        let whole = JobView {
            id: job.id(),
            owner: job.owner().to_owned(),
            created_at: job.created_at,
            options: JobOptions { job_name: name.cloned(), ..JobOptions::default() },
            submission: None,
            status: PbsJobStatus {
                phase: Some(self.standing(job, reasons).0),
                queue: job.queue.as_ref().or(job.options.queue.as_ref()).cloned(),
                usage: live.or(job.usage),
                ..PbsJobStatus::default()
            },
            node_count: 0,
            cores: 0,
            session: None,
            group: String::new(),
            holds: Default::default(),
            outlook: None,
        };
        Match { whole: Box::new(whole), indices: None, progress: HashMap::new(), waiting: None }
    }

    fn progress_of(&self, run: &Run) -> (i32, Usage) {
        let (session, usage) = run.progress().unwrap_or_default();
        (session, Usage { walltime: run.status.elapsed(self.now), ..usage })
    }

    fn describe(
        &self,
        job: &Job,
        index: Option<u32>,
        query: &JobQuery,
        rights: &Rights,
        reasons: &mut Reasons,
    ) -> Match {
        let mut status = self.facts_of(job, reasons);
        // They are in the options already, where the variables can be hidden.
        status.amendments.options = None;
        let live = |run: &Run| (run.element(), self.progress_of(run));
        let progress: HashMap<_, _> = job.runs.values().map(live).collect();
        let (session, usage) = progress.get(&0).copied().filter(|_| !job.is_array()).unzip();
        status.usage = usage.or(status.usage);

        let shows_details = query.full && rights.may_read(job);
        let mut options = JobOptions { script: None, ..(*job.options).clone() };
        options.job_name = job.amendments.shown_name.clone().or(options.job_name);
        options.execution_time = options
            .not_before(job.created_at)
            .ok()
            .flatten()
            .map(|time| time.to_string().as_str().into());
        if !shows_details {
            options = JobOptions {
                env: Default::default(),
                binary_env: Default::default(),
                args: Vec::new(),
                command: Vec::new(),
                ..options
            };
        }
        let mut submission = job.submission.clone();
        submission
            .iter_mut()
            .filter(|_| !shows_details)
            .for_each(|submission| submission.args.clear());
        let request = job.terms.as_ref().map(|terms| &terms.request);
        Match {
            indices: index
                .map(|index| IndexSet::from_iter([index]))
                .or((query.elements && job.is_array()).then(|| job.indices())),
            progress,
            waiting: job.is_array().then(|| self.why_waiting(job, reasons)).flatten(),
            whole: Box::new(JobView {
                id: job.id(),
                owner: job.owner().to_owned(),
                created_at: job.created_at,
                options,
                submission,
                status,
                node_count: request.map_or(0, |request| request.node_count()),
                cores: request.map_or(0, |request| request.cores()),
                session,
                group: job.group().to_owned(),
                holds: job.holds_on(None),
                outlook: None,
            }),
        }
    }
}

fn is_numbered(job: &Job) -> bool {
    job.submission.is_some() || job.stored.status.id.is_some()
}
