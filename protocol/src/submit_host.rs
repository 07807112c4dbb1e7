//! What a submit host outside Kubernetes proves itself with: tokens of a service account of its own.

use std::time::Duration;

use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, api::PostParams};
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as};

/// Followed by the host's name, the service account in the operator's namespace.
pub const SUBMIT_HOST_ACCOUNT: &str = "kube-pbs-submit-host.";
pub const SUBMIT_HOST_STATE_DIR: &str = "/var/lib/kube-pbs-submit-host";
/// In that directory.
pub const CREDENTIAL_FILE: &str = "credential";

#[serde_as]
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubmitHostCredential {
    pub host: String,
    /// The operator's.
    pub namespace: String,
    /// The API server's URL.
    pub server: String,
    pub tls_server_name: Option<String>,
    /// The certificates that vouch for the API server. With none, the system's do.
    #[serde_as(as = "Vec<Base64>")]
    pub authorities: Vec<Vec<u8>>,
    /// Good at the API server, where it gets the next one and those for the operator.
    pub token: String,
}

impl SubmitHostCredential {
    /// Replaces the token, and returns how long the new one is good.
    pub async fn renew(&mut self, client: &Client, life: Duration) -> kube::Result<Duration> {
        let (token, life) = self.token_for(client, None, life).await?;
        self.token = token;
        Ok(life)
    }

    /// A new token for `audience` or else the API server, and the part of `life` that was granted.
    pub async fn token_for(
        &self,
        client: &Client,
        audience: Option<&str>,
        life: Duration,
    ) -> kube::Result<(String, Duration)> {
        let spec = TokenRequestSpec {
            audiences: audience.map(str::to_owned).into_iter().collect(),
            expiration_seconds: Some(life.as_secs() as i64),
            bound_object_ref: None,
        };
        let (request, name) = (
            TokenRequest { spec, ..Default::default() },
            format!("{SUBMIT_HOST_ACCOUNT}{}", self.host),
        );
        let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &self.namespace);
        let granted =
            accounts.create_token_request(&name, &PostParams::default(), &request).await?;
        let life = granted
            .spec
            .expiration_seconds
            .map_or(life, |seconds| Duration::from_secs(seconds as u64));
        Ok((granted.status.map(|status| status.token).unwrap_or_default(), life))
    }
}
