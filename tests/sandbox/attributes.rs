//! The effect of the settings and `qsub` options that belong to no larger subject.

use serde_json::{Value, json};

use crate::harness::{Sandbox, UNTIL_GATE, assert_has, eventually};

#[test]
fn the_servers_settings_name_limit_and_list_jobs() {
    let pbs = Sandbox::start();
    let settings = json!({
        "serverName": "head.lab", "nextJobNumber": 5000, "maxJobArraySize": 7, "maxSlotLimit": 2,
        "maxGroupQueuable": 8, "policy": {"accounts": {"lab": {"maxQueuable": 1}}},
    });
    pbs.patch("pbsserver/pbs", settings);
    pbs.write("job", "true");
    assert_eq!(pbs.sh("qsub -h -A lab job"), "5000.head.lab");
    pbs.refuses("qsub -A lab job", 228, "the server holds at most 1 of account lab");
    pbs.refuses("qsub -t 1-8 job", 235, "Requested array size too large, limit is 7");
    pbs.refuses("qsub -t 1-7%3 job", 235, "Requested slot limit invalid, limit is 2");

    // The nodes have room for all seven.
    let array = pbs.qsub("-t 1-7", UNTIL_GATE);
    pbs.until("qstat -t | awk 'NR > 2 { printf $5 }'", "HRRQQQQQ");
    pbs.refuses("qsub job", 228, "the server holds at most 8 of group");
    pbs.open_gate();
    pbs.await_state(&array, 'C');

    let id = format!("{array}[].head.lab");
    assert_has(&pbs.sh("qstat"), &id);
    pbs.patch("pbsserver/pbs", json!({"keepCompleted": 0}));
    eventually(|| match pbs.sh("qstat") {
        table if table.contains(&id) => Err(table),
        _ => Ok(()),
    });
    pbs.await_state(&array, 'C');
    pbs.patch("pbsqueue/batch", json!({"keepCompleted": 3600}));
    assert_has(&pbs.sh("qstat"), &id);

    pbs.patch("pbsqueue/batch", json!({"disallowedTypes": ["job_array", "nonrerunable"]}));
    pbs.refuses("qsub -t 1-2 job", 230, "queue batch does not allow job arrays");
    pbs.refuses("qsub -r n job", 230, "queue batch does not allow nonrerunable jobs");
    pbs.sh("qsub -h job");
}

#[test]
fn a_job_gets_its_arguments_warnings_and_switch_and_can_be_replayed() {
    let pbs = Sandbox::with_options(&["--nodes=3"]);
    pbs.sh("kubectl label node n1 rack=a; kubectl label node n2 n3 rack=b");
    // A trace counts whole seconds, and a job of none is dropped from it.
    let job = pbs.qsub(
        r#"-l nodes=2:ppn=2 -F "one 'two words'" -i 5 -R oe -T site -X"#,
        r#"printf '[%s]' "$@" > arguments; sleep 2"#,
    );
    let shown = pbs.await_state(&job, 'C');
    assert_eq!(pbs.read("arguments"), "[one][two words]");
    for part in [
        "-i 5: elements that wait take no room, so all are shown",
        "-R oe: output files are not removed",
        "-T site: the usual prologue and epilogue run, not prologue.site",
        "-X: X11 is not forwarded",
        "exec_host = n1/0-1+n2/0-1",
    ] {
        assert_has(&shown, part);
    }

    pbs.sh("kube-pbs report --format swf > jobs.swf");
    let replay = pbs.sh("kube-pbs simulate jobs.swf --cores 8 --json");
    let replay: Value = serde_json::from_str(&replay).unwrap();
    assert_eq!(
        json!([replay["jobs"], replay["dropped"], replay["utilization"]]),
        json!([1, 0, 0.5])
    );

    pbs.patch("pbsserver/pbs", json!({"policy": {"switchLabel": "rack"}}));
    // No status tells whether the operator has seen a Node's labels.
    eventually(|| match pbs.await_state(&pbs.qsub("-l nodes=2", "true"), 'C') {
        shown if shown.contains("exec_host = n2/0+n3/0") => Ok(()),
        shown => Err(shown),
    });
}
