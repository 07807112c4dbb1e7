//! The environment that Torque gives a job.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use pbs_protocol::{JobContext, Launch};
use pbs_supervisor::{Account, Pool, tasks::SECRET_VARIABLE};
use pbs_syntax::{JobId, NodeName, Part};

use crate::{accounts::SYSTEM_PATH, host::Host};

pub type Environment = BTreeMap<String, String>;

/// What `qsub -V` from inside a job brings along, and must not pass for the new job's own.
const PER_JOB: &[&str] =
    &["PBS_ARRAYID", "PBS_ARRAY_INDEX", "PBS_ARRAY_ID", "PBS_WALLTIME", "PBS_O_INITDIR"];

fn set(env: &mut Environment, name: &str, value: impl ToString) {
    env.insert(name.to_owned(), value.to_string());
}

/// The variables that follow from the job alone. Output paths may use these.
pub fn of_job(job: &JobContext, account: &Account, node: &NodeName) -> Environment {
    let options = &job.options;
    let home = account.home.display().to_string();
    let queue = options.queue.as_deref().unwrap_or_default();
    let mut env = Environment::new();
    set(&mut env, "PBS_O_HOME", &home);
    set(&mut env, "PBS_O_LOGNAME", &account.name);
    set(&mut env, "PBS_O_HOST", node);
    set(&mut env, "PBS_O_QUEUE", queue);
    let passed = options.env.iter().filter(|(name, _)| !PER_JOB.contains(&name.as_str()));
    env.extend(passed.map(|(name, value)| (name.clone(), value.0.clone())));
    let binary = options.binary_env.iter().filter(|(name, _)| !PER_JOB.contains(&name.as_str()));
    for (name, bytes) in binary.filter_map(|(name, text)| Some((name, STANDARD.decode(text).ok()?)))
    {
        set(&mut env, name, String::from_utf8_lossy(&bytes));
    }

    set(&mut env, "PBS_O_WORKDIR", options.work_dir.as_ref().unwrap_or(&home));
    set(&mut env, "PBS_O_SERVER", job.id.server);
    set(&mut env, "PBS_QUEUE", queue);
    set(&mut env, "PBS_JOBID", job.id);
    let name = options.job_name.as_deref().unwrap_or_default();
    set(&mut env, "PBS_JOBNAME", name);
    if let Some(index) = job.id.index() {
        set(&mut env, "PBS_JOBNAME", format!("{name}-{index}"));
        set(&mut env, "PBS_ARRAYID", index);
        set(&mut env, "PBS_ARRAY_INDEX", index);
        set(&mut env, "PBS_ARRAY_ID", JobId { part: Part::Array, ..job.id });
    }
    set(&mut env, "HOME", home);
    set(&mut env, "USER", &account.name);
    set(&mut env, "LOGNAME", &account.name);
    set(&mut env, "HOSTNAME", node);
    env
}

/// The exact values of the variables that `env` can hold only roughly. One that the batch system has
/// set anew stays as it is, and one that it has put something in front of, as `PATH`, keeps that.
pub fn exact_values(
    job: &JobContext,
    env: &Environment,
) -> Result<BTreeMap<String, Vec<u8>>, String> {
    let mut values = BTreeMap::new();
    for (name, text) in &job.options.binary_env {
        let bytes = STANDARD
            .decode(text)
            .map_err(|error| format!("binaryEnv.{name} is not base64: {error}"))?;
        let front =
            env.get(name).and_then(|value| value.strip_suffix(&*String::from_utf8_lossy(&bytes)));
        values.extend(front.map(|front| (name.clone(), [front.as_bytes(), &bytes].concat())));
    }
    Ok(values)
}

/// Adds the variables that describe this run on this node.
pub fn add_run(
    env: &mut Environment,
    launch: &Launch,
    node_file: &Path,
    scratch: &Path,
    host: &Host,
) {
    let Launch { job, slice, terms, .. } = launch;
    // A command has no profile to set its PATH, and its user meant the program that they see.
    let submitters_path = env.get("PBS_O_PATH").filter(|_| job.options.script.is_none());
    let path = env.get("PATH").or(submitters_path).map_or(SYSTEM_PATH, String::as_str).to_owned();
    let commands = host.settings.job_commands_dir();
    set(env, "PATH", format!("{}:{path}", commands.display()));
    set(env, "TMPDIR", scratch.display());

    set(env, pbs_protocol::SOCKET_VARIABLE, host.settings.socket.display());
    set(env, SECRET_VARIABLE, &launch.secret);
    set(env, "ENVIRONMENT", "BATCH");
    set(
        env,
        "PBS_ENVIRONMENT",
        if job.options.interactive { "PBS_INTERACTIVE" } else { "PBS_BATCH" },
    );
    set(env, "PBS_VERSION", "TORQUE-6.1.3");
    set(env, "PBS_GPUFILE", format!("{}gpu", node_file.display()));
    set(env, "PBS_NP", terms.slices.iter().map(|slice| slice.ranks).sum::<u32>());
    set(env, "PBS_NUM_NODES", terms.slices.len());
    set(env, "PBS_NUM_PPN", terms.cores_per_node);
    set(env, "PBS_NODENUM", launch.position);
    set(
        env,
        "PBS_VNODENUM",
        terms.slices.iter().take(launch.position).map(|slice| slice.ranks).sum::<u32>(),
    );
    set(env, "PBS_TASKNUM", 1);
    if let Some(walltime) = terms.limits.walltime {
        set(env, "PBS_WALLTIME", walltime.0);
    }
    if let Some(directory) = &job.options.init_dir {
        set(env, "PBS_O_INITDIR", directory);
    }
    if let Some(threads) = terms.threads {
        set(env, "NCPUS", threads);
        set(env, "OMP_NUM_THREADS", threads);
    }
    if !launch.setup.gpu_devices.is_empty() {
        // CUDA counts only the devices that it can open, so under a cgroup the job's are the first.
        let numbers = (0..)
            .zip(slice.gpus.iter())
            .map(|(rank, gpu)| if host.pool == Pool::Affinity { gpu } else { rank });
        set(
            env,
            "CUDA_VISIBLE_DEVICES",
            numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(","),
        );
        set(env, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    }

    for name in [
        "PBS_NODEFILE",
        "PBS_TASK_NODEFILE",
        "OMPI_MCA_orte_default_hostfile",
        "PRTE_MCA_prte_default_hostfile",
    ] {
        set(env, name, node_file.display());
    }
    // MPI launchers take pbs_tmrsh for their ssh. One built for Torque's TM library must not try that.
    for name in [
        "OMPI_MCA_plm_rsh_agent",
        "PRTE_MCA_plm_ssh_agent",
        "HYDRA_LAUNCHER_EXEC",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC",
    ] {
        set(env, name, commands.join("pbs_tmrsh").display());
    }
    for (name, value) in [
        ("OMPI_MCA_plm", "^tm"),
        ("PRTE_MCA_plm", "^tm"),
        ("HYDRA_LAUNCHER", "rsh"),
        ("I_MPI_HYDRA_BOOTSTRAP", "rsh"),
    ] {
        set(env, name, value);
    }
}
