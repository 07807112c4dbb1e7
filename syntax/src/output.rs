//! Where a job's standard output and error go, under Torque's names.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{JobId, JobOptions, Join, Keep};

/// Leaves room for `.o<number>-<index>` in the 255 bytes of a file name.
const MAX_NAME_BYTES: usize = 220;
const MAX_PATH_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Output,
    Error,
}

/// A destination that still depends on whether it names a directory. Only the job's user may
/// look, so that is found out on the node, after privileges are dropped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputFile {
    pub path: PathBuf,
    /// The file's name if `path` is a directory.
    default_name: String,
    /// What is appended to `path` otherwise.
    suffix: String,
}

/// Replaces `$NAME` and `${NAME}` in a path by the job's variables.
pub fn expand_variables(path: &str, env: &BTreeMap<String, String>) -> Result<String, String> {
    let mut room = MAX_PATH_BYTES;
    let look_up = |name: &str| {
        let value = env.get(name).ok_or("which the job does not have; pass it with -v")?;
        room = room.checked_sub(value.len()).ok_or("which makes it too long for a path")?;
        Ok::<_, &str>(Some(value))
    };
    let expanded = shellexpand::env_with_context(path, look_up);
    expanded
        .map(Into::into)
        .map_err(|error| format!("the path {path} uses ${}, {}", error.var_name, error.cause))
}

impl OutputFile {
    /// Exactly this file.
    pub fn at(path: PathBuf) -> Self {
        Self { path, default_name: String::new(), suffix: String::new() }
    }

    pub fn resolve(&self, is_directory: bool) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        if is_directory || path.as_encoded_bytes().ends_with(b"/") {
            return self.path.join(&self.default_name);
        }
        path.push(&self.suffix);
        path.into()
    }
}

impl JobOptions {
    /// The stream whose file `stream` is written to.
    pub fn joined(&self, stream: Stream) -> Stream {
        match self.join {
            Some(Join::Oe) => Stream::Output,
            Some(Join::Eo) => Stream::Error,
            Some(Join::Separate) | None => stream,
        }
    }

    /// Where `stream` goes. Relative paths start at `directory`; `env` is the job's environment,
    /// or `None` to leave variables as they are written.
    pub fn output_file(
        &self,
        stream: Stream,
        id: JobId,
        directory: &Path,
        env: Option<&BTreeMap<String, String>>,
    ) -> Result<OutputFile, String> {
        let (letter, given, kept) = match self.joined(stream) {
            Stream::Output => {
                ('o', &self.output_path, matches!(self.keep, Some(Keep::O | Keep::Oe)))
            }
            Stream::Error => ('e', &self.error_path, matches!(self.keep, Some(Keep::E | Keep::Oe))),
        };
        let name =
            self.job_name.as_deref().and_then(|name| name.rsplit('/').next()).unwrap_or_default();
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        let mut suffix = id.index().map(|index| format!("-{index}")).unwrap_or_default();
        let default_name = match kept {
            true => format!("{name}{suffix}.{letter}{}", id.number),
            false => format!("{name}.{letter}{}{suffix}", id.number),
        };

        let mut path =
            if kept { "~/" } else { self.without_host(given.as_deref().unwrap_or("")) }.to_owned();
        if let Some(index) = id.index()
            && (path.contains("^array_index^") || path == "/dev/null")
        {
            path = path.replace("^array_index^", &index.to_string());
            suffix.clear();
        }
        if let Some(rest) = path.strip_prefix("~/") {
            path = format!("$HOME/{rest}");
        }
        let path = match env {
            None if path.starts_with("$HOME") => path.into(),
            None => directory.join(path),
            Some(env) => directory.join(expand_variables(&path, env)?),
        };
        Ok(OutputFile { path, default_name, suffix })
    }

    /// Drops the `host:` of `host:/path`. Any other colon is part of a file's name.
    fn without_host<'a>(&self, path: &'a str) -> &'a str {
        let submit_host = self.env.get("PBS_O_HOST").map_or("localhost", |host| &host.0);
        match path.split_once(':') {
            Some((host, rest))
                if !host.contains('/')
                    && (host == submit_host
                        || rest.is_empty()
                        || rest.starts_with(['/', '$', '~'])) =>
            {
                rest
            }
            _ => path,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::QsubArgs;

    fn error_file(options: &str, id: &str) -> Result<String, String> {
        let args = QsubArgs::from_script(&format!("#PBS -N a/sim {options}"), None).unwrap();
        let env =
            [("HOME", "/home/al"), ("PBS_JOBID", id)].map(|(k, v)| (k.into(), v.into())).into();
        let file = args.options.output_file(
            Stream::Error,
            id.parse().unwrap(),
            "/w".as_ref(),
            Some(&env),
        )?;
        Ok(file.resolve(false).display().to_string())
    }

    #[test]
    fn files_get_torques_names() {
        for (options, id, path) in [
            ("", "12", "/w/sim.e12"),
            ("-j oe", "12[7]", "/w/sim.o12-7"),
            ("-e logs/", "12", "/w/logs/sim.e12"),
            ("-e err.log", "12[7]", "/w/err.log-7"),
            ("-e e_^array_index^.txt", "12[7]", "/w/e_7.txt"),
            ("-e /dev/null", "12[7]", "/dev/null"),
            ("-e login1:/tmp/${PBS_JOBID}.e", "12.pbs", "/tmp/12.pbs.e"),
            ("-e at_12:30", "12", "/w/at_12:30"),
            ("-e ~/err", "12", "/home/al/err"),
            ("-k e -e unused", "12[7]", "/home/al/sim-7.e12"),
        ] {
            assert_eq!(error_file(options, id).as_deref(), Ok(path), "{options}");
        }
    }

    #[test]
    fn a_variable_that_is_unset_or_too_long_is_named() {
        assert!(
            error_file(&format!("-e {}", "$HOME".repeat(600)), "1")
                .unwrap_err()
                .contains("too long")
        );
        assert!(error_file("-e $SCRATCH/e", "1").unwrap_err().contains("$SCRATCH"));
    }
}
