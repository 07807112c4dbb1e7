//! What the doctor's jobs run. It is this very binary, so the nodes need nothing else.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::load;

/// Exit codes with a meaning, for the jobs whose output the doctor cannot read.
pub const NO_DIRECTORY: u8 = 10;
pub const NOT_ALLOWED: u8 = 11;
pub const NO_MARK: u8 = 12;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Probe {
    /// Prints [`Observations`].
    Survey {
        hosts: Vec<String>,
        users: Vec<String>,
    },
    Mark(Mark),
    Seek(Mark),
    Unmark(Mark),
    /// The loads print their [`load::Rates`].
    Cpu(Duration),
    /// From the first of the job's two nodes to the second, which runs `Echo`.
    Link(Duration),
    Echo(SocketAddr),
    /// In each of these directories and in `$TMPDIR`, for this long each.
    Storage(Vec<PathBuf>, Duration),
}

/// A file that one node writes in a directory, for the others to find.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mark {
    pub directory: PathBuf,
    pub token: String,
    /// A guest's home is each node's own.
    pub may_use_home: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Observations {
    pub time: Timestamp,
    /// The same on nodes that are parts of one machine, as a sandbox's are.
    pub machine: String,
    pub hosts: BTreeMap<String, Option<IpAddr>>,
    pub uids: BTreeMap<String, Option<u32>>,
}

/// A field of what the host's own name service has for `key`.
fn getent(database: &str, key: &str, field: usize) -> io::Result<Option<String>> {
    let output = Command::new("getent").args(["--", database, key]).output()?;
    let separators: &[char] = if database == "passwd" { &[':'] } else { &[' ', '\t'] };
    let entry = String::from_utf8_lossy(&output.stdout);
    Ok(entry.split(separators).nth(field).map(str::to_owned))
}

fn look_up<T: std::str::FromStr>(
    database: &str,
    keys: &[String],
    field: usize,
) -> io::Result<BTreeMap<String, Option<T>>> {
    let entry = |key: &String| {
        Ok((key.clone(), getent(database, key, field)?.and_then(|value| value.parse().ok())))
    };
    keys.iter().map(entry).collect()
}

fn survey(hosts: &[String], users: &[String]) -> io::Result<Observations> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(Observations {
        time: Timestamp::now(),
        machine: boot + &rustix::system::uname().nodename().to_string_lossy(),
        hosts: look_up("ahosts", hosts, 0)?,
        uids: look_up("passwd", users, 2)?,
    })
}

impl Mark {
    /// In the user's home if that is inside the directory, since few may write in `/home` itself.
    fn file(&self) -> PathBuf {
        let home =
            env::home_dir().filter(|home| self.may_use_home && home.starts_with(&self.directory));
        home.unwrap_or(self.directory.clone()).join(format!(".kube-pbs-doctor-{}", self.token))
    }

    fn status(&self, action: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<u8> {
        let Err(error) = action(&self.file()) else { return Ok(0) };
        match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Ok(NOT_ALLOWED),
            _ if !self.directory.is_dir() => Ok(NO_DIRECTORY),
            ErrorKind::NotFound => Ok(NO_MARK),
            _ => Err(error),
        }
    }
}

impl Probe {
    pub fn read(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    pub fn command(&self) -> Vec<String> {
        ["kube-pbs", "doctor", "--probe", &json!(self).to_string()].map(str::to_owned).into()
    }

    /// Returns the exit code.
    pub fn run(&self) -> io::Result<u8> {
        let answer = match self {
            Self::Mark(mark) => return mark.status(|file| fs::File::create(file)?.sync_all()),
            Self::Seek(mark) => return mark.status(|file| fs::metadata(file).map(drop)),
            Self::Unmark(mark) => {
                return mark
                    .status(|file| if file.exists() { fs::remove_file(file) } else { Ok(()) });
            }
            Self::Echo(address) => return load::echo(*address).map(|()| 0),
            Self::Survey { hosts, users } => json!(survey(hosts, users)?),
            Self::Cpu(length) => json!(load::cpu(*length)?),
            Self::Link(length) => json!(load::link(*length)?),
            Self::Storage(directories, length) => json!(load::storage(directories, *length)?),
        };
        println!("{answer}");
        Ok(0)
    }
}
