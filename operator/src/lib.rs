//! The operator: the one owner of the batch system's state, and the only writer of status.
//!
//! `state` decides. The other modules carry events to it and its effects away.

mod accounting;
mod api;
mod auth;
mod ballast_pod;
mod configure;
mod connection;
mod dashboard;
mod effects;
mod guard;
mod lease;
mod ledger;
mod mail;
mod metrics;
mod overload;
mod owner;
mod questions;
mod service;
mod standby;
mod state;
mod submit_hosts;
mod tls;
mod tunnel;
mod usage;
mod watch;

use std::{
    convert::Infallible, env, net::IpAddr, os::unix::process::CommandExt, process::Command,
    time::Duration,
};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    lease::Lease,
    ledger::Ledger,
    owner::{Handle, Inbox},
    standby::Doors,
    state::State,
    tls::Authority,
    watch::Watches,
};

/// Time for the writes under way to land. One that the next leader saw late would make it resign.
const LAST_WRITES: Duration = Duration::from_millis(100);
/// A Secret and its key. Jobs' own secrets come from it, so no ConfigMap may hold it.
const SIGNING_KEY: (&str, &str) = ("kube-pbs-signing-key", "key");

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Address to listen on, which the other replicas can reach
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

/// Stands by, and then leads until the lease is lost or SIGTERM comes.
pub async fn run(settings: Settings) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot("catch SIGTERM"))?;
    connection::allow_many_connections();
    let client = client().await?;
    let lease = Lease::watch(&settings).await?;
    let (handle, inbox) = owner::channel();
    let doors = Doors::open(settings.address, &lease.holder, &handle).await;
    let doors = doors.map_err(cannot("listen for agents and commands"))?;
    let result = tokio::select! {
        Err(error) = serve_a_term(&client, &settings, &lease, doors, (handle, inbox)) => Err(error),
        reason = lease.lost() => Err(Error::Deposed(reason)),
        _ = terminate.recv() => Ok(()),
    };
    tokio::time::sleep(LAST_WRITES).await;
    lease.release().await;
    match result {
        Err(Error::Deposed(reason)) => Err(start_afresh(&reason)),
        result => result,
    }
}

/// Nothing in memory can be trusted any more. To exit would do, but for the kubelet's back-off.
fn start_afresh(reason: &str) -> Error {
    tracing::warn!(reason, "starting afresh as a standby");
    let error = env::current_exe().map(|own| Command::new(own).args(env::args_os().skip(1)).exec());
    cannot("start afresh")(error.unwrap_or_else(|error| error))
}

async fn serve_a_term(
    client: &Client,
    settings: &Settings,
    lease: &Lease,
    doors: Doors,
    (handle, mut inbox): (Handle, Inbox),
) -> Result<Infallible, Error> {
    let namespace = &settings.namespace;
    let authority = Authority::load(client, namespace).await;
    let authority = authority.map_err(cannot("set up the certificate authority"))?;
    let watches = Watches::warm_up(client, settings, &handle).await;
    doors.report_ready();
    tracing::info!("standing by");
    lease.take().await;

    // Read by the leader, so that a standby cannot keep one that a restore has replaced.
    let key =
        api::lasting_secret(client, namespace, SIGNING_KEY, uuid::Uuid::new_v4().to_string()).await;
    let secret = state::Secret(key.map_err(cannot("read the signing key"))?);
    let (ledger, opening) = Ledger::begin_term(client, namespace).await;
    let (term, opening_mark) = (ledger.term, opening.mark);
    let mut state = State::new(namespace.clone(), term, opening.first_number, secret, owner::now());
    if settings.ballast_image.is_some() {
        state.share_with_pods();
    }
    opening.guests.into_iter().for_each(|(namespace, uid)| state.set_guest(namespace, uid));
    state.open_at(opening.mark);
    state.restore_usage(usage::load(client, namespace).await);
    let loaded =
        futures::future::join(watches.feed_the_state(), guard::start(client, namespace, &handle));
    let (_watches, ()) = inbox.load(&mut state, loaded).await;
    tracing::info!(term, "leading");

    let writer = effects::Writer::new(client.clone(), ledger, handle.clone(), settings);
    let service = service::Service::new(client.clone(), settings, (term, opening_mark), handle);
    tokio::select! {
        reason = inbox.run(state, writer, &lease.holder) => Err(Error::Deposed(reason)),
        Err(error) = service.serve(doors, &authority) => Err(Error::Failed("serve agents and commands", error)),
    }
}

/// Brings the resource definitions up to this version, which Helm does not do.
pub async fn apply_definitions() -> Result<(), Error> {
    let (api, params) = (
        Api::<CustomResourceDefinition>::all(client().await?),
        PatchParams::apply(api::MANAGER).force(),
    );
    for definition in pbs_crds::definitions() {
        let name = definition["metadata"]["name"].as_str().unwrap_or_default();
        api::call(api.patch(name, &params, &Patch::Apply(&definition)))
            .await
            .map_err(cannot("apply a resource definition"))?;
    }
    Ok(())
}
