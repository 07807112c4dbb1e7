//! The watches that feed the state. A standby keeps what they bring, so that it can take over
//! without listing anything.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Debug,
    time::Duration,
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
    core::DeserializeGuard,
    runtime::watcher::{Config, Event, watcher},
};
use pbs_crds::{PbsJob, PbsJobSpec, PbsNode, PbsQueue, PbsReservation, PbsServer};
use pbs_syntax::JobOptions;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{oneshot, watch},
    task::JoinSet,
};
use uuid::Uuid;

use crate::{
    Settings,
    api::call,
    owner::Handle,
    state::{ObjectKey, State},
};

/// A dead connection is noticed after about this many seconds.
const WATCH_SECONDS: u32 = 60;
const RETRY: Duration = Duration::from_secs(1);
/// A watch that is further behind than this at a takeover is replaced by a list.
const CATCH_UP: Duration = Duration::from_secs(1);

pub enum Change<K> {
    /// Everything there is, at the start and after the watch has fallen behind.
    /// In boxes, so that each one's memory is free for what is made of it.
    Listed(Vec<Box<K>>),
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

/// They end when this is dropped.
pub struct Watches {
    client: Client,
    settings: Settings,
    state: Handle,
    tasks: JoinSet<()>,
    /// For each watch: that it has its first list, and that the state has been sent what it kept.
    listed: Vec<oneshot::Receiver<()>>,
    fed: Vec<oneshot::Receiver<()>>,
    is_feeding: watch::Sender<bool>,
    /// The name of a job that is made and deleted to mark a place in the watch, and whether the
    /// watch has got there.
    marker: String,
    is_past_marker: watch::Sender<bool>,
}

impl Watches {
    /// Returns when each watch has its first list.
    pub async fn warm_up(client: &Client, settings: &Settings, state: &Handle) -> Self {
        let mut this = Self {
            client: client.clone(),
            settings: settings.clone(),
            state: state.clone(),
            tasks: JoinSet::new(),
            listed: Vec::new(),
            fed: Vec::new(),
            is_feeding: watch::Sender::new(false),
            marker: format!("takeover-{}", Uuid::new_v4().simple()),
            is_past_marker: watch::Sender::new(false),
        };
        this.follow(|change: Change<PbsJob>| {
            move |state: &mut State| match change {
                Change::Listed(jobs) => state.observe_all(jobs),
                Change::Applied(job) => state.observe(job),
                Change::Deleted(job) => ObjectKey::of(&job.metadata)
                    .into_iter()
                    .for_each(|key| state.job_deleted(key.uid)),
            }
        });
        if settings.ballast_image.is_some() {
            this.follow_by_name::<Pod>(|state, key, pod| state.set_pod(key, pod.map(Into::into)));
        }
        this.follow_by_name::<Node>(|state, name, node| {
            state.set_machine(name.as_str().into(), node.map(Into::into))
        });
        this.follow_by_name::<Namespace>(|state, name, namespace| {
            let identity = namespace.and_then(|it| Some((it.uid()?, it.creation_timestamp()?.0)));
            state.set_namespace(name, identity)
        });
        this.follow_by_name::<PbsQueue>(State::set_queue);
        this.follow_by_name::<PbsReservation>(State::set_reservation);
        this.follow_by_name::<PbsNode>(|state, name, node| {
            state.set_node(name.as_str().into(), node)
        });
        this.follow_by_name::<PbsServer>(|state, _, server| state.set_server(server));
        join_all(this.listed.drain(..)).await;
        this
    }

    /// Returns when the state has been sent everything that was stored before this call.
    /// A run whose job it did not know would be taken for a deleted job's, and ended.
    pub async fn feed_the_state(mut self) -> Self {
        if let Err(error) = self.catch_up().await {
            tracing::warn!(%error, "cannot tell that the watches are up to date; listing anew");
            self.tasks.shutdown().await;
            self = Self::warm_up(&self.client, &self.settings, &self.state).await;
        }
        self.is_feeding.send_replace(true);
        join_all(self.fed.drain(..)).await;
        self
    }

    /// A watch keeps the order of writes, but does not say how far it has got.
    async fn catch_up(&self) -> Result<(), crate::tls::BoxError> {
        let jobs = Api::<PbsJob>::namespaced(self.client.clone(), &self.settings.namespace);
        let options = JobOptions { command: vec!["true".to_owned()], ..JobOptions::default() };
        let marker = PbsJob::new(
            &self.marker,
            PbsJobSpec { options, cancel: true, ..PbsJobSpec::default() },
        );
        let created = call(jobs.create(&PostParams::default(), &marker)).await;
        created.and(call(jobs.delete(&self.marker, &DeleteParams::default())).await)?;
        let mut is_past = self.is_past_marker.subscribe();
        tokio::time::timeout(CATCH_UP, is_past.wait_for(|is_past| *is_past)).await??;
        Ok(())
    }

    /// For kinds whose objects are simply there or not. Their keys are `name` or `namespace/name`.
    fn follow_by_name<K: Watched>(&mut self, set: fn(&mut State, String, Option<K>)) {
        let mut known = BTreeSet::new();
        self.follow(move |change: Change<K>| {
            let (present, mut gone) = match change {
                Change::Listed(objects) => (objects, std::mem::take(&mut known)),
                Change::Applied(object) => (vec![Box::new(object)], BTreeSet::new()),
                Change::Deleted(object) => {
                    (Vec::new(), known.take(&key_of(&object)).into_iter().collect())
                }
            };
            for object in &present {
                gone.remove(&key_of(&**object));
                known.insert(key_of(&**object));
            }
            move |state: &mut State| {
                gone.into_iter().for_each(|name| set(state, name, None));
                present.into_iter().for_each(|object| set(state, key_of(&*object), Some(*object)));
            }
        });
    }

    fn follow<K: Watched, F: FnOnce(&mut State) + Send + 'static>(
        &mut self,
        mut translate: impl FnMut(Change<K>) -> F + Send + 'static,
    ) {
        let (mut changes, state) = (changes::<K>(&self.client).boxed(), self.state.clone());
        let ((listed, is_listed), (fed, is_fed)) = (oneshot::channel(), oneshot::channel());
        self.listed.push(is_listed);
        self.fed.push(is_fed);
        let (marker, is_past_marker) = (self.marker.clone(), self.is_past_marker.clone());
        let mut is_feeding = self.is_feeding.subscribe();
        self.tasks.spawn(async move {
            let (mut listed, mut kept) = (Some(listed), HashMap::new());
            loop {
                match tokio::select! { Some(change) = changes.next() => change, _ = is_feeding.changed() => break } {
                    Change::Listed(objects) => {
                        kept = objects.into_iter().map(|object| (key_of(&*object), object)).collect();
                        listed.take().map(|listed| listed.send(()));
                    }
                    Change::Applied(object) => _ = kept.insert(key_of(&object), Box::new(object)),
                    Change::Deleted(object) => {
                        kept.remove(&key_of(&object));
                        if object.name_any() == marker {
                            is_past_marker.send_replace(true);
                        }
                    }
                }
            }
            state.tell(translate(Change::Listed(kept.into_values().collect()))).await;
            let _ = fed.send(());
            while let Some(change) = changes.next().await {
                state.tell(translate(change)).await;
            }
        });
    }
}

fn key_of(object: &impl Watched) -> String {
    object
        .namespace()
        .map_or_else(|| object.name_any(), |namespace| format!("{namespace}/{}", object.name_any()))
}

fn changes<K: Watched>(client: &Client) -> impl futures::Stream<Item = Change<K>> + use<K> {
    let api = Api::<DeserializeGuard<K>>::all(client.clone());
    let events = watcher(api, Config::default().timeout(WATCH_SECONDS)).filter_map(async |event| {
        if let Err(error) = &event {
            tracing::warn!(%error, kind = %K::kind(&()), "the watch failed; trying again");
            tokio::time::sleep(RETRY).await;
        }
        event.ok()
    });
    let mut list = Vec::new();
    events.filter_map(move |event| {
        std::future::ready(match event {
            Event::Apply(object) => readable(object).map(Change::Applied),
            Event::Delete(object) => readable(object).map(Change::Deleted),
            Event::InitDone => Some(Change::Listed(std::mem::take(&mut list))),
            Event::Init => {
                list.clear();
                None
            }
            Event::InitApply(object) => {
                list.extend(readable(object).map(Box::new));
                None
            }
        })
    })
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
