//! The commands that make one simple change to jobs: `qhold`, `qrls`, `qrerun`, `qsig`, `qmove`,
//! `qorder` and `qrun`.

use std::io::{self, Write};

use pbs_crds::Phase;
use pbs_protocol::{Action, Control, JobQuery, Selector};
use pbs_syntax::{ErrorCode, HoldSet, IndexSet, JobId, Refusal, signal_number};
use uuid::Uuid;

use crate::{
    Failure, dialect,
    job_options::long_help_only,
    jobs,
    server::{Route, Server},
};

async fn ask(
    server: &Server,
    jobs: Vec<JobId>,
    indices: Option<IndexSet>,
    action: Action,
) -> Result<Vec<Refusal>, Refusal> {
    let control = Control { token: Uuid::new_v4(), jobs, indices, action };
    server.call(async |server| server.control(control.clone()).await).await
}

/// Makes the change to every job that allows it, and reports the others.
pub async fn change(
    name: &str,
    operands: &[String],
    indices: Option<IndexSet>,
    action: Action,
    route: Route,
) -> Result<u8, Failure> {
    let (ids, mut refusals) = jobs::read_ids(operands);
    if ids.is_empty() {
        return Err(Failure(refusals));
    }
    let server = route.server().await?;
    refusals.extend(ask(&server, ids, indices, action).await?);
    dialect::conclude(name, &server, refusals).await
}

#[derive(clap::Parser)]
pub struct Holds {
    /// Letters from u (user), o (operator) and s (system); the last two need those rights
    #[arg(short = 'h', value_name = "HOLDS", default_value = "u")]
    holds: HoldSet,
    /// Only these elements of the arrays, such as 5-10
    #[arg(short = 't', value_name = "RANGE")]
    indices: Option<IndexSet>,
    /// Ids such as 12, 12[] or 12[7]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

impl Holds {
    pub fn definition(about: &'static str) -> clap::Command {
        long_help_only(<Self as clap::CommandFactory>::command().about(about))
    }
}

pub async fn hold(name: &str, args: Holds, route: Route) -> Result<u8, Failure> {
    change(name, &args.jobs, args.indices, Action::Hold(args.holds), route).await
}

pub async fn release(name: &str, args: Holds, route: Route) -> Result<u8, Failure> {
    change(name, &args.jobs, args.indices, Action::Release(args.holds), route).await
}

/// End running jobs and queue them again; for operators and managers
#[derive(clap::Parser)]
pub struct Rerun {
    /// Do so even if a node is down. Be sure that the job is dead there, or it runs twice
    #[arg(short = 'f')]
    force: bool,
    /// OpenPBS's way to say -f
    #[arg(short = 'W', value_name = "force", value_parser = ["force"], hide_possible_values = true)]
    force_word: Option<String>,
    /// Add this to the jobs' comments
    #[arg(short = 'm', value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
    /// Ids such as 12, 12[] or 12[7], or `all` for every running job, which asks first
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn rerun(name: &str, args: Rerun, route: Route) -> Result<u8, Failure> {
    let action =
        Action::Rerun { force: args.force || args.force_word.is_some(), message: args.message };
    if !args.jobs.iter().any(|job| job.eq_ignore_ascii_case("all")) {
        return change(name, &args.jobs, None, action, route).await;
    }
    write!(io::stderr(), "Rerun every running job? (y|[n]) ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !answer.trim_start().starts_with(['y', 'Y']) {
        return Err(ErrorCode::BadInput.because("not confirmed; no job was rerun").into());
    }
    let server = route.server().await?;
    let query = JobQuery { selectors: vec![Selector::All], ..JobQuery::default() };
    let (all, mut refusals) = jobs::list(&server, &query).await?;
    let running = all.iter().filter(|job| job.status.phase == Some(Phase::Running));
    refusals.extend(ask(&server, running.map(|job| job.id).collect(), None, action).await?);
    dialect::conclude(name, &server, refusals).await
}

/// Send a signal to running jobs, or suspend or resume them
#[derive(clap::Parser)]
pub struct Signal {
    /// A name or a number, such as SIGUSR1, USR1 or 10; or, for operators, suspend or resume
    #[arg(short = 's', default_value = "SIGTERM")]
    signal: String,
    /// Return before the signal has arrived, as is always done
    #[arg(short = 'a')]
    _asynchronous: bool,
    /// Ids such as 12, 12[] or 12[7]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn signal(name: &str, args: Signal, route: Route) -> Result<u8, Failure> {
    let action = match args.signal.to_ascii_lowercase().as_str() {
        "suspend" => Action::Suspend,
        "resume" => Action::Resume,
        signal => Action::Signal(signal_number(signal).ok_or_else(|| {
            ErrorCode::UnknownSignal.because(format!(
                "{:?}; give a name such as SIGUSR1, a number, suspend or resume",
                args.signal
            ))
        })?),
    };
    change(name, &args.jobs, None, action, route).await
}

/// Move jobs that are not running to another queue
#[derive(clap::Parser)]
pub struct Move {
    /// The queue to move to
    queue: String,
    /// Ids such as 12 or 12[]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn move_to(name: &str, args: Move, route: Route) -> Result<u8, Failure> {
    match jobs::local_part(&args.queue) {
        "" => Err(ErrorCode::Usage.because("name a queue; there is only one server").into()),
        queue => change(name, &args.jobs, None, Action::Move(queue.to_owned()), route).await,
    }
}

/// Make two jobs that are not running trade places
#[derive(clap::Parser)]
pub struct Order {
    /// An id such as 12 or 12[]
    job: String,
    /// The job to trade places with
    other: String,
}

pub async fn order(name: &str, args: Order, route: Route) -> Result<u8, Failure> {
    change(name, &[args.job], None, Action::Swap(args.other.parse()?), route).await
}

/// Start jobs now, whatever the policy says, if their cores are free; for operators and managers
#[derive(clap::Parser)]
pub struct Run {
    /// The nodes to use, joined by +
    #[arg(short = 'H', value_name = "HOSTS", value_delimiter = '+')]
    hosts: Vec<String>,
    /// Return before the script has started, as is always done
    #[arg(short = 'a')]
    _asynchronous: bool,
    /// Ids such as 12 or 12[7]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

pub async fn run(name: &str, args: Run, route: Route) -> Result<u8, Failure> {
    // In either dialect, any failure of this command is 2.
    let code = change(name, &args.jobs, None, Action::Run { hosts: args.hosts }, route).await?;
    Ok(if code == 0 { 0 } else { 2 })
}
