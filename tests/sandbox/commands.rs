//! Jobs through `qsub`, and the other commands.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};

use crate::harness::{BINARY, Sandbox, UNTIL_GATE, assert_has, run};

#[test]
fn the_textbook_smoke_test() {
    let pbs = Sandbox::start();
    let script = format!("hostname; echo $PBS_O_WORKDIR; {UNTIL_GATE}");
    let ran = pbs.attempt(&format!("echo '{script}' | qsub -l nodes=1:ppn=1 -N smoke_test -m e"));
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("1.pbs", ""));
    let state = "qstat -a | awk '$4 == \"smoke_test\" { print $10 }'";
    pbs.until(state, "R");
    assert_has(&pbs.sh("qnodes n1"), "jobs = 0/1.pbs");
    assert_has(&pbs.sh("qstat -n -u $(id -un)"), "\n   n1/0");
    assert_eq!(pbs.sh("qstat -u someone-else"), "");
    assert_eq!(
        pbs.sh(
            "qstat -Q batch | awk 'END { print $1, $7 }'; qstat -q | awk '/^batch/ { print $6 }'"
        ),
        "batch 1\n1"
    );
    pbs.open_gate();
    pbs.until(state, "C");

    assert_has(&pbs.read("smoke_test.o1"), &pbs.sh("hostname; pwd -P"));
    assert_eq!(pbs.sh("stat -c %a smoke_test.o1 smoke_test.e1"), "600\n600");
    let full = pbs.await_state("1", 'C');
    for line in [
        "exit_status = 0",
        "resources_used.walltime = 00:00:",
        "exec_host = n1/0",
        "warnings = no mail is sent",
    ] {
        assert_has(&full, line);
    }
}

#[test]
fn a_job_gets_torques_environment() {
    let pbs = Sandbox::start();
    pbs.write("env.sh", "#!/bin/sh\nenv; echo \"in $PWD with $# and $1\"; umask");
    pbs.sh("TRICKY='a,b $(c)' qsub -S /bin/sh -l nodes=2:ppn=2,walltime=90 -v TRICKY,SET=1 -F \"'x; y' z\" -W umask=022 env.sh");
    pbs.await_state("1", 'C');
    let output = pbs.read("env.sh.o1");
    for line in [
        "PBS_JOBID=1.pbs",
        "PBS_JOBNAME=env.sh",
        "PBS_QUEUE=batch",
        "PBS_O_QUEUE=batch",
        "PBS_O_HOST=n1",
        "PBS_ENVIRONMENT=PBS_BATCH",
        "PBS_NP=4",
        "PBS_NUM_NODES=2",
        "PBS_NUM_PPN=2",
        "PBS_WALLTIME=90",
        "TRICKY=a,b $(c)",
        "SET=1",
        "0022",
        &pbs.sh("echo PBS_O_PATH=$PATH"),
        &pbs.sh("echo in $(getent passwd $(id -u) | cut -d: -f6) with 2 and 'x; y'"),
    ] {
        assert!(output.lines().any(|found| found == line), "{line:?} is not in:\n{output}");
    }
    assert!(!output.contains("KUBECONFIG"), "the job inherited what it was not given");

    let job = pbs.qsub(
        "-l select=2:ncpus=2 -j oe -o select.out",
        "echo $OMP_NUM_THREADS $(cat $PBS_NODEFILE) $(basename $PBS_NODEFILE) >&2",
    );
    pbs.await_state(&job, 'C');
    assert_eq!(pbs.read("select.out"), "2 n1 n1 2.pbs");

    assert_eq!(pbs.sh("kube-pbs logs 2 2>&1"), "2 n1 n1 2.pbs");

    pbs.sh("qsub -- printf '%s|' 'a b' '$HOME'");
    pbs.await_state("3", 'C');
    assert_eq!(pbs.read("printf.o3"), "a b|$HOME|");
}

#[test]
fn logs_wait_for_a_job_and_follow_it_to_its_end() {
    let pbs = Sandbox::start();
    let job = pbs.qsub("", &format!("echo first; {UNTIL_GATE}; seq 300000"));
    let mut follower =
        pbs.shell(&format!("kube-pbs logs -f {job}")).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "first");
    pbs.open_gate();
    assert!(lines.eq((1..=300_000).map(|number| number.to_string())));
    assert!(follower.wait().unwrap().success());

    // It waits only seconds for a name that the server does not know, so a stall costs another try.
    let followed = ["first", "second", "third"]
        .into_iter()
        .map(|name| follow_from_before_it_is_applied(&pbs, name))
        .find(|followed| followed.status.code() != Some(153))
        .expect("it did not wait for the job to reach the server");
    assert!(followed.status.success() && followed.stdout == b"at last\n", "{followed:?}");
}

/// The job is held at first, so that the follower finds it waiting.
fn follow_from_before_it_is_applied(pbs: &Sandbox, name: &str) -> Output {
    let mut follower = pbs.shell(&format!("timeout 120 kube-pbs logs -f {name}"));
    let follower = follower.stdout(Stdio::piped()).spawn().unwrap();
    pbs.apply(name, json!({"script": "echo at last", "hold": true}));
    pbs.await_phase(name, "Held");
    pbs.patch(&format!("pbsjob/{name}"), json!({"hold": false}));
    follower.wait_with_output().unwrap()
}

#[test]
fn bad_requests_get_torques_exit_codes_and_the_fix() {
    let pbs = Sandbox::start();
    pbs.sh("kubectl apply -f $REPO/examples/queue.yaml && kubectl wait --for=condition=Ready pbsqueue/short");
    pbs.write("job", "true\n");
    pbs.write("latin1", b"true\n# caf\xe9\n");
    pbs.write("huge", "#".repeat(300_000));
    for (command, code, words) in [
        (
            "qsub -q nope job",
            172,
            "qsub: submit error (Unknown queue MSG=requested queue not found: nope",
        ),
        (
            "qsub -q short -l walltime=2:00:00 job",
            190,
            "asks for 02:00:00 and the maximum is 01:00:00",
        ),
        ("qsub -l nodes=1,ppn=4 job", 189, "write nodes=1:ppn=4"),
        ("qsub -l mem=4qb job", 168, "\"4qb\" is not a size"),
        ("qsub -t 0-100000 job", 235, "limit is 100000"),
        ("qsub -W depend=afterok:99 job", 208, "no job 99.pbs"),
        ("qsub -w /no/such job", 3, "'/no/such' is not a valid directory"),
        ("qsub missing", 1, "script file 'missing' cannot be loaded - No such file or directory"),
        ("qsub latin1", 1, "line 2"),
        ("qsub huge", 1, "256 KiB"),
        ("qsub -j x job", 2, "illegal -j value"),
        ("qstat 99", 153, "qstat: Unknown Job Id Error 99.pbs"),
        ("qstat -Q nope", 172, "cannot locate queue nope"),
        ("qdel 99", 153, "qdel: nonexistent job id: 99"),
        ("qdel x", 1, "illegally formed job identifier: x"),
        ("pbsnodes n9", 1, "cannot locate specified node n9"),
    ] {
        pbs.refuses(command, code, words);
    }
    assert_eq!(pbs.sh("qstat"), "");

    pbs.await_state(&pbs.qsub("", "true"), 'C');
    pbs.refuses("qdel 1", 170, "invalid state for job - COMPLETE 1.pbs");
    let mixed = pbs.attempt("qstat 99 1");
    assert!(mixed.code == 153 && mixed.stdout.contains("1.pbs"), "{mixed:?}");
    assert_has(&pbs.await_state(&pbs.qsub("-o /no/such/out", "true"), 'C'), "/no/such/out");

    pbs.patch("pbsqueue/batch", json!({"enabled": false}));
    pbs.refuses("qsub job", 175, "queue is disabled");
    pbs.patch("pbsserver/pbs", json!({"defaultQueue": null}));
    pbs.refuses("qsub job", 191, "No default queue");
}

#[test]
fn a_dry_run_needs_no_cluster_and_its_manifest_runs() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/sweep.pbs");
    let ran = run(Command::new(BINARY)
        .args(["qsub", "--dry-run", "-l", "mem=1gb", script])
        .env("KUBE_PBS_SOCKET", "/no/such"));
    let manifest: Value = serde_saphyr::from_str(&ran.stdout).unwrap();
    assert_eq!(
        manifest["spec"]["resources"],
        json!({"mem": "1gb", "nodes": "1:ppn=1", "walltime": "00:01:00"})
    );
    assert_has(
        &run(Command::new(BINARY).arg("qstat").env("KUBE_PBS_SOCKET", "/no/such")).stderr,
        "cannot connect to server",
    );

    let pbs = Sandbox::start();
    pbs.sh("qsub --dry-run -v A=no,B=1e3,C=012,D=y -S /bin/sh $REPO/examples/sweep.pbs | kubectl apply -f -");
    pbs.await_phase("sweep", "Succeeded");
    assert_eq!(pbs.read("sweep.o1-6"), "6 squared is 36");
    assert_eq!(
        pbs.sh("kubectl get pbsjob sweep -o jsonpath={.spec.env}"),
        r#"{"A":"no","B":"1e3","C":"012","D":"y"}"#
    );
    pbs.sh("for script in $REPO/syntax/tests/job-scripts/*.pbs; do qsub --dry-run $script > one && echo --- && cat one; done > all.yaml");
    assert_eq!(
        pbs.sh(
            "kubectl create --dry-run=server -n kube-public -f all.yaml > created; wc -l < created"
        ),
        "38"
    );
}
