//! Nodes with real kubelets and containerd, each in namespaces of its own or in a virtual machine,
//! on a bridge in the sandbox's own network. kube-pbs gets there as on any cluster: by Helm.

use std::{
    fs::{self, Permissions},
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    Layout, NAMESPACE,
    control_plane::ControlPlane,
    image::{self, Image},
    output,
    processes::Processes,
    programs::{Programs, Unpacked},
};

const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub const API_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(GATEWAY), 6443);

/// Joins the cgroups in the arguments before the first `--`, and becomes a node.
const ENTER: &str = r#"
    while [ "$1" != -- ]; do
        mkdir -p "$1"
        for file in cpuset.cpus cpuset.mems; do [ ! -e "$1/$file" ] || cat "$1/../$file" > "$1/$file"; done
        echo $$ > "$1/cgroup.procs"
        shift
    done
    exec 9< /proc/self/ns/net
    exec unshare --mount --uts --ipc --net --cgroup --pid --fork --kill-child --mount-proc sh "$2/node.sh" "$2""#;

pub struct Kubelets {
    tools: Unpacked,
    /// This process's cgroup in each v1 hierarchy.
    own_cgroups: Vec<PathBuf>,
    /// Directory of the virtual machine that is the last node.
    machine: Option<PathBuf>,
}

fn address_of(position: usize) -> String {
    format!("10.77.0.{}", 11 + position)
}

impl Kubelets {
    /// Fetches what is needed, and then leaves the machine's network for good.
    pub fn prepare(layout: &Layout, machine: Option<PathBuf>) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "--kubelet needs root");
        ensure!(
            Path::new("/sys/fs/cgroup/cpuset/tasks").exists(),
            "--kubelet needs a machine with cgroup v1"
        );
        let this = Self { tools: Unpacked::node_tools()?, own_cgroups: own_cgroups()?, machine };
        Image { tag: image::DEFAULT_TAG.to_owned(), archive: layout.private("image.tar") }
            .build()?;
        let on_node = layout.bin().join("on-node");
        fs::write(&on_node, include_str!("on-node.sh"))?;
        fs::set_permissions(on_node, Permissions::from_mode(0o700))?;

        pbs_supervisor::isolate_network()?;
        this.shell(&format!(
            "ip link set lo up; ip link add sandbox address 02:00:00:00:00:01 type bridge; ip address add {GATEWAY}/24 dev sandbox
             ip link set sandbox up; echo 1 > /proc/sys/net/ipv4/ip_forward"
        ))?;
        Ok(this)
    }

    fn shell(&self, script: &str) -> Result<String> {
        output(Command::new("sh").args(["-ec", script]).envs(self.tools.environment()), "")
    }

    pub fn install(
        &self,
        layout: &Layout,
        cluster: &ControlPlane,
        programs: &Programs,
        nodes: &[String],
        operators: u16,
        processes: &mut Processes,
    ) -> Result<()> {
        for (name, args) in [
            (
                "kube-controller-manager",
                &[
                    "--root-ca-file=apiserver.crt",
                    "--flex-volume-plugin-dir=.",
                    "--node-monitor-grace-period=5m",
                ][..],
            ),
            ("kube-scheduler", &[]),
        ] {
            let mut command = Command::new(programs.path(name));
            command
                .args(["--kubeconfig=admin.kubeconfig", "--leader-elect=false", "--secure-port=0"])
                .args(args);
            command.current_dir(layout.private("")).env_clear();
            processes.start(layout, name, command)?;
        }
        for (position, node) in nodes.iter().enumerate() {
            let directory = self.lay_out(layout, cluster, programs, nodes, position)?;
            let command = match &self.machine {
                Some(machine) if position + 1 == nodes.len() => {
                    self.virtual_machine(machine, &directory)?
                }
                _ => {
                    let mut command = Command::new("sh");
                    command
                        .args(["-ec", ENTER, "node"])
                        .args(self.cgroups_of(layout, node))
                        .arg("--")
                        .arg(directory);
                    command.env_clear().envs(self.tools.environment());
                    command
                }
            };
            processes.start(layout, node, command)?;
        }

        let read_states = [
            "get",
            "nodes",
            r#"--output=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#,
        ];
        processes.wait_for("the kubelets", || {
            thread::sleep(Duration::from_millis(500));
            ensure!(
                cluster.kubectl(&read_states, "")?.matches("True").count() == nodes.len(),
                "not all are ready"
            );
            Ok(())
        })?;
        let mut helm = cluster.helm("upgrade");
        helm.args(["--install", "--create-namespace", "--namespace", NAMESPACE, "--timeout=10m"]);
        helm.arg(format!("--set=operator.replicas={operators}"));
        // Emulation is slow, so only the agent goes into the virtual machine.
        helm.args(
            self.machine.as_ref().map(|_| {
                format!(r"--set=operator.nodeSelector.kubernetes\.io/hostname={}", nodes[0])
            }),
        );
        output(&mut helm, "").map(drop)
    }

    /// Fills the directory that `node.sh` runs from.
    fn lay_out(
        &self,
        layout: &Layout,
        cluster: &ControlPlane,
        programs: &Programs,
        nodes: &[String],
        position: usize,
    ) -> Result<PathBuf> {
        let (node, address, pods) =
            (&nodes[position], address_of(position), format!("10.244.{position}.0/24"));
        let directory = layout.private(node);
        fs::create_dir(&directory)?;
        fs::create_dir(layout.node(node))?;
        self.shell(&format!("ip route add {pods} via {address}"))?;

        let hosts: Vec<_> = nodes
            .iter()
            .enumerate()
            .map(|(position, node)| format!("{} {node}", address_of(position)))
            .collect();
        let settings = [
            ("NAME", node.clone()),
            ("ADDRESS", address),
            ("GATEWAY", GATEWAY.to_string()),
            ("PODS", pods),
            ("HOSTS", hosts.join("\n")),
            ("IMAGE", image::DEFAULT_TAG.to_owned()),
            ("TOOLS", self.tools.0.display().to_string()),
            ("SANDBOX", layout.0.display().to_string()),
            ("SHARED", std::env::current_dir()?.display().to_string()),
            ("SOCKETS", layout.node(node).display().to_string()),
        ];
        let line =
            |(name, value): (&str, String)| Ok(format!("{name}={}\n", shlex::try_quote(&value)?));
        let exports = self
            .tools
            .environment()
            .into_iter()
            .map(|entry| Ok(format!("export {}", line(entry)?)));
        fs::write(
            directory.join("settings"),
            settings.into_iter().map(line).chain(exports).collect::<Result<String>>()?,
        )?;
        fs::write(directory.join("node.sh"), include_str!("node.sh"))?;
        fs::write(
            directory.join("kubelet.kubeconfig"),
            cluster.kubeconfig_of(&format!("system:node:{node}"))?,
        )?;
        fs::write(
            directory.join("kube-proxy.kubeconfig"),
            cluster.kubeconfig_of("system:kube-proxy")?,
        )?;
        for file in ["image.tar", "apiserver-client.crt"] {
            symlink(layout.private(file), directory.join(file))?;
        }
        ["kubelet", "kube-proxy"]
            .into_iter()
            .try_for_each(|name| symlink(programs.path(name), directory.join(name)))?;
        Ok(directory)
    }

    /// Two sockets of two cores with two threads each, and a NUMA node for each socket.
    fn virtual_machine(&self, machine: &Path, directory: &Path) -> Result<Command> {
        let here = shlex::try_quote(
            directory.to_str().context("the temporary directory's name is not UTF-8")?,
        )?;
        self.shell(&format!(
            "cd {here}; cp -rL . ../copy; sed -i /^export/d ../copy/settings; mke2fs -q -t ext4 -d ../copy disk 1G; rm -r ../copy
             ip tuntap add machine mode tap; ip link set machine master sandbox up"
        ))?;
        let mut qemu = Command::new(machine.join("usr/bin/qemu-system-x86_64"));
        qemu.current_dir(machine)
            .envs(Unpacked(machine.to_owned()).environment())
            .env("TMPDIR", directory);
        let fixed = "-L usr/share/qemu -L usr/share/seabios -nodefaults -nographic -serial stdio -no-reboot -accel tcg -cpu max \
            -m 4G -smp 8,sockets=2,cores=2,threads=2 -object memory-backend-ram,id=m0,size=2G -object memory-backend-ram,id=m1,size=2G \
            -numa node,memdev=m0,cpus=0-3 -numa node,memdev=m1,cpus=4-7 -kernel kernel -initrd initrd \
            -netdev tap,id=net,ifname=machine,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile= \
            -drive file=disk,format=raw,if=virtio,snapshot=on -drive";
        qemu.args(fixed.split_whitespace())
            .arg(format!("file={},format=raw,if=virtio", directory.join("disk").display()));
        // Without an Intel model the guest's kernel does not see the threads as siblings.
        qemu.args([
            "-global",
            "max-x86_64-cpu.vendor=GenuineIntel",
            "-append",
            "root=/dev/vda rw console=ttyS0 quiet mitigations=off",
        ]);
        qemu.env("QEMU_MODULE_DIR", machine.join("usr/lib/x86_64-linux-gnu/qemu"));
        Ok(qemu)
    }

    fn cgroups_of(&self, layout: &Layout, node: &str) -> impl Iterator<Item = PathBuf> {
        let name = layout.cgroup(node);
        self.own_cgroups.iter().map(move |own| own.join(&name))
    }

    /// Removes a node's cgroups. Its processes die with its first one, which takes them a moment.
    pub fn take_apart(&self, layout: &Layout, node: &str) -> std::io::Result<()> {
        let remove = || {
            self.cgroups_of(layout, node)
                .try_for_each(|cgroup| pbs_supervisor::remove_cgroup(&cgroup))
        };
        for _ in 0..600 {
            if remove().is_ok() {
                break;
            }
            thread::sleep(Duration::from_millis(100));
        }
        remove()
    }
}

fn own_cgroups() -> Result<Vec<PathBuf>> {
    let groups = fs::read_to_string("/proc/self/cgroup")?;
    let entries = groups
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(":/"))
        .filter(|(controllers, _)| !controllers.is_empty());
    let paths = entries.map(|(controllers, path)| {
        Path::new("/sys/fs/cgroup").join(controllers.trim_start_matches("name=")).join(path)
    });
    Ok(paths.filter(|path| path.exists()).collect())
}
