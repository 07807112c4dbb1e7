//! The local socket. The kernel says who calls, and the agent passes the call on in their name.

use std::{
    convert::Infallible,
    fs, io,
    os::unix::{fs::PermissionsExt, net},
    path::Path,
    sync::Arc,
    time::Duration,
};

use http::{
    HeaderName, HeaderValue, Request, Response,
    header::{CONTENT_TYPE, TE},
};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use pbs_protocol::{CALLER_HEADER, COMMANDS_PATH, GROUP_HEADER};
use pbs_supervisor::at;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixListener;
use tonic::{Status, body::Body};
use tower::ServiceExt;

use crate::{accounts::LookupError, host::Host, operator::chain};

/// Replaces whatever is at `path`. The mode is in force before anyone can connect.
pub fn bind_with_mode(path: &Path, mode: u32) -> io::Result<net::UnixListener> {
    let _ = fs::remove_file(path);
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    at(path, SocketAddrUnix::new(path).and_then(|address| rustix::net::bind(&socket, &address)))?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket.into())
}

pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let listener = bind_with_mode(path, 0o666)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

pub async fn serve(listener: UnixListener, host: Arc<Host>) -> Infallible {
    loop {
        let accepted =
            listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)));
        let Ok((uid, stream)) = accepted else {
            // Out of descriptors, most likely; some will close.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let host = host.clone();
        let service = service_fn(move |request| {
            let host = host.clone();
            async move {
                let response = pass_on(request, uid, &host).await;
                Ok::<_, Infallible>(response.unwrap_or_else(Status::into_http))
            }
        });
        tokio::spawn(
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}

async fn pass_on(
    request: Request<Incoming>,
    uid: u32,
    host: &Host,
) -> Result<Response<Body>, Status> {
    // The node's token also opens the stream of orders, which is not for users.
    if !request.uri().path().starts_with(COMMANDS_PATH) {
        return Err(Status::permission_denied("this socket serves only the PBS commands"));
    }
    let account = host.accounts.user(&uid.to_string()).await.map_err(|error| match error {
        LookupError::Unknown => {
            Status::permission_denied(format!("uid {uid} has no user name on this host"))
        }
        LookupError::Failed(_) => Status::unavailable(error.to_string()),
    })?;
    let caller = HeaderValue::try_from(format!("{uid}:{}", account.name));

    // None of the caller's own headers go on.
    let mut headers =
        host.operator.credentials().map_err(|error| Status::unavailable(error.to_string()))?;
    headers.insert(
        CALLER_HEADER,
        caller.map_err(|error| Status::permission_denied(error.to_string()))?,
    );
    let group = HeaderValue::try_from(host.accounts.group_name(account.gid).await);
    headers.extend(group.ok().map(|group| (HeaderName::from_static(GROUP_HEADER), group)));
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(TE, HeaderValue::from_static("trailers"));
    let mut request = request.map(Body::new);
    *request.headers_mut() = headers;

    let channel = host
        .operator
        .channel()
        .ok_or_else(|| Status::unavailable("the node agent has not reached the operator"))?;
    channel.oneshot(request).await.map_err(|error| Status::unavailable(chain(&error)))
}
