//! Which queue takes a job: the queues' switches, lists, defaults and limits, and routing.

use pbs_crds::{JobType, PbsQueue, PbsQueueSpec, Reason, attributes::Acl};
use pbs_syntax::{ArrayRequest, ErrorCode, JobOptions, NodeName, Refusal, Request, ResourceList};

use super::{State, quotas::Party};

/// As in Torque. It also ends a ring of route queues.
const MOST_HOPS: usize = 10;

#[derive(Clone, Copy)]
pub struct Submitter<'a> {
    pub user: &'a str,
    pub group: &'a str,
    /// `None` for a manifest or a kubeconfig.
    pub host: Option<&'a NodeName>,
}

pub struct Applicant<'a> {
    pub options: &'a JobOptions,
    pub elements: u64,
    pub submitter: Submitter<'a>,
    /// Set for a job that is in some queue already.
    pub counted_as: Option<&'a Party>,
}

impl Applicant<'_> {
    pub fn party(&self, queue: &str) -> Party {
        let Submitter { user, group, .. } = self.submitter;
        Party {
            queue: queue.to_owned(),
            user: user.to_owned(),
            group: group.to_owned(),
            account: self.options.account.clone(),
        }
    }
}

pub enum Entry {
    /// With the resources that the queues on its way have filled in.
    Queue(String, ResourceList),
    /// It waits in this route queue, for this reason.
    Routing(String, Refusal),
}

type Named<'a> = (&'a str, &'a PbsQueueSpec);

/// Whether the same job may be let in later, without being changed.
pub fn may_pass(refusal: &Refusal) -> bool {
    reason_to_wait(refusal).is_some()
}

/// What `qsub` is refused for, a manifest waits for, if applying something else may mend it.
pub fn reason_to_wait(refusal: &Refusal) -> Option<Reason> {
    Some(match refusal.code {
        ErrorCode::NoDefaultQueue | ErrorCode::UnknownQueue => Reason::NoQueue,
        ErrorCode::UnknownReservation => Reason::Reservation,
        ErrorCode::QueueDisabled => Reason::QueueDisabled,
        ErrorCode::TooManyJobs | ErrorCode::TooManyForUser => Reason::QueueFull,
        _ => return None,
    })
}

/// Only a node knows all of a user's groups, and routing cannot wait for one. So it goes by the
/// job's own group, as in Torque.
fn check_group((name, queue): Named, job: &Applicant) -> Result<(), Refusal> {
    let group = job.submitter.group;
    let is_admitted = Acl::new(&queue.acl_groups, queue.acl_group_enable).admits_user(group, None);
    is_admitted.then_some(()).ok_or_else(|| {
        ErrorCode::Unauthorized.because(format!(
            "group ACL rejected the submitting user: group {group}, queue {name}; name another group with -W group_list"
        ))
    })
}

impl State {
    pub(super) fn entry_for(&self, job: &Applicant) -> Result<Entry, Refusal> {
        let asked =
            job.options.queue.as_ref().or(self.settings.default_queue.as_ref()).ok_or_else(
                || {
                    ErrorCode::NoDefaultQueue.because(
                    "the job names no queue and the server has no default; name one from qstat -q",
                )
                },
            )?;
        let name = PbsQueue::object_name(asked);
        let queue = (name.as_str(), self.queue_named(asked)?);
        if queue.1.from_route_only {
            return Err(ErrorCode::Unauthorized.because(format!(
                "queue {name} takes jobs only from route queues; pick another from qstat -q"
            )));
        }
        if queue.1.is_route() {
            check_group(queue, job)?;
        }
        let resources = self.check_entry(queue, job, &job.options.resources)?;
        self.pass_on(queue, job, resources)
    }

    /// Takes a job on from a queue that has let it in.
    pub(super) fn pass_on(
        &self,
        queue: Named,
        job: &Applicant,
        resources: ResourceList,
    ) -> Result<Entry, Refusal> {
        match self.route(queue, job, resources, &mut Vec::new()) {
            Ok((name, all)) => {
                let mut defaults = ResourceList::default();
                let added = all
                    .iter()
                    .filter(|(resource, _)| !job.options.resources.contains_key(*resource));
                added.for_each(|(resource, value)| defaults.set(resource, &value.0));
                Ok(Entry::Queue(name, defaults))
            }
            Err(cause) if may_pass(&cause) => Ok(Entry::Routing(queue.0.to_owned(), cause)),
            Err(cause) => Err(ErrorCode::RouteRejected.because(cause.detail)),
        }
    }

    fn route(
        &self,
        (name, queue): Named,
        job: &Applicant,
        resources: ResourceList,
        tried: &mut Vec<String>,
    ) -> Result<(String, ResourceList), Refusal> {
        if !queue.is_route() {
            return Ok((name.to_owned(), resources));
        }
        if !queue.started || queue.route_destinations.is_empty() {
            let cause = if queue.started { "has no destinations" } else { "is stopped" };
            return Err(ErrorCode::QueueDisabled.because(format!("route queue {name} {cause}")));
        }
        tried.push(name.to_owned());
        let mut refusals = Vec::new();
        for destination in &queue.route_destinations {
            let next = PbsQueue::object_name(destination.split('@').next().unwrap_or_default());
            let mut attempt = || {
                if tried.contains(&next) || tried.len() > MOST_HOPS {
                    return Err(ErrorCode::RouteRejected
                        .because(format!("the way to queue {next} leads nowhere new")));
                }
                let next = (next.as_str(), self.queue_named(&next)?);
                check_group(next, job)?;
                self.route(next, job, self.check_entry(next, job, &resources)?, tried)
            };
            match attempt() {
                Ok(found) => return Ok(found),
                Err(refusal) => refusals.push(refusal),
            }
        }
        let code = refusals
            .iter()
            .find(|refusal| may_pass(refusal))
            .map_or(ErrorCode::RouteRejected, |refusal| refusal.code);
        let causes: Vec<_> =
            refusals.iter().filter_map(|refusal| refusal.detail.split("; ").next()).collect();
        Err(code.because(format!(
            "no destination of queue {name} takes the job: {}",
            causes.join(", and ")
        )))
    }

    fn queue_named(&self, asked: &str) -> Result<&PbsQueueSpec, Refusal> {
        self.queues.get(&PbsQueue::object_name(asked)).map(|queue| &queue.spec).ok_or_else(|| {
            ErrorCode::UnknownQueue.because(format!(
                "requested queue not found: {asked}; pick a queue from qstat -q, or create it"
            ))
        })
    }

    /// Returns the job's resources with the queue's defaults. What can never pass is checked first,
    /// so that no job waits for a queue only to be refused by it.
    fn check_entry(
        &self,
        (name, queue): Named,
        job: &Applicant,
        resources: &ResourceList,
    ) -> Result<ResourceList, Refusal> {
        if let Some(problem) = self.problem_with(queue) {
            return Err(ErrorCode::QueueDisabled
                .because(format!("queue {name} is not usable until it is corrected: {problem}")));
        }
        self.check_kind((name, queue), job.options)?;
        self.check_acls((name, queue), job.submitter)?;
        let mut resources = resources.clone();
        // The server's defaults must not forestall those of a queue further on.
        resources.fill_from(&if queue.is_route() {
            queue.resources_default.normalised()
        } else {
            self.defaults_of(queue)
        });
        self.check_resources((name, queue), &resources)?;
        if !queue.enabled {
            return Err(ErrorCode::QueueDisabled.because(format!(
                "queue is disabled: queue {name}; pick another from qstat -q, or enable it"
            )));
        }
        self.check_quotas(&job.party(name), job.elements, job.counted_as)?;
        Ok(resources)
    }

    pub(super) fn check_resources(
        &self,
        (name, queue): Named,
        resources: &ResourceList,
    ) -> Result<(), Refusal> {
        let most =
            if queue.is_route() { queue.resources_max.clone() } else { self.maximum_of(queue) };
        if let Some(name) = resources.value("advres").filter(|name| !self.reservations.has(name)) {
            return Err(ErrorCode::UnknownReservation.because(format!(
                "there is no reservation {name}; name one from kubectl get pbsreservations"
            )));
        }
        Request::parse(resources, &mut Vec::new())?.check_bounds(
            resources,
            (&queue.resources_min, &most),
            &format!("queue {name}"),
        )
    }

    pub(super) fn check_kind(
        &self,
        (name, queue): Named,
        options: &JobOptions,
    ) -> Result<(), Refusal> {
        let is_rerunnable = options.is_rerunnable();
        let word_if_meant = |kind: &JobType| match kind {
            JobType::Interactive => options.interactive.then_some("interactive jobs"),
            JobType::Batch => (!options.interactive).then_some("batch jobs"),
            JobType::Rerunable => is_rerunnable.then_some("rerunable jobs"),
            JobType::Nonrerunable => (!is_rerunnable).then_some("nonrerunable jobs"),
            JobType::JobArray => options.array.is_some().then_some("job arrays"),
        };
        if let Some(kind) = queue.disallowed_types.iter().find_map(word_if_meant) {
            return Err(ErrorCode::TypeDisallowed.because(format!(
                "queue {name} does not allow {kind}; pick another from qstat -q"
            )));
        }
        let Some(array) =
            options.array.as_ref().map(|array| array.0.parse::<ArrayRequest>()).transpose()?
        else {
            return Ok(());
        };
        let is_over = |asked: Option<u64>, limit: Option<u32>| {
            limit.filter(|limit| asked > Some(u64::from(*limit)))
        };
        if let Some(limit) = is_over(Some(array.indices.len()), self.settings.max_job_array_size) {
            Err(ErrorCode::BadArray
                .because(format!("Requested array size too large, limit is {limit}")))
        } else if let Some(limit) =
            is_over(array.slot_limit.map(u64::from), self.settings.max_slot_limit)
        {
            Err(ErrorCode::BadArray
                .because(format!("Requested slot limit invalid, limit is {limit}")))
        } else {
            Ok(())
        }
    }

    pub(super) fn maximum_of(&self, queue: &PbsQueueSpec) -> ResourceList {
        let mut most = self.settings.resources_max.normalised();
        most.extend(
            queue
                .resources_max
                .normalised()
                .iter()
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        most
    }

    fn defaults_of(&self, queue: &PbsQueueSpec) -> ResourceList {
        let mut defaults = queue.resources_default.normalised();
        defaults.fill_from(&self.settings.resources_default.normalised());
        // Otherwise leaving a time out would be a way around its limit.
        let mut longest = self.maximum_of(queue);
        longest.retain(|name, _| matches!(name.as_str(), "walltime" | "cput"));
        defaults.fill_from(&longest);
        defaults
    }

    /// The setting that cannot be followed, if there is one. That is no fault of any job.
    pub(super) fn problem_with(&self, queue: &PbsQueueSpec) -> Option<Refusal> {
        // It would run the jobs itself, without its destinations' limits.
        if !queue.is_route() && !queue.route_destinations.is_empty() {
            return Some(ErrorCode::BadInput.because(
                "only a route queue has routeDestinations; set queueType to route, or remove them",
            ));
        }
        let bounds =
            self.maximum_of(queue).check_as_bounds().and(queue.resources_min.check_as_bounds());
        bounds.and_then(|()| Request::parse(&self.defaults_of(queue), &mut Vec::new())).err()
    }
}
