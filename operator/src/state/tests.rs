//! The orderings that a real cluster produces too rarely to test there.

use jiff::SignedDuration;
use pbs_crds::{IsolationKind, NodeFacts, Phase, Submission};
use pbs_protocol::{Hello, KnownRun, Order};
use pbs_syntax::{Cause, Domain, Outcome, RunId, RunState, Size};
use serde_json::{Value, from_value, json};
use tokio::sync::mpsc::Receiver;

use super::*;

mod changing_cluster;

/// An operator of the given term, with a queue and no nodes yet.
fn operator(term: u64) -> State {
    let mut state = State::new(
        "kube-pbs".into(),
        term,
        term * NUMBER_BLOCK,
        Secret::default(),
        Timestamp::UNIX_EPOCH,
    );
    state.set_guard(Some(Guard { since: Timestamp::UNIX_EPOCH }));
    state.set_queue("q".into(), Some(from_value(json!({"metadata": {}, "spec": {}})).unwrap()));
    state.set_namespace("default".into(), Some(("0".into(), Timestamp::UNIX_EPOCH)));
    state.set_guest("0".into(), 1);
    state
}

struct Agent {
    name: NodeName,
    connection: Connection,
    orders: Receiver<Box<Order>>,
}

impl Agent {
    /// A node of one core.
    fn connect(state: &mut State, name: &str, incarnation: &str, runs: Vec<KnownRun>) -> Self {
        let domains = vec![Domain {
            cores: [0].into_iter().collect(),
            memory: Size(1 << 30),
            gpus: Default::default(),
        }];
        let facts = NodeFacts {
            domains,
            cores: Vec::new(),
            gpus: Vec::new(),
            isolation: IsolationKind::Affinity,
            uname: String::new(),
            message: None,
        };
        let (connection, orders) = Connection::open();
        let hello = Hello {
            incarnation: incarnation.into(),
            facts,
            runs,
            outputs: Vec::new(),
            host: Default::default(),
        };
        state.node_connected(&name.into(), connection.clone(), hello);
        Self { name: name.into(), connection, orders }
    }

    /// The orders since the last call, as `<kind> <attempt>`.
    fn orders(&mut self) -> Vec<String> {
        let describe = |order| match order {
            Order::Prepare(launch) => format!("prepare {}", launch.run.attempt),
            Order::Start(run, _) => format!("start {}", run.attempt),
            Order::Stop(run, _) => format!("stop {}", run.attempt),
            Order::Forget(run) => format!("forget {}", run.attempt),
            other => format!("{other:?}"),
        };
        std::iter::from_fn(|| self.orders.try_recv().ok().map(|order| *order))
            .filter(|order| !matches!(order, Order::LimitMemory(_) | Order::Examine(..)))
            .map(describe)
            .collect()
    }

    fn report(&self, state: &mut State, attempt: u32, run: RunState) {
        state.node_reported(
            &self.name,
            &self.connection,
            RunId { job: Uuid::from_u128(1), attempt },
            run,
        );
    }
}

fn object(number: u128, mut spec: Value) -> PbsJob {
    spec["queue"] = json!("q");
    spec["script"] = spec.get("script").cloned().unwrap_or(json!("true"));
    let uid = Uuid::from_u128(number);
    let metadata = json!({"name": uid, "namespace": "default", "uid": uid, "resourceVersion": "1", "generation": 1});
    from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn submit() -> pbs_protocol::Submit {
    let options = object(1, json!({})).spec.options;
    pbs_protocol::Submit { token: Uuid::nil(), options, args: String::new(), warnings: Vec::new() }
}

fn bump(object: &mut PbsJob) {
    let version: u64 = object.resource_version().unwrap().parse().unwrap();
    object.metadata.resource_version = Some((version + 1).to_string());
}

/// Lets the one pending status write reach `object`, without telling the operator.
fn store(state: &mut State, object: &mut PbsJob) {
    let writes = state.step().into_iter().filter_map(|effect| match effect {
        Effect::WriteStatus(_, written) => Some(written),
        _ => None,
    });
    let [written] = &writes.collect::<Vec<_>>()[..] else { panic!("expected one write") };
    assert_eq!(written.resource_version(), object.resource_version());
    object.status = written.status.clone();
    bump(object);
}

fn commit(state: &mut State, object: &mut PbsJob) -> Phase {
    store(state, object);
    state.written(Uuid::from_u128(1), WriteResult::Stored(Box::new(object.clone())));
    object.status.as_ref().unwrap().phase.unwrap()
}

fn prepared() -> RunState {
    RunState::Prepared { address: ([127, 0, 0, 1], 1).into() }
}

fn exited() -> RunState {
    RunState::Ended(Outcome { exit_status: Some(0), ..Outcome::new(Cause::Exited, "") })
}

const NONE: [&str; 0] = [];

#[test]
fn nothing_is_sent_before_it_is_stored_and_no_result_is_dropped_before_it_is() {
    let (mut state, mut job) = (operator(1), object(1, json!({})));
    let mut agent = Agent::connect(&mut state, "n1", "a", vec![]);
    state.observe(job.clone());
    store(&mut state, &mut job);
    // The watch is faster than the write's answer, which is then lost.
    state.observe(job.clone());
    assert_eq!(agent.orders(), NONE);
    state.written(Uuid::from_u128(1), WriteResult::Found(Box::new(job.clone())));
    assert_eq!(agent.orders(), ["prepare 1"]);

    agent.report(&mut state, 1, exited());
    agent.report(&mut state, 1, exited());
    assert_eq!(agent.orders(), NONE);
    assert_eq!(commit(&mut state, &mut job), Phase::Succeeded);
    assert_eq!(agent.orders(), ["forget 1"]);
}

#[test]
fn an_edit_that_beats_the_start_takes_the_booking_back() {
    let (mut state, mut job) = (operator(1), object(1, json!({})));
    let mut agent = Agent::connect(&mut state, "n1", "a", vec![]);
    state.observe(job.clone());
    store(&mut state, &mut job.clone());
    job.spec.options.resources = "ncpus=2".into();
    job.metadata.generation = Some(2);
    bump(&mut job);
    state.written(Uuid::from_u128(1), WriteResult::Found(Box::new(job.clone())));

    assert_eq!(commit(&mut state, &mut job), Phase::Queued);
    assert_eq!(agent.orders(), NONE);
    assert_eq!(state.scheduler.node(&agent.name).unwrap().free_cores(), 1);
}

/// A job whose start an earlier operator stored, on nodes of incarnation `a`.
fn started(nodes: &[&str]) -> PbsJob {
    let (mut state, mut job) =
        (operator(1), object(1, json!({"resources": {"nodes": nodes.len()}})));
    let _agents: Vec<_> =
        nodes.iter().map(|name| Agent::connect(&mut state, name, "a", vec![])).collect();
    state.observe(job.clone());
    assert_eq!(commit(&mut state, &mut job), Phase::Running);
    job
}

#[test]
fn only_an_unbroken_node_that_knows_nothing_proves_that_a_run_never_started() {
    for (incarnation, phase, orders) in [
        ("a", Phase::Running, &["prepare 2", "forget 1"][..]),
        ("rebooted", Phase::Failed, &["forget 1"]),
    ] {
        let (mut state, mut job) = (operator(2), started(&["n1"]));
        state.observe_all(vec![job.clone()]);
        let mut spare = Agent::connect(&mut state, "n2", "a", vec![]);
        assert!(
            state.step().is_empty() && spare.orders().is_empty(),
            "silence was taken for proof"
        );

        let mut agent = Agent::connect(&mut state, "n1", incarnation, vec![]);
        assert_eq!(commit(&mut state, &mut job), phase);
        assert_eq!(agent.orders(), orders);
    }
}

#[test]
fn the_script_starts_only_when_every_node_has_prepared() {
    for (answer, order) in [
        (prepared(), "start 1"),
        (RunState::Ended(Outcome::new(Cause::LaunchFailed, "no user")), "stop 1"),
    ] {
        let mut state = operator(2);
        state.observe_all(vec![started(&["n1", "n2"])]);
        let known = |state| {
            vec![KnownRun { id: RunId { job: Uuid::from_u128(1), attempt: 1 }, slice: None, state }]
        };
        let mut first = Agent::connect(&mut state, "n1", "a", known(prepared()));
        let second = Agent::connect(&mut state, "n2", "a", known(RunState::Preparing));
        assert_eq!(first.orders(), NONE);
        second.report(&mut state, 1, answer);
        assert_eq!(first.orders(), [order]);
    }
}

#[test]
fn a_status_from_another_operator_ends_this_ones_term() {
    let mut state = operator(2);
    state.observe(object(1, json!({})));
    state.observe(started(&["n1"]));
    assert!(state.step().iter().any(|effect| matches!(effect, Effect::Resign(_))));
}

#[test]
fn only_old_qsub_jobs_that_nothing_awaits_are_pruned() {
    let finished = |number: u128, by_qsub: bool| {
        let mut job = object(number, json!({"user": "ann"}));
        let status = json!({"observedGeneration": 1, "id": number.to_string(), "phase": "Succeeded", "reason": "Completed", "finishedAt": Timestamp::UNIX_EPOCH});
        job.status = from_value(status).unwrap();
        job.metadata.namespace = Some("kube-pbs".into());
        let submission = json!({"number": number, "host": "n1", "args": ""}).to_string();
        job.annotations_mut()
            .extend(by_qsub.then(|| (Submission::ANNOTATION.to_owned(), submission)));
        job
    };
    let mut state = operator(1);
    state.observe_all(vec![
        finished(1, true),
        finished(2, true),
        finished(3, false),
        object(4, json!({"depend": "afterok:2:absent"})),
    ]);
    state.step();
    let mut pruned_after = |hours| {
        state.now = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(hours);
        state.tick();
        let deleted = state.step().into_iter().filter_map(|effect| match effect {
            Effect::DeleteJob(key) => Some(key.uid.as_u128()),
            _ => None,
        });
        deleted.collect::<Vec<_>>()
    };
    assert!(pruned_after(7 * 24 - 1).is_empty());
    assert_eq!(pruned_after(7 * 24), [1]);
}

#[test]
fn a_start_stored_with_the_creation_is_sent_only_if_it_is_still_booked() {
    for is_given_up in [false, true] {
        let mut state = operator(1);
        state.settings.submit_hosts = vec!["n1".into()];
        let mut agent = Agent::connect(&mut state, "n1", "a", vec![]);
        let caller =
            Caller::Local { node: "n1".into(), uid: 1000, user: "ann".into(), group: None };
        let mut job = state.prepare_submission(&caller, submit()).unwrap().unwrap();
        assert_eq!(state.scheduler.node(&agent.name).unwrap().free_cores(), 0);
        if is_given_up {
            state.abandon_submission(&job.name_any());
        }
        job.metadata.uid = Some(Uuid::from_u128(1).to_string());
        (job.metadata.generation, job.metadata.resource_version) = (Some(1), Some("1".into()));
        state.observe(job.clone());

        if is_given_up {
            assert_eq!(agent.orders(), NONE);
            assert_eq!(commit(&mut state, &mut job), Phase::Running);
            assert_eq!(agent.orders(), ["prepare 2", "forget 1"]);
        } else {
            assert!(state.step().is_empty());
            assert_eq!(agent.orders(), ["prepare 1"]);
            let mut successor = operator(2);
            successor.observe_all(vec![job]);
            assert_eq!(successor.nodes[&agent.name].holds.len(), 1);
        }
    }
}

#[test]
fn a_job_whose_status_is_refused_holds_no_cores() {
    let mut state = operator(1);
    let agent = Agent::connect(&mut state, "n1", "a", vec![]);
    state.observe(object(1, json!({})));
    store(&mut state, &mut object(1, json!({})));
    state.written(Uuid::from_u128(1), WriteResult::Rejected("request is too large".into()));
    assert!(matches!(state.step()[..], [Effect::Warn { .. }]));
    assert_eq!(state.scheduler.node(&agent.name).unwrap().free_cores(), 1);

    let mut job = object(1, json!({}));
    state.instant = std::time::Duration::from_secs(60);
    assert_eq!(
        [commit(&mut state, &mut job), commit(&mut state, &mut job)],
        [Phase::Queued, Phase::Running]
    );
}

#[test]
fn a_node_cannot_speak_for_a_user_by_claiming_their_job() {
    let mut state = operator(1);
    state.observe(object(1, json!({"user": "ann", "resources": {"nodes": 9}})));
    let slice = from_value(json!({"node": "n1", "cores": "0", "memory": [], "ranks": 1})).unwrap();
    let claim =
        KnownRun { id: RunId { job: Uuid::from_u128(1), attempt: 1 }, slice, state: prepared() };
    Agent::connect(&mut state, "n1", "a", vec![claim]);
    assert!(
        state
            .authorise(&Caller::Local {
                node: "n1".into(),
                uid: 1000,
                user: "ann".into(),
                group: None
            })
            .is_err()
    );
}

fn running(course: u32) -> RunState {
    let address = "127.0.0.1:1";
    from_value(json!({"Running": {"address": address, "session": 1, "course": course, "usage": pbs_syntax::Usage::default()}})).unwrap()
}

fn known(state: RunState) -> Vec<KnownRun> {
    vec![KnownRun { id: RunId { job: Uuid::from_u128(1), attempt: 1 }, slice: None, state }]
}

/// Gives a command about the first job, in the role of an operator.
fn control(state: &mut State, token: u128, action: pbs_protocol::Action) -> Vec<String> {
    let claims = from_value(json!({"role": "operator"})).unwrap();
    let jobs = vec![state.jobs.get(&Uuid::from_u128(1)).unwrap().id()];
    let control =
        pbs_protocol::Control { token: Uuid::from_u128(token), jobs, indices: None, action };
    let (refusals, _) = state.control_jobs(&Caller::Remote { claims, since: state.now }, &control);
    refusals.into_iter().map(|refusal| refusal.detail).collect()
}

#[test]
fn a_lost_job_runs_again_only_if_it_cannot_have_finished() {
    for (is_cut_short, phase) in [(true, Phase::Running), (false, Phase::Failed)] {
        let (mut state, mut job) = (operator(2), started(&["n1"]));
        state.observe_all(vec![job.clone()]);
        let lost = Outcome { is_cut_short, ..Outcome::new(Cause::Lost, "n1 restarted") };
        let _agent = Agent::connect(&mut state, "n1", "rebooted", known(RunState::Ended(lost)));
        assert_eq!(commit(&mut state, &mut job), phase);
    }
}

#[test]
fn a_suspension_is_stored_then_sent_and_frees_cores_only_on_the_nodes_word() {
    let (mut state, mut job) = (operator(2), started(&["n1"]));
    state.observe_all(vec![job.clone()]);
    let mut agent = Agent::connect(&mut state, "n1", "a", known(running(0)));
    let free = |state: &State| state.scheduler.node(&"n1".into()).unwrap().free_cores();
    assert_eq!(control(&mut state, 1, pbs_protocol::Action::Suspend), NONE);
    assert_eq!(agent.orders(), NONE);
    assert_eq!(commit(&mut state, &mut job), Phase::Suspended);
    assert!(agent.orders()[0].contains("number: 1, is_suspended: true"));
    agent.report(&mut state, 1, running(0));
    assert_eq!(free(&state), 0);
    agent.report(&mut state, 1, running(1));
    assert_eq!(free(&state), 1);
}

#[test]
fn a_repeated_command_takes_effect_once_even_under_the_next_operator() {
    let (mut state, mut job) = (operator(2), started(&["n1"]));
    state.observe_all(vec![job.clone()]);
    let agent = Agent::connect(&mut state, "n1", "a", known(running(0)));
    let rerun = || pbs_protocol::Action::Rerun { force: false, message: None };
    control(&mut state, 7, rerun());
    agent.report(&mut state, 1, RunState::Ended(Outcome::new(Cause::Preempted, "")));
    assert_eq!(commit(&mut state, &mut job), Phase::Running);

    let mut next = operator(3);
    next.observe_all(vec![job]);
    assert_eq!(control(&mut next, 7, rerun()), NONE);
    assert_eq!(next.jobs.get(&Uuid::from_u128(1)).unwrap().runs[&2].status.requeued, None);
}

#[test]
fn nobody_changes_what_runs_under_anothers_name() {
    let (mut state, mut job) = (operator(1), object(1, json!({"user": "ann"})));
    state.observe(job.clone());
    commit(&mut state, &mut job);
    let alter = |options| pbs_protocol::Action::Alter {
        options: from_value(options).unwrap(),
        holds: None,
    };
    let variable = json!({"env": {"BASH_ENV": "/tmp/x"}});
    for options in [
        variable.clone(),
        json!({"outputPath": ".bashrc"}),
        json!({"resources": {"Prologue": "/tmp/x"}}),
    ] {
        assert!(control(&mut state, 1, alter(options))[0].contains("not permitted"));
    }
    assert_eq!(control(&mut state, 1, alter(json!({"resources": {"walltime": 60}}))), NONE);
    commit(&mut state, &mut job);

    // Nor through a status that was written while the policy was away.
    let options_after_restart = |job: &PbsJob| {
        let mut next = operator(2);
        next.observe_all(vec![job.clone()]);
        next.jobs.get(&Uuid::from_u128(1)).unwrap().options.clone()
    };
    assert_eq!(options_after_restart(&job).resources.value("walltime"), Some("60"));
    job.status.as_mut().unwrap().amendments.options = from_value(variable).unwrap();
    assert!(options_after_restart(&job).env.is_empty());
}

#[test]
fn a_job_that_is_written_off_counts_against_no_limit() {
    let (mut state, mut job) = (operator(2), started(&["n1"]));
    state.set_server(from_value(json!({"metadata": {}, "spec": {"maxUserRun": 1}})).unwrap());
    state.observe_all(vec![job.clone()]);
    let mut spare = Agent::connect(&mut state, "n2", "a", vec![]);
    control(&mut state, 1, pbs_protocol::Action::Rerun { force: true, message: None });
    assert_eq!(commit(&mut state, &mut job), Phase::Running);
    assert_eq!(spare.orders(), ["prepare 2"]);
    assert_eq!(state.nodes[&"n1".into()].holds.len(), 1);
}

#[test]
fn an_edit_neither_escapes_a_hold_nor_leaves_a_job_with_nothing_to_end_it() {
    let edited = |before: Value, array: &str, change: &dyn Fn(&mut State)| {
        let (mut state, mut job) = (operator(1), object(1, before));
        state.observe(job.clone());
        commit(&mut state, &mut job);
        change(&mut state);
        commit(&mut state, &mut job);
        (job.spec.options.array, job.metadata.generation) = (Some(array.into()), Some(2));
        bump(&mut job);
        state.observe(job.clone());
        commit(&mut state, &mut job)
    };
    let hold =
        |state: &mut State| _ = control(state, 1, pbs_protocol::Action::Hold("o".parse().unwrap()));
    assert_eq!(edited(json!({}), "1-2", &hold), Phase::Held);
    let cancel =
        |state: &mut State| state.cancel(Uuid::from_u128(1), Some(&"1".parse().unwrap()), "");
    assert_eq!(edited(json!({"array": "1-2"}), "1", &cancel), Phase::Cancelled);
}

#[test]
fn taking_a_system_hold_off_leaves_the_dependencies() {
    let (mut state, mut job) = (operator(1), object(1, json!({"depend": "afterok:absent"})));
    state.observe(job.clone());
    commit(&mut state, &mut job);
    let manager = Caller::Remote {
        claims: from_value(json!({"role": "manager"})).unwrap(),
        since: state.now,
    };
    let (hold, release) = (pbs_protocol::Action::Hold, pbs_protocol::Action::Release);
    for (action, phase) in
        [(hold as fn(_) -> _, Phase::Held), (release, Phase::Held), (release, Phase::Queued)]
    {
        let (jobs, action) =
            (vec![state.jobs.get(&Uuid::from_u128(1)).unwrap().id()], action("s".parse().unwrap()));
        state.control_jobs(
            &manager,
            &pbs_protocol::Control { token: Uuid::new_v4(), jobs, indices: None, action },
        );
        assert_eq!(commit(&mut state, &mut job), phase);
    }
}

#[test]
fn the_node_past_the_limit_offers_nothing_and_says_why() {
    let mut state = operator(1);
    let mut agents: Vec<_> = (0..=5000)
        .map(|number| Agent::connect(&mut state, &format!("n{number}"), "a", vec![]))
        .collect();
    let problem = |state: &State, name: &str| state.nodes[&NodeName::from(name)].problem.clone();
    assert_eq!(problem(&state, "n4999"), None);
    assert!(problem(&state, "n5000").unwrap().contains("its limit of 5000 nodes"));
    assert_eq!(state.scheduler.node(&"n5000".into()).unwrap().free_cores(), 0);

    let gone = agents.swap_remove(0);
    state.node_disconnected(&gone.name, &gone.connection);
    Agent::connect(&mut state, "n5000", "a", vec![]);
    assert_eq!(problem(&state, "n5000"), None);
}

#[test]
fn qsub_is_refused_just_past_the_count_of_jobs_a_users_share_and_the_budget() {
    let refusal = |state: &mut State, user: &str| {
        Agent::connect(state, "n1", "a", vec![]);
        state.settings.submit_hosts = vec!["n1".into()];
        let caller = Caller::Local { node: "n1".into(), uid: 1000, user: user.into(), group: None };
        state
            .prepare_submission(&caller, submit())
            .map(Option::unwrap)
            .err()
            .map(|refusal| refusal.detail)
    };
    let mut state = operator(1);
    state.unfinished.extend((1..100_000).map(|number| (JobNumber(number), Uuid::nil())));
    assert_eq!(refusal(&mut state, "ann"), None);
    state.unfinished.insert(JobNumber(0), Uuid::nil());
    assert!(refusal(&mut state, "ann").unwrap().contains("limit of 100000 unfinished jobs"));

    let mut state = operator(1);
    let store = |state: &mut State, user: &str, bytes: usize| {
        let mut job = object(1, json!({"user": user}));
        job.annotations_mut()
            .insert(Submission::ANNOTATION.into(), json!({"number": 1, "args": ""}).to_string());
        let key = ObjectKey::of(&job.metadata).unwrap();
        let mut job = job::Job::from_object(
            key,
            job,
            (JobNumber(1), state.server_name()),
            &Secret::default(),
            state.now,
        );
        job.bytes = bytes;
        state.retention.add(&job);
    };
    store(&mut state, "ann", (256 << 20) - 2048);
    assert_eq!(refusal(&mut state, "ann"), None);
    store(&mut state, "ann", 0);
    assert!(refusal(&mut state, "ann").unwrap().contains("of ann fill their share of 256 MiB"));
    assert_eq!(refusal(&mut state, "bob"), None);
    store(&mut state, "bob", (256 << 20) - 1024);
    assert!(refusal(&mut state, "cy").unwrap().contains("their budget of 512 MiB"));
}
