//! Edits the resources for `qmgr` and its relatives.

mod owners;
mod plan;

use std::time::Duration;

use kube::{
    Api, Client,
    api::{
        ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions,
    },
};
use pbs_crds::{PbsNode, PbsQueue, PbsReservation, PbsServer};
use pbs_protocol::{Answer, Configure, Configured};
use pbs_syntax::{ErrorCode, qmgr::Kind};
use tokio::sync::Mutex;
use tonic::Status;

use self::plan::Write;
use crate::{
    api::{call, has_code, is_final_word},
    owner::Handle,
    state::{
        Caller,
        configuration::{Version, version},
    },
};

/// The name under which Kubernetes records the fields that were changed.
const FIELD_MANAGER: &str = "qmgr";
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
const WATCH_POLL: Duration = Duration::from_millis(2);

pub struct Configurer {
    client: Client,
    state: Handle,
    /// One change at a time: more would only conflict, and crowd out the jobs' writes.
    turn: Mutex<()>,
}

fn resource(kind: Kind) -> ApiResource {
    match kind {
        Kind::Server => ApiResource::erase::<PbsServer>(&()),
        Kind::Queue => ApiResource::erase::<PbsQueue>(&()),
        Kind::Node => ApiResource::erase::<PbsNode>(&()),
        Kind::Reservation => ApiResource::erase::<PbsReservation>(&()),
    }
}

/// Anything but the API server's last word makes the caller try again.
fn failed(error: kube::Error) -> Result<Answer<Configured>, Status> {
    match error {
        kube::Error::Api(status) if is_final_word(&status) => Ok(Err(ErrorCode::InvalidRequest
            .because(format!("Kubernetes refused the change: {}", status.message)))),
        error if has_code(&error, 409) => Err(Status::aborted("the object keeps changing")),
        error => {
            Err(Status::unavailable(format!("the Kubernetes API server did not answer: {error}")))
        }
    }
}

impl Configurer {
    pub fn new(client: Client, state: Handle) -> Self {
        Self { client, state, turn: Mutex::default() }
    }

    pub async fn apply(
        &self,
        caller: Caller,
        request: Configure,
    ) -> Result<Answer<Configured>, Status> {
        let turn = self.turn.lock().await;
        let asked = request.clone();
        let permit = match self.state.ask(move |state| state.permit(&caller, &asked)).await? {
            Ok(permit) => permit,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &resource(request.kind));
        // The watch drops the record of who owns which field, and may be behind.
        let stored = match call(api.get_opt(&permit.name)).await {
            Ok(None) if permit.joins_by_itself => {
                return Err(Status::unavailable("the node is still joining"));
            }
            Ok(stored) => stored,
            Err(error) => return failed(error),
        };
        let (write, notices) = match plan::plan(&request, &permit, stored.as_ref()) {
            Ok(plan) => plan,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let written = match call(carry_out(&api, &permit.name, write, stored)).await {
            Ok(written) => written.map(|object| version(&object.metadata)),
            Err(error) => return failed(error),
        };
        drop(turn);
        tokio::time::timeout(WATCH_PATIENCE, self.until_seen(request.kind, &permit.name, written))
            .await
            .map_err(|_| Status::unavailable("the change is stored, but not yet in effect"))??;
        Ok(Ok(Configured { notices }))
    }

    /// Leaves it to the watch to tell the state, which an older event could otherwise set back.
    async fn until_seen(
        &self,
        kind: Kind,
        name: &str,
        wanted: Option<Version>,
    ) -> Result<(), Status> {
        loop {
            let name = name.to_owned();
            match (self.state.ask(move |state| state.version_of(kind, &name)).await?, &wanted) {
                (None, None) => return Ok(()),
                (Some(seen), Some(wanted)) if seen.0 == wanted.0 && seen.1 >= wanted.1 => {
                    return Ok(());
                }
                _ => tokio::time::sleep(WATCH_POLL).await,
            }
        }
    }
}

/// Returns the object as it now is, if there is one.
async fn carry_out(
    api: &Api<DynamicObject>,
    name: &str,
    write: Write,
    stored: Option<DynamicObject>,
) -> kube::Result<Option<DynamicObject>> {
    let field_manager = Some(FIELD_MANAGER.to_owned());
    match write {
        Write::Nothing => Ok(stored),
        Write::Create(object) => {
            api.create(&PostParams { field_manager, ..Default::default() }, &object).await.map(Some)
        }
        Write::Patch(patch) => {
            let params = PatchParams { field_manager, ..Default::default() };
            api.patch(name, &params, &Patch::Merge(patch)).await.map(Some)
        }
        Write::Delete => {
            let uid = stored.and_then(|object| object.metadata.uid);
            let params = DeleteParams::default()
                .preconditions(Preconditions { uid, resource_version: None });
            // An object that a finalizer holds is still there.
            api.delete(name, &params)
                .await
                .map(|held| held.left().filter(|object| object.metadata.finalizers.is_some()))
        }
    }
}
