//! Carries the state's effects to the API server.

use std::{fmt::Debug, sync::Arc, time::Duration};

use http::{HeaderValue, header::ACCEPT};
use k8s_openapi::{
    api::core::v1::{Node, ObjectReference, Pod, Taint},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::{PartialObjectMeta, Request},
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use pbs_crds::{PbsJob, PbsNode, PbsQueue, PbsReservation, PbsServer};
use pbs_protocol::Milestone;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};

use crate::{
    Settings,
    api::{MANAGER, RETRY, call, has_code, insist, is_final_word},
    ballast_pod::ballast_pod,
    ledger::Ledger,
    owner::Handle,
    state::{DEDICATED_TAINT, Effect, ObjectKey, WriteResult},
};

const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const EVENT_INTERVAL: Duration = Duration::from_millis(50);
/// Events beyond these are dropped; what they say is in a status too.
const EVENTS_WAITING: usize = 256;
const MAILS_AT_ONCE: usize = 2;
/// More than these, as while the relay is away, are dropped with an Event.
const MAILS_WAITING: usize = 10_000;
const DELETES_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Writer {
    client: Client,
    ledger: Arc<Ledger>,
    settings: Arc<Settings>,
    state: Handle,
    events: mpsc::Sender<(Box<ObjectReference>, Event)>,
    deletes: Arc<Semaphore>,
    mails: Arc<Semaphore>,
    waiting_mails: Arc<Semaphore>,
}

impl Writer {
    pub fn new(client: Client, ledger: Ledger, state: Handle, settings: &Settings) -> Self {
        let reporter =
            Reporter { controller: MANAGER.to_owned(), instance: Some(settings.identity.clone()) };
        let recorder = Recorder::new(client.clone(), reporter);
        let (events, mut outbox) = mpsc::channel::<(Box<ObjectReference>, Event)>(EVENTS_WAITING);
        tokio::spawn(async move {
            while let Some((about, event)) = outbox.recv().await {
                log_failure("record an event", call(recorder.publish(&event, &about)).await);
                tokio::time::sleep(EVENT_INTERVAL).await;
            }
        });
        Self {
            client,
            ledger: Arc::new(ledger),
            settings: Arc::new(settings.clone()),
            state,
            events,
            deletes: Arc::new(Semaphore::new(DELETES_AT_ONCE)),
            mails: Arc::new(Semaphore::new(MAILS_AT_ONCE)),
            waiting_mails: Arc::new(Semaphore::new(MAILS_WAITING)),
        }
    }

    pub fn start(&self, effect: Effect) {
        tokio::spawn(self.clone().carry_out(effect));
    }

    async fn carry_out(self, effect: Effect) {
        match effect {
            Effect::WriteStatus(key, object) => {
                let result = match self.write_status(&key, object).await {
                    Ok(stored) => WriteResult::Stored(stored),
                    Err(kube::Error::Api(status)) if is_final_word(&status) => {
                        WriteResult::Rejected(status.message)
                    }
                    Err(error) => {
                        if !has_code(&error, 409) && !has_code(&error, 404) {
                            tracing::warn!(%error, job = key.name, "cannot write a status; trying again");
                            tokio::time::sleep(RETRY).await;
                        }
                        self.refetch(&key).await
                    }
                };
                self.state.tell(move |state| state.written(key.uid, result)).await;
            }
            Effect::Refetch(key) => {
                let result = self.refetch(&key).await;
                self.state.tell(move |state| state.written(key.uid, result)).await;
            }
            Effect::DeleteJob(key) => self.delete(&key).await,
            Effect::ReserveNumbers(until) => {
                let least = Milestone { next_number: until, ..Milestone::default() };
                self.in_own_ledger("reserve job numbers", || self.ledger.raise_to(least)).await;
                self.state.tell(move |state| state.numbers_reserved(until)).await;
            }
            Effect::Mark => {
                let milestone =
                    self.in_own_ledger("mark the ledger", || self.ledger.count_mark_up()).await;
                self.state.tell(move |state| state.marked(milestone)).await;
            }
            Effect::Leap(least) => {
                self.in_own_ledger("move the ledger on", || self.ledger.raise_to(least)).await;
                self.state.tell(|state| state.resign("the restore is confirmed")).await;
            }
            Effect::ReserveGuest { key, gone } => {
                let uid =
                    insist("reserve a guest's uid", || self.ledger.reserve_guest(&key, &gone))
                        .await;
                self.state.tell(move |state| state.set_guest(key, uid)).await;
            }
            Effect::KeepNode(name) => {
                let nodes = Api::<PbsNode>::all(self.client);
                let patch = Patch::Merge(json!({"metadata": {"ownerReferences": null}}));
                log_failure(
                    "keep a PbsNode",
                    call(nodes.patch(name.as_str(), &PatchParams::default(), &patch)).await,
                );
            }
            Effect::CreateNode(name, owner) => {
                let mut node = PbsNode::new(name.as_str(), Default::default());
                let (api_version, kind) = ("v1".to_owned(), "Node".to_owned());
                let owner = owner.map(|uid| OwnerReference {
                    api_version,
                    kind,
                    name: name.to_string(),
                    uid,
                    ..Default::default()
                });
                node.metadata.owner_references = owner.map(|owner| vec![owner]);
                log_failure(
                    "create a PbsNode",
                    call(Api::all(self.client).create(&PostParams::default(), &node)).await,
                );
            }
            Effect::CreateBallast { name, node, node_uid, requests } => {
                let image = self.settings.ballast_image.as_deref().unwrap_or_default();
                let create = async {
                    let pod = ballast_pod(&name, &node, &node_uid, requests, image)
                        .map_err(kube::Error::SerdeError)?;
                    self.pods().create(&PostParams::default(), &pod).await
                };
                if let Err(error) = call(create).await {
                    self.state
                        .tell(move |state| {
                            state.warn_about_node(&node, "BallastRefused", &error.to_string());
                            state.give_up_block(&node, &name);
                        })
                        .await;
                }
            }
            Effect::Mail(about, mail) => {
                let send = async {
                    let place = self.waiting_mails.try_acquire();
                    let _place = place.map_err(|_| format!("{MAILS_WAITING} mails are waiting"))?;
                    let _turn = self.mails.acquire().await;
                    crate::mail::send(mail).await
                };
                if let Err(error) = send.await {
                    self.start(Effect::Warn {
                        about,
                        reason: "MailFailed".to_owned(),
                        note: error.to_string(),
                    });
                }
            }
            Effect::DeleteBallast(name) => {
                delete(&self.pods(), &name, &DeleteParams::default()).await
            }
            Effect::Taint(name, is_dedicated) => {
                log_failure("taint a node", call(self.taint(name.as_str(), is_dedicated)).await)
            }
            Effect::NodeStatus(name, status) => {
                self.summarise::<PbsNode>(name.as_str(), status).await
            }
            Effect::QueueStatus(name, status) => self.summarise::<PbsQueue>(&name, status).await,
            Effect::ReservationStatus(name, status) => {
                self.summarise::<PbsReservation>(&name, status).await
            }
            Effect::StoreUsage(history) => log_failure(
                "store the usage",
                call(crate::usage::store(self.client, &self.settings.namespace, history)).await,
            ),
            Effect::ServerStatus(status) => {
                self.summarise::<PbsServer>(pbs_syntax::ServerName::DEFAULT, status).await
            }
            Effect::Warn { about, reason, note } => {
                let note = Some(pbs_syntax::abridged(&note));
                let event = Event {
                    type_: EventType::Warning,
                    reason,
                    note,
                    action: "Run".to_owned(),
                    secondary: None,
                };
                let _ = self.events.try_send((about, event));
            }
            Effect::Resign(_) => {}
        }
    }

    /// Never returns if the ledger is not as this operator left it, for nothing in memory holds then.
    async fn in_own_ledger<F: Future<Output = kube::Result<Option<Milestone>>>>(
        &self,
        what: &str,
        request: impl FnMut() -> F,
    ) -> Milestone {
        if let Some(milestone) = insist(what, request).await {
            return milestone;
        }
        self.state
            .tell(|state| state.resign("the ledger is another operator's, or has been put back"))
            .await;
        std::future::pending().await
    }

    fn jobs(&self, key: &ObjectKey) -> Api<PbsJob> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    /// Asks for only the metadata back: the write is conditional, so the rest is known.
    async fn write_status(
        &self,
        key: &ObjectKey,
        mut object: Box<PbsJob>,
    ) -> kube::Result<Box<PbsJob>> {
        let body = serde_json::to_vec(&object).map_err(kube::Error::SerdeError)?;
        let jobs = Request::new(PbsJob::url_path(&(), Some(&key.namespace)));
        let mut request = jobs
            .replace_subresource("status", &key.name, &PostParams::default(), body)
            .map_err(kube::Error::BuildRequest)?;
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static(METADATA_ONLY));
        object.metadata =
            call(self.client.request::<PartialObjectMeta<PbsJob>>(request)).await?.metadata;
        Ok(object)
    }

    async fn refetch(&self, key: &ObjectKey) -> WriteResult {
        let jobs = self.jobs(key);
        // `get_opt` takes only the API server's own word for "not found", not a proxy's 404.
        let found = insist("read a job", || jobs.get_opt(&key.name)).await;
        let same = found.filter(|object| ObjectKey::of(&object.metadata).as_ref() == Some(key));
        if same.is_none() {
            // Its runs will be ended, which must not be because the store has been put back.
            self.in_own_ledger("read the ledger", || self.ledger.check()).await;
        }
        same.map_or(WriteResult::Gone, |object| WriteResult::Found(Box::new(object)))
    }

    async fn delete(&self, key: &ObjectKey) {
        let _turn = self.deletes.acquire().await;
        let preconditions =
            Preconditions { uid: Some(key.uid.to_string()), resource_version: None };
        delete(&self.jobs(key), &key.name, &DeleteParams::default().preconditions(preconditions))
            .await;
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.settings.namespace)
    }

    async fn taint(&self, name: &str, is_dedicated: bool) -> kube::Result<Node> {
        let nodes = Api::<Node>::all(self.client.clone());
        let node = nodes.get(name).await?;
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.key != DEDICATED_TAINT);
        taints.extend(is_dedicated.then(|| Taint {
            key: DEDICATED_TAINT.to_owned(),
            effect: "NoSchedule".to_owned(),
            ..Taint::default()
        }));
        // The list is replaced whole, so it must not have changed meanwhile.
        let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
        nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await
    }

    /// A failure is mended by the next tick that finds the stored status different.
    async fn summarise<K>(&self, name: &str, status: impl Serialize)
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        let patch = Patch::Apply(
            json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "status": status}),
        );
        let (api, params) =
            (Api::<K>::all(self.client.clone()), PatchParams::apply(MANAGER).force());
        log_failure("write a status", call(api.patch_status(name, &params, &patch)).await);
    }
}

/// Returns when the object is gone, or is not the one that was meant.
async fn delete<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
    params: &DeleteParams,
) {
    let is_moot = |error: &kube::Error| has_code(error, 404) || has_code(error, 409);
    insist("delete an object", || async {
        api.delete(name, params)
            .await
            .map(drop)
            .or_else(|error| if is_moot(&error) { Ok(()) } else { Err(error) })
    })
    .await;
}

fn log_failure<T>(what: &str, result: kube::Result<T>) {
    if let Err(error) = result {
        tracing::warn!(%error, "cannot {what}");
    }
}
