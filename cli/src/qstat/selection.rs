//! Which jobs and queues `qstat` shows.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use pbs_crds::{Dialect, PbsQueue};
use pbs_protocol::{JobQuery, JobView, QueueView, Selector};
use pbs_syntax::{ErrorCode, JobId, Part, Refusal};

use super::{Args, Page};
use crate::{
    cluster,
    dialect::has_finished,
    jobs::{self, local_part},
    server::Server,
};

pub struct Found {
    pub selectors: Vec<Selector>,
    pub jobs: Vec<Shown>,
    pub refusals: Vec<Refusal>,
}

/// A job's part of the output, and what decides on its place there. A long list is put into words
/// as it comes, which is quicker than keeping it whole.
pub struct Shown {
    id: JobId,
    queue: Option<String>,
    is_finished: bool,
    /// Running jobs, then those with an estimate, then the rest.
    estimate_order: (bool, bool, Option<Timestamp>),
    /// Empty if the options leave the job out.
    pub text: String,
}

impl Shown {
    pub fn new(job: &JobView, text: String) -> Self {
        let start = jobs::estimated_start(job);
        Self {
            id: job.id,
            queue: jobs::queue(job).map(str::to_owned),
            is_finished: jobs::is_finished(job),
            estimate_order: (job.status.runs.is_empty(), start.is_none(), start),
            text,
        }
    }

    pub fn is_in(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Id(id) => {
                id.number == self.id.number && id.index().is_none_or(|_| id.part == self.id.part)
            }
            Selector::Queue(name) => self.queue == Some(PbsQueue::object_name(name)),
            Selector::All | Selector::Object { .. } => true,
        }
    }
}

pub async fn queues(
    args: &Args,
    server: &Server,
) -> Result<(Vec<QueueView>, Vec<Refusal>), Refusal> {
    let mut queues = cluster::queues(server).await?;
    let named = args.operands.iter().map(|operand| local_part(operand));
    let names: Vec<_> = named.filter(|name| !name.is_empty()).map(PbsQueue::object_name).collect();
    let unknown = names.iter().filter(|name| !queues.iter().any(|queue| queue.name == **name));
    let refusals = unknown
        .map(|name| ErrorCode::UnknownQueue.because(format!("cannot locate queue {name}")))
        .collect();
    queues.retain(|queue| names.is_empty() || names.contains(&queue.name));
    queues.retain(|queue| !(args.execution_only && queue.spec.is_route()));
    Ok((queues, refusals))
}

pub async fn jobs(page: &Page, server: &Server) -> Result<Found, Refusal> {
    let (args, is_openpbs) = (&page.args, !page.is_torque());
    let (selectors, mut refusals) = read_operands(&args.operands);
    let query = JobQuery {
        selectors,
        owners: args.owners.iter().map(|owner| local_part(owner).to_owned()).collect(),
        elements: args.elements,
        full: args.lists_attributes() || page.is_xml(),
        history: is_openpbs && (args.history || args.extended),
        outlook: args.estimates,
        brief: !(args.lists_attributes() || args.extended || args.is_wide() || args.percent),
    };
    let routes = &jobs::route_queues(server, args.execution_only).await?;
    let list = async |query: &JobQuery| {
        jobs::list_as(server, query, |job| {
            let is_shown = is_wanted(args, &job) && !jobs::is_in_any(&job, routes);
            Some(Shown::new(&job, if is_shown { page.job(&job) } else { String::new() }))
        })
        .await
    };
    let (mut jobs, refused) = list(&query).await?;
    refusals.extend(refused);
    let arrays =
        if is_openpbs && args.elements { arrays_of(&jobs, &query.selectors) } else { Vec::new() };
    if !arrays.is_empty() {
        let query = JobQuery { selectors: arrays, elements: false, ..query.clone() };
        jobs = with_arrays(jobs, list(&query).await?.0);
    }
    if is_openpbs && !query.history {
        refusals.extend(hide_finished(&mut jobs, &query.selectors));
    }
    jobs.retain(|job| !job.text.is_empty());
    if args.estimates {
        jobs.sort_by_key(|job| job.estimate_order);
    } else if args.sorted {
        jobs.sort_by_key(|job| job.id);
    }
    Ok(Found { selectors: query.selectors, jobs, refusals })
}

fn read_operands(operands: &[String]) -> (Vec<Selector>, Vec<Refusal>) {
    let (mut selectors, mut refusals) = (Vec::new(), Vec::new());
    for operand in operands {
        match operand.parse() {
            Ok(id) => selectors.push(Selector::Id(id)),
            Err(refusal) if operand.starts_with(|c: char| c.is_ascii_digit()) => {
                refusals.push(refusal)
            }
            Err(_) => selectors.push(jobs::destination(operand)),
        }
    }
    selectors.extend(operands.is_empty().then_some(Selector::All));
    (selectors, refusals)
}

/// The arrays of the elements that were not asked for by their own ids.
fn arrays_of(jobs: &[Shown], selectors: &[Selector]) -> Vec<Selector> {
    let named: HashSet<_> = ids(selectors).map(|id| (id.number, id.part)).collect();
    let mut arrays: Vec<_> = jobs
        .iter()
        .filter(|job| job.id.index().is_some() && !named.contains(&(job.id.number, job.id.part)))
        .map(|job| JobId { part: Part::Array, ..job.id })
        .collect();
    arrays.dedup();
    arrays.into_iter().map(Selector::Id).collect()
}

/// OpenPBS lists an array before its elements, where Torque lists only them.
fn with_arrays(jobs: Vec<Shown>, arrays: Vec<Shown>) -> Vec<Shown> {
    let mut arrays: BTreeMap<_, _> =
        arrays.into_iter().map(|array| (array.id.number, array)).collect();
    jobs.into_iter().flat_map(|job| [arrays.remove(&job.id.number), Some(job)]).flatten().collect()
}

fn ids(selectors: &[Selector]) -> impl Iterator<Item = JobId> {
    selectors.iter().filter_map(|selector| match selector {
        Selector::Id(id) => Some(*id),
        _ => None,
    })
}

/// Returns a refusal for each that was asked for by id.
fn hide_finished(jobs: &mut Vec<Shown>, selectors: &[Selector]) -> Vec<Refusal> {
    let whole = jobs.iter().filter(|job| job.id.index().is_none() && job.is_finished);
    let over: BTreeMap<_, _> = whole.map(|job| (job.id.number, job.id)).collect();
    jobs.retain(|job| !over.contains_key(&job.id.number));
    ids(selectors).filter_map(|id| over.get(&id.number).copied()).map(has_finished).collect()
}

fn is_wanted(args: &Args, job: &JobView) -> bool {
    let state = jobs::state(job, Dialect::Torque);
    let demands = [
        (args.idle, "EHQW".contains(state)),
        (args.running, "RS".contains(state)),
        (args.no_complete, state != 'C'),
        (args.history, state == 'C'),
        (args.arrays_only, job.id.part != Part::Job),
    ];
    demands.into_iter().all(|(is_asked, holds)| holds || !is_asked)
}
