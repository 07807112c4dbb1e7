//! A busy cluster of any size, the same each time, for tests and for the benchmark.

use jiff::{SignedDuration, Timestamp};
use pbs_crds::PbsJob;
use pbs_dashboard::Totals;
use pbs_protocol::{FenceState, Hello, HostReport, Levels, Readings, Storage};
use pbs_syntax::{JobNumber, NodeName, RunId, RunState, ServerName, Size, Usage};
use serde_json::{Value, from_value, json};
use uuid::Uuid;

use crate::state::{
    Connection, Guard, ObjectKey, Requests, Secret, State, job::Job, templates::Machine,
};

pub const USERS: [&str; 5] = ["alice", "bashir", "chiara", "dmitri", "eunji"];
/// In every job's script, variables and arguments.
pub const SECRET: &str = "hush";
const NAMES: [&str; 6] = ["melt", "wrf-forecast", "align", "lattice", "docking", "cfd-wing"];
const QUEUES: [&str; 3] = ["batch", "long", "short"];
const GIB: u64 = 1 << 30;

/// The node on which pods have requested six cores.
const WITH_PODS: usize = 2;

fn node_name(number: usize) -> NodeName {
    format!("n{number}").as_str().into()
}

/// Nodes have 64 cores. The first job runs, and the last waits if its number is even.
pub fn cluster(nodes: usize, jobs: usize) -> State {
    let now = Timestamp::from_second(1_800_000_000).unwrap();
    let mut state = State::new("kube-pbs".into(), 1, 1, Secret::default(), now);
    let random = &mut fastrand::Rng::with_seed(1);
    state.set_guard(Some(Guard { since: Timestamp::UNIX_EPOCH }));
    let server = json!({"metadata": {}, "spec": {"submitHosts": ["login"]}});
    state.set_server(Some(from_value(server).unwrap()));
    for (name, hours) in QUEUES.into_iter().zip([24, 168, 12]) {
        let spec = json!({"resourcesMax": {"walltime": format!("{hours}:00:00")}, "priority": 200 - hours});
        state.set_queue(
            name.into(),
            Some(from_value(json!({"metadata": {}, "spec": spec})).unwrap()),
        );
    }
    let connections: Vec<_> = (1..=nodes).map(|number| add_node(&mut state, number)).collect();

    // A quarter of the jobs, at most, fill the nodes from the first on.
    let (mut number, mut node) = (0, 1);
    while node <= nodes && number < jobs / 4 {
        let (width, cores, count) = match random.u8(..20) {
            _ if node <= WITH_PODS => (1, 12, 4),
            0 => (random.usize(1..=nodes.div_ceil(50)).min(nodes + 1 - node), 63, 1),
            1..=3 => (1, 4, random.u32(..3)),
            _ => (1, 8, random.u32(3..=7)),
        };
        for first in (0..count).map(|place| 1 + place * cores) {
            number += 1;
            let slices = (node..node + width).map(|node| {
                let (held, memory) = (format!("{first}-{}", first + cores - 1), Size(u64::from(cores) * GIB));
                json!({"node": node_name(node), "cores": held, "memory": [memory], "ranks": cores, "incarnation": ""})
            });
            let elapsed = random.u64(60..3600);
            let started = now - SignedDuration::from_secs(elapsed as i64);
            let run =
                json!({"attempt": 1, "startedAt": started, "nodes": slices.collect::<Vec<_>>()});
            let status = json!({"startedAt": started, "attempts": 1, "runs": [run]});
            add_job(&mut state, random, number, (width, cores), status);
            let usage = Usage {
                walltime: pbs_syntax::Duration(elapsed),
                cput: pbs_syntax::Duration(elapsed * u64::from(cores) * 9 / 10),
                mem: Size(5 * GIB),
                ..Usage::default()
            };
            let run = json!({"Running": {"address": "127.0.0.1:1", "session": 1, "usage": usage}});
            let id = RunId { job: Uuid::from_u128(number as u128), attempt: 1 };
            let run: RunState = from_value(run).unwrap();
            state.node_reported(&node_name(node), &connections[node - 1], id, run);
        }
        node += width;
    }
    for number in number + 1..=jobs {
        let ended = |reason, code| json!({"startedAt": now, "finishedAt": now, "reason": reason, "exitStatus": code, "comment": format!("exited with status {code}")});
        let status = match number % 20 {
            1 | 7 | 13 => ended("Completed", 0),
            3 => ended("NonZeroExit", 1),
            _ => json!({"reason": "Resources"}),
        };
        let shape = (1 << random.u8(..4), if random.bool() { 48 } else { 63 });
        add_job(&mut state, random, number, shape, status);
    }
    state.settle_touched();

    for (number, connection) in (1..).zip(&connections) {
        take_readings(&mut state, random, number);
        if number % 1500 == 17 {
            state.node_disconnected(&node_name(number), connection);
        }
    }
    // Only now, so that the other nodes need no ballast.
    state.share_with_pods();
    state.nodes.get_mut(&node_name(WITH_PODS)).unwrap().tenancy.pods.millicpus = 6000;
    state.update_node(&node_name(WITH_PODS));

    let mut then = state.totals(&state.node_summaries());
    for _ in 0..super::SAMPLES {
        let mut drift = |level: u64| (level as f64 * (0.987 + 0.024 * random.f64())).round() as u64;
        let [used, running, waiting] = [then.used, then.running, then.waiting].map(&mut drift);
        then = Totals { used: used.min(then.slots), running, waiting, ..then };
        state.overview.totals.push_front(then);
    }
    state
}

fn add_node(state: &mut State, number: usize) -> Connection {
    let facts = json!({
        "domains": [{"cores": "0-31", "memory": "128gb"}, {"cores": "32-63", "memory": "128gb"}],
        "cores": (0..64).map(|cpu| cpu.to_string()).collect::<Vec<_>>(),
        "isolation": "cgroup-v2",
        "uname": format!("Linux n{number} 6.12.0 x86_64"),
    });
    let hello = Hello {
        incarnation: String::new(),
        facts: from_value(facts).unwrap(),
        runs: Vec::new(),
        outputs: Vec::new(),
        host: HostReport { fence: Some(FenceState::Partition), ..HostReport::default() },
    };
    let allocatable = Requests { millicpus: 63_000, bytes: 250 * GIB };
    let machine = Machine { allocatable, is_cordoned: number % 900 == 11, ..Machine::default() };
    let (name, (connection, _)) = (node_name(number), Connection::open());
    state.set_machine(name.clone(), Some(Machine { is_open: true, ..machine }));
    state.node_connected(&name, connection.clone(), hello);
    connection
}

fn add_job(
    state: &mut State,
    random: &mut fastrand::Rng,
    number: usize,
    (nodes, cores): (usize, u32),
    mut status: Value,
) {
    let (uid, queue) = (Uuid::from_u128(number as u128), random.choice(QUEUES).unwrap());
    let created =
        state.now - SignedDuration::from_secs(3600 + 3600 * 1000 / (1000 + number as i64));
    let spec = json!({
        "user": random.choice(USERS), "queue": queue,
        "jobName": format!("{}-run{}", random.choice(NAMES).unwrap(), random.u16(..500)),
        "resources": {"nodes": format!("{nodes}:ppn={cores}"), "walltime": 900 * random.u32(4..20)},
        "script": SECRET, "args": [SECRET], "env": {"KEY": SECRET},
    });
    let metadata = json!({"name": uid, "namespace": "default", "uid": uid, "generation": 1, "creationTimestamp": created});
    let mut object: PbsJob = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    let key = ObjectKey::of(&object.metadata).unwrap();
    let seal = Job::from_object(
        key,
        object.clone(),
        (JobNumber(0), ServerName::or_default("")),
        &state.secret,
        state.now,
    )
    .seal;
    let admitted = json!({"observedGeneration": 1, "id": number.to_string(), "queue": queue, "eligibleAt": created, "seal": seal});
    status.as_object_mut().unwrap().extend(admitted.as_object().unwrap().clone());
    object.status = Some(from_value(status).unwrap());
    state.observe(object);
}

fn take_readings(state: &mut State, random: &mut fastrand::Rng, number: usize) {
    let name = node_name(number);
    let held = state.nodes[&name].holds.values().map(|slice| slice.cores.len()).sum::<u64>();
    let run = state.nodes[&name].holds.keys().next().map_or(0, |run| run.job.as_u128());
    let efficiency = 0.93 - 0.6 * fastrand::Rng::with_seed(run as u64).f32().powi(2);
    let is_hot = number % 2000 == 5;
    for _ in 0..if number == WITH_PODS { 30 } else { 1 } {
        let cpu = (held as f32 + 1.0) / 64.0 * (efficiency + 0.07 * random.f32());
        let levels = Levels {
            cpu: Some(cpu),
            load: Some(64.0 * cpu),
            free_memory: Some((250.0 - 180.0 * cpu) * GIB as f32),
            disk: Some(random.f32().powi(6) * 9e8),
            network: Some(random.f32() * cpu * 5e9),
            context_switches: Some(2e3 + random.f32() * cpu * 6e4),
            temperature: Some(if is_hot { 91.0 } else { 38.0 + 36.0 * cpu + 5.0 * random.f32() }),
            gpu: number.is_multiple_of(25).then(|| random.f32()),
        };
        let disk = |path: &str, used: u64| Storage {
            path: path.to_owned(),
            used: used * 10 * GIB,
            free: (100 - used) * 10 * GIB,
        };
        let readings = Readings {
            levels,
            sockets: ["0-31", "32-63"].map(|cpus| cpus.parse().unwrap()).into(),
            scratch: Some(disk("/scratch", random.u64(..60))),
            shared: vec![disk("/home", 88), disk("/work", 41)],
        };
        state.readings_reported(&name, readings);
    }
}
