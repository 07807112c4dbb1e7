//! How long the scheduler takes on a large cluster: `cargo bench -p pbs-scheduler`.
//!
//! Nearly every job differs from every other, which is the hardest case.

#![allow(clippy::unwrap_used)]

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use pbs_scheduler::{Job, Owner, Queue, Scheduler, Start};
use pbs_syntax::{Caps, Domain, JobNumber, JobOrder, Policy, Request, RunId, Size};

const ENDS: usize = 300;

fn any_job(number: u64, random: &mut fastrand::Rng) -> Job {
    let shape = match random.u32(..100) {
        0..50 => format!("ncpus={},mem={}gb", 1 << random.u32(..4), random.u32(1..16)),
        50..80 => format!("nodes=1:ppn={}", 8 << random.u32(..4)),
        80..85 => format!("nodes=1:ppn=8:gpus={}", random.u32(1..=4)),
        85..90 => format!("procs={}", random.u32(2..200)),
        _ => format!("nodes={}:ppn={}", 2 << random.u32(..5), 32 << random.u32(..2)),
    };
    let list = format!("{shape},walltime={}", random.u32(600..172_800));
    let user = random.u32(..500);
    let (user, group) = (format!("user{user}").into(), format!("group{}", user / 10).into());
    Job {
        owner: Owner { user, group, account: None, queue: "batch".into() },
        request: Arc::new(Request::parse(&list.as_str().into(), &mut Vec::new()).unwrap()),
        priority: 0,
        arrival: number,
        eligible_at: Timestamp::from_second(random.i64(-3600..0)).unwrap(),
        copies: 1,
        reservation: None,
        rerunnable: true,
    }
}

fn cluster(nodes: u64, order: JobOrder) -> Scheduler {
    let mut scheduler = Scheduler::default();
    scheduler.scheduling = true;
    let caps = Caps { max_user_cores: Some(20_000), ..Caps::default() };
    scheduler.set_policy(&Policy { order: Some(order), ..Policy::default() }, caps).unwrap();
    scheduler.set_queue("batch", Some(Queue { started: true, ..Queue::default() }));
    for number in 0..nodes {
        let domain = |(cores, gpus): (&str, &str)| Domain {
            cores: cores.parse().unwrap(),
            memory: Size(128 << 30),
            gpus: if number % 10 == 0 { gpus } else { "" }.parse().unwrap(),
        };
        scheduler.update_node(&format!("n{number:04}").as_str().into(), |node| {
            (node.available, node.switch) = (true, Some(format!("switch{}", number / 40)));
            node.offer([("0-31", "0-1"), ("32-63", "2-3")].map(domain).into());
        });
    }
    scheduler
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let begin = Instant::now();
    (work(), begin.elapsed())
}

fn measure(nodes: u64, waiting: u64, order: JobOrder) {
    let (mut scheduler, mut random) = (cluster(nodes, order), fastrand::Rng::with_seed(1));
    let run_of =
        |JobNumber(number)| RunId { job: uuid::Uuid::from_u128(number.into()), attempt: 1 };
    let (mut numbers, mut running) = ((0..).map(JobNumber), BTreeMap::new());
    let mut submit = |scheduler: &mut Scheduler, count| {
        for number in numbers.by_ref().take(count) {
            scheduler.set_job(number, Some(any_job(number.0, &mut random)));
        }
    };
    // Each job runs for half its walltime, and another takes its place in the queue.
    let mut note = |scheduler: &mut Scheduler,
                    running: &mut BTreeMap<_, _>,
                    starts: Vec<Start>,
                    now: i64| {
        submit(
            scheduler,
            if running.is_empty() && starts.is_empty() { waiting as usize } else { starts.len() },
        );
        for start in starts {
            let job = scheduler.job(start.job).unwrap().clone();
            let ran = job.request.limits.walltime.unwrap().0 / 2;
            scheduler.set_job(start.job, None);
            running.insert((now + ran as i64, start.job), (start, job, ran));
        }
    };
    note(&mut scheduler, &mut running, Vec::new(), 0);
    let (decisions, full_plan) = timed(|| scheduler.cycle(Timestamp::UNIX_EPOCH, run_of));
    let started = decisions.starts.len();
    note(&mut scheduler, &mut running, decisions.starts, 0);

    let (mut times, mut now) = (Vec::new(), Timestamp::UNIX_EPOCH);
    for _ in 0..ENDS {
        let ((end, _), (start, job, ran)) = running.pop_first().unwrap();
        now = Timestamp::from_second(end).unwrap();
        let (decisions, time) = timed(|| {
            start
                .slices
                .iter()
                .for_each(|slice| _ = scheduler.release(start.run, &slice.node, now));
            scheduler.learn(&job, pbs_syntax::Duration(ran), now);
            scheduler.cycle(now, run_of)
        });
        times.push(time);
        note(&mut scheduler, &mut running, decisions.starts, end);
    }
    times.sort();
    let (_, outlooks) = timed(|| {
        let mut forecast = scheduler.forecast(now);
        (0..)
            .filter_map(|number| forecast.outlook(JobNumber(number)))
            .take(waiting as usize / 10)
            .count()
    });
    let (median, worst) = (times[ENDS / 2], times[ENDS * 99 / 100]);
    println!(
        "| {order:?} | {nodes} | {waiting} | {full_plan:.1?} ({started} starts) | {median:.1?} | {worst:.1?} | {outlooks:.1?} |"
    );
}

fn main() {
    println!(
        "| Order | Nodes | Waiting | Full plan | After an end: median | 99% | Outlooks of a tenth |"
    );
    println!("|{}", " --- |".repeat(7));
    for order in [JobOrder::Default, JobOrder::Easy] {
        for (nodes, waiting) in [(500, 10_000), (5000, 100_000)] {
            measure(nodes, waiting, order);
        }
    }
}
