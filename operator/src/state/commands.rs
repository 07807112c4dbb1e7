//! The commands that change something: `qsub` and `qdel`.

use kube::ResourceExt;
use pbs_crds::{PbsJob, PbsJobSpec, Submission};
use pbs_protocol::{Cancel, Refusals, Submit};
use pbs_syntax::{ErrorCode, IndexSet, JobId, Part, Refusal};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{
    Caller, State,
    access::Rights,
    admission::{self, NO_POLICY},
    job::Job,
};

const LONGEST_ARGS: usize = 4096;
const MOST_WARNINGS: usize = 20;

impl State {
    /// The object to create for a `qsub`; `None` while no job number is at hand.
    /// Follow it with [`State::observe`] or [`State::abandon_submission`].
    pub fn prepare_submission(
        &mut self,
        caller: &Caller,
        submit: Submit,
    ) -> Result<Option<PbsJob>, Refusal> {
        self.authorise(caller)?;
        let Caller { node, uid, user } = caller;
        let name = format!("qsub-{}", submit.token.simple());
        let mut object =
            PbsJob::new(&name, PbsJobSpec { user: Some(user.clone()), ..PbsJobSpec::default() });
        object.metadata.namespace = Some(self.namespace.clone());
        if self.by_name.contains_key(&(self.namespace.clone(), name.clone())) {
            // A repeated call. The creation will fail, and lead to the job that is there.
            object.spec.options = submit.options;
            return Ok(Some(object));
        }
        if self.guard.is_none() {
            return Err(ErrorCode::Unavailable.because(NO_POLICY));
        }
        if pbs_syntax::is_system_uid(*uid) && !self.settings.system_users.contains(user) {
            return Err(ErrorCode::BadUser.because(format!(
                "{user} is a system account; submit as an ordinary user, or list it in the PbsServer's systemUsers"
            )));
        }

        let mut options = submit.options.with_directives(&mut Vec::new())?;
        options.env.insert("PBS_O_HOST".to_owned(), node.as_str().into());
        let terms = options.validate(&mut Vec::new())?;
        if let Some(missing) = terms
            .dependencies
            .iter()
            .find(|dependency| self.find_parent(&self.namespace, &dependency.parent).is_none())
        {
            return Err(ErrorCode::BadDependency.because(format!(
                "there is no job {}; name one that qstat knows",
                missing.parent
            )));
        }
        self.check_budget(user, options.size())?;
        let elements = terms.array.map_or(1, |array| array.indices.len());
        self.creating.remove(&name);
        let (queue, defaults) = self.entry_for(&options, elements)?;
        admission::apply_defaults(&mut options, &queue, &defaults)?;
        if self.numbers.next >= self.numbers.reserved_until {
            return Ok(None);
        }

        let shorten = |text: &str| text[..text.floor_char_boundary(LONGEST_ARGS)].to_owned();
        let submission = Submission {
            number: self.take_number(),
            host: node.clone(),
            uid: Some(*uid),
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
        self.creating.insert(name, (queue, elements));
        Ok(Some(object))
    }

    /// Takes in the object that a `qsub` made, and returns its id.
    pub fn complete_submission(
        &mut self,
        caller: &Caller,
        object: PbsJob,
    ) -> Result<JobId, Refusal> {
        let name = (self.namespace.clone(), object.name_any());
        self.creating.remove(&name.1);
        self.observe(object);
        let job = self
            .by_name
            .get(&name)
            .and_then(|uid| self.jobs.get(uid))
            .filter(|job| job.user.as_ref() == Some(&caller.user));
        job.map(Job::id)
            .ok_or_else(|| ErrorCode::InvalidRequest.because("the submission's token is another's"))
    }

    pub fn abandon_submission(&mut self, name: &str) {
        self.creating.remove(name);
    }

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
                    .filter(|uid| self.jobs.get(uid).is_some_and(|job| rights.controls(job)));
                own.map(|uid| Ok((*uid, None))).collect()
            }
        };
        let message = format!("deleted at request of {}@{}", caller.user, caller.node);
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
        rights.check_control(job).map_err(about)?;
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
