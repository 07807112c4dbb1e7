//! Installs kube-pbs with its operator and agents as plain processes, doing the kubelets' part.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::Command,
};

use anyhow::Result;
use pbs_protocol::{AGENT_ACCOUNT, CA_CONFIG_MAP, GRPC_PORT, OPERATOR_NAME};
use serde_json::json;
use uuid::Uuid;

use crate::{
    Layout, NAMESPACE, Settings, control_plane::ControlPlane, network::relay, output,
    processes::Processes,
};

/// A free port on a loopback address of the sandbox's own, where nothing else will take a port.
pub fn free_address() -> Result<SocketAddr> {
    let [a, b, c, ..] = Uuid::new_v4().into_bytes();
    Ok(TcpListener::bind((Ipv4Addr::new(127, a.max(1), b, c.clamp(1, 254)), 0))?.local_addr()?)
}

pub fn install(
    layout: &Layout,
    cluster: &ControlPlane,
    nodes: &[String],
    &Settings { cores, operators, .. }: &Settings,
    owner: &str,
    processes: &mut Processes,
) -> Result<()> {
    // All of the chart but its pods.
    let render = |templates: &[&str]| {
        let shown = templates.iter().map(|name| format!("--show-only=templates/{name}.yaml"));
        output(cluster.helm("template").args(["--namespace", NAMESPACE]).args(shown), "")
    };
    let object = |kind, name: &str| {
        let labels = (kind == "Node").then(|| json!({"kubernetes.io/hostname": name}));
        let metadata = json!({"name": name, "labels": labels});
        format!("---\n{}\n", json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}))
    };
    let mut manifests = object("Namespace", NAMESPACE);
    for definition in pbs_crds::definitions() {
        manifests += &format!("---\n{definition}\n");
    }
    manifests.extend(nodes.iter().map(|node| object("Node", node)));
    cluster.apply(&format!(
        "# As YAML, not JSON.\n{manifests}{}",
        render(&["policy", "rbac", "roles"])?
    ))?;
    let settings = render(&["settings"])?;
    processes.wait_for("the resource definitions", || cluster.apply(&settings))?;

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
    let cut = |name: &str| layout.private(&format!("{name}.cut"));
    let (operator_token, mut replicas) = (token("kube-pbs-operator", &[])?, Vec::new());
    for number in 1..=operators {
        let name = if number == 1 { "operator".to_owned() } else { format!("operator{number}") };
        let server = match operators {
            1 => cluster.address,
            _ => relay((cluster.address.ip(), 0), vec![cluster.address], cut(&name))?,
        };
        let kubeconfig = layout.private(&format!("{name}.kubeconfig"));
        fs::write(&kubeconfig, cluster.kubeconfig_with(operator_token.trim(), server)?)?;
        let (mut operator, address) = (own_program("operator"), free_address()?.ip());
        operator
            .args([
                "--namespace",
                NAMESPACE,
                "--identity",
                &name,
                "--address",
                &address.to_string(),
            ])
            .env("KUBECONFIG", kubeconfig)
            .envs(std::env::vars_os().filter(|(name, _)| {
                name == pbs_protocol::DATABASE_URL_VARIABLE
                    || name == pbs_protocol::DATABASE_CA_VARIABLE
            }));
        processes.start(layout, &name, operator)?;
        replicas.push(SocketAddr::new(address, GRPC_PORT));
    }
    let read_authority = [
        "get",
        "configmap",
        CA_CONFIG_MAP,
        "--namespace",
        NAMESPACE,
        r"--output=jsonpath={.data.ca\.crt}",
    ];
    let authority = processes.wait_for("the operator", || cluster.kubectl(&read_authority, ""))?;
    fs::write(layout.private("ca.crt"), authority)?;

    for (position, node) in nodes.iter().enumerate() {
        let token_file = layout.private(&format!("{node}.token"));
        let bound =
            ["--audience", OPERATOR_NAME, "--bound-object-kind=Node", "--bound-object-name", node];
        fs::write(&token_file, token(AGENT_ACCOUNT, &bound)?)?;
        let address = match replicas[..] {
            [only] => only.ip(),
            _ => relay((free_address()?.ip(), GRPC_PORT), replicas.clone(), cut(node))?.ip(),
        };
        let mut agent = own_program("agent");
        agent.args([
            "--operator",
            &address.to_string(),
            "--share",
            &format!("{position}/{}:{cores}", nodes.len()),
        ]);
        agent.args(["--guest-account", owner, "--cgroup", &layout.cgroup(node)]);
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
    Ok(())
}
