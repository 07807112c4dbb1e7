//! Nodes as Torque shows them.

use pbs_protocol::NodeView;
use pbs_syntax::IndexSet;
use quick_xml::escape::escape;

use super::{note, present};

/// What Torque's node agent would report.
fn report(NodeView { status, jobs, .. }: &NodeView) -> Option<String> {
    let facts = status.facts.as_ref()?;
    let conditions = status.conditions.iter();
    let trouble =
        conditions.filter(|condition| condition.kind == "Ready" || condition.status != "True");
    let messages = trouble.map(|condition| &condition.message).chain(&facts.message);
    let ids: Vec<_> = jobs.iter().map(|(_, id)| id.to_string()).collect();
    let fields = present([
        ("opsys", "linux".to_owned()),
        ("uname", facts.uname.clone()),
        ("physmem", format!("{}kb", status.memory.kilobytes())),
        ("ncpus", facts.cores.iter().map(IndexSet::len).sum::<u64>().to_string()),
        ("isolation", facts.isolation.name().to_owned()),
        ("state", status.state.split(',').next().unwrap_or_default().to_owned()),
        ("jobs", ids.join(" ")),
        (
            "message",
            messages.into_iter().find(|text| !text.is_empty()).cloned().unwrap_or_default(),
        ),
    ]);
    Some(fields.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","))
}

pub fn attributes(node: &NodeView) -> Vec<(String, String)> {
    let NodeView { status, jobs, .. } = node;
    let jobs: Vec<_> = jobs.iter().map(|(slots, id)| format!("{slots}/{id}")).collect();
    present([
        ("state", status.state.clone()),
        ("power_state", "Running".to_owned()),
        ("np", status.np.to_string()),
        ("properties", status.properties.join(",")),
        ("ntype", "cluster".to_owned()),
        ("jobs", jobs.join(",")),
        ("cores_held", status.cores_held.clone().unwrap_or_default()),
        ("memory_held", status.memory_held.clone().unwrap_or_default()),
        ("status", report(node).unwrap_or_default()),
        ("note", note(node)),
        ("gpus", if status.gpus > 0 { status.gpus.to_string() } else { String::new() }),
    ])
}

/// Names and states are never cut, so that scripts can pass them on.
pub fn states(nodes: &[NodeView], with_notes: bool) -> String {
    let line = |node: &NodeView| match (&node.name, &node.status.state, note(node)) {
        (name, state, note) if with_notes && !note.is_empty() => {
            format!("{name:<20} {state:<26} {note}\n")
        }
        (name, state, _) => format!("{name:<20} {state}\n"),
    };
    nodes.iter().map(line).collect()
}

pub fn xml(nodes: &[NodeView]) -> String {
    let element = |(tag, text): (String, String)| {
        // XML has no way to write these two.
        format!("<{tag}>{}</{tag}>", escape(text.replace(['\u{fffe}', '\u{ffff}'], " ")))
    };
    let node = |node: &NodeView| {
        let all = [("name".to_owned(), node.name.to_string())].into_iter().chain(attributes(node));
        format!("<Node>{}</Node>", all.map(element).collect::<String>())
    };
    format!("<Data>{}</Data>\n", nodes.iter().map(node).collect::<String>())
}
