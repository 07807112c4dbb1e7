//! Nodes as OpenPBS shows them.

use jiff::Timestamp;
use pbs_protocol::NodeView;
use pbs_syntax::{IndexSet, Size};
use serde_json::{Map, Value, json};

use super::{note, present};
use crate::dialect::Site;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Dsv,
}

/// `-S`, with `-j` and `-L`.
#[derive(Clone, Copy)]
pub struct Summary {
    pub with_jobs: bool,
    pub is_long: bool,
}

const MISSING: &str = "--";

fn state(node: &NodeView) -> String {
    node.status
        .state
        .replace("job-exclusive", "job-busy")
        .replace("preparing", "state-unknown,down")
}

fn job_ids(node: &NodeView) -> Vec<String> {
    node.jobs.iter().map(|(_, id)| id.to_string()).collect()
}

pub fn attributes(node: &NodeView) -> Vec<(String, String)> {
    let NodeView { name, status, jobs, .. } = node;
    let slots =
        jobs.iter().flat_map(|(slots, id)| slots.iter().map(move |slot| format!("{id}/{slot}")));
    let cpus =
        status.facts.as_ref().map(|facts| facts.cores.iter().map(IndexSet::len).sum::<u64>());
    let if_gpus = |count: u64| if status.gpus > 0 { count.to_string() } else { String::new() };
    present([
        ("Mom", name.to_string()),
        ("ntype", "PBS".to_owned()),
        ("state", state(node)),
        ("pcpus", cpus.map(|cpus| cpus.to_string()).unwrap_or_default()),
        ("jobs", slots.collect::<Vec<_>>().join(", ")),
        ("resources_available.arch", "linux".to_owned()),
        ("resources_available.host", name.to_string()),
        ("resources_available.mem", format!("{}kb", status.memory.kilobytes())),
        ("resources_available.ncpus", status.np.to_string()),
        ("resources_available.ngpus", if_gpus(status.gpus)),
        ("resources_available.properties", status.properties.join(",")),
        ("resources_available.vnode", name.to_string()),
        ("resources_assigned.mem", format!("{}kb", node.used_memory.kilobytes())),
        ("resources_assigned.ncpus", status.used.to_string()),
        ("resources_assigned.ngpus", if_gpus(node.used_gpus)),
        ("comment", note(node)),
        ("sharing", "default_shared".to_owned()),
    ])
}

pub fn states(nodes: &[NodeView]) -> String {
    nodes.iter().map(|node| format!("{:<20} {} {}\n", node.name, state(node), note(node))).collect()
}

/// In at most three digits.
fn brief(size: Size) -> String {
    let (mut amount, mut unit) = (size.kilobytes(), 0);
    while amount > 999 {
        (amount, unit) = ((amount + 512) / 1024, unit + 1);
    }
    format!("{amount}{}b", ["k", "m", "g", "t", "p", "e"][unit])
}

/// One column of a summary: its names in JSON and in DSV, and its width, negative if flush left.
struct Cell(&'static str, &'static str, isize, Value);

fn summarise(node: &NodeView, Summary { with_jobs, is_long }: Summary) -> Vec<Cell> {
    let (status, flags) = (&node.status, state(node));
    let state = if is_long { &flags } else { flags.split(',').next().unwrap_or_default() };
    let mut cells = vec![Cell("State", "state", -15, json!(state))];
    let free = |used: u64, all: u64| json!(format!("{}/{all}", all.saturating_sub(used)));
    if with_jobs {
        let (all, suspended) = (node.jobs.len() as u64, node.suspended_jobs);
        let memory = Size(status.memory.0.saturating_sub(node.used_memory.0));
        cells.extend([
            Cell("Total Jobs", "njobs", 6, json!(all)),
            Cell("Running Jobs", "run", 5, json!(all.saturating_sub(suspended))),
            Cell("Suspended Jobs", "susp", 6, json!(suspended)),
            Cell(
                "mem f/t",
                "mem(f/t)",
                12,
                json!(format!("{}/{}", brief(memory), brief(status.memory))),
            ),
            Cell("ncpus f/t", "ncpus(f/t)", 7, free(status.used, status.np)),
            Cell("nmics f/t", "nmics(f/t)", 7, free(0, 0)),
            Cell("ngpus f/t", "ngpus(f/t)", 7, free(node.used_gpus, status.gpus)),
            Cell("jobs", "jobs", 0, json!(job_ids(node))),
        ]);
    } else {
        let comment = Some(note(node)).filter(|note| !note.is_empty());
        cells.extend([
            Cell("OS", "OS", -8, json!(MISSING)),
            Cell("hardware", "hardware", -8, json!(MISSING)),
            Cell("host", "host", -15, json!(node.name)),
            Cell("queue", "queue", -10, json!(MISSING)),
            Cell("Memory", "mem", 8, json!(brief(status.memory))),
            Cell("ncpus", "ncpus", 7, json!(status.np)),
            Cell("nmics", "nmics", 7, json!(0)),
            Cell("ngpus", "ngpus", 7, json!(status.gpus)),
            Cell("comment", "comment", 0, json!(comment.as_deref().unwrap_or(MISSING))),
        ]);
    }
    cells
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => MISSING.to_owned(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        number => number.to_string(),
    }
}

pub fn table(nodes: &[NodeView], summary: Summary) -> String {
    let mut table = match summary.with_jobs {
        true => format!(
            "{:56}mem       ncpus   nmics   ngpus\n\
             vnode           state           njobs   run   susp      f/t        f/t     f/t     f/t   jobs\n\
             --------------- --------------- ------ ----- ------ ------------ ------- ------- ------- -------\n",
            ""
        ),
        false => "\
            vnode           state           OS       hardware host            queue        mem     ncpus   nmics   ngpus  comment\n\
            --------------- --------------- -------- -------- --------------- ---------- -------- ------- ------- ------- ---------\n"
            .to_owned(),
    };
    for node in nodes {
        table += &format!("{:<15}", node.name);
        for Cell(_, label, width, value) in summarise(node, summary) {
            let (text, columns) = (text(&value), width.unsigned_abs());
            table += &match label {
                "comment" if !summary.is_long => format!(" {text:.20}"),
                "jobs" => {
                    let numbers = text.split(',').filter_map(|id| id.split('.').next());
                    format!(" {}", numbers.collect::<Vec<_>>().join(","))
                }
                _ if width < 0 => format!(" {text:<columns$}"),
                _ => format!(" {text:>columns$}"),
            };
        }
        table.push('\n');
    }
    table
}

pub fn dsv(nodes: &[NodeView], summary: Option<Summary>, delimiter: &str) -> String {
    let line = |node: &NodeView| {
        let (first, fields) = match summary {
            Some(summary) => {
                let cells = summarise(node, summary).into_iter();
                (
                    "vnode",
                    cells
                        .map(|Cell(_, label, _, value)| (label.to_owned(), text(&value)))
                        .collect(),
                )
            }
            None => ("Name", attributes(node)),
        };
        let field = |(label, value): &(String, String)| {
            let value =
                if label == "jobs" { value.replace(' ', "") } else { value.replace('\\', "\\\\") };
            format!("{delimiter}{label}={}", value.replace(delimiter, &format!("\\{delimiter}")))
        };
        format!("{first}={}{}\n", node.name, fields.iter().map(field).collect::<String>())
    };
    nodes.iter().map(line).collect()
}

fn nested(node: &NodeView) -> Value {
    let mut object = json!({});
    for (label, text) in attributes(node) {
        let value = match text.parse::<u64>() {
            _ if label == "jobs" => json!(job_ids(node)),
            Ok(count) if label.ends_with("pus") => json!(count),
            _ => json!(text),
        };
        *label.split('.').fold(&mut object, |object, step| &mut object[step]) = value;
    }
    object
}

pub fn json(nodes: &[NodeView], summary: Option<Summary>, site: &Site, now: Timestamp) -> String {
    let entry = |node: &NodeView| {
        let Some(summary) = summary else { return (node.name.to_string(), nested(node)) };
        let mut cells: Value = summarise(node, summary)
            .into_iter()
            .map(|Cell(key, _, _, value)| (key, value))
            .collect();
        // Open OnDemand looks for it in lower case.
        cells["state"] = cells["State"].clone();
        (node.name.to_string(), cells)
    };
    let all = json!({
        "timestamp": now.as_second(), "pbs_version": site.view.version, "pbs_server": site.name.as_str(),
        "nodes": nodes.iter().map(entry).collect::<Map<_, _>>(),
    });
    format!("{all:#}\n")
}
