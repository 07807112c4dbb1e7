//! Who may pass a blocked job, and that it starts in the end.

use pbs_scheduler::Job;
use pbs_syntax::{JobOrder, Policy};

use crate::rig::{HOUR, Rig, at, domain, job, job_of, node, ordered, run_of};

#[test]
fn only_what_ends_in_time_or_is_not_in_the_way_passes_a_blocked_job() {
    for order in [JobOrder::Easy, JobOrder::Default] {
        let mut rig = Rig::new(2, &ordered(order));
        rig.hosts(&["nodes=n1:ppn=6,walltime=100", "nodes=n2:ppn=4,walltime=100"]);
        let wide = rig.submit(job("nodes=n1:ppn=8+n2:ppn=7,walltime=100"));
        let hosts = rig.hosts(&["walltime=1000", "walltime=1000", "ncpus=2,walltime=100", ""]);
        assert_eq!(hosts, ["n2/4", "-", "n1/6-7", "-"], "{order:?}");
        let outlook = rig.outlook(wide);
        assert_eq!((outlook.estimated_start, outlook.position), (Some(at(100)), Some(0)));
        assert_eq!(outlook.is_reserved, order == JobOrder::Easy);
    }
}

#[test]
fn memory_and_gpus_are_kept_as_cores_are() {
    for (running, blocked, greedy) in
        [("mem=8gb", "mem=12gb", "mem=5gb"), ("gpus=1", "gpus=2", "gpus=1")]
    {
        let mut rig = Rig::easy(1);
        rig.scheduler.update_node(&node(1), |node| {
            node.offer(vec![domain("0-3", "0-1"), domain("4-7", "")])
        });
        let lists =
            [(running, 100), (blocked, 100), (greedy, 101), ("mem=1gb", 999), (greedy, 100)];
        let numbers = lists.map(|(list, time)| rig.submit(job(&format!("{list},walltime={time}"))));
        assert_eq!(numbers.map(|number| rig.host(number) != "-"), [true, false, false, true, true]);
        rig.assert_waits(numbers[1], "waiting for other jobs");
    }
}

#[test]
fn fifo_lets_nothing_pass() {
    let mut rig = Rig::new(1, &ordered(JobOrder::Fifo));
    assert_eq!(rig.hosts(&["nodes=9", "walltime=100", "ncpus=8"]), ["-", "n1/0", "-"]);
    let short = rig.submit(job("walltime=1"));
    rig.assert_waits(short, "strictly in order, and job 3 is waiting");
}

#[test]
fn the_depth_says_how_many_jobs_are_safe_from_backfill() {
    for (depth, expected) in [(1, "n2/4"), (2, "-")] {
        let mut rig =
            Rig::new(2, &Policy { reservation_depth: Some(depth), ..ordered(JobOrder::Easy) });
        rig.hosts(&[
            "ncpus=8,walltime=100",
            "ncpus=4,walltime=200",
            "ncpus=8,walltime=900",
            "ncpus=8",
        ]);
        assert_eq!(rig.hosts(&["walltime=500"]), [expected]);
    }
}

#[test]
fn a_longer_walltime_moves_the_claim() {
    let mut rig = Rig::easy(1);
    let [first, _, small] =
        ["walltime=100", "ncpus=8", "walltime=500"].map(|list| rig.submit(job(list)));
    rig.assert_waits(small, "the free cores are kept for job 2");
    rig.scheduler.describe_run(run_of(first), &job("walltime=500"), at(0), at(0));
    assert_eq!(rig.cycle(), [small]);
}

#[test]
fn every_job_that_only_time_holds_up_has_an_estimate() {
    let mut rig = Rig::easy(1);
    let numbers: Vec<_> = (0..60).map(|_| rig.submit(job("ncpus=8,walltime=100"))).collect();
    for (position, number) in (0..).zip(&numbers[1..]) {
        let outlook = rig.outlook(*number);
        assert_eq!(outlook.position, Some(position));
        assert_eq!(outlook.estimated_start, Some(at(100 * (position as i64 + 1))));
    }
    let mut forecast = rig.scheduler.forecast(at(0));
    let next = &forecast.planned()[1];
    assert_eq!((next.job, next.end, &next.nodes[..]), (numbers[2], at(300), &[(node(1), 8)][..]));
}

/// How long a job for both nodes waits while `queued` small jobs are always there to take its place.
fn wait_in_a_stream(policy: &Policy, small: &Job, queued: usize, run_time: fn(u64) -> i64) -> i64 {
    let mut rig = Rig::new(2, policy);
    let (mut wide, mut submitted, mut started) = (None, 0, 0);
    for step in 0.. {
        while submitted < started + queued {
            rig.add(small.clone());
            submitted += 1;
        }
        started += rig.cycle().len();
        if step == 100 {
            wide = Some((rig.submit(job_of("bob", "q", "nodes=2:ppn=8,walltime=600")), rig.now));
        }
        let ends = rig.running.iter().map(|(number, run)| (run.2 + run_time(number.0), *number));
        let (end, number) = ends.min().unwrap();
        if let Some((wide, since)) = wide
            && (rig.running.contains_key(&wide) || rig.now > 1000 * HOUR)
        {
            return rig.now - since;
        }
        rig.now = end;
        started += rig.end(number).len();
    }
    unreachable!()
}

#[test]
fn an_endless_stream_of_small_jobs_starves_no_wide_one() {
    let run_time = |number| 60 + (number * 37 % 240) as i64;
    for small in [job("walltime=300"), job("")] {
        for queued in [1, 30] {
            assert!(wait_in_a_stream(&ordered(JobOrder::Easy), &small, queued, run_time) <= 900);
            assert!(wait_in_a_stream(&Policy::default(), &small, queued, run_time) <= HOUR);
        }
        // However much the small ones are favoured.
        let policy = Policy { starvation_time: Some("2:00:00".into()), ..Policy::default() };
        let waited = wait_in_a_stream(&policy, &Job { priority: 1023, ..small }, 30, run_time);
        assert!((2 * HOUR..3 * HOUR + 600).contains(&waited), "{waited}");
    }
}

#[test]
fn a_run_that_never_ends_holds_up_no_job_that_other_nodes_could_take() {
    let mut rig = Rig::easy(2);
    let [_, other, wide] = ["nodes=n1", "nodes=n2", "ncpus=8"].map(|list| rig.submit(job(list)));
    let mut other = other;
    while !rig.running.contains_key(&wide) {
        assert!(rig.now < 100 * HOUR);
        rig.now += 1000;
        let next = rig.submit(job("nodes=n2"));
        rig.end(other);
        other = next;
    }
    assert_eq!(rig.host(wide), "n2/0-7");
}
