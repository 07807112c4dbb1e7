//! The chart and the image on real kubelets.

use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use serde_json::{Value, json};

use crate::{
    harness::{Sandbox, UNTIL_GATE, assert_has},
    restarts::{assert_ran_once, gated},
};

pub const HELM_UPGRADE: &str = "helm upgrade kube-pbs $REPO/charts/kube-pbs --namespace kube-pbs --reuse-values --wait --timeout=10m";
/// As on a laptop, where there is no node agent.
const REMOTE: &str = "env -u KUBE_PBS_SOCKET";

fn start() -> Sandbox {
    Sandbox::with_options(&["--kubelet"])
}

/// Gives the nodes the users ann and bob. Ann's profile resets `PATH`, as many do.
pub fn add_users(pbs: &Sandbox, nodes: &[&str]) {
    for node in nodes {
        pbs.on_node(
            node,
            "mkdir -p /var/lib/home/ann /var/lib/home/bob; echo PATH=/usr/bin:/bin > /var/lib/home/ann/.profile
             echo ann:x:61001:61001::/var/lib/home/ann:/bin/bash >> /etc/passwd; chown 61001 /var/lib/home/ann
             echo bob:x:61002:61002::/var/lib/home/bob:/bin/bash >> /etc/passwd; chown 61002 /var/lib/home/bob",
        );
    }
}

/// Grants roles through the chart, and writes `<name>.config` for each, with a client certificate.
fn grant(pbs: &Sandbox, access: Value) {
    let mut grants = access.as_array().unwrap().clone();
    let authority =
        KeyPair::from_pem(&pbs.sh("cat $KUBE_PBS_SANDBOX/private/accounts.key")).unwrap();
    let authority = Issuer::new(CertificateParams::default(), authority);
    for grant in &mut grants {
        let name = grant["name"].as_str().unwrap().to_owned();
        grant["subjects"] = json!([{"kind": "User", "name": name}]);
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
        params.distinguished_name.push(DnType::CommonName, &name);
        pbs.write(&format!("{name}.key"), key.serialize_pem());
        pbs.write(&format!("{name}.crt"), params.signed_by(&key, &authority).unwrap().pem());
        let namespace = grant["namespaces"][0].as_str().unwrap_or("default");
        pbs.sh(&format!(
            "kubectl get namespace {namespace} || kubectl create namespace {namespace}; cp $KUBECONFIG {name}.config; export KUBECONFIG={name}.config
             kubectl config unset users.sandbox; kubectl config set-credentials {name} --client-key={name}.key --client-certificate={name}.crt
             kubectl config set-context --current --user={name} --namespace={namespace}"
        ));
    }
    pbs.sh(&format!("{HELM_UPGRADE} --set-json 'access={}'", json!(grants)));
}

fn by(name: &str, script: &str) -> String {
    format!("unset KUBE_PBS_SOCKET USER; export KUBECONFIG={name}.config; {script}")
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn a_plain_install_works_and_a_reinstall_repeats_no_number() {
    let pbs = start();
    assert_eq!(pbs.sh("qsub -W block=true -o /dev/null -j oe -- true"), "1.pbs");
    pbs.sh("kubectl delete pbsjobs --all -A; helm uninstall kube-pbs --namespace kube-pbs --wait");
    pbs.sh("kubectl delete pods --namespace kube-pbs -l app.kubernetes.io/component=ballast");
    pbs.until("kubectl get pods --namespace kube-pbs 2>&1", "No resources");
    pbs.sh("kubectl get crd/pbsjobs.kube-pbs.io validatingadmissionpolicy/kube-pbs");
    let clean = "/usr/local/bin/kube-pbs clean-host";
    // As a job leaves it that ends after the agent has gone.
    let output = "/var/lib/kube-pbs/output/88fd1b0a-b9cd-4821-8bfa-68c6b1631661";
    pbs.on_node("n2", &format!("mkdir {output}; echo result > {output}/1.pbs.OU"));
    pbs.refuses(&format!("on-node n2 '{clean}'"), 1, &format!("{output} has a job's output"));
    pbs.on_node("n2", &format!("mv {output} /tmp; {clean}"));
    assert_eq!(pbs.on_node("n2", "ls /usr/local/bin; ls -d /var/lib/kube-pbs /sys/fs/cgroup/*/kube-pbs 2> /dev/null || pgrep -x kube-pbs || true"), "");

    // A node has a PID namespace, and so a `/proc`, of its own.
    pbs.on_node("n2", "mount -o remount,hidepid=2 /proc");
    let notes = pbs.sh("helm install kube-pbs $REPO/charts/kube-pbs --namespace kube-pbs --wait");
    assert_has(&notes, "server.submitHosts");
    assert_has(&pbs.sh("helm test kube-pbs --namespace kube-pbs"), "Succeeded");
    pbs.refuses("echo true | qsub", 159, "server.submitHosts");

    grant(&pbs, json!([{"name": "visitor", "namespaces": ["default"]}]));
    pbs.sh(&by("visitor", "kubectl apply -f $REPO/examples/hello.yaml; kubectl wait --for=condition=Ready pbsjob/hello"));
    let id = pbs.await_phase("hello", "Succeeded")["id"].as_str().unwrap().to_owned();
    assert!(id.trim_end_matches(".pbs").parse::<u64>().unwrap() > 2);
    assert_has(
        &pbs.sh(&by("visitor", "kubectl pbs logs hello")),
        &format!("Hello from job {id} on n"),
    );
    crate::dashboard::works_through_kubernetes(&pbs, &by("visitor", "exec kubectl-pbs dashboard"));
    pbs.apply("nosy", json!({"script": "test ! -e /proc/1", "resources": {"nodes": "n2"}}));
    pbs.await_phase("nosy", "Succeeded");

    add_users(&pbs, &["n1", "n2"]);
    pbs.sh(&format!("{HELM_UPGRADE} --set 'server.submitHosts={{n2}}'"));
    pbs.write("job", "id -un; cat $PBS_NODEFILE; uname -n; ip -o address show eth0 | grep -o '10.77.0.1.'; qstat | grep -c ' R '; ls /credentials");
    let job = pbs.on_node("n2", &format!("cd {}; setpriv --reuid=61001 --regid=61001 --clear-groups /usr/local/bin/qsub -l nodes=n1+n2 job", pbs.directory.path().display()));
    assert_eq!(
        pbs.sh(&format!("KUBE_PBS_USER=ann {REMOTE} kube-pbs logs -f {job}")),
        "ann\nn1\nn2\nn1\n10.77.0.11\n1"
    );
    assert_has(&pbs.sh("cat job.e*"), "/credentials");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn jobs_run_on_through_upgrades() {
    let pbs = start();
    add_users(&pbs, &["n1", "n2"]);
    jobs_outlive_their_agent_on(&pbs, "n2");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn on_one_node_a_job_outlives_failovers_a_rolling_update_and_a_reinstall() {
    let pbs = Sandbox::with_options(&["--kubelet", "--nodes=1", "--operators=2"]);
    pbs.apply("survivor", gated("1"));
    pbs.await_file("survivor.starts");
    let waiting = pbs.qsub("-l nodes=99", "true");
    let kubectl = "kubectl --namespace kube-pbs";
    let leader =
        format!("{kubectl} get lease kube-pbs -o jsonpath={{.spec.holderIdentity}} | cut -d@ -f1");
    let settle = || {
        pbs.sh(&format!("{kubectl} rollout status deployment/kube-pbs-operator --timeout=5m"));
        pbs.await_nodes_up();
        // The API server picks a replica at random each time.
        (0..6).for_each(|_| assert_has(&pbs.sh(&format!("{REMOTE} qstat")), "survivor"));
    };
    settle();
    pbs.sh(&format!("{kubectl} delete pod $({leader})"));
    settle();

    // Kubernetes still sends callers to a leader that is paused.
    let pause = format!("kill -STOP $(pgrep -f -- '--identit[y]={}')", pbs.sh(&leader));
    pbs.on_node("n1", &pause);
    assert_has(&pbs.sh(&format!("{REMOTE} qstat")), "survivor");
    pbs.on_node("n1", &pause.replace("STOP", "CONT"));

    let before = pbs.sh(&leader);
    pbs.sh(&format!("{HELM_UPGRADE} --set operator.resources.requests.memory=129Mi"));
    settle();
    assert_ne!(pbs.sh(&leader), before);

    pbs.sh("helm uninstall kube-pbs --namespace kube-pbs --wait");
    pbs.until(
        &format!("{kubectl} get pods -l 'app.kubernetes.io/component in (operator,agent)' 2>&1"),
        "No resources",
    );
    pbs.sh("helm install kube-pbs $REPO/charts/kube-pbs --namespace kube-pbs --wait -f $KUBE_PBS_SANDBOX/private/values.json");
    settle();
    assert_eq!(
        pbs.sh(&format!(
            "{kubectl} get deployment kube-pbs-operator -o jsonpath={{.status.readyReplicas}}"
        )),
        "2"
    );
    pbs.await_state(&waiting, 'Q');
    pbs.open_gate();
    assert_ran_once(&pbs, "survivor");
}

pub fn jobs_outlive_their_agent_on(pbs: &Sandbox, node: &str) {
    // Two jobs need every core of the smallest machine that can run these tests.
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [{"name": "all", "mode": "dedicated"}]}));
    for name in ["first", "second"] {
        let script = format!(
            "echo $$ >> {name}.starts; until [ -e {name}.gate ]; do sleep 0.5; done; echo done; exit 42"
        );
        pbs.apply(name, json!({"user": "ann", "script": script, "workDir": "/var/lib/home/ann", "resources": {"nodes": node}}));
        pbs.until(&format!("on-node {node} 'wc -l < /var/lib/home/ann/{name}.starts'"), "1");
    }
    pbs.sh("kubectl delete pods --namespace kube-pbs -l app.kubernetes.io/component=agent");

    // A new image, with a binary that can be told from the old one.
    pbs.sh("cp $(which kube-pbs) next; printf next >> next; ./next image --tag localhost/kube-pbs:next $KUBE_PBS_SANDBOX/private/next.tar");
    pbs.sh("for node in n1 n2; do on-node $node 'ctr --timeout 10m -n k8s.io images import -' < $KUBE_PBS_SANDBOX/private/next.tar; done");
    pbs.sh(r#"kubectl patch crd pbsqueues.kube-pbs.io --type=json -p '[{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/killDelay"}]'"#);
    pbs.sh(&format!("{HELM_UPGRADE} --set image.tag=next,queues.batch.killDelay=7"));
    assert_eq!(pbs.on_node(node, "tail -c 4 /usr/local/bin/qsub"), "next");
    assert_eq!(pbs.sh("kubectl get pbsqueue batch -o jsonpath={.spec.killDelay}"), "7");
    pbs.on_node(node, "touch /var/lib/home/ann/first.gate");
    assert_eq!(pbs.await_phase("first", "Failed")["exitStatus"], 42);

    pbs.sh(&format!("{HELM_UPGRADE} --set agent.nodeSelector.nowhere=yet"));
    pbs.until(
        "kubectl get pods --namespace kube-pbs -l app.kubernetes.io/component=agent 2>&1",
        "No resources",
    );
    pbs.on_node(node, "touch /var/lib/home/ann/second.gate");
    pbs.until(&format!("on-node {node} 'pgrep -u 61001 || echo ended'"), "ended");
    assert_eq!(pbs.await_status("pbsjob/second", "reason", "NodeDown")["phase"], "Running");
    pbs.sh("kubectl label nodes --all nowhere=yet");
    assert_eq!(pbs.await_phase("second", "Failed")["exitStatus"], 42);
    assert_eq!(
        pbs.on_node(
            node,
            "cd /var/lib/home/ann; cat first.starts second.starts | wc -l; cat first.o* second.o*"
        ),
        "2\ndone\ndone"
    );
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn the_shipped_roles_keep_users_and_pods_apart() {
    let pbs = start();
    add_users(&pbs, &["n1", "n2"]);
    grant(
        &pbs,
        json!([
            {"name": "ann", "unixUsers": ["ann"], "namespaces": ["red"]},
            {"name": "bob", "unixUsers": ["bob"], "namespaces": ["blue"]},
            {"name": "oscar", "role": "operator"},
        ]),
    );

    // Every command, from a kubeconfig.
    pbs.write("job", format!("echo $SECRET; {UNTIL_GATE}"));
    let job = pbs.sh(&by("ann", "qsub -v SECRET=hunter2 job"));
    pbs.until(&by("ann", &format!("kube-pbs logs {job}")), "hunter2");
    assert_has(&pbs.sh(&by("ann", "qstat -f; qstat -q; pbsnodes")), "hunter2");
    assert_eq!(pbs.sh(&by("bob", "qstat")), "");
    for command in ["qdel", "qstat -f", "kube-pbs logs"] {
        pbs.refuses(&by("bob", &format!("{command} {job}")), 159, "Unauthorized");
    }
    for name in ["bob", "oscar"] {
        pbs.refuses(&by(name, "kubectl get pbsjobs --namespace kube-pbs"), 1, "Forbidden");
        pbs.refuses(&by(name, "KUBE_PBS_USER=ann qstat"), 159, "may not act as ann");
    }
    for claim in
        [json!({"role": "manager"}), json!({"role": "operator"}), json!({"guestOf": "red"})]
    {
        let session = json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": "PbsSession", "metadata": {"name": "x"}, "spec": claim});
        pbs.refuses(
            &by("bob", &format!("echo '{session}' | kubectl create -f -")),
            1,
            "may not act as",
        );
    }
    assert!(!pbs.sh(&by("oscar", &format!("qstat -f {job}"))).contains("hunter2"));
    pbs.refuses(&by("oscar", &format!("kube-pbs logs {job}")), 159, "Unauthorized");
    pbs.sh(&by("oscar", &format!("qdel {job}")));
    assert_has(&pbs.await_state(&job, 'C'), "deleted at request of an operator");
    pbs.refuses(
        &by("bob", "printf '#PBS -u ann\\nid\\n' | qsub"),
        177,
        "a job runs as whoever submits it",
    );

    let typed = "printf 'id -un; tty; exit\\n' | script -qec 'qsub -I' /dev/null";
    assert_has(&pbs.sh(&by("ann", typed)), "ann\r\n/dev/pts/");

    // Guests of two namespaces, on one node.
    let as_guest = |name, script: &str| {
        pbs.attempt(&by(name, &format!("KUBE_PBS_USER=guest; export KUBE_PBS_USER; {script}")))
    };
    let red =
        as_guest("ann", "qsub -l nodes=n1 -W block=true -- sh -c 'id -u; readlink /proc/$$/fd/1'")
            .stdout;
    let written = as_guest("ann", &format!("kube-pbs logs {red}")).stdout;
    let (red_uid, red_file) = written.split_once('\n').unwrap();
    assert_eq!(as_guest("bob", &format!("kube-pbs logs {red}")).code, 159);
    let peek = as_guest(
        "bob",
        &format!("kube-pbs logs -f $(qsub -l nodes=n1 -- sh -c 'id -u; cat {red_file}')"),
    );
    assert!(
        peek.stdout.starts_with("21000")
            && peek.stdout != red_uid
            && peek.stderr.contains("Permission denied"),
        "{peek:?}"
    );

    // A pod that happens to have ann's uid.
    let pod = json!({"spec": {"nodeName": "n1", "securityContext": {"runAsUser": 61001}}});
    pbs.sh(&format!("kubectl run service --image=localhost/kube-pbs:{} --env=TOKEN=swordfish --overrides='{pod}'", env!("CARGO_PKG_VERSION")));
    pbs.sh("kubectl wait --for=condition=Ready pod/service");
    let find = "grep -ls 'TOKEN=sword[f]ish' /proc/[0-9]*/environ";
    let pid = pbs.on_node("n1", &format!("setpriv --reuid=61001 --regid=0 --clear-groups pgrep -n -u 61001; {find} > /dev/null || {find}"));
    pbs.write("job", format!("{find} || echo unseen; kill -KILL {pid} || echo unreached; ps -o args= -u 61001 | grep -c 'idl[e]'"));
    let probe = pbs.sh(&by("ann", "kube-pbs logs -f $(qsub -l nodes=n1 job)"));
    assert_eq!(probe, "unseen\nunreached\n0");
    pbs.on_node("n1", &format!("kill -0 {pid}"));
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn files_travel_between_nodes_that_share_no_directory() {
    let pbs = start();
    add_users(&pbs, &["n1", "n2"]);
    // Both nodes have a directory of this name, each its own.
    let home = "/var/lib/home/ann";
    let as_ann = |script: &str| {
        pbs.write("as-ann", script);
        let file = pbs.directory.path().join("as-ann");
        pbs.on_node("n1", &format!("cd {home}; setpriv --reuid=61001 --regid=61001 --clear-groups env PATH=/usr/local/bin:/usr/bin:/bin sh -e {}", file.display()))
    };
    let printed = as_ann(
        "seq 500000 > input; echo 'hostname; echo oops >&2; tac in > out' > job
         qsub -l nodes=n2 -W block=true -W stagein=in@n1:input -W stageout=out@n1:result job
         cat job.o1 job.e1; tac result | cmp - input; stat -c %u job.o1 result; kube-pbs logs 1",
    );
    assert_eq!(printed, "1.pbs\nn2\noops\n61001\n61001\nn2");
    pbs.on_node("n2", &format!("test ! -e {home}/job.o1"));

    // What cannot be delivered is kept, and the job says so.
    let printed = as_ann(
        "echo 'echo precious' > job; qsub -l nodes=n2 -W block=true -o /etc/denied job || true
         kube-pbs logs 2; qstat -f 2 | tr -d '\\n\\t'",
    );
    assert_has(&printed, "\nprecious\n");
    assert_has(&printed, "Permission denied");
    pbs.until("kubectl get events -A", "CopyFailed");
    pbs.sh("kubectl delete pbsjobs --all -A");
    pbs.until("on-node n2 'cat /var/lib/kube-pbs/undelivered/*/*'", "precious");

    // Kept output stays in the home on its node, with the job's umask.
    as_ann("echo 'echo kept' | qsub -N kept -l nodes=n2 -k o -W block=true -W umask=027");
    assert_eq!(
        pbs.on_node("n2", &format!("cd {home}; cat kept.o*; stat -c %a kept.o*")),
        "kept\n640"
    );

    // A full disk is reported on a job, and as scratch it takes its node out until there is room.
    pbs.on_node("n1", "mkdir /var/lib/small; mount -t tmpfs -o size=20m small /var/lib/small");
    let printed = as_ann(
        "job=$(echo 'cat /dev/zero' | qsub -l nodes=n1 -o /var/lib/small/out -W block=true) || true
         qstat -f $job | tr -d '\\n\\t'",
    );
    assert_has(&printed, "on n1 is full");
    let template =
        json!({"name": "all", "scratchDir": "/var/lib/small", "health": {"intervalSeconds": 1}});
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [template]}));
    pbs.until("pbsnodes n1", "the scratch disk /var/lib/small is full");
    pbs.on_node("n1", "rm /var/lib/small/out");
    pbs.await_status("pbsnode/n1", "state", "free");
}
