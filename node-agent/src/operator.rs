//! The agent's connection to the operator: TLS one way, and the node's token the other.

use std::{error::Error, fs, net::SocketAddr, path::PathBuf, time::Duration};

use futures::future::select_all;
use http::{HeaderMap, header::AUTHORIZATION};
use pbs_protocol::{
    CALL_WINDOW, CONNECTION_WINDOW, GRPC_PORT, OPERATOR_NAME, Order, PING_INTERVAL, PING_TIMEOUT,
    Transfer, agents_client::AgentsClient,
};
use pbs_supervisor::at;
use tokio::sync::watch;
use tonic::{
    Streaming,
    metadata::MetadataMap,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use crate::{Settings, credential::CredentialFile, reports::Reports};

const TIMEOUT: Duration = Duration::from_secs(10);
const REDIAL_INTERVAL: Duration = Duration::from_millis(500);
const MOST_DIALS: u32 = 8;

pub struct Operator {
    url: String,
    ca_file: PathBuf,
    token_file: PathBuf,
    /// Set outside Kubernetes, where the way leads through the API server.
    credential: Option<CredentialFile>,
    /// The connection that the stream of orders last came over. Commands share it.
    channel: watch::Sender<Option<Channel>>,
}

impl Operator {
    pub fn new(settings: &Settings) -> Self {
        let Settings { operator, ca_file, token_file, credential, .. } = settings.clone();
        let url = format!("https://{}", SocketAddr::new(operator, GRPC_PORT));
        Self { url, ca_file, token_file, credential, channel: watch::Sender::default() }
    }

    /// Both files are read anew each time, because Kubernetes replaces them.
    pub fn credentials(&self) -> Result<HeaderMap, Box<dyn Error>> {
        let token = at(&self.token_file, fs::read_to_string(&self.token_file))?;
        Ok(HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {}", token.trim()).parse()?)]))
    }

    pub fn channel(&self) -> Option<Channel> {
        self.channel.borrow().clone()
    }

    /// Returns when there is a newer connection, since a call on the last may never be answered.
    pub async fn reconnected(&self) {
        let _ = self.channel.subscribe().changed().await;
    }

    /// Has the operator copy a run's files, however long it is away, and returns what went wrong.
    pub async fn transfer(&self, transfer: Transfer) -> Option<String> {
        loop {
            let mut request = tonic::Request::new(transfer);
            let headers = self.credentials().ok();
            if let Some((channel, headers)) = self.channel().zip(headers) {
                *request.metadata_mut() = MetadataMap::from_headers(headers);
                if let Ok(response) = AgentsClient::new(channel).transfer(request).await {
                    return response
                        .into_inner()
                        .into_iter()
                        .map(|refusal| refusal.detail)
                        .reduce(|all, next| all + "; " + &next);
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// The Service sends some calls to a replica that is dead or paused, until Kubernetes notices.
    /// So a call that fails, or is not soon answered, is followed by another.
    async fn dial(&self, endpoint: &Endpoint) -> Result<Channel, tonic::transport::Error> {
        let connect = async || match &self.credential {
            Some(credential) => credential.connect(endpoint.clone()).await,
            None => endpoint.connect().await,
        };
        let mut dials = Vec::new();
        for _ in 1..MOST_DIALS {
            dials.push(Box::pin(connect()));
            let first = tokio::time::timeout(REDIAL_INTERVAL, select_all(&mut dials)).await;
            match first.map(|(result, position, _)| (result, position)) {
                Ok((Ok(channel), _)) => return Ok(channel),
                Ok((Err(_), position)) => drop(dials.swap_remove(position)),
                Err(_) => {}
            }
        }
        dials.push(Box::pin(connect()));
        select_all(dials).await.0
    }

    pub async fn attach(&self) -> Result<(Reports, Streaming<Order>), Box<dyn Error>> {
        let authority = Certificate::from_pem(at(&self.ca_file, fs::read(&self.ca_file))?);
        let endpoint = Endpoint::from_shared(self.url.clone())?
            .tls_config(
                ClientTlsConfig::new()
                    .ca_certificate(authority)
                    .domain_name(OPERATOR_NAME)
                    .timeout(TIMEOUT),
            )?
            .connect_timeout(TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(CALL_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let channel = self.dial(&endpoint).await?;

        let (reports, outbox) = Reports::open();
        let mut request = tonic::Request::new(outbox);
        *request.metadata_mut() = MetadataMap::from_headers(self.credentials()?);
        let orders = AgentsClient::new(channel.clone()).attach(request).await?.into_inner();
        self.channel.send_replace(Some(channel));
        Ok((reports, orders))
    }
}
