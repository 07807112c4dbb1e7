//! The environment that Torque gives a job.

use std::{collections::BTreeMap, path::Path};

use pbs_protocol::{JobContext, ScriptLaunch};
use pbs_supervisor::Account;
use pbs_syntax::{JobId, NodeName, Part};

use crate::{Settings, accounts::SYSTEM_PATH};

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
    let passed = options.env.iter().filter(|(name, _)| !PER_JOB.contains(&name.as_str()));
    env.extend(passed.map(|(name, value)| (name.clone(), value.0.clone())));

    set(&mut env, "PBS_O_WORKDIR", options.work_dir.as_ref().unwrap_or(&home));
    set(&mut env, "PBS_O_QUEUE", queue);
    set(&mut env, "PBS_O_SERVER", JobId::SERVER);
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

/// Adds the variables that describe this run.
pub fn add_run(
    env: &mut Environment,
    job: &JobContext,
    script: &ScriptLaunch,
    node_file: &Path,
    settings: &Settings,
) {
    // A command has no profile to set its PATH, and its user meant the program that they see.
    let submitters_path = env.get("PBS_O_PATH").filter(|_| job.options.script.is_none()).cloned();
    let path = submitters_path
        .unwrap_or_else(|| format!("{}:{SYSTEM_PATH}", settings.commands_dir().display()));
    env.entry("PATH".to_owned()).or_insert(path);

    set(env, pbs_protocol::SOCKET_VARIABLE, settings.socket.display());
    set(env, "ENVIRONMENT", "BATCH");
    set(env, "PBS_ENVIRONMENT", "PBS_BATCH");
    set(env, "PBS_VERSION", "TORQUE-6.1.3");
    set(env, "PBS_NODEFILE", node_file.display());
    set(env, "PBS_GPUFILE", format!("{}gpu", node_file.display()));
    set(env, "PBS_NP", script.ranks.iter().map(|(_, ranks)| ranks).sum::<u32>());
    set(env, "PBS_NUM_NODES", script.ranks.len());
    set(env, "PBS_NUM_PPN", script.cores_per_node);
    set(env, "PBS_NODENUM", 0);
    set(env, "PBS_VNODENUM", 0);
    set(env, "PBS_TASKNUM", 1);
    if let Some(walltime) = script.limits.walltime {
        set(env, "PBS_WALLTIME", walltime.0);
    }
    if let Some(directory) = &job.options.init_dir {
        set(env, "PBS_O_INITDIR", directory);
    }
    if let Some(threads) = script.threads {
        set(env, "NCPUS", threads);
        set(env, "OMP_NUM_THREADS", threads);
    }
}
