//! `pbsnodes`, which is also `qnodes`.

mod openpbs;
#[cfg(test)]
mod tests;
mod torque;

use std::io::{self, Write};

use clap::{ArgGroup, builder::NonEmptyStringValueParser};
use pbs_crds::{Dialect, attributes};
use pbs_protocol::{Change, NodeView};
use pbs_syntax::{
    ErrorCode, Refusal,
    qmgr::{Kind, Operation, Setting},
};
pub(crate) use torque::attributes as torque_attributes;

use self::openpbs::{Format, Summary};
use crate::{
    Failure,
    attributes::one_line,
    cluster,
    dialect::{self, Site},
    finish,
    server::{Route, Server},
};

const NO_NODES: u8 = 2;

/// Show nodes, take them offline, and keep notes on them
#[derive(clap::Parser)]
#[command(
    group(ArgGroup::new("change").multiple(true).requires("nodes").conflicts_with_all(["all", "xml", "list", "summary", "format"])),
    after_help = "\
The first operand of -l may be a state: all, up, active, free, job-exclusive, offline, down or state-unknown.
Changes take an operator or a manager."
)]
pub struct Args {
    /// Show all that is known of each node, which is the default
    #[arg(short = 'a', short_aliases = ['v', 'H'])]
    all: bool,
    /// Show the same as XML
    #[arg(short = 'x', long, conflicts_with_all = ["list", "summary", "format"])]
    xml: bool,
    /// List only names and states; by default of the nodes that are down or offline
    #[arg(short = 'l', conflicts_with_all = ["all", "summary", "format"])]
    list: bool,
    /// With -l, add each node's note
    #[arg(short = 'n', requires = "list")]
    with_notes: bool,
    /// Show a line for each node, as OpenPBS does
    #[arg(short = 'S')]
    summary: bool,
    /// With -S, show jobs and what is free
    #[arg(short = 'j', requires = "summary")]
    with_jobs: bool,
    /// With -S, give every flag of the state, and comments in full
    #[arg(short = 'L', requires = "summary")]
    long: bool,
    /// Print OpenPBS's attributes in this format
    #[arg(short = 'F', ignore_case = true)]
    format: Option<Format>,
    /// With -F dsv, what separates the attributes [default: |]
    #[arg(short = 'D', requires = "format", value_parser = NonEmptyStringValueParser::new())]
    delimiter: Option<String>,
    /// Take the nodes offline; their jobs go on
    #[arg(short = 'o', group = "change")]
    offline: bool,
    /// Put the nodes back online
    #[arg(short = 'c', visible_short_alias = 'r', group = "change", conflicts_with = "offline")]
    online: bool,
    /// Set the nodes' note; "" or n clears it
    #[arg(
        short = 'N',
        visible_short_alias = 'C',
        value_name = "TEXT",
        group = "change",
        allow_hyphen_values = true
    )]
    note: Option<String>,
    /// Add to the nodes' note
    #[arg(short = 'A', value_name = "TEXT", group = "change", allow_hyphen_values = true)]
    addition: Option<String>,
    /// Print no errors
    #[arg(short = 'q')]
    quiet: bool,
    /// The server, of which there is only one
    #[arg(short = 's', value_name = "SERVER")]
    _server: Option<String>,
    /// Node names, or :PROPERTY
    nodes: Vec<String>,
}

pub async fn run(name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    if args.delimiter.is_some() && matches!(args.format, Some(Format::Json)) {
        return Err(ErrorCode::Usage.because("-D is only for -F dsv").into());
    }
    let is_quiet = args.quiet;
    match serve(name, args, route).await {
        Err(Failure(refusals)) if is_quiet => Ok(u8::from(!refusals.is_empty())),
        result => result,
    }
}

async fn serve(name: &str, mut args: Args, route: Route) -> Result<u8, Failure> {
    let server = route.server().await?;
    let mut nodes = cluster::nodes(&server).await?;
    if nodes.is_empty() {
        if !args.quiet {
            writeln!(io::stderr(), "{name}: No nodes found")?;
        }
        return Ok(NO_NODES);
    }
    let names_state = args.list && args.nodes.first().is_some_and(|word| is_in("", word).is_some());
    let filter = names_state.then(|| args.nodes.remove(0));
    let mut refusals = select(&mut nodes, &args.nodes);

    let settings = args.settings();
    if !settings.is_empty() {
        for NodeView { name: node, .. } in &nodes {
            let change = Change::Edit(settings.clone());
            match cluster::configure(&server, Kind::Node, node.as_str(), change).await {
                Ok(notices) if !args.quiet => cluster::pass_on(name, node.as_str(), notices),
                Ok(_) => {}
                // It would be the same for every node.
                Err(refusal)
                    if matches!(refusal.code, ErrorCode::Unreachable | ErrorCode::Unauthorized) =>
                {
                    return Err(refusal.into());
                }
                Err(refusal) => refusals.push(refusal.within(node)),
            }
        }
        return finish("", refusals).map(|()| 0);
    }
    if args.list {
        let filter = filter.as_deref().unwrap_or("unusable");
        nodes.retain(|node| is_in(&node.status.state, filter) == Some(true));
    }
    finish(&show(&server, &args, &nodes).await?, refusals).map(|()| 0)
}

async fn show(server: &Server, args: &Args, nodes: &[NodeView]) -> Result<String, Refusal> {
    let site = Site::ask(server, dialect::chosen()?).await?;
    let summary = args.summary.then_some(Summary { with_jobs: args.with_jobs, is_long: args.long });
    Ok(match (args.format, summary, site.dialect) {
        _ if args.xml => torque::xml(nodes),
        (Some(Format::Json), ..) => openpbs::json(nodes, summary, &site, jiff::Timestamp::now()),
        (Some(Format::Dsv), ..) => {
            openpbs::dsv(nodes, summary, args.delimiter.as_deref().unwrap_or("|"))
        }
        (None, Some(summary), _) => openpbs::table(nodes, summary),
        (None, None, Dialect::Torque) if args.list => torque::states(nodes, args.with_notes),
        (None, None, Dialect::OpenPbs) if args.list => openpbs::states(nodes),
        (None, None, Dialect::Torque) => blocks(nodes, torque::attributes),
        (None, None, Dialect::OpenPbs) => blocks(nodes, openpbs::attributes),
    })
}

impl Args {
    fn settings(&self) -> Vec<Setting> {
        let state = [(self.offline, Operation::Add), (self.online, Operation::Subtract)]
            .into_iter()
            .find_map(|(is_asked, how)| is_asked.then(|| Setting::new("state", how, "offline")));
        let note = self.note.as_deref().map(|text| match text {
            "" | "n" => Setting::new("note", Operation::Unset, ""),
            text => Setting::new("note", Operation::Set, text),
        });
        let addition =
            self.addition.as_ref().map(|text| Setting::new("note", Operation::Add, text));
        [state, note, addition].into_iter().flatten().collect()
    }
}

/// Keeps the nodes that the operands name, and refuses the operands that name none.
fn select(nodes: &mut Vec<NodeView>, operands: &[String]) -> Vec<Refusal> {
    let is_meant = |node: &NodeView, operand: &String| match operand.strip_prefix(':') {
        Some(property) => node.status.properties.iter().any(|own| own == property),
        None => node.name.answers_to(operand),
    };
    nodes.retain(|node| {
        operands.is_empty() || operands.iter().any(|operand| is_meant(node, operand))
    });
    let unknown =
        operands.iter().filter(|operand| !nodes.iter().any(|node| is_meant(node, operand)));
    unknown.map(|name| attributes::not_found(Kind::Node, name)).collect()
}

/// `None` if the filter is no word for a state.
fn is_in(state: &str, filter: &str) -> Option<bool> {
    let has = |flag: &str| state.split(',').any(|own| own == flag);
    let is_down = has("down") || has("preparing");
    Some(match filter.to_ascii_lowercase().as_str() {
        "all" => true,
        "active" => has("job-exclusive"),
        "down" => is_down,
        "state-unknown" | "preparing" => has("preparing"),
        "unusable" => is_down || has("offline"),
        "up" => !is_down && !has("offline"),
        flag @ ("free" | "offline" | "job-exclusive" | "busy" | "reserve" | "job-sharing"
        | "time-shared") => has(flag),
        _ => return None,
    })
}

/// The node's note, which cannot start a line of its own.
fn note(node: &NodeView) -> String {
    one_line(node.spec.note.as_deref().unwrap_or_default()).into_owned()
}

/// Those that have a value.
fn present<const N: usize>(attributes: [(&str, String); N]) -> Vec<(String, String)> {
    let attributes = attributes.into_iter().filter(|(_, value)| !value.is_empty());
    attributes.map(|(label, value)| (label.to_owned(), one_line(&value).into_owned())).collect()
}

fn blocks(nodes: &[NodeView], attributes: fn(&NodeView) -> Vec<(String, String)>) -> String {
    let block = |node: &NodeView| {
        let lines =
            attributes(node).into_iter().map(|(label, value)| format!("     {label} = {value}\n"));
        format!("{}\n{}\n", node.name, lines.collect::<String>())
    };
    nodes.iter().map(block).collect()
}
