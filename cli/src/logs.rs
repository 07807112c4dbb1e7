//! `kube-pbs logs`: a job's output, read from the node where it was written.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use pbs_crds::Phase;
use pbs_protocol::{OutputQuery, Selector};
use pbs_syntax::{ErrorCode, JobId, Refusal, Stream};

use crate::{
    Failure,
    server::{Route, Server},
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
const ARRIVAL: Duration = Duration::from_secs(3);

/// Print a job's standard output and standard error
#[derive(clap::Parser)]
pub struct Args {
    /// Keep printing until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Namespace of a job that is given by name [default: the kubeconfig's, or `default`]
    #[arg(short, long)]
    namespace: Option<String>,
    /// An id such as 12 or 12[7], or the name of a PbsJob, as NAME or NAME[7]
    job: String,
}

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let server = route.server_in(args.namespace.clone()).await?;
    let id = match args.job.parse() {
        Ok(id) => id,
        Err(_) => {
            let (name, element) = args.job.split_at(args.job.find('[').unwrap_or(args.job.len()));
            let name = name.rsplit('/').next().unwrap_or(name).to_owned();
            let namespace = args.namespace.unwrap_or(server.namespace().to_owned());
            let id = find(&server, Selector::Object { namespace, name }).await?;
            format!("{}{element}", id.number).parse()?
        }
    };
    let mut offsets = [(Stream::Output, 0), (Stream::Error, 0)];
    loop {
        // Asked first, so that nothing written before the end is missed.
        let job = server.job(Selector::Id(id)).await?;
        for (stream, offset) in &mut offsets {
            copy(&server, id, *stream, offset).await?;
        }
        match job.status.phase {
            Some(phase) if args.follow && !phase.is_final() => {
                tokio::time::sleep(FOLLOW_INTERVAL).await
            }
            Some(Phase::Succeeded | Phase::Running) | None => return Ok(0),
            Some(phase) => {
                // Silence would leave the reader guessing.
                if offsets.iter().all(|(_, offset)| *offset == 0) {
                    writeln!(
                        io::stderr(),
                        "{id} has no output: {phase:?}: {}",
                        job.status.comment.unwrap_or_default()
                    )?;
                }
                return Ok(0);
            }
        }
    }
}

/// A job that has just been applied takes a moment to reach the server and get its id.
async fn find(server: &Server, name: Selector) -> Result<JobId, Refusal> {
    let since = Instant::now();
    loop {
        match server.job(name.clone()).await {
            Err(Refusal { code: ErrorCode::UnknownJob, .. }) if since.elapsed() < ARRIVAL => {}
            found => return found.map(|job| job.id),
        }
        tokio::time::sleep(FOLLOW_INTERVAL / 5).await;
    }
}

async fn copy(
    server: &Server,
    job: JobId,
    stream: Stream,
    offset: &mut u64,
) -> Result<(), Failure> {
    loop {
        let query = OutputQuery { job, stream, offset: *offset };
        let bytes = server.call(async |server| server.output(query.clone()).await).await??.bytes;
        if bytes.is_empty() {
            return Ok(io::stdout().flush()?);
        }
        *offset += bytes.len() as u64;
        match stream {
            Stream::Output => io::stdout().write_all(&bytes)?,
            Stream::Error => io::stderr().write_all(&bytes)?,
        }
    }
}
