//! What a node offers, given what it has and what its template and its `PbsNode` say.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::core::{Selector, SelectorExt};
use pbs_crds::{Mode, NodeFacts, NodeTemplate, SlotKind};
use pbs_syntax::{Domain, IndexSet, Size};

use super::pods::Requests;

pub const DEDICATED_TAINT: &str = "kube-pbs.io/dedicated";

/// What matters here of a Kubernetes Node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Machine {
    pub uid: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub is_cordoned: bool,
    /// Whether an agent can be expected on it without further settings.
    pub is_open: bool,
    /// Those that keep pods off.
    pub taints: Vec<Taint>,
    pub allocatable: Requests,
    pub gives_gpus_to_pods: bool,
    pub address: Option<std::net::IpAddr>,
}

impl Machine {
    /// Kubernetes' way for an administrator to say that a machine is off.
    pub fn is_out_of_service(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == "node.kubernetes.io/out-of-service")
    }
}

impl From<Node> for Machine {
    fn from(node: Node) -> Self {
        let (spec, labels) =
            (node.spec.unwrap_or_default(), node.metadata.labels.unwrap_or_default());
        let taints: Vec<_> = spec
            .taints
            .into_iter()
            .flatten()
            .filter(|taint| taint.effect != "PreferNoSchedule")
            .collect();
        // Kubernetes' own taints come and go with the node's health.
        let is_tolerated = |taint: &Taint| {
            taint.key.starts_with("node.kubernetes.io/") || taint.key == DEDICATED_TAINT
        };
        let status = node.status.unwrap_or_default();
        let is_linux = labels.get("kubernetes.io/os").is_none_or(|os| os == "linux");
        Self {
            uid: node.metadata.uid,
            is_cordoned: spec.unschedulable == Some(true),
            is_open: is_linux && taints.iter().all(is_tolerated),
            allocatable: Requests::of(status.allocatable.as_ref()),
            gives_gpus_to_pods: status
                .allocatable
                .iter()
                .flatten()
                .any(|(name, amount)| name.contains("gpu") && amount.0 != "0"),
            address: status
                .addresses
                .iter()
                .flatten()
                .filter(|address| address.type_ == "InternalIP")
                .find_map(|address| address.address.parse().ok()),
            taints,
            labels,
        }
    }
}

/// The first template that selects these labels. Where there are none at all, every node joins.
pub fn template_for(
    templates: &[NodeTemplate],
    labels: &BTreeMap<String, String>,
) -> Option<NodeTemplate> {
    let selects = |template: &&NodeTemplate| {
        Selector::try_from(template.selector.clone().unwrap_or_default())
            .is_ok_and(|selector| selector.matches(labels))
    };
    templates
        .iter()
        .find(selects)
        .cloned()
        .or_else(|| templates.is_empty().then(NodeTemplate::default))
}

pub fn problem_with(template: &NodeTemplate) -> Option<String> {
    let selector = Selector::try_from(template.selector.clone().unwrap_or_default())
        .err()
        .map(|error| error.to_string());
    let memory = template
        .reserved_memory
        .as_ref()
        .and_then(|size| size.0.parse::<Size>().err())
        .map(|refusal| refusal.detail);
    let bounds = match (template.mode, template.min_cores, template.max_cores) {
        (Some(Mode::Dedicated), Some(_), _) | (Some(Mode::Dedicated), _, Some(_)) => {
            Some("minCores and maxCores are for shared nodes".to_owned())
        }
        (_, Some(least), Some(most)) if least > most => {
            Some(format!("minCores is {least}, above maxCores"))
        }
        _ => None,
    };
    selector
        .or(memory)
        .or(bounds)
        .map(|problem| format!("node template {}: {problem}", template.name))
}

/// The slots and memory for jobs, or why the settings cannot be met. `np` beats the template's.
pub fn offer(
    facts: &NodeFacts,
    template: &NodeTemplate,
    np: Option<u32>,
) -> Result<Vec<Domain>, String> {
    let total: u64 = facts.domains.iter().map(|domain| domain.memory.0).sum();
    let reserved_memory = match &template.reserved_memory {
        Some(size) => {
            size.0.parse::<Size>().map_err(|refusal| format!("reservedMemory: {refusal}"))?.0
        }
        None => total / 16,
    };
    if reserved_memory >= total {
        return Err(format!(
            "reservedMemory is {} and the machine has {}",
            Size(reserved_memory),
            Size(total).roughly()
        ));
    }

    let reserved_cores = template.reserved_cores.unwrap_or(0);
    let slots_of = |domain: &Domain| -> Vec<u32> {
        let cores = domain.cores.iter().filter(|core| *core >= reserved_cores);
        match template.slots {
            Some(SlotKind::Threads) => cores
                .filter_map(|core| facts.cores.get(core as usize))
                .flat_map(IndexSet::iter)
                .collect(),
            Some(SlotKind::Cores | SlotKind::Auto) | None => cores.collect(),
        }
    };
    let slots: Vec<_> = facts.domains.iter().map(slots_of).collect();
    let available = slots.iter().map(Vec::len).sum();
    let mut wanted = np.or(template.np).map_or(available, |np| np as usize);
    if available == 0 {
        return Err(format!(
            "{reserved_cores} of the machine's {} cores are kept for the system, which leaves none; lower reservedCores, or use mode: dedicated",
            facts.cores.len()
        ));
    } else if wanted > available {
        return Err(format!(
            "np is {wanted} and the machine has {available} slots for jobs; lower np, or leave it out"
        ));
    }

    let offered = |(domain, slots): (&Domain, Vec<u32>)| {
        let taken = wanted.min(slots.len());
        wanted -= taken;
        let kept = u128::from(reserved_memory) * u128::from(domain.memory.0) / u128::from(total);
        Domain {
            cores: slots.into_iter().take(taken).collect(),
            gpus: IndexSet::default(),
            memory: Size(domain.memory.0 - kept as u64).roughly(),
        }
    };
    Ok(facts.domains.iter().zip(slots).map(offered).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn offered(template: Value) -> Result<String, String> {
        let facts = json!({
            "domains": [{"cores": "0-1", "memory": "16gb"}, {"cores": "2-3", "memory": "16gb"}],
            "cores": ["0,4", "1,5", "2,6", "3,7"], "isolation": "cgroup-v2", "uname": "",
        });
        let domains = offer(&from_value(facts).unwrap(), &from_value(template).unwrap(), None)?;
        Ok(domains
            .iter()
            .map(|domain| format!("{} {}", domain.cores, domain.memory))
            .collect::<Vec<_>>()
            .join(" | "))
    }

    #[test]
    fn reservations_and_np_come_off_what_the_machine_has() {
        assert_eq!(offered(json!({"name": "t"})).unwrap(), "0-1 15gb | 2-3 15gb");
        assert_eq!(
            offered(json!({"name": "t", "reservedCores": 1, "np": 2, "reservedMemory": "8Gi"}))
                .unwrap(),
            "1 12gb | 2 12gb"
        );
        assert_eq!(
            offered(json!({"name": "t", "reservedCores": 1, "slots": "threads"})).unwrap(),
            "1,5 15gb | 2-3,6-7 15gb"
        );
    }

    #[test]
    fn auto_slots_are_threads_only_where_np_counts_them() {
        let mut state = crate::state::State::default();
        let spec = json!({"nodeTemplates": [{"name": "t", "slots": "auto"}]});
        state.set_server(from_value(json!({"metadata": {}, "spec": spec})).ok());
        let facts = json!({
            "domains": [{"cores": "0-1", "memory": "16gb"}], "cores": ["0,2", "1,3"], "isolation": "cgroup-v2", "uname": "",
        });
        for (np, are_threads, fits) in [(2, false, true), (4, true, true), (5, true, false)] {
            let node = json!({"metadata": {}, "spec": {"np": np}, "status": {"facts": facts}});
            state.set_node("n".into(), from_value(node).ok());
            let node = &state.nodes[&"n".into()];
            assert_eq!(
                (node.has_thread_slots(), node.problem.is_none()),
                (are_threads, fits),
                "{np}"
            );
        }
    }

    #[test]
    fn more_than_the_machine_has_is_refused() {
        assert!(
            offered(json!({"name": "t", "np": 5})).unwrap_err().contains("the machine has 4 slots")
        );
        assert!(offered(json!({"name": "t", "reservedCores": 4})).is_err());
        assert!(offered(json!({"name": "t", "reservedMemory": "32gb"})).is_err());
    }
}
