//! A private Slurm, tuned for throughput and spared cgroups and accounting.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Result, ensure};

use super::{CORES, sheet::wait, system::System};
use crate::shell;

pub struct Daemons(Vec<Child>);

impl Drop for Daemons {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|daemon| drop(daemon.kill().and_then(|()| daemon.wait())));
    }
}

pub fn install() -> Result<PathBuf> {
    shell::unpack_debian(
        "slurm",
        &["slurmctld", "slurmd", "slurm-client", "munge", "mpich", "libmpich-dev"],
    )
}

/// Starts the Slurm that is mounted at `slurm` in the working directory, for the same user as `ours`.
pub fn start(ours: &System) -> Result<(Daemons, System)> {
    let directory = &std::env::current_dir()?;
    let (here, config) = (directory.display(), directory.join("slurm.conf"));
    let find = |program| {
        Ok::<_, anyhow::Error>(which::which_in(
            program,
            Some(format!("{here}/slurm/usr/bin:{here}/slurm/usr/sbin")),
            directory,
        )?)
    };
    let libraries = format!("{here}/slurm/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let env = vec![
        ("SLURM_CONF", config.clone()),
        ("PATH", format!("{here}/slurm/usr/bin:/usr/bin:/bin").into()),
        ("LD_LIBRARY_PATH", format!("{libraries}:{libraries}/slurm-wlm").into()),
    ];
    fs::write(
        &config,
        format!(
            "ClusterName=bench\nSlurmctldHost=localhost\nSlurmUser=root\nAuthInfo=socket={here}/munge.socket\n\
             PluginDir={libraries}/slurm-wlm\nStateSaveLocation={here}/state\nSlurmdSpoolDir={here}/spool\n\
             SlurmctldPidFile={here}/slurmctld.pid\nSlurmdPidFile={here}/slurmd.pid\nMailProg=/bin/true\n\
             SlurmctldDebug=error\nSlurmdDebug=error\nMpiDefault=none\nMaxJobCount=100000\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_Core\nTaskPlugin=task/none\n\
             ProctrackType=proctrack/linuxproc\nSlurmdParameters=config_overrides\n\
             SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,default_queue_depth=1000\n\
             NodeName=localhost CPUs={CORES}\nPartitionName=batch Nodes=ALL Default=YES State=UP\n"
        ),
    )?;
    let command = |program: &str, args: &[&str]| {
        let mut command = Command::new(find(program.to_owned())?);
        command.args(args).envs(env.clone());
        anyhow::Ok(command)
    };
    let mut daemons = Daemons(Vec::new());
    let mut start = |program: &str, args: &[&str]| {
        daemons.0.push(
            command(program, args)?
                .stderr(fs::File::create(directory.join(format!("{program}.log")))?)
                .spawn()?,
        );
        anyhow::Ok(())
    };
    let file = |option: &str, name: &str| format!("--{option}={here}/{name}");
    shell::run(&mut command("mungekey", &[&file("keyfile", "munge.key")])?)?;
    let files = [
        ("key-file", "munge.key"),
        ("socket", "munge.socket"),
        ("pid-file", "munge.pid"),
        ("seed-file", "munge.seed"),
    ];
    let files = files.map(|(option, name)| file(option, name));
    start(
        "munged",
        &[&["--foreground", "--force"][..], &files.each_ref().map(String::as_str)].concat(),
    )?;
    let poll = Duration::from_millis(100);
    wait(poll, || Ok(directory.join("munge.socket").exists()))?;
    start("slurmctld-wlm", &["-D"])?;
    start(
        "slurmd-wlm",
        &["-D", "-N", "localhost", "-d", &find("slurmstepd-wlm".into())?.to_string_lossy()],
    )?;
    wait(poll, || {
        let are_up = daemons.0.iter_mut().all(|daemon| matches!(daemon.try_wait(), Ok(None)));
        ensure!(
            are_up,
            "a Slurm daemon ended:\n{}",
            shell::output(Command::new("sh").args(["-c", "tail *.log"]))?
        );
        Ok(command("sinfo", &["--noheader", "--format=%T"])?.output()?.stdout == b"idle\n")
    })?;

    let system = System {
        submit: find("sbatch".into())?,
        array_option: "--array",
        hold_option: "--hold",
        after_option: "--dependency=afterok:",
        cores_option: "--ntasks=",
        slots: &["--ntasks=4"],
        on_every_slot: "srun",
        on_one_slot: "srun --ntasks=1",
        start_mpi: "srun --mpi=pmi2",
        unfinished: "squeue --noheader",
        env: env.clone(),
        ..ours.clone()
    };
    Ok((daemons, system))
}
