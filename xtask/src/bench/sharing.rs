//! What sharing a node with pods costs a job. Run in a sandbox of one real kubelet.

use std::{fs, process::Command, time::Duration};

use anyhow::Result;

use super::{
    USER,
    measures::{System, start_delay, wait},
    median,
};
use crate::shell;

const NOISY_PODS: usize = 4;
const COLD_STARTS: usize = 7;
const WARM_STARTS: usize = 50;
const BALLAST: &str = "kubectl get pods --namespace kube-pbs -l app.kubernetes.io/component=ballast --no-headers 2> /dev/null || true";

fn sh(script: &str) -> Result<String> {
    shell::output(Command::new("sh").args(["-ec", script]))
}

fn until(script: &str, is_done: impl Fn(&str) -> bool) -> Result<()> {
    wait(Duration::from_millis(500), || Ok(is_done(&sh(script)?)))
}

fn set_mode(mode: &str) -> Result<()> {
    let template = format!(r#"{{"name": "{mode}", "mode": "{mode}"}}"#);
    sh(&format!(
        r#"kubectl patch pbsserver pbs --type=merge --patch '{{"spec": {{"nodeTemplates": [{template}]}}}}'"#
    ))?;
    until("kubectl get pbsnode n1 -o jsonpath={.status.template}", |template| template == mode)
}

fn start_noisy_pods() -> Result<()> {
    let list = |entry: fn(&str) -> String| ["usr", "bin", "lib", "lib64"].map(entry).join(",");
    let volumes =
        list(|path| format!(r#"{{"name": "{path}", "hostPath": {{"path": "/{path}"}}}}"#));
    let mounts = list(|path| format!(r#"{{"name": "{path}", "mountPath": "/{path}"}}"#));
    let image = concat!("localhost/kube-pbs:", env!("CARGO_PKG_VERSION"));
    let container = format!(
        r#"{{"name": "spin", "image": "{image}", "command": ["/bin/sh", "-c", "while :; do :; done"], "volumeMounts": [{mounts}]}}"#
    );
    for number in 0..NOISY_PODS {
        sh(&format!(
            r#"kubectl run noisy{number} --image={image} --overrides='{{"spec": {{"volumes": [{volumes}], "containers": [{container}]}}}}'"#
        ))?;
    }
    sh("kubectl wait --for=condition=Ready pods --all --timeout=60s").map(drop)
}

/// Seconds that a job on one core takes for a fixed amount of work, by its own clock.
fn crunch(system: &System) -> Result<f64> {
    let work = "start=$(date +%s%N); head -c 1500000000 /dev/zero | md5sum; echo $(($(date +%s%N) - start))";
    let directory =
        system.workplace(|directory| format!("{work} > {}/took", directory.display()))?;
    system.submit(&directory, &["-W", "block=true"])?;
    Ok(fs::read_to_string(directory.path().join("took"))?.trim().parse::<f64>()? / 1e9)
}

pub fn compare(rounds: usize, system: &System) -> Result<()> {
    sh(&format!(
        "on-node n1 'echo bench:x:{USER}:{USER}::{}:/bin/bash >> /etc/passwd' < /dev/null",
        system.home.display()
    ))?;
    let warm_start = || {
        (0..=WARM_STARTS).map(|_| start_delay(system)).skip(1).collect::<Result<_>>().map(median)
    };
    let cold_start = |_| until(BALLAST, str::is_empty).and_then(|()| start_delay(system));

    let cold = (0..COLD_STARTS).map(cold_start).collect::<Result<_>>().map(median)?;
    let warm = warm_start()?;
    set_mode("dedicated")?;
    let dedicated = warm_start()?;
    set_mode("shared")?;
    // A real cluster has its control plane on other machines, so it is kept off the job's core.
    sh(
        "cd $KUBE_PBS_SANDBOX/private; for pid in etcd kube-apiserver kube-scheduler kube-controller-manager; do taskset -apc 0 $(cat $pid.pid); done",
    )?;
    // By turns, since the machine's own speed drifts by as much as the difference.
    let (mut alone, mut fenced) = (Vec::new(), Vec::new());
    for _ in 0..3 * rounds {
        sh("kubectl delete pods --all --grace-period=1")?;
        alone.push(crunch(system)?);
        start_noisy_pods()?;
        fenced.push(crunch(system)?);
    }
    let (alone, fenced) = (median(alone), median(fenced));
    // A dedicated node has no fence, and its taint leaves the pods that are there.
    set_mode("dedicated")?;
    let unfenced = (0..rounds).map(|_| crunch(system)).collect::<Result<_>>().map(median)?;

    let slowdown =
        |seconds: f64| format!("{seconds:.2} s, {:+.1}%", 100.0 * (seconds / alone - 1.0));
    println!("\n| On a real kubelet | |\n| --- | --- |");
    println!("| CPU-bound job, alone | {alone:.2} s |");
    println!("| beside {NOISY_PODS} spinning pods | {} |", slowdown(fenced));
    println!("| the same with no fence | {} |", slowdown(unfenced));
    println!("| Submit to start, first job on a cold shared node | {cold:.0} ms |");
    println!("| later jobs | {warm:.1} ms |");
    println!("| on a dedicated node | {dedicated:.1} ms |");
    Ok(())
}
