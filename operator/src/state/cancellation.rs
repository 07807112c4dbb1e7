//! `qdel`.

use pbs_crds::Role;
use pbs_protocol::Cancel;
use pbs_syntax::{ErrorCode, JobId, Refusal};

use super::{
    Caller, State,
    access::Rights,
    control::{Changes, Target, about},
};

const LONGEST_KILL_DELAY: u32 = 3600;

impl State {
    pub fn cancel_jobs(&mut self, caller: &Caller, request: &Cancel) -> Changes {
        let least = if request.purge { Role::Operator } else { Role::User };
        let rights = match self
            .authorise(caller)
            .and_then(|rights| rights.require_role(least).map(|()| rights))
        {
            Ok(rights) => rights,
            Err(refusal) => return (vec![refusal], Vec::new()),
        };
        if request.kill_delay.is_some_and(|delay| delay > LONGEST_KILL_DELAY) {
            let detail = format!("illegal -W value; use at most {LONGEST_KILL_DELAY} seconds");
            return (vec![ErrorCode::Usage.because(detail)], Vec::new());
        }
        let named = |id: &JobId| {
            let target = self.target(&rights, *id, request.indices.as_ref());
            target
                .and_then(|target| self.require_live(&target).map(|()| target))
                .map_err(about(*id))
        };
        let targets: Vec<_> = match &request.jobs {
            Some(ids) => ids.iter().map(named).collect(),
            None => {
                let own = self
                    .unfinished
                    .values()
                    .filter(|uid| self.jobs.get(uid).is_some_and(|job| rights.may_end(job)));
                own.map(|uid| Ok(Target { uid: *uid, only: None })).collect()
            }
        };
        let message = rights.on_request("deleted", request.message.as_deref());
        let (mut refusals, mut notices, mut commits) = (Vec::new(), Vec::new(), Vec::new());
        for target in targets {
            match target {
                Err(refusal) => refusals.push(refusal),
                Ok(target) => {
                    notices.extend(self.cancel_target(&rights, &target, request, &message));
                    commits.push(self.commit(target.uid));
                }
            }
        }
        refusals.append(&mut notices);
        (refusals, commits)
    }

    /// Returns a notice that names the nodes that cannot confirm it.
    fn cancel_target(
        &mut self,
        rights: &Rights,
        target: &Target,
        request: &Cancel,
        message: &str,
    ) -> Option<Refusal> {
        let runs = self.runs_of(target);
        let job = self.jobs.get_mut(&target.uid)?;
        let ordered = request.kill_delay.filter(|_| rights.role >= Role::Operator);
        let (id, kill_delay) =
            (job.id(), ordered.or(job.options.kill_delay).or(request.kill_delay));
        for run in &runs {
            job.runs.entry(run.attempt).and_modify(|run| run.status.kill_delay = kill_delay);
        }
        let silent = self.silent_nodes_of(&runs);
        self.cancel(target.uid, target.only.as_ref(), message);
        if request.purge {
            runs.iter().for_each(|run| {
                self.write_off(*run, &rights.on_request("purged", None), |_, _| true)
            });
        }
        (!silent.is_empty()).then(|| {
            ErrorCode::Notice.because(format!(
                "{id} is deleted, but these nodes are down and have not confirmed it: {}; they end it when they return",
                silent.join(", ")
            ))
        })
    }
}
