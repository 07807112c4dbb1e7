//! Nodes that are set aside for a time, and which of them a job must keep off.

use std::{collections::BTreeSet, ops::Range};

use jiff::Timestamp;
use pbs_syntax::NodeName;

use crate::{NEVER, Owner, Scheduler, Seconds, site::Site};

/// Who may run in a reservation. Matching one list is enough; with all empty, nobody may.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Access {
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub accounts: Vec<String>,
    pub queues: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reservation {
    pub name: String,
    pub nodes: BTreeSet<NodeName>,
    pub access: Access,
    /// The present window and the next ones, in order.
    pub windows: Vec<Range<Timestamp>>,
    /// Whether more windows follow those, so that nothing can be planned beyond the last.
    pub goes_on: bool,
}

impl Access {
    pub(crate) fn admits(&self, owner: &Owner) -> bool {
        let lists = |list: &[String], name: &str| list.iter().any(|listed| listed == name);
        lists(&self.users, &owner.user)
            || lists(&self.groups, &owner.group)
            || lists(&self.queues, &owner.queue)
            || owner.account.as_ref().is_some_and(|account| lists(&self.accounts, account))
    }
}

impl Reservation {
    pub(crate) fn spans(&self) -> impl Iterator<Item = Range<Seconds>> {
        let last = self.windows.len().wrapping_sub(1);
        self.windows.iter().enumerate().map(move |(index, window)| {
            let is_open_ended = self.goes_on && index == last;
            window.start.as_second()..if is_open_ended { NEVER } else { window.end.as_second() }
        })
    }
}

/// The nodes that reservations leave a job that starts at a given time.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Gate {
    /// Positions of the reservations that it must keep out of.
    pub closed: Vec<usize>,
    /// That of the one which it must stay in.
    pub only: Option<usize>,
}

impl Gate {
    pub fn lets_onto(&self, site: &Site) -> bool {
        self.only.is_none_or(|only| site.reserved_by.contains(&only))
            && !site.reserved_by.iter().any(|reservation| self.closed.contains(reservation))
    }
}

/// A job as reservations see it.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    /// Positions of the reservations that do not admit it.
    pub barred: &'a [usize],
    pub wanted: Option<&'a str>,
    pub walltime: Option<Seconds>,
}

impl Scheduler {
    /// Replaces all reservations. Runs that are in the way of one go on.
    pub fn set_reservations(&mut self, reservations: Vec<Reservation>) {
        self.sites.iter_mut().for_each(|site| site.note_reservations(&reservations));
        self.reservations = reservations;
    }

    /// Picks `count` nodes for a reservation, or all, of those that have one of `names`, or of all.
    /// It takes first those in `before`, so that the choice is stable; then those that work, that
    /// no other reservation needs at these times, and whose runs end soonest. It may find too few.
    pub fn pick_nodes(
        &self,
        reservation: &Reservation,
        (names, count): (&[String], Option<u32>),
        before: &BTreeSet<NodeName>,
        now: Timestamp,
    ) -> BTreeSet<NodeName> {
        let overlap = |other: &Reservation| {
            let meets = |own: &Range<_>| {
                other.windows.iter().any(|its| own.start < its.end && its.start < own.end)
            };
            other.name != reservation.name && reservation.windows.iter().any(meets)
        };
        let clashes: Vec<_> = self.reservations.iter().map(overlap).collect();
        let begin = reservation.spans().next().map_or(NEVER, |window| window.start);
        let is_named = |site: &&Site| names.is_empty() || names.iter().any(|n| site.is_called(n));
        let mut sites: Vec<_> = self.sites.iter().filter(is_named).collect();
        sites.sort_by_cached_key(|site| {
            let ends = site.tenants.iter().map(|tenant| tenant.span.latest_end(now.as_second()));
            (
                !before.contains(&site.name),
                site.reserved_by.iter().any(|&other| clashes[other]),
                !site.node.available,
                ends.map(|end| end.unwrap_or(NEVER)).fold(begin, Seconds::max),
            )
        });
        let count = count.map_or(usize::MAX, |count| count as usize);
        sites.iter().take(count).map(|site| site.name.clone()).collect()
    }

    pub(crate) fn barred(&self, owner: &Owner) -> Vec<usize> {
        let is_barred = |&index: &usize| !self.reservations[index].access.admits(owner);
        (0..self.reservations.len()).filter(is_barred).collect()
    }

    pub(crate) fn reservation_called(&self, name: &str) -> Option<usize> {
        self.reservations.iter().position(|reservation| reservation.name == name)
    }

    /// `None` if the job wants a reservation that it cannot run in from `start`.
    #[inline]
    pub(crate) fn gate(&self, visit: Visit, start: Seconds) -> Option<Gate> {
        if visit.barred.is_empty() && visit.wanted.is_none() {
            Some(Gate::default())
        } else {
            self.narrow_gate(visit, start)
        }
    }

    fn narrow_gate(&self, visit: Visit, start: Seconds) -> Option<Gate> {
        let mut gate = Gate::default();
        let mut end = start + visit.walltime.unwrap_or(self.settings.assumed_walltime);
        if let Some(name) = visit.wanted {
            let only = self.reservation_called(name).filter(|only| !visit.barred.contains(only))?;
            let window = self.reservations[only].windows.iter().find(|window| {
                window.start.as_second() <= start
                    && start + visit.walltime.unwrap_or(1) <= window.end.as_second()
            })?;
            (gate.only, end) = (Some(only), end.min(window.end.as_second()));
        }
        let is_in_the_way = |&index: &usize| {
            let next = self.reservations[index].spans().find(|window| window.end > start);
            next.is_some_and(|window| window.start < end)
        };
        gate.closed.extend(visit.barred.iter().copied().filter(is_in_the_way));
        Some(gate)
    }

    /// The stretches of time from `now` on, each with the gate for a job that starts within it.
    pub(crate) fn gates(&self, visit: Visit, now: Seconds) -> Vec<(Range<Seconds>, Gate)> {
        let length = visit.walltime.unwrap_or(self.settings.assumed_walltime);
        let mut edges = BTreeSet::from([now, NEVER]);
        for window in visit.barred.iter().flat_map(|&index| self.reservations[index].spans()) {
            edges.extend([window.start - length + 1, window.end]);
        }
        let wanted = visit.wanted.and_then(|name| self.reservation_called(name));
        for window in wanted.iter().flat_map(|&index| &self.reservations[index].windows) {
            let last_start = window.end.as_second() - visit.walltime.unwrap_or(1);
            edges.extend([window.start.as_second(), last_start + 1]);
        }
        let stretches = edges.range(now..).zip(edges.range(now..).skip(1));
        stretches.filter_map(|(&from, &to)| Some((from..to, self.gate(visit, from)?))).collect()
    }

    /// When the next window opens or closes.
    pub(crate) fn next_edge(&self, now: Seconds) -> Option<Seconds> {
        let windows = self.reservations.iter().flat_map(|reservation| &reservation.windows);
        let edges = windows.flat_map(|window| [window.start, window.end]);
        edges.map(Timestamp::as_second).filter(|edge| *edge > now).min()
    }
}
