//! Which jobs `qstat` shows.

use std::collections::{BTreeMap, HashSet};

use pbs_crds::{Dialect, PbsQueue};
use pbs_protocol::{JobQuery, JobView, Selector};
use pbs_syntax::{JobId, Part, Refusal};

use super::Args;
use crate::{
    dialect::{Site, has_finished},
    jobs::{self, is_finished, local_part},
    server::Server,
};

pub struct Found {
    pub site: Site,
    pub selectors: Vec<Selector>,
    pub jobs: Vec<JobView>,
    pub refusals: Vec<Refusal>,
}

pub async fn find(args: &Args, server: &Server, chosen: Option<Dialect>) -> Result<Found, Refusal> {
    let (selectors, mut refusals) = read_operands(&args.operands);
    let wants_history = args.history || args.extended;
    let mut query = JobQuery {
        selectors,
        owners: args.owners.iter().map(|owner| local_part(owner).to_owned()).collect(),
        elements: args.elements,
        full: args.lists_attributes() || args.extended && chosen != Some(Dialect::OpenPbs),
        history: wants_history && chosen == Some(Dialect::OpenPbs),
        outlook: args.estimates,
        brief: !(args.lists_attributes() || args.extended || args.is_wide() || args.percent),
    };
    let (site, mut listed, routes) = tokio::try_join!(
        Site::ask(server, chosen),
        jobs::list(server, &query),
        jobs::route_queues(server, args.execution_only),
    )?;
    let is_openpbs = site.dialect == Dialect::OpenPbs;
    // A week of finished jobs is too much to ask for just in case. By id they come anyway.
    let is_listing = query.selectors.iter().any(|selector| !matches!(selector, Selector::Id(_)));
    if is_openpbs && wants_history && is_listing && !query.history {
        query.history = true;
        listed = jobs::list(server, &query).await?;
    }
    let (mut jobs, refused) = listed;
    refusals.extend(refused);
    if is_openpbs && args.elements {
        jobs = with_arrays(jobs, server, &query).await?;
    }
    if is_openpbs && !wants_history {
        refusals.extend(hide_finished(&mut jobs, &query.selectors));
    }
    jobs.retain(|job| is_wanted(args, job) && !jobs::is_in_any(job, &routes));
    if args.estimates {
        jobs.sort_by_key(estimate_order);
    } else if args.sorted {
        jobs.sort_by_key(|job| job.id);
    }
    Ok(Found { site, selectors: query.selectors, jobs, refusals })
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

pub fn selects(selector: &Selector, job: &JobView) -> bool {
    match selector {
        Selector::Id(id) => {
            id.number == job.id.number && id.index().is_none_or(|_| id.part == job.id.part)
        }
        Selector::Queue(name) => jobs::queue(job) == Some(&PbsQueue::object_name(name)),
        Selector::All | Selector::Object { .. } => true,
    }
}

/// OpenPBS lists an array before its elements, where Torque lists only them.
async fn with_arrays(
    jobs: Vec<JobView>,
    server: &Server,
    query: &JobQuery,
) -> Result<Vec<JobView>, Refusal> {
    let named: HashSet<_> = ids(&query.selectors).map(|id| (id.number, id.part)).collect();
    let mut arrays: Vec<_> = jobs
        .iter()
        .filter(|job| job.id.index().is_some() && !named.contains(&(job.id.number, job.id.part)))
        .map(|job| JobId { part: Part::Array, ..job.id })
        .collect();
    arrays.dedup();
    if arrays.is_empty() {
        return Ok(jobs);
    }
    let selectors = arrays.into_iter().map(Selector::Id).collect();
    let (arrays, _) =
        jobs::list(server, &JobQuery { selectors, elements: false, ..query.clone() }).await?;
    let mut arrays: BTreeMap<_, _> =
        arrays.into_iter().map(|array| (array.id.number, array)).collect();
    Ok(jobs
        .into_iter()
        .flat_map(|job| [arrays.remove(&job.id.number), Some(job)])
        .flatten()
        .collect())
}

fn ids(selectors: &[Selector]) -> impl Iterator<Item = JobId> {
    selectors.iter().filter_map(|selector| match selector {
        Selector::Id(id) => Some(*id),
        _ => None,
    })
}

/// Returns a refusal for each that was asked for by id.
fn hide_finished(jobs: &mut Vec<JobView>, selectors: &[Selector]) -> Vec<Refusal> {
    let whole = jobs.iter().filter(|job| job.id.index().is_none() && is_finished(job));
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

/// Running jobs, then those with an estimate, then the rest.
fn estimate_order(job: &JobView) -> impl Ord + use<> {
    let start = jobs::estimated_start(job);
    (job.status.runs.is_empty(), start.is_none(), start)
}
