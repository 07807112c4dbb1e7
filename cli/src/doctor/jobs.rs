//! The doctor's jobs: manifests under one label, so that they can all be deleted again.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use pbs_crds::{PbsJob, PbsJobSpec, PbsJobStatus, Phase, Reason};
use pbs_protocol::{JobQuery, JobView, OutputQuery, Selector};
use pbs_syntax::{ErrorCode, JobOptions, Join, Stream};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use uuid::Uuid;

use super::{Args, Trouble, probe::Probe, trouble};
use crate::server::Server;

const LABEL: &str = "kube-pbs.io/doctor";
const CALLS_AT_ONCE: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// What a job gets beyond the time that it is meant to last.
const LEEWAY: Duration = Duration::from_secs(120);

pub struct Runner {
    pub server: Server,
    jobs: Api<PbsJob>,
    namespace: String,
    /// Tells this doctor's jobs and files from another's.
    pub token: String,
    queue: Option<String>,
    patience: Duration,
    created: usize,
    /// Jobs that remove what others have left on the hosts.
    pub last_jobs: Vec<PbsJobSpec>,
}

/// A job that has ended, or has been given up.
#[derive(Debug, Clone, Default)]
pub struct Ran {
    pub status: PbsJobStatus,
    pub output: String,
    errors: String,
    /// By the doctor's clock, the job ran after the first and before the second.
    pub between: (Timestamp, Timestamp),
}

impl Ran {
    pub fn has_ended(&self) -> bool {
        self.status.phase.is_some_and(Phase::is_final)
    }

    /// Whether it has only not had its turn, which is no fault.
    pub fn was_kept_waiting(&self) -> bool {
        !self.has_ended() && self.status.started_at.is_none()
    }

    pub fn account(&self) -> String {
        let comment = self.status.comment.as_deref().unwrap_or("it has not ended");
        // The job is about to be deleted, and its standard error with it.
        let words = self.errors.split_whitespace().filter(|word| !word.starts_with("---"));
        match words.collect::<Vec<_>>().join(" ") {
            nothing if nothing.is_empty() => comment.to_owned(),
            said => format!("{comment}: {}", pbs_syntax::abridged(&said)),
        }
    }

    /// The JSON that a job which succeeded printed last.
    pub fn answer<T: DeserializeOwned>(&self) -> Option<T> {
        let last = self.output.lines().next_back();
        serde_json::from_str(last.filter(|_| self.status.phase == Some(Phase::Succeeded))?).ok()
    }
}

/// A job of the guest's on `nodes`, which is a value for `-l nodes=`.
pub fn job(nodes: &str, options: JobOptions) -> PbsJobSpec {
    let mut spec = PbsJobSpec { options, ..PbsJobSpec::default() };
    spec.options.resources.set("nodes", nodes);
    spec
}

pub fn probing(nodes: &str, probe: &Probe) -> PbsJobSpec {
    job(nodes, JobOptions { command: probe.command(), ..JobOptions::default() })
}

/// For a job whose exit status says all. A user's would otherwise leave files in their home.
pub fn silenced(mut spec: PbsJobSpec, user: Option<&str>) -> PbsJobSpec {
    spec.user = user.map(str::to_owned);
    (spec.options.output_path, spec.options.join) = (Some("/dev/null".to_owned()), Some(Join::Oe));
    spec
}

impl Runner {
    pub fn new(client: Client, server: Server, args: &Args) -> Self {
        let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace()).to_owned();
        Self {
            jobs: Api::namespaced(client, &namespace),
            namespace,
            server,
            token: Uuid::new_v4().simple().to_string()[..12].to_owned(),
            queue: args.queue.clone(),
            patience: args.wait,
            created: 0,
            last_jobs: Vec::new(),
        }
    }

    /// Runs jobs that are meant to take `lasting`, and returns how each went, in order.
    pub async fn run(
        &mut self,
        specs: Vec<PbsJobSpec>,
        lasting: Duration,
    ) -> Result<Vec<Ran>, Trouble> {
        let created_after = Timestamp::now();
        let names = self.create(specs, lasting + LEEWAY).await?;
        let unseen = Ran { between: (created_after, Timestamp::MAX), ..Ran::default() };
        let mut pending: HashMap<_, _> = names.iter().map(|name| (name, unseen.clone())).collect();
        let (since, mut done) = (Instant::now(), HashMap::new());
        while !pending.is_empty() {
            tokio::time::sleep(POLL_INTERVAL.max(Duration::from_millis(pending.len() as u64)))
                .await;
            let (asked_at, waited) = (Timestamp::now(), since.elapsed());
            let views = self.look_at(pending.keys().copied()).await?;
            let answered_at = Timestamp::now();
            let settled = pending.extract_if(|name, ran| {
                let Some(view) = views.get(*name) else { return waited > self.patience };
                (ran.status, ran.between.1) = (view.status.clone(), answered_at);
                if ran.was_kept_waiting() {
                    ran.between.0 = asked_at;
                    return waited > self.patience || ran.status.reason == Some(Reason::NeverFits);
                }
                ran.has_ended() || waited > self.patience + lasting + 2 * LEEWAY
            });
            done.extend(settled);
        }
        let in_order = names.iter().filter_map(|name| done.remove(name));
        let reads = stream::iter(in_order).map(|ran| self.with_output(ran));
        let results = reads.buffered(CALLS_AT_ONCE).collect().await;
        // A job that still waits must not start in the middle of a later measurement.
        self.delete_all().await?;
        Ok(results)
    }

    pub async fn run_one(&mut self, spec: PbsJobSpec) -> Result<Ran, Trouble> {
        Ok(self.run(vec![spec], Duration::ZERO).await?.pop().unwrap_or_default())
    }

    async fn create(
        &mut self,
        specs: Vec<PbsJobSpec>,
        walltime: Duration,
    ) -> Result<Vec<String>, Trouble> {
        let object = |mut spec: PbsJobSpec| {
            self.created += 1;
            spec.options.resources.set("walltime", &walltime.as_secs().to_string());
            (spec.options.queue, spec.options.mail_points) = (self.queue.clone(), Some("n".into()));
            let mut object = PbsJob::new(&format!("doctor-{}-{}", self.token, self.created), spec);
            object.labels_mut().insert(LABEL.to_owned(), self.token.clone());
            object
        };
        let objects: Vec<_> = specs.into_iter().map(object).collect();
        let params = PostParams::default();
        let creations = stream::iter(&objects).map(|object| self.jobs.create(&params, object));
        let names = creations.buffered(CALLS_AT_ONCE).map_ok(|object| object.name_any());
        names.try_collect().await.or_else(|error| {
            let fix = "give --namespace one where you may apply jobs, and --user only a user whom \
                       you may run as";
            trouble(format!("a job could not be created: {error}"), fix)
        })
    }

    /// Leaves out the jobs that the operator has not seen yet.
    async fn look_at(
        &self,
        names: impl Iterator<Item = &String>,
    ) -> Result<HashMap<String, JobView>, Trouble> {
        let select = |name: &String| Selector::Object {
            namespace: self.namespace.clone(),
            name: name.clone(),
        };
        let query = JobQuery { selectors: names.map(select).collect(), ..JobQuery::default() };
        let (views, refusals) = crate::jobs::list(&self.server, &query).await?;
        if let Some(refusal) = refusals.into_iter().find(|own| own.code != ErrorCode::UnknownJob) {
            return Err(refusal.into());
        }
        let named = |view: JobView| Some((view.options.job_name.clone()?, view));
        Ok(views.into_iter().filter_map(named).collect())
    }

    /// Output that cannot be read stays empty, and the job then has no answer.
    async fn with_output(&self, mut ran: Ran) -> Ran {
        let is_plain = ran.has_ended() && ran.status.array.is_none();
        let Some(job) = ran.status.id.filter(|_| is_plain) else { return ran };
        for (stream, text) in [(Stream::Output, &mut ran.output), (Stream::Error, &mut ran.errors)]
        {
            let query = OutputQuery { job, stream, offset: 0 };
            let chunk = self.server.call(async |server| server.output(query.clone()).await).await;
            *text =
                String::from_utf8_lossy(&chunk.flatten().unwrap_or_default().bytes).into_owned();
        }
        ran
    }

    async fn delete_all(&self) -> Result<(), Trouble> {
        let selector = format!("{LABEL}={}", self.token);
        let (params, own) = (DeleteParams::default(), ListParams::default().labels(&selector));
        match self.jobs.delete_collection(&params, &own).await {
            Ok(_) => Ok(()),
            Err(error) => trouble(
                format!("the doctor's jobs could not be deleted: {error}"),
                format!("kubectl delete pbsjobs -n {} -l {selector}", self.namespace),
            ),
        }
    }

    pub async fn clean_up(&mut self) -> Result<(), Trouble> {
        self.delete_all().await?;
        let last_jobs = std::mem::take(&mut self.last_jobs);
        let results = self.run(last_jobs, Duration::ZERO).await?;
        match results.iter().find(|ran| ran.status.phase != Some(Phase::Succeeded)) {
            None => Ok(()),
            Some(ran) => trouble(
                format!("a file was left in a shared path: {}", ran.account()),
                format!("remove .kube-pbs-doctor-{} from it, or from the user's home", self.token),
            ),
        }
    }
}
