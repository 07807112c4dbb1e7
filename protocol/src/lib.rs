//! The gRPC calls through which commands, node agents and the operator meet.

mod accounting;
mod agents;
mod codec;
mod commands;
mod configure;
mod dashboard;
mod submit_host;
mod tunnel;

pub use accounting::*;
pub use agents::*;
pub use commands::*;
pub use configure::*;
pub use dashboard::*;
pub use submit_host::*;
pub use tunnel::tunnel;

include!(concat!(env!("OUT_DIR"), "/pbs.Agents.rs"));
include!(concat!(env!("OUT_DIR"), "/pbs.Commands.rs"));

/// The name in the operator's certificate, and the audience of the agents' tokens.
pub const OPERATOR_NAME: &str = "operator.kube-pbs.io";
/// The operator's ports: gRPC over TLS, and the HTTP port through which it is tunnelled.
pub const GRPC_PORT: u16 = 15001;
pub const TUNNEL_PORT: u16 = 15002;
/// Where a replica answers the kubelet's probes itself, whoever leads.
pub const PROBE_PORT: u16 = 15000;
/// The tunnel's port as the API server's service proxy names it, and what it upgrades connections to.
pub const TUNNEL_SERVICE: &str = "kube-pbs-operator:tunnel";
pub const TUNNEL_PROTOCOL: &str = "kube-pbs";
/// How many unread bytes a call and a connection may hold. The second is never reached, so a
/// stalled command cannot hold up the orders and reports that share its connection.
pub const CALL_WINDOW: u32 = 256 << 10;
pub const CONNECTION_WINDOW: u32 = i32::MAX as u32;
/// Callers ping the operator this often, and give it up in time to find its successor.
pub const PING_INTERVAL: std::time::Duration = std::time::Duration::from_secs(4);
pub const PING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(7);
/// The header in which a command presents the secret of its `PbsSession`.
pub const SESSION_HEADER: &str = "pbs-session";
/// The ConfigMap, in the operator's namespace, whose `ca.crt` vouches for the operator.
pub const CA_CONFIG_MAP: &str = "kube-pbs-ca";
/// The service account that node agents run as.
pub const AGENT_ACCOUNT: &str = "kube-pbs-agent";

/// The commands that the binary also answers to as a link of that name.
pub const COMMANDS: &[&str] = &[
    "qsub",
    "qstat",
    "qdel",
    "pbsnodes",
    "qnodes",
    "pbsdsh",
    "pbs_tmrsh",
    "kubectl-pbs",
    "qhold",
    "qrls",
    "qalter",
    "qrerun",
    "qsig",
    "qmove",
    "qorder",
    "qselect",
    "qrun",
    "qstart",
    "qstop",
    "qenable",
    "qdisable",
    "qterm",
    "qmgr",
    "tracejob",
    "showq",
    "showstart",
    "checkjob",
];
/// Where commands find the node agent, unless the variable below says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/kube-pbs/agent.sock";
pub const SOCKET_VARIABLE: &str = "KUBE_PBS_SOCKET";
/// The paths of the calls that an agent passes on for local users.
pub const COMMANDS_PATH: &str = "/pbs.Commands/";
/// The header in which an agent names the local user, as `<uid>:<name>`.
pub const CALLER_HEADER: &str = "pbs-caller";
/// The header in which it names that user's primary group.
pub const GROUP_HEADER: &str = "pbs-group";

/// An error with its causes, on one line, as it goes into a status or a log.
pub fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
