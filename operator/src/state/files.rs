//! Which node has a job's output, its staged files or its terminal.

use pbs_protocol::{JobContext, JobFile, Stage};
use pbs_syntax::{ErrorCode, JobId, NodeName, Refusal, RunId, Staging, Stream};
use uuid::Uuid;

use super::{Caller, Connection, State, access::Rights, job::Job};
use crate::questions::Errand;

/// A node, and the way to it if it is up.
pub type Reach = (NodeName, Option<Connection>);
pub type Place = (Reach, JobFile);

pub fn find_staging_host(
    mut hosts: impl Iterator<Item = NodeName>,
    name: &str,
) -> Result<NodeName, Refusal> {
    hosts.find(|host| host.answers_to(name)).ok_or_else(|| {
        ErrorCode::UnknownNode
            .because(format!("files can be staged only with a submit host, and {name} is none"))
    })
}

impl State {
    fn reach(&self, name: &NodeName) -> Reach {
        let of_node = self.nodes.get(name).and_then(|node| node.connection.as_ref());
        (name.clone(), of_node.or(self.outside_hosts.get(name)).cloned())
    }

    /// The hosts that a job from `origin` may stage files with. One outside Kubernetes serves only its own.
    pub(super) fn staging_hosts(
        &self,
        origin: Option<&NodeName>,
    ) -> impl Iterator<Item = NodeName> {
        let listed = self.settings.submit_hosts.iter().map(|host| NodeName::from(host.as_str()));
        origin.filter(|host| host.is_outside()).cloned().into_iter().chain(listed)
    }

    fn context_of(&self, job: &Job, index: Option<u32>) -> Result<JobContext, Refusal> {
        job.context(index, &self.settings.system_users, &self.guests)
            .ok_or_else(|| ErrorCode::Unavailable.because("the job's guest does not exist"))
    }

    /// The places that may have a job's output, in the order to look.
    pub fn locate_output(
        &self,
        caller: &Caller,
        id: JobId,
        stream: Stream,
    ) -> Result<(JobContext, Vec<Place>), Refusal> {
        let rights = self.authorise(caller)?;
        let job = self.find(id).ok_or_else(|| ErrorCode::UnknownJob.because(id.to_string()))?;
        rights.require(Rights::may_read, job)?;
        if job.is_array() && id.index().is_none() {
            let example = job.id_of(job.indices().first());
            return Err(ErrorCode::BadInput.because(format!(
                "{} is an array; name one element, such as {example}",
                job.id()
            )));
        }
        let context = self.context_of(job, id.index())?;
        let run = job.runs.values().find(|run| run.status.index == id.index());
        let hosts: Vec<_> = match run {
            // Before it runs, a file of that name would be an earlier job's.
            Some(run) => run
                .node_names()
                .take(1)
                .filter(|_| run.progress().is_some() || run.outcomes().next().is_some())
                .collect(),
            None if job.elements.queued.contains(id.index().unwrap_or(0))
                && job.preemptions == 0 =>
            {
                Vec::new()
            }
            None => job.output_hosts.iter().collect(),
        };
        let submit_host = context.submit_host.as_ref().filter(|_| !hosts.is_empty());
        let spools = hosts
            .iter()
            .filter(|host| submit_host.is_some_and(|submit_host| submit_host != **host));
        let spools = spools.map(|host| (self.reach(host), JobFile::Spool(stream)));
        let files = submit_host
            .into_iter()
            .chain(hosts.iter().copied())
            .map(|host| (self.reach(host), JobFile::Output(stream)));
        let places = spools.chain(files).collect();
        Ok((context, places))
    }

    /// Only its owner may type into a job.
    pub fn locate_terminal(&self, caller: &Caller, id: JobId) -> Result<(RunId, Reach), Refusal> {
        let rights = self.authorise(caller)?;
        let job = self.find(id).ok_or_else(|| ErrorCode::UnknownJob.because(id.to_string()))?;
        rights.require(Rights::owns, job)?;
        let run = job
            .runs
            .values()
            .next()
            .filter(|run| job.options.interactive && run.outcomes().next().is_none());
        let found = run.and_then(|run| {
            Some((
                RunId { job: job.key.uid, attempt: run.status.attempt },
                self.reach(run.node_names().next()?),
            ))
        });
        found.ok_or_else(|| ErrorCode::BadState.because("the job has no terminal"))
    }

    /// An Event, since an array's status has no place for a note on an element that succeeded.
    pub fn warn_about_files(&mut self, run: RunId, note: &str) {
        if let Some(job) = self.jobs.get(&run.job) {
            self.warn(job.key.reference(), "CopyFailed", note);
        }
    }

    /// The same for the spooled output of an element that has ended for good.
    fn late_copies(
        &self,
        node: &NodeName,
        uid: Uuid,
        index: Option<u32>,
    ) -> Option<(JobContext, Vec<(Place, Place)>)> {
        let job = self.jobs.get(&uid).filter(|job| {
            job.output_hosts.contains(node)
                && index.is_none_or(|index| job.indices().contains(index))
                && !job.elements.queued.contains(index.unwrap_or(0))
                && job.runs.values().all(|run| run.status.index != index)
        })?;
        let context = self.context_of(job, index).ok()?;
        let host =
            Some(self.reach(context.submit_host.as_ref()?)).filter(|(_, way)| way.is_some())?;
        let copy = |stream| {
            (
                (self.reach(node), JobFile::Spool(stream)),
                (host.clone(), JobFile::LateOutput(stream)),
            )
        };
        Some((context, [Stream::Output, Stream::Error].map(copy).into()))
    }

    /// What to copy, from where to where, before or after a run whose script is on `node`.
    pub fn copies_for(
        &self,
        node: &NodeName,
        id: RunId,
        stage: Stage,
    ) -> Result<(Errand, Vec<(Place, Place)>), Refusal> {
        if let Stage::Late { index } = stage {
            let (context, copies) = self
                .late_copies(node, id.job, index)
                .ok_or_else(|| ErrorCode::Unavailable.because("not now"))?;
            return Ok((Errand { job: context, attempt: id.attempt }, copies));
        }
        let found = self
            .jobs
            .get(&id.job)
            .and_then(|job| Some((job, job.runs.get(&id.attempt)?, job.terms.as_ref()?)));
        let (job, run, terms) = found
            .filter(|(_, run, _)| run.node_names().next() == Some(node))
            .ok_or_else(|| ErrorCode::UnknownJob.because("the job is gone"))?;
        let context = self.context_of(job, run.status.index)?;
        let here = |file| (self.reach(node), file);
        let staged = |Staging { on_node, host, on_host }: &Staging| {
            let hosts = self.staging_hosts(context.submit_host.as_ref()).chain([node.clone()]);
            let host = find_staging_host(hosts, host)?;
            Ok((
                here(JobFile::Staged(on_node.clone())),
                (self.reach(&host), JobFile::Staged(on_host.clone())),
            ))
        };
        let copies = match stage {
            Stage::In => terms
                .stage_in
                .iter()
                .map(|file| staged(file).map(|(here, there)| (there, here)))
                .collect::<Result<_, _>>()?,
            Stage::Files => terms.stage_out.iter().map(staged).collect::<Result<_, _>>()?,
            Stage::Output | Stage::Late { .. } => {
                let deliver = |host| {
                    [Stream::Output, Stream::Error].map(|stream| {
                        (here(JobFile::Spool(stream)), (self.reach(host), JobFile::Output(stream)))
                    })
                };
                context.submit_host.iter().flat_map(deliver).collect()
            }
        };
        Ok((Errand { job: context, attempt: id.attempt }, copies))
    }
}
