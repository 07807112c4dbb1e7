//! Shows that the checker can fail, on a scratch copy of the product with a safeguard cut out.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::shell::{self, cargo};

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Safeguard {
    /// A new agent takes over the runs of the last
    Adoption,
}

impl Safeguard {
    /// The file, the text that is the safeguard, and what takes its place.
    fn cut(self) -> [&'static str; 3] {
        match self {
            Self::Adoption => {
                ["node-agent/src/agent.rs", "spool.runs()?", "spool.runs()?.into_iter().take(0)"]
            }
        }
    }

    fn source_without(self) -> Result<String> {
        let [file, safeguard, instead] = self.cut();
        let source = fs::read_to_string(shell::repository().join(file))?;
        ensure!(source.matches(safeguard).count() == 1, "{file} no longer has `{safeguard}` once");
        Ok(source.replace(safeguard, instead))
    }

    /// It has a target directory of its own, so that nothing else can ever run this binary.
    pub fn build_without(self) -> Result<PathBuf> {
        let target = shell::target_directory()?;
        let scratch = target.join("sabotaged");
        fs::create_dir_all(&scratch)?;
        let copy = r#"git ls-files -z | xargs -0 cp --parents --target-directory "$0""#;
        shell::run(
            Command::new("sh").args(["-c", copy]).arg(&scratch).current_dir(shell::repository()),
        )?;
        fs::write(scratch.join(self.cut()[0]), self.source_without()?)?;
        // Not from inside the copy, where cargo would apply both `.cargo/config.toml` files.
        let mut build = cargo(&["build", "--workspace", "--manifest-path"]);
        build.arg(scratch.join("Cargo.toml")).arg("--target-dir").arg(scratch.join("target"));
        shell::run(&mut build)?;
        Ok(scratch
            .join("target")
            .join(target.file_name().unwrap_or_default())
            .join("debug/kube-pbs"))
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn each_safeguard_is_still_where_it_is_cut_out() {
        Safeguard::value_variants().iter().for_each(|cut| _ = cut.source_without().unwrap());
    }
}
