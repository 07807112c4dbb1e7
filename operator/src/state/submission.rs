//! `qsub`: checking a job, and creating it with its number and, if it can start at once, its start.

use kube::ResourceExt;
use pbs_crds::{
    EarlyStart, PbsJob, PbsJobSpec, PbsJobStatus, PbsQueue, Phase, Placement, RunStatus, Submission,
};
use pbs_protocol::Submit;
use pbs_syntax::{
    Cause, ErrorCode, JobId, JobNumber, JobOptions, Outcome, Refusal, RunId, RunState, Scalar,
    Terms, exec_host,
};
use uuid::Uuid;

use super::{
    Caller, Effect, State,
    access::Rights,
    admission::{self, NO_POLICY},
    entry::{Applicant, Entry, Submitter},
    files::find_staging_host,
    job::{GUEST, Job},
    quotas::Party,
    scheduling::for_scheduler,
    status::MOST_WARNINGS,
};

const LONGEST_ARGS: usize = 4096;

pub struct Creation {
    /// It counts against the limits from now on.
    party: Party,
    elements: u64,
    number: JobNumber,
    /// Booked in the scheduler under a stand-in for the id that the run will have.
    booked: (RunId, Vec<Placement>),
}

/// The object's status, or what its early start amounts to if none has been written.
pub fn stored_status(object: &PbsJob) -> PbsJobStatus {
    let status = object.status.clone().unwrap_or_default();
    let start = status.id.is_none().then(|| Submission::of(object)?.start).flatten();
    let Some(EarlyStart { term, run }) = start.map(|start| *start) else { return status };
    PbsJobStatus {
        observed_generation: 1,
        phase: Some(Phase::Running),
        queue: object.spec.options.queue.clone(),
        eligible_at: Some(run.started_at),
        started_at: Some(run.started_at),
        attempts: run.attempt,
        exec_host: Some(exec_host(run.nodes.iter().map(|placement| &placement.slice))),
        runs: vec![run],
        term,
        ..status
    }
}

impl State {
    /// The object to create for a `qsub`; `None` if it must be asked for again in a moment.
    /// Follow it with [`State::observe`] or [`State::abandon_submission`].
    pub fn prepare_submission(
        &mut self,
        caller: &Caller,
        submit: Submit,
    ) -> Result<Option<PbsJob>, Refusal> {
        let rights = self.authorise(caller)?;
        let Rights { user, guest_of, origin, .. } = rights;
        let guest_of = guest_of.filter(|_| user.is_none());
        let owner = user.or(guest_of.map(|_| GUEST)).ok_or_else(|| {
            ErrorCode::BadUser.because("you have been granted no Unix user, and may not create jobs in this kubeconfig's namespace as its guest")
        })?;
        let (host, uid) = origin.unzip();
        let name = format!("qsub-{}", submit.token.simple());
        let mut object = PbsJob::new(
            &name,
            PbsJobSpec { user: user.map(str::to_owned), ..PbsJobSpec::default() },
        );
        object.metadata.namespace = Some(self.namespace.clone());
        if self.by_name.contains_key(&(self.namespace.clone(), name.clone())) {
            // A repeated call. The creation will fail, and lead to the job that is there.
            object.spec.options = submit.options;
            return Ok(Some(object));
        }
        if self.is_policy_settling() || self.awaits_witnesses() {
            return Ok(None);
        } else if self.guard.is_none() {
            return Err(ErrorCode::Unavailable.because(NO_POLICY));
        }
        self.require_sound_store()?;
        if uid.is_some_and(pbs_syntax::is_system_uid)
            && !self.settings.system_users.iter().any(|user| user == owner)
        {
            return Err(ErrorCode::BadUser.because(format!(
                "{owner} is a system account; submit as an ordinary user, or list it in the PbsServer's systemUsers"
            )));
        }

        let mut options = submit.options.with_directives(&mut Vec::new())?;
        options.env.extend(host.map(|host| ("PBS_O_HOST".to_owned(), host.as_str().into())));
        let terms = options.validate(&mut Vec::new())?;
        self.check_parents(&self.namespace, &terms, |other| rights.owns(other))?;
        let not_before = options.not_before(self.now)?;
        options.execution_time = not_before.map(|time| time.to_string().as_str().into());
        for file in terms.stage_in.iter().chain(&terms.stage_out) {
            find_staging_host(self.staging_hosts(host), &file.host)?;
        }
        self.check_budget(owner, options.size())?;
        let elements = terms.array.as_ref().map_or(1, |array| array.indices.len());
        self.abandon_submission(&name);
        // Jobs that have only just come are ahead of this one, and count against the limits.
        self.settle_touched();
        let primary_group = match caller {
            Caller::Local { group, .. } => group.as_deref(),
            Caller::Remote { .. } => None,
        };
        let group = options.group.as_deref().or(primary_group).unwrap_or(owner);
        let applicant = Applicant {
            options: &options,
            elements,
            submitter: Submitter { user: owner, group, host },
            counted_as: None,
        };
        let (queue, defaults, is_in) = match self.entry_for(&applicant)? {
            Entry::Queue(queue, defaults) => (queue, defaults, true),
            Entry::Routing(queue, _) => {
                let defaults =
                    self.queues.get(&queue).map(|queue| queue.spec.resources_default.normalised());
                (queue, defaults.unwrap_or_default(), false)
            }
        };
        let party = applicant.party(&queue);
        // Only now is it known where the job was sent, before any route or `qmove`.
        let asked = options.queue.as_ref().or(self.settings.default_queue.as_ref());
        let asked = asked.map(|asked| Scalar(PbsQueue::object_name(asked)));
        options.env.extend(asked.map(|asked| ("PBS_O_QUEUE".to_owned(), asked)));
        let terms = admission::apply_defaults(&mut options, &queue, &defaults)?;
        if self.numbers.next >= self.numbers.reserved_until
            || guest_of.is_some_and(|namespace| !self.ensure_guest(namespace))
        {
            return Ok(None);
        }

        let shorten = |text: &str| text[..text.floor_char_boundary(LONGEST_ARGS)].to_owned();
        let may_start = is_in && !options.hold && not_before.is_none();
        let stand_in = RunId { job: Uuid::new_v4(), attempt: 0 };
        let booked = if may_start {
            self.book_early(stand_in, &party, &options, &terms)
        } else {
            Vec::new()
        };
        let (number, run) = (self.take_number(), RunStatus::new(1, None, self.now, booked.clone()));
        let submission = Submission {
            number,
            start: (!booked.is_empty()).then(|| Box::new(EarlyStart { term: self.term, run })),
            host: host.cloned(),
            uid,
            group: primary_group.map(str::to_owned),
            server: self.settings.server_name.clone(),
            guest_of: guest_of.map(str::to_owned),
            args: shorten(&submit.args),
            warnings: submit
                .warnings
                .iter()
                .take(MOST_WARNINGS)
                .map(|warning| shorten(warning))
                .collect(),
        };
        object
            .annotations_mut()
            .insert(Submission::ANNOTATION.to_owned(), serde_json::json!(submission).to_string());
        object.spec.options = options;
        self.tally.add(&party, elements);
        self.creating
            .insert(name, Creation { party, elements, number, booked: (stand_in, booked) });
        Ok(Some(object))
    }

    /// Takes in the object that a `qsub` made, and returns its id.
    pub fn complete_submission(
        &mut self,
        caller: &Caller,
        object: PbsJob,
    ) -> Result<JobId, Refusal> {
        let name = (self.namespace.clone(), object.name_any());
        self.observe(object);
        self.abandon_submission(&name.1);
        let rights = self.authorise(caller)?;
        let job = self
            .by_name
            .get(&name)
            .and_then(|uid| self.jobs.get(uid))
            .filter(|job| rights.owns(job));
        job.map(Job::id)
            .ok_or_else(|| ErrorCode::InvalidRequest.because("the submission's token is another's"))
    }

    /// Returns the number that the job was being created with.
    pub fn abandon_submission(&mut self, name: &str) -> Option<JobNumber> {
        let creation = self.creating.remove(name)?;
        self.tally.take(&creation.party, creation.elements);
        let (run, booked) = creation.booked;
        booked
            .iter()
            .for_each(|placement| _ = self.scheduler.release(run, &placement.slice.node, self.now));
        self.should_schedule |= !booked.is_empty();
        Some(creation.number)
    }

    /// Finds room for a plain job that has nobody to wait behind, which saves a third of its writes.
    fn book_early(
        &mut self,
        run: RunId,
        party: &Party,
        options: &JobOptions,
        terms: &Terms,
    ) -> Vec<Placement> {
        // The annotation that carries the start is not for thousands of nodes.
        let is_plain = terms.array.is_none()
            && terms.dependencies == Default::default()
            && terms.request.node_count() <= 64;
        self.review_reservations();
        let job = for_scheduler(party, options, terms, (self.numbers.next, self.now));
        let slices = is_plain.then(|| self.scheduler.start_early(run, &job, self.now)).flatten();
        // So that the ballast is seen to be needed, however short the job.
        self.should_schedule |= self.sharing.is_possible;
        slices.into_iter().flatten().map(|slice| self.placement(slice)).collect()
    }

    /// Follows up the early start of a job that has just come into memory, if it has one.
    pub(super) fn settle_early_start(&mut self, uid: Uuid, is_still_booked: bool) {
        let Some(stored) =
            self.jobs.get(&uid).map(|job| &job.stored.status).filter(|stored| stored.id.is_none())
        else {
            return;
        };
        let Some(run) = stored.runs.first() else { return };
        let id = RunId { job: uid, attempt: run.attempt };
        let nodes: Vec<_> =
            run.nodes.iter().map(|placement| placement.slice.node.clone()).collect();
        if is_still_booked {
            self.launch(id);
        } else if stored.term == self.term {
            // The creation went through after it had been given up, so nothing was sent.
            nodes.iter().for_each(|node| {
                self.run_changed(node, id, RunState::Ended(Outcome::new(Cause::NotStarted, "")))
            });
        } else if nodes.iter().any(|node| self.is_connected(node)) {
            self.effects.push(Effect::Resign(format!(
                "the operator of term {} has started a job",
                stored.term
            )));
        }
    }
}
