//! The ports, which every replica listens on. The Service sends callers to any of them, and a
//! standby passes their bytes on to the leader, TLS and all.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{Request, Response, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use pbs_protocol::{GRPC_PORT, PROBE_PORT, TUNNEL_PORT};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
};

use crate::{lease::Holder, owner::Handle};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// More wait in the kernel, as they do while a new leader takes in the jobs.
const WAITING: usize = 16;

/// The connections that come while this replica leads.
pub struct Doors {
    pub grpc: mpsc::Receiver<TcpStream>,
    pub http: mpsc::Receiver<TcpStream>,
    is_ready: Arc<AtomicBool>,
}

impl Doors {
    pub async fn open(
        address: IpAddr,
        holder: &watch::Receiver<Holder>,
        state: &Handle,
    ) -> io::Result<Self> {
        let open = async |port| {
            let (inside, connections) = mpsc::channel(WAITING);
            let listener = TcpListener::bind((address, port)).await?;
            tokio::spawn(usher(listener, port, holder.clone(), inside));
            io::Result::Ok(connections)
        };
        let probes =
            Probes { is_ready: Arc::default(), holder: holder.clone(), state: state.clone() };
        let is_ready = probes.is_ready.clone();
        tokio::spawn(probes.serve(TcpListener::bind((address, PROBE_PORT)).await?));
        Ok(Self { grpc: open(GRPC_PORT).await?, http: open(TUNNEL_PORT).await?, is_ready })
    }

    /// Says that this replica could take over at once.
    pub fn report_ready(&self) {
        self.is_ready.store(true, Ordering::Relaxed);
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            let _ = stream.set_nodelay(true);
            return stream;
        }
        // Out of descriptors, most likely; some will close.
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// While nobody leads, callers are hung up on, and try again.
async fn usher(
    listener: TcpListener,
    port: u16,
    holder: watch::Receiver<Holder>,
    inside: mpsc::Sender<TcpStream>,
) {
    loop {
        let stream = accept(&listener).await;
        let now = *holder.borrow();
        match now {
            Holder::Other(leader) => {
                tokio::spawn(pass_on(stream, (leader, port).into(), holder.clone()));
            }
            me if me.is_me() => _ = inside.send(stream).await,
            _ => {}
        }
    }
}

/// Ends with the leader's term, since one that is paused or cut off closes nothing itself.
async fn pass_on(mut caller: TcpStream, leader: SocketAddr, mut holder: watch::Receiver<Holder>) {
    let copy = async {
        let mut leader =
            tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(leader)).await??;
        leader.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut caller, &mut leader).await
    };
    tokio::select! {
        _ = copy => {}
        _ = holder.wait_for(|holder| *holder != Holder::Other(leader.ip())) => {}
    }
}

#[derive(Clone)]
struct Probes {
    is_ready: Arc<AtomicBool>,
    holder: watch::Receiver<Holder>,
    state: Handle,
}

impl Probes {
    async fn serve(self, listener: TcpListener) {
        loop {
            let (stream, probes) = (accept(&listener).await, self.clone());
            let service = service_fn(move |request| probes.clone().answer(request));
            let mut server = http1::Builder::new();
            tokio::spawn(
                server.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
            );
        }
    }

    /// A leader is healthy if the task that owns the state still answers.
    async fn answer(self, request: Request<Incoming>) -> http::Result<Response<String>> {
        let leads = self.holder.borrow().is_me();
        let is_well = match request.uri().path() {
            "/readyz" => self.is_ready.load(Ordering::Relaxed),
            _ => !leads || self.state.ask(|_| ()).await.is_ok(),
        };
        Response::builder()
            .status(if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
            .body(if leads { "leader\n" } else { "standby\n" }.to_owned())
    }
}
