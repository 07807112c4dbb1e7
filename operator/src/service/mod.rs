//! The gRPC services. They find out who calls, and leave every decision to the state.

mod agents;
mod commands;

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::{Api, Client};
use pbs_crds::PbsJob;
use pbs_protocol::{agents_server::AgentsServer, commands_server::CommandsServer};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Response, Status,
    transport::{Server, ServerTlsConfig},
};
use uuid::Uuid;

use crate::{
    Settings,
    accounting::Accounting,
    auth::Authenticator,
    configure::Configurer,
    dashboard::Dashboard,
    overload::Turnstile,
    owner::Handle,
    questions::Questions,
    standby::Doors,
    tls::{Authority, BoxError, RENEW_AFTER},
    tunnel,
};

const PING_INTERVAL: Duration = Duration::from_secs(10);
const CREATES_AT_ONCE: usize = 16;
/// On one connection: a copy of files for each of a node's jobs, and its users' commands.
const MOST_CALLS: u32 = 4096;

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Service(Arc<Shared>);

struct Shared {
    state: Handle,
    term: u64,
    opening_mark: u64,
    leader: Uuid,
    authenticator: Arc<Authenticator>,
    jobs: Api<PbsJob>,
    creates: Arc<Semaphore>,
    questions: Questions,
    configurer: Configurer,
    dashboard: Dashboard,
    accounting: Accounting,
}

impl Service {
    pub fn new(
        client: Client,
        settings: &Settings,
        (term, opening_mark): (u64, u64),
        state: Handle,
    ) -> Self {
        let namespace = &settings.namespace;
        Self(Arc::new(Shared {
            configurer: Configurer::new(client.clone(), state.clone()),
            dashboard: Dashboard::new(state.clone()),
            accounting: Accounting::new(state.clone()),
            state,
            term,
            opening_mark,
            leader: Uuid::new_v4(),
            authenticator: Arc::new(Authenticator::new(client.clone(), namespace)),
            jobs: Api::namespaced(client, namespace),
            creates: Arc::new(Semaphore::new(CREATES_AT_ONCE)),
            questions: Questions::default(),
        }))
    }

    pub async fn serve(self, doors: Doors, authority: &Authority) -> Result<Infallible, BoxError> {
        let (tunnels, tunnelled) = mpsc::channel(16);
        tokio::spawn(tunnel::serve(doors.http, self.0.state.clone(), tunnels));
        let shared = self.0.clone();
        tokio::spawn(async move { shared.authenticator.sweep().await });
        let mut connections =
            stream::select(ReceiverStream::new(doors.grpc), ReceiverStream::new(tunnelled))
                .map(Ok::<_, Infallible>);
        let commands =
            Turnstile::new(CommandsServer::new(self.clone()), self.0.authenticator.clone());
        loop {
            let server = Server::builder()
                .tls_config(
                    ServerTlsConfig::new().identity(authority.issue()?).timeout(PING_INTERVAL),
                )?
                .http2_keepalive_interval(Some(PING_INTERVAL))
                .http2_keepalive_timeout(Some(PING_INTERVAL))
                .max_concurrent_streams(MOST_CALLS)
                .initial_stream_window_size(pbs_protocol::CALL_WINDOW)
                .initial_connection_window_size(pbs_protocol::CONNECTION_WINDOW)
                .add_service(AgentsServer::new(self.clone()))
                .add_service(commands.clone())
                .serve_with_incoming(&mut connections);
            // Only the certificate is replaced; open connections have tasks of their own.
            if let Ok(ended) = tokio::time::timeout(RENEW_AFTER, server).await {
                ended?;
            }
        }
    }
}
