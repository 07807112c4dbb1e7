//! Namespaces, Nodes and ballast that go or change under the jobs.

use k8s_openapi::api::core::v1::{Node, Pod};
use pbs_crds::PbsSessionSpec;

use super::*;
use crate::ballast_pod::ballast_pod;

const GIB: u64 = 1 << 30;

#[test]
fn a_namespace_of_the_same_name_inherits_no_job_and_no_guest() {
    let mut state = operator(1);
    state.observe(object(1, json!({"hold": true})));
    let claims = PbsSessionSpec { guest_of: Some("default".into()), ..Default::default() };
    let tenant = Caller::Remote { claims, since: Timestamp::UNIX_EPOCH };
    let is_theirs = |state: &State| {
        let job = state.jobs.get(&Uuid::from_u128(1)).unwrap();
        (
            state.authorise(&tenant).unwrap().owns(job),
            job.context(None, &[], &state.guests).is_some(),
        )
    };
    assert_eq!(is_theirs(&state), (true, true));

    let later = Timestamp::from_second(60).unwrap();
    state.set_namespace("default".into(), Some(("1".into(), later)));
    assert!(!state.ensure_guest("default"));
    let drops_the_old = |effect: &Effect| matches!(effect, Effect::ReserveGuest { key, gone } if key == "1" && *gone == ["0"]);
    assert!(state.step().iter().any(drops_the_old));
    state.set_guest("1".into(), 2);
    assert_eq!(is_theirs(&state), (false, false));
}

/// The node `n1` under this template, with a run of 1 GiB on it.
fn busy_node(template: Value, taints: &[&str], is_fenced: bool) -> (State, Agent) {
    let mut state = operator(1);
    state.share_with_pods();
    set_template(&mut state, template);
    let taints: Vec<_> =
        taints.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})).collect();
    let node: Node =
        from_value(json!({"metadata": {"uid": "u"}, "spec": {"taints": taints}})).unwrap();
    state.set_machine("n1".into(), Some(node.into()));
    let agent = Agent::connect(&mut state, "n1", "a", vec![]);
    let slice =
        json!({"node": "n1", "cores": "0", "memory": ["1gb"], "ranks": 1, "fenced": is_fenced});
    state.hold(RUN, &from_value(slice).unwrap());
    (state, agent)
}

const RUN: RunId = RunId { job: Uuid::nil(), attempt: 1 };

fn set_template(state: &mut State, template: Value) {
    let server = json!({"metadata": {}, "spec": {"nodeTemplates": [template]}});
    state.set_server(Some(from_value(server).unwrap()));
}

fn for_no_node() -> Value {
    json!({"name": "other", "selector": {"matchLabels": {"no": "such"}}})
}

fn run_ballast(state: &mut State, name: &str, bytes: u64) {
    let requests = Requests { millicpus: 0, bytes };
    let mut pod: Pod = ballast_pod(name, &"n1".into(), "u", requests, "image").unwrap();
    pod.metadata.uid = Some(name.into());
    pod.spec.as_mut().unwrap().node_name = Some("n1".into());
    pod.status = from_value(json!({"phase": "Running"})).unwrap();
    state.set_pod(format!("kube-pbs/{name}"), Some(pod.into()));
}

#[test]
fn jobs_keep_their_memory_when_ballast_is_deleted() {
    let (mut state, mut agent) = busy_node(json!({"name": "all"}), &[], true);
    for name in ["a", "b"] {
        run_ballast(&mut state, name, GIB / 2);
    }
    state.step();
    state.set_pod("kube-pbs/b".into(), None);
    state.step();
    let orders = std::iter::from_fn(|| agent.orders.try_recv().ok());
    let limits = orders.filter_map(|order| match *order {
        Order::LimitMemory(limit) => Some(limit.0),
        _ => None,
    });
    assert_eq!(limits.collect::<Vec<_>>(), [GIB]);
}

#[test]
fn ballast_stays_for_the_jobs_of_a_node_that_no_template_selects_any_more() {
    let (mut state, agent) = busy_node(json!({"name": "all"}), &[], true);
    run_ballast(&mut state, "real", GIB);
    set_template(&mut state, for_no_node());
    run_ballast(&mut state, "guard", 0);
    let deletes_it =
        |effect: &Effect| matches!(effect, Effect::DeleteBallast(name) if name == "real");
    assert!(!state.step().iter().any(deletes_it));
    state.release(&agent.name, RUN);
    assert!(state.step().iter().any(deletes_it));
}

#[test]
fn a_dedicated_node_stays_tainted_without_its_agent_and_until_its_jobs_end() {
    let taints = ["example.org/gpu", "kube-pbs.io/dedicated"];
    let (mut state, agent) = busy_node(json!({"name": "all", "mode": "dedicated"}), &taints, false);
    let is_untainted = |state: &mut State| {
        state.write_summaries();
        state.step().iter().any(|effect| matches!(effect, Effect::Taint(_, false)))
    };
    state.node_disconnected(&agent.name, &agent.connection);
    assert!(!is_untainted(&mut state));
    set_template(&mut state, for_no_node());
    assert!(!is_untainted(&mut state));
    state.release(&agent.name, RUN);
    assert!(is_untainted(&mut state));
}
