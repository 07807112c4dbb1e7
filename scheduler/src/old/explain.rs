//! Why a job waits. Worked out when asked, so planning never pays for it.

use std::{collections::BTreeMap, fmt};

use pbs_syntax::{Chunk, NodeName, Request, Size};

use super::{Candidate, Cluster, Node, node::Demand, placement::place};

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
    /// There is room on shared nodes, which is being claimed from Kubernetes.
    Claiming,
    /// No job stands in the way, but what pods request does.
    Pods {
        cores: u64,
        pod_cores: u64,
        pod_memory: Size,
        free_cores: u64,
        free_memory: Size,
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
    let fits = |nodes: &Nodes, is_usable: fn(&Node) -> bool| {
        place(nodes.iter().filter(|(_, node)| is_usable(node)), request).is_some()
    };
    let stretched = cluster.stretched();
    let without_jobs: Nodes =
        stretched.nodes.iter().map(|(name, node)| (name.clone(), node.emptied())).collect();
    let mut idle = without_jobs.clone();
    idle.values_mut().for_each(|node| node.share = None);

    let available = || stretched.nodes.values().filter(|node| node.available);
    let (cores, free_cores) = (request.cores(), stretched.free_cores());
    let free_memory = Size(available().map(|node| node.free_memory().0).sum());
    let pods = || available().filter_map(|node| node.share.as_ref()).map(|share| share.pods);
    if pods().next().is_some() && fits(&stretched.nodes, |node| node.available) {
        WaitReason::Claiming
    } else if fits(&without_jobs, |node| node.available) {
        let named = request
            .chunks
            .iter()
            .filter_map(|chunk| Some(chunk.memory?.0.saturating_mul(chunk.count.into())));
        WaitReason::Busy {
            cores,
            free_cores,
            memory: named.reduce(u64::saturating_add).map(Size),
            free_memory,
        }
    } else if fits(&idle, |node| node.available) {
        let (pod_cores, pod_memory) =
            (pods().map(|pods| pods.cores).sum(), Size(pods().map(|pods| pods.memory).sum()));
        WaitReason::Pods { cores, pod_cores, pod_memory, free_cores, free_memory }
    } else if fits(&idle, |_| true) {
        WaitReason::NodesUnavailable {
            unavailable: idle.values().filter(|node| !node.available).count(),
        }
    } else {
        WaitReason::NeverFits { obstacle: obstacle(&idle, request) }
    }
}

type Nodes = BTreeMap<NodeName, Node>;

fn obstacle(idle: &Nodes, request: &Request) -> String {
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
        let gpus = matching.iter().map(|node| node.gpus()).max().unwrap_or(0);
        if u64::from(chunk.gpus) > gpus {
            Some(format!(
                "it needs {} GPUs on one node, and the most that any offers is {gpus}",
                chunk.gpus
            ))
        } else if u64::from(chunk.cores) > cores {
            let is_shared = matching.iter().any(|node| node.ceiling.is_some());
            let fix = if is_shared {
                format!(
                    " beside its pods, so ppn={cores} fits; `mode: dedicated` in a node template offers every core"
                )
            } else {
                String::new()
            };
            Some(format!(
                "it needs {} cores on one node, and the largest has {cores}{fix}",
                chunk.cores
            ))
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
    let cores: u64 = idle.values().map(Node::cores).sum();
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
            Self::Claiming => {
                write!(f, "its cores are being claimed from Kubernetes, with ballast pods")
            }
            Self::Pods { cores, pod_cores, pod_memory, free_cores, free_memory } => {
                write!(f, "waiting for pods to leave room: it needs {cores} of the cores")?;
                if !f.alternate() {
                    return Ok(());
                }
                let (pod_memory, free_memory) = (pod_memory.roughly(), free_memory.roughly());
                write!(
                    f,
                    "; pods request {pod_cores} and {pod_memory}, and {free_cores} and {free_memory} are free"
                )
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
