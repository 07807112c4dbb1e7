//! `dashboard`: a port on loopback that passes a browser's requests on to the operator.
//!
//! Whoever reaches a page sees it with this user's rights, so every path starts with a secret. A
//! cookie would not do, since browsers send it to every port of the host, other users' included.

use std::{io::Write, net::Ipv4Addr, rc::Rc, time::Duration};

use http::{
    Method, Request, Response, StatusCode,
    header::{CONTENT_TYPE, HOST},
    uri::Authority,
};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use pbs_protocol::{Page, PageRequest};
use pbs_syntax::{ErrorCode, Refusal};
use tokio::{net::TcpListener, task::LocalSet};
use uuid::Uuid;

use crate::{
    Failure,
    server::{Route, Server},
};

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// Serve the dashboard on this machine, and print its address
#[derive(clap::Parser)]
pub struct Args {
    /// Port on 127.0.0.1 [default: any that is free]
    #[arg(short, long)]
    port: Option<u16>,
}

struct Gateway {
    server: Server,
    secret: Uuid,
}

/// Serves until it is interrupted.
pub async fn run(_name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let gateway = Rc::new(Gateway { server: route.server().await?, secret: Uuid::new_v4() });
    // Someone who is not let in learns it here rather than in the browser.
    gateway.fetch("").await?;
    let port = args.port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(|error| {
        ErrorCode::BadInput.because(format!("cannot listen on port {port}: {error}"))
    })?;
    writeln!(std::io::stdout(), "http://{}/{}/", listener.local_addr()?, gateway.secret.simple())?;
    eprintln!("Open that address in a browser, and keep it to yourself. Ctrl-C ends this.");

    let serve = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely; idle connections time out.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let gateway = gateway.clone();
            tokio::task::spawn_local(async move {
                let service = service_fn(|request| gateway.answer(request));
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await
            });
        }
    };
    LocalSet::new().run_until(serve).await
}

impl Gateway {
    async fn fetch(&self, address: &str) -> Result<Page, Refusal> {
        let request = PageRequest { address: address.to_owned() };
        self.server.call(async |server| server.page(request.clone()).await).await?
    }

    async fn answer<B>(&self, request: Request<B>) -> http::Result<Response<String>> {
        let page = match self.address_in(&request) {
            None => plain(StatusCode::FORBIDDEN, "Use the address that kube-pbs dashboard printed"),
            Some(_) if request.method() != Method::GET => {
                plain(StatusCode::METHOD_NOT_ALLOWED, "The dashboard is read-only")
            }
            Some(address) => (self.fetch(address).await)
                .unwrap_or_else(|refusal| plain(StatusCode::BAD_GATEWAY, &refusal.detail)),
        };
        let response =
            Response::builder().status(page.status).header(CONTENT_TYPE, page.content_type);
        let response =
            HEADERS.iter().fold(response, |response, (name, value)| response.header(*name, *value));
        response.body(page.body)
    }

    /// What follows the secret, if the request has it.
    fn address_in<'a, B>(&self, request: &'a Request<B>) -> Option<&'a str> {
        // Any other name is a web site's that has been pointed here. Through `ssh -L` the port differs.
        let host: Authority = request.headers().get(HOST)?.to_str().ok()?.parse().ok()?;
        let is_local = ["127.0.0.1", "localhost", "[::1]"].contains(&host.host());
        let path = request.uri().path_and_query()?.as_str();
        let (secret, address) = path.strip_prefix('/')?.split_once('/')?;
        // As one number, so the time that it takes tells nothing of how many digits were right.
        let is_right = Uuid::try_parse(secret).ok()?.as_u128() == self.secret.as_u128();
        (is_local && is_right).then_some(address)
    }
}

fn plain(status: StatusCode, message: &str) -> Page {
    Page {
        status: status.as_u16(),
        content_type: "text/plain; charset=utf-8".to_owned(),
        body: format!("{message}.\n"),
    }
}
