//! Finds out whether the admission policy is in force. Without it, anyone who may create a
//! `PbsJob` could run as anyone.

use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use pbs_crds::{PbsJob, PbsJobSpec};
use pbs_syntax::JobOptions;

use crate::{
    effects::{call, insist},
    owner::Handle,
    state::Guard,
    watch::Watched,
};

const NAME: &str = "kube-pbs";
/// What the policy answers to any dry run by the operator.
const PROBE_ANSWER: &str = "the policy is in force";
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// A policy that was just created takes a moment to come into force.
const PROBES_AT_START: usize = 25;

/// Starts watching, and returns when the state has been told how things stand.
pub async fn start(client: &Client, namespace: &str, state: &Handle) {
    let (client, namespace, state) = (client.clone(), namespace.to_owned(), state.clone());
    let mut guard = None;
    for _ in 0..PROBES_AT_START {
        guard = check(&client, &namespace).await;
        if guard.is_some() {
            break;
        }
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
    let first = guard.clone();
    state.tell(|state| state.set_guard(first)).await;

    tokio::spawn(async move {
        let mut changes = stream::select(
            changes::<ValidatingAdmissionPolicy>(&client),
            changes::<ValidatingAdmissionPolicyBinding>(&client),
        );
        loop {
            tokio::select! {
                _ = changes.next() => {}
                () = tokio::time::sleep(5 * PROBE_INTERVAL), if guard.is_none() => {}
            }
            guard = check(&client, &namespace).await;
            let guard = guard.clone();
            state.tell(|state| state.set_guard(guard)).await;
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

async fn metadata<K: Watched>(client: &Client) -> Option<ObjectMeta> {
    let api = Api::<K>::all(client.clone());
    insist("read the admission policy", || api.get_opt(NAME))
        .await
        .map(|object| object.meta().clone())
}

async fn check(client: &Client, namespace: &str) -> Option<Guard> {
    let parts = [
        metadata::<ValidatingAdmissionPolicy>(client).await?,
        metadata::<ValidatingAdmissionPolicyBinding>(client).await?,
    ];
    let options = JobOptions { command: vec!["true".to_owned()], ..JobOptions::default() };
    let probe = PbsJob::new("policy-probe", PbsJobSpec { options, ..PbsJobSpec::default() });
    let (jobs, dry_run) = (
        Api::<PbsJob>::namespaced(client.clone(), namespace),
        PostParams { dry_run: true, field_manager: None },
    );
    call(jobs.create(&dry_run, &probe))
        .await
        .err()
        .filter(|error| error.to_string().contains(PROBE_ANSWER))?;
    let token = parts.iter().filter_map(|part| part.uid.as_ref()?.get(..8)).collect();
    Some(Guard {
        since: parts.into_iter().filter_map(|part| part.creation_timestamp).max()?.0,
        token,
    })
}
