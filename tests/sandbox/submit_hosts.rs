//! A submit host outside Kubernetes. It reaches the operator through a Service, which takes kubelets.

use std::{fs::File, process::Child};

use serde_json::{Value, json};

use crate::harness::{Sandbox, assert_has, eventually};

const PLACES: &str =
    "--state-dir host/state --link-dir host/bin --socket host/run/socket --no-service";
/// A user of the host, who has no kubeconfig.
const THERE: &str = "unset KUBECONFIG; export KUBE_PBS_SOCKET=$PWD/host/run/socket PATH=$PWD/host/bin:/usr/bin:/bin;";

struct Agent(Child);

impl Agent {
    /// Runs the command that `add` or `join` printed.
    fn start(pbs: &Sandbox, printed: &str) -> Self {
        let command = printed.lines().last().unwrap();
        let log = File::create(pbs.directory.path().join("agent.log")).unwrap();
        let mut agent = pbs.shell(&format!("exec env -i {command} --renew-every 2"));
        let agent = Self(agent.stderr(log).spawn().unwrap());
        pbs.until("cat agent.log", "connected to the operator");
        agent
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn token(pbs: &Sandbox, file: &str) -> String {
    serde_json::from_str::<Value>(&pbs.read(file)).unwrap()["token"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn under_cgroups_a_host_outside_submits_until_it_is_revoked() {
    let pbs = Sandbox::with_options(&["--kubelet"]);
    pbs.patch("pbsserver/pbs", json!({"sharedPaths": []}));
    let there = |script: &str| pbs.sh(&format!("{THERE} {script}"));
    let nodes = || pbs.sh("kubectl get pbsnodes -o name; pbsnodes -l; pbsnodes | grep -c state.=");
    let nodes_before = nodes();

    // It has the name of a node, and that node is no submit host.
    pbs.sh("mkdir -p host/bin");
    let agent = Agent::start(&pbs, &pbs.sh(&format!("kube-pbs submit-host add N2 {PLACES}")));
    assert_eq!(pbs.sh("kube-pbs submit-host list; stat -c %a host/state/credential"), "n2\n600");
    assert_eq!(nodes(), nodes_before);
    assert_has(&pbs.on_node("n2", "/usr/local/bin/qstat 2>&1 || true"), "n2 is not a submit host");

    // Only the host has this directory, so what arrives in it was delivered.
    let own = tempfile::tempdir().unwrap();
    let own = own.path().display();
    there(&format!(
        "cd {own}; echo data > in; echo 'echo $PBS_O_HOST; cat /tmp/in; echo made > /tmp/made' |
         qsub -l nodes=n2 -W block=true -W stagein=/tmp/in@n2:{own}/in -W stageout=/tmp/made@n2:{own}/made"
    ));
    assert_eq!(pbs.sh(&format!("cat {own}/STDIN.o1 {own}/made")), "n2\ndata\nmade");
    assert_has(&there("qstat -f 1"), "Job_Owner = root@n2");
    assert_has(&there("printf 'expr 6 \\\\* 7; exit\\n' | script -qec 'qsub -I' /dev/null"), "42");

    // The credential renews itself, and the renewed one is all that a new agent needs.
    let first = token(&pbs, "host/state/credential");
    eventually(|| {
        (token(&pbs, "host/state/credential") != first).then_some(()).ok_or("not renewed".into())
    });
    drop(agent);
    pbs.sh("rm host/state/token host/state/ca.crt");
    let printed = pbs.sh(&format!("kube-pbs submit-host join host/state/credential {PLACES}"));
    let agent = Agent::start(&pbs, &printed);
    there("qstat");

    let old = token(&pbs, "host/state/credential");
    let as_host = format!(
        "cp $KUBECONFIG host.config; export KUBECONFIG=host.config; kubectl config unset users.sandbox; kubectl --token={old}"
    );
    pbs.sh(&format!("{as_host} get configmap -n kube-pbs kube-pbs-ca"));
    for forbidden in [
        "create token kube-pbs-agent",
        "get secret kube-pbs-ca",
        "get secret kube-pbs-signing-key",
        "get configmap kube-pbs-ledger",
        "get pbsjobs",
    ] {
        pbs.refuses(&format!("{as_host} -n kube-pbs {forbidden}"), 1, "forbidden");
    }

    // Revoking it ends the stream that is open, and the job that it submitted runs on.
    let gate = pbs.directory.path().join("gate");
    let job = there(&format!(
        "cd {own}; echo 'until [ -e {} ]; do sleep 0.1; done; echo late' | qsub -o out",
        gate.display()
    ));
    pbs.sh("kube-pbs submit-host revoke n2");
    pbs.until("cat agent.log", "the operator hung up");
    pbs.until("cat agent.log", "cannot renew the credential");
    // The API server remembers each token for a few seconds.
    pbs.until(&format!("{THERE} timeout 3 qstat > /dev/null || echo refused"), "refused");
    assert_ne!(pbs.attempt(&format!("{THERE} echo true | timeout 3 qsub")).code, 0);
    assert_eq!(pbs.sh("kubectl get pbsjobs -A -o name | wc -l; kube-pbs submit-host list"), "3");
    pbs.await_state(&job, 'R');

    // Added again, the host has a new credential, and the old one stays dead.
    pbs.sh("kube-pbs submit-host add n2 --print > fresh");
    let read = format!("{as_host} get configmap -n kube-pbs kube-pbs-ca 2>&1 || true");
    pbs.until(&read, "Unauthorized");
    drop(agent);
    let agent = Agent::start(&pbs, &pbs.sh(&format!("kube-pbs submit-host join {PLACES} < fresh")));
    pbs.open_gate();
    pbs.await_state(&job, 'C');
    assert_eq!(pbs.sh(&format!("cat {own}/out")), "late");

    drop(agent);
    assert_eq!(
        pbs.sh(&format!("kube-pbs submit-host leave {PLACES} > /dev/null; find host -mindepth 2")),
        ""
    );
}
