//! Seeded runs of a small cluster with mixed jobs, limits, reservations, preemption and node loss.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use pbs_scheduler::{Access, Job, Owner, Queue, Reservation, Scheduler, Wait};
use pbs_syntax::{
    Allowance, Caps, Duration, JobNumber, JobOrder, NodeName, Policy, Preemption, RunId,
};

use crate::{
    checker::{ASSUMED_WALLTIME, Checker, Machine},
    rig::{at, domain, job, node},
};

const NODES: u32 = 6;
const JOBS: u64 = 80;
/// Jobs arrive until then.
const BUSY: i64 = 2000;
const IMPOSSIBLE: &str = "nodes=7";

enum Event {
    Submit(JobNumber, Job),
    Delete(JobNumber),
    /// The script ends, unless the run has been stopped since it was to end at this time.
    Finish(RunId),
    /// A node's word.
    Released(RunId, NodeName),
    Suspended(RunId, NodeName),
    Down(NodeName),
    Up(NodeName),
}

enum Progress {
    EndsAt(i64),
    Left(i64),
    Leaving,
}

/// What has happened over all seeds, to show that the simulations reach it.
type Tally = BTreeMap<&'static str, u32>;

struct World<'a> {
    scheduler: Scheduler,
    checker: Checker,
    random: Rng,
    now: i64,
    events: BTreeMap<i64, Vec<Event>>,
    progress: BTreeMap<RunId, Progress>,
    /// What the operator would know of each job, with the copies that have yet to start.
    waiting: BTreeMap<JobNumber, Job>,
    attempts: u32,
    /// The first job with a reserved start, and that time.
    promise: Option<(JobNumber, i64)>,
    tally: &'a mut Tally,
}

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// Each fits the idle cluster within every limit, but for the impossible one.
fn any_job(random: &mut Rng, queue: &str, with_walltime: bool) -> Job {
    let (few, some) = (random.u32(1..=3), random.u32(1..=8));
    let shapes = [
        format!("ncpus={few}"),
        format!("ncpus={some},mem={}gb", random.u32(1..=4)),
        format!("ncpus={few},mem={}gb", random.u32(1..=14)),
        format!("nodes={few}:ppn={some},pmem=512mb"),
        format!("procs={}", few * some),
        format!("nodes=1:ppn={some}+1:big"),
        format!("nodes=1:ppn={few}:gpus={}", random.u32(1..=2)),
        format!(
            "select={few}:ncpus=2:mem=1gb,place={}",
            pick(random, &["pack", "scatter", "excl"])
        ),
    ];
    let shape = if random.u32(..40) == 0 { IMPOSSIBLE.into() } else { pick(random, &shapes) };
    let walltime =
        if with_walltime { format!(",walltime={}", random.u32(10..400)) } else { String::new() };
    let (user, group) = pick(random, &[("ann", "lab"), ("bob", "lab"), ("cy", "firm")]);
    let account = random.bool().then(|| "grant".into());
    Job {
        owner: Owner { user: user.into(), group: group.into(), account, queue: queue.into() },
        priority: pick(random, &[0, 0, 0, 0, 5, -5]),
        copies: pick(random, &[1, 1, 1, 1, 4]),
        reservation: (user == "bob" && random.u32(..8) == 0).then(|| "course".into()),
        rerunnable: random.u32(..5) > 0,
        ..job(&(shape + &walltime))
    }
}

fn any_site(random: &mut Rng) -> Checker {
    let mut site = Checker::default();
    for number in 1..=NODES {
        let properties =
            [(number == 1, "big"), (number <= 4, "ib")].into_iter().filter(|(has, _)| *has);
        let properties = properties.map(|(_, name)| name.into()).collect();
        let (cores, gpus) = (if number <= 4 { 8 } else { 4 }, if number % 2 == 0 { 2 } else { 0 });
        site.machines.insert(node(number), Machine { cores, gpus, properties, is_up: true });
    }
    let (has_limits, has_preemption) = (random.bool(), random.bool());
    let mut limit =
        |least: u32| (has_limits && random.u32(..4) == 0).then(|| random.u32(least..2 * least));
    let mut caps = || Caps {
        max_running: limit(6),
        max_user_run: limit(2),
        max_group_run: limit(3),
        max_cores: limit(24),
        max_user_cores: limit(24),
        max_group_cores: limit(24),
        ..Caps::default()
    };
    site.caps = caps();
    let queues =
        [("low", Some(Preemption::Requeue)), ("mid", Some(Preemption::Suspend)), ("top", None)];
    for (priority, (name, how)) in (0..).zip(queues) {
        let need_nodes = Vec::from_iter((name == "mid").then(|| "ib".into()));
        let preemptible = how.filter(|_| has_preemption);
        site.queues.insert(
            name.into(),
            Queue { started: true, priority, caps: caps(), need_nodes, preemptible },
        );
    }
    let mut own = |name: &str| {
        [(
            name.into(),
            Allowance { max_running: limit(2), max_cores: limit(24), ..Allowance::default() },
        )]
        .into()
    };
    site.policy = Policy {
        users: own("ann"),
        accounts: own("grant"),
        order: Some(pick(
            random,
            &[JobOrder::Default, JobOrder::Default, JobOrder::Easy, JobOrder::Fifo],
        )),
        reservation_depth: Some(pick(random, &[1, 1, 3])),
        starvation_time: random.bool().then(|| "300".into()),
        assumed_walltime: Some(ASSUMED_WALLTIME.to_string().as_str().into()),
        ..Policy::default()
    };
    for (name, users, repeats) in [("course", vec!["bob".into()], 4), ("repairs", vec![], 1)] {
        let (first, length) = (random.i64(0..BUSY), random.i64(50..500));
        let windows =
            (0..repeats).map(|turn| first + 900 * turn).map(|from| at(from)..at(from + length));
        let (nodes, access) = (
            (1..=NODES).filter(|_| random.bool()).map(node).collect(),
            Access { users, ..Access::default() },
        );
        let reservation = Reservation {
            name: name.into(),
            nodes,
            access,
            windows: windows.collect(),
            goes_on: false,
        };
        site.reservations.extend(random.bool().then_some(reservation));
    }
    site
}

impl<'a> World<'a> {
    fn new(seed: u64, tally: &'a mut Tally) -> Self {
        let mut random = Rng::with_seed(seed);
        let (checker, mut scheduler) = (any_site(&mut random), Scheduler::default());
        scheduler.scheduling = true;
        scheduler.set_policy(&checker.policy, checker.caps).unwrap();
        scheduler.set_reservations(checker.reservations.clone());
        checker
            .queues
            .iter()
            .for_each(|(name, queue)| scheduler.set_queue(name, Some(queue.clone())));
        for (name, machine) in &checker.machines {
            let cores = if machine.cores == 8 { ["0-3", "4-7"] } else { ["0-1", "2-3"] };
            let gpus = if machine.gpus == 2 { ["0", "1"] } else { ["", ""] };
            scheduler.update_node(name, |node| {
                (node.available, node.properties) = (true, machine.properties.clone());
                node.switch = seed.is_multiple_of(2).then(|| pick(&mut random, &["a", "b"]).into());
                node.offer(vec![domain(cores[0], gpus[0]), domain(cores[1], gpus[1])]);
            });
        }
        let mut events = BTreeMap::<_, Vec<_>>::new();
        let without_walltime = pick(&mut random, &[0, 0, 2, 10]);
        for number in 1..=JOBS {
            let (time, queue) = (
                number as i64 * BUSY / JOBS as i64 - random.i64(0..20),
                pick(&mut random, &["low", "low", "low", "mid", "mid", "top"]),
            );
            let with_walltime = random.u32(..10) >= without_walltime;
            let job = Job {
                arrival: number,
                eligible_at: at(time),
                ..any_job(&mut random, queue, with_walltime)
            };
            events.entry(time).or_default().push(Event::Submit(JobNumber(number), job));
            events
                .entry(time + 100)
                .or_default()
                .extend((number % 20 == 0).then_some(Event::Delete(JobNumber(number))));
        }
        for _ in 0..2 {
            let (time, name) = (random.i64(0..BUSY), node(random.u32(1..=NODES)));
            events.entry(time).or_default().push(Event::Down(name.clone()));
            events.entry(time + random.i64(1..500)).or_default().push(Event::Up(name));
        }
        let (progress, waiting) = Default::default();
        Self {
            scheduler,
            checker,
            random,
            now: 0,
            events,
            progress,
            waiting,
            attempts: 0,
            promise: None,
            tally,
        }
    }

    fn note(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn set_job(&mut self, number: JobNumber, job: Option<Job>) {
        let job = job.filter(|job| job.copies > 0);
        self.scheduler.set_job(number, job.clone());
        self.waiting.remove(&number);
        self.waiting.extend(job.map(|job| (number, job)));
    }

    /// Has each of the run's nodes answer within `delay` seconds.
    fn order(&mut self, id: RunId, delay: i64, answer: fn(RunId, NodeName) -> Event) {
        for slice in &self.checker.runs[&id].slices {
            let time = self.now + self.random.i64(0..=delay);
            self.events.entry(time).or_default().push(answer(id, slice.node.clone()));
        }
    }

    fn requeue(&mut self, id: RunId) {
        let (number, job) =
            (JobNumber(id.job.as_u128() as u64), self.checker.runs[&id].job.clone());
        if !matches!(self.progress.insert(id, Progress::Leaving), Some(Progress::Leaving)) {
            self.order(id, 5, Event::Released);
            let copies = 1 + self.waiting.get(&number).map_or(0, |job| job.copies);
            self.set_job(number, Some(Job { copies, ..job }));
        }
    }

    fn apply(&mut self, event: Event) {
        let now = at(self.now);
        match event {
            Event::Submit(number, job) => self.set_job(number, Some(job)),
            Event::Delete(number) => self.set_job(number, None),
            Event::Finish(id) => {
                if matches!(self.progress.get(&id), Some(Progress::EndsAt(end)) if *end == self.now)
                {
                    self.scheduler.learn(
                        &self.checker.runs[&id].job,
                        Duration(self.random.u64(1..200)),
                        now,
                    );
                    for slice in self.checker.runs[&id].slices.clone() {
                        self.apply(Event::Released(id, slice.node));
                    }
                }
            }
            Event::Released(id, node) => {
                assert!(self.scheduler.release(id, &node, now));
                let slices = &mut self.checker.runs.get_mut(&id).unwrap().slices;
                slices.retain(|slice| slice.node != node);
                if slices.is_empty() {
                    self.checker.runs.remove(&id);
                    self.progress.remove(&id);
                }
            }
            Event::Suspended(id, node) => {
                self.scheduler.suspended_on(id, &node, now);
                self.checker.runs.entry(id).and_modify(|run| _ = run.stopped_on.insert(node));
            }
            Event::Down(ref name) | Event::Up(ref name) => {
                let is_up = matches!(event, Event::Up(_));
                self.scheduler.update_node(name, |node| node.available = is_up);
                self.checker.machines.get_mut(name).unwrap().is_up = is_up;
                self.promise.take_if(|_| !is_up);
                let runs = self
                    .checker
                    .runs
                    .iter()
                    .filter(|(_, run)| run.slices.iter().any(|slice| slice.node == *name));
                for id in runs.map(|(id, _)| *id).filter(|_| !is_up).collect::<Vec<_>>() {
                    self.scheduler.run_is_ending(id);
                    self.requeue(id);
                    self.note("lost runs");
                }
            }
        }
    }

    fn go_on(&mut self, id: RunId, left: i64) {
        self.progress.insert(id, Progress::EndsAt(self.now + left));
        self.events.entry(self.now + left).or_default().push(Event::Finish(id));
    }

    fn cycle(&mut self) {
        let ahead = self.ahead_of_promise();
        let first =
            self.scheduler.forecast(at(self.now)).planned().first().map(|planned| planned.job);
        self.promise.take_if(|_| first.is_some_and(|first| ahead.contains(&first)));
        let decisions = self.scheduler.cycle(at(self.now), |JobNumber(number)| {
            self.attempts += 1;
            RunId { job: uuid::Uuid::from_u128(number.into()), attempt: self.attempts }
        });
        for &id in &decisions.resumes {
            self.checker.resume(id);
            let Progress::Left(left) = self.progress[&id] else { panic!("it was not suspended") };
            self.go_on(id, left);
            self.note("resumes");
        }
        decisions
            .evictions
            .iter()
            .for_each(|eviction| self.checker.evict(eviction, &self.waiting[&eviction.for_job]));
        for start in &decisions.starts {
            let job = self.waiting[&start.job].clone();
            self.checker.start(start.run, &job, &start.slices, self.now);
            let longest = job.request.limits.walltime.map_or(400, |walltime| walltime.0 as i64);
            let run_time = self.random.i64(1..=2 * longest).min(longest);
            self.go_on(start.run, run_time);
            match self.promise {
                Some((number, _)) if number == start.job => self.note("reserved starts"),
                Some(_) if !ahead.contains(&start.job) => {
                    self.note("backfills past a reserved start")
                }
                _ => {}
            }
            self.promise.take_if(|(number, _)| *number == start.job || ahead.contains(&start.job));
            job.reservation.iter().for_each(|_| self.note("starts in a reservation"));
            self.set_job(start.job, Some(Job { copies: job.copies - 1, ..job }));
        }
        for eviction in &decisions.evictions {
            let Progress::EndsAt(end) = self.progress[&eviction.run] else {
                panic!("it is a victim twice")
            };
            match eviction.how {
                Preemption::Requeue => self.requeue(eviction.run),
                Preemption::Suspend => {
                    // It runs on until its nodes have answered.
                    self.progress.insert(eviction.run, Progress::Left((end - self.now - 5).max(0)));
                    self.order(eviction.run, 5, Event::Suspended);
                }
            }
            self.note("victims");
        }
        self.events.extend(
            decisions
                .next_cycle
                .map(|time| time.as_second())
                .filter(|time| !self.events.contains_key(time))
                .map(|time| (time, Vec::new())),
        );
    }

    /// The jobs that go before the promised one by right, which is not backfill.
    fn ahead_of_promise(&self) -> BTreeSet<JobNumber> {
        let Some((promised, _)) = self.promise else { return BTreeSet::new() };
        let mut forecast = self.scheduler.forecast(at(self.now));
        let mut position = |number| forecast.outlook(number).and_then(|outlook| outlook.position);
        let own = position(promised);
        self.waiting.keys().copied().filter(|number| position(*number) < own).collect()
    }

    /// A reserved start is kept, unless a node fails or a job that is ahead takes over.
    fn check_promise(&mut self) {
        let mut forecast = self.scheduler.forecast(at(self.now));
        let first = forecast.planned().first().filter(|planned| planned.is_reserved);
        let first = first.map(|planned| (planned.job, planned.start.as_second()));
        // Only walltimes promise anything, and runs that are told to go take their time.
        let is_certain = self.checker.runs.iter().all(|(id, run)| {
            run.job.request.limits.walltime.is_some()
                && matches!(self.progress[id], Progress::EndsAt(_))
        });

        let kept = self.promise.filter(|(job, _)| self.waiting.contains_key(job));
        let is_disturbed =
            self.progress.values().any(|progress| !matches!(progress, Progress::EndsAt(_)));
        self.promise = kept.filter(|_| !is_disturbed).or(first.filter(|_| is_certain));
        if let Some((job, time)) = self.promise.filter(|_| !self.events.contains_key(&self.now)) {
            assert!(self.now < time, "{job:?} is late for {time}: {:?}", forecast.reason(job));
        }
    }

    fn check_reasons(&mut self) {
        let mut forecast = self.scheduler.forecast(at(self.now));
        for number in self.waiting.keys() {
            let reason = forecast.reason(*number).unwrap();
            assert!(
                !matches!(reason, Wait::Behind { job: None, .. }),
                "{number:?} waits for nothing"
            );
            *self.tally.entry("waits at a limit").or_default() +=
                u32::from(matches!(reason, Wait::Limit { .. }));
        }
    }

    fn run(mut self) {
        while let Some((now, events)) = self.events.pop_first() {
            assert!(now < 100 * BUSY || self.progress.is_empty(), "it goes on for ever");
            self.now = now;
            events.into_iter().for_each(|event| self.apply(event));
            self.cycle();
            // The operator makes a cycle after any change, a requeued victim included.
            if !self.events.contains_key(&now)
                && self.progress.values().all(|progress| !matches!(progress, Progress::Leaving))
            {
                self.check_reasons();
            }
            self.check_promise();
        }
        assert!(self.progress.is_empty(), "a run never resumed");
        let impossible = &job(IMPOSSIBLE).request.chunks;
        for (number, job) in &self.waiting {
            assert!(
                job.request.chunks == *impossible || job.reservation.is_some(),
                "{number:?} never ran"
            );
        }
        for (name, node) in self.scheduler.nodes() {
            assert_eq!(node.used(), Default::default(), "{name}");
        }
    }
}

/// `KUBE_PBS_SEEDS=5000` tries more.
#[test]
fn no_rule_is_ever_broken() {
    let seeds = std::env::var("KUBE_PBS_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    let mut tally = Tally::new();
    for seed in 0..seeds {
        let run = std::panic::AssertUnwindSafe(|| World::new(seed, &mut tally).run());
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed}");
    }
    println!("{tally:?}");
    assert!(tally.len() == 7 && tally.values().all(|count| *count > 0), "{tally:?}");
}
