//! What the checker is given: what was asked for, what was done to the cluster, what the jobs wrote
//! down, and what the API server says in the end. Times are seconds on this machine's clock.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde_json::Value;

/// A job's own name, which no other has, and an array index or 0.
pub type Element = (String, u32);

#[derive(Default)]
pub struct Evidence {
    pub submitted: Vec<Submitted>,
    pub faults: Vec<Fault>,
    /// Oldest first.
    pub runs: BTreeMap<Element, Vec<Run>>,
    pub stored: Vec<Stored>,
    /// The command lines of jobs' processes that were there after every job had ended.
    pub leftovers: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Submitted {
    pub tag: String,
    pub kind: &'static str,
    pub at: f64,
    /// What `qsub` printed, or a manifest's name. Without it the job may or may not exist.
    pub id: Option<String>,
    pub is_manifest: bool,
    /// Elements from 1 to this, or 0 for a plain job.
    pub elements: u32,
    pub nodes: usize,
    /// The tag of the job that must succeed first.
    pub parent: Option<String>,
    pub is_rerunnable: bool,
    pub overruns: bool,
    pub is_cancelled: bool,
    pub is_deleted: bool,
}

#[derive(Debug, Clone)]
pub struct Fault {
    pub name: String,
    pub from: f64,
    pub to: f64,
    pub harm: Harm,
}

/// What a fault is allowed to cost.
#[derive(Debug, Clone, PartialEq)]
pub enum Harm {
    None,
    /// The jobs that run on this node.
    Jobs(String),
    /// Also the results that are only on its disk.
    Records(String),
    /// Nothing by itself, but results cannot be put on this node's disk.
    DiskFull(String),
}

/// One start of a job's script, with all that came of it.
#[derive(Debug, Default)]
pub struct Run {
    /// From its node file.
    pub nodes: BTreeSet<String>,
    pub processes: Vec<Process>,
    pub exit_code: Option<i64>,
}

#[derive(Debug)]
pub struct Process {
    pub node: String,
    /// As the kernel gave them.
    pub cpus: Vec<u32>,
    pub is_task: bool,
    pub first: f64,
    pub last: f64,
}

impl Run {
    pub fn first(&self) -> f64 {
        self.processes.iter().map(|process| process.first).fold(f64::MAX, f64::min)
    }

    pub fn last(&self) -> f64 {
        self.processes.iter().map(|process| process.last).fold(f64::MIN, f64::max)
    }
}

pub struct Stored {
    pub tag: String,
    pub id: String,
    pub phase: String,
    /// By index; empty until the job has ended.
    pub results: BTreeMap<u32, Outcome>,
}

#[derive(Debug, Clone)]
pub struct Outcome {
    pub reason: String,
    pub exit_status: Option<i64>,
}

/// Reads `1-3,7`.
fn numbers(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (from, to) = part.split_once('-').unwrap_or((part, part));
        Some(from.parse().ok()?..=to.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// Reads the lines that `job.sh` writes.
pub fn read_runs(records: &str) -> Result<BTreeMap<Element, Vec<Run>>> {
    let mut runs = BTreeMap::<(Element, &str), (Run, BTreeMap<&str, Process>)>::new();
    for line in records.lines() {
        let [time, tag, index, run, role, pid, node, cpus, note] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            bail!("a job wrote {line:?}");
        };
        let time = time.parse().with_context(|| format!("a job wrote {line:?}"))?;
        let (run, processes) = runs.entry(((tag.to_owned(), index.parse()?), run)).or_default();
        let (node, cpus, is_task) = (node.to_owned(), numbers(cpus), role == "task");
        processes
            .entry(pid)
            .or_insert(Process { node, cpus, is_task, first: time, last: time })
            .last = time;
        match note.split_once('=').filter(|_| role == "script") {
            Some(("on", nodes)) => run.nodes.extend(nodes.split_terminator(',').map(Into::into)),
            Some(("exit", code)) => run.exit_code = Some(code.parse()?),
            _ => {}
        }
    }
    let mut by_element = BTreeMap::<_, Vec<_>>::new();
    for ((element, _), (run, processes)) in runs {
        let processes = processes.into_values().collect();
        by_element.entry(element).or_default().push(Run { processes, ..run });
    }
    by_element.values_mut().for_each(|runs| runs.sort_by(|a, b| a.first().total_cmp(&b.first())));
    Ok(by_element)
}

/// Reads a list of `PbsJob`s.
pub fn read_jobs(list: &Value) -> Vec<Stored> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let outcome = |of: &Value| Outcome {
        reason: text(&of["reason"]),
        exit_status: of["exitStatus"].as_i64(),
    };
    let plain = |reason: &str, exit_status| Outcome { reason: reason.to_owned(), exit_status };
    let read = |job: &Value| {
        let (status, array) = (&job["status"], &job["status"]["array"]);
        let mut results = BTreeMap::new();
        match numbers(text(&job["spec"]["array"]).split('%').next().unwrap_or_default()) {
            _ if status["finishedAt"].is_null() => {}
            indices if indices.is_empty() => _ = results.insert(0, outcome(status)),
            indices => {
                let mut mark = |indices: Vec<u32>, outcome: Outcome| {
                    results.extend(indices.into_iter().map(|index| (index, outcome.clone())))
                };
                mark(indices, plain("Completed", Some(0)));
                mark(numbers(&text(&array["cancelled"])), plain("Cancelled", None));
                mark(numbers(&text(&array["failed"])), plain("failed for no reason", None));
                for failure in array["failures"].as_array().into_iter().flatten() {
                    mark(numbers(&failure["index"].to_string()), outcome(failure));
                }
            }
        }
        let phase = format!("{} {}", text(&status["phase"]), text(&status["comment"]));
        Stored { tag: text(&job["spec"]["jobName"]), id: text(&status["id"]), phase, results }
    };
    list["items"].as_array().into_iter().flatten().map(read).collect()
}
