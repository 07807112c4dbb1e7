//! The way to the operator from outside the pod network: the API server's service proxy.

use std::io;

use http::{
    StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::upgrade::Upgraded;
use kube::{Client, client::Body};

use crate::{TUNNEL_PROTOCOL, TUNNEL_SERVICE};

/// A connection to the operator in `namespace`, on which TLS is yet to begin.
pub async fn tunnel(
    client: Client,
    namespace: String,
) -> Result<Upgraded, Box<dyn std::error::Error + Send + Sync>> {
    let path = format!("/api/v1/namespaces/{namespace}/services/{TUNNEL_SERVICE}/proxy/");
    let request =
        http::Request::get(path).header(CONNECTION, "Upgrade").header(UPGRADE, TUNNEL_PROTOCOL);
    let response = client.send(request.body(Body::empty())?).await?;
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS => Ok(hyper::upgrade::on(response).await?),
        status => {
            Err(io::Error::other(format!("the API server answered {status} for the operator"))
                .into())
        }
    }
}
