//! `kube-pbs image`: the container image, built around the running binary with no registry.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{self, PathBuf},
};

use anyhow::Result;

use crate::{output, programs};

pub const DEFAULT_TAG: &str = concat!("localhost/kube-pbs:", env!("CARGO_PKG_VERSION"));

#[derive(Debug, Clone, clap::Args)]
pub struct Image {
    /// Name of the image
    #[arg(long, default_value = DEFAULT_TAG)]
    pub tag: String,
    /// File to write, which `docker load`, `podman load` and `ctr images import` read
    pub archive: PathBuf,
}

impl Image {
    pub fn build(&self) -> Result<()> {
        pbs_node_agent::require_static_binary()?;
        let work = tempfile::tempdir()?;
        let (context, policy, archive) = (
            work.path().join("context"),
            work.path().join("policy.json"),
            work.path().join("image.tar"),
        );
        fs::create_dir(&context)?;
        fs::write(context.join("Containerfile"), include_str!("../../Containerfile"))?;
        fs::copy("/proc/self/exe", context.join("kube-pbs"))?;
        fs::set_permissions(context.join("kube-pbs"), Permissions::from_mode(0o755))?;
        // No image is pulled, so there is no signature to check.
        fs::write(&policy, r#"{"default": [{"type": "insecureAcceptAnything"}]}"#)?;

        let mut buildah = programs::buildah()?;
        buildah
            .args(["--storage-driver=vfs", "--root"])
            .arg(work.path().join("store"))
            .arg("--runroot")
            .arg(work.path().join("run"));
        buildah
            .args(["build", "--quiet", "--isolation=chroot", "--timestamp=0", "--signature-policy"])
            .arg(policy);
        buildah
            .arg(format!("--tag=docker-archive:{}:{}", archive.display(), self.tag))
            .arg(context);
        output(&mut buildah, "")?;
        fs::copy(archive, path::absolute(&self.archive)?)?;
        Ok(())
    }
}
