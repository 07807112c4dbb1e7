//! Judges a scheduler's decisions by books of its own. It shares no code with the scheduler.

use std::collections::{BTreeMap, BTreeSet};

use pbs_scheduler::{Eviction, Job, Owner, Queue, Reservation};
use pbs_syntax::{Caps, Chunk, NodeName, Policy, Preemption, RunId, Slice, Spread};

use crate::rig::{GB, at};

pub const ASSUMED_WALLTIME: i64 = 300;

/// It has two domains, each with 8 GB and half its cores.
pub struct Machine {
    pub cores: u32,
    pub gpus: u32,
    pub properties: Vec<String>,
    pub is_up: bool,
}

pub struct Run {
    pub job: Job,
    pub slices: Vec<Slice>,
    /// The nodes that have said that it is suspended.
    pub stopped_on: BTreeSet<NodeName>,
}

#[derive(Default)]
pub struct Checker {
    pub machines: BTreeMap<NodeName, Machine>,
    pub queues: BTreeMap<String, Queue>,
    pub policy: Policy,
    pub caps: Caps,
    pub reservations: Vec<Reservation>,
    pub runs: BTreeMap<RunId, Run>,
}

impl Checker {
    pub fn start(&mut self, id: RunId, job: &Job, slices: &[Slice], now: i64) {
        self.check_is_whole(job, slices);
        self.check_reservations(job, slices, now);
        let run = Run { job: job.clone(), slices: slices.to_vec(), stopped_on: BTreeSet::new() };
        assert!(self.runs.insert(id, run).is_none());
        self.check_nothing_is_given_twice();
        self.check_limits(&job.owner);
    }

    pub fn resume(&mut self, id: RunId) {
        let run = self.runs.get_mut(&id).unwrap();
        assert_eq!(
            std::mem::take(&mut run.stopped_on).len(),
            run.slices.len(),
            "it was not stopped"
        );
        self.check_nothing_is_given_twice();
    }

    pub fn evict(&self, eviction: &Eviction, preemptor: &Job) {
        let victim = &self.runs[&eviction.run].job;
        let [low, high] = [victim, preemptor].map(|job| &self.queues[&*job.owner.queue]);
        assert!(low.priority < high.priority && low.preemptible == Some(eviction.how));
        assert!(victim.rerunnable || eviction.how == Preemption::Suspend);
    }

    fn check_is_whole(&self, job: &Job, slices: &[Slice]) {
        let (request, machine) = (&job.request, |slice: &Slice| &self.machines[&slice.node]);
        let asked = |of: fn(&Chunk) -> u64| {
            request.chunks.iter().map(|c| of(c) * u64::from(c.count)).sum::<u64>()
        };
        let given = |of: &dyn Fn(&Slice) -> u64| slices.iter().map(of).sum::<u64>();
        let cores = if request.exclusive {
            given(&|slice| machine(slice).cores.into())
        } else {
            request.cores()
        };
        assert_eq!(given(&|slice| slice.cores.len()), cores);
        assert_eq!(given(&|slice| slice.gpus.len()), asked(|chunk| chunk.gpus.into()));
        assert_eq!(
            given(&|slice| slice.memory_limit().map_or(0, |size| size.0)),
            asked(|chunk| chunk.memory.map_or(0, |size| size.0))
        );

        let nodes = slices.iter().map(|slice| &slice.node).collect::<BTreeSet<_>>().len();
        assert_eq!(nodes, slices.len());
        assert!(request.spread != Spread::Pack || nodes == 1);
        assert!(!request.chunks[0].own_node || nodes as u64 == request.node_count());
        for chunk in &request.chunks {
            let holds = |slice: &&Slice| {
                slice.cores.len() >= chunk.cores.into()
                    && chunk.names.iter().all(|name| machine(slice).properties.contains(name))
            };
            assert!(
                slices.iter().filter(holds).count()
                    >= if chunk.own_node { chunk.count as usize } else { 1 }
            );
        }
        let queue = &self.queues[&*job.owner.queue];
        for (slice, machine) in slices.iter().map(|slice| (slice, machine(slice))) {
            assert!(
                machine.is_up
                    && queue.need_nodes.iter().all(|name| machine.properties.contains(name))
            );
            assert!(
                slice.cores.last() < Some(machine.cores) && slice.gpus.last() < Some(machine.gpus)
            );
        }
    }

    fn check_nothing_is_given_twice(&self) {
        let (mut cores, mut gpus, mut memory) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        for run in self.runs.values() {
            for slice @ Slice { node, .. } in &run.slices {
                let mut held = slice.cores.iter().filter(|_| !run.stopped_on.contains(node));
                assert!(held.all(|core| cores.insert((node, core))), "a core is given twice");
                assert!(
                    slice.gpus.iter().all(|gpu| gpus.insert((node, gpu))),
                    "a GPU is given twice"
                );
                for (domain, size) in slice.memory.iter().enumerate() {
                    *memory.entry((node, domain)).or_insert(0) += size.0;
                }
            }
        }
        assert!(memory.values().all(|charged| *charged <= 8 * GB), "memory is given twice");
    }

    fn check_limits(&self, owner: &Owner) {
        let check = |counts: &dyn Fn(&Owner) -> bool, jobs: Option<u32>, cores: Option<u32>| {
            let runs = || self.runs.values().filter(|run| counts(&run.job.owner));
            let held: u64 = runs().flat_map(|run| &run.slices).map(|slice| slice.cores.len()).sum();
            assert!(jobs.is_none_or(|most| runs().count() <= most as usize), "too many jobs");
            assert!(cores.is_none_or(|most| held <= most.into()), "too many cores");
        };
        let own = self.policy.users.get(&*owner.user).cloned().unwrap_or_default();
        let mut server = self.caps;
        server.max_user_run = own.max_running.or(server.max_user_run);
        server.max_user_cores = own.max_cores.or(server.max_user_cores);
        for (caps, is_server) in [(server, true), (self.queues[&*owner.queue].caps, false)] {
            let within = |other: &Owner| is_server || other.queue == owner.queue;
            check(&within, caps.max_running, caps.max_cores);
            check(
                &|other| within(other) && other.user == owner.user,
                caps.max_user_run,
                caps.max_user_cores,
            );
            check(
                &|other| within(other) && other.group == owner.group,
                caps.max_group_run,
                caps.max_group_cores,
            );
        }
        if let Some(own) = owner.account.as_ref().and_then(|name| self.policy.accounts.get(&**name))
        {
            check(&|other| other.account == owner.account, own.max_running, own.max_cores);
        }
    }

    fn check_reservations(&self, job: &Job, slices: &[Slice], now: i64) {
        let walltime = job.request.limits.walltime.map(|walltime| walltime.0 as i64);
        for Reservation { name, nodes, access, windows, .. } in &self.reservations {
            let is_admitted = access.users.contains(&job.owner.user.to_string());
            let inside = slices.iter().filter(|slice| nodes.contains(&slice.node)).count();
            if job.reservation.as_deref() == Some(name) {
                let end = at(now + walltime.unwrap_or(1));
                assert!(is_admitted && inside == slices.len());
                assert!(windows.iter().any(|window| window.start <= at(now) && end <= window.end));
            } else if inside > 0 && !is_admitted {
                let end = at(now + walltime.unwrap_or(ASSUMED_WALLTIME));
                assert!(windows.iter().all(|window| end <= window.start || window.end <= at(now)));
            }
        }
    }
}
