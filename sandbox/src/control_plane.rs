//! A real etcd and kube-apiserver, which only whoever started them can use.

use std::{
    collections::BTreeMap,
    fs,
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use include_dir::{Dir, include_dir};
use k8s_openapi::ByteString;
use rcgen::{CertificateParams, KeyPair};
use serde_json::json;
use uuid::Uuid;

use crate::{Layout, output, processes::Processes, programs::Programs};

static CHART: Dir = include_dir!("$CARGO_MANIFEST_DIR/../charts/kube-pbs");

// etcd has no authentication here, so it listens only on sockets in the private directory.
// It wants their names to look like a host and a port.
const ETCD_URL: &str = "unix://etcd:0";
const ETCD_PEER_URL: &str = "unix://etcd-peer:0";

pub struct ControlPlane {
    layout: Layout,
    pub address: SocketAddr,
    /// By user name.
    tokens: BTreeMap<String, String>,
}

impl ControlPlane {
    /// Also lays out the chart, with values that make `owner` the manager.
    pub fn start(
        layout: &Layout,
        address: SocketAddr,
        nodes: &[String],
        owner: &str,
        programs: &Programs,
        processes: &mut Processes,
    ) -> Result<Self> {
        CHART
            .extract(fs::create_dir(layout.private("chart")).map(|()| layout.private("chart"))?)?;
        // Plain nodes have all their files in common, and those with kubelets only this directory.
        let shared = if address.ip().is_loopback() { "/".into() } else { std::env::current_dir()? };
        let values = json!({"server": {"submitHosts": [nodes[0]], "managers": [owner], "systemUsers": [owner], "sharedPaths": [shared]}});
        fs::write(layout.private("values.json"), values.to_string())?;

        let kubelets = nodes.iter().map(|node| (format!("system:node:{node}"), "system:nodes"));
        let users: Vec<_> = kubelets
            .chain([("admin".into(), "system:masters"), ("system:kube-proxy".into(), "proxies")])
            .collect();
        let tokens: BTreeMap<_, _> =
            users.iter().map(|(user, _)| (user.clone(), Uuid::new_v4().to_string())).collect();
        let table: String = users
            .iter()
            .map(|(user, group)| format!("{},{user},{user},{group}\n", tokens[user]))
            .collect();
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        fs::write(layout.private("tokens.csv"), table)?;
        fs::write(layout.private("accounts.key"), key.serialize_pem())?;
        fs::write(layout.private("accounts.pub"), key.public_key_pem())?;
        // A certificate that is its own authority: kubelets know the API server by it, and the
        // API server takes it, or any that it signs, from clients.
        let mut client = CertificateParams::default();
        client.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        fs::write(layout.private("apiserver-client.crt"), client.self_signed(&key)?.pem())?;

        let service = |program: &Path| {
            let mut command = Command::new(program);
            command.current_dir(layout.private("")).env_clear();
            command
        };
        // It cannot start where a crash has left its sockets.
        let mut etcd = service(Path::new("/bin/sh"));
        etcd.args(["-c", r#"rm -f etcd:0 etcd-peer:0; exec "$0" "$@""#]).arg(programs.path("etcd"));
        etcd.args(["--data-dir=etcd", "--heartbeat-interval=50", "--election-timeout=250"]);
        etcd.args(["--listen-client-urls", ETCD_URL, "--advertise-client-urls", ETCD_URL]);
        etcd.args([
            "--listen-peer-urls",
            ETCD_PEER_URL,
            "--initial-advertise-peer-urls",
            ETCD_PEER_URL,
        ]);
        etcd.arg(format!("--initial-cluster=default={ETCD_PEER_URL}"));
        processes.start(layout, "etcd", etcd)?;
        processes.wait_for("etcd", || Ok(fs::metadata(layout.private("etcd:0"))?))?;

        let (ip, port) = (address.ip().to_string(), address.port().to_string());
        let mut server = service(programs.path("kube-apiserver"));
        server.args([
            "--etcd-servers",
            ETCD_URL,
            "--bind-address",
            &ip,
            "--advertise-address",
            &ip,
            "--secure-port",
            &port,
        ]);
        server.args([
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--client-ca-file=apiserver-client.crt",
            "--anonymous-auth=false",
            "--authorization-mode=Node,RBAC",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--allow-privileged",
            "--kubelet-client-certificate=apiserver-client.crt",
            "--kubelet-client-key=accounts.key",
            "--kubelet-preferred-address-types=InternalIP",
        ]);
        // A loopback address cannot be the endpoint of the `kubernetes` Service.
        server.args(address.ip().is_loopback().then_some("--endpoint-reconciler-type=none"));
        // It shares its cores with the jobs, so it trades memory for time spent collecting garbage.
        server.env("GOGC", "400").env("GOMEMLIMIT", "8GiB");
        processes.start(layout, "kube-apiserver", server)?;

        let this = Self { layout: layout.clone(), address, tokens };
        processes.wait_for("the API server", || {
            TcpStream::connect(address)?;
            fs::write(layout.private("admin.kubeconfig"), this.kubeconfig_of("admin")?)?;
            this.kubectl(&["get", "--raw=/readyz"], "")
        })?;
        Ok(this)
    }

    pub fn kubeconfig_of(&self, user: &str) -> Result<String> {
        self.kubeconfig_with(&self.tokens[user], self.address)
    }

    pub fn kubeconfig_with(&self, token: &str, server: SocketAddr) -> Result<String> {
        let authority = ByteString(fs::read(self.layout.private("apiserver.crt"))?);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": {"server": format!("https://{server}"), "certificate-authority-data": authority}}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        });
        Ok(config.to_string())
    }

    /// What makes `kubectl` and `helm` use the sandbox, and leave nothing in the user's home.
    pub fn client_environment(&self) -> [(&'static str, PathBuf); 2] {
        [
            ("KUBECONFIG", self.layout.private("admin.kubeconfig")),
            ("KUBECACHEDIR", self.layout.private("cache")),
        ]
    }

    fn client(&self, name: &str) -> Command {
        let mut command = Command::new(self.layout.bin().join(name));
        command.envs(self.client_environment());
        command
    }

    /// `helm ACTION` for the chart with the sandbox's values.
    pub fn helm(&self, action: &str) -> Command {
        let mut helm = self.client("helm");
        helm.args([action, "kube-pbs"])
            .arg(self.layout.private("chart"))
            .arg("--values")
            .arg(self.layout.private("values.json"));
        helm
    }

    pub fn kubectl(&self, args: &[&str], input: &str) -> Result<String> {
        output(self.client("kubectl").args(args), input)
    }

    pub fn apply(&self, manifests: &str) -> Result<()> {
        self.kubectl(&["apply", "--server-side", "--validate=false", "--filename=-"], manifests)
            .map(drop)
    }
}
