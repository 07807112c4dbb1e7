//! The plain HTTP port. It answers probes, and lets commands in through the API server's service
//! proxy: an upgraded connection goes on to the gRPC server, TLS and all, like any other.

use std::{convert::Infallible, time::Duration};

use http::{
    Request, Response, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use pbs_protocol::TUNNEL_PROTOCOL;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

use crate::owner::Handle;

pub async fn serve(
    listener: TcpListener,
    state: Handle,
    tunnels: mpsc::Sender<TcpStream>,
) -> Infallible {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely; some will close.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (state, tunnels) = (state.clone(), tunnels.clone());
        let service = service_fn(move |request| answer(request, state.clone(), tunnels.clone()));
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
    tunnels: mpsc::Sender<TcpStream>,
) -> http::Result<Response<String>> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != TUNNEL_PROTOCOL) {
        // Healthy means that the task that owns the state still answers.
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
