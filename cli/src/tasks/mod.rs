//! Starting programs on a job's own nodes.

pub mod pbsdsh;
pub mod remote_shell;

use std::{collections::BTreeMap, env, io};

use pbs_supervisor::tasks::SECRET_VARIABLE;

fn own_environment() -> BTreeMap<String, String> {
    env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        // The other node has it already, and the stream is not encrypted.
        .filter(|(name, _)| name != SECRET_VARIABLE)
        .collect()
}

fn not_ours(host: &str) -> io::Error {
    io::Error::other(format!("{host} is not one of this job's nodes"))
}
