//! `pbsnodes`, which is also `qnodes`.

use pbs_protocol::{Everything, NodeView};
use pbs_syntax::{ErrorCode, IndexSet};

use crate::{Failure, finish, server::Route};

/// Show nodes
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// Show all that is known of each node, which is the default
    #[arg(short = 'a')]
    all: bool,
    /// List only the names and states of nodes in STATE; by default those that are down or offline
    #[arg(short = 'l', value_name = "STATE", conflicts_with = "all", num_args = 0..=1, default_missing_value = "unusable",
          value_parser = ["all", "up", "active", "free", "job-exclusive", "down", "offline", "unusable"])]
    state: Option<String>,
    /// Node names, or :PROPERTY
    nodes: Vec<String>,
}

pub async fn run(args: Args, route: Route) -> Result<(), Failure> {
    let (mut nodes, mut refusals) =
        route.server().await?.list(async |server| server.nodes(Everything {}).await).await?;
    let is_meant = |node: &NodeView, operand: &String| match operand.strip_prefix(':') {
        Some(property) => node.status.properties.iter().any(|own| own == property),
        None => node.name.answers_to(operand),
    };
    if refusals.is_empty() {
        let unknown =
            args.nodes.iter().filter(|operand| !nodes.iter().any(|node| is_meant(node, operand)));
        refusals.extend(unknown.map(|name| {
            ErrorCode::UnknownNode.because(format!("cannot locate specified node {name}"))
        }));
    }
    if nodes.is_empty() && refusals.is_empty() {
        refusals.push(ErrorCode::BadInput.because("No nodes found"));
    }
    nodes.retain(|node| {
        args.nodes.is_empty() || args.nodes.iter().any(|operand| is_meant(node, operand))
    });
    let text: String = match &args.state {
        None => nodes.iter().map(describe).collect(),
        Some(filter) => {
            let listed = nodes.iter().filter(|node| is_in(&node.status.state, filter));
            listed.map(|node| format!("{:<20} {}\n", node.name, node.status.state)).collect()
        }
    };
    finish(&text, refusals)
}

fn is_in(state: &str, filter: &str) -> bool {
    let has = |flag| state.split(',').any(|own| own == flag);
    match filter {
        "all" => true,
        "active" => has("job-exclusive"),
        "unusable" => has("down") || has("offline") || has("preparing"),
        "up" => !is_in(state, "unusable"),
        flag => has(flag),
    }
}

fn describe(node: &NodeView) -> String {
    let NodeView { name, spec, status, jobs } = node;
    let jobs: Vec<_> = jobs.iter().map(|(slots, id)| format!("{slots}/{id}")).collect();
    let found = status.facts.iter().map(|facts| {
        let trouble = status
            .conditions
            .iter()
            .filter(|condition| condition.kind == "Ready" || condition.status != "True")
            .map(|condition| &condition.message)
            .filter(|message| !message.is_empty());
        let message =
            trouble.chain(&facts.message).take(1).map(|message| format!(",message={message}"));
        format!(
            "opsys=linux,uname={},physmem={}kb,ncpus={},isolation={},state={}{}",
            facts.uname,
            status.memory.kilobytes(),
            facts.cores.iter().flat_map(|cpus| cpus.iter()).collect::<IndexSet>().len(),
            facts.isolation.name(),
            status.state.split(',').next().unwrap_or_default(),
            message.collect::<String>()
        )
    });
    let attributes = [
        ("state", status.state.clone()),
        ("power_state", "Running".to_owned()),
        ("np", status.np.to_string()),
        ("properties", status.properties.join(",")),
        ("ntype", "cluster".to_owned()),
        ("jobs", jobs.join(",")),
        ("cores_held", status.cores_held.clone().unwrap_or_default()),
        ("memory_held", status.memory_held.clone().unwrap_or_default()),
        ("status", found.collect()),
        ("gpus", if status.gpus > 0 { status.gpus.to_string() } else { String::new() }),
        ("note", spec.note.clone().unwrap_or_default().replace(char::is_control, " ")),
    ];
    let lines = attributes
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!("     {key} = {value}\n"));
    format!("{name}\n{}\n", lines.collect::<String>())
}
