//! Running other programs.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Where cargo builds for this machine: `target/<triple>`.
pub fn target_directory() -> Result<PathBuf> {
    Ok(env::current_exe()?
        .ancestors()
        .nth(2)
        .context("xtask is not in a target directory")?
        .to_owned())
}

pub fn binary(profile: &str) -> Result<PathBuf> {
    Ok(target_directory()?.join(profile).join("kube-pbs"))
}

/// Unpacks Debian's packages into a directory of this name below the target directory.
pub fn unpack_debian(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let directory = target_directory()?.join(name);
    run(Command::new("sh")
        .arg(repository().join("sandbox/src/unpack-debian.sh"))
        .arg(&directory)
        .args(packages))?;
    Ok(directory)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn cargo(args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(args).current_dir(repository());
    // What `cargo run` set for xtask would make build scripts that watch these variables run again.
    for (name, _) in env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        })
    }) {
        command.env_remove(name);
    }
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {program}; is it installed?"))?;
    ensure!(output.status.success(), "{program} failed with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
