//! A job's files. They are at paths that the user chose, so they are opened only as that user.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufReader, Read, Seek, SeekFrom, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use pbs_syntax::OutputFile;

use crate::{
    Destination, FileAction, FileReply, FileRequest, appends::Bookmark, at, launch::become_user,
};

/// The most that one read returns.
const CHUNK: u64 = 512 << 10;

/// What the mount table and `statfs` call each.
pub const NETWORK_FILE_SYSTEMS: [(&str, u32); 13] = [
    ("afs", 0x5346_414f),
    ("beegfs", 0x1983_0326),
    ("ceph", 0x00c3_6400),
    ("cifs", 0xff53_4d42),
    ("gfs2", 0x0116_1970),
    ("gpfs", 0x4750_4653),
    ("lustre", 0x0bd0_0bd0),
    ("nfs", 0x6969),
    ("nfs4", 0x6969),
    ("ocfs2", 0x7461_636f),
    ("panfs", 0xaad7_aaea),
    ("smb3", 0xfe53_4d42),
    ("wekafs", 0x1803_1977),
];

fn locate(file: &OutputFile) -> PathBuf {
    file.resolve(file.path.is_dir())
}

fn is_on_network(path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|ancestor| rustix::fs::statfs(ancestor).ok());
    nearest.is_some_and(|found| {
        NETWORK_FILE_SYSTEMS.iter().any(|(_, magic)| *magic == found.f_type as u32)
    })
}

/// Appending lets both streams, and the supervisor's last word, share one file.
fn open_to_append(path: &Path, truncate: bool) -> io::Result<File> {
    let flags = libc::O_APPEND | libc::O_NOCTTY;
    at(
        path,
        File::options().write(true).create(true).truncate(truncate).custom_flags(flags).open(path),
    )
}

/// A draft starts as a new file, since others may be able to read one that is already there.
fn open_draft(path: &Path, is_first: bool) -> io::Result<File> {
    if is_first {
        let _ = fs::remove_file(path);
    }
    at(path, File::options().append(true).create_new(is_first).mode(0o600).open(path))
}

/// The first free name for a late `draft`, since each attempt may have left output on another node.
/// A delivery that is repeated finds its own copy. That is never `proper`, which a job may have open.
fn name_for_late(draft: &Path, proper: &Path, beside: &Path) -> PathBuf {
    let bytes = |path: &Path| {
        File::open(path).map(|file| BufReader::new(file).bytes().map_while(Result::ok))
    };
    let is_copy = |name: &Path| {
        name.is_file() && bytes(name).is_ok_and(|old| bytes(draft).is_ok_and(|new| old.eq(new)))
    };
    if !proper.exists() {
        return proper.to_owned();
    }
    let (mut name, mut number) = (beside.to_owned(), 1);
    while name.exists() && !is_copy(&name) {
        number += 1;
        name = beside.with_added_extension(number.to_string());
    }
    name
}

impl Destination {
    /// A directory that merely has the same name as one on the submit host is not shared.
    pub(crate) fn path(&self) -> PathBuf {
        let path = locate(&self.file);
        let is_shared = |shared: &[PathBuf]| {
            path.starts_with("/dev/null")
                || shared.iter().any(|top| path.starts_with(top))
                || is_on_network(&path)
        };
        match &self.spool {
            Some((spool, shared)) if !is_shared(shared) => spool.clone(),
            _ => path,
        }
    }

    pub(crate) fn open(&self, truncate: bool) -> io::Result<File> {
        open_to_append(&self.path(), truncate)
    }

    /// Opens the file that the job has written. A mount may have come or gone meanwhile, and a new
    /// spool file would be delivered in place of what went straight there.
    pub(crate) fn reopen(&self) -> io::Result<File> {
        let path = self.path();
        match &self.spool {
            Some((spool, _)) if *spool == path || spool.exists() => {
                File::options().append(true).open(spool)
            }
            _ => open_to_append(&path, false),
        }
    }
}

/// A user's tree can be deep enough to overflow the stack of `remove_dir_all`, but not that of `rm`.
pub fn remove_users_tree(top: &Path) -> io::Result<()> {
    let mut rm = std::process::Command::new("rm");
    rm.args(["-rf", "--one-file-system", "--"]).arg(top).env("PATH", "/usr/bin:/bin");
    let output = rm.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let failure = || io::Error::other(said.lines().next().unwrap_or("rm failed").to_owned());
    output.status.success().then_some(()).ok_or_else(failure)
}

/// Whether the file system that holds this path has no room left for a user.
pub(crate) fn is_full(path: &Path) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|space| space.f_blocks > 0 && space.f_bavail == 0)
}

/// Gives up this process's privileges for good, and does what is asked.
pub(crate) fn serve(request: &FileRequest) -> FileReply {
    let FileRequest { account, umask, file, output_file, aside, action } = request;
    let attempt = || {
        // Opened first, since the user has no right to it.
        let bookmark = match action {
            FileAction::AppendOnce { bookmark, .. } => Some(Bookmark::open(bookmark)?),
            _ => None,
        };
        become_user(account)?;
        rustix::process::umask((*umask).into());
        let proper = locate(file);
        let beside = aside.as_ref().map(|suffix| proper.with_added_extension(suffix));
        let path = beside.as_ref().map_or(proper.clone(), |path| path.with_added_extension("part"));
        let is_also_output = output_file.as_ref().is_some_and(|output| locate(output) == path);
        let rename = |to: &Path, mode: Option<u32>| {
            let file = File::open(&path)?;
            if let Some(mode) = mode {
                // Never setuid or setgid: the copy may have another owner than the original.
                // A file system without modes refuses, which is no reason to lose the copy.
                let _ = file.set_permissions(Permissions::from_mode(mode & 0o777));
            }
            at(to, file.sync_all().and_then(|()| fs::rename(&path, to)))
        };
        match action {
            FileAction::Read { offset } => {
                let mut file =
                    match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {
                            return Ok(FileReply::Missing);
                        }
                        opened => at(&path, opened)?,
                    };
                let metadata = file.metadata()?;
                if metadata.is_dir() {
                    return at(&path, Err(io::ErrorKind::IsADirectory));
                } else if metadata.is_file() && !is_also_output {
                    let mut bytes = Vec::new();
                    file.seek(SeekFrom::Start(*offset))?;
                    file.take(CHUNK).read_to_end(&mut bytes)?;
                    return Ok(FileReply::Part { bytes, mode: metadata.mode() });
                }
            }
            FileAction::Append { bytes, truncate } => {
                at(&path, open_to_append(&path, *truncate && !is_also_output)?.write_all(bytes))?
            }
            FileAction::AppendOnce { bytes, offset, .. } => {
                let bookmark = bookmark.ok_or(io::ErrorKind::NotFound)?;
                at(&path, bookmark.append_once(open_to_append(&path, false)?, *offset, bytes))?
            }
            FileAction::Draft { bytes, is_first } => {
                at(&path, open_draft(&path, *is_first)?.write_all(bytes))?
            }
            FileAction::Rename { to, mode } => rename(to, *mode)?,
            FileAction::Place => {
                let beside = beside.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
                rename(&name_for_late(&path, &proper, beside), None)?
            }
            FileAction::Sync => at(&path, File::open(&path)?.sync_all())?,
            FileAction::Remove => at(&path, fs::remove_file(&path))?,
        }
        io::Result::Ok(FileReply::Bytes(Vec::new()))
    };
    attempt().unwrap_or_else(|error| FileReply::Failed(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_is_private_whatever_had_its_name() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("key.part");
        fs::write(&path, "stale").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        for (is_first, text) in [(true, "sec"), (false, "ret")] {
            open_draft(&path, is_first).unwrap().write_all(text.as_bytes()).unwrap();
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o077, 0);
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), "secret");
    }

    #[test]
    fn last_words_go_where_the_job_wrote_whatever_is_mounted_now() {
        let directory = tempfile::tempdir().unwrap();
        let [proper, spool] = ["out", "spool"].map(|name| directory.path().join(name));
        let stream = |shared: &[&Path]| Destination {
            file: OutputFile::at(proper.clone()),
            spool: Some((spool.clone(), shared.iter().map(Into::into).collect())),
        };
        assert!(stream(&[]).reopen().is_err() && !spool.exists());
        fs::write(&spool, "first ").unwrap();
        stream(&[directory.path()]).reopen().unwrap().write_all(b"last").unwrap();
        assert_eq!(fs::read_to_string(&spool).unwrap(), "first last");
    }

    #[test]
    fn late_output_replaces_only_a_copy_of_itself() {
        let directory = tempfile::tempdir().unwrap();
        let [draft, proper, beside] =
            ["part", "out", "out.OU"].map(|name| directory.path().join(name));
        for (text, name) in
            [("a", "out"), ("a", "out.OU"), ("a", "out.OU"), ("ab", "out.OU.2"), ("ab", "out.OU.2")]
        {
            fs::write(&draft, text).unwrap();
            let found = name_for_late(&draft, &proper, &beside);
            assert_eq!(found, directory.path().join(name));
            fs::rename(&draft, found).unwrap();
        }
    }

    #[test]
    fn a_tree_that_stays_is_an_error() {
        let top = tempfile::tempdir().unwrap();
        // `rm` refuses this name even to root.
        assert!(remove_users_tree(&top.path().join(".")).is_err());
        remove_users_tree(top.path()).unwrap();
    }
}
