//! The order of jobs, fair share and limits.

use pbs_scheduler::{History, Job, Owner, Queue};
use pbs_syntax::{Allowance, Caps, Duration, JobNumber, JobOrder, Policy};

use crate::rig::{HOUR, Rig, at, job, job_of, run_of};

/// The jobs' indices in the order in which they would start.
fn order(rig: &mut Rig, jobs: &[Job]) -> Vec<usize> {
    let numbers: Vec<_> = jobs.iter().map(|job| rig.add(job.clone())).collect();
    let mut order: Vec<_> = (0..jobs.len()).collect();
    order.sort_by_key(|index| rig.outlook(numbers[*index]).position.unwrap());
    numbers.into_iter().for_each(|number| _ = rig.scheduler.set_job(number, None));
    order
}

#[test]
fn the_queue_comes_first_and_then_the_jobs_own_priority() {
    for order_of_jobs in [JobOrder::Default, JobOrder::Easy, JobOrder::Fifo] {
        let mut rig = Rig::new(1, &crate::rig::ordered(order_of_jobs));
        rig.scheduler
            .set_queue("high", Some(Queue { started: true, priority: 1, ..Queue::default() }));
        let urgent = Job { priority: 1, ..job("") };
        let high = Job { priority: -1024, ..job_of("ann", "high", "ncpus=8,walltime=999:00:00") };
        assert_eq!(order(&mut rig, &[job(""), job(""), urgent, high]), [3, 2, 0, 1]);
    }
}

#[test]
fn a_user_whose_jobs_have_been_short_goes_first() {
    let mut rig = Rig::new(1, &Policy::default());
    let jobs = ["ann", "bob"].map(|user| job_of(user, "q", "walltime=10:00:00"));
    assert_eq!(order(&mut rig, &jobs), [0, 1]);
    rig.scheduler.learn(&jobs[1], Duration(60), at(0));
    assert_eq!(order(&mut rig, &jobs), [1, 0]);
}

#[test]
fn use_counts_against_a_user_until_it_fades_and_outlives_a_restart() {
    let policy = Policy {
        short_weight: Some(0),
        fair_share_half_life: Some("1:00:00".into()),
        ..Policy::default()
    };
    let mut rig = Rig::new(1, &policy);
    let jobs = [job_of("ann", "q", "ncpus=8"), job_of("bob", "q", "ncpus=2")];
    let first = rig.submit(jobs[0].clone());
    rig.now = HOUR;
    let alike = [job_of("ann", "q", ""), job_of("bob", "q", "")];
    assert_eq!(order(&mut rig, &alike), [1, 0], "a run counts before it ends");
    rig.end(first);

    let stored = serde_json::to_string(&rig.scheduler.history(at(rig.now))).unwrap();
    let mut rig = Rig::new(1, &policy);
    rig.now = HOUR;
    rig.submit(jobs[1].clone());
    rig.scheduler.restore(serde_json::from_str(&stored).unwrap(), at(HOUR));
    rig.now = 2 * HOUR;
    assert_eq!(order(&mut rig, &alike), [1, 0]);
    rig.now = 4 * HOUR;
    assert_eq!(order(&mut rig, &alike), [0, 1], "6 core-hours now outweigh 8 that are older");
}

#[test]
fn a_busy_cluster_is_divided_by_the_shares() {
    let share = |name: &str| {
        [(name.into(), Allowance { share: Some(75.0), ..Allowance::default() })].into()
    };
    let base = Policy { wait_weight: Some(0), ..Policy::default() };
    for policy in [
        Policy { users: share("ann"), ..base.clone() },
        Policy { groups: share("ann"), ..base.clone() },
        Policy { accounts: share("ann"), ..base.clone() },
    ] {
        let mut rig = Rig::new(1, &policy);
        for turn in 0..200 {
            let name = ["ann", "bob"][turn % 2];
            // The same user throughout, unless it is users that have the shares.
            let user = if policy.users.is_empty() { "cy" } else { name };
            let owner = Owner {
                user: user.into(),
                group: name.into(),
                account: Some(name.into()),
                queue: "q".into(),
            };
            rig.add(Job { owner, ..job("ncpus=8,walltime=600") });
        }
        let (mut running, mut anns) = (rig.cycle()[0], 0);
        for _ in 0..100 {
            anns += running.0 % 2;
            rig.now += 600;
            running = rig.end(running)[0];
        }
        assert!((72..=78).contains(&anns), "{anns}");
    }
}

#[test]
fn an_old_backlog_does_not_shut_a_newcomer_out() {
    let mut rig = Rig::new(1, &Policy::default());
    let mut running = rig.submit(job("ncpus=8,walltime=600"));
    (0..1000).for_each(|_| _ = rig.add(job("ncpus=8,walltime=600")));
    let mut newcomer = None;
    while newcomer != Some(running) {
        rig.now += 600;
        running = rig.end(running)[0];
        if rig.now == 72 * HOUR {
            newcomer = Some(rig.add(job_of("bob", "q", "ncpus=8,walltime=600")));
        }
    }
    assert!(rig.now <= 73 * HOUR, "{}", rig.now / HOUR);
}

#[test]
fn the_stored_history_is_bounded() {
    let mut rig = Rig::easy(1);
    for number in 0..2100 {
        let name = || format!("{number:064}").into();
        let owner = Owner { user: name(), group: name(), account: Some(name()), queue: "q".into() };
        let job = Job { owner, ..job("walltime=100:00:00") };
        (0..15).for_each(|_| rig.scheduler.learn(&job, Duration(360_000), at(rig.now)));
        let number = rig.submit(job);
        rig.now += 100;
        rig.end(number);
    }
    let stored = serde_json::to_string(&rig.scheduler.history(at(rig.now))).unwrap();
    assert!((300_000..800_000).contains(&stored.len()), "{}", stored.len());
    assert_eq!(
        serde_json::from_str::<History>(&stored).unwrap(),
        rig.scheduler.history(at(rig.now))
    );
}

#[test]
fn a_job_at_a_limit_says_which_and_blocks_nobody() {
    let mut rig = Rig::easy(1);
    let own = Allowance { max_running: Some(2), ..Allowance::default() };
    let policy =
        Policy { users: [("bob".into(), own)].into(), ..crate::rig::ordered(JobOrder::Fifo) };
    rig.scheduler.set_policy(&policy, Caps { max_user_run: Some(1), ..Caps::default() }).unwrap();
    let caps = Caps { max_group_cores: Some(5), ..Caps::default() };
    rig.scheduler.set_queue("q", Some(Queue { started: true, caps, ..Queue::default() }));
    for (user, list, words) in [
        ("ann", "", ""),
        ("ann", "", "the server runs at most 1 jobs at once for user ann"),
        ("cy", "ncpus=8", "at most 5 cores at once for group lab, and the job alone needs 8"),
        ("cy", "place=excl", "the job alone needs 8"),
        ("bob", "", ""),
        (
            "cy",
            "ncpus=4",
            "queue q uses at most 5 cores at once for group lab; 2 are in use and the job needs 4",
        ),
        ("bob", "", ""),
        ("bob", "", "at most 2 jobs at once for user bob"),
    ] {
        let number = rig.submit(job_of(user, "q", list));
        if words.is_empty() {
            assert_ne!(rig.host(number), "-")
        } else {
            rig.assert_waits(number, words)
        }
    }
}

#[test]
fn an_early_start_keeps_to_the_limits_and_passes_nobody() {
    let mut rig = Rig::easy(1);
    let caps = Caps { max_user_run: Some(1), ..Caps::default() };
    rig.scheduler.set_queue("q", Some(Queue { started: true, caps, ..Queue::default() }));
    let token = run_of(JobNumber(98));
    let slices = rig.scheduler.start_early(token, &job(""), at(0)).unwrap();
    assert_eq!(rig.scheduler.start_early(token, &job(""), at(0)), None);
    let wide = rig.submit(job_of("bob", "q", "ncpus=8"));
    assert_eq!(rig.scheduler.start_early(token, &job_of("cy", "q", ""), at(0)), None);
    rig.scheduler.release(token, &slices[0].node, at(0));
    assert_eq!(rig.cycle(), [wide]);
}
