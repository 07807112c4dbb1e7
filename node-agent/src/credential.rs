//! The credential of a submit host outside Kubernetes: using it, and renewing it.

use std::{
    convert::Infallible,
    error::Error,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, Config};
use pbs_protocol::{CA_CONFIG_MAP, OPERATOR_NAME, SubmitHostCredential};
use pbs_supervisor::{at, line, replace_privately};
use tonic::transport::{Channel, Endpoint};

use crate::Settings;

/// How long a host may be off before it has to be added again. The API server may allow less.
const LIFE: Duration = Duration::from_secs(90 * 24 * 3600);
const RETRY: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct CredentialFile(pub PathBuf);

impl CredentialFile {
    pub fn read(&self) -> std::io::Result<SubmitHostCredential> {
        at(&self.0, fs::read(&self.0).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)))
    }

    fn client(&self) -> Result<(SubmitHostCredential, Client), Box<dyn Error + Send + Sync>> {
        let credential = self.read()?;
        let mut config = Config::new(credential.server.parse()?);
        config.root_cert = Some(credential.authorities.clone()).filter(|all| !all.is_empty());
        config.tls_server_name.clone_from(&credential.tls_server_name);
        config.auth_info.token = Some(credential.token.clone().into());
        Ok((credential, config.try_into()?))
    }

    /// Connects to the operator through the API server, each time with the newest token.
    pub async fn connect(&self, operator: Endpoint) -> Result<Channel, tonic::transport::Error> {
        let file = self.clone();
        let connector = tower::service_fn(move |_| {
            let client = file.client();
            async move {
                let (credential, client) = client?;
                pbs_protocol::tunnel(client, credential.namespace).await
            }
        });
        operator.connect_with_connector(connector).await
    }

    /// Does for this host what a kubelet does for an agent's pod: it keeps the operator's
    /// certificate and a token for the operator in their files.
    pub async fn keep_fresh(&self, settings: &Settings, interval: Duration) -> Infallible {
        loop {
            let renewal = self.renew(&settings.ca_file, &settings.token_file);
            let pause = match tokio::time::timeout(TIMEOUT, renewal)
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(life) => interval.min(life / 4),
                Err(error) => {
                    tracing::warn!(
                        error = pbs_protocol::causes(error.as_ref()),
                        "cannot renew the credential; if it was revoked or has run out, add this host again"
                    );
                    RETRY
                }
            };
            tokio::time::sleep(pause.max(Duration::from_secs(1))).await;
        }
    }

    /// Returns how long the new credential is good.
    async fn renew(
        &self,
        ca_file: &Path,
        token_file: &Path,
    ) -> Result<Duration, Box<dyn Error + Send + Sync>> {
        let (mut credential, client) = self.client()?;
        let life = credential.renew(&client, LIFE).await?;
        replace_privately(&self.0, &line(&credential))?;

        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &credential.namespace);
        let mut published = config_maps.get(CA_CONFIG_MAP).await?.data.unwrap_or_default();
        replace_privately(ca_file, published.remove("ca.crt").unwrap_or_default().as_bytes())?;
        let (token, _) = credential.token_for(&client, Some(OPERATOR_NAME), LIFE).await?;
        replace_privately(token_file, token.as_bytes())?;
        Ok(life)
    }
}
