//! Victims, the room that they leave, and suspended runs.

use pbs_scheduler::{Job, Queue};
use pbs_syntax::{JobNumber, Preemption};

use crate::rig::{Rig, at, job, job_of, node, run_of};

/// Queue `q` gives way to `high`, and that to nobody.
fn rig(nodes: u32, how: Option<Preemption>) -> Rig {
    let mut rig = Rig::easy(nodes);
    rig.scheduler
        .set_queue("q", Some(Queue { started: true, preemptible: how, ..Queue::default() }));
    rig.scheduler.set_queue("high", Some(Queue { started: true, priority: 1, ..Queue::default() }));
    rig
}

fn high(list: &str) -> Job {
    job_of("bob", "high", list)
}

fn victims(rig: &Rig) -> Vec<u128> {
    let mut victims: Vec<_> =
        rig.last.evictions.iter().map(|victim| victim.run.job.as_u128()).collect();
    victims.sort();
    victims
}

#[test]
fn the_fewest_and_smallest_victims_are_chosen() {
    for (list, expected) in [
        ("ncpus=2", &[1][..]),
        ("ncpus=3", &[4]),
        ("ncpus=5", &[6]),
        ("ncpus=8", &[6]),
        ("nodes=n1:ppn=6", &[1, 4]),
        ("procs=13", &[5, 6]),
        ("nodes=2:ppn=8", &[5, 6]),
        ("nodes=4", &[]),
    ] {
        let mut rig = rig(3, Some(Preemption::Requeue));
        rig.hosts(&["ncpus=2", "", "", "ncpus=4", "ncpus=8"]);
        rig.now = 1;
        rig.hosts(&["ncpus=8"]);
        rig.submit(high(list));
        assert_eq!(victims(&rig), expected, "{list}");
    }
}

#[test]
fn nobody_gives_way_by_default_to_an_equal_or_if_it_cannot_be_run_again() {
    for (how, running, waiting) in [
        (None, job("ncpus=8"), high("")),
        (Some(Preemption::Requeue), job("ncpus=8"), Job { priority: 99, ..job("") }),
        (Some(Preemption::Requeue), Job { rerunnable: false, ..job("ncpus=8") }, high("")),
        // Suspended, it would still have all the memory.
        (Some(Preemption::Suspend), job("ncpus=8"), high("")),
    ] {
        let mut rig = rig(1, how);
        rig.submit(running);
        let waiting = rig.submit(waiting);
        assert_eq!(victims(&rig), []);
        rig.assert_waits(waiting, "waiting for other jobs");
    }
}

#[test]
fn the_victims_room_goes_to_the_preemptor_and_no_more_are_chosen() {
    let mut rig = rig(1, Some(Preemption::Requeue));
    rig.hosts(&["ncpus=3", "ncpus=3", "ncpus=2"]);
    let preemptor = rig.submit(high("ncpus=6"));
    assert_eq!(victims(&rig), [1, 2]);
    rig.submit(job("walltime=1"));
    assert_eq!((rig.end(JobNumber(1)), victims(&rig)), (vec![], vec![]));
    rig.assert_waits(preemptor, "giving way to it");
    rig.submit(Job { priority: 9, ..high("ncpus=3") });
    assert_eq!(rig.end(JobNumber(2)), [preemptor]);
}

#[test]
fn a_run_that_is_ending_anyway_saves_a_victim() {
    let mut rig = rig(1, Some(Preemption::Requeue));
    rig.hosts(&["ncpus=4", "ncpus=4"]);
    rig.scheduler.run_is_ending(run_of(JobNumber(2)));
    let preemptor = rig.submit(high("ncpus=4"));
    assert_eq!((victims(&rig), rig.end(JobNumber(2))), (vec![], vec![preemptor]));
}

#[test]
fn a_suspended_run_gets_its_own_cores_back_and_its_walltime_stood_still() {
    let mut rig = rig(1, Some(Preemption::Suspend));
    let victim = rig.submit(job("ncpus=8,mem=8gb,walltime=100"));
    rig.now = 10;
    let first = rig.submit(high("ncpus=2"));
    assert_eq!(victims(&rig), [1]);
    rig.scheduler.suspended_on(run_of(victim), &node(1), at(10));
    assert_eq!(rig.cycle(), [first]);

    let [second, hungry, low] =
        [high("mem=1gb"), high("mem=9gb"), job("mem=1gb,walltime=1")].map(|job| rig.submit(job));
    assert_eq!([second, hungry, low].map(|job| rig.host(job)), ["n1/4", "-", "-"]);
    rig.scheduler.set_job(hungry, None);
    assert_eq!(rig.end(first), []);
    rig.assert_waits(low, "kept for a suspended job");
    rig.now = 500;
    assert_eq!((rig.end(second), &rig.last.resumes[..]), (vec![], &[run_of(victim)][..]));
    assert_eq!(rig.outlook(low).estimated_start, Some(at(590)));
}

#[test]
fn a_run_that_is_suspended_by_hand_lends_its_cores_until_it_is_to_resume() {
    let mut rig = rig(1, None);
    let paused = run_of(rig.submit(job("ncpus=6,mem=1gb")));
    rig.scheduler.suspended_on(paused, &node(1), at(0));
    assert_eq!(rig.hosts(&["ncpus=2", "mem=1gb", "mem=1gb"]), ["n1/6-7", "n1/4", "n1/5"]);
    assert_eq!(rig.scheduler.wanted(&node(1)).cores, 8);
    rig.scheduler.set_resuming(paused, true);
    let late = rig.submit(high(""));
    assert_eq!((rig.end(JobNumber(3)), rig.last.resumes.len()), (vec![], 0));
    assert_eq!((rig.end(JobNumber(2)), rig.host(late)), (vec![late], "n1/6".into()));
    rig.end(JobNumber(4));
    assert_eq!(rig.last.resumes, [paused]);
}
