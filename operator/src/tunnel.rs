//! The plain HTTP port. It lets commands in through the API server's service proxy: an
//! upgraded connection goes on to the gRPC server, TLS and all, like any other.

use http::{
    Request, Response, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use pbs_protocol::TUNNEL_PROTOCOL;
use tokio::{net::TcpStream, sync::mpsc};

use crate::{metrics::Metrics, owner::Handle};

pub async fn serve(
    mut connections: mpsc::Receiver<TcpStream>,
    state: Handle,
    tunnels: mpsc::Sender<TcpStream>,
) {
    let metrics = Metrics::default();
    while let Some(stream) = connections.recv().await {
        let (state, metrics, tunnels) = (state.clone(), metrics.clone(), tunnels.clone());
        let service = service_fn(move |request| {
            answer(request, state.clone(), metrics.clone(), tunnels.clone())
        });
        tokio::spawn(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades(),
        );
    }
}

async fn answer(
    request: Request<Incoming>,
    state: Handle,
    metrics: Metrics,
    tunnels: mpsc::Sender<TcpStream>,
) -> http::Result<Response<String>> {
    if request.uri().path() == "/metrics" {
        return metrics.answer(&state).await;
    }
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != TUNNEL_PROTOCOL) {
        // Any other request finds out whether there is a leader, and its state still answers.
        let status = state.ask(|_| StatusCode::OK).await.unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
        return Response::builder().status(status).body(String::new());
    }
    tokio::spawn(async move {
        // The client sends nothing until it has the answer, so no byte is left in hyper's buffer.
        let parts =
            hyper::upgrade::on(request).await.ok()?.downcast::<TokioIo<TcpStream>>().ok()?;
        tunnels.send(parts.io.into_inner()).await.ok()
    });
    Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, TUNNEL_PROTOCOL)
        .body(String::new())
}
