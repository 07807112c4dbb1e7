//! Decides which jobs start where, and says why the others wait. Pure: no Kubernetes, no async,
//! no clock.
//!
//! A [`Scheduler`] is told of nodes, queues, reservations, waiting jobs and runs as they change.
//! [`Scheduler::cycle`] then makes one *pass* over the waiting jobs in order of priority. Each
//! starts, or preempts, or gets a *claim* on the nodes that will be free for it soonest, or is passed
//! over. A later job may use claimed nodes only if it is gone in time, which is backfill.

mod backfill;
mod cycle;
mod explain;
mod forecast;
mod history;
mod limits;
mod misfits;
mod node;
mod pass;
mod placement;
mod preemption;
mod priority;
mod protection;
mod reason;
mod reservation;
mod room;
mod runs;
pub mod simulate;
mod site;
mod turns;
mod waiting;

use std::{collections::BTreeMap, sync::Arc};

pub use cycle::{Decisions, Eviction, Start};
pub use forecast::{Forecast, Outlook, PlannedStart};
pub use history::History;
use jiff::Timestamp;
pub use limits::{Limit, Scope, Unit, Who};
pub use node::{Amount, Node, Share};
use pbs_syntax::{Caps, NodeName, Policy, Preemption, Refusal, RunId};
pub use reason::Wait;
pub use reservation::{Access, Reservation};
pub use waiting::{Job, Owner};

/// Seconds since 1970, or a number of them.
type Seconds = i64;
/// Later than any real time, and small enough to add to.
const NEVER: Seconds = i64::MAX / 8;

fn timestamp(time: Seconds) -> Option<Timestamp> {
    Timestamp::from_second(time).ok()
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Queue {
    pub started: bool,
    pub priority: i32,
    /// Only the limits on running jobs and on cores are the scheduler's business.
    pub caps: Caps,
    /// Names or properties that every node of its jobs must have.
    pub need_nodes: Vec<String>,
    /// How its runs give way to the jobs of queues with a higher priority.
    pub preemptible: Option<Preemption>,
}

/// All that decides which job starts next. A new one has the default policy and scheduling off.
#[derive(Default)]
pub struct Scheduler {
    /// Whether any job may start.
    pub scheduling: bool,
    settings: priority::Settings,
    queues: BTreeMap<Arc<str>, Queue>,
    /// In order of name.
    sites: Vec<site::Site>,
    reservations: Vec<Reservation>,
    waiting: waiting::Waiting,
    runs: BTreeMap<RunId, runs::Run>,
    /// The runs that have given up cores, or have been told to.
    suspended: std::collections::BTreeSet<RunId>,
    loads: limits::Loads,
    history: History,
    pledges: Vec<preemption::Pledge>,
    protections: protection::Protections,
    last: cycle::Aftermath,
}

impl Scheduler {
    /// Sets the policy and the server's limits. A time that cannot be read is reported, and its
    /// default is used; the rest takes effect.
    pub fn set_policy(&mut self, policy: &Policy, caps: Caps) -> Result<(), Refusal> {
        let problem;
        (self.settings, problem) = priority::Settings::read(policy, caps);
        self.waiting.reconsider(None, &self.history);
        problem.map_or(Ok(()), Err)
    }

    pub fn set_queue(&mut self, name: &str, queue: Option<Queue>) {
        match queue {
            Some(queue) => self.queues.insert(name.into(), queue),
            None => self.queues.remove(name),
        };
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        Some(&self.sites[self.position(name).ok()?].node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&NodeName, &Node)> {
        self.sites.iter().map(|site| (&site.name, &site.node))
    }

    /// Changes a node, which is added if it is new. What runs hold on it stays held.
    pub fn update_node<T>(&mut self, name: &NodeName, change: impl FnOnce(&mut Node) -> T) -> T {
        let site = self.site_mut(name);
        let result = change(&mut site.node);
        site.measure();
        result
    }

    /// Forgets a node. One that still has runs only becomes unavailable.
    pub fn remove_node(&mut self, name: &NodeName) {
        match self.position(name) {
            Ok(site) if self.sites[site].tenants.is_empty() => _ = self.sites.remove(site),
            Ok(_) => self.update_node(name, |node| node.available = false),
            Err(_) => {}
        }
    }

    fn position(&self, name: &NodeName) -> Result<usize, usize> {
        self.sites.binary_search_by(|site| site.name.cmp(name))
    }

    fn site_mut(&mut self, name: &NodeName) -> &mut site::Site {
        let position = self.position(name).unwrap_or_else(|position| {
            self.sites.insert(position, site::Site::new(name.clone(), &self.reservations));
            position
        });
        &mut self.sites[position]
    }
}
