//! Finds out whether the admission policy is in force. Without it, anyone who may create a
//! `PbsJob` could run as anyone.

use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::{
    Api, Client, ResourceExt,
    api::PostParams,
    runtime::{WatchStreamExt, watcher},
};
use pbs_crds::{PbsJob, PbsJobSpec};
use pbs_syntax::JobOptions;

use crate::{
    api::{call, insist},
    owner::Handle,
    state::Guard,
    watch::Watched,
};

const NAME: &str = "kube-pbs";
/// What the policy answers to any dry run by the operator.
const PROBE_ANSWER: &str = "the policy is in force";
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The API server takes up to a second to apply a change to a policy, and its times are cut to seconds.
const SETTLING: SignedDuration = SignedDuration::from_secs(3);

/// Starts watching, and returns when the state has been told how things stand.
pub async fn start(client: &Client, namespace: &str, state: &Handle) {
    let (client, namespace, state) = (client.clone(), namespace.to_owned(), state.clone());
    let mut guard = None;
    state.tell(|state| state.set_guard(None)).await;
    review(&client, &namespace, &state, &mut guard).await;
    tokio::spawn(async move {
        let mut changes = stream::select(
            changes::<ValidatingAdmissionPolicy>(&client),
            changes::<ValidatingAdmissionPolicyBinding>(&client),
        );
        loop {
            tokio::select! {
                _ = changes.next() => {}
                () = tokio::time::sleep(PROBE_INTERVAL), if guard.is_none() => {}
            }
            review(&client, &namespace, &state, &mut guard).await;
        }
    });
}

fn changes<K: Watched>(client: &Client) -> stream::BoxStream<'static, ()> {
    let config = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
    watcher(Api::<K>::all(client.clone()), config)
        .default_backoff()
        .filter_map(async |event| event.ok().map(drop))
        .boxed()
}

/// When the object was last created or edited, if it exists.
async fn last_change<K: Watched>(client: &Client) -> Option<Timestamp> {
    let api = Api::<K>::all(client.clone());
    let object = insist("read the admission policy", || api.get_opt(NAME)).await?;
    let edits = object
        .managed_fields()
        .iter()
        .filter(|entry| entry.subresource.is_none())
        .filter_map(|entry| entry.time.clone());
    edits.chain(object.creation_timestamp()).map(|time| time.0).max()
}

/// Any change to the policy may have let something through, so trust starts again after each.
async fn review(client: &Client, namespace: &str, state: &Handle, guard: &mut Option<Guard>) {
    let changes = last_change::<ValidatingAdmissionPolicy>(client)
        .await
        .zip(last_change::<ValidatingAdmissionPolicyBinding>(client).await);
    let candidate =
        changes.map(|(policy, binding)| Guard { since: policy.max(binding) + SETTLING });
    if candidate == *guard {
        return;
    }
    if guard.take().is_some() {
        state.tell(|state| state.set_guard(None)).await;
    }
    let Some(candidate) = candidate else { return };
    let left =
        Timestamp::now().duration_until(candidate.since).clamp(SignedDuration::ZERO, SETTLING);
    tokio::time::sleep(left.unsigned_abs()).await;

    let options = JobOptions { command: vec!["true".to_owned()], ..JobOptions::default() };
    let probe = PbsJob::new("policy-probe", PbsJobSpec { options, ..PbsJobSpec::default() });
    let (jobs, dry_run) = (
        Api::<PbsJob>::namespaced(client.clone(), namespace),
        PostParams { dry_run: true, field_manager: None },
    );
    if call(jobs.create(&dry_run, &probe))
        .await
        .is_err_and(|error| error.to_string().contains(PROBE_ANSWER))
    {
        *guard = Some(candidate.clone());
        state.tell(|state| state.set_guard(Some(candidate))).await;
    }
}
