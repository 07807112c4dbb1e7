//! `kube-pbs doctor`: checks the cluster layer by layer, and stops at the first that fails.

mod burn_in;
mod control;
mod hosts;
mod jobs;
mod load;
mod probe;
mod trials;

use std::{
    collections::BTreeSet,
    env,
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use jiff::SignedDuration;
use pbs_protocol::SOCKET_VARIABLE;
use pbs_syntax::{ErrorCode, Refusal};
use tokio::signal::unix::{SignalKind, signal};

use self::{jobs::Runner, probe::Probe};
use crate::{Failure, attributes::one_line, server::Route};

/// Check the cluster, layer by layer
#[derive(clap::Parser)]
pub struct Args {
    /// Namespace for the doctor's jobs, which run as its guest [default: the kubeconfig's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Queue for those jobs [default: the server's]
    #[arg(short, long)]
    queue: Option<String>,
    /// Users who must exist on every node. The real job and the test of paths run as the first
    #[arg(short, long, value_delimiter = ',')]
    user: Vec<String>,
    /// A directory that must be shared, besides the server's sharedPaths; may be repeated
    #[arg(short, long, value_parser = read_path)]
    path: Vec<String>,
    /// Check only these nodes
    #[arg(long, value_delimiter = ',')]
    nodes: Vec<String>,
    /// How long a job may wait for its turn before its check is left out
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = read_duration)]
    wait: Duration,
    /// Then load the nodes for this long, such as 10m or 02:00:00, and name those that stand out
    #[arg(long, value_name = "DURATION", value_parser = read_duration)]
    burn_in: Option<Duration>,
    /// A shell command that puts mpicc and mpirun on PATH, such as 'module load openmpi'
    #[arg(long, value_name = "COMMAND", requires = "burn_in")]
    mpi_setup: Option<String>,
    /// What the doctor's own jobs run
    #[arg(long, hide = true, value_parser = Probe::read)]
    probe: Option<Probe>,
}

fn read_path(text: &str) -> Result<String, &'static str> {
    text.starts_with('/').then(|| text.to_owned()).ok_or("give an absolute path")
}

fn read_duration(text: &str) -> Result<Duration, &'static str> {
    let friendly = || text.parse::<SignedDuration>().ok()?.try_into().ok();
    let length = text.parse().map(pbs_syntax::Duration::to_std).ok().or_else(friendly);
    length
        .filter(|length| (1..=30 * 86_400).contains(&length.as_secs()))
        .ok_or("write a time from 1s to 720h, such as 10m or 02:00:00")
}

/// What is wrong, and what to do about it.
#[derive(Debug, PartialEq)]
struct Trouble {
    what: String,
    fix: String,
}

fn trouble<T>(what: impl Display, fix: impl Display) -> Result<T, Trouble> {
    Err(Trouble { what: what.to_string(), fix: fix.to_string() })
}

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        let fix = match refusal.code {
            ErrorCode::Unauthorized => {
                "run kubectl pbs doctor, with a role from the chart's access"
            }
            _ => {
                "see whether the operator runs, and what it says: kubectl get pods, and kubectl \
                  logs deployment/kube-pbs-operator, in the namespace of kube-pbs"
            }
        };
        Self { what: refusal.detail, fix: fix.to_owned() }
    }
}

/// What a layer that has not failed was found to be. Either part may be empty.
#[derive(Debug, Default, PartialEq)]
struct Finding {
    sound: Option<String>,
    unchecked: Vec<String>,
}

impl Finding {
    fn sound(what: impl Display) -> Self {
        Self { sound: Some(what.to_string()), unchecked: Vec::new() }
    }

    fn unchecked(why: impl Display) -> Self {
        Self { sound: None, unchecked: vec![why.to_string()] }
    }
}

type Verdict = Result<Finding, Trouble>;

/// The failure has been printed.
struct Stopped;

fn say(mark: &str, layer: &str, text: &str) {
    let text = one_line(text.trim());
    let _ = writeln!(io::stdout(), "{mark:<6}{layer:<16}{text}");
}

fn pass<T>(layer: &str, result: Result<T, Trouble>) -> Result<T, Stopped> {
    result.map_err(|Trouble { what, fix }| {
        say("FAIL", layer, &what);
        say("", "fix", &fix);
        Stopped
    })
}

fn tell(layer: &str, verdict: Verdict) -> Result<(), Stopped> {
    let Finding { sound, unchecked } = pass(layer, verdict)?;
    sound.iter().for_each(|what| say("ok", layer, what));
    unchecked.iter().for_each(|why| say("skip", layer, &format!("not checked: {why}")));
    Ok(())
}

/// The first few of what may be thousands.
fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 8;
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

async fn examine(args: &Args, route: Route, runner: &mut Option<Runner>) -> Result<(), Stopped> {
    let client = pass("API", control::client().await)?;
    tell("API", control::api(&client).await)?;
    tell("policy", control::policy(&client).await)?;

    // The way in that goes with the kubeconfig, unless a socket is named, as a sandbox's is.
    let route = if env::var_os(SOCKET_VARIABLE).is_some() { route } else { Route::Kubeconfig };
    let server = route.server_in(args.namespace.clone()).await;
    let server = pass("operator", server.map_err(Trouble::from))?;
    let cluster = pass("operator", control::Cluster::read(&server, &args.nodes).await)?;
    tell("operator", cluster.operator())?;
    tell("scheduling", cluster.scheduling(args.queue.as_deref()))?;
    tell("agents", cluster.agents())?;
    tell("nodes", cluster.nodes())?;

    let runner = runner.insert(Runner::new(client, server, args));
    let usable = cluster.usable_nodes();
    let (surveys, missed) = pass("jobs", hosts::survey(runner, &usable, args).await)?;
    tell("jobs", Ok(missed))?;
    tell("names", hosts::names(&surveys))?;
    tell("clocks", hosts::clocks(&surveys))?;
    tell("users", hosts::users(&surveys, &args.user))?;

    let nodes: Vec<_> = surveys.iter().map(|survey| survey.node.clone()).collect();
    // No one file can show that everything is shared.
    let declared = cluster.server.spec.shared_paths.iter().filter(|path| *path != "/");
    let paths = Vec::from_iter(BTreeSet::from_iter(declared.chain(&args.path).cloned()));
    let user = args.user.first().map(String::as_str);
    tell("shared paths", trials::paths(runner, &nodes, &paths, user).await)?;
    tell("real job", trials::real_job(runner, &nodes, user).await)?;
    tell("impossible job", trials::impossible_job(runner).await)?;
    tell("accounting", control::accounting(&runner.server).await)?;

    let Some(length) = args.burn_in else { return Ok(()) };
    let plan =
        burn_in::Plan { nodes: &usable, paths: &paths, mpi_setup: args.mpi_setup.as_deref() };
    tell("burn-in", plan.carry_out(runner, length).await)
}

/// Exits with 1 if a layer fails.
pub async fn run(_name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    if let Some(probe) = &args.probe {
        return Ok(probe.run()?);
    }
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut runner = None;
    let code = tokio::select! {
        result = examine(&args, route, &mut runner) => u8::from(result.is_err()),
        _ = interrupt.recv() => 130,
        _ = terminate.recv() => 143,
    };
    let Some(mut runner) = runner else { return Ok(code) };
    tokio::select! {
        result = runner.clean_up() => Ok(code.max(pass("clean-up", result).is_err().into())),
        _ = interrupt.recv() => Ok(130),
    }
}
