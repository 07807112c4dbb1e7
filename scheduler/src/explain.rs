//! Why a job waits. Worked out when asked, so planning never pays for it.

use std::fmt;

use pbs_syntax::{Chunk, Request, Size};

use crate::{Candidate, Cluster, Node, node::Demand, placement::place};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WaitReason {
    SchedulingOff,
    QueueMissing {
        queue: String,
    },
    QueueStopped {
        queue: String,
    },
    QueueLimit {
        queue: String,
        limit: u64,
    },
    ArrayLimit,
    /// Not even an idle cluster could run the job.
    NeverFits {
        obstacle: String,
    },
    /// The job needs nodes that are down or offline.
    NodesUnavailable {
        unavailable: usize,
    },
    Busy {
        cores: u64,
        free_cores: u64,
        memory: Option<Size>,
        free_memory: Size,
    },
}

/// Why `candidate`, which the last plan did not start, is waiting.
pub fn explain(cluster: &Cluster, candidate: &Candidate) -> WaitReason {
    if let Some(reason) = cluster.policy_against(candidate) {
        return reason;
    }
    let request = candidate.request;
    let idle: Vec<_> = cluster.nodes.iter().map(|(name, node)| (name, node.emptied())).collect();
    let idle_nodes = || idle.iter().map(|(name, node)| (*name, node));
    if place(idle_nodes().filter(|(_, node)| node.available), request).is_some() {
        let named = request
            .chunks
            .iter()
            .filter_map(|chunk| Some(chunk.memory?.0 * u64::from(chunk.count)));
        let available = cluster.nodes.values().filter(|node| node.available);
        WaitReason::Busy {
            cores: request.cores(),
            free_cores: cluster.free_cores(),
            memory: named.reduce(u64::saturating_add).map(Size),
            free_memory: Size(available.map(|node| node.free_memory().0).sum()),
        }
    } else if place(idle_nodes(), request).is_some() {
        WaitReason::NodesUnavailable {
            unavailable: idle_nodes().filter(|(_, node)| !node.available).count(),
        }
    } else {
        WaitReason::NeverFits { obstacle: obstacle(&idle, request) }
    }
}

fn obstacle(idle: &[(&pbs_syntax::NodeName, Node)], request: &Request) -> String {
    let of_chunk = |chunk: &Chunk| {
        let called = |name: &String| idle.iter().any(|(own, node)| node.is_called(own, name));
        if let Some(unknown) = chunk.names.iter().find(|name| !called(name)) {
            return Some(format!("no node has the name or property {unknown}"));
        }
        let matching = idle
            .iter()
            .filter(|(own, node)| chunk.names.iter().all(|name| node.is_called(own, name)));
        let matching: Vec<_> = matching.map(|(_, node)| node).collect();
        let (Some(cores), Some(memory)) = (
            matching.iter().map(|node| node.cores()).max(),
            matching.iter().map(|node| node.memory()).max(),
        ) else {
            return Some(format!("no node has all of {}", chunk.names.join(", ")));
        };
        let fitting =
            matching.iter().filter(|node| node.room_for(chunk, Demand::default()) > 0).count();
        if chunk.gpus > 0 {
            Some("it needs GPUs, and no node offers any".to_owned())
        } else if u64::from(chunk.cores) > cores {
            Some(format!("it needs {} cores on one node, and the largest has {cores}", chunk.cores))
        } else if let Some(asked) = chunk.memory.filter(|asked| *asked > memory) {
            Some(format!(
                "it needs {} on one node, and the largest has {}",
                asked.roughly(),
                memory.roughly()
            ))
        } else if chunk.own_node && chunk.count as usize > fitting {
            Some(format!("it needs {} nodes, and the cluster has {fitting} that fit", chunk.count))
        } else {
            None
        }
    };
    let cores: u64 = idle.iter().map(|(_, node)| node.cores()).sum();
    if cores == 0 {
        return "no node has joined".to_owned();
    }
    request.chunks.iter().find_map(of_chunk).unwrap_or_else(|| match request.cores() {
        asked if asked > cores => format!("it needs {asked} cores, and the cluster has {cores}"),
        _ => "the nodes cannot hold all its parts at once".to_owned(),
    })
}

/// The alternate form, `{:#}`, adds what is free at this moment, which would go stale in a status.
impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SchedulingOff => write!(f, "scheduling is off on the server"),
            Self::QueueMissing { queue } => write!(f, "queue {queue} does not exist"),
            Self::QueueStopped { queue } => write!(f, "queue {queue} is stopped (not started)"),
            Self::QueueLimit { queue, limit } => {
                write!(f, "queue {queue} runs at most {limit} jobs at once")
            }
            Self::ArrayLimit => write!(f, "the array has as many elements running as it may"),
            Self::NeverFits { obstacle } => {
                write!(f, "{obstacle}; the job waits for nodes to join")
            }
            Self::NodesUnavailable { unavailable } => {
                write!(f, "it needs nodes that are down or offline ({unavailable} are)")
            }
            Self::Busy { cores, free_cores, memory, free_memory } => {
                let plural = if *cores == 1 { "" } else { "s" };
                write!(f, "waiting for other jobs to end: it needs {cores} core{plural}")?;
                if let Some(memory) = memory {
                    write!(f, " and {}", memory.roughly())?;
                }
                write!(
                    f,
                    "; {free_cores} cores and {} are free over all nodes",
                    free_memory.roughly()
                )
            }
        }
    }
}
