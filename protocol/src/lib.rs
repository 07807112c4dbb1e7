//! The gRPC calls through which commands, node agents and the operator meet.

mod agents;
mod codec;
mod commands;

pub use agents::*;
pub use commands::*;

include!(concat!(env!("OUT_DIR"), "/pbs.Agents.rs"));
include!(concat!(env!("OUT_DIR"), "/pbs.Commands.rs"));

/// The name in the operator's certificate, and the audience of the agents' tokens.
pub const OPERATOR_NAME: &str = "operator.kube-pbs.io";
/// The ConfigMap, in the operator's namespace, whose `ca.crt` vouches for the operator.
pub const CA_CONFIG_MAP: &str = "kube-pbs-ca";
/// The service account that node agents run as.
pub const AGENT_ACCOUNT: &str = "kube-pbs-agent";

/// Where commands find the node agent, unless the variable below says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/kube-pbs/agent.sock";
pub const SOCKET_VARIABLE: &str = "KUBE_PBS_SOCKET";
/// The paths of the calls that an agent passes on for local users.
pub const COMMANDS_PATH: &str = "/pbs.Commands/";
/// The header in which an agent names the local user, as `<uid>:<name>`.
pub const CALLER_HEADER: &str = "pbs-caller";
