//! This machine: it turns the operator's orders into requests that need no further look-up.

use std::{
    convert::Infallible,
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use pbs_crds::{IsolationKind, NodeFacts};
use pbs_protocol::{JobContext, Launch, PodReport, RunAs, ScriptLaunch};
use pbs_supervisor::{Account, Exec, Pool, Program, Request, Task, fence::Fence, record};
use pbs_syntax::{Cause, IndexSet, NodeName, Outcome, OutputFile, RunId, Slice, Stream};
use rustix::thread::{CpuSet, sched_getaffinity};
use tokio::sync::watch;

use crate::{
    Settings,
    accounts::{Accounts, LookupError},
    environment::{self, Environment},
    install,
    neighbours::{CHECK_INTERVAL, Neighbours},
    spawner::Spawner,
    spool::{Spool, private_directory},
    topology::Topology,
};

pub struct Host {
    settings: Settings,
    topology: Topology,
    pool: Pool,
    neighbours: Mutex<Neighbours>,
    pub pod_report: watch::Sender<PodReport>,
    pub spool: Spool,
    pub spawner: Spawner,
    pub accounts: Accounts,
}

/// The job is at fault, and would be on any attempt.
fn refuse(message: String) -> Outcome {
    Outcome::new(Cause::LaunchFailed, message)
}

/// The node is at fault, and the job may be tried again.
pub fn decline(cause: impl ToString) -> Outcome {
    Outcome::new(Cause::NotStarted, cause.to_string())
}

impl Host {
    pub fn open(settings: Settings) -> io::Result<Self> {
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
            None => {
                install::install(&settings.places)?;
                let pool = Pool::of_host()?;
                let topology = Topology::discover(Path::new("/"), &pool.host_cpus()?)?;
                (pool, topology)
            }
        };
        pool.create(&topology.cpus(), &topology.numa_nodes())?;
        let fence = settings
            .sandbox
            .is_none()
            .then(|| Fence::new(pool.clone(), topology.cpus(), &settings.places.state_dir));
        let neighbours = Mutex::new(Neighbours::new(pool.clone(), fence, &settings.kubelet_dir));
        let spawner = Spawner::new(settings.places.state_dir.clone());
        Ok(Self {
            settings,
            topology,
            pool,
            neighbours,
            pod_report: watch::Sender::default(),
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
        self.pod_report.send_if_modified(|report| {
            std::mem::replace(report, neighbours.report.clone()) != neighbours.report
        });
    }

    pub async fn tend_neighbours(&self) -> Infallible {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            self.tend();
        }
    }

    pub fn facts(&self) -> NodeFacts {
        let uname = rustix::system::uname();
        let uname = [uname.sysname(), uname.nodename(), uname.release(), uname.machine()];
        NodeFacts {
            domains: self.topology.domains(),
            cores: self.topology.cores(),
            isolation: match self.pool {
                Pool::CgroupV2(_) => IsolationKind::CgroupV2,
                Pool::CgroupV1(_) => IsolationKind::CgroupV1,
                Pool::Affinity => IsolationKind::Affinity,
            },
            uname: uname.map(|part| part.to_string_lossy()).join(" "),
            message: self.topology.message.clone(),
        }
    }

    /// The task for a launch, or the outcome of one that cannot be carried out.
    pub async fn task(&self, launch: Launch) -> Result<Task, Outcome> {
        let Launch { run, job, slice, acl_groups, script } = launch;
        let located = self.topology.locate(&slice);
        let (cpus, numa_nodes) =
            located.ok_or_else(|| decline(format!("it has no slots {}", slice.cores)))?;
        let account = self.account(&job, &slice.node).await?;
        self.check_groups(&account, &acl_groups).await?;
        self.tend();
        let directory = self.spool.run_directory(run);
        let program = script
            .map(|script| self.program(&job, script, account, &slice.node, &directory))
            .transpose()?;
        let incarnation = self.spool.incarnation.clone();
        let header = record::Header {
            format: record::FORMAT,
            run,
            slice,
            incarnation,
            pool: self.pool.clone(),
        };
        Ok(Task { directory, header, cpus, numa_nodes, program })
    }

    pub async fn read_request(
        &self,
        job: &JobContext,
        node: &NodeName,
        stream: Stream,
        offset: u64,
    ) -> Result<Request, Outcome> {
        let account = self.account(job, node).await?;
        let env = environment::of_job(job, &account, node);
        let file = |stream| self.output_file(job, stream, &account, &env);
        // Where the streams share a file, it is all shown as output.
        let (file, unless) =
            (file(stream)?, (stream == Stream::Error).then(|| file(Stream::Output)).transpose()?);
        Ok(Request::Read { account, file, unless, offset })
    }

    async fn account(&self, job: &JobContext, node: &NodeName) -> Result<Account, Outcome> {
        let explain = |what: String| {
            move |error| match error {
                LookupError::Unknown => refuse(format!(
                    "there is no {what} on {node}; check the name, or create it there"
                )),
                LookupError::Failed(_) => decline(error),
            }
        };
        let mut account = match &job.run_as {
            RunAs::Guest(guest) => {
                let home = self.spool.guest_home(guest);
                let own = Account {
                    name: "guest".to_owned(),
                    uid: guest.uid,
                    gid: guest.uid,
                    groups: Vec::new(),
                    home,
                    shell: "/bin/sh".into(),
                };
                match &self.settings.sandbox {
                    Some(sandbox) => Account {
                        home: own.home,
                        shell: own.shell,
                        ..self.accounts.user(&sandbox.guest_account).await.map_err(decline)?
                    },
                    None => match self.accounts.user(&guest.uid.to_string()).await {
                        Err(LookupError::Unknown) => own,
                        Err(error) => return Err(decline(error)),
                        Ok(user) => {
                            return Err(refuse(format!(
                                "the guest's uid {} is {}'s on {node}",
                                guest.uid, user.name
                            )));
                        }
                    },
                }
            }
            RunAs::User { name, uid, may_be_system } => {
                // `getent` also takes a uid for a name, which would get around a grant by name.
                let found = self.accounts.user(name).await;
                let found = found.and_then(|account| {
                    if account.name == *name { Ok(account) } else { Err(LookupError::Unknown) }
                });
                let account = found.map_err(explain(format!("user {name}")))?;
                if let Some(uid) = uid.filter(|uid| *uid != account.uid) {
                    return Err(refuse(format!(
                        "{name} has uid {uid} on the submit host but {} on {node}",
                        account.uid
                    )));
                }
                if pbs_syntax::is_system_uid(account.uid) && !may_be_system {
                    return Err(refuse(format!(
                        "{name} is a system account on {node}; run as an ordinary user, or list it in the PbsServer's systemUsers"
                    )));
                }
                account
            }
        };
        if let Some(group) = &job.options.group {
            account.gid =
                self.accounts.group(group).await.map_err(explain(format!("group {group}")))?;
            if !account.groups.contains(&account.gid) {
                return Err(refuse(format!(
                    "{} is not in group {group} on {node}; name a group that `id` lists",
                    account.name
                )));
            }
        }
        Ok(account)
    }

    async fn check_groups(&self, account: &Account, acl: &[String]) -> Result<(), Outcome> {
        for group in acl {
            match self.accounts.group(group).await {
                Ok(gid) if account.groups.contains(&gid) => return Ok(()),
                Ok(_) | Err(LookupError::Unknown) => {}
                Err(error) => return Err(decline(error)),
            }
        }
        let objection = format!(
            "group ACL rejected {}: the queue is for the groups {}; pick another queue",
            account.name,
            acl.join(", ")
        );
        if acl.is_empty() { Ok(()) } else { Err(refuse(objection)) }
    }

    fn output_file(
        &self,
        job: &JobContext,
        stream: Stream,
        account: &Account,
        env: &Environment,
    ) -> Result<OutputFile, Outcome> {
        let directory = match (&job.options.work_dir, &job.run_as) {
            (Some(directory), _) => directory.into(),
            (None, RunAs::Guest { .. }) => self.spool.guest_output(job.uid),
            (None, RunAs::User { .. }) => account.home.clone(),
        };
        let file = job.options.output_file(stream, job.id, &directory, Some(env));
        file.map_err(|message| Outcome {
            exit_status: Some(Outcome::BAD_OUTPUT),
            ..refuse(message)
        })
    }

    fn program(
        &self,
        job: &JobContext,
        script: ScriptLaunch,
        account: Account,
        node: &NodeName,
        directory: &Path,
    ) -> Result<Program, Outcome> {
        let options = &job.options;
        if matches!(job.run_as, RunAs::Guest { .. }) {
            private_directory(&account.home, &account).map_err(decline)?;
            private_directory(&self.spool.guest_output(job.uid), &account).map_err(decline)?;
        }
        let mut env = environment::of_job(job, &account, node);
        let stdout = self.output_file(job, Stream::Output, &account, &env)?;
        let stderr = self.output_file(job, Stream::Error, &account, &env)?;
        // Open MPI looks for a file named as the job.
        let node_file = directory.join(job.id.to_string());
        environment::add_run(&mut env, job, &script, &node_file, &self.settings);

        let shell = options
            .shell
            .as_deref()
            .and_then(|list| shell_for(list, node))
            .unwrap_or(account.shell.clone());
        env.insert("SHELL".to_owned(), shell.display().to_string());
        let work_dir = PathBuf::from(&env["PBS_O_WORKDIR"]);
        let (exec, default_start) = match options.script.clone() {
            Some(text) => (
                Exec::Script {
                    shell,
                    text,
                    args: options.args.clone(),
                    commands_dir: self.settings.commands_dir(),
                },
                account.home.clone(),
            ),
            None => (Exec::Command(options.command.clone()), work_dir.clone()),
        };
        Ok(Program {
            start_directory: options
                .init_dir
                .as_ref()
                .map_or(default_start, |directory| work_dir.join(directory)),
            node_file_text: script
                .ranks
                .iter()
                .map(|(node, ranks)| format!("{node}\n").repeat(*ranks as usize))
                .collect(),
            umask: script.umask,
            is_rerun: script.is_rerun,
            limits: script.limits,
            kill_delay: script.kill_delay,
            account,
            exec,
            env,
            stdout,
            stderr,
            node_file,
        })
    }
}

/// Picks from `-S /bin/bash,/bin/ksh@n2` the entry for this node, else the one for any.
fn shell_for(list: &str, node: &NodeName) -> Option<PathBuf> {
    let for_node = list
        .split(',')
        .find_map(|entry| entry.split_once('@').filter(|(_, host)| node.answers_to(host)));
    for_node
        .map(|(shell, _)| shell)
        .or(list.split(',').find(|entry| !entry.contains('@')))
        .map(PathBuf::from)
}
