//! `qdel`.

use pbs_protocol::{Cancel, Refusals};
use pbs_syntax::{ErrorCode, IndexSet, JobId, Part, Refusal};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{Caller, State, access::Rights};

impl State {
    /// Returns the refusals, and what to wait for before the other cancellations are durable.
    pub fn cancel_jobs(
        &mut self,
        caller: &Caller,
        request: &Cancel,
    ) -> (Refusals, Vec<oneshot::Receiver<()>>) {
        let rights = match self.authorise(caller) {
            Ok(rights) => rights,
            Err(refusal) => return (vec![refusal], Vec::new()),
        };
        let targets: Vec<_> = match &request.jobs {
            Some(ids) => ids
                .iter()
                .map(|id| self.cancellable(&rights, *id, request.indices.as_ref()))
                .collect(),
            None => {
                let own = self
                    .unfinished
                    .values()
                    .filter(|uid| self.jobs.get(uid).is_some_and(|job| rights.may_end(job)));
                own.map(|uid| Ok((*uid, None))).collect()
            }
        };
        let message = format!("deleted at request of {}", rights.name());
        let (mut refusals, mut commits) = (Vec::new(), Vec::new());
        for target in targets {
            match target {
                Err(refusal) => refusals.push(refusal),
                Ok((uid, only)) => {
                    self.cancel(uid, only.as_ref(), &message);
                    let (waiter, commit) = oneshot::channel();
                    self.jobs.entry(uid).and_modify(|job| job.stored.waiters.push(waiter));
                    self.queue_write(uid);
                    commits.push(commit);
                }
            }
        }
        (refusals, commits)
    }

    fn cancellable(
        &self,
        rights: &Rights,
        id: JobId,
        indices: Option<&IndexSet>,
    ) -> Result<(Uuid, Option<IndexSet>), Refusal> {
        let job = self.find(id).ok_or_else(|| ErrorCode::UnknownJob.because(id.to_string()))?;
        let about = |refusal: Refusal| refusal.code.because(format!("{} {id}", refusal.detail));
        rights.require(Rights::may_end, job).map_err(about)?;
        let only = match (id.part, indices) {
            (Part::Element(index), None) => Some(IndexSet::from_iter([index])),
            (Part::Job | Part::Array, Some(indices)) if job.is_array() => Some(indices.clone()),
            (_, Some(_)) => {
                return Err(ErrorCode::BadInput
                    .because(format!("-t needs a whole array, and {id} is not one")));
            }
            (_, None) => None,
        };
        let mut live = job.elements.queued.clone();
        job.runs.values().for_each(|run| live.insert(run.status.index.unwrap_or(0)));
        if only.as_ref().map_or(live.clone(), |only| only.intersection(&live)).is_empty() {
            return Err(about(ErrorCode::BadState.because("invalid state for job - COMPLETE")));
        }
        Ok((job.key.uid, only))
    }
}
