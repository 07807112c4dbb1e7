//! A job's output files. They are at paths that the user chose, so they are touched only as that user.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use pbs_syntax::OutputFile;

use crate::{Account, ReadReply, at, launch::become_user};

/// The most that one read returns.
const CHUNK: u64 = 512 << 10;

fn locate(file: &OutputFile) -> PathBuf {
    file.resolve(file.path.is_dir())
}

/// Appending lets both streams, and the supervisor's last word, share one file.
pub(crate) fn open(file: &OutputFile, truncate: bool) -> io::Result<File> {
    let path = locate(file);
    let flags = libc::O_APPEND | libc::O_NOCTTY;
    at(
        &path,
        File::options().write(true).create(true).truncate(truncate).custom_flags(flags).open(&path),
    )
}

/// Gives up this process's privileges for good, and reads on from `offset`.
pub(crate) fn read(
    account: &Account,
    file: &OutputFile,
    unless: Option<&OutputFile>,
    offset: u64,
) -> ReadReply {
    let attempt = || {
        become_user(account)?;
        let path = locate(file);
        let mut file =
            at(&path, File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path))?;
        let mut bytes = Vec::new();
        if file.metadata()?.is_file() && unless.map(locate) != Some(path) {
            file.seek(SeekFrom::Start(offset))?;
            file.take(CHUNK).read_to_end(&mut bytes)?;
        }
        io::Result::Ok(bytes)
    };
    match attempt() {
        Ok(bytes) => ReadReply::Bytes(bytes),
        Err(error) if error.kind() == io::ErrorKind::NotFound => ReadReply::Missing,
        Err(error) => ReadReply::Failed(error.to_string()),
    }
}
