//! The operator: the one owner of the batch system's state, and the only writer of status.
//!
//! `state` decides. The other modules carry events to it and its effects away.

mod auth;
mod effects;
mod guard;
mod lease;
mod ledger;
mod owner;
mod service;
mod state;
mod tls;
mod watch;

use std::net::SocketAddr;

use futures::FutureExt;
use kube::Client;

use crate::{ledger::Ledger, state::State};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Address that agents connect to
    #[arg(long)]
    pub listen: SocketAddr,
    /// Namespace for the lease, the ledger, the certificate authority and qsub's jobs
    #[arg(long)]
    pub namespace: String,
    /// Name under which this replica holds the lease
    #[arg(long)]
    pub identity: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {0}")]
    Failed(&'static str, #[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("no longer the leader: {0}")]
    Deposed(String),
}

fn cannot<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
    what: &'static str,
) -> impl FnOnce(E) -> Error {
    move |error| Error::Failed(what, error.into())
}

/// Waits for the lease and then leads until it is lost. A new process then starts from the API server.
pub async fn run(settings: Settings) -> Result<std::convert::Infallible, Error> {
    let client = Client::try_default().await.map_err(cannot("find the Kubernetes API server"))?;
    let authority = tls::Authority::load(&client, &settings.namespace)
        .await
        .map_err(cannot("set up the certificate authority"))?;
    let lease_lost = lease::acquire(&client, &settings).await.map_err(cannot("take the lease"))?;
    let lead = async {
        let (ledger, first_number) = Ledger::begin_term(&client, &settings.namespace)
            .await
            .map_err(cannot("open the ledger"))?;
        let term = ledger.term;
        let mut state = State::new(settings.namespace.clone(), term, first_number, owner::now());
        let (handle, mut inbox) = owner::channel();
        let loaded = futures::future::join(
            watch::start(&client, &handle),
            guard::start(&client, &settings.namespace, &handle),
        );
        inbox.load(&mut state, loaded.map(drop)).await;
        tracing::info!(term, "leading");

        let writer =
            effects::Writer::new(client.clone(), ledger, handle.clone(), &settings.identity);
        let service = service::Service::new(client.clone(), &settings.namespace, term, handle);
        tokio::select! {
            reason = inbox.run(state, writer) => Err(Error::Deposed(reason)),
            Err(error) = service.serve(settings.listen, &authority) => Err(Error::Failed("serve agents", error)),
        }
    };
    tokio::select! {
        result = lead => result,
        () = lease_lost => Err(Error::Deposed("another operator holds the lease".to_owned())),
    }
}
