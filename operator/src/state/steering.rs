//! Changing the course of a run: `qsig`, suspension, and `qrerun`.

use pbs_crds::Suspension;
use pbs_protocol::Order;
use pbs_syntax::{ErrorCode, Refusal, RunId, RunState};

use super::{
    State,
    access::Rights,
    control::{Target, bad_state},
    runs::Run,
};

fn is_under_way(run: &Run) -> bool {
    let is_running = |state: &RunState| matches!(state, RunState::Running { .. });
    run.reason_to_stop().is_none()
        && run.peers.as_ref().is_some_and(|peers| peers.iter().all(|peer| is_running(&peer.state)))
}

impl State {
    pub(super) fn run(&self, id: RunId) -> Option<&Run> {
        self.jobs.get(&id.job)?.runs.get(&id.attempt)
    }

    pub(super) fn runs_of(&self, target: &Target) -> Vec<RunId> {
        let runs = self.jobs.get(&target.uid).into_iter().flat_map(|job| job.runs.values());
        runs.filter(|run| target.only.as_ref().is_none_or(|only| only.contains(run.element())))
            .map(|run| RunId { job: target.uid, attempt: run.status.attempt })
            .collect()
    }

    /// Those of the target's runs whose processes are there, on nodes that can be reached.
    fn runs_under_way(&self, target: &Target) -> Result<Vec<RunId>, Refusal> {
        let mut runs = self.runs_of(target);
        self.require_reach(&runs, "")?;
        let is_queued = runs.is_empty();
        runs.retain(|id| self.run(*id).is_some_and(is_under_way));
        match runs.is_empty() {
            true => Err(bad_state(if is_queued { "QUEUED" } else { "STARTING or EXITING" })),
            false => Ok(runs),
        }
    }

    fn require_reach(&self, runs: &[RunId], fix: &str) -> Result<(), Refusal> {
        let silent = self.silent_nodes_of(runs);
        silent.is_empty().then_some(()).ok_or_else(|| {
            ErrorCode::NodeUnreachable.because(format!("down: {}{fix}; job", silent.join(", ")))
        })
    }

    /// Changes a run's status, and has it stored.
    pub(super) fn steer(&mut self, id: RunId, change: impl FnOnce(&mut pbs_crds::RunStatus)) {
        if let Some(job) = self.jobs.get_mut(&id.job)
            && let Some(run) = job.runs.get_mut(&id.attempt)
        {
            change(&mut run.status);
            job.must_write = true;
            self.touch(id.job);
            self.advance(id);
        }
    }

    /// A course is sent only once it is stored, so that no later operator gives its number to another.
    pub(super) fn send_stored_courses(&mut self, uid: uuid::Uuid) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        let mut due = Vec::new();
        for stored in job.stored.status.runs.iter().filter(|stored| stored.course > 0) {
            if let Some(run) =
                job.runs.get_mut(&stored.attempt).filter(|run| run.stored_course < stored.course)
            {
                run.stored_course = stored.course;
                due.push(RunId { job: uid, attempt: stored.attempt });
            }
        }
        due.into_iter().for_each(|id| self.advance(id));
    }

    pub(super) fn signal(&mut self, target: &Target, signal: i32) -> Result<(), Refusal> {
        if !(0..=64).contains(&signal) {
            return Err(
                ErrorCode::UnknownSignal.because(format!("there is no signal {signal} to send to"))
            );
        }
        for id in self.runs_under_way(target)? {
            let nodes = self.run(id).into_iter().flat_map(Run::node_names);
            nodes.for_each(|node| _ = self.send(node, Order::Signal(id, signal)));
        }
        Ok(())
    }

    pub(super) fn suspend_for_caller(
        &mut self,
        rights: &Rights,
        target: &Target,
    ) -> Result<(), Refusal> {
        let cause = rights.on_request("suspended", None);
        self.runs_under_way(target)?
            .into_iter()
            .for_each(|id| self.suspend(id, cause.clone(), false));
        Ok(())
    }

    /// The run keeps its cores until its nodes say that it has stopped.
    pub(super) fn suspend(&mut self, id: RunId, cause: String, wants_to_resume: bool) {
        let now = self.now;
        self.steer(id, |run| {
            run.course += u32::from(run.suspension.is_none());
            let since = run.suspension.as_ref().map_or(now, |earlier| earlier.since);
            run.suspension = Some(Suspension { since, cause, wants_to_resume });
        });
        self.scheduler.set_resuming(id, wants_to_resume);
    }

    pub(super) fn resume_for_caller(&mut self, target: &Target) -> Result<(), Refusal> {
        let mut runs = self.runs_of(target);
        runs.retain(|id| self.run(*id).is_some_and(|run| run.status.suspension.is_some()));
        for id in &runs {
            self.steer(*id, |run| {
                run.suspension.iter_mut().for_each(|suspension| suspension.wants_to_resume = true)
            });
            self.scheduler.set_resuming(*id, true);
        }
        self.should_schedule = true;
        (!runs.is_empty()).then_some(()).ok_or_else(|| bad_state("not SUSPENDED"))
    }

    /// Lets a run go on whose cores have been booked for it again.
    pub(super) fn resume(&mut self, id: RunId) {
        let now = self.now;
        self.steer(id, |run| {
            let paused = run
                .suspension
                .take()
                .map_or(0, |suspension| now.duration_since(suspension.since).as_secs());
            run.paused_seconds += paused.max(0) as u64;
            run.course += 1;
        });
    }

    /// Has a run give way. Its job is queued again once its nodes say that it is dead.
    pub(super) fn preempt(&mut self, id: RunId, cause: String) {
        self.steer(id, |run| _ = run.requeued.get_or_insert(cause));
    }

    pub(super) fn rerun(
        &mut self,
        rights: &Rights,
        target: &Target,
        force: bool,
        message: Option<&str>,
    ) -> Result<(), Refusal> {
        let runs = self.runs_of(target);
        if !self.job_mut(target.uid)?.options.is_rerunnable() {
            return Err(ErrorCode::NotRerunnable.because("it was submitted with -r n or -I: job"));
        } else if !force {
            self.require_reach(&runs, "; once you are sure that it is dead there, use qrerun -f")?;
        }
        let job = self.job_mut(target.uid)?;
        // Elements that have ended run again only if they are asked for by name.
        if target.only.is_some() {
            let mut ended = target.elements_of(job);
            ended.remove_all(&job.live_elements());
            job.revive(&ended);
        }
        if runs.is_empty() && job.restraint().is_some() && target.only.is_none() {
            return Err(bad_state("HELD or WAITING"));
        }
        let cause = rights.on_request("requeued", message);
        for id in runs {
            self.preempt(id, cause.clone());
            if force {
                self.write_off(id, &cause, |state, node| !state.is_connected(node));
            }
        }
        Ok(())
    }
}
