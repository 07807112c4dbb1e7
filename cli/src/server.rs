//! Calls to the server: through the local node agent's socket, or else through a kubeconfig.

use std::{
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use hyper_util::rt::TokioIo;
use pbs_protocol::{
    Answer, DEFAULT_SOCKET, JobQuery, JobView, SESSION_HEADER, SOCKET_VARIABLE, Selector,
    commands_client::CommandsClient,
};
use pbs_syntax::{ErrorCode, Refusal};
use tokio::{net::UnixStream, sync::Mutex};
use tonic::{
    Code, Request, Response, Status, Streaming,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use crate::kubeconfig::Cluster;

/// Long enough for a standby to take over, or an agent to restart.
const PATIENCE: Duration = Duration::from_secs(30);
const CALL_DEADLINE: Duration = Duration::from_secs(60);
const SHORTEST_DEADLINE: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

pub type Client = CommandsClient<InterceptedService<Channel, Secret>>;

/// A session's secret. On the socket there is none, since the kernel says who calls.
#[derive(Clone)]
pub struct Secret(Option<AsciiMetadataValue>);

impl Interceptor for Secret {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        self.0
            .iter()
            .for_each(|secret| _ = request.metadata_mut().insert(SESSION_HEADER, secret.clone()));
        Ok(request)
    }
}

/// Which way to the server a command is to take.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Nearest,
    /// As `kubectl pbs`, which means the cluster that `kubectl` would.
    Kubeconfig,
}

enum Way {
    Socket(PathBuf),
    Cluster(Cluster),
}

pub struct Server {
    way: Way,
    /// Locked while logging in, so that calls made side by side share one session.
    client: Mutex<Option<Client>>,
    /// For how long a call is repeated, and how long one try may take.
    patience: Duration,
    deadline: Duration,
}

fn unreachable(cause: impl std::fmt::Display) -> Refusal {
    // Workflow tools look for these first words to tell an outage from a job that is gone.
    ErrorCode::Unreachable.because(format!(
        "cannot connect to server {} (errno=111) {cause}",
        pbs_syntax::ServerName::DEFAULT
    ))
}

impl Route {
    /// The socket to use, if any.
    pub fn socket(self) -> Option<PathBuf> {
        let default = || Some(PathBuf::from(DEFAULT_SOCKET)).filter(|socket| socket.exists());
        env::var_os(SOCKET_VARIABLE)
            .map(PathBuf::from)
            .or_else(default)
            .filter(|_| self == Self::Nearest)
    }

    pub async fn server(self) -> Result<Server, Refusal> {
        self.server_in(None).await
    }

    /// `namespace` is whose guest to be, instead of the kubeconfig's.
    pub async fn server_in(self, namespace: Option<String>) -> Result<Server, Refusal> {
        let way = match self.socket() {
            Some(socket) if socket.exists() => Way::Socket(socket),
            Some(socket) => {
                return Err(unreachable(format!("there is no node agent at {}", socket.display())));
            }
            None => Way::Cluster(Cluster::find(namespace).await.map_err(|error| {
                unreachable(format!(
                    "this host has no node agent and no kubeconfig that works ({error})"
                ))
            })?),
        };
        Ok(Server { way, client: Mutex::default(), patience: PATIENCE, deadline: CALL_DEADLINE })
    }
}

impl Server {
    /// Gives up after about this long without an answer, as `qsub -b` asks.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, deadline: patience.clamp(SHORTEST_DEADLINE, CALL_DEADLINE), ..self }
    }

    /// The namespace that a job's bare name is looked for in.
    pub fn namespace(&self) -> &str {
        match &self.way {
            Way::Socket(_) => "default",
            Way::Cluster(cluster) => &cluster.namespace,
        }
    }

    async fn connect(&self) -> Result<Client, Status> {
        let (channel, secret) = match &self.way {
            Way::Cluster(cluster) => {
                cluster.log_in().await.map(|(channel, secret)| (channel, secret.parse().ok()))?
            }
            Way::Socket(socket) => {
                let socket = socket.clone();
                let connect = tower::service_fn(move |_| {
                    let socket = socket.clone();
                    async move { UnixStream::connect(socket).await.map(TokioIo::new) }
                });
                (Endpoint::from_static("http://agent").connect_with_connector_lazy(connect), None)
            }
        };
        Ok(CommandsClient::with_interceptor(channel, Secret(secret)))
    }

    /// Makes a call, again and again while there is no answer. Every call is safe to repeat.
    pub async fn call<T>(
        &self,
        call: impl AsyncFn(&mut Client) -> Result<Response<T>, Status>,
    ) -> Result<T, Refusal> {
        let since = Instant::now();
        loop {
            let attempt = async {
                let mut known = self.client.lock().await;
                let mut client = match &*known {
                    Some(client) => client.clone(),
                    None => known.insert(self.connect().await?).clone(),
                };
                drop(known);
                call(&mut client).await
            };
            let status = match tokio::time::timeout(self.deadline, attempt).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("it does not answer"),
            };
            match status.code() {
                Code::PermissionDenied => {
                    return Err(ErrorCode::Unauthorized.because(status.message()));
                }
                Code::InvalidArgument | Code::OutOfRange | Code::Unimplemented => {
                    return Err(ErrorCode::InvalidRequest.because(status.message()));
                }
                _ if since.elapsed() > self.patience => return Err(unreachable(status.message())),
                // A session lasts only a minute.
                Code::Unauthenticated => *self.client.lock().await = None,
                _ => {}
            }
            tokio::time::sleep((since.elapsed() / 8).clamp(FIRST_RETRY, LONGEST_RETRY)).await;
        }
    }

    pub async fn list<T>(
        &self,
        call: impl AsyncFn(&mut Client) -> Result<Response<Streaming<Answer<T>>>, Status>,
    ) -> Result<(Vec<T>, Vec<Refusal>), Refusal> {
        self.list_as(call, Some).await
    }

    /// Reads a list to its end first, so that half of one never passes for the whole. Of each item
    /// it keeps what `digest` makes of it, while the server is still making the next ones.
    pub async fn list_as<T, Kept>(
        &self,
        call: impl AsyncFn(&mut Client) -> Result<Response<Streaming<Answer<T>>>, Status>,
        digest: impl Fn(T) -> Option<Kept>,
    ) -> Result<(Vec<Kept>, Vec<Refusal>), Refusal> {
        self.call(async |client| {
            let mut answers = call(client).await?.into_inner();
            let (mut items, mut refusals) = (Vec::new(), Vec::new());
            while let Some(answer) = answers.message().await? {
                match answer {
                    Ok(item) => items.extend(digest(item)),
                    Err(refusal) => refusals.push(refusal),
                }
            }
            Ok(Response::new((items, refusals)))
        })
        .await
    }

    pub async fn job(&self, selector: Selector) -> Result<JobView, Refusal> {
        let query = JobQuery { selectors: vec![selector], ..JobQuery::default() };
        let (mut jobs, mut refusals) = crate::jobs::list(self, &query).await?;
        jobs.pop()
            .ok_or_else(|| refusals.pop().unwrap_or_else(|| unreachable("its answer was empty")))
    }
}
