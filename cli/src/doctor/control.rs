//! The layers that are checked by asking: Kubernetes, the operator, and what it knows of the nodes.

use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::{Api, Client, Config, Resource};
use pbs_crds::{Condition, PbsJob, PbsQueue};
use pbs_protocol::{NodeView, QueueView, RecordQuery, ServerView};

use super::{Finding, Trouble, Verdict, listed, trouble};
use crate::{Failure, cluster, report::read_records, server::Server};

const POLICY: &str = "kube-pbs";
const OLDEST_MINOR: u32 = 33;
const API_TIMEOUT: Duration = Duration::from_secs(20);
const APPLY_POLICY: &str = "run helm upgrade again, or kubectl apply -f crds/policy.yaml";
const CHECK_KUBECTL: &str = "see that kubectl get nodes works, with KUBECONFIG set if need be";

pub async fn client() -> Result<Client, Trouble> {
    let unusable = |error: &dyn std::error::Error| Trouble {
        what: format!("there is no kubeconfig that works: {error}"),
        fix: CHECK_KUBECTL.to_owned(),
    };
    let mut config = Config::infer().await.map_err(|error| unusable(&error))?;
    (config.connect_timeout, config.read_timeout) = (Some(API_TIMEOUT), Some(API_TIMEOUT));
    config.try_into().map_err(|error| unusable(&error))
}

fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

fn no_answer<T>(error: kube::Error) -> Result<T, Trouble> {
    trouble(format!("the API server cannot be used: {error}"), CHECK_KUBECTL)
}

pub async fn api(client: &Client) -> Verdict {
    let version = client.apiserver_version().await.or_else(no_answer)?;
    let name = &version.git_version;
    // Hosted clusters write "33+".
    if version.minor.trim_end_matches('+').parse().is_ok_and(|minor: u32| minor < OLDEST_MINOR) {
        let fix = format!("upgrade it to 1.{OLDEST_MINOR} or newer");
        return trouble(format!("Kubernetes {name} is too old"), fix);
    }
    let served = match client.list_api_group_resources(&PbsJob::api_version(&())).await {
        Err(error) if has_code(&error, 404) => Vec::new(),
        answer => answer.or_else(no_answer)?.resources,
    };
    let definitions = pbs_crds::definitions();
    let kinds = definitions.iter().filter_map(|kind| kind["spec"]["names"]["kind"].as_str());
    match listed(kinds.filter(|kind| !served.iter().any(|resource| resource.kind == *kind))) {
        none if none.is_empty() => Ok(Finding::sound(format!("Kubernetes {name}, with every CRD"))),
        missing => trouble(
            format!("there is no CRD for {missing}"),
            "install or upgrade the chart, or run kube-pbs apply-definitions",
        ),
    }
}

pub async fn policy(client: &Client) -> Verdict {
    let policies = Api::<ValidatingAdmissionPolicy>::all(client.clone());
    let bindings = Api::<ValidatingAdmissionPolicyBinding>::all(client.clone());
    let binding = match tokio::try_join!(policies.get_opt(POLICY), bindings.get_opt(POLICY)) {
        Ok((Some(_), Some(binding))) => binding,
        Ok((policy, _)) => {
            let part = if policy.is_some() { "'s binding" } else { "" };
            let what = format!("the admission policy{part} is missing, so no job is accepted");
            return trouble(what, APPLY_POLICY);
        }
        Err(error) if has_code(&error, 403) => {
            return Ok(Finding::unchecked("you may not read it; the operator's word follows"));
        }
        Err(error) => return no_answer(error),
    };
    let actions = binding.spec.and_then(|spec| spec.validation_actions).unwrap_or_default();
    match actions.iter().any(|action| action == "Deny") {
        true => Ok(Finding::sound("the admission policy is bound, and denies")),
        false => trouble("the admission policy is bound without the action Deny", APPLY_POLICY),
    }
}

pub async fn accounting(server: &Server) -> Verdict {
    let query = RecordQuery { job: "0".parse().ok(), ..RecordQuery::default() };
    match read_records(server, &query, |_| Ok(())).await {
        Ok(()) => Ok(Finding::sound("records can be read")),
        Err(Failure(refusals)) => trouble(
            listed(refusals),
            "mend the database or its URL in the Secret; after changing the Secret, restart the \
             operator. Records wait on the nodes meanwhile",
        ),
    }
}

/// What the operator says of itself, the queues and the nodes to be checked.
pub struct Cluster {
    pub server: ServerView,
    queues: Vec<QueueView>,
    nodes: Vec<NodeView>,
}

fn condition<'a>(conditions: &'a [Condition], kind: &str, status: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.kind == kind && condition.status == status)
}

fn has_state(node: &NodeView, state: &str) -> bool {
    node.status.state.split(',').any(|own| own == state)
}

/// Someone has taken the node out of service, so its faults are known.
fn is_set_aside(node: &NodeView) -> bool {
    let fault = condition(&node.status.conditions, "Ready", "False");
    node.spec.offline
        || has_state(node, "offline") && fault.is_none_or(|fault| fault.reason != "BadSetting")
}

impl Cluster {
    /// `only` are the names of the nodes to check, unless there are none.
    pub async fn read(server: &Server, only: &[String]) -> Result<Self, Trouble> {
        let view = cluster::server(server).await?;
        let queues = cluster::queues(server).await?;
        let mut nodes = cluster::nodes(server).await?;
        if let Some(name) = only.iter().find(|name| !nodes.iter().any(|n| n.name.answers_to(name)))
        {
            return trouble(format!("there is no node {name}"), "name nodes that pbsnodes lists");
        }
        nodes.retain(|node| only.is_empty() || only.iter().any(|name| node.name.answers_to(name)));
        Ok(Self { server: view, queues, nodes })
    }

    pub fn operator(&self) -> Verdict {
        let version = &self.server.version;
        match condition(&self.server.status.conditions, "Stalled", "True") {
            Some(stall) if stall.reason == "PolicyMissing" => trouble(&stall.message, APPLY_POLICY),
            Some(stall) => trouble(&stall.message, "correct it with kubectl edit pbsserver pbs"),
            None => Ok(Finding::sound(format!("version {version} answers"))),
        }
    }

    pub fn scheduling(&self, queue: Option<&str>) -> Verdict {
        let spec = &self.server.spec;
        if !spec.scheduling {
            let fix = "qmgr -c 'set server scheduling = true'";
            return trouble("scheduling is off, so no job starts", fix);
        }
        let Some(name) = queue.or(spec.default_queue.as_deref()).map(PbsQueue::object_name) else {
            let fix = "qmgr -c 'set server default_queue = NAME', or give the doctor --queue";
            return trouble("the server has no default queue", fix);
        };
        match self.queues.iter().find(|queue| queue.name == name).map(|queue| &queue.spec) {
            None => trouble(
                format!("there is no queue {name}"),
                "create it, or give --queue one that qstat -q lists",
            ),
            Some(queue) if !queue.enabled => trouble(
                format!("queue {name} is disabled, so it accepts no job"),
                format!("qenable {name}"),
            ),
            Some(queue) if !queue.started => trouble(
                format!("queue {name} is stopped, so its jobs do not start"),
                format!("qstart {name}"),
            ),
            Some(_) => {
                let stopped = self.queues.iter().filter(|queue| !queue.spec.started);
                let stopped =
                    stopped.map(|queue| format!("queue {}, which is stopped", queue.name));
                let sound = Finding::sound(format!("on, and queue {name} is enabled and started"));
                Ok(Finding { unchecked: stopped.collect(), ..sound })
            }
        }
    }

    fn in_service(&self) -> impl Iterator<Item = &NodeView> {
        self.nodes.iter().filter(|node| !is_set_aside(node))
    }

    /// The nodes on which the condition of this kind is false.
    fn faults(&self, kind: &'static str) -> impl Iterator<Item = (&NodeView, &Condition)> {
        self.in_service().filter_map(move |node| {
            Some((node, condition(&node.status.conditions, kind, "False")?))
        })
    }

    pub fn agents(&self) -> Verdict {
        if self.nodes.is_empty() {
            let fix = "see that the server's nodeTemplates select a Node, and that the DaemonSet \
                       kube-pbs-agent tolerates its taints";
            return trouble("no node has joined", fix);
        }
        let is_silent = |fault: &Condition| matches!(&*fault.reason, "Down" | "Preparing");
        let silent = self.faults("Ready").filter(|(_, fault)| is_silent(fault));
        match listed(silent.map(|(node, _)| &node.name)) {
            none if none.is_empty() => {
                Ok(Finding::sound(format!("{} connected", self.in_service().count())))
            }
            silent => trouble(
                format!("the agent is down on {silent}"),
                "find its pod with kubectl get pods -A -o wide -l app.kubernetes.io/component=agent, \
                 and read its log; mark a node that is meant to be off with pbsnodes -o NODE",
            ),
        }
    }

    pub fn nodes(&self) -> Verdict {
        let faults = self.faults("Ready").chain(self.faults("Fenced"));
        let faults =
            listed(faults.map(|(node, fault)| format!("{} ({})", node.name, fault.message)));
        if !faults.is_empty() {
            let fix = "mend that, or take the node out with pbsnodes -o NODE";
            return trouble(format!("something is wrong with {faults}"), fix);
        }
        let aside = listed(self.nodes.iter().filter(|node| is_set_aside(node)).map(|n| &n.name));
        match self.in_service().map(|node| node.status.np).sum::<u64>() {
            0 => trouble(
                "no node in service offers a slot",
                "bring one back with pbsnodes -c NODE or kubectl uncordon NODE",
            ),
            slots => Ok(Finding {
                unchecked: Vec::from_iter((!aside.is_empty()).then(|| format!("offline: {aside}"))),
                ..Finding::sound(format!("healthy, with {slots} slots"))
            }),
        }
    }

    pub fn usable_nodes(&self) -> Vec<&NodeView> {
        self.in_service().filter(|node| node.status.np > 0).collect()
    }
}
