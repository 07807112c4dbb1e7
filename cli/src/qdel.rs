//! `qdel`.

use pbs_protocol::Cancel;
use pbs_syntax::{ErrorCode, IndexSet};

use crate::{Failure, finish, server::Route};

/// End jobs: SIGTERM to those that run, and SIGKILL after their kill delay
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// End only these elements of the arrays, such as 5-10
    #[arg(short = 't', value_name = "RANGE")]
    indices: Option<IndexSet>,
    /// Ids such as 12, 12[] or 12[7], or `all` for every job that you may end
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let is_all = args.jobs.iter().any(|job| job.eq_ignore_ascii_case("all"));
    if is_all && args.indices.is_some() {
        return Err(ErrorCode::Usage.because("-t needs the id of an array, not all").into());
    }
    let (mut ids, mut refusals) = (Vec::new(), Vec::new());
    for job in args.jobs.iter().filter(|_| !is_all) {
        match job.parse() {
            Ok(id) => ids.push(id),
            Err(refusal) => refusals.push(refusal),
        }
    }
    if is_all || !ids.is_empty() {
        let cancel =
            Cancel { jobs: (!is_all).then_some(ids), indices: args.indices, ..Cancel::default() };
        refusals.extend(
            route.server().await?.call(async |server| server.cancel(cancel.clone()).await).await?,
        );
    }
    finish("", refusals).map(|()| 0)
}
