//! How long a change of leader takes: from the fault until a `qsub` that was typed just after it
//! has its answer, the standby leads, and no node is down.

use std::{fs, time::Instant};

use anyhow::{Result, ensure};

use super::{
    cluster::{Cluster, eventually, output},
    faults::{Action, during},
};

pub fn measure(cluster: &Cluster, rounds: usize) -> Result<()> {
    for action in [Action::Terminate, Action::Kill, Action::Pause, Action::Cut] {
        let times = (0..rounds).map(|_| time(cluster, action)).collect::<Result<Vec<_>>>()?;
        if !times.is_empty() {
            println!("Seconds to take over from {action:?} Leader: {times:.2?}");
        }
    }
    Ok(())
}

fn time(cluster: &Cluster, action: Action) -> Result<f64> {
    let [leader, standby] = cluster.operators()?;
    let await_log = |words: &str| {
        eventually(|| {
            let log = fs::read_to_string(cluster.private(&format!("{standby}.log")))?;
            ensure!(
                log.rfind(words) == log.rfind("standing by").max(log.rfind("leading")),
                "{standby} is not {words}"
            );
            Ok(())
        })
    };
    await_log("standing by")?;
    let node = &cluster.nodes[0];
    let take_over = || {
        output(cluster.command("qsub", node).args(["-o", "/dev/null", "-j", "oe", "--", "true"]))?;
        await_log("leading")?;
        eventually(|| {
            let down = output(cluster.command("pbsnodes", node).args(["-l", "down"]))?;
            ensure!(down.is_empty(), "{down}");
            Ok(())
        })
    };
    let (since, mut seconds) = (Instant::now(), Ok(0.0));
    during(cluster, action, leader, || {
        seconds = take_over().map(|()| since.elapsed().as_secs_f64())
    })?;
    seconds
}
