//! What released versions have stored, and what their supervisors say, is still read whole.

use std::{fs, path::PathBuf};

use pbs_crds::{PbsJob, PbsNode, PbsQueue, PbsServer};
use pbs_supervisor::{Command, record};
use pbs_syntax::RunState;
use serde_json::{Value, from_value, json, to_value};

use crate::harness::Sandbox;

fn path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/stored/0.1", name].iter().collect()
}

fn values(name: &str) -> Vec<Value> {
    let text = fs::read(path(name)).unwrap();
    serde_json::Deserializer::from_slice(&text).into_iter().map(Result::unwrap).collect()
}

/// `new` may have more fields, but must have each of `old`'s, with the same value.
#[track_caller]
fn assert_keeps(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().for_each(|(key, old)| {
            assert_keeps(old, new.get(key).unwrap_or(&Value::Null), &format!("{place}.{key}"))
        }),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_keeps(old, new, place))
        }
        // A resource may be written as a number, and is held as text.
        (Value::Number(old), Value::String(new)) => assert_eq!(old.to_string(), *new, "{place}"),
        _ => assert_eq!(old, new, "{place}"),
    }
}

fn objects() -> impl Iterator<Item = (String, Value)> {
    let names = fs::read_dir(path("")).unwrap().map(|entry| entry.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap());
    names.filter(|name| name.ends_with(".json") && name != "ledger.json").map(|name| {
        let object = values(&name).remove(0);
        (name, object)
    })
}

#[test]
fn objects_load_whole() {
    let mut count = 0;
    for (name, old) in objects() {
        let new = match old["kind"].as_str().unwrap() {
            "PbsJob" => from_value::<PbsJob>(old.clone()).and_then(to_value),
            "PbsNode" => from_value::<PbsNode>(old.clone()).and_then(to_value),
            "PbsQueue" => from_value::<PbsQueue>(old.clone()).and_then(to_value),
            _ => from_value::<PbsServer>(old.clone()).and_then(to_value),
        };
        assert_keeps(&old, &new.unwrap(), &name);
        count += 1;
    }
    assert_eq!(count, 13);
}

#[test]
fn records_load_whole() {
    for name in ["record-running", "record-ended"] {
        let (directory, lines) = (tempfile::tempdir().unwrap(), values(name));
        fs::copy(path(name), directory.path().join("record")).unwrap();
        let (header, state) = record::read(directory.path()).unwrap().unwrap();
        assert_keeps(&lines[0], &to_value(header).unwrap(), name);
        assert_keeps(lines.last().unwrap(), &to_value(state).unwrap(), name);
    }
}

/// Such a supervisor skips the lines and fields that it does not know.
#[test]
fn an_agent_and_a_released_supervisor_understand_each_other() {
    for said in values("from-supervisor") {
        let state: RunState = from_value(said.clone()).unwrap();
        assert!(matches!(
            state,
            RunState::Running { course: 0, is_suspended: false, .. } | RunState::Ended(_)
        ));
        assert_keeps(&said, &to_value(state).unwrap(), "from-supervisor");
    }
    for told in values("to-supervisor") {
        let command = from_value::<Command>(told.clone()).and_then(to_value);
        assert_keeps(&told, &command.unwrap(), "to-supervisor");
    }
}

#[test]
fn the_schemas_take_the_objects_and_the_operator_the_ledger() {
    let pbs = Sandbox::start();
    let mut ledger = values("ledger.json").remove(0);
    ledger["metadata"] = json!({"name": "kube-pbs-ledger", "namespace": "kube-pbs"});
    pbs.write("ledger", ledger.to_string());
    // Nodes that remember this cluster's own ledger would take the older one for a restore.
    let services = ["operator", "n1", "n2"];
    services.iter().for_each(|service| pbs.take_down(service));
    pbs.sh("kubectl replace -f ledger; rm -f $KUBE_PBS_SANDBOX/n?/milestone");
    services.iter().for_each(|service| pbs.bring_back(service));
    assert_eq!(pbs.qsub("", "true"), ledger["data"]["nextJobNumber"]);
    let now = pbs.sh("kubectl get configmap -n kube-pbs kube-pbs-ledger -o jsonpath={.data}");
    let mut lasting = ledger["data"].take();
    lasting.as_object_mut().unwrap().retain(|key, _| key.contains('.'));
    assert_keeps(&lasting, &serde_json::from_str(&now).unwrap(), "ledger");

    // Many may read ConfigMaps, and the key gives every job's secret.
    let key = pbs.sh(
        "kubectl get secret -n kube-pbs kube-pbs-signing-key -o jsonpath={.data.key} | base64 -d",
    );
    assert!(!pbs.sh("kubectl get configmaps -A -o json").contains(&key), "{key}");

    pbs.apply("stand-in", json!({"script": "true"}));
    pbs.await_phase("stand-in", "Succeeded");
    // Under the policy, only the operator may write a status.
    pbs.sh("kubectl delete validatingadmissionpolicybinding kube-pbs");
    pbs.until("kubectl patch pbsjob stand-in --subresource=status --dry-run=server --type=merge -p '{\"status\": {\"comment\": \"x\"}}'", "patched");
    for (name, old) in objects() {
        let (kind, mut object) = (old["kind"].as_str().unwrap(), old.clone());
        object["metadata"] = json!({"name": if kind == "PbsServer" { "pbs" } else { "stored" }});
        pbs.write("object", object.to_string());
        let verb = if kind == "PbsServer" { "replace" } else { "create" };
        let taken =
            pbs.sh(&format!("kubectl {verb} --dry-run=server -o jsonpath={{.spec}} -f object"));
        assert_keeps(&old["spec"], &serde_json::from_str(&taken).unwrap(), &name);

        let present = match kind {
            "PbsJob" => "stand-in",
            "PbsQueue" => "batch",
            _ => old["metadata"]["name"].as_str().unwrap(),
        };
        pbs.write(
            "patch",
            json!([{"op": "add", "path": "/status", "value": old["status"]}]).to_string(),
        );
        let taken = pbs.sh(&format!(
            "kubectl patch {kind} {present} --subresource=status --dry-run=server --type=json --patch-file=patch -o jsonpath={{.status}}"
        ));
        assert_keeps(&old["status"], &serde_json::from_str(&taken).unwrap(), &name);
    }
}
