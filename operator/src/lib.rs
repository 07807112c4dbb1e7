//! The operator: the one owner of the batch system's state, and the only writer of status.
//!
//! `state` decides. The other modules carry events to it and its effects away.

mod accounting;
mod auth;
mod ballast_pod;
mod configure;
mod dashboard;
mod effects;
mod guard;
mod lease;
mod ledger;
mod mail;
mod owner;
mod questions;
mod service;
mod state;
mod submit_hosts;
mod tls;
mod tunnel;
mod watch;

use std::net::IpAddr;

use futures::FutureExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{lease::Lease, ledger::Ledger, state::State, tls::Authority};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Address to listen on
    #[arg(long)]
    pub address: IpAddr,
    /// Namespace for the lease, the ledger, the certificate authority and qsub's jobs
    #[arg(long)]
    pub namespace: String,
    /// Name under which this replica holds the lease
    #[arg(long)]
    pub identity: String,
    /// Image for ballast pods. Leave it out only where nodes have no kubelets, and so no pods
    #[arg(long)]
    pub ballast_image: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {0}")]
    Failed(&'static str, #[source] tls::BoxError),
    #[error("no longer the leader: {0}")]
    Deposed(String),
}

fn cannot<E: Into<tls::BoxError>>(what: &'static str) -> impl FnOnce(E) -> Error {
    move |error| Error::Failed(what, error.into())
}

async fn client() -> Result<Client, Error> {
    Client::try_default().await.map_err(cannot("find the Kubernetes API server"))
}

/// Waits for the lease, and then leads until it is lost or SIGTERM comes.
/// A new process then starts from what the API server has.
pub async fn run(settings: Settings) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot("catch SIGTERM"))?;
    let client = client().await?;
    let authority = Authority::load(&client, &settings.namespace)
        .await
        .map_err(cannot("set up the certificate authority"))?;
    let mut lease = Lease::contend(&client, &settings).await.map_err(cannot("take the lease"))?;
    let term_of_office = async {
        tracing::info!("waiting for the lease");
        lease.until_held_is(true).await;
        tokio::select! {
            result = lead(&client, &settings, &authority) => result,
            () = lease.until_held_is(false) => Err(Error::Deposed("another operator holds the lease".to_owned())),
        }
    };
    let result = tokio::select! {
        result = term_of_office => result,
        _ = terminate.recv() => Ok(()),
    };
    lease.release().await;
    result
}

async fn lead(client: &Client, settings: &Settings, authority: &Authority) -> Result<(), Error> {
    let namespace = &settings.namespace;
    let (ledger, opening) =
        Ledger::begin_term(client, namespace).await.map_err(cannot("open the ledger"))?;
    let term = ledger.term;
    let mut state =
        State::new(namespace.clone(), term, opening.first_number, opening.secret, owner::now());
    if settings.ballast_image.is_some() {
        state.share_with_pods();
    }
    opening.guests.into_iter().for_each(|(namespace, uid)| state.set_guest(namespace, uid));
    let (handle, mut inbox) = owner::channel();
    let loaded = futures::future::join(
        watch::start(client, &handle, settings.ballast_image.is_some()),
        guard::start(client, namespace, &handle),
    );
    inbox.load(&mut state, loaded.map(drop)).await;
    tracing::info!(term, "leading");

    let writer = effects::Writer::new(client.clone(), ledger, handle.clone(), settings);
    let service = service::Service::new(client.clone(), settings, term, handle);
    tokio::select! {
        reason = inbox.run(state, writer) => Err(Error::Deposed(reason)),
        Err(error) = service.serve(settings.address, authority) => Err(Error::Failed("serve agents and commands", error)),
    }
}

/// Brings the resource definitions up to this version, which Helm does not do.
pub async fn apply_definitions() -> Result<(), Error> {
    let (api, params) = (
        Api::<CustomResourceDefinition>::all(client().await?),
        PatchParams::apply(effects::MANAGER).force(),
    );
    for definition in pbs_crds::definitions() {
        let name = definition["metadata"]["name"].as_str().unwrap_or_default();
        effects::call(api.patch(name, &params, &Patch::Apply(&definition)))
            .await
            .map_err(cannot("apply a resource definition"))?;
    }
    Ok(())
}
