//! `cargo xtask chaos`: jobs of every kind run through faults of every kind, and then what they
//! recorded of themselves is compared with what the API server says.
//!
//! It all happens in PID, mount and network namespaces of its own, so no fault can reach anything
//! else. The seed fixes the jobs and the faults, but not how they fall in time.

mod check;
mod cluster;
mod evidence;
mod faults;
mod handover;
mod sabotage;
mod workload;

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use self::{cluster::Cluster, evidence::Evidence, sabotage::Safeguard};
use crate::shell::{self, cargo};

const NODES: usize = 6;
/// The exit code for a run that went to its end, and broke a promise.
const BROKEN: i32 = 3;

#[derive(clap::Args)]
pub struct Options {
    /// Chooses the jobs and the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For how long jobs are submitted and faults happen
    #[arg(long, default_value_t = 5.0)]
    minutes: f64,
    /// First time this many changes of leader of each kind, with no other fault
    #[arg(long, default_value_t = 0)]
    handovers: usize,
    /// Test a scratch copy with this safeguard removed, and succeed only if the checker objects
    #[arg(long, value_name = "SAFEGUARD")]
    without: Option<Safeguard>,
    /// Test this binary instead of a debug build
    #[arg(long, conflicts_with = "without")]
    binary: Option<PathBuf>,
    /// Set once the namespaces and the sandbox are there
    #[arg(long, hide = true)]
    inside: bool,
}

/// The run that is part of `cargo xtask test`.
pub fn run_briefly() -> Result<()> {
    let binary = Some(shell::binary("debug")?);
    run(&Options { seed: 1, minutes: 0.6, handovers: 0, without: None, binary, inside: false })
}

pub fn run(options: &Options) -> Result<()> {
    if options.inside {
        return run_inside(options);
    }
    ensure!(shell::is_root(), "chaos needs root, for namespaces and file systems of its own");
    let binary = match (&options.binary, options.without) {
        (Some(binary), _) => binary.canonicalize().context("cannot find the binary")?,
        (None, Some(safeguard)) => safeguard.build_without()?,
        (None, None) => {
            // Building every program would replace this one, which must be run again.
            let mut build = cargo(&["build", "--workspace", "--bin", "kube-pbs"]);
            shell::run(&mut build).and(shell::binary("debug"))?
        }
    };
    // Whatever must be downloaded is, while there is a network.
    shell::run(Command::new(&binary).args(["sandbox", "--nodes=1", "--", "true"]))?;

    let directory = shell::target_directory()?.join(format!("chaos-{}", options.seed));
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir(&directory)?;
    let status = Command::new("unshare")
        .args(["--pid", "--fork", "--kill-child", "--mount-proc", "--net"])
        // The shell stays, to reap the orphans.
        .args(["sh", "-ec", r#"ip link set lo up; "$@"; exit"#, "chaos"])
        .arg(binary)
        .args(["sandbox", "--operators=2", &format!("--nodes={NODES}")])
        .args([&format!("--cores={}", cluster::cores_per_node()?), "--"])
        .arg(env::current_exe()?)
        .args(["chaos", "--inside", &format!("--seed={}", options.seed)])
        .args([
            format!("--minutes={}", options.minutes),
            format!("--handovers={}", options.handovers),
        ])
        .current_dir(&directory)
        .status()?;
    match (status.code(), options.without) {
        (Some(0), None) => Ok(fs::remove_dir_all(directory)?),
        (Some(BROKEN), Some(_)) => {
            println!("The checker objects, as it should.");
            Ok(fs::remove_dir_all(directory)?)
        }
        (Some(0), Some(_)) => bail!("the checker did not miss the safeguard; try a longer run"),
        _ => bail!("the run failed; its records and logs are in {}", directory.display()),
    }
}

fn run_inside(options: &Options) -> Result<()> {
    let directory = env::current_dir()?;
    let cluster = Cluster::prepare(NODES)?;
    let outcome = handover::measure(&cluster, options.handovers)
        .and_then(|()| gather(&cluster, &directory, options));
    cluster.take_apart(&directory)?;
    let evidence = outcome?;
    fs::write(
        directory.join("story"),
        format!("{:#?}\n{:#?}", evidence.faults, evidence.submitted),
    )?;

    let violations = check::violations(&evidence);
    report(&evidence);
    violations.iter().take(40).for_each(|violation| println!("{violation}"));
    println!(
        "Violations: {}",
        tally(violations.iter().map(|violation| format!("{:?}", violation.kind)))
    );
    if !violations.is_empty() {
        std::process::exit(BROKEN);
    }
    Ok(())
}

fn gather(cluster: &Cluster, directory: &Path, options: &Options) -> Result<Evidence> {
    let script = directory.join("job.sh");
    fs::write(&script, include_str!("job.sh"))?;
    let until = Instant::now() + Duration::try_from_secs_f64(60.0 * options.minutes)?;
    let mut random = fastrand::Rng::with_seed(options.seed);
    let for_faults = random.fork();
    let (submitted, faults) = thread::scope(|scope| {
        let faults = scope.spawn(|| faults::inflict(cluster, for_faults, until));
        (workload::submit(cluster, &script, random, until), joined(faults))
    });
    let (submitted, faults) = (submitted?, faults?);

    let records = directory.join("records");
    cluster.await_end_of_jobs();
    let objects = cluster.insist("kubectl get pbsjobs -A -o json")?;
    fs::write(directory.join("jobs.json"), &objects)?;
    Ok(Evidence {
        submitted,
        faults,
        leftovers: cluster.leftovers(),
        runs: evidence::read_runs(&fs::read_to_string(records)?)?,
        stored: evidence::read_jobs(&serde_json::from_str(&objects)?),
    })
}

fn joined<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// How many there are, and how many of each.
fn tally(names: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let each: String = counts.iter().map(|(name, count)| format!("\n{count:>8} {name}")).collect();
    format!("{}{each}", counts.values().sum::<usize>())
}

fn report(Evidence { submitted, faults, runs, stored, .. }: &Evidence) {
    let results = stored.iter().flat_map(|job| job.results.values());
    println!("Faults: {}", tally(faults.iter().map(|fault| fault.name.clone())));
    println!("Submissions: {}", tally(submitted.iter().map(|job| job.kind.to_owned())));
    println!(
        "Of those, not acknowledged: {}",
        submitted.iter().filter(|job| job.id.is_none()).count()
    );
    println!(
        "Results of jobs and array elements: {}",
        tally(results.map(|result| result.reason.clone()))
    );
    println!(
        "Starts: {} of {} jobs and elements",
        runs.values().map(Vec::len).sum::<usize>(),
        runs.len()
    );
}
