//! Calls to the server, through the local node agent's socket.

use std::{
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use hyper_util::rt::TokioIo;
use pbs_protocol::{Answer, DEFAULT_SOCKET, SOCKET_VARIABLE, commands_client::CommandsClient};
use pbs_syntax::{ErrorCode, JobId, Refusal};
use tokio::net::UnixStream;
use tonic::{
    Code, Response, Status, Streaming,
    transport::{Channel, Endpoint},
};

/// Long enough for an operator or an agent to restart.
const PATIENCE: Duration = Duration::from_secs(30);
const CALL_DEADLINE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(100);

pub type Client = CommandsClient<Channel>;

pub struct Server(Client);

fn unreachable(cause: impl std::fmt::Display) -> Refusal {
    // Workflow tools look for these first words to tell an outage from a job that is gone.
    ErrorCode::Unreachable
        .because(format!("cannot connect to server {} (errno=111) {cause}", JobId::SERVER))
}

impl Server {
    pub fn find() -> Result<Self, Refusal> {
        let socket = env::var_os(SOCKET_VARIABLE).map_or(DEFAULT_SOCKET.into(), PathBuf::from);
        if !socket.exists() {
            return Err(unreachable(format!(
                "there is no node agent at {}; run this on a submit host, or in `kube-pbs sandbox`",
                socket.display()
            )));
        }
        let connect = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Ok(Self(CommandsClient::new(
            Endpoint::from_static("http://agent").connect_with_connector_lazy(connect),
        )))
    }

    /// Makes a call, again and again while there is no answer. Every call is safe to repeat.
    pub async fn call<T>(
        &self,
        call: impl AsyncFn(&mut Client) -> Result<Response<T>, Status>,
    ) -> Result<T, Refusal> {
        let since = Instant::now();
        loop {
            let result = tokio::time::timeout(CALL_DEADLINE, call(&mut self.0.clone())).await;
            match result.unwrap_or_else(|_| Err(Status::unavailable("it does not answer"))) {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => match status.code() {
                    Code::PermissionDenied | Code::Unauthenticated => {
                        return Err(ErrorCode::Unauthorized.because(status.message()));
                    }
                    Code::InvalidArgument | Code::OutOfRange | Code::Unimplemented => {
                        return Err(ErrorCode::InvalidRequest.because(status.message()));
                    }
                    _ if since.elapsed() > PATIENCE => return Err(unreachable(status.message())),
                    _ => tokio::time::sleep(RETRY).await,
                },
            }
        }
    }

    /// Reads a list to its end first, so that half of one never passes for the whole.
    pub async fn list<T>(
        &self,
        call: impl AsyncFn(&mut Client) -> Result<Response<Streaming<Answer<T>>>, Status>,
    ) -> Result<(Vec<T>, Vec<Refusal>), Refusal> {
        self.call(async |client| {
            let mut answers = call(client).await?.into_inner();
            let (mut items, mut refusals) = (Vec::new(), Vec::new());
            while let Some(answer) = answers.message().await? {
                match answer {
                    Ok(item) => items.push(item),
                    Err(refusal) => refusals.push(refusal),
                }
            }
            Ok(Response::new((items, refusals)))
        })
        .await
    }
}
