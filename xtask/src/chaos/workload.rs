//! The users. They submit jobs of every kind from every node, and note what they were told.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use serde_json::json;

use super::{
    cluster::{Cluster, eventually, now, output},
    evidence::Submitted,
    joined,
};

const USERS: usize = 4;
/// In all they stay below the number of finished jobs that the server keeps.
const MOST_JOBS_EACH: usize = 19_000 / USERS;
/// Enough to keep every core busy, and few enough to end soon after the last fault.
const BACKLOG: u64 = 60;
/// In tenths of a second. Such a job ends only if it is ended.
const ENDLESS: u32 = 36_000;

pub fn submit(
    cluster: &Cluster,
    script: &Path,
    mut random: Rng,
    until: Instant,
) -> Result<Vec<Submitted>> {
    let script = &script.display().to_string();
    thread::scope(|scope| {
        let start = |number| {
            let user = User { cluster, script, number, random: random.fork(), jobs: Vec::new() };
            scope.spawn(move || user.work(until))
        };
        let users: Vec<_> = (0..USERS).map(start).collect();
        Ok(users.into_iter().map(joined).collect::<Result<Vec<_>>>()?.concat())
    })
}

struct User<'a> {
    cluster: &'a Cluster,
    script: &'a str,
    number: usize,
    random: Rng,
    jobs: Vec<Submitted>,
}

impl User<'_> {
    fn work(mut self, until: Instant) -> Result<Vec<Submitted>> {
        // How often this is asked depends on timing, so it must not draw on the seed.
        let mut unseeded = Rng::new();
        while Instant::now() < until && self.jobs.len() < MOST_JOBS_EACH {
            let node = &self.cluster.nodes[unseeded.usize(..self.cluster.nodes.len())];
            if self.cluster.unfinished(node).is_ok_and(|count| count < BACKLOG) {
                (0..5).try_for_each(|_| self.submit_any(node))?;
            } else {
                thread::sleep(Duration::from_millis(500));
            }
        }
        Ok(self.jobs)
    }

    fn submit_any(&mut self, node: &str) -> Result<()> {
        let tenths =
            if self.random.u8(..25) == 0 { self.random.u32(20..80) } else { self.random.u32(..4) };
        match self.random.u8(..100) {
            0..55 => {
                let job = self.new_job("plain");
                self.qsub(node, job, tenths, Vec::new());
            }
            55..61 => {
                let job = Submitted { elements: self.random.u32(2..=20), ..self.new_job("array") };
                let range = format!("1-{}%{}", job.elements, self.random.u32(1..=20));
                self.qsub(node, job, tenths.min(3), vec!["-t".to_owned(), range]);
            }
            61..73 => {
                let job =
                    Submitted { nodes: self.random.usize(2..=3), ..self.new_job("multi-node") };
                self.qsub(node, job, tenths, Vec::new());
            }
            73..88 => {
                let mut job = self.new_job("dependent");
                let mut recent =
                    self.jobs.iter().rev().filter(|job| job.elements == 0 && !job.is_manifest);
                let Some((parent, id)) =
                    recent.find_map(|job| Some((job.tag.clone(), job.id.clone()?)))
                else {
                    return Ok(());
                };
                job.parent = Some(parent);
                self.qsub(node, job, tenths, vec![format!("-Wdepend=afterok:{id}")]);
            }
            88..96 => return self.submit_and_cancel(node),
            96..98 => {
                let job = Submitted { overruns: true, ..self.new_job("over its walltime") };
                self.qsub(node, job, ENDLESS, vec!["-lwalltime=2".to_owned()]);
            }
            _ => return self.reuse_a_name(tenths),
        }
        Ok(())
    }

    fn new_job(&mut self, kind: &'static str) -> Submitted {
        let tag = format!("u{}j{}", self.number, self.jobs.len());
        Submitted {
            tag,
            kind,
            at: now(),
            nodes: 1,
            is_rerunnable: self.random.u8(..4) > 0,
            ..Submitted::default()
        }
    }

    fn words(&mut self, job: &Submitted, tenths: u32) -> Vec<String> {
        let code = if self.random.u8(..8) == 0 { self.random.u8(1..99) } else { 0 };
        let extra = match self.random.u8(..10) {
            _ if job.nodes > 1 => "tasks",
            0 => "daemon",
            _ => "-",
        };
        ["bash", self.script, &job.tag, &tenths.to_string(), &code.to_string(), extra]
            .map(Into::into)
            .into()
    }

    fn qsub(&mut self, node: &str, mut job: Submitted, tenths: u32, options: Vec<String>) {
        let mut qsub = self.cluster.command("qsub", node);
        qsub.args([
            "-N",
            &job.tag,
            "-o",
            "/dev/null",
            "-j",
            "oe",
            "-r",
            if job.is_rerunnable { "y" } else { "n" },
        ]);
        qsub.arg(format!("-lnodes={}", job.nodes))
            .args(options)
            .arg("--")
            .args(self.words(&job, tenths));
        job.id = output(&mut qsub).ok();
        self.jobs.push(job);
    }

    /// The job is long enough that a `qdel` which was acknowledged and then forgotten would show.
    fn submit_and_cancel(&mut self, node: &str) -> Result<()> {
        let job = Submitted {
            is_cancelled: true,
            nodes: self.random.usize(1..=2),
            ..self.new_job("cancelled")
        };
        // Ahead of the backlog, so that most have started. Without an id, only walltime can end it.
        self.qsub(node, job, ENDLESS, ["-p", "100", "-lwalltime=60"].map(Into::into).into());
        thread::sleep(Duration::from_millis(self.random.u64(..600)));
        let Some(job) = self.jobs.last_mut() else { return Ok(()) };
        let mut nodes = self.cluster.nodes.iter().cycle();
        if let Some(id) = &job.id {
            eventually(|| {
                let node = nodes.next().ok_or(anyhow!("there are no nodes"))?;
                match output(self.cluster.command("qdel", node).arg(id)) {
                    Err(error) if !error.to_string().contains("COMPLETE") => Err(error),
                    _ => Ok(()),
                }
            })?;
        }
        job.overruns = job.id.is_none() || now() - job.at > 30.0;
        Ok(())
    }

    /// Applies a job that never ends, deletes it, and applies another under the same name.
    fn reuse_a_name(&mut self, tenths: u32) -> Result<()> {
        let name = format!("u{}j{}", self.number, self.jobs.len());
        for is_deleted in [true, false] {
            let kind = if is_deleted { "manifest, deleted" } else { "manifest, under a used name" };
            let job = Submitted {
                id: Some(name.clone()),
                is_manifest: true,
                is_deleted,
                ..self.new_job(kind)
            };
            let words = self.words(&job, if is_deleted { ENDLESS } else { tenths });
            let script = format!("#PBS -p 100\nexec \"{}\"", words.join("\" \""));
            let spec =
                json!({"jobName": job.tag, "script": script, "rerunnable": job.is_rerunnable});
            let manifest = json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": "PbsJob", "metadata": {"name": name}, "spec": spec});
            self.cluster
                .insist(&format!("printf %s '{manifest}' | kubectl apply --validate=false -f -"))?;
            self.jobs.push(job);
            if is_deleted {
                thread::sleep(Duration::from_millis(self.random.u64(..600)));
                self.cluster.insist(&format!(
                    "kubectl delete pbsjob {name} --ignore-not-found --wait=false"
                ))?;
            }
        }
        Ok(())
    }
}
