//! Jobs beside pods, and beside Kubernetes' own Jobs. Run in a sandbox of one real kubelet.

use std::{fs, path::Path};

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    USER,
    cluster::{sh, until},
    sheet::{A_SECOND, MS, SECONDS, Sheet},
    system::{Interface, System, Workplace},
};

const NOISY_PODS: usize = 4;
const INDEXED_PODS: usize = 30;
const BALLAST: &str = "kubectl get pods --namespace kube-pbs -l app.kubernetes.io/component=ballast --no-headers 2> /dev/null || true";

fn set_mode(mode: &str) -> Result<()> {
    let patch = json!({"spec": {"nodeTemplates": [{"name": mode, "mode": mode}]}});
    sh(&format!("kubectl patch pbsserver pbs --type=merge --patch '{patch}'"))?;
    until("kubectl get pbsnode n1 -o jsonpath={.status.template}", |template| template == mode)
}

/// A pod that runs the script with the host's programs. Its image is on the node already.
fn pod_spec(script: &str, home: &Path) -> Value {
    let paths = ["/usr", "/bin", "/lib", "/lib64", &home.to_string_lossy()].map(str::to_owned);
    let (volumes, mounts): (Vec<_>, Vec<_>) = (0..)
        .zip(paths)
        .map(|(number, path)| {
            let name = format!("host{number}");
            (
                json!({"name": name, "hostPath": {"path": path}}),
                json!({"name": name, "mountPath": path}),
            )
        })
        .unzip();
    let image = concat!("localhost/kube-pbs:", env!("CARGO_PKG_VERSION"));
    let container = json!({"name": "job", "image": image, "command": ["/bin/sh", "-c", script], "volumeMounts": mounts});
    json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "securityContext": {"runAsUser": USER}, "volumes": volumes, "containers": [container]})
}

fn apply(api_version: &str, kind: &str, spec: &Value) -> Result<()> {
    let metadata = json!({"name": format!("bench{}", fastrand::u32(..))});
    let object =
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
    fs::write("object.json", object.to_string())?;
    sh("kubectl apply --filename object.json").map(drop)
}

fn apply_job(system: &System, place: &Workplace, pods: usize) -> Result<()> {
    let template = json!({"spec": pod_spec(&place.read("job"), &system.home)});
    let spec = json!({"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template});
    apply("batch/v1", "Job", &spec)
}

fn await_jobs() -> Result<()> {
    sh("kubectl wait --for=condition=Complete jobs --all --timeout=120s").map(drop)
}

fn kubernetes_start(system: &System) -> Result<f64> {
    let place = system.workplace("date +%s%N > $here/started")?;
    place.start_delay(|| apply_job(system, &place, 1))
}

/// Seconds that a job on one core takes for a fixed amount of work, by its own clock.
fn crunch(system: &System) -> Result<Vec<f64>> {
    let place = system.workplace(
        "start=$(date +%s%N); head -c 1500000000 /dev/zero | md5sum; echo $(($(date +%s%N) - start)) > $here/took",
    )?;
    system.submit(&place, &["-W", "block=true"])?;
    Ok(vec![place.read("took").trim().parse::<f64>()? / 1e9])
}

/// The node has an `/etc` of its own.
pub fn add_user(ours: &System) -> Result<()> {
    let entry = format!("bench:x:{USER}:{USER}::{}:/bin/bash", ours.home.display());
    sh(&format!(
        "on-node n1 'echo {entry} >> /etc/passwd; echo bench:x:{USER}: >> /etc/group' < /dev/null"
    ))
    .map(drop)
}

pub fn measure(sheet: &Sheet, ours: &System) -> Result<()> {
    add_user(ours)?;
    let cold = || until(BALLAST, str::is_empty).and_then(|()| ours.start_delays(1));
    sheet.compare("Submit to start, a shared node with no ballast yet", MS, &[("kube-pbs", &cold)]);
    let warm =
        |interface, count: usize| Ok(ours.through(interface).start_delays(count + 1)?.split_off(1));
    let jobs = || {
        (0..3)
            .map(|_| kubernetes_start(ours).and_then(|delay| await_jobs().map(|()| delay)))
            .collect()
    };
    sheet.compare(
        "Submit to start, a shared node",
        MS,
        &[
            ("socket", &|| warm(Interface::Local, 35)),
            ("kubeconfig", &|| warm(Interface::Kubeconfig, 10)),
            ("manifest", &|| warm(Interface::Manifest, 3)),
            ("a Kubernetes Job", &jobs),
        ],
    );
    sh("kubectl delete jobs --all")?;
    let pods = sheet.size(INDEXED_PODS);
    let array = |place: &Workplace| ours.submit(place, &["-t", &format!("1-{pods}")]).map(drop);
    let indexed = |place: &Workplace| apply_job(ours, place, pods).and_then(|()| await_jobs());
    sheet.compare_once(
        &format!("An array of {pods}, a shared node"),
        A_SECOND,
        &[
            ("kube-pbs", &|| ours.start_delay().and_then(|_| ours.rate(pods, array))),
            ("an indexed Job", &|| ours.rate(pods, indexed)),
        ],
    );
    sh("kubectl delete jobs --all")?;

    // A real cluster has its control plane on other machines, so it is kept off the job's core.
    sh(
        "cd $KUBE_PBS_SANDBOX/private; for pid in etcd kube-apiserver kube-scheduler kube-controller-manager; do taskset -apc 0 $(cat $pid.pid); done",
    )?;
    let alone = || {
        set_mode("shared")?;
        sh("kubectl delete pods --all --grace-period=1")?;
        crunch(ours)
    };
    let fenced = || {
        let spinning = pod_spec("while :; do :; done", &ours.home);
        (0..NOISY_PODS).try_for_each(|_| apply("v1", "Pod", &spinning))?;
        sh("kubectl wait --for=condition=Ready pods --all --timeout=60s")?;
        crunch(ours)
    };
    // A dedicated node has no fence, and its taint leaves the pods that are there.
    let unfenced = || set_mode("dedicated").and_then(|()| crunch(ours));
    sheet.compare(
        "A job that hashes 1.5 GB",
        SECONDS,
        &[
            ("alone", &alone),
            ("beside four spinning pods", &fenced),
            ("the same with no fence", &unfenced),
        ],
    );
    Ok(())
}
