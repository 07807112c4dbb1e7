//! The metrics of a live operator, and the chart's alerts and Grafana dashboard, as `promtool` sees them.

use std::{fs, process::Command};

use pbs_sandbox::Unpacked;
use serde_json::{Value, json};

use crate::{
    browser::request,
    harness::{Sandbox, UNTIL_GATE, eventually, run},
};

#[track_caller]
fn promtool(pbs: &Sandbox, arguments: &str) {
    let mut command = Command::new("sh");
    if which::which("promtool").is_err() {
        command.envs(Unpacked::get("prometheus", &["prometheus"]).unwrap().environment());
    }
    let ran =
        run(command.args(["-c", &format!("promtool {arguments}")]).current_dir(&pbs.directory));
    assert_eq!(ran.code, 0, "promtool {arguments}\n{}\n{}", ran.stdout, ran.stderr);
}

/// Waits until the metrics have each of these at the start of a line.
#[track_caller]
fn scrape(pbs: &Sandbox, lines: &[&str]) -> String {
    let address = pbs.sh(
        r"tr '\0' '\n' < /proc/$(cat $KUBE_PBS_SANDBOX/private/operator.pid)/cmdline | grep ^127\\.",
    );
    let address = format!("{address}:{}", pbs_protocol::TUNNEL_PORT);
    eventually(|| {
        let response = request(pbs, &address, "GET /metrics", &address);
        let (_, metrics) = response.split_once("\r\n\r\n").unwrap();
        match lines.iter().find(|line| !metrics.contains(&format!("\nkube_pbs_{line}"))) {
            Some(missing) => Err(format!("{missing} is not in:\n{metrics}")),
            None => Ok(format!("{metrics}\n")),
        }
    })
}

#[test]
fn promtool_accepts_the_metrics_and_the_alerts() {
    let pbs = Sandbox::start();
    pbs.await_state(&pbs.qsub("-N hush", "exit 3"), 'C');
    pbs.qsub("-N hush -l nodes=n1:ppn=3", UNTIL_GATE);
    pbs.qsub("-N hush -l nodes=99", "true");
    let metrics = scrape(
        &pbs,
        &[
            r#"queue_jobs{queue="batch",state="running"} 1"#,
            r#"queue_used_cores{queue="batch"} 3"#,
            r#"waiting_jobs{queue="batch",reason="NeverFits"} 1"#,
            r#"waiting_smallest_cores{queue="batch",reason="NeverFits"} 99"#,
            r#"runs_ended_total{queue="batch",reason="NonZeroExit"} 1"#,
            r#"wait_seconds_count{queue="batch"} 2"#,
            "launch_seconds_count 2",
            "idle_cores 5",
            r#"node_up{node="n2"} 1"#,
            r#"node_used_cores{node="n1"} 3"#,
            r#"node_load1{node="n2"} "#,
            r#"node_scratch_used_ratio{node="n2"} 0."#,
        ],
    );
    assert!(!metrics.contains("hush") && !metrics.contains(&format!("\"{}\"", pbs.sh("id -un"))));
    pbs.write("metrics", metrics);
    promtool(&pbs, "check metrics < metrics");

    pbs.take_down("n2");
    let metrics = scrape(&pbs, &[r#"node_up{node="n2"} 0"#, "idle_cores 1"]);
    assert!(!metrics.contains(r#"node_load1{node="n2"}"#), "a dead node has readings");

    let chart = pbs.sh(
        "helm template kube-pbs $REPO/charts/kube-pbs \
         --set monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.grafanaDashboard=true",
    );
    let objects: Vec<Value> = serde_saphyr::from_multiple(&chart).unwrap();
    let find = |kind: &str, name: &str| {
        let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
        objects.iter().find(is_it).unwrap()
    };
    let service = find("Service", "kube-pbs-operator");
    let monitor = &find("ServiceMonitor", "kube-pbs")["spec"];
    assert_eq!(monitor["selector"]["matchLabels"], service["metadata"]["labels"]);
    let port = json!({"name": monitor["endpoints"][0]["port"], "port": pbs_protocol::TUNNEL_PORT});
    assert!(service["spec"]["ports"].as_array().unwrap().contains(&port));

    pbs.write("rules.json", find("PrometheusRule", "kube-pbs")["spec"].to_string());
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/monitoring/alerts.yaml");
    pbs.write("cases.yaml", fs::read(cases).unwrap());
    promtool(&pbs, "test rules cases.yaml");

    // As recording rules, the panels' queries are parsed and type-checked.
    let grafana = find("ConfigMap", "kube-pbs-grafana")["data"]["kube-pbs.json"].as_str().unwrap();
    let grafana: Value = serde_json::from_str(&grafana.replace("$__rate_interval", "5m")).unwrap();
    let panels = grafana["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).enumerate();
    let rules =
        queries.map(|(at, query)| json!({"record": format!("q{at}"), "expr": query["expr"]}));
    let group = json!({"name": "panels", "rules": rules.collect::<Vec<_>>()});
    pbs.write("panels.json", json!({"groups": [group]}).to_string());
    promtool(&pbs, "check rules panels.json");
}
