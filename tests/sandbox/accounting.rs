//! Accounting records, with and without a database, and the commands that show them.

mod postgres;

use std::process::Command;

use pbs_protocol::{DATABASE_CA_VARIABLE, DATABASE_URL_VARIABLE};
use serde_json::{Value, json};

use self::postgres::Postgres;
use crate::harness::{BINARY, Sandbox, UNTIL_GATE, assert_has, await_gone};

const QUIET: &str = "-j oe -o /dev/null";
const OUTBOXES: &str = "$KUBE_PBS_SANDBOX/n?/accounting";

fn report(pbs: &Sandbox, options: &str) -> Vec<Value> {
    serde_json::from_str(&pbs.sh(&format!("kube-pbs report --format json {options}"))).unwrap()
}

/// What a script prints on n2. That is no submit host, so its users are neither managers nor guests.
fn as_mere_user(pbs: &Sandbox, script: &str) -> String {
    let job = pbs.qsub("-l nodes=n2 -j oe -o said", script);
    pbs.await_state(&job, 'C');
    pbs.read("said")
}

#[test]
fn with_no_database_the_kept_jobs_are_reported() {
    let pbs = Sandbox::start();
    let plain = pbs.qsub("-N '=1+1' -A lab -l nodes=2:ppn=2,mem=1gb", "exit 3");
    let array = pbs.qsub(&format!("{QUIET} -t 1-5"), "test $PBS_ARRAYID != 2");
    let waiting = pbs.qsub("-l nodes=99", "true");
    pbs.apply("guests", json!({"script": "true"}));
    pbs.await_phase("guests", "Succeeded");
    pbs.await_state(&plain, 'C');
    pbs.await_state(&format!("{array}[]"), 'C');

    let jobs = report(&pbs, "--jobs");
    let shown = jobs.iter().map(|job| json!([job["jobs"], job["cores"], job["exit_status"]]));
    assert_eq!(shown.collect::<Value>(), json!([[1, 4, 3], [5, 1, 1], [1, 1, 0]]));
    assert_eq!(jobs[0]["requested_memory"], 1 << 30);
    let guest = jobs[2]["user"].as_str().unwrap();
    for (users, count) in [(guest, 1), ("guest", 1), ("guest/elsewhere", 0)] {
        assert_eq!(report(&pbs, &format!("--jobs -u {users}")).len(), count, "{users}");
    }
    let all = report(&pbs, "--since 1h").pop().unwrap();
    assert_eq!((&all["jobs"], &all["failed"]), (&json!(7), &json!(2)));
    assert_eq!(report(&pbs, "--jobs --until 1h").len(), 0);
    assert_has(&pbs.sh("kube-pbs report --jobs --format csv -A lab"), ",'=1+1,");
    assert_has(&pbs.sh("kube-pbs report"), "peak concurrent jobs");

    assert_has(&pbs.sh(&format!("tracejob {plain}")), "Job ended: exited with status 3");
    assert_has(&pbs.sh(&format!("tracejob {waiting}")), "L    Not Running");
    pbs.refuses("tracejob 999", 0, "Unknown Job Id");

    let seen = as_mere_user(&pbs, "kube-pbs report --jobs");
    assert!(seen.lines().count() == 3 && !seen.contains("guest"), "{seen}");
    assert_eq!(pbs.sh(&format!("find {OUTBOXES} -type f")), "");
}

#[test]
fn each_record_is_stored_once_through_an_outage_and_kills() {
    let database = Postgres::start();
    let mut command = Command::new(BINARY);
    command.env(DATABASE_URL_VARIABLE, database.url("verify-full"));
    command.env(DATABASE_CA_VARIABLE, &database.certificate);
    let pbs = Sandbox::start_with(command, &[]);
    let early = pbs.qsub("-N early -A lab -l walltime=600", "exit 3");
    database.await_rows("SELECT job_name, exit_status FROM pbs_records", "early|3");

    let write = "dd if=/dev/zero of=/dev/null bs=1M count=50";
    let script = format!("cd $PBS_O_WORKDIR; pbsdsh -u {write}; echo > wide.began; {UNTIL_GATE}");
    pbs.apply("wide", json!({"script": script, "resources": {"nodes": 2}}));
    pbs.await_file("wide.began");
    let [_, orphan] = ["deleted", "orphan"].map(|name| {
        let script = format!("echo $$ > $PBS_O_WORKDIR/{name}.pid; exec sleep 600");
        pbs.apply(name, json!({"script": script}));
        pbs.await_file(&format!("{name}.pid"))
    });

    let again = pbs.qsub("-N again -l nodes=n1", &format!("echo >> again.starts; {UNTIL_GATE}"));
    let purged = pbs.qsub("-N purged -l nodes=n2", "echo $$ > purged.pid; exec sleep 600");
    pbs.await_file("again.starts");
    let purged_pid = pbs.await_file("purged.pid");

    database.crash();
    pbs.take_down("n2");
    pbs.sh(&format!("qrerun {again}; qdel -p {purged}"));
    pbs.until("wc -l < again.starts", "2");
    pbs.bring_back("n2");
    await_gone(&purged_pid);
    pbs.refuses("kube-pbs report", 198, "the accounting database cannot be used");
    assert_eq!(report(&pbs, "--jobs --kept").len(), 2);
    let script = "echo >> $PBS_O_WORKDIR/starts; sleep 0.05; test $PBS_ARRAYID != 7";
    let sweep = pbs.qsub(&format!("-N sweep {QUIET} -t 1-150%3"), script);
    let cancelled = pbs.qsub("-N cancelled -l nodes=99 -t 1-1200", "true");
    pbs.sh(&format!("qdel '{cancelled}[]'"));
    pbs.apply("refused", json!({"script": "true", "jobName": "nul\0"}));
    pbs.apply("unstarted", json!({"script": "true", "resources": {"nodes": 99}}));
    pbs.await_phase("refused", "Failed");
    pbs.await_phase("unstarted", "Queued");
    pbs.sh("kubectl delete pbsjob deleted unstarted");
    pbs.until(&format!("cat {OUTBOXES}/*.records"), "unstarted");

    for (round, service) in (1..).zip(["operator", "n1", "n2"]) {
        pbs.await_lines("starts", round * 30);
        pbs.restart(service);
    }
    pbs.open_gate();
    let wide = pbs.await_phase("wide", "Succeeded")["id"].take();
    pbs.await_state(&format!("{sweep}[]"), 'C');
    pbs.await_state(&again, 'C');
    // From here on, only the nodes' disks know of any job.
    pbs.take_down("operator");
    pbs.sh("kubectl delete pbsjobs --all --all-namespaces");
    pbs.bring_back("operator");
    await_gone(&orphan);
    pbs.until(&format!("find {OUTBOXES} -name '*.ticket' | wc -l | sed s/^0/none/"), "none");
    pbs.sh("for node in n1 n2; do cp -r $KUBE_PBS_SANDBOX/$node/accounting $node.copy; done");

    let is_stored_once = || {
        pbs.until(&format!("find {OUTBOXES} -type f | wc -l | sed s/^0/none/"), "none");
        database.await_rows(
            "SELECT left(job_name, 3), reason, exit_status, count(*), count(DISTINCT element)
             FROM pbs_records GROUP BY 1, 2, 3 ORDER BY 1, 2",
            "aga|Completed|0|1|0\naga|Preempted|271|1|0\n\
             can|Cancelled||1200|1200\ndel|Cancelled|271|1|0\near|NonZeroExit|3|1|0\n\
             nul|Refused||1|0\norp|Cancelled|271|1|0\npur|Cancelled||1|0\n\
             swe|Completed|0|149|149\n\
             swe|NonZeroExit|1|1|1\nuns|Cancelled||1|0\nwid|Completed|0|1|0",
        );
        let megabytes = "SELECT nodes, div(bytes_written, 50 << 20) FROM pbs_records";
        database.await_rows(&format!("{megabytes} WHERE job_name = 'wide'"), "2|2");
    };
    database.resume();
    is_stored_once();
    // As if each node had died before it heard that its records were stored.
    for node in ["n1", "n2"] {
        pbs.sh(&format!("cp {node}.copy/*.records $KUBE_PBS_SANDBOX/{node}/accounting"));
        pbs.restart(node);
    }
    is_stored_once();

    let all = report(&pbs, "").pop().unwrap();
    assert_eq!([&all["jobs"], &all["failed"], &all["cancelled"]], [1358, 3, 1204]);
    assert_eq!(all["requeues"], 1);
    assert_eq!(pbs.sh("kube-pbs report --format torque | grep -c ';E;'"), "156");
    for (job, part) in [
        (early.clone(), "Resource_List.walltime = 00:10:00"),
        (wide.as_str().unwrap().to_owned(), "Job_Name = wide"),
        (format!("{sweep}[7]"), "exit_status = 1"),
        (format!("{sweep}[]"), "149 elements succeeded, 1 failed"),
    ] {
        assert_has(&pbs.await_state(&job, 'C'), part);
    }
    pbs.refuses(&format!("qstat -f '{sweep}[151]'"), 153, "Unknown Job Id");
    assert_has(&pbs.sh(&format!("tracejob {early}")), "account=lab jobname=early");

    let script = format!("kube-pbs report --by user; qstat -f {early} {}", wide.as_str().unwrap());
    let seen = as_mere_user(&pbs, &script);
    assert!(seen.contains(" 1353 ") && !seen.contains("guest"), "{seen}");
    assert!(seen.contains("Job_Name = early") && seen.contains("Unknown Job Id"), "{seen}");
}
