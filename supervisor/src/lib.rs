//! The part of kube-pbs that runs jobs on the host. It knows nothing of Kubernetes.
//!
//! The node agent starts one [`spawner`] and connects to it for each run. The spawner forks a
//! supervisor, which keeps that connection, outlives the agent, and leaves a [`record`] on disk.

mod appends;
mod cgroup;
mod cgroup_v1;
mod cgroup_v2;
mod course;
mod family;
pub mod fence;
mod flood;
mod hooks;
mod isolation;
pub mod keeper;
mod launch;
mod link;
mod output;
mod processes;
pub mod record;
mod recovery;
mod scratch;
mod shell;
pub mod spawner;
mod supervise;
#[allow(unsafe_code)]
mod sys;
mod task;
pub mod tasks;
pub mod terminal;
mod watch;

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

pub use cgroup::remove_tree as remove_cgroup;
pub use hooks::{Hook, HookOwner, Hooks};
pub use isolation::{Pool, ProcessTable};
pub use link::{CONTROL, line, socket_in, socket_named};
pub use output::{NETWORK_FILE_SYSTEMS, remove_users_tree};
pub use recovery::{close_abandoned, end_every_run};
pub use sys::{die_with_parent, isolate_network, use_builtin_name_services};
pub use task::*;

/// Names the file in an error, which the standard library leaves out.
pub fn at<T, E: Into<io::Error>>(path: &Path, result: Result<T, E>) -> io::Result<T> {
    result.map_err(|error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    })
}

/// Writes a file that only this user can read. A crash leaves the old content or the new.
pub fn replace_privately(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    at(path, write())
}

/// The `PATH` of an administrator's scripts.
pub const ROOT_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// How a shell would report a process that has ended.
fn shell_code(status: std::process::ExitStatus) -> u8 {
    use std::os::unix::process::ExitStatusExt;
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255) as u8
}

/// `cargo install` links the program to this machine's libraries, which hosts and images need not have.
pub fn require_static_binary() -> std::io::Result<()> {
    cfg!(target_feature = "crt-static").then_some(()).ok_or_else(|| {
        std::io::Error::other("this binary is not static; use the one from a release's archive, or build one in a checkout")
    })
}
