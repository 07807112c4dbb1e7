//! `cargo xtask fuzz`: runs the targets in `fuzz/` one after another, each on one core.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use crate::shell::{self, cargo, repository, target_directory};

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";

/// Each target with a directory of samples, if there is one, and one more sample to start from.
const TARGETS: [(&str, Option<&str>, &str); 6] = [
    (
        "directives",
        Some("syntax/tests/job-scripts"),
        "#PBS -a 203012240800.30 -h -L tasks=2:lprocs=4\n",
    ),
    ("resources", None, "nodes=2:ppn=8:gpus=1:ib+n1,mem=1.5gb,walltime=1:00:00,place=scatter:excl"),
    ("ranges", None, "1,10,50-100:5%5"),
    ("dependencies", None, "afterok:12.pbs:13[].pbs,afteranyarray:14[][2],before:prepare,on:2"),
    (
        "qmgr",
        Some("examples/torque"),
        "c r r start=2030-12-24T08:00:00Z, duration=60; s s comment = \"a\" # b",
    ),
    ("import", Some("examples/torque"), "SRCFG[a] PERIOD=WEEK STARTTIME=5:18:00:00 TASKCOUNT=1\n"),
];

#[derive(clap::Args)]
pub struct Options {
    /// How long to run each target
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run only these
    #[arg(value_parser = TARGETS.map(|(name, ..)| name))]
    targets: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let (tools, fuzz) = (target_directory()?.join("tools"), repository().join("fuzz"));
    shell::run(
        cargo(&["install", "--quiet", "--debug", "--locked", CARGO_FUZZ, "--root"]).arg(&tools),
    )?;
    // The same versions as in the product.
    fs::copy(repository().join("Cargo.lock"), fuzz.join("Cargo.lock"))?;

    let mut failed = Vec::new();
    for (target, samples, sample) in TARGETS {
        if !options.targets.is_empty() && !options.targets.iter().any(|asked| asked == target) {
            continue;
        }
        let corpus = fuzz.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        fs::write(corpus.join("sample"), sample)?;
        let mut command = Command::new(tools.join("bin/cargo-fuzz"));
        // The parsers have no unsafe code, and without a sanitizer stable Rust will do.
        command.args(["run", "--dev", "--sanitizer=none", target]).arg(corpus).args(samples);
        command.args([
            "--",
            "-timeout=10",
            "-max_len=4096",
            "-verbosity=0",
            "-print_final_stats=1",
        ]);
        command.arg(format!("-max_total_time={}", options.seconds)).current_dir(repository());
        println!("Fuzzing {target}");
        failed.extend(shell::run(&mut command).is_err().then_some(target));
    }
    ensure!(failed.is_empty(), "failed: {}; the inputs are in fuzz/artifacts", failed.join(", "));
    Ok(())
}
