//! `simulate`: what a policy would have made of a trace. It needs no cluster.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use flate2::read::MultiGzDecoder;
use pbs_scheduler::simulate::{Report, Trace, replay};
use pbs_syntax::{Duration, ErrorCode, Policy, Refusal};
use serde_json::{Value, json};

use crate::{Failure, server::Route};

/// Some ten million jobs.
const MOST_BYTES: u64 = 1 << 30;
/// The fields of a policy that bear on a trace, which has no queues, accounts or switches.
const SETTINGS: &[&str] = &[
    "reservationDepth",
    "waitWeight",
    "sizeWeight",
    "shortWeight",
    "fairShareWeight",
    "fairShareHalfLife",
    "starvationTime",
];
const ALLOWANCES: &[&str] = &["share", "maxRunning", "maxCores"];

/// Replay a workload trace through the scheduler
#[derive(clap::Parser)]
pub struct Args {
    /// A job log in the Standard Workload Format, plain or gzipped
    trace: PathBuf,
    /// How the jobs are ordered
    #[arg(long, default_value = "default", value_parser = ["fifo", "easy", "default"])]
    policy: String,
    /// Change a field of the policy, such as shortWeight=50 or users.12.share=30
    #[arg(long, value_name = "FIELD=VALUE")]
    set: Vec<String>,
    /// The machine's size, instead of the trace's MaxProcs
    #[arg(long)]
    cores: Option<u64>,
    /// Have the jobs arrive this many times as fast
    #[arg(long, default_value_t = 1.0, value_parser = read_load)]
    load: f64,
    /// Run the jobs as if none had a walltime
    #[arg(long)]
    no_walltimes: bool,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(_name: &str, args: Args, _route: Route) -> Result<u8, Failure> {
    let report = simulate(&args)?;
    let text = if args.json { format!("{}\n", json!(report)) } else { table(&report) };
    crate::finish(&text, Vec::new()).map(|()| 0)
}

fn simulate(args: &Args) -> Result<Report, Refusal> {
    let policy = policy(args)?;
    let mut trace = read(&args.trace).map_err(|refusal| refusal.within(args.trace.display()))?;
    for job in &mut trace.jobs {
        job.submitted = (job.submitted as f64 / args.load) as i64;
        job.walltime.take_if(|_| args.no_walltimes);
    }
    let cores = args.cores.or(trace.cores).ok_or_else(|| {
        ErrorCode::BadInput
            .because("the trace has no MaxProcs line; give the machine's size with --cores")
    })?;
    replay(&trace, cores, &policy)
}

fn read_load(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|load| (0.01..=100.0).contains(load))
        .ok_or("use a number from 0.01 to 100")
}

fn read(path: &Path) -> Result<Trace, Refusal> {
    let file = fs::File::open(path);
    let is_gzipped = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    let mut bytes = Vec::new();
    let read = file.and_then(|file| {
        let text: Box<dyn Read> =
            if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        text.take(MOST_BYTES + 1).read_to_end(&mut bytes)
    });
    match read {
        Ok(size) if size as u64 <= MOST_BYTES => Trace::read(&String::from_utf8_lossy(&bytes)),
        Ok(_) => Err(ErrorCode::BadInput.because("it is over the limit of 1 GiB")),
        Err(error) => Err(ErrorCode::BadInput.because(error.to_string())),
    }
}

fn policy(args: &Args) -> Result<Policy, Refusal> {
    let mut fields = json!({"order": args.policy});
    let mut policy = serde_json::from_value(fields.clone());
    for setting in &args.set {
        let refuse =
            |why: String| ErrorCode::IllegalValue.because(format!("--set {setting}: {why}"));
        let (name, text) =
            setting.split_once('=').ok_or_else(|| refuse("write FIELD=VALUE".into()))?;
        let field = match name.split('.').collect::<Vec<_>>()[..] {
            [name] if SETTINGS.contains(&name) => &mut fields[name],
            [kind @ ("users" | "groups"), who, name] if ALLOWANCES.contains(&name) => {
                &mut fields[kind][who][name]
            }
            _ => {
                let (settings, allowances) = (SETTINGS.join(", "), ALLOWANCES.join(", "));
                let known = format!("use {settings}; or users.ID. or groups.ID. with {allowances}");
                return Err(refuse(known));
            }
        };
        *field = text.parse().map_or_else(|_| text.into(), Value::Number);
        policy =
            Ok(serde_json::from_value(fields.clone())
                .map_err(|error| refuse(error.to_string()))?);
    }
    policy.map_err(|error| ErrorCode::IllegalValue.because(error.to_string()))
}

fn table(report: &Report) -> String {
    let rows = [
        ("Jobs", format!("{} ({} dropped)", report.jobs, report.dropped)),
        ("Mean bounded slowdown", format!("{:.1}", report.mean_bounded_slowdown)),
        ("Mean wait", Duration(report.mean_wait_s.round() as u64).to_string()),
        ("Longest wait", Duration(report.max_wait_s as u64).to_string()),
        ("Utilization", format!("{:.1}%", 100.0 * report.utilization)),
    ];
    rows.map(|(name, value)| format!("{name:<23}{value}\n")).concat()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use clap::Parser;

    use super::*;

    /// On 4 cores: 3 for 100 s, then all 4 for 100 s, then 1 for 50 s, which can backfill.
    const TRACE: &str = "; MaxProcs: 4\n\
        1 0 0 100 3 -1 -1 3 100 -1 1 1 1 -1 -1 -1 -1 -1\n\
        2 10 0 100 4 -1 -1 4 100 -1 1 1 1 -1 -1 -1 -1 -1\n\
        3 20 0 50 1 -1 -1 1 50 -1 1 2 1 -1 -1 -1 -1 -1\n";

    fn simulate_with(name: &str, bytes: &[u8], flags: &str) -> Result<Report, String> {
        let path = std::env::temp_dir().join(format!("{}-{name}", uuid::Uuid::new_v4()));
        fs::write(&path, bytes).unwrap();
        let args = ["simulate", path.to_str().unwrap()].into_iter().chain(flags.split_whitespace());
        let report = simulate(&Args::parse_from(args));
        fs::remove_file(&path).unwrap();
        report.map_err(|refusal| refusal.detail)
    }

    #[test]
    fn flags_change_the_outcome() {
        for (flags, longest_wait) in [
            ("--policy easy", 90),
            ("--policy fifo", 180),
            ("--policy easy --no-walltimes", 180),
            ("--policy fifo --load 2", 190),
            ("--cores 8", 0),
            ("--cores 8 --set users.1.maxRunning=1 --set starvationTime=1:00", 90),
        ] {
            let report = simulate_with("a.swf", TRACE.as_bytes(), flags).unwrap();
            assert_eq!(report.max_wait_s, longest_wait, "{flags}");
        }
    }

    #[test]
    fn a_gzipped_trace_is_read_and_a_cut_one_refused() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(TRACE.as_bytes()).unwrap();
        let bytes = gzip.finish().unwrap();
        let report = simulate_with("a.swf.gz", &bytes, "--policy easy").unwrap();
        let figures = json!({
            "jobs": 3, "dropped": 0, "mean_bounded_slowdown": 1.3, "mean_wait_s": 30.0,
            "max_wait_s": 90, "utilization": 0.9375,
        });
        assert_eq!(json!(report), figures);
        assert!(simulate_with("a.swf.gz", &bytes[..40], "").unwrap_err().contains("a.swf.gz: "));
    }

    #[test]
    fn bad_settings_are_named() {
        for (flags, words) in [
            ("--set shortWieght=1", "use reservationDepth"),
            ("--set shortWeight=-1", "--set shortWeight=-1: invalid value"),
            ("--set starvationTime=2h", "not a length of time"),
            ("--set users.1.maxCores=2", "a job can never start"),
            ("--cores 0", "must have 1 to"),
        ] {
            let error = simulate_with("a.swf", TRACE.as_bytes(), flags).unwrap_err();
            assert!(error.contains(words), "{flags}: {error}");
        }
    }
}
