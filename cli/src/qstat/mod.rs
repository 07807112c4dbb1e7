//! `qstat`. Scripts parse its output, so the layouts are Torque's to the column.

pub mod full;
mod queues;
mod tables;
#[cfg(test)]
mod tests;

use jiff::tz::TimeZone;
use pbs_crds::{PbsQueue, Phase};
use pbs_protocol::{Everything, JobQuery, JobView, Selector};
use pbs_syntax::ErrorCode;

use crate::{Failure, finish, server::Route};

/// Show jobs or queues
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// Show the wide table
    #[arg(short = 'a', conflicts_with = "full")]
    wide: bool,
    /// Show the wide table with each job's nodes
    #[arg(short = 'n', conflicts_with = "full")]
    nodes: bool,
    /// Show every attribute, with why a job waits or why it ended
    #[arg(short = 'f')]
    full: bool,
    /// List the elements of arrays
    #[arg(short = 't')]
    elements: bool,
    /// Show only these users' jobs
    #[arg(short = 'u', value_name = "USERS", value_delimiter = ',')]
    owners: Vec<String>,
    /// Show the limits of queues
    #[arg(short = 'q', conflicts_with_all = ["wide", "nodes", "full", "elements", "owners"])]
    limits: bool,
    /// Show the job counts of queues
    #[arg(short = 'Q', conflicts_with_all = ["wide", "nodes", "limits", "elements", "owners"])]
    counts: bool,
    /// Job ids or queues
    operands: Vec<String>,
}

fn local_part(name: &str) -> &str {
    name.split('@').next().unwrap_or(name)
}

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    if args.limits || args.counts {
        show_queues(&args, route).await
    } else {
        show_jobs(&args, route).await
    }
    .map(|()| 0)
}

async fn show_jobs(args: &Args, route: Route) -> Result<(), Failure> {
    let (mut selectors, mut refusals) = (Vec::new(), Vec::new());
    for operand in &args.operands {
        match operand.parse() {
            Ok(id) => selectors.push(Selector::Id(id)),
            Err(refusal) if operand.starts_with(|c: char| c.is_ascii_digit()) => {
                refusals.push(refusal)
            }
            Err(_) if operand.starts_with('@') => selectors.push(Selector::All),
            Err(_) => selectors.push(Selector::Queue(local_part(operand).to_owned())),
        }
    }
    selectors.extend(args.operands.is_empty().then_some(Selector::All));
    let owners = args.owners.iter().map(|owner| local_part(owner).to_owned()).collect();
    let query = JobQuery {
        selectors,
        owners,
        elements: args.elements,
        full: args.full,
        ..JobQuery::default()
    };
    let (jobs, refused) =
        route.server().await?.list(async |server| server.jobs(query.clone()).await).await?;
    refusals.extend(refused);
    let text = if jobs.is_empty() {
        String::new()
    } else if args.full {
        let zone = TimeZone::system();
        jobs.iter().map(|job| full::job(job, &zone)).collect()
    } else if args.wide || args.nodes || !args.owners.is_empty() {
        tables::wide(&jobs, args.nodes)
    } else {
        tables::plain(&jobs)
    };
    finish(&text, refusals)
}

async fn show_queues(args: &Args, route: Route) -> Result<(), Failure> {
    let (mut queues, mut refusals) =
        route.server().await?.list(async |server| server.queues(Everything {}).await).await?;
    let named =
        args.operands.iter().map(|operand| local_part(operand)).filter(|name| !name.is_empty());
    let names: Vec<_> = named.map(PbsQueue::object_name).collect();
    let unknown = names.iter().filter(|name| !queues.iter().any(|queue| queue.name == **name));
    refusals.extend(
        unknown.map(|name| ErrorCode::UnknownQueue.because(format!("cannot locate queue {name}"))),
    );
    queues.retain(|queue| names.is_empty() || names.contains(&queue.name));
    let text = match (queues.is_empty(), args.limits, args.full) {
        (true, ..) => String::new(),
        (_, true, _) => queues::limits(&queues),
        (_, _, true) => queues.iter().map(queues::full).collect(),
        _ => queues::counts(&queues),
    };
    finish(&text, refusals)
}

fn state(job: &JobView) -> char {
    match job.status.phase {
        None | Some(Phase::Queued) => 'Q',
        Some(Phase::Held) => 'H',
        Some(Phase::Waiting) => 'W',
        Some(Phase::Suspended) => 'S',
        Some(Phase::Running) => 'R',
        Some(Phase::Exiting) => 'E',
        Some(Phase::Succeeded | Phase::Failed | Phase::Cancelled) => 'C',
    }
}

fn name(job: &JobView) -> String {
    let suffix = job.id.index().map(|index| format!("-{index}")).unwrap_or_default();
    job.options.job_name.clone().unwrap_or_default() + &suffix
}

fn queue(job: &JobView) -> &str {
    job.status.queue.as_ref().or(job.options.queue.as_ref()).map_or("--", String::as_str)
}
