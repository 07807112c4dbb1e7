//! A run's record on the node's disk: a header line, then one line for each change of state.
//!
//! Lines are only appended, so a crash can spoil none but the last.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use pbs_syntax::{RunId, RunState, Slice};
use serde::{Deserialize, Serialize};

use crate::{Pool, at, line};

pub const FORMAT: u32 = 1;
const FILE: &str = "record";
/// A line for when the script has ended by itself. The outcome may follow minutes later.
pub(crate) const SCRIPT_ENDED: &str = "ScriptEnded";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub format: u32,
    pub run: RunId,
    pub slice: Slice,
    /// The node's incarnation when the run was prepared.
    pub incarnation: String,
    pub pool: Pool,
    /// The job's `$TMPDIR`.
    pub scratch: PathBuf,
    /// Whether output may have to be delivered afterwards, and whether other files must.
    pub spools: bool,
    pub stages_out: bool,
    /// Whether a suspended run has the same first slot, and the cgroups that go with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub borrows_slot: bool,
}

pub(crate) struct Record(File);

impl Record {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let path = directory.join(FILE);
        at(&path, File::options().create(true).append(true).mode(0o600).open(&path)).map(Self)
    }

    pub fn append(&self, entry: &impl Serialize) -> io::Result<()> {
        // The leading newline ends whatever a full disk left of the line before.
        (&self.0).write_all(&[b"\n", line(entry).as_slice()].concat())
    }

    /// Whether the agent has removed the record, which it does once the result is safe elsewhere.
    pub fn is_forgotten(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    pub fn sync(&self, directory: &Path) -> io::Result<()> {
        self.0.sync_data()?;
        directory.ancestors().take(2).try_for_each(|directory| File::open(directory)?.sync_all())
    }
}

/// In doubt it has, since a job that may have finished must not run again.
pub(crate) fn has_script_ended(directory: &Path) -> bool {
    let Ok(bytes) = fs::read(directory.join(FILE)) else { return true };
    bytes.split_inclusive(|byte| *byte == b'\n').any(|entry| entry == line(&SCRIPT_ENDED))
}

/// The header and the latest state, or `None` if not even the header was written.
pub fn read(directory: &Path) -> io::Result<Option<(Header, RunState)>> {
    let path = directory.join(FILE);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => at(&path, result)?,
    };
    let mut lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let header = lines.next().and_then(|line| serde_json::from_slice(line).ok());
    let state = lines.rev().find_map(|line| serde_json::from_slice(line).ok());
    Ok(header.map(|header| (header, state.unwrap_or(RunState::Preparing))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_last_line_leaves_the_state_before_it() {
        let directory = tempfile::tempdir().unwrap();
        let text = r#"{"format":1,"run":"7b0c7f0e-2f0b-4c0e-9f63-0d6f4f5a8a11.1","slice":{"node":"n1","cores":"0-1","memory":["2gb"],"ranks":2},"incarnation":"5e1f","pool":"Affinity","scratch":"/tmp/pbs-1-1-0a","spools":false,"stages_out":false}
{"Running":{"address":"10.0.0.1:40000","session":77,"usage":{"walltime":"00:00:00","cput":"00:00:00","mem":"0b"}}}
{"Ended":{"cause":"Exi"#;
        fs::write(directory.path().join(FILE), text).unwrap();
        let (header, state) = read(directory.path()).unwrap().unwrap();
        assert_eq!((header.run.attempt, header.slice.cores.len()), (1, 2));
        assert!(matches!(state, RunState::Running { session: 77, .. }));
    }
}
