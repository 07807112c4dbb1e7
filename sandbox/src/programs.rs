//! The programs that a sandbox runs: from `PATH`, or installed once into the user's cache.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

const BASIC: [&str; 4] = ["etcd", "kube-apiserver", "kubectl", "helm"];
const FOR_KUBELETS: [&str; 4] =
    ["kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];
const PACKAGES: [&str; 4] = [
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
    "etcd=3.4.16",
];
/// Named for the versions above.
const INSTALLATION: &str = "kubernetes-1.34.3-helm-4.2.0-etcd-3.4.16";

pub struct Programs(BTreeMap<&'static str, PathBuf>);

impl Programs {
    pub fn find(with_kubelets: bool) -> Result<Self> {
        let find = |name| {
            Ok((name, which::which(name).or_else(|_| kubernetes().map(|bin| bin.join(name)))?))
        };
        BASIC
            .into_iter()
            .chain(FOR_KUBELETS.into_iter().filter(|_| with_kubelets))
            .map(find)
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn path(&self, name: &str) -> &Path {
        &self.0[name]
    }
}

/// A directory in the cache, which `fill` is asked to make if it is not complete.
fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<Command>) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache
        .context("cannot find a cache directory; set HOME or XDG_CACHE_HOME")?
        .join("kube-pbs");
    let (directory, done) = (cache.join(name), cache.join(name).join("complete"));
    if done.exists() {
        return Ok(directory);
    }
    let mut command = fill(&directory)?;
    // Sandboxes that start together install once.
    let lock = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("lock")));
    let lock = lock.with_context(|| {
        format!("cannot write to {}; set XDG_CACHE_HOME to a directory of yours", cache.display())
    })?;
    lock.lock()?;
    if !done.exists() {
        eprintln!("Installing {name} into {}, once.", cache.display());
        let _ = fs::remove_dir_all(&directory);
        ensure!(
            command.stdin(Stdio::null()).stdout(io::stderr()).status()?.success(),
            "cannot install {name}"
        );
        File::create(done)?;
    }
    Ok(directory)
}

/// A prefix with these packages of conda-forge.
fn from_conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(name, |prefix| {
        let client = ["micromamba", "mamba", "conda"].into_iter().find_map(|name| which::which(name).ok()).context(
            "the sandbox needs etcd, kube-apiserver, kubectl and helm, and installs them with a conda client, but \
             there is none; install micromamba (https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html), \
             or put those four programs on PATH",
        )?;
        let mut install = Command::new(client);
        install.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ]);
        install.arg(prefix).args(packages);
        Ok(install)
    })
}

/// The `bin` directory of the pinned versions.
fn kubernetes() -> Result<PathBuf> {
    Ok(from_conda(INSTALLATION, &PACKAGES)?.join("bin"))
}

/// The `bin` directory of a PostgreSQL to try accounting with.
pub fn postgresql() -> Result<PathBuf> {
    Ok(from_conda("postgresql-18", &["postgresql=18"])?.join("bin"))
}

/// The `bin` directory of `actionlint` and `cargo-deny`.
pub fn linters() -> Result<PathBuf> {
    Ok(from_conda("actionlint-1.7-cargo-deny-0.19", &["actionlint=1.7", "cargo-deny=0.19"])?
        .join("bin"))
}

/// Stock MPI packages, to try jobs with.
pub struct Mpi {
    /// Debian's Open MPI and MPICH, to be laid over a node's `/usr`.
    pub debian: PathBuf,
    /// The prefix of conda-forge's Open MPI 5.
    pub conda: PathBuf,
}

impl Mpi {
    pub fn get() -> Result<Self> {
        let packages = ["openmpi-bin", "libopenmpi-dev", "mpich", "libmpich-dev"];
        Ok(Self {
            debian: Unpacked::get("debian-mpi", &packages)?.0,
            conda: from_conda("openmpi-5", &["openmpi=5"])?,
        })
    }
}

/// Debian's packages, unpacked into a directory of their own.
pub struct Unpacked(pub PathBuf);

impl Unpacked {
    pub fn get(name: &str, packages: &[&str]) -> Result<Self> {
        let unpack = |directory: &Path| {
            let mut command = Command::new("sh");
            command
                .args(["-c", include_str!("unpack-debian.sh"), "unpack"])
                .arg(directory)
                .args(packages);
            Ok(command)
        };
        cached(name, unpack).map(Self)
    }

    /// Always a private copy, so a container runtime that the machine has is never touched.
    pub fn node_tools() -> Result<Self> {
        Self::get(
            "node-tools",
            &["containerd", "runc", "containernetworking-plugins", "nftables", "iproute2"],
        )
    }

    /// The variables under which their programs are found and run.
    pub fn environment(&self) -> [(&'static str, String); 2] {
        let (root, triple) = (self.0.display(), format!("{}-linux-gnu", env::consts::ARCH));
        [
            (
                "PATH",
                format!(
                    "{root}/usr/sbin:{root}/usr/bin:{root}/sbin:{root}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
                ),
            ),
            ("LD_LIBRARY_PATH", format!("{root}/usr/lib/{triple}:{root}/lib/{triple}")),
        ]
    }
}

pub fn buildah() -> Result<Command> {
    let mut command = Command::new("buildah");
    if which::which("buildah").is_err() {
        command.envs(Unpacked::get("buildah", &["buildah"])?.environment());
    }
    Ok(command)
}
