//! How full the scratch disk and the shared file systems are.

use std::{collections::BTreeSet, path::Path};

use pbs_protocol::{Readings, Storage};
use pbs_supervisor::NETWORK_FILE_SYSTEMS;
use procfs::MountEntry;

/// AFS makes its sizes up.
fn is_watched(kind: &str) -> bool {
    kind != "afs" && NETWORK_FILE_SYSTEMS.iter().any(|(name, _)| *name == kind)
}

/// The paths that the node's template names, and the network mounts.
///
/// Pods' volumes are left out, and so is what an automounter mounts by name: a look would keep it
/// mounted, and the name is often a user's.
pub fn shared_paths<'a>(
    mounts: &'a [MountEntry],
    named: &'a [String],
    kubelet_dir: &Path,
) -> Vec<&'a Path> {
    let of_kinds = |is_meant: fn(&str) -> bool| {
        let found = mounts.iter().filter(move |mount| is_meant(&mount.fs_vfstype));
        found.map(|mount| Path::new(&mount.fs_file))
    };
    let is_passing = |path: &Path| {
        path.starts_with(kubelet_dir)
            || of_kinds(|kind| kind == "autofs").any(|top| path != top && path.starts_with(top))
    };
    let mut seen = BTreeSet::new();
    let found = of_kinds(is_watched).filter(|path| !is_passing(path));
    let paths = named.iter().map(Path::new).chain(found).filter(|path| seen.insert(*path));
    paths.take(Readings::MOST_SHARED).collect()
}

pub fn measure(path: &Path) -> Option<Storage> {
    let space = rustix::fs::statvfs(path).ok()?;
    Some(Storage {
        path: path.display().to_string(),
        used: space.f_blocks.saturating_sub(space.f_bfree).saturating_mul(space.f_frsize),
        free: space.f_bavail.saturating_mul(space.f_frsize),
    })
}

#[cfg(test)]
mod tests {
    use procfs::FromBufRead;

    use super::*;

    #[test]
    fn only_lasting_network_mounts_and_named_ones_are_watched() {
        let table = "/dev/sda1 / ext4 rw 0 0\n\
                     auto.home /home autofs rw 0 0\n\
                     filer:/alice /home/alice nfs4 rw 0 0\n\
                     systemd-1 /apps autofs rw 0 0\n\
                     filer:/apps /apps nfs rw 0 0\n\
                     mds@o2ib:/work /work lustre rw 0 0\n\
                     filer:/pv /var/lib/kubelet/pods/1/volumes/pv nfs4 rw 0 0\n";
        let mounts = Vec::<MountEntry>::from_buf_read(table.as_bytes()).unwrap();
        let named = ["/data".to_owned(), "/work".to_owned()];
        assert_eq!(
            shared_paths(&mounts, &named, Path::new("/var/lib/kubelet")),
            ["/data", "/work", "/apps"].map(Path::new)
        );
    }
}
