//! The Kubernetes programs: from `PATH`, or installed once from conda-forge.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

const NEEDED: [&str; 4] = ["etcd", "kube-apiserver", "kubectl", "helm"];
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
    pub fn find() -> Result<Self> {
        let find = |name| {
            Ok((name, which::which(name).or_else(|_| installed().map(|bin| bin.join(name)))?))
        };
        NEEDED.into_iter().map(find).collect::<Result<_>>().map(Self)
    }

    pub fn path(&self, name: &str) -> &Path {
        &self.0[name]
    }
}

/// The `bin` directory of the pinned versions.
fn installed() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache
        .context("cannot find a cache directory; set HOME or XDG_CACHE_HOME")?
        .join("kube-pbs");
    let prefix = cache.join(INSTALLATION);
    let (bin, done) = (prefix.join("bin"), prefix.join("complete"));
    if done.exists() {
        return Ok(bin);
    }
    let client = ["micromamba", "mamba", "conda"].into_iter().find_map(|name| which::which(name).ok()).context(
        "the sandbox needs etcd, kube-apiserver, kubectl and helm, and installs them with a conda client, but \
         there is none; install micromamba (https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html), \
         or put those four programs on PATH",
    )?;

    // Sandboxes that start together install once.
    let lock = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("lock")));
    let lock = lock.with_context(|| {
        format!("cannot write to {}; set XDG_CACHE_HOME to a directory of yours", cache.display())
    })?;
    lock.lock()?;
    if !done.exists() {
        eprintln!("Installing Kubernetes into {}, once.", prefix.display());
        let _ = fs::remove_dir_all(&prefix);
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
        install.arg(&prefix).args(PACKAGES).stdin(Stdio::null()).stdout(io::stderr());
        ensure!(
            install.status()?.success(),
            "cannot install the Kubernetes programs: {install:?} failed"
        );
        File::create(done)?;
    }
    Ok(bin)
}
