//! This machine, and what the agent keeps up on it.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use pbs_crds::{HealthChecks, IsolationKind, NodeFacts};
use pbs_protocol::HostReport;
use pbs_supervisor::{Pool, ProcessTable, fence::Fence, keeper};
use pbs_syntax::{Cause, IndexSet, Outcome, RunId, Slice};
use rustix::thread::{CpuSet, sched_getaffinity};
use tokio::sync::{Notify, watch};

use crate::{
    Settings,
    accounting::Outbox,
    accounts::Accounts,
    health::{self, Doctor},
    install,
    neighbours::{CHECK_INTERVAL, Neighbours},
    operator::Operator,
    spawner::Spawner,
    spool::Spool,
    topology::Topology,
};

/// How long a killed process may take to go, before the agent gives up and says so.
const STRAY_PATIENCE: Duration = Duration::from_secs(30);

pub struct Host {
    pub settings: Settings,
    pub topology: Topology,
    pub pool: Pool,
    pub process_table: ProcessTable,
    neighbours: Mutex<Neighbours>,
    pub host_report: watch::Sender<HostReport>,
    /// What the operator has said to check, and the scratch directory.
    pub checks: watch::Sender<(HealthChecks, Option<String>)>,
    pub spool: Spool,
    pub outbox: Outbox,
    pub delivery_failed: Notify,
    pub spawner: Spawner,
    pub accounts: Accounts,
    pub operator: Operator,
}

/// The job is at fault, and would be on any attempt.
pub fn refuse(message: String) -> Outcome {
    Outcome::new(Cause::LaunchFailed, message)
}

/// The node is at fault, and the job may be tried again.
pub fn decline(cause: impl ToString) -> Outcome {
    Outcome::new(Cause::NotStarted, cause.to_string())
}

impl Host {
    pub fn open(settings: Settings) -> io::Result<Self> {
        if settings.is_pod() {
            install::claim_host(&settings.places)?;
        }
        let spool = Spool::open(&settings.places.state_dir)?;
        let (pool, topology) = match &settings.sandbox {
            Some(sandbox) => {
                let mask = sched_getaffinity(None)?;
                let own: IndexSet = (0..CpuSet::MAX_CPU)
                    .filter(|cpu| mask.is_set(*cpu))
                    .map(|cpu| cpu as u32)
                    .collect();
                (
                    Pool::named(&sandbox.cgroup),
                    Topology::discover(Path::new("/"), &own)?.share(sandbox.share),
                )
            }
            None if !settings.is_pod() => {
                install::install_commands(&settings)?;
                (Pool::Affinity, Topology::default())
            }
            None => {
                install::install_commands(&settings)?;
                let places = &settings.places;
                keeper::ensure(&places.commands().join(install::PROGRAM), &places.keeper())?;
                let pool = Pool::of_host()?;
                let topology = Topology::discover(Path::new("/"), &pool.host_cpus()?)?;
                (pool, topology)
            }
        };
        pool.create(&topology.cpus(), &topology.numa_nodes())?;
        for run in pool.end_strays(&spool.runs()?, STRAY_PATIENCE)? {
            tracing::warn!(%run, "ended a run whose record is gone");
        }
        let process_table = ProcessTable::of_host()?;
        pool.limit_processes(process_table)?;
        let fence = settings
            .is_pod()
            .then(|| Fence::new(pool.clone(), topology.cpus(), &settings.places.state_dir));
        let neighbours = Mutex::new(Neighbours::new(pool.clone(), fence, &settings.kubelet_dir));
        let spawner = Spawner::new(settings.places.state_dir.clone());
        Ok(Self {
            operator: Operator::new(&settings),
            outbox: Outbox::open(&settings.places.state_dir, &spool.runs()?)?,
            checks: watch::Sender::default(),
            settings,
            topology,
            pool,
            process_table,
            delivery_failed: Notify::new(),
            neighbours,
            host_report: watch::Sender::default(),
            spool,
            spawner,
            accounts: Accounts::default(),
        })
    }

    pub fn neighbours(&self) -> MutexGuard<'_, Neighbours> {
        self.neighbours.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the run's cores fenced from the next [`Self::tend`] on, if it wants that.
    pub fn fence_in(&self, run: RunId, slice: &Slice) {
        match self.topology.locate(slice).filter(|_| slice.fenced) {
            Some((cpus, _)) => self.neighbours().add(run, cpus),
            // A partition that lingers would keep this run from its own cores.
            None => self.neighbours().drop_ended(),
        }
    }

    pub fn tend(&self) {
        let mut neighbours = self.neighbours();
        neighbours.tend();
        self.host_report.send_if_modified(|report| {
            std::mem::replace(report, neighbours.report.clone()) != neighbours.report
        });
    }

    pub async fn tend_neighbours(&self) -> Infallible {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            self.tend();
        }
    }

    pub async fn watch_health(&self) -> Infallible {
        let (mut doctor, mut orders) = (Doctor::default(), self.checks.subscribe());
        // Until it is told, the agent does not know which scratch directory counts.
        let _ = orders.changed().await;
        loop {
            let (checks, scratch) = orders.borrow_and_update().clone();
            let trouble = doctor
                .examine(&checks, scratch.map_or_else(|| self.default_scratch(), PathBuf::from))
                .await;
            self.neighbours().report.trouble = trouble;
            self.tend();
            let _ = tokio::time::timeout(health::interval(&checks), orders.changed()).await;
        }
    }

    /// A sandbox's nodes share one `/tmp`, and each needs its own.
    pub fn default_scratch(&self) -> PathBuf {
        if self.settings.sandbox.is_some() {
            self.settings.places.state_dir.clone()
        } else {
            "/tmp".into()
        }
    }

    pub fn facts(&self) -> NodeFacts {
        let uname = rustix::system::uname();
        let uname = [uname.sysname(), uname.nodename(), uname.release(), uname.machine()];
        NodeFacts {
            domains: self.topology.domains(),
            cores: self.topology.cores(),
            gpus: self.topology.gpus.clone(),
            isolation: match self.pool {
                Pool::CgroupV2(_) => IsolationKind::CgroupV2,
                Pool::CgroupV1(_) => IsolationKind::CgroupV1,
                Pool::Affinity => IsolationKind::Affinity,
            },
            uname: uname.map(|part| part.to_string_lossy()).join(" "),
            message: self.topology.message.clone(),
        }
    }
}
