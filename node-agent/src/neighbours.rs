//! Living beside pods: the fence around the running jobs, and the limit on all their memory.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use pbs_protocol::{FenceState, HostReport};
use pbs_supervisor::{
    Pool,
    fence::{Fence, Method},
};
use pbs_syntax::{IndexSet, RunId, Size};
use serde::Deserialize;

/// How often the fence is read back, and so the longest that a kubelet restart leaves it open.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// CPUs stay fenced this long after their job, since moving the fence makes the kernel rebuild its scheduler.
const LINGER: Duration = Duration::from_secs(2);

/// The kubelet's checkpoint of its CPU manager.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CpuManager {
    policy_name: String,
    /// CPUs by pod UID and container.
    #[serde(default)]
    entries: BTreeMap<String, BTreeMap<String, IndexSet>>,
}

pub struct Neighbours {
    pool: Pool,
    /// `None` on a node that has no kubelet.
    fence: Option<Fence>,
    checkpoint: PathBuf,
    /// The CPUs of each run that wants a fence, and when it ended.
    runs: HashMap<RunId, (IndexSet, Option<Instant>)>,
    /// What the fence was last set to; unknown in a new agent.
    fenced: Option<IndexSet>,
    /// A limit that is yet to be set.
    memory: Option<Size>,
    pub report: HostReport,
}

impl Neighbours {
    pub fn new(pool: Pool, fence: Option<Fence>, kubelet_dir: &Path) -> Self {
        let checkpoint = kubelet_dir.join("cpu_manager_state");
        Self {
            pool,
            fence,
            checkpoint,
            runs: HashMap::new(),
            fenced: None,
            memory: None,
            report: HostReport::default(),
        }
    }

    /// Follow it with [`Self::tend`] before the run starts.
    pub fn add(&mut self, run: RunId, cpus: IndexSet) {
        self.runs.insert(run, (cpus, None));
    }

    pub fn drop_ended(&mut self) {
        self.runs.retain(|_, (_, ended)| ended.is_none());
    }

    pub fn remove(&mut self, run: RunId) {
        self.runs.entry(run).and_modify(|(_, ended)| *ended = Some(Instant::now()));
    }

    pub fn limit_memory(&mut self, limit: Size) {
        self.memory = Some(limit);
        self.apply_memory_limit();
    }

    /// A lower limit must not kill what is running, so it waits until the jobs are within it.
    fn apply_memory_limit(&mut self) {
        self.memory.take_if(|limit| self.pool.limit_memory(*limit).unwrap_or(false));
    }

    /// Brings the host in line with the runs, and the report in line with the host.
    pub fn tend(&mut self) {
        self.apply_memory_limit();
        self.runs.retain(|_, (_, ended)| ended.is_none_or(|ended| ended.elapsed() < LINGER));
        let Some(fence) = &mut self.fence else { return };

        // While a kubelet rewrites the file, what was known stands.
        if let Some(manager) = fs::read(&self.checkpoint)
            .ok()
            .and_then(|bytes| serde_json::from_slice::<CpuManager>(&bytes).ok())
        {
            let known = self.report.grants.take().unwrap_or_default();
            let grants = manager.entries.into_iter().map(|(pod, containers)| {
                (pod, containers.values().flat_map(IndexSet::iter).collect())
            });
            let clear = grants
                .filter(|(pod, cpus)| known.get(pod) == Some(cpus) || fence.is_clear(pod, cpus));
            self.report.grants = (manager.policy_name == "static").then(|| clear.collect());
        }
        // The static manager keeps pods off by itself, and narrowing would unpin its Guaranteed pods.
        let is_kubelets = self.report.grants.is_some();
        let mut wanted = IndexSet::default();
        self.runs.values().filter(|_| !is_kubelets).for_each(|(cpus, _)| wanted.add_all(cpus));

        let is_in_place = self.fenced.as_ref() == Some(&wanted) && fence.check(&wanted).is_ok();
        let result = if is_in_place { Ok(()) } else { fence.set(&wanted) };
        self.fenced = result.is_ok().then_some(wanted);
        self.report.fence = Some(match (result, fence.method) {
            (Err(error), _) => FenceState::Open(error.to_string()),
            _ if is_kubelets => FenceState::StaticCpuManager,
            (_, Method::Partition) => FenceState::Partition,
            (_, Method::Narrowing) => FenceState::NarrowedPods,
        });
    }
}
