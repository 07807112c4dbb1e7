//! The faults. One to the control plane and two to nodes may be under way at once.

use std::{
    fs::{self, File},
    io::{self, Read},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use fastrand::Rng;
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use super::{
    cluster::{Cluster, eventually, now, output},
    evidence::{Fault, Harm},
    joined,
};

#[derive(Debug, Clone, Copy)]
pub enum Action {
    Terminate,
    Kill,
    Pause,
    Cut,
    Compact,
    Reboot,
    FillSpool,
    WipeSpool,
}

#[derive(Debug, Clone, Copy)]
enum Target {
    Leader,
    Standby,
    ApiServer,
    Etcd,
    Agent,
    Supervisor,
    Node,
}

const TO_CONTROL_PLANE: &[(Action, Target)] = &[
    (Action::Terminate, Target::Leader),
    (Action::Kill, Target::Leader),
    (Action::Pause, Target::Leader),
    (Action::Cut, Target::Leader),
    (Action::Kill, Target::Standby),
    (Action::Pause, Target::Standby),
    (Action::Cut, Target::Standby),
    (Action::Kill, Target::ApiServer),
    (Action::Pause, Target::ApiServer),
    (Action::Kill, Target::Etcd),
    (Action::Pause, Target::Etcd),
    (Action::Compact, Target::Etcd),
];
const TO_NODES: &[(Action, Target)] = &[
    (Action::Kill, Target::Agent),
    (Action::Pause, Target::Agent),
    (Action::Kill, Target::Supervisor),
    (Action::Pause, Target::Supervisor),
    (Action::Cut, Target::Node),
    (Action::Reboot, Target::Node),
    (Action::FillSpool, Target::Node),
    (Action::WipeSpool, Target::Node),
];

/// Returns when each fault has been mended.
pub fn inflict(cluster: &Cluster, mut random: Rng, until: Instant) -> Result<Vec<Fault>> {
    let (some, others) = cluster.nodes.split_at(cluster.nodes.len() / 2);
    thread::scope(|scope| {
        let lanes = [(TO_CONTROL_PLANE, some), (TO_NODES, some), (TO_NODES, others)].map(
            |(kinds, nodes)| {
                let random = random.fork();
                scope.spawn(move || one_after_another(cluster, kinds, nodes, random, until))
            },
        );
        Ok(lanes.map(joined).into_iter().collect::<Result<Vec<_>>>()?.concat())
    })
}

/// Dealt like cards, so that every kind comes up before any comes again.
fn one_after_another(
    cluster: &Cluster,
    kinds: &[(Action, Target)],
    nodes: &[String],
    mut random: Rng,
    until: Instant,
) -> Result<Vec<Fault>> {
    let (mut faults, mut deck) = (Vec::new(), Vec::new());
    loop {
        thread::sleep(Duration::from_millis(random.u64(500..4000)));
        if Instant::now() > until {
            return Ok(faults);
        }
        let Some((action, target)) = deck.pop() else {
            deck = kinds.to_vec();
            random.shuffle(&mut deck);
            continue;
        };
        // Some outlast the lease and the pings, and the others are not even noticed.
        let length = Duration::from_millis(if random.u8(..4) == 0 {
            random.u64(9000..15_000)
        } else {
            random.u64(..2000)
        });
        let node = &nodes[random.usize(..nodes.len())];
        let service = match target {
            Target::Leader => cluster.operators()?[0],
            Target::Standby => cluster.operators()?[1],
            Target::ApiServer => "kube-apiserver",
            Target::Etcd => "etcd",
            Target::Agent | Target::Supervisor | Target::Node => node,
        };
        let (name, from) = (format!("{action:?} {target:?}"), now());
        let harm = match target {
            Target::Supervisor => harm_a_supervisor(cluster, action, node, length),
            _ => during(cluster, action, service, || thread::sleep(length)).map(Some),
        };
        let harm = harm.with_context(|| format!("cannot inflict {name}"))?;
        faults.extend(harm.map(|harm| Fault { name, from, to: now(), harm }));
    }
}

/// `None` if the node has none at the moment.
fn harm_a_supervisor(
    cluster: &Cluster,
    action: Action,
    node: &str,
    length: Duration,
) -> Result<Option<Harm>> {
    let Some(pid) = cluster.supervisors(node).pop() else { return Ok(None) };
    let (signal, harm) = match action {
        Action::Kill => (Signal::KILL, Harm::Jobs(node.to_owned())),
        _ => (Signal::STOP, Harm::None),
    };
    let has_hit = kill_process(pid, signal).is_ok();
    // A script that was just starting writes its first line after the kill.
    thread::sleep(length.max(Duration::from_secs(1)));
    if signal == Signal::STOP {
        let _ = kill_process(pid, Signal::CONT);
    }
    Ok(has_hit.then_some(harm))
}

/// Inflicts a fault on one of the sandbox's services, and mends it after `meanwhile`.
pub fn during(
    cluster: &Cluster,
    action: Action,
    service: &str,
    meanwhile: impl FnOnce(),
) -> Result<Harm> {
    let spool = cluster.spool(service);
    match action {
        Action::Terminate | Action::Kill => {
            let signal = if matches!(action, Action::Kill) { Signal::KILL } else { Signal::TERM };
            cluster.take_down(service, signal)?;
            meanwhile();
            cluster.bring_back(service)?;
        }
        Action::Pause => {
            cluster.signal(service, Signal::STOP)?;
            meanwhile();
            cluster.signal(service, Signal::CONT)?;
        }
        Action::Cut => {
            let cut = cluster.private(&format!("{service}.cut"));
            fs::write(&cut, "")?;
            meanwhile();
            fs::remove_file(cut)?;
        }
        Action::Compact => eventually(|| compact(cluster))?,
        Action::Reboot => {
            cluster.power_off(service)?;
            meanwhile();
            // The kernel's boot id cannot be changed, so the node's note of the last one is.
            let note = spool.join("runs/incarnation");
            fs::write(
                &note,
                format!("an earlier boot {}", fs::read_to_string(&note).unwrap_or_default()),
            )?;
            cluster.bring_back(service)?;
            return Ok(Harm::Jobs(service.to_owned()));
        }
        Action::FillSpool => {
            let filler = spool.join("filler");
            let _full = io::copy(&mut io::repeat(0).take(1 << 30), &mut File::create(&filler)?);
            meanwhile();
            fs::remove_file(filler)?;
            return Ok(Harm::DiskFull(service.to_owned()));
        }
        // Under its running jobs.
        Action::WipeSpool => {
            cluster.take_down(service, Signal::KILL)?;
            eventually(|| {
                output(Command::new("find").arg(&spool).args(["-mindepth", "1", "-delete"]))
            })?;
            meanwhile();
            cluster.bring_back(service)?;
            return Ok(Harm::Records(service.to_owned()));
        }
    }
    Ok(Harm::None)
}

fn compact(cluster: &Cluster) -> Result<()> {
    let etcd = fs::read_link(format!("/proc/{}/exe", cluster.pid("etcd")?.as_raw_pid()))?;
    let etcdctl = |args: &[&str]| {
        let mut command = Command::new(etcd.with_file_name("etcdctl"));
        output(command.current_dir(cluster.private("")).arg("--endpoints=unix://etcd:0").args(args))
    };
    let answer: Value = serde_json::from_str(&etcdctl(&["get", "/", "--write-out=json"])?)?;
    etcdctl(&["compaction", "--physical", &answer["header"]["revision"].to_string()]).map(drop)
}
