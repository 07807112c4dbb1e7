//! Jobs beside reservations, and in them.

use std::collections::BTreeSet;

use pbs_scheduler::{Access, Job, Reservation};
use pbs_syntax::{JobOrder, Policy};

use crate::rig::{HOUR, Rig, at, job, job_of, node, ordered, run_of};

/// For bob.
fn reservation(nodes: &[u32], windows: impl IntoIterator<Item = (i64, i64)>) -> Reservation {
    Reservation {
        name: "course".into(),
        nodes: nodes.iter().copied().map(node).collect(),
        access: Access { users: vec!["bob".into()], ..Access::default() },
        windows: windows.into_iter().map(|(from, until)| at(from)..at(until)).collect(),
        goes_on: false,
    }
}

#[test]
fn jobs_are_steered_around_a_window() {
    let mut rig = Rig::new(2, &ordered(JobOrder::Fifo));
    rig.scheduler.set_reservations(vec![reservation(&[1], [(100, 200)])]);
    let wide = rig.submit(job("nodes=2,walltime=101"));
    rig.assert_waits(
        wide,
        "reservation course has the nodes that it needs from 1970-01-01T00:01:40Z",
    );
    assert_eq!(rig.outlook(wide).estimated_start, Some(at(200)));
    assert_eq!(rig.hosts(&["walltime=101", "", "nodes=n1,walltime=100"]), ["n2/0", "n2/1", "n1/0"]);
    let admitted = rig.submit(job_of("bob", "q", "nodes=n1"));
    assert_eq!((rig.host(admitted), rig.last.next_cycle), ("n1/1".into(), Some(at(100))));
    rig.now = 199;
    assert_eq!((rig.cycle(), rig.last.next_cycle), (vec![], Some(at(200))));
    rig.now = 200;
    assert_eq!(rig.cycle(), [wide]);
}

#[test]
fn a_job_that_never_fits_between_daily_windows_is_told_so() {
    let daily =
        reservation(&[1], (0..16).map(|day| ((24 * day + 20) * HOUR, (24 * day + 22) * HOUR)));
    let mut rig = Rig::easy(1);
    rig.scheduler.set_reservations(vec![Reservation { goes_on: true, ..daily }]);
    let [endless, long, fitting] =
        ["", "walltime=23:00:00", "walltime=21:00:00"].map(|list| rig.submit(job(list)));
    rig.assert_waits(endless, "with no walltime it never fits between two windows, so give it one");
    rig.assert_waits(long, "its walltime never fits between two windows");
    let estimates = [endless, long, fitting].map(|job| rig.outlook(job).estimated_start);
    assert_eq!(estimates, [None, None, Some(at(22 * HOUR))]);

    let policy = Policy { assumed_walltime: Some("8:00:00".into()), ..ordered(JobOrder::Easy) };
    rig.scheduler.set_policy(&policy, Default::default()).unwrap();
    assert_eq!(rig.cycle(), [endless]);
}

#[test]
fn a_job_that_asks_for_a_reservation_runs_nowhere_else() {
    let mut rig = Rig::easy(2);
    rig.scheduler.set_reservations(vec![reservation(&[2], [(100, 200)])]);
    let mut ask = |user, name: &str, list, words| {
        let number = rig.submit(Job { reservation: Some(name.into()), ..job_of(user, "q", list) });
        rig.assert_waits(number, words);
        number
    };
    ask("ann", "course", "", "does not admit the job");
    ask("bob", "curse", "", "reservation curse does not exist");
    ask("bob", "course", "walltime=101", "less time left than the job's walltime");
    ask("bob", "course", "nodes=2", "too few nodes");
    let [first, second] =
        [(); 2].map(|()| ask("bob", "course", "ncpus=8", "to begin at 1970-01-01T00:01:40Z"));
    rig.now = 100;
    assert_eq!((rig.cycle(), rig.host(first)), (vec![first], "n2/0-7".into()));
    rig.now = 200;
    assert_eq!(rig.end(first), []);
    rig.assert_waits(second, "is over");
}

#[test]
fn a_reservation_takes_nodes_that_will_be_free_and_then_keeps_them() {
    let mut rig = Rig::easy(5);
    rig.hosts(&["nodes=n1", "nodes=n2,walltime=101", "nodes=n4,walltime=100"]);
    let other = Reservation { name: "other".into(), ..reservation(&[3], [(150, 300)]) };
    rig.scheduler.set_reservations(vec![other]);
    let pick = |names: &[String], count, before: &[u32]| {
        let before = before.iter().copied().map(node).collect();
        rig.scheduler.pick_nodes(&reservation(&[], [(100, 200)]), (names, count), &before, at(0))
    };
    assert_eq!(pick(&[], Some(3), &[]), BTreeSet::from([2, 4, 5].map(node)));
    assert_eq!(pick(&[], Some(2), &[1]), BTreeSet::from([1, 4].map(node)));
    assert_eq!(pick(&["big".into(), "n3".into()], None, &[]), BTreeSet::from([1, 3].map(node)));
}

#[test]
fn a_suspended_run_does_not_resume_into_a_window() {
    let mut rig = Rig::easy(1);
    rig.scheduler.set_reservations(vec![reservation(&[1], [(100, 200)])]);
    let run = run_of(rig.submit(job("walltime=100")));
    rig.scheduler.suspended_on(run, &node(1), at(10));
    rig.scheduler.set_resuming(run, true);
    for (now, resumes) in [(11, vec![]), (200, vec![run])] {
        rig.now = now;
        rig.cycle();
        assert_eq!(rig.last.resumes, resumes);
    }
}
