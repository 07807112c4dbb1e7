//! `qmgr`, its relatives and `import`.

use serde_json::{Value, json};

use crate::harness::{Sandbox, UNTIL_GATE, assert_has};

fn spec(pbs: &Sandbox, object: &str) -> Value {
    serde_json::from_str(&pbs.sh(&format!("kubectl get {object} -o jsonpath={{.spec}}"))).unwrap()
}

/// Runs a command that must succeed, and returns its notes.
#[track_caller]
fn qmgr(pbs: &Sandbox, command: &str) -> String {
    pbs.sh(&format!("qmgr -c '{command}' 2>&1"))
}

#[test]
fn a_textbook_set_up_works_as_typed_and_prints_what_it_reads() {
    let pbs = Sandbox::start();
    pbs.write("job", "true");
    qmgr(&pbs, "create queue myqueue queue_type=execution");
    pbs.refuses("qsub -q myqueue job", 175, "Queue is not enabled");
    for line in [
        "set queue myqueue started=true",
        "set server default_queue=myqueue",
        "set server scheduling = true",
        "set server server_name = ctrl01",
        "set server acl_hosts += node01",
        "set server submit_hosts +=n02",
        "create node node01",
        "s q myqueue max_running=2, resources_max.walltime=1:00:00; s q myqueue max_running+=3",
        "s s comment = \"two, words\", group_share.physics = 40",
        "c r night start=2100-01-01T22:00:00Z, duration=8:00:00, repeat_days=sat,sun, users=ann",
    ] {
        qmgr(&pbs, line);
    }
    assert_has(&qmgr(&pbs, "print queue batch"), "create queue batch\nset queue batch queue_type");
    assert_eq!(qmgr(&pbs, "l q myqueue max_running"), "Queue myqueue\n\tmax_running = 5");
    assert_has(&qmgr(&pbs, "list reservation night"), "\trepeat_days = sat,sun\n");
    let job = pbs.qsub("$(qenable myqueue)", UNTIL_GATE);
    assert_has(&pbs.await_state(&job, 'R'), "queue = myqueue");

    for (command, words) in [
        ("create queue myqueue", "qmgr obj=myqueue svr=default: Queue already exists"),
        ("delete queue myqueue", "Cannot delete busy queue"),
        ("delete queue nowhere", "Unknown queue"),
        ("delete node n2", "would join again"),
        ("set queue started=true", "No Active Queues, nothing done."),
        ("set server log_events=511", "log_events has no equivalent"),
        ("set server acl_roots += daemon", "takes a manager's kubeconfig"),
        ("frob server", "qmgr: Illegal operation: frob"),
    ] {
        pbs.refuses(&format!("qmgr -c '{command}'"), 2, words);
    }
    pbs.refuses("echo 'frob; s s comment=late' | qmgr -a", 1, "Illegal operation");
    pbs.refuses("KUBE_PBS_SOCKET=/nowhere qmgr -c 'p s'", 3, "cannot connect to server");

    let everything = "qmgr -c 'p s; p n @default; p r @default'";
    let (dump, generations) = (
        pbs.sh(everything),
        "kubectl get pbsservers,pbsqueues,pbsnodes -o jsonpath='{..generation}'",
    );
    let before = pbs.sh(generations);
    pbs.write("dump", &dump);
    let errors = pbs.attempt("qmgr < dump").stderr;
    assert_eq!(errors.lines().find(|line| !line.contains("already")), None);
    assert_eq!(pbs.sh(generations), before);
    pbs.open_gate();
    pbs.await_state(&job, 'C');
    pbs.sh("qmgr -c 'd q myqueue; d n node01; d r night; u s comment, group_share.physics'; qmgr < dump || true");
    assert_eq!(pbs.sh(everything), dump);

    // Writers that race lose no change, and each is seen at once.
    pbs.sh("for n in 1 2 3 4 5 6; do qmgr -c 's q myqueue max_running += 1' & done; wait");
    assert_eq!(spec(&pbs, "pbsqueue/myqueue")["maxRunning"], 11);
    pbs.sh("for n in 1 2 3; do qmgr -c \"c q q$n enabled=true\"; qsub -q q$n job; done");

    // An old server's dump gets through, but for what has no equivalent.
    let errors = pbs.attempt("qmgr < $REPO/examples/torque/server.qmgr").stderr;
    assert_eq!(errors.lines().filter(|line| !line.contains("note:")).count(), 8, "{errors}");
    assert_eq!(spec(&pbs, "pbsqueue/long-q")["aclUsers"], json!(["alice", "bob@n1"]));
    assert_eq!(spec(&pbs, "pbsserver/pbs")["nextJobNumber"], 48213);
}

#[test]
fn switches_and_pbsnodes_change_what_runs() {
    let pbs = Sandbox::start();
    pbs.write("job", "true");
    pbs.sh("qdisable batch@pbs");
    pbs.refuses("qsub job", 175, "Queue is not enabled");
    pbs.sh("qenable @pbs; qstop batch; pbsnodes -o -N 'fan <3> & psu' n1; pbsnodes -A ordered n1");
    let job = pbs.qsub("-l nodes=1:ppn=2,mem=100mb", UNTIL_GATE);
    assert_eq!(
        pbs.sh("pbsnodes -ln"),
        format!("{:20} {:26} fan <3> & psu, ordered", "n1", "offline")
    );
    assert_has(&pbs.sh("pbsnodes -x n1"), "<note>fan &lt;3&gt; &amp; psu, ordered</note>");
    // Only a PbsNode with no settings goes with its Node.
    pbs.until(r#"kubectl get pbsnodes -o jsonpath='{range .items[*]}{.metadata.name}={.metadata.ownerReferences[*].kind},{end}'"#, "n1=,n2=Node,");
    assert_has(&pbs.sh("qterm; qstart batch"), "Scheduling is off");
    pbs.await_state(&job, 'Q');
    qmgr(&pbs, "set server scheduling = true");
    assert_has(&pbs.await_state(&job, 'R'), "exec_host = n2/");

    let summary: Value = serde_json::from_str(&pbs.sh("pbsnodes -aSj -F json")).unwrap();
    assert_eq!(summary["nodes"]["n2"]["ncpus f/t"], "2/4");
    assert_has(&pbs.sh("PBS_DIALECT=openpbs pbsnodes n2"), "resources_assigned.mem = 102400kb");
    qmgr(&pbs, "set server dialect = openpbs");
    assert_has(&pbs.sh("pbsnodes n1"), "comment = fan");
    pbs.sh("pbsnodes -c -N '' n1");
    assert_eq!((pbs.sh("pbsnodes -l"), spec(&pbs, "pbsnode/n1")), (String::new(), json!({})));

    pbs.refuses("qstart nowhere", 2, "Unknown queue");
    pbs.refuses("qstart", 1, "Usage");
    pbs.refuses("qterm -t immediate", 1, "quick");
    pbs.refuses("pbsnodes -o", 1, "Usage");
    pbs.refuses("pbsnodes -o n9", 1, "cannot locate specified node n9");
    pbs.open_gate();
}

#[test]
#[ignore = "needs root"]
fn each_role_changes_only_what_its_rights_allow() {
    let mut pbs = Sandbox::start();
    let attempts = "for command in 's q batch priority=1' 's n n1 note=x' 's s comment=x' 'c q new' 'd q new'; \
                    do qmgr -z -c \"$command\" && printf y || printf n; done; qmgr -c 'l s' > /dev/null";
    for (setting, allowed) in [
        ("managers += nobody@n2", "nnnnn"),
        ("operators += nobody@n1", "yynnn"),
        ("managers += nobody@*", "yyyyy"),
    ] {
        pbs.act_as(0);
        qmgr(&pbs, &format!("set server {setting}"));
        pbs.act_as(65_534);
        assert_eq!(pbs.sh(attempts), allowed, "{setting}");
    }
    // `@*` reaches no further than the submit hosts.
    pbs.refuses(
        "KUBE_PBS_SOCKET=$KUBE_PBS_SANDBOX/n2/agent.sock qmgr -c 'c q new'",
        2,
        "not a submit host",
    );
}

#[test]
fn qmgr_says_what_helm_will_do() {
    let pbs = Sandbox::start();
    // The sandbox has installed the rest of the chart.
    pbs.sh("mkdir -p chart/templates; cp $REPO/charts/kube-pbs/Chart.yaml chart; \
            cp $REPO/charts/kube-pbs/templates/settings.yaml chart/templates");
    let upgrade = |value: u8| {
        format!("helm upgrade --install settings ./chart --set queues.helmed.priority={value}")
    };
    pbs.sh(&upgrade(1));
    assert_eq!(qmgr(&pbs, "set queue helmed max_running = 4, priority = 1"), "");
    pbs.sh(&upgrade(2));

    assert_has(&qmgr(&pbs, "set queue helmed priority = 3"), "spec.priority is also set by Helm");
    pbs.refuses(&upgrade(2), 1, "conflict with \"qmgr\"");
    pbs.sh(&upgrade(3));
    assert_has(&qmgr(&pbs, "set queue helmed priority = 4"), "with --force-conflicts undoes it");
    pbs.sh(&format!("{} --force-conflicts", upgrade(3)));
    let queue = spec(&pbs, "pbsqueue/helmed");
    assert_eq!((&queue["priority"], &queue["maxRunning"]), (&json!(3), &json!(4)));

    pbs.sh("kubectl apply --server-side --field-manager=kustomize-controller -f $REPO/examples/queue.yaml");
    assert_has(&pbs.sh("qmgr -c \"d q $(kubectl get -f $REPO/examples/queue.yaml -o jsonpath={.metadata.name})\" 2>&1"), "defined by Git");
}

#[test]
fn an_imported_site_applies_and_runs_jobs() {
    let pbs = Sandbox::start();
    let import = "from=$REPO/examples/torque; kube-pbs import --server $from/server.qmgr --nodes $from/nodes \
                  --mom-config $from/mom-config --maui $from/maui.cfg --time-zone UTC";
    pbs.sh(&format!("{import} > site.yaml; {import} --values > values.yaml"));
    let rendered = pbs.sh("helm template kube-pbs $REPO/charts/kube-pbs -f values.yaml --show-only templates/settings.yaml");
    assert!(!rendered.contains("batch"), "{rendered}");
    pbs.write("rendered.yaml", rendered);
    let apply =
        "kubectl apply --server-side --force-conflicts --validate=strict --field-manager=site";
    assert_eq!(pbs.sh(&format!("{apply} --dry-run=server -f rendered.yaml")).lines().count(), 5);

    let shared = spec(&pbs, "pbsserver/pbs")["sharedPaths"].take();
    pbs.sh(&format!("{apply} -f site.yaml"));
    pbs.patch("pbsserver/pbs", json!({"sharedPaths": shared}));
    pbs.await_status("pbsnode/n2", "np", 2);
    pbs.await_status("pbsnode/n2", "template", "imported");
    pbs.sh("kubectl wait --for=condition=Ready pbsqueues --all");
    let job = pbs.qsub("-l nodes=1:ppn=2:ib", "true");
    let ended = pbs.await_state(&job, 'C');
    for part in ["queue = short", "exit_status = 0", "Resource_List.walltime = 00:30:00"] {
        assert_has(&ended, part);
    }
    pbs.refuses("qsub -q long_Q job", 159, "user ACL rejected");
}
