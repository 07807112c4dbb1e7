//! Plans for small clusters, and a seeded simulation judged by a checker of its own.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};

use pbs_scheduler::{Amount, Candidate, Cluster, Node, Queue, Share, WaitReason, explain, plan};
use pbs_syntax::{Domain, Request, Size, Slice, exec_host};
use proptest::{prelude::*, test_runner::RngSeed};

const GB: u64 = 1 << 30;

/// Nodes `n1.lab`, `n2.lab`, ..., each of two NUMA domains with 4 cores and 8 GB. The first is `big`.
fn cluster(nodes: u32) -> Cluster {
    let mut cluster = Cluster { scheduling: true, ..Cluster::default() };
    cluster.queues.insert("q".into(), Queue { started: true, ..Queue::default() });
    for number in 1..=nodes {
        let mut node = Node::default();
        node.available = true;
        node.properties.extend((number == 1).then(|| "big".into()));
        node.offer(
            ["0-3", "4-7"]
                .map(|cores| Domain {
                    cores: cores.parse().unwrap(),
                    memory: Size(8 * GB),
                    gpus: Default::default(),
                })
                .into(),
        );
        cluster.nodes.insert(format!("n{number}.lab").as_str().into(), node);
    }
    cluster
}

fn request(list: &str) -> Request {
    Request::parse(&list.into(), &mut Vec::new()).unwrap()
}

fn candidate(request: &Request) -> Candidate<'_> {
    Candidate { queue: "q", request, copies: 1 }
}

/// Where each of the requests goes when they are planned in order, or `-`.
fn hosts(cluster: &mut Cluster, lists: &[&str]) -> Vec<String> {
    let requests: Vec<_> = lists.iter().map(|list| request(list)).collect();
    let starts: BTreeMap<_, _> =
        plan(cluster, requests.iter().map(candidate).enumerate()).into_iter().collect();
    let host =
        |job| starts.get(&job).map_or("-".into(), |slices| exec_host(slices).replace(".lab", ""));
    (0..lists.len()).map(host).collect()
}

#[test]
fn a_job_that_cannot_start_blocks_nobody() {
    assert_eq!(
        hosts(&mut cluster(2), &["nodes=99", "nodes=2:ppn=2", "ncpus=8", ""]),
        ["-", "n1/0-1+n2/0-1", "-", "n1/2"]
    );
}

#[test]
fn the_script_runs_on_the_first_part_and_scarce_nodes_go_where_needed() {
    assert_eq!(hosts(&mut cluster(3), &["nodes=n3+n2:ppn=2"]), ["n3/0+n2/0-1"]);
    assert_eq!(hosts(&mut cluster(2), &["nodes=1:ppn=2+1:big"]), ["n2/0-1+n1/0"]);
}

#[test]
fn chunks_are_spread_as_asked() {
    for (list, expected) in [
        ("procs=10", "n1/0-7+n2/0-1"),
        ("select=2:ncpus=2", "n1/0-3"),
        ("select=2:ncpus=2,place=scatter", "n1/0-1+n2/0-1"),
        ("select=3:ncpus=3,place=pack", "-"),
    ] {
        assert_eq!(hosts(&mut cluster(2), &[list]), [expected], "{list}");
    }
    assert_eq!(
        hosts(&mut cluster(2), &["", "place=excl", "ncpus=7", ""]),
        ["n1/0", "n2/0-7", "n1/1-7", "-"]
    );
}

#[test]
fn cores_and_memory_come_from_one_domain_where_they_fit() {
    assert_eq!(
        hosts(&mut cluster(1), &["ncpus=3", "ncpus=2", "ncpus=1"]),
        ["n1/0-2", "n1/4-5", "n1/3"]
    );
    assert_eq!(hosts(&mut cluster(1), &["mem=7gb", "mem=2gb"]), ["n1/0", "n1/4"]);
}

#[test]
fn a_job_that_names_no_memory_is_charged_its_share() {
    assert_eq!(hosts(&mut cluster(1), &["mem=13gb", "ncpus=2", "ncpus=1"]), ["n1/0", "-", "n1/4"]);
}

#[test]
fn limits_of_arrays_and_queues_hold() {
    let one_core = request("");
    let array = |copies| [((), Candidate { copies, ..candidate(&one_core) })];
    let mut cluster = cluster(1);
    assert_eq!(plan(&mut cluster, array(2)).len(), 2);
    cluster.queues.get_mut("q").unwrap().max_running = Some(5);
    assert_eq!(plan(&mut cluster, array(100)).len(), 3);
    assert_eq!(
        explain(&cluster, &candidate(&one_core)),
        WaitReason::QueueLimit { queue: "q".into(), limit: 5 }
    );
}

#[test]
fn reasons_name_the_obstacle() {
    let mut cluster = cluster(2);
    cluster.nodes.get_mut(&"n2.lab".into()).unwrap().available = false;
    hosts(&mut cluster, &["ncpus=6"]);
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
        let reason = format!("{:#}", explain(&cluster, &candidate(&request(list))));
        assert!(reason.contains(words), "{list}: {reason}");
    }
}

fn any_request() -> impl Strategy<Value = String> {
    "(nodes=[1-3]:ppn=[1-8](\\+1:big)?|procs=[1-9]|ncpus=[1-8]|select=[1-3]:ncpus=[1-4](,place=(pack|scatter|excl))?)\
     (,mem=[1-9]gb|,pmem=1gb)?"
}

fn check(running: &[(Request, Vec<Slice>)]) {
    let (mut cores, mut memory) = (BTreeSet::new(), BTreeMap::new());
    for (request, slices) in running {
        let held: u64 = slices.iter().map(|slice| slice.cores.len()).sum();
        assert_eq!(held, if request.exclusive { 8 * slices.len() as u64 } else { request.cores() });
        let asked: u64 =
            request.chunks.iter().filter_map(|c| Some(c.memory?.0 * u64::from(c.count))).sum();
        assert_eq!(
            slices.iter().filter_map(Slice::memory_limit).map(|size| size.0).sum::<u64>(),
            asked
        );
        if request.chunks[0].own_node {
            assert_eq!(slices.len() as u64, request.node_count());
        }
        for slice in slices {
            assert!(
                slice.cores.iter().all(|core| cores.insert((&slice.node, core))),
                "a core is given twice"
            );
            for (domain, size) in slice.memory.iter().enumerate() {
                *memory.entry((&slice.node, domain)).or_insert(0) += size.0;
            }
        }
    }
    assert!(memory.values().all(|charged| *charged <= 8 * GB), "memory is given twice");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nothing_is_given_twice_and_whatever_fits_runs_in_the_end(
        lists in prop::collection::vec(any_request(), 1..30),
        endings in prop::collection::vec(any::<prop::sample::Index>(), 30),
    ) {
        let mut cluster = cluster(3);
        let mut waiting: BTreeMap<_, _> = lists.iter().map(|list| request(list)).enumerate().collect();
        let mut running = Vec::new();
        for ending in endings {
            for (job, slices) in plan(&mut cluster, waiting.iter().map(|(job, request)| (*job, candidate(request)))) {
                running.push((waiting.remove(&job).unwrap(), slices));
            }
            check(&running);
            if !running.is_empty() {
                running.swap_remove(ending.index(running.len())).1.iter().for_each(|slice| cluster.release(slice));
            }
        }
        prop_assert!(cluster.nodes.values().all(|node| node.free_cores() == 8 && node.free_memory() == Size(16 * GB)));
        for request in waiting.values() {
            let never_fits = matches!(explain(&cluster, &candidate(request)), WaitReason::NeverFits { .. });
            prop_assert!(never_fits);
        }
    }
}

#[test]
fn on_a_shared_node_jobs_start_only_within_what_is_held() {
    let amount = |cores| Amount { cores, memory: 2 * GB * cores };
    let mut cluster = cluster(1);
    let node = cluster.nodes.values_mut().next().unwrap();
    node.ceiling = Some(7);
    node.share = Some(Share {
        held: amount(2),
        only: Some("5-6".parse().unwrap()),
        reachable: amount(4),
        pods: amount(4),
    });
    assert_eq!(hosts(&mut cluster, &["ncpus=3", "mem=5gb", "ncpus=2"]), ["-", "-", "n1/5-6"]);
    assert_eq!(hosts(&mut cluster.stretched(), &["ncpus=3", "ncpus=2"]), ["-", "n1/4,7"]);
    for (list, words) in [
        ("ncpus=2", "being claimed"),
        ("ncpus=3", "waiting for other jobs"),
        ("ncpus=5", "it needs 5 of the cores; pods request 4 and 8gb, and 2 and 4gb are free"),
        ("ncpus=8", "ppn=7 fits; `mode: dedicated`"),
    ] {
        let reason = format!("{:#}", explain(&cluster, &candidate(&request(list))));
        assert!(reason.contains(words), "{list}: {reason}");
    }
}

#[test]
fn a_gpu_comes_with_the_cores_beside_it_and_goes_to_one_job() {
    let mut cluster = cluster(1);
    let domain = |cores: &str, gpus: &str| Domain {
        cores: cores.parse().unwrap(),
        memory: Size(8 * GB),
        gpus: gpus.parse().unwrap(),
    };
    cluster
        .nodes
        .values_mut()
        .for_each(|node| node.offer(vec![domain("0-3", "0"), domain("4-7", "1-2")]));
    assert_eq!(
        hosts(&mut cluster, &["nodes=1:ppn=2:gpus=2", "gpus=2", "select=1:ngpus=1", "gpus=1", ""]),
        ["n1/4-5", "-", "n1/0", "-", "n1/6"]
    );
}
