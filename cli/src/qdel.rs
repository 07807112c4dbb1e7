//! `qdel`.

use pbs_protocol::Cancel;
use pbs_syntax::{ErrorCode, IndexSet};

use crate::{Failure, dialect, jobs, server::Route};

/// End jobs: SIGTERM to those that run, and SIGKILL after their kill delay
#[derive(clap::Parser)]
pub struct Args {
    /// Seconds between the two signals, for jobs that name none; or `force`, the same as -p
    #[arg(short = 'W', value_name = "SECONDS", value_parser = read_delay)]
    delay: Option<Delay>,
    /// Add this to the jobs' comments and mail
    #[arg(short = 'm', value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
    /// End the jobs without waiting for their nodes; for operators and managers
    #[arg(short = 'p')]
    purge: bool,
    /// End only these elements of the arrays, such as 5-10
    #[arg(short = 't', value_name = "RANGE")]
    indices: Option<IndexSet>,
    /// Return before the jobs have ended, as is always done
    #[arg(short = 'a')]
    _asynchronous: bool,
    /// Keep trying to reach the server for this long
    #[arg(short = 'b', value_name = "SECONDS")]
    retry_seconds: Option<u64>,
    /// Ids such as 12, 12[] or 12[7], or `all` for every job that you may end
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Delay {
    Seconds(u32),
    Force,
}

fn read_delay(text: &str) -> Result<Delay, &'static str> {
    match text.parse() {
        Ok(seconds @ ..=3600) => Ok(Delay::Seconds(seconds)),
        _ if text == "force" => Ok(Delay::Force),
        _ => Err("give at most 3600 seconds, or force"),
    }
}

pub async fn run(name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let is_all = args.jobs.iter().any(|job| job.eq_ignore_ascii_case("all"));
    if is_all && args.indices.is_some() {
        return Err(ErrorCode::Usage.because("-t needs the id of an array, not all").into());
    }
    let (ids, mut refusals) = jobs::read_ids(if is_all { &[] } else { &args.jobs });
    if ids.is_empty() && !is_all {
        return Err(Failure(refusals));
    }
    let cancel = Cancel {
        jobs: (!is_all).then_some(ids),
        indices: args.indices,
        kill_delay: if let Some(Delay::Seconds(delay)) = args.delay { Some(delay) } else { None },
        message: args.message,
        purge: args.purge || args.delay == Some(Delay::Force),
    };
    let server = crate::server_for(route, args.retry_seconds).await?;
    refusals.extend(server.call(async |server| server.cancel(cancel.clone()).await).await?);
    dialect::conclude(name, &server, refusals).await
}
