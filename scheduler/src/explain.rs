//! Finds out why a job waits. Worked out when asked, so planning never pays for it.

use pbs_syntax::{Chunk, JobNumber, JobOrder, Size};

use crate::{
    Job, Queue, Scheduler, Seconds, Wait,
    placement::{Placer, cores_of},
    reservation::{Gate, Visit},
    room::Room,
    site::{Presence, Site},
};

impl Scheduler {
    /// The job's queue, or what holds the job back whatever the nodes have free.
    pub(crate) fn clearance(&self, number: JobNumber, job: &Job) -> Result<&Queue, Wait> {
        let name = || job.owner.queue.to_string();
        let queue = match self.queues.get(&job.owner.queue) {
            _ if !self.scheduling => return Err(Wait::SchedulingOff),
            None => return Err(Wait::QueueMissing { queue: name() }),
            Some(queue) if !queue.started => return Err(Wait::QueueStopped { queue: name() }),
            Some(queue) => queue,
        };
        if self.pledges.iter().any(|pledge| pledge.job == number) {
            return Err(Wait::Preempting);
        }
        let limits = self.limits_on(&job.owner, queue);
        let mut cores = job.request.cores().min(1 << 50) as i64;
        if job.request.exclusive && !limits.is_empty() {
            let whole = self.sites.iter().map(|site| site.whole).enumerate();
            cores = self.placer(job, queue).place(whole).map_or(cores, |layout| cores_of(&layout));
        }
        for limit in limits {
            let (used, needed) = (self.loads.against(&limit), limit.unit.count(cores));
            if used + needed > limit.most.into() {
                return Err(Wait::Limit { limit, used: used as u64, needed: needed as u64 });
            }
        }
        if job.copies == 0 { Err(Wait::ArrayLimit) } else { Ok(queue) }
    }

    fn placer<'a>(&'a self, job: &'a Job, queue: &'a Queue) -> Placer<'a> {
        Placer { sites: &self.sites, request: &job.request, need_nodes: &queue.need_nodes }
    }

    /// What the nodes and the reservations have against a job. `None` if it fits as things are.
    pub(crate) fn hindrance(&self, job: &Job, queue: &Queue, now: Seconds) -> Option<Wait> {
        let (placer, barred) = (self.placer(job, queue), self.barred(&job.owner));
        let visit =
            Visit { barred: &barred, wanted: job.reservation.as_deref(), walltime: job.walltime() };
        let lack = self.lack_of_room(placer, &(0..self.sites.len()).collect::<Vec<_>>());
        if matches!(lack, Some(Wait::NeverFits { .. })) {
            return lack;
        }
        let behind = |gate: &Gate| -> Vec<_> {
            (0..self.sites.len()).filter(|&site| gate.lets_onto(&self.sites[site])).collect()
        };
        let fits_idle = |gate: &Gate| {
            placer.fits(behind(gate).into_iter().map(|site| (site, self.sites[site].whole)))
        };
        if let Some(name) = visit.wanted {
            let unusable = |why| Some(Wait::ReservationUnusable { name: name.to_owned(), why });
            let Some(only) = self.reservation_called(name) else {
                return unusable("does not exist");
            };
            let next = self.gates(visit, now).first().map(|(times, _)| times.start);
            match next {
                _ if barred.contains(&only) => return unusable("does not admit the job"),
                None if self.reservations[only].spans().all(|window| window.end <= now) => {
                    return unusable("is over");
                }
                None => return unusable("has less time left than the job's walltime"),
                _ if !fits_idle(&Gate { closed: Vec::new(), only: Some(only) }) => {
                    return unusable("has too few nodes of the kind that the job needs");
                }
                Some(from) if from > now => {
                    let from = crate::timestamp(from)?;
                    return Some(Wait::ReservationAhead { name: name.to_owned(), from });
                }
                Some(_) => {}
            }
        }
        let gate = self.gate(visit, now).filter(|gate| *gate != Gate::default());
        let Some(gate) = gate else { return lack };
        let behind_gate = self.lack_of_room(placer, &behind(&gate));
        let is_shut_out = !fits_idle(&gate);
        // The reservation is to blame only if the job could otherwise start, or never can beside it.
        let is_to_blame = is_shut_out || behind_gate.is_some() && lack.is_none();
        let is_needed = |reservation: &usize| {
            let mut sites = self.sites.iter().enumerate();
            sites.any(|(at, site)| {
                site.reserved_by.contains(reservation) && placer.is_usable((at, site.whole))
            })
        };
        let Some(culprit) = gate.closed.iter().copied().find(is_needed).filter(|_| is_to_blame)
        else {
            return behind_gate;
        };
        let reservation = &self.reservations[culprit];
        let later: std::collections::BTreeSet<_> =
            self.gates(visit, now).into_iter().map(|(_, gate)| gate).collect();
        Some(Wait::Reserved {
            name: reservation.name.clone(),
            window: reservation.windows.iter().find(|window| window.end.as_second() > now).cloned(),
            has_walltime: visit.walltime.is_some(),
            is_for_ever: is_shut_out && !later.iter().any(fits_idle),
        })
    }

    /// Why a job that fits has not started.
    pub(crate) fn precedence(&self, number: JobNumber) -> Wait {
        let last = &self.last;
        let is_resuming =
            |site: &Site| site.tenants.iter().any(|t| t.presence == Presence::Resuming);
        let pledged = self.pledges.iter().map(|pledge| pledge.job);
        let ahead = last.claimants.iter().copied().chain(pledged).find(|job| *job != number);
        match ahead {
            _ if last.stretched.contains(&number) => Wait::Claiming,
            None if !self.suspended.is_empty() && self.sites.iter().any(is_resuming) => {
                Wait::Resuming
            }
            _ => Wait::Behind {
                job: last.stopped_at.or(ahead).or(last.stretched.first().copied()),
                is_strict: self.settings.order == JobOrder::Fifo,
            },
        }
    }

    /// Why the request does not fit on these nodes, even with all the ballast that could be had.
    pub(crate) fn lack_of_room(&self, placer: Placer, positions: &[usize]) -> Option<Wait> {
        let all = || positions.iter().map(|&position| (position, &self.sites[position]));
        let available = || all().filter(|(_, site)| site.node.available);
        let fits =
            |room: fn(&Site) -> Room| placer.fits(available().map(|(at, site)| (at, room(site))));
        if fits(|site| site.reach) {
            return None;
        }
        let (request, cores) = (placer.request, placer.request.cores());
        let free = || available().map(|(_, site)| site.reach);
        let free_cores = free().map(|room| room.cores.max(0) as u64).sum();
        let free_memory = Size(free().map(|room| room.memory.max(0) as u64).sum());
        Some(if fits(|site| site.most) {
            let named = request
                .chunks
                .iter()
                .filter_map(|chunk| Some(chunk.memory?.0.saturating_mul(chunk.count.into())));
            let memory = named.reduce(u64::saturating_add).map(Size);
            Wait::Busy { cores, free_cores, memory, free_memory }
        } else if fits(|site| site.whole) {
            let pods = || available().filter_map(|(_, site)| Some(site.node.share.as_ref()?.pods));
            let (pod_cores, pod_memory) =
                (pods().map(|pods| pods.cores).sum(), Size(pods().map(|pods| pods.memory).sum()));
            Wait::Pods { cores, pod_cores, pod_memory, free_cores, free_memory }
        } else if placer.fits(all().map(|(position, site)| (position, site.whole))) {
            Wait::NodesUnavailable { unavailable: positions.len() - available().count() }
        } else {
            let idle: Vec<_> = all().map(|(_, site)| site).collect();
            Wait::NeverFits { obstacle: obstacle(&idle, placer) }
        })
    }
}

fn obstacle(idle: &[&Site], Placer { request, need_nodes, .. }: Placer) -> String {
    let of_chunk = |chunk: &Chunk| {
        let names = [chunk.names.as_slice(), need_nodes].concat();
        let called = |name: &String| idle.iter().any(|site| site.is_called(name));
        if let Some(unknown) = names.iter().find(|name| !called(name)) {
            let whose = if chunk.names.contains(unknown) { "" } else { ", which its queue needs" };
            return Some(format!("no node has the name or property {unknown}{whose}"));
        }
        let sites = || idle.iter().filter(|site| site.has_all(&names));
        let matching: Vec<_> = sites().map(|site| &site.node).collect();
        let (Some(cores), Some(memory)) = (
            matching.iter().map(|node| node.cores()).max(),
            matching.iter().map(|node| node.memory()).max(),
        ) else {
            return Some(format!("no node has all of {}", names.join(", ")));
        };
        let fitting = sites().filter(|site| site.copies_of(chunk, site.whole) > 0).count();
        let gpus = matching.iter().map(|node| node.gpus()).max().unwrap_or(0);
        if u64::from(chunk.gpus) > gpus {
            Some(format!(
                "it needs {} GPUs on one node, and the most that any offers is {gpus}",
                chunk.gpus
            ))
        } else if u64::from(chunk.cores) > cores {
            let is_shared = matching.iter().any(|node| node.ceiling.is_some());
            let fix = if is_shared {
                format!(
                    " beside its pods, so ppn={cores} fits; `mode: dedicated` in a node template offers every core"
                )
            } else {
                String::new()
            };
            Some(format!(
                "it needs {} cores on one node, and the largest has {cores}{fix}",
                chunk.cores
            ))
        } else if let Some(asked) = chunk.memory.filter(|asked| *asked > memory) {
            Some(format!(
                "it needs {} on one node, and the largest has {}",
                asked.roughly(),
                memory.roughly()
            ))
        } else if chunk.own_node && chunk.count as usize > fitting {
            Some(format!("it needs {} nodes, and the cluster has {fitting} that fit", chunk.count))
        } else {
            None
        }
    };
    let cores: u64 = idle.iter().map(|site| site.node.cores()).sum();
    if cores == 0 {
        return "no node has joined".to_owned();
    }
    request.chunks.iter().find_map(of_chunk).unwrap_or_else(|| match request.cores() {
        asked if asked > cores => format!("it needs {asked} cores, and the cluster has {cores}"),
        _ => "the nodes cannot hold all its parts at once".to_owned(),
    })
}
