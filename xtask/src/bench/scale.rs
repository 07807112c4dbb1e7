//! A cluster of simulated agents, with 20 jobs for each node. Every job takes a whole node.

use std::{
    cell::RefCell,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{
    cluster::{self, FIRST_COPY, cpu_seconds_of, memory_of, pid_of, sh},
    sheet::{A_SECOND, MIB, MS, SECONDS, Sheet, Unit, milliseconds, seconds, wait},
    system::System,
};

const JOBS_PER_NODE: usize = 20;
const JOB_BYTES: usize = 2048;
const WHOLE_NODE: [&str; 2] = ["-l", "nodes=1:ppn=32,walltime=1:00:00"];
/// How many nodes are without a job at any time while the rate is taken.
const AT_ONCE: usize = 32;

struct Swarm(Child, RefCell<(ChildStdin, BufReader<ChildStdout>)>);

impl Drop for Swarm {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Swarm {
    fn start() -> Result<Self> {
        let mut command = Command::new(cluster::swarm()?);
        let mut child =
            command.arg("agents").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        Ok(Self(child, RefCell::new((input, BufReader::new(output)))))
    }

    fn ask(&self, command: &str) -> Result<f64> {
        let ((input, output), mut answer) = (&mut *self.1.borrow_mut(), String::new());
        writeln!(input, "{command}")?;
        output.read_line(&mut answer)?;
        answer.trim().parse().with_context(|| format!("the swarm failed at {command:?}"))
    }

    fn await_running(&self, jobs: usize) -> Result<()> {
        wait(Duration::from_millis(20), || Ok(self.ask("running")? >= jobs as f64))
    }
}

pub fn measure(sheet: &Sheet, ours: &System, nodes: usize) -> Result<()> {
    let jobs = JOBS_PER_NODE * nodes;
    let place = ours.workplace(&format!("#{}\n", "x".repeat(62)).repeat(JOB_BYTES / 64))?;
    let swarm = Swarm::start()?;
    // The real node, which is only the submit host, counts against the limit on nodes.
    let nodes = nodes - 1;

    // One node joins and one job comes to wait in the usual way. The rest are copies of those.
    sh("pbsnodes -o n1")?;
    swarm.ask("join 1")?;
    cluster::until("kubectl get pbsnode sim1 --no-headers 2>&1 || true", |row| {
        row.contains("free")
    })?;
    sh("kubectl get pbsnode sim1 -o json --show-managed-fields > node.json")?;
    ours.submit(&place, &WHOLE_NODE)?;
    let waiting = ours.submit(&place, &WHOLE_NODE)?;
    cluster::choose_original("Queued")?;
    cluster::stop_operator()?;
    let loading = seconds(|| {
        sh(&format!("$swarm copy 2 {} < node.json", nodes - 1))?;
        cluster::copy_jobs(FIRST_COPY, jobs - 2, "--varied")?;
        swarm.ask(&format!("join {nodes}")).map(drop)
    })?;
    sheet.note(&format!("Storing {nodes} simulated nodes and {jobs} jobs"), SECONDS, loading);

    cluster::start_operator()?;
    let (since, operator) = (Instant::now(), pid_of("operator")?);
    for (name, running) in [("the first job starts", 2), ("every node has a job", nodes)] {
        swarm.await_running(running)?;
        sheet.note(
            &format!("From the operator's start until {name}"),
            SECONDS,
            since.elapsed().as_secs_f64(),
        );
    }
    sheet.note("The operator's CPU time until then", SECONDS, cpu_seconds_of(&operator)?);

    let refill = |_| Ok(swarm.ask("turn 1 1")? * 1000.0);
    sheet.compare("A freed node refilled", MS, &[("kube-pbs", &|| (0..35).map(refill).collect())]);
    let turned = (jobs / (2 * sheet.rounds())).min(1000);
    let rate = || Ok(vec![turned as f64 / swarm.ask(&format!("turn {turned} {AT_ONCE}"))?]);
    let (used, since) = (cpu_seconds_of(&operator)?, Instant::now());
    sheet.compare("Jobs ended and replaced", A_SECOND, &[("kube-pbs", &rate)]);
    let share = (cpu_seconds_of(&operator)? - used) / since.elapsed().as_secs_f64();
    sheet.note("The operator meanwhile", Unit::Cost("% of a core"), 100.0 * share);

    let submit = |_| ours.submit(&place, &WHOLE_NODE).map(drop);
    let submissions = || Ok(vec![100.0 / seconds(|| (0..100).try_for_each(submit))?]);
    sheet.compare("qsub calls in a loop", A_SECOND, &[("kube-pbs", &submissions)]);
    sheet.note("The operator's peak memory so far", MIB, memory_of(&operator, "VmHWM")?);
    for words in [&format!("qstat {waiting}"), "qstat", "showq", "pbsnodes"] {
        let run = || milliseconds(|| sh(&format!("{words} > /dev/null")).map(drop));
        sheet.compare(words, MS, &[("kube-pbs", &run)]);
    }
    sheet.note("The operator's peak memory with those", MIB, memory_of(&operator, "VmHWM")?);
    sheet.note(
        "The API server's peak memory",
        MIB,
        memory_of(&pid_of("kube-apiserver")?, "VmHWM")?,
    );
    Ok(())
}
