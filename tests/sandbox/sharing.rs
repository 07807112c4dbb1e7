//! Jobs beside pods, on real kubelets. Each node has a core for the system and at least one for either.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Sandbox, assert_has};

const BALLAST: &str = "kubectl get pods --namespace kube-pbs -l app.kubernetes.io/component=ballast -o jsonpath='[{.items[*].metadata.name}]'";
const SPIN: &str = "while :; do :; done";

fn start(nodes: &str) -> Sandbox {
    let pbs = Sandbox::with_options(&["--kubelet", "--nodes", nodes]);
    // The same on any machine: one slot, and a pod of 1.2 cores does not fit beside it.
    let spare = std::thread::available_parallelism().unwrap().get() - 2;
    for node in pbs
        .sh("kubectl get nodes -o jsonpath={.items[*].metadata.name}")
        .split(' ')
        .filter(|_| spare > 0)
    {
        run_pod(
            &pbs,
            &format!("filler-{node}"),
            json!({"requests": {"cpu": spare}}),
            "exec sleep 6000",
            Some(node),
        );
    }
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [{"name": "shared", "maxCores": 1}]}));
    pbs
}

/// A pod that runs a script with the node's own programs.
fn pod(name: &str, resources: Value, script: &str, node: Option<&str>) -> Value {
    let paths = ["usr", "bin", "lib", "lib64", "tmp"];
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "nodeSelector": node.map(|node| json!({"kubernetes.io/hostname": node})),
        "volumes": paths.map(|path| json!({"name": path, "hostPath": {"path": format!("/{path}")}})),
        "containers": [{
            "name": "main",
            "image": concat!("localhost/kube-pbs:", env!("CARGO_PKG_VERSION")),
            "command": ["/bin/sh", "-c", script, format!("pod-{name}")],
            "resources": resources,
            "volumeMounts": paths.map(|path| json!({"name": path, "mountPath": format!("/{path}")})),
        }],
    }})
}

fn create_pod(pbs: &Sandbox, name: &str, resources: Value, script: &str, node: Option<&str>) {
    pbs.write("pod.json", pod(name, resources, script, node).to_string());
    pbs.sh("kubectl create -f pod.json");
}

pub fn run_pod(pbs: &Sandbox, name: &str, resources: Value, script: &str, node: Option<&str>) {
    create_pod(pbs, name, resources, script, node);
    pbs.await_status(&format!("pod/{name}"), "phase", "Running");
}

fn cpu(amount: &str) -> Value {
    json!({"requests": {"cpu": amount}})
}

/// A guest's job that prints its CPUs and runs until it is ended.
fn hold(pbs: &Sandbox, name: &str, mut spec: Value) {
    spec["workDir"] = Value::Null;
    spec["script"] = json!("grep Cpus_allowed_list /proc/$$/status | cut -f2; exec sleep 6000");
    pbs.apply(name, spec);
}

fn cpus_of_job(pbs: &Sandbox, name: &str) -> pbs_syntax::IndexSet {
    pbs.await_phase(name, "Running");
    pbs.until(&format!("kube-pbs logs {name} | sed s/$/,/"), ",").parse().unwrap()
}

/// What the kernel lets a spinning pod use, and the CPUs that it is then seen on.
fn cpus_of_pod(pbs: &Sandbox, node: &str, name: &str) -> pbs_syntax::IndexSet {
    let script = format!(
        "pid=$(pgrep -f '^/bin/sh .* pod-{name}$'); grep Cpus_allowed_list /proc/$pid/status | cut -f2
         for sample in $(seq 20); do cut -d' ' -f39 /proc/$pid/stat; done"
    );
    pbs.on_node(node, &script).replace('\n', ",").parse().unwrap()
}

#[track_caller]
fn assert_apart(pbs: &Sandbox, node: &str, job: &str, pods: &[&str]) {
    let taken = cpus_of_job(pbs, job);
    for pod in pods {
        let cpus = cpus_of_pod(pbs, node, pod);
        assert!(cpus.intersection(&taken).is_empty(), "{pod} has {cpus} and the job {taken}");
    }
}

fn restart_kubelet(pbs: &Sandbox, node: &str, first: &str) {
    let started = format!(
        "kubectl get events --field-selector involvedObject.name={node},reason=NodeAllocatableEnforced -o name | wc -l"
    );
    let before: u32 = pbs.sh(&started).parse().unwrap();
    pbs.on_node(node, &format!("{first}\npkill -KILL -x kubelet"));
    pbs.until(&format!("test $({started}) -gt {before} && echo again"), "again");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn pods_and_jobs_wait_for_each_other() {
    let pbs = start("1");
    run_pod(&pbs, "first", cpu("1200m"), "exec sleep 6000", None);
    hold(&pbs, "job", json!({}));
    pbs.await_status("pbsjob/job", "reason", "Pods");
    assert_has(
        &pbs.await_state("1", 'Q'),
        "waiting for pods to leave room: it needs 1 of the cores; pods request",
    );
    let wide = pbs.qsub("-l nodes=1:ppn=2", "true");
    assert_has(&pbs.await_state(&wide, 'Q'), "ppn=1 fits; `mode: dedicated`");

    pbs.sh("kubectl delete pod first");
    pbs.await_phase("job", "Running");
    assert_has(&pbs.sh("pbsnodes"), "cores_held = jobs:1,pods:");
    create_pod(&pbs, "second", cpu("1200m"), "exec sleep 6000", None);
    pbs.until(
        "kubectl get pod second -o jsonpath={.status.conditions[0].message}",
        "Insufficient cpu",
    );

    // Lost ballast comes back, and the job runs on. The pod is kept away meanwhile, or it might win the room.
    pbs.sh("kubectl cordon n1; kubectl delete pods --namespace kube-pbs -l app.kubernetes.io/component=ballast");
    pbs.until(
        "kubectl get pods --namespace kube-pbs -l app.kubernetes.io/component=ballast",
        "Running",
    );
    pbs.sh("kubectl uncordon n1");
    assert_eq!(pbs.await_phase("job", "Running")["attempts"], 1);

    // The pod comes before the job that is next in the queue.
    hold(&pbs, "next", json!({}));
    pbs.until(
        "kubectl get pod second -o jsonpath={.status.conditions[0].message}",
        "Insufficient cpu",
    );
    pbs.sh("kubectl delete pbsjob job");
    pbs.await_status("pod/second", "phase", "Running");
    assert_eq!(pbs.await_status("pbsjob/next", "reason", "Pods")["attempts"], Value::Null);

    // A scavenger gives way, and runs again afterwards.
    pbs.sh("kubectl apply --dry-run=server -f $REPO/examples/redis-beside-jobs.yaml; kubectl delete pod second");
    pbs.patch("pbsqueue/batch", json!({"scavenger": true}));
    cpus_of_job(&pbs, "next");
    run_pod(&pbs, "third", cpu("1200m"), "exec sleep 6000", None);
    assert_eq!(pbs.await_phase("next", "Queued")["preemptions"], 1);
    pbs.sh("kubectl delete pod third");
    pbs.until("kube-pbs logs next | wc -l", "2");
    assert_has(&pbs.attempt("kube-pbs logs next").stderr, "the pod default/third needs its room");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn ballast_lingers_for_a_stream_of_jobs_and_keeps_to_its_floor() {
    let pbs = start("1");
    let job = "qsub -z -W block=true -j oe -o /dev/null -- true";
    let first = pbs.sh(&format!("{job}; {BALLAST}"));
    assert_eq!(pbs.sh(&format!("for job in $(seq 20); do {job}; done; {BALLAST}")), first);
    pbs.until(BALLAST, "[]");
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [{"name": "floor", "minCores": 1}]}));
    pbs.until(BALLAST, "[kube-pbs-ballast");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_busy_pod_stays_off_a_jobs_core() {
    let pbs = start("1");
    // With a core reserved, just one is left to request, and ballast needs all of it.
    pbs.sh("kubectl set resources --namespace kube-pbs deployment,daemonset --all --requests=cpu=0
            kubectl rollout status --namespace kube-pbs deployment/kube-pbs-operator
            kubectl rollout status --namespace kube-pbs daemonset/kube-pbs-agent");
    fence_holds_on(&pbs, "n1", "NarrowedPods");
    // The next job must claim ballast of its own, under the new policy.
    pbs.until(BALLAST, "[]");
    static_cpu_manager_is_followed_on(&pbs, "n1", "0");
}

pub fn fence_holds_on(pbs: &Sandbox, node: &str, method: &str) {
    run_pod(pbs, "early", json!({}), SPIN, Some(node));
    let unfenced = cpus_of_pod(pbs, node, "early");
    hold(pbs, "fenced", json!({"resources": {"host": node}}));
    assert_apart(pbs, node, "fenced", &["early"]);
    let small = json!({"cpu": "100m", "memory": "64Mi"});
    run_pod(pbs, "late", json!({"requests": small, "limits": small}), SPIN, Some(node));
    assert_apart(pbs, node, "fenced", &["early", "late"]);

    pbs.sh("kubectl delete pods --namespace kube-pbs -l app.kubernetes.io/component=agent; kubectl rollout status --namespace kube-pbs daemonset/kube-pbs-agent");
    restart_kubelet(pbs, node, "");
    run_pod(pbs, "later", json!({"requests": small, "limits": small}), SPIN, Some(node));
    assert_apart(pbs, node, "fenced", &["early", "late", "later"]);
    pbs.until(&format!("kubectl get pbsnode {node} -o jsonpath='{{.status.conditions[1].status}} {{.status.conditions[1].reason}}'"), &format!("True {method}"));

    pbs.sh("kubectl delete pbsjob fenced; kubectl delete pod late later");
    crate::harness::eventually(|| {
        Some(cpus_of_pod(pbs, node, "early"))
            .filter(|cpus| *cpus == unfenced)
            .ok_or("still fenced".into())
    });
}

/// Expects the pod `early` to be spinning there.
pub fn static_cpu_manager_is_followed_on(pbs: &Sandbox, node: &str, reserved: &str) {
    let settings = format!(
        "cpuManagerPolicy: static\\nreservedSystemCPUs: \"{reserved}\"\\ncpuManagerReconcilePeriod: 2s\\n"
    );
    restart_kubelet(
        pbs,
        node,
        &format!("printf '{settings}' >> /run/kubelet.yaml; rm /var/lib/kubelet/cpu_manager_state"),
    );
    pbs.until(
        &format!("kubectl get pbsnode {node} -o jsonpath={{.status.conditions[1].reason}}"),
        "StaticCpuManager",
    );
    hold(pbs, "granted", json!({"resources": {"host": node}}));
    assert_apart(pbs, node, "granted", &["early"]);
    assert_has(
        &pbs.on_node(node, "cat /var/lib/kubelet/cpu_manager_state"),
        &format!("\"ballast\":\"{}\"", cpus_of_job(pbs, "granted")),
    );
}

/// Expects the job `granted` to be running there, and a core to spare.
pub fn guaranteed_pod_stays_pinned_on(pbs: &Sandbox, node: &str) {
    let whole = json!({"cpu": "1", "memory": "64Mi"});
    run_pod(
        pbs,
        "pinned",
        json!({"requests": whole, "limits": whole}),
        "while sleep 1; do :; done",
        Some(node),
    );
    let pinned = cpus_of_pod(pbs, node, "pinned");
    hold(pbs, "another", json!({"resources": {"host": node}}));
    assert_apart(pbs, node, "another", &["pinned", "early"]);
    assert_apart(pbs, node, "granted", &["pinned"]);
    assert_eq!((pinned.len(), cpus_of_pod(pbs, node, "pinned")), (1, pinned));
    pbs.sh("kubectl delete pbsjob granted another; kubectl delete pod pinned early");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_drain_waits_for_the_last_job_in_both_modes() {
    let pbs = start("2");
    // The operator must not be on the node that is drained, or it would have nowhere to wait.
    let operators = pbs.sh("kubectl get pods --namespace kube-pbs -l app.kubernetes.io/component=operator -o jsonpath={.items[0].spec.nodeName}");
    let node = if operators == "n1" { "n2" } else { "n1" };
    pbs.sh("kubectl delete pods --all");
    for mode in ["shared", "dedicated"] {
        pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [{"name": mode, "mode": mode}]}));
        let cores = if mode == "dedicated" {
            std::thread::available_parallelism().unwrap().get()
        } else {
            1
        };
        if mode == "dedicated" {
            pbs.until(
                &format!("kubectl get node {node} -o jsonpath={{.spec.taints}}"),
                "kube-pbs.io/dedicated",
            );
        }
        hold(&pbs, mode, json!({"resources": {"nodes": format!("{node}:ppn={cores}")}}));
        pbs.await_phase(mode, "Running");
        let mut drain = pbs
            .shell(&format!("kubectl drain {node} --ignore-daemonsets 2> {mode}.log"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        pbs.until(&format!("cat {mode}.log"), "disruption budget");
        hold(&pbs, "waiting", json!({"resources": {"nodes": node}}));
        pbs.await_status("pbsjob/waiting", "reason", "NodesUnavailable");
        assert!(drain.try_wait().unwrap().is_none());

        pbs.sh(&format!("kubectl delete pbsjob {mode}"));
        assert!(drain.wait().unwrap().success());
        assert_eq!(pbs.await_phase("waiting", "Queued")["attempts"], Value::Null);
        pbs.sh(&format!("kubectl delete pbsjob waiting; kubectl uncordon {node}"));
    }
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_race_of_pods_and_jobs_overbooks_no_node_and_ends() {
    let pbs = start("2");
    pbs.sh("touch log; chmod 666 log");
    let log = pbs.directory.path().join("log");
    // Each writes what it holds, and where, as it starts and as it ends.
    let script = |nodes: &str, millicpus: u32| {
        let note = |sign| {
            format!(
                "for node in {nodes}; do echo $node {sign}{millicpus} >> {}; done",
                log.display()
            )
        };
        format!("{}; sleep 0.5; {}", note('+'), note('-'))
    };
    let mut seed = 7u64;
    let mut next = |choices: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) % choices
    };
    let mut objects = String::new();
    let mut entries = 0;
    for number in 0..24 {
        let (name, node, nodes) =
            (format!("racer{number}"), ["n1", "n2"][next(2) as usize], 1 + next(2));
        let object = if next(2) == 0 {
            let millicpus = [700, 1200][next(2) as usize];
            entries += 2;
            pod(&name, cpu(&format!("{millicpus}m")), &script(node, millicpus), Some(node))
        } else {
            entries += 2 * nodes;
            let spec = json!({"script": script("$(cat $PBS_NODEFILE)", 1000), "resources": {"nodes": nodes}});
            json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": "PbsJob", "metadata": {"name": name}, "spec": spec})
        };
        objects += &object.to_string();
    }
    pbs.write("race.json", objects);
    pbs.sh("kubectl create -f race.json");
    pbs.until("echo \"$(wc -l < log) entries\"", &format!("{entries} entries"));
    let most = pbs.sh(
        "awk '{ held[$1] += $2; if (held[$1] > most) most = held[$1] } END { print most }' log",
    );
    assert!((1000..=2000).contains(&most.parse::<u32>().unwrap()), "{}", pbs.read("log"));
}
