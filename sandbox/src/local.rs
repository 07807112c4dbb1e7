//! Installs kube-pbs with its operator and agents as plain processes, doing the kubelets' part.

use std::{fs, net::TcpStream, process::Command};

use anyhow::{Result, ensure};
use pbs_protocol::{AGENT_ACCOUNT, CA_CONFIG_MAP, OPERATOR_NAME};
use serde_json::json;

use crate::{
    Layout, NAMESPACE,
    control_plane::{ControlPlane, free_address},
    processes::Processes,
};

const MANIFESTS: [&str; 6] = [
    include_str!("../../crds/policy.yaml"),
    include_str!("../../crds/pbsjobs.yaml"),
    include_str!("../../crds/pbsnodes.yaml"),
    include_str!("../../crds/pbsqueues.yaml"),
    include_str!("../../crds/pbsservers.yaml"),
    include_str!("rbac.yaml"),
];

pub fn install(
    layout: &Layout,
    cluster: &ControlPlane,
    nodes: &[String],
    cores: u16,
    processes: &mut Processes,
) -> Result<()> {
    let owner = Command::new("id").arg("-un").output()?;
    ensure!(
        owner.status.success(),
        "jobs run as a Unix user, and this uid has no name; run the sandbox as a user that `id -un` knows"
    );
    let owner = String::from_utf8(owner.stdout)?.trim().to_owned();

    cluster.apply(&MANIFESTS.join("---\n"))?;
    let object = |version, kind, name: &str, spec| {
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
            .to_string()
    };
    let settings = json!({"defaultQueue": "batch", "submitHosts": [nodes[0]], "managers": [owner], "systemUsers": [owner]});
    let mut objects = vec![
        object("kube-pbs.io/v1alpha1", "PbsServer", "pbs", settings),
        object("kube-pbs.io/v1alpha1", "PbsQueue", "batch", json!({})),
    ];
    objects.extend(nodes.iter().map(|node| object("v1", "Node", node, json!({}))));
    processes.wait_for("the resource definitions", || cluster.apply(&objects.concat()))?;

    let token = |account, more: &[&str]| {
        cluster.kubectl(
            &[&["create", "token", account, "--namespace", NAMESPACE, "--duration=8760h"], more]
                .concat(),
            "",
        )
    };
    let own_program = |role| {
        let mut command = Command::new(layout.bin().join("kube-pbs"));
        command.arg(role).env_clear().current_dir("/");
        command
    };
    let address = free_address()?;
    let mut operator = own_program("operator");
    operator.args([
        "--namespace",
        NAMESPACE,
        "--identity",
        "sandbox",
        "--listen",
        &address.to_string(),
    ]);
    operator.env(
        "KUBECONFIG",
        cluster.write_kubeconfig("operator", token("kube-pbs-operator", &[])?.trim())?,
    );
    processes.start(layout, "operator", operator)?;
    let read_authority = [
        "get",
        "configmap",
        CA_CONFIG_MAP,
        "--namespace",
        NAMESPACE,
        r"--output=jsonpath={.data.ca\.crt}",
    ];
    processes.wait_for("the operator", || Ok(TcpStream::connect(address)?))?;
    fs::write(layout.private("ca.crt"), cluster.kubectl(&read_authority, "")?)?;

    for (position, node) in nodes.iter().enumerate() {
        let token_file = layout.private(&format!("{node}.token"));
        let bound =
            ["--audience", OPERATOR_NAME, "--bound-object-kind=Node", "--bound-object-name", node];
        fs::write(&token_file, token(AGENT_ACCOUNT, &bound)?)?;
        let mut agent = own_program("agent");
        agent.args([
            "--operator",
            &format!("https://{address}"),
            "--share",
            &format!("{position}/{}:{cores}", nodes.len()),
        ]);
        agent.args(["--guest-account", &owner, "--cgroup", &layout.cgroup(node)]);
        agent.arg("--ca-file").arg(layout.private("ca.crt")).arg("--token-file").arg(token_file);
        agent
            .arg("--state-dir")
            .arg(layout.node(node))
            .arg("--socket")
            .arg(layout.socket(node))
            .arg("--commands-dir")
            .arg(layout.bin());
        processes.start(layout, node, agent)?;
    }
    processes.wait_for("the nodes", || {
        let states = cluster.kubectl(
            &[
                "get",
                "pbsnodes,pbsservers",
                "--output=jsonpath={.items[*].status.conditions[0].status}",
            ],
            "",
        )?;
        ensure!(states.matches("True").count() > nodes.len(), "not all are ready");
        Ok(())
    })
}
