//! The watches that feed the state.

use std::{collections::BTreeSet, fmt::Debug};

use futures::{StreamExt, future::OptionFuture};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{
    Api, Client, Resource, ResourceExt,
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};
use pbs_crds::{PbsJob, PbsNode, PbsQueue, PbsServer};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::{
    owner::Handle,
    state::{ObjectKey, State},
};

/// A dead connection is noticed after about this many seconds.
const WATCH_SECONDS: u32 = 60;

pub enum Change<K> {
    /// Everything there is, at the start and after the watch has fallen behind.
    Listed(Vec<K>),
    Applied(K),
    Deleted(K),
}

pub trait Watched:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> Watched
    for K
{
}

/// Starts the watches, and returns when each has sent its first list.
pub async fn start(client: &Client, state: &Handle, with_pods: bool) {
    let pods = with_pods.then(|| {
        follow_by_name::<Pod>(client, state, |state, key, pod| {
            state.set_pod(key, pod.map(Into::into))
        })
    });
    let jobs = follow(client, state, |change: Change<PbsJob>| {
        move |state: &mut State| match change {
            Change::Listed(jobs) => state.observe_all(jobs),
            Change::Applied(job) => state.observe(job),
            Change::Deleted(job) => {
                ObjectKey::of(&job.metadata).into_iter().for_each(|key| state.job_deleted(key.uid))
            }
        }
    });
    tokio::join!(
        jobs,
        OptionFuture::from(pods),
        follow_by_name::<Node>(client, state, |state, name, node| state
            .set_machine(name.as_str().into(), node.map(Into::into))),
        follow_by_name::<Namespace>(client, state, |state, name, namespace| state
            .set_namespace(name, namespace.and_then(|namespace| namespace.uid()))),
        follow_by_name::<PbsQueue>(client, state, State::set_queue),
        follow_by_name::<PbsNode>(client, state, |state, name, node| state
            .set_node(name.as_str().into(), node)),
        follow_by_name::<PbsServer>(client, state, |state, _, server| state.set_server(server)),
    );
}

fn key_of(object: &impl Watched) -> String {
    object
        .namespace()
        .map_or_else(|| object.name_any(), |namespace| format!("{namespace}/{}", object.name_any()))
}

/// For kinds whose objects are simply there or not. Their keys are `name` or `namespace/name`.
async fn follow_by_name<K: Watched>(
    client: &Client,
    state: &Handle,
    set: fn(&mut State, String, Option<K>),
) {
    let mut known = BTreeSet::new();
    let translate = move |change: Change<K>| {
        let (present, mut gone) = match change {
            Change::Listed(objects) => (objects, std::mem::take(&mut known)),
            Change::Applied(object) => (vec![object], BTreeSet::new()),
            Change::Deleted(object) => {
                (Vec::new(), known.take(&key_of(&object)).into_iter().collect())
            }
        };
        for object in &present {
            gone.remove(&key_of(object));
            known.insert(key_of(object));
        }
        move |state: &mut State| {
            gone.into_iter().for_each(|name| set(state, name, None));
            present.into_iter().for_each(|object| set(state, key_of(&object), Some(object)));
        }
    };
    follow(client, state, translate).await;
}

async fn follow<K: Watched, F: FnOnce(&mut State) + Send + 'static>(
    client: &Client,
    state: &Handle,
    mut translate: impl FnMut(Change<K>) -> F + Send + 'static,
) {
    let (api, state) = (Api::<DeserializeGuard<K>>::all(client.clone()), state.clone());
    let (listed, first_list) = oneshot::channel();
    tokio::spawn(async move {
        let (mut listed, mut list) = (Some(listed), Vec::new());
        let mut events =
            watcher(api, Config::default().timeout(WATCH_SECONDS)).default_backoff().boxed();
        while let Some(event) = events.next().await {
            let change = match event {
                Ok(Event::Apply(object)) => readable(object).map(Change::Applied),
                Ok(Event::Delete(object)) => readable(object).map(Change::Deleted),
                Ok(Event::InitDone) => Some(Change::Listed(std::mem::take(&mut list))),
                Ok(Event::Init) => {
                    list.clear();
                    None
                }
                Ok(Event::InitApply(object)) => {
                    list.extend(readable(object));
                    None
                }
                Err(error) => {
                    tracing::warn!(%error, kind = %K::kind(&()), "the watch failed; trying again");
                    None
                }
            };
            if let Some(change) = change {
                state.tell(translate(change)).await;
                listed.take().map(|listed| listed.send(()));
            }
        }
    });
    let _ = first_list.await;
}

/// The schemas are as strict as the types, so this fails only under another version's schema.
fn readable<K: Watched>(object: DeserializeGuard<K>) -> Option<K> {
    let report = |invalid: &kube::core::error_boundary::InvalidObject| {
        tracing::error!(kind = %K::kind(&()), name = invalid.metadata.name, error = invalid.error, "cannot read an object; passing it over");
    };
    let mut object = object.0.inspect_err(report).ok()?;
    object.meta_mut().managed_fields = None;
    Some(object)
}
