//! `qstart`, `qstop`, `qenable`, `qdisable` and `qterm`.

use pbs_protocol::Change;
use pbs_syntax::{
    ErrorCode,
    qmgr::{Kind, Operation, Setting, without_server},
};

use crate::{Failure, cluster, finish, server::Route};

const AFTER_QTERM: &str = "\
Scheduling is off: running jobs go on, and new ones are accepted and wait.
Resume with: qmgr -c 'set server scheduling = true'
The server itself runs in Kubernetes, and `helm uninstall` removes it.
";

#[derive(clap::Parser)]
pub struct Args {
    /// Queues, or @SERVER for all of them
    #[arg(required = true, value_name = "QUEUE")]
    queues: Vec<String>,
}

fn switch(attribute: &str, is_on: bool) -> Change {
    Change::Edit(vec![Setting::new(attribute, Operation::Set, is_on)])
}

/// `name` is what the command was called as.
pub async fn run(name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let change = match name {
        "qstart" | "qstop" => switch("started", name == "qstart"),
        _ => switch("enabled", name == "qenable"),
    };
    let (server, mut queues, mut refusals) = (route.server().await?, Vec::new(), Vec::new());
    for operand in &args.queues {
        match without_server(operand) {
            // An empty variable in a script must not mean every queue.
            _ if operand.is_empty() => {
                return Err(ErrorCode::Usage.because("illegally formed destination: ").into());
            }
            "" => {
                queues.extend(cluster::queues(&server).await?.into_iter().map(|queue| queue.name))
            }
            queue => queues.push(queue.to_owned()),
        }
    }
    for queue in queues {
        match cluster::configure(&server, Kind::Queue, &queue, change.clone()).await {
            Ok(notices) => cluster::pass_on(name, &queue, notices),
            Err(refusal) if refusal.code == ErrorCode::Unreachable => return Err(refusal.into()),
            Err(refusal) => refusals.push(refusal),
        }
    }
    finish("", refusals).map(|()| 0)
}

/// Stop scheduling; running jobs go on
#[derive(clap::Parser)]
pub struct Term {
    /// How to stop; only `quick`, which leaves jobs running
    #[arg(short = 't', value_name = "TYPE", value_parser = ["quick"])]
    _manner: Option<String>,
    /// The server, of which there is only one
    #[arg(value_name = "SERVER")]
    _server: Option<String>,
}

pub async fn terminate(name: &str, _: Term, route: Route) -> Result<u8, Failure> {
    let (server, off) = (route.server().await?, switch("scheduling", false));
    cluster::pass_on(name, "the server", cluster::configure(&server, Kind::Server, "", off).await?);
    finish(AFTER_QTERM, Vec::new()).map(|()| 0)
}
