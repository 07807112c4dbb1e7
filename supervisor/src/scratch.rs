//! A job's `$TMPDIR`. It has one name on all the job's nodes, so they may turn out to share it.

use std::{
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use pbs_syntax::NodeName;
use rustix::process;

/// On a shared file system another of the job's nodes may have made it, and may have yet to give it
/// to the user. Anything else that is there could be someone else's, or a link.
pub(crate) fn make(path: &Path, uid: u32) -> io::Result<()> {
    let is_the_jobs = |found: fs::Metadata| {
        found.is_dir()
            && found.mode() & 0o077 == 0
            && [uid, process::geteuid().as_raw()].contains(&found.uid())
    };
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => lchown(path, Some(uid), None),
        Err(_) if fs::symlink_metadata(path).is_ok_and(is_the_jobs) => Ok(()),
        Err(error) => Err(error),
    }
}

/// While the file is open, `systemd-tmpfiles` leaves a long job's old files alone.
pub(crate) fn protect(path: &Path) -> Option<fs::File> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = fs::File::options().read(true).custom_flags(flags).open(path).ok()?;
    directory.try_lock_shared().ok().map(|()| directory)
}

/// A link, since reading one cannot block, whatever a user has put in its place.
fn claim_on(path: &Path) -> PathBuf {
    path.with_added_extension("first")
}

/// Tells the nodes that share the directory that the script's node will remove it. They may be
/// done while the script is still saving its work from there.
pub(crate) fn claim(path: &Path, node: &NodeName) -> io::Result<()> {
    symlink(node.as_str(), claim_on(path))
}

/// Calls `remove`, unless the directory is another node's to remove.
pub(crate) fn release(path: &Path, node: &NodeName, remove: impl FnOnce()) {
    match fs::read_link(claim_on(path)) {
        Ok(claimant) if claimant != Path::new(node.as_str()) => {}
        Ok(_) => {
            remove();
            let _ = fs::remove_file(claim_on(path));
        }
        Err(_) => remove(),
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::Permissions, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn scratch_is_shared_only_if_it_is_a_private_directory() {
        let (top, uid) = (tempfile::tempdir().unwrap(), process::geteuid().as_raw());
        let (scratch, link) = (top.path().join("scratch"), top.path().join("link"));
        make(&scratch, uid).unwrap();
        make(&scratch, uid).unwrap();
        symlink(&scratch, &link).unwrap();
        assert!(make(&link, uid).is_err());
        fs::set_permissions(&scratch, Permissions::from_mode(0o777)).unwrap();
        assert!(make(&scratch, uid).is_err());
    }

    #[test]
    fn shared_scratch_is_left_to_the_node_that_has_claimed_it() {
        let top = tempfile::tempdir().unwrap();
        let (scratch, [first, other]) =
            (top.path().join("scratch"), ["n1", "n2"].map(NodeName::from));
        let mut removals = 0;
        claim(&scratch, &first).unwrap();
        release(&scratch, &other, || removals += 1);
        assert_eq!(removals, 0);
        release(&scratch, &first, || removals += 1);
        release(&scratch, &other, || removals += 1);
        assert_eq!((removals, fs::read_dir(&top).unwrap().count()), (2, 0));
    }
}
