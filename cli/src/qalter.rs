//! `qalter`. Its options mean what `qsub`'s do, and are read by the same code.

use std::env;

use clap::{ArgMatches, arg};
use pbs_protocol::Action;
use pbs_syntax::{ErrorCode, HoldSet, IndexSet, JobOptions, QsubArgs, Refusal};

use crate::{Failure, control, job_options, server::Route, surroundings};

const AS_IN_QSUB: &str = "aAcejkKlLmMnNopPrSuvW";

pub fn definition() -> clap::Command {
    job_options::with_options(clap::Command::default(), |letter| AS_IN_QSUB.contains(letter))
        .about("Change jobs")
        .args([
            arg!(holds: -h <HOLDS> "Replace the holds: letters from u, o and s, or n for none")
                .value_parser(str::parse::<HoldSet>),
            arg!(range: -t <RANGE> "%LIMIT changes how many elements of an array run at once"),
            arg!(asynchronous: -q "Return before the nodes know of the change, as is always done"),
            arg!(jobs: <JOB>... "Ids such as 12, 12[] or 12[7]"),
        ])
        .after_help("-l and -v change only the resources and variables that they name.")
}

pub async fn run(name: &str, matches: ArgMatches, route: Route) -> Result<u8, Failure> {
    let mut args = QsubArgs::default();
    args.read_words(job_options::words(&matches, AS_IN_QSUB))?;
    if args.block {
        return Err(ErrorCode::Usage.because("-W block is only for qsub").into());
    }
    surroundings::require_caller(args.user.as_deref(), route)?;
    surroundings::export(&mut args)?;
    let QsubArgs { mut options, warnings, user, .. } = args;
    surroundings::resolve_start(&mut options)?;
    if route.socket().is_some() {
        for path in [&mut options.output_path, &mut options.error_path].into_iter().flatten() {
            start_here(path)?;
        }
        surroundings::mark_directories(&mut options);
    }
    let indices = match matches.get_one::<String>("range") {
        Some(range) => read_range(range, &mut options)?,
        None => None,
    };
    let holds = matches.get_one::<HoldSet>("holds").cloned();
    if options == JobOptions::default() && holds.is_none() && user.is_none() {
        let cause = warnings.first().map_or("name what to change", String::as_str);
        return Err(ErrorCode::Usage.because(format!("nothing to alter: {cause}")).into());
    }
    warnings.iter().for_each(|warning| eprintln!("{name}: warning: {warning}"));
    let jobs: Vec<String> = matches.get_many("jobs").into_iter().flatten().cloned().collect();
    let action = Action::Alter { options: Box::new(options), holds };
    control::change(name, &jobs, indices, action, route).await
}

/// `RANGE` picks elements, and `%LIMIT` is a change.
fn read_range(text: &str, options: &mut JobOptions) -> Result<Option<IndexSet>, Refusal> {
    let (range, limit) = text.split_at(text.find('%').unwrap_or(text.len()));
    options.array = (!limit.is_empty()).then(|| limit.into());
    (!range.is_empty()).then(|| range.parse()).transpose()
}

/// The job would take a relative path to start where it was submitted.
fn start_here(path: &mut String) -> Result<(), Failure> {
    if !path.starts_with(['/', '$', '~']) && !path.contains(':') {
        *path = surroundings::text("the path", env::current_dir()?.join(&path).into())?;
    }
    Ok(())
}
