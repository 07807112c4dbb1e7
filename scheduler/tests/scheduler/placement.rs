//! Where jobs go, and what those say that fit nowhere.

use pbs_scheduler::{Amount, Queue, Share};
use pbs_syntax::{JobNumber, Policy};

use crate::rig::{GB, Rig, at, domain, job, job_of, node, run_of};

#[test]
fn a_job_that_can_never_start_blocks_nobody() {
    let hosts = Rig::easy(2).hosts(&["nodes=99", "nodes=2:ppn=2", "ncpus=9", ""]);
    assert_eq!(hosts, ["-", "n1/0-1+n2/0-1", "-", "n1/2"]);
}

#[test]
fn the_script_runs_on_the_first_part_and_scarce_nodes_go_where_needed() {
    assert_eq!(Rig::easy(3).hosts(&["nodes=n3+n2:ppn=2"]), ["n3/0+n2/0-1"]);
    assert_eq!(Rig::easy(2).hosts(&["nodes=1:ppn=2+1:big"]), ["n2/0-1+n1/0"]);
}

#[test]
fn chunks_are_spread_as_asked() {
    for (list, expected) in [
        ("procs=10", "n1/0-7+n2/0-1"),
        ("select=2:ncpus=2", "n1/0-3"),
        ("select=2:ncpus=2,place=scatter", "n1/0-1+n2/0-1"),
        ("select=3:ncpus=3,place=pack", "-"),
    ] {
        assert_eq!(Rig::easy(2).hosts(&[list]), [expected], "{list}");
    }
}

#[test]
fn an_exclusive_job_keeps_its_node_even_if_that_grows() {
    let mut rig = Rig::easy(2);
    assert_eq!(rig.hosts(&["", "place=excl", "ncpus=7"]), ["n1/0", "n2/0-7", "n1/1-7"]);
    rig.scheduler
        .update_node(&node(2), |node| node.offer(vec![domain("0-3", ""), domain("4-9", "")]));
    assert_eq!(rig.hosts(&[""]), ["-"]);
}

#[test]
fn the_fullest_node_is_filled_first() {
    let hosts =
        Rig::easy(3).hosts(&["nodes=n2:ppn=2", "nodes=n3:ppn=5", "ncpus=3", "ncpus=4", "ncpus=8"]);
    assert_eq!(hosts[2..], ["n3/5-7", "n2/4-7", "n1/0-7"]);
}

#[test]
fn a_job_takes_as_few_switches_as_it_can() {
    let hosts = |list| {
        let mut rig = Rig::easy(6);
        for (number, switch) in (1..).zip(["a", "b", "c", "c", "b", "c"]) {
            rig.scheduler.update_node(&node(number), |node| node.switch = Some(switch.into()));
        }
        rig.hosts(&[list]).remove(0).replace("/0", "")
    };
    assert_eq!(
        ["nodes=2", "nodes=3", "nodes=5"].map(hosts),
        ["n2+n5", "n3+n4+n6", "n3+n4+n6+n2+n5"]
    );
}

#[test]
fn a_switch_with_room_is_found_beyond_the_first_look() {
    let mut rig = Rig::easy(400);
    for number in 1..=400 {
        let switch = if number > 396 { "large".to_owned() } else { (number / 2).to_string() };
        rig.scheduler.update_node(&node(number), |node| node.switch = Some(switch));
    }
    assert_eq!(rig.hosts(&["nodes=4"])[0].replace("/0", ""), "n397+n398+n399+n400");
}

#[test]
fn cores_and_memory_come_from_one_domain_where_they_fit() {
    assert_eq!(
        Rig::easy(1).hosts(&["ncpus=3", "ncpus=2", "ncpus=1"]),
        ["n1/0-2", "n1/4-5", "n1/3"]
    );
    assert_eq!(Rig::easy(1).hosts(&["mem=7gb", "mem=2gb"]), ["n1/0", "n1/4"]);
}

#[test]
fn a_job_that_names_no_memory_is_charged_its_share() {
    assert_eq!(Rig::easy(1).hosts(&["mem=13gb", "ncpus=1", "ncpus=1"]), ["n1/0", "n1/4", "-"]);
}

#[test]
fn a_gpu_comes_with_the_cores_beside_it_and_goes_to_one_job() {
    let mut rig = Rig::easy(1);
    rig.scheduler
        .update_node(&node(1), |node| node.offer(vec![domain("0-3", "0"), domain("4-7", "1-2")]));
    let hosts = rig.hosts(&["nodes=1:ppn=2:gpus=2", "gpus=2", "select=1:ngpus=1", "gpus=1", ""]);
    assert_eq!(hosts, ["n1/4-5", "-", "n1/0", "-", "n1/6"]);
}

#[test]
fn reasons_name_the_obstacle() {
    let mut rig = Rig::easy(2);
    rig.scheduler.update_node(&node(2), |node| node.available = false);
    rig.submit(job("ncpus=6"));
    for (list, words) in [
        ("nodes=99", "needs 99 nodes, and the cluster has 2"),
        ("ncpus=9", "the largest has 8"),
        ("mem=1tb", "needs 1tb on one node, and the largest has 16gb"),
        ("nodes=1:ib", "name or property ib"),
        ("gpus=1", "GPUs"),
        ("procs=17", "needs 17 cores, and the cluster has 16"),
        ("nodes=2", "down or offline"),
        ("ncpus=4,mem=1gb", "needs 4 cores and 1gb; 2 cores and 4gb are free"),
    ] {
        let number = rig.submit(job(list));
        rig.assert_waits(number, words);
        assert_eq!(rig.outlook(number).estimated_start.is_some(), words.contains("free"), "{list}");
    }
}

#[test]
fn a_queue_keeps_to_its_nodes_unless_a_job_is_run_by_hand() {
    let mut rig = Rig::easy(2);
    let queue = Queue { started: true, need_nodes: vec!["n2".into()], ..Queue::default() };
    rig.scheduler.set_queue("bound", Some(queue));
    let bound = job_of("ann", "bound", "ncpus=8");
    let [first, second] = [(); 2].map(|()| rig.submit(bound.clone()));
    assert_eq!([rig.host(first), rig.host(second)], ["n2/0-7", "-"]);

    let mut run_on =
        |hosts: &[String]| rig.scheduler.start_now(run_of(second), &bound, hosts, at(0));
    assert!(run_on(&[]).unwrap_err().to_string().contains("waiting for other jobs"));
    assert!(run_on(&["n7".into()]).unwrap_err().to_string().contains("no node is called n7"));
    assert_eq!(run_on(&["n1".into()]).unwrap()[0].node, node(1));
}

#[test]
fn a_core_with_two_runs_on_record_is_free_only_when_both_are_gone() {
    let mut rig = Rig::easy(1);
    let first = rig.submit(job("ncpus=8"));
    let (stale, slice) = (run_of(JobNumber(99)), rig.running[&first].1[0].clone());
    rig.scheduler.hold(stale, &slice, at(0));
    let next = rig.submit(job(""));
    assert_eq!(rig.end(first), []);
    rig.scheduler.release(stale, &node(1), at(0));
    assert_eq!(rig.cycle(), [next]);
}

fn shared(held: u64, only: Option<&str>) -> Option<Share> {
    let amount = |cores| Amount { cores, memory: 2 * GB * cores };
    let only = only.map(|only| only.parse().unwrap());
    Some(Share { held: amount(held), only, reachable: amount(4), pods: amount(4) })
}

#[test]
fn on_a_shared_node_jobs_start_only_within_what_is_held() {
    let mut rig = Rig::easy(1);
    rig.scheduler.update_node(&node(1), |node| {
        (node.ceiling, node.share) = (Some(7), shared(2, Some("5-6")))
    });
    assert_eq!(rig.hosts(&["ncpus=2"]), ["n1/5-6"]);
    for (list, words) in [
        ("ncpus=2", "being claimed"),
        ("ncpus=3", "waiting for other jobs"),
        ("ncpus=5", "it needs 5 of the cores; pods request 4 and 8gb, and 2 and 4gb are free"),
        ("ncpus=8", "ppn=7 fits; `mode: dedicated`"),
    ] {
        let number = rig.submit(job(list));
        rig.assert_waits(number, words);
    }
    assert_eq!(rig.scheduler.wanted(&node(1)), Amount { cores: 4, memory: 8 * GB });
}

#[test]
fn small_jobs_do_not_take_the_ballast_that_a_wide_one_needs() {
    let mut rig = Rig::new(1, &Policy::default());
    rig.scheduler.update_node(&node(1), |node| node.share = shared(2, None));
    let first = rig.submit(job("walltime=100"));
    let [wide, small] = ["ncpus=4,walltime=100", "walltime=1000"].map(|list| rig.submit(job(list)));
    assert_eq!(rig.scheduler.wanted(&node(1)).cores, 1, "no cores are held while a job waits");
    assert_eq!(rig.end(first), []);
    assert_eq!(rig.scheduler.wanted(&node(1)).cores, 4);
    rig.assert_waits(small, "kept for job 2");
    rig.scheduler.update_node(&node(1), |node| node.share = shared(4, None));
    assert_eq!(rig.cycle(), [wide]);
}
