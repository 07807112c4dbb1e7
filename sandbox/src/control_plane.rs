//! A real etcd and kube-apiserver, which only whoever started them can use.

use std::{
    fs,
    io::Write,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};
use rcgen::KeyPair;
use serde_json::json;
use uuid::Uuid;

use crate::{Layout, processes::Processes, programs::Programs};

// etcd has no authentication here, so it listens only on sockets in the private directory.
// It wants their names to look like a host and a port.
const ETCD_URL: &str = "unix://etcd:0";
const ETCD_PEER_URL: &str = "unix://etcd-peer:0";

pub struct ControlPlane {
    layout: Layout,
    address: SocketAddr,
}

/// A free port on a loopback address of its own, so that nothing else takes the port before it is used.
pub fn free_address() -> Result<SocketAddr> {
    let [a, b, c, ..] = Uuid::new_v4().into_bytes();
    Ok(TcpListener::bind((Ipv4Addr::new(127, a.max(1), b, c.clamp(1, 254)), 0))?.local_addr()?)
}

impl ControlPlane {
    pub fn start(layout: &Layout, programs: &Programs, processes: &mut Processes) -> Result<Self> {
        let this = Self { layout: layout.clone(), address: free_address()? };
        let (key, token) = (KeyPair::generate()?, Uuid::new_v4().to_string());
        fs::write(layout.private("accounts.key"), key.serialize_pem())?;
        fs::write(layout.private("accounts.pub"), key.public_key_pem())?;
        fs::write(layout.private("tokens.csv"), format!("{token},admin,admin,system:masters\n"))?;
        this.write_kubeconfig("admin", &token)?;

        let service = |name| {
            let mut command = Command::new(programs.path(name));
            command.current_dir(layout.private("")).env_clear();
            command
        };
        let mut etcd = service("etcd");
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

        let (ip, port) = (this.address.ip().to_string(), this.address.port().to_string());
        let mut server = service("kube-apiserver");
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
            "--anonymous-auth=false",
            "--authorization-mode=Node,RBAC",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
        ]);
        // It shares its cores with the jobs, so it trades memory for time spent collecting garbage.
        server.env("GOGC", "400");
        processes.start(layout, "kube-apiserver", server)?;
        processes.wait_for("the API server", || {
            TcpStream::connect(this.address)?;
            this.kubectl(&["get", "--raw=/readyz"], "")
        })?;
        Ok(this)
    }

    pub fn write_kubeconfig(&self, name: &str, token: &str) -> Result<PathBuf> {
        let cluster = json!({"server": format!("https://{}", self.address), "certificate-authority": self.layout.private("apiserver.crt")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": name}}],
        });
        let path = self.layout.private(&format!("{name}.kubeconfig"));
        fs::write(&path, config.to_string())?;
        Ok(path)
    }

    /// What makes `kubectl` and `helm` use the sandbox, and leave nothing in the user's home.
    pub fn client_environment(&self) -> [(&'static str, PathBuf); 2] {
        [
            ("KUBECONFIG", self.layout.private("admin.kubeconfig")),
            ("KUBECACHEDIR", self.layout.private("cache")),
        ]
    }

    pub fn kubectl(&self, args: &[&str], input: &str) -> Result<String> {
        let mut command = Command::new(self.layout.bin().join("kubectl"));
        command
            .args(args)
            .envs(self.client_environment())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn()?;
        // If kubectl fails before it reads, its own message is the one to show.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        let output = child.wait_with_output()?;
        ensure!(
            output.status.success(),
            "kubectl {}: {}",
            args.join(" "),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn apply(&self, manifests: &str) -> Result<()> {
        self.kubectl(&["apply", "--server-side", "--validate=false", "--filename=-"], manifests)
            .map(drop)
    }
}
