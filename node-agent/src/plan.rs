//! Turns a launch into a task for a supervisor, which then needs no further look-up.

use std::path::{Path, PathBuf};

use pbs_protocol::{JobContext, Launch, RunAs};
use pbs_supervisor::{Account, Destination, Exec, Hook, HookOwner, Hooks, Program, Task, record};
use pbs_syntax::{Keep, NodeName, Outcome, Stream};

use crate::{
    environment::{self, Environment},
    host::{Host, decline, refuse},
    spool::private_directory,
};

const DEFAULT_HOOK_TIMEOUT: u32 = 300;

impl Host {
    /// The task for a launch, or the outcome of one that cannot be carried out.
    pub async fn task(&self, launch: &Launch, borrows_slot: bool) -> Result<Task, Outcome> {
        let Launch { run, job, slice, setup, .. } = launch;
        let (cpus, numa_nodes) = self
            .topology
            .locate(slice)
            .ok_or_else(|| decline(format!("it has no slots {}", slice.cores)))?;
        let account = self.account(job, &slice.node).await?;
        self.check_groups(&account, &launch.acl_groups).await?;
        self.tend();

        // The same on every node, since MPI launchers hand their own `TMPDIR` to all ranks.
        let name = format!("pbs-{}-{}-{}", job.id.number, run.attempt, &launch.secret[..8]);
        let scratch = setup
            .scratch_dir
            .as_ref()
            .map_or_else(|| self.default_scratch(), PathBuf::from)
            .join(name);
        let directory = self.spool.run_directory(*run);
        let program = self.program(launch, account, &directory, &scratch)?;
        let header = record::Header {
            format: record::FORMAT,
            run: *run,
            slice: slice.clone(),
            incarnation: self.spool.incarnation.clone(),
            pool: self.pool.clone(),
            scratch,
            spools: program.streams.iter().flatten().any(|stream| stream.spool.is_some()),
            stages_out: launch.position == 0 && job.options.stage_out.is_some(),
            borrows_slot,
        };
        let gpus = (0..).zip(&setup.gpu_devices);
        let denied_devices = gpus
            .filter(|(gpu, _)| !slice.gpus.contains(*gpu))
            .map(|(_, device)| device.into())
            .collect();
        let hooks = self.hooks(launch, &program).await;
        Ok(Task {
            directory,
            kept_output: self.spool.kept_output(job.uid),
            memory_limit: slice.memory_limit().or(launch.terms.memory_cap),
            most_processes: self.process_table.share_of_run(&cpus),
            header,
            cpus,
            numa_nodes,
            denied_devices,
            address: setup.address,
            program,
            hooks,
        })
    }

    fn program(
        &self,
        launch: &Launch,
        account: Account,
        directory: &Path,
        scratch: &Path,
    ) -> Result<Program, Outcome> {
        let Launch { job, slice, terms, .. } = launch;
        let (options, node, is_first) = (&job.options, &slice.node, launch.position == 0);
        if matches!(job.run_as, RunAs::Guest(_)) {
            private_directory(&account.home, &account).map_err(decline)?;
        }
        let mut env = environment::of_job(job, &account, node);
        let streams = (is_first && !options.interactive)
            .then(|| self.streams(launch, &account, &env))
            .transpose()?;
        // Open MPI looks for a file named as the job.
        let node_file = directory.join(job.id.to_string());
        environment::add_run(&mut env, launch, &node_file, scratch, self);

        let shell = options
            .shell
            .as_deref()
            .and_then(|list| shell_for(list, node))
            .unwrap_or(account.shell.clone());
        env.insert("SHELL".to_owned(), shell.display().to_string());
        let work_dir = PathBuf::from(&env["PBS_O_WORKDIR"]);
        let default_start = if options.script.is_none() && !options.interactive {
            &work_dir
        } else {
            &account.home
        };
        let exec = is_first.then(|| match options.script.clone() {
            _ if options.interactive => Exec::Interactive {
                shell,
                command: Some(options.command.join(" ")).filter(|line| !line.is_empty()),
                commands_dir: self.settings.job_commands_dir(),
            },
            Some(text) => Exec::Script {
                shell,
                text,
                args: options.args.clone(),
                commands_dir: self.settings.job_commands_dir(),
            },
            None => Exec::Command(options.command.clone()),
        });

        let ranks: String = terms
            .slices
            .iter()
            .map(|slice| format!("{}\n", slice.node).repeat(slice.ranks as usize))
            .collect();
        let gpus: String = terms
            .slices
            .iter()
            .flat_map(|slice| slice.gpus.iter().map(|gpu| format!("{}-gpu{gpu}\n", slice.node)))
            .collect();
        let gpu_file = (!gpus.is_empty()).then(|| (PathBuf::from(&env["PBS_GPUFILE"]), gpus));
        let nodes = terms.slices.iter().map(|slice| &slice.node);
        let peers =
            (terms.slices.len() > 1).then(|| pbs_supervisor::tasks::blank_peers(directory, nodes));
        Ok(Program {
            start_directory: options
                .init_dir
                .as_ref()
                .map_or(default_start.clone(), |directory| work_dir.join(directory)),
            files: [(node_file, ranks)].into_iter().chain(gpu_file).chain(peers).collect(),
            umask: job.umask,
            is_rerun: job.is_rerun,
            limits: terms.limits.clone(),
            kill_delay: terms.kill_delay,
            binary_env: environment::exact_values(job, &env).map_err(refuse)?,
            account,
            exec,
            env,
            streams,
        })
    }

    fn streams(
        &self,
        launch: &Launch,
        account: &Account,
        env: &Environment,
    ) -> Result<[Destination; 2], Outcome> {
        let Launch { job, slice, setup, .. } = launch;
        let is_away = job.submit_host.as_ref().is_some_and(|host| *host != slice.node)
            && !setup.shared_paths.iter().any(|path| path == "/");
        if is_away || matches!(job.run_as, RunAs::Guest(_)) {
            private_directory(&self.spool.kept_output(job.uid), account).map_err(decline)?;
        }
        let destination = |stream, kept: Keep| {
            let is_kept = job.options.keep.is_some_and(|keep| keep == kept || keep == Keep::Oe);
            let spool = (is_away && !is_kept).then(|| {
                (self.spool_file(job, stream), setup.shared_paths.iter().map(Into::into).collect())
            });
            Ok(Destination { file: self.output_file(job, stream, account, env)?, spool })
        };
        let of = |stream| match job.options.joined(stream) {
            Stream::Output => destination(Stream::Output, Keep::O),
            Stream::Error => destination(Stream::Error, Keep::E),
        };
        Ok([of(Stream::Output)?, of(Stream::Error)?])
    }

    /// Torque's scripts, in Torque's order.
    async fn hooks(&self, launch: &Launch, program: &Program) -> Hooks {
        let Launch { job, setup, position, .. } = launch;
        let JobContext { options, .. } = job;
        let list = |kind: &str| {
            let suffix = if *position == 0 { "" } else { ".parallel" };
            let admins = [("", HookOwner::Root), (".user", HookOwner::RootForUser)]
                .into_iter()
                .filter_map(|(user, owner)| {
                    Some(Hook {
                        path: Path::new(setup.script_dir.as_ref()?)
                            .join(format!("{kind}{user}{suffix}")),
                        owner,
                    })
                });
            let own = options.resources.value(kind).filter(|_| *position == 0);
            admins
                .chain(own.map(|path| Hook {
                    path: Path::new(&program.env["PBS_O_WORKDIR"]).join(path),
                    owner: HookOwner::User,
                }))
                .collect()
        };
        let (prologues, mut epilogues): (Vec<_>, Vec<_>) = (list("prologue"), list("epilogue"));
        let timeout_seconds = setup.script_timeout.unwrap_or(DEFAULT_HOOK_TIMEOUT);
        if prologues.is_empty() && epilogues.is_empty() {
            return Hooks { timeout_seconds, ..Hooks::default() };
        }
        epilogues.reverse();
        let request = options
            .resources
            .keys()
            .filter_map(|name| Some(format!("{name}={}", options.resources.shown(name)?)));
        let about = [
            job.id.to_string(),
            program.account.name.clone(),
            self.accounts.group_name(program.account.gid).await,
            program.env["PBS_JOBNAME"].clone(),
            request.collect::<Vec<_>>().join(","),
            program.env["PBS_QUEUE"].clone(),
            options.account.clone().unwrap_or_default(),
        ];
        Hooks { prologues, epilogues, timeout_seconds, about }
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
