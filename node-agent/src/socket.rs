//! The local socket. The kernel says who calls, and the agent passes the call on in their name.

use std::{
    collections::HashMap,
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
use pbs_protocol::{CALL_WINDOW, CALLER_HEADER, COMMANDS_PATH, GROUP_HEADER};
use pbs_supervisor::at;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{UnixListener, UnixStream};
use tonic::{Status, body::Body};
use tower::ServiceExt;

use crate::{accounts::LookupError, host::Host};

/// Callers beyond these are hung up on, and try again. The rest of the agent's descriptors, which
/// may be as few as 1,024, are for the jobs.
const CONNECTIONS_EACH: usize = 64;
const CONNECTIONS_IN_ALL: usize = 512;
const CALLS_PER_CONNECTION: u32 = 4;
/// When half of either limit is in use, a connection is closed after this long, once its calls
/// have ended. So commands that wait for a job, and call now and then, keep nobody out.
const TURN: Duration = Duration::from_secs(1);
const LAST_CALL: Duration = Duration::from_secs(60);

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

/// One connection, counted against its user's limit and the socket's for as long as it lives.
struct Seat([Arc<()>; 2]);

impl Seat {
    fn is_within(&self, divisor: usize) -> bool {
        let mut limits = self.0.iter().zip([CONNECTIONS_EACH, CONNECTIONS_IN_ALL]);
        limits.all(|(count, limit)| Arc::strong_count(count) - 1 <= limit / divisor)
    }
}

pub async fn serve(listener: UnixListener, host: Arc<Host>) -> Infallible {
    let (mut users, everyone) = (HashMap::<u32, Arc<()>>::new(), Arc::new(()));
    loop {
        let accepted =
            listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)));
        let Ok((uid, stream)) = accepted else {
            // Out of descriptors, most likely; some will close.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        users.retain(|_, count| Arc::strong_count(count) > 1);
        let seat = Seat([users.entry(uid).or_default().clone(), everyone.clone()]);
        if seat.is_within(1) {
            tokio::spawn(attend(stream, uid, seat, host.clone()));
        }
    }
}

async fn attend(stream: UnixStream, uid: u32, seat: Seat, host: Arc<Host>) {
    let service = service_fn(move |request| {
        let host = host.clone();
        async move {
            let response = pass_on(request, uid, &host).await;
            Ok::<_, Infallible>(response.unwrap_or_else(Status::into_http))
        }
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .initial_stream_window_size(CALL_WINDOW)
        .initial_connection_window_size(CALL_WINDOW)
        .serve_connection(TokioIo::new(stream), service);
    tokio::pin!(connection);
    while tokio::time::timeout(TURN, &mut connection).await.is_err() {
        if !seat.is_within(2) {
            connection.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(LAST_CALL, connection).await;
            return;
        }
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
    tokio::select! {
        response = channel.oneshot(request) => response.map_err(|error| Status::unavailable(pbs_protocol::causes(&error))),
        () = host.operator.reconnected() => Err(Status::unavailable("the operator has changed")),
    }
}
