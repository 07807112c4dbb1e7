//! All the simulated agents: their Nodes and tokens, and when their jobs end.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    coordination::v1::Lease,
    core::v1::{Node, ServiceAccount},
};
use kube::{Api, Client, api::PostParams};
use pbs_protocol::{
    AGENT_ACCOUNT, CALL_WINDOW, CONNECTION_WINDOW, GRPC_PORT, OPERATOR_NAME, PING_INTERVAL,
    PING_TIMEOUT,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{from_value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    sync::mpsc,
    time::timeout,
};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use crate::{
    NAMESPACE, WRITES_AT_ONCE,
    agent::{self, Started},
    client_of, private,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(120);

pub fn node_name(number: u64) -> String {
    format!("sim{number}")
}

async fn operator(client: &Client) -> Result<Endpoint> {
    let lease = Api::<Lease>::namespaced(client.clone(), NAMESPACE).get("kube-pbs").await?;
    let holder = lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default();
    let address: IpAddr = holder.split_once('@').context("no operator leads")?.1.parse()?;
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(fs::read(private("ca.crt")?)?))
        .domain_name(OPERATOR_NAME)
        .timeout(CONNECT_TIMEOUT);
    Ok(Endpoint::from_shared(format!("https://{}", SocketAddr::new(address, GRPC_PORT)))?
        .tls_config(tls)?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(CALL_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW))
}

/// Makes the Node, and returns a token that is bound to it.
async fn enrol(client: &Client, name: String) -> Result<String> {
    let post = PostParams::default();
    let node: Node = from_value(json!({"metadata": {"name": name}}))?;
    Api::all(client.clone()).create(&post, &node).await?;
    let bound = json!({"apiVersion": "v1", "kind": "Node", "name": name});
    let request: TokenRequest =
        from_value(json!({"spec": {"audiences": [OPERATOR_NAME], "boundObjectRef": bound}}))?;
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), NAMESPACE);
    let answer = accounts.create_token_request(AGENT_ACCOUNT, &post, &request).await?;
    Ok(answer.status.context("no token came")?.token)
}

/// Ends the oldest jobs, `at_once` at first and then one for each that starts. Returns the seconds
/// until as many have started.
async fn turn(
    running: &mut mpsc::UnboundedReceiver<Started>,
    jobs: usize,
    at_once: usize,
) -> Result<f64> {
    let (since, full) = (Instant::now(), running.len());
    let mut ended = 0;
    while ended < jobs || running.len() < full {
        if ended < jobs && running.len() + at_once.min(full) > full {
            running.recv().await.context("no job runs")?.end();
            ended += 1;
        } else {
            timeout(PATIENCE, agent::A_JOB_STARTED.notified()).await.context("no job starts")?;
        }
    }
    Ok(since.elapsed().as_secs_f64())
}

pub async fn obey() -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let client = client_of("admin").await?;
    let (operator, mut nodes) = (operator(&client).await?, 0);
    let (starts, mut running) = mpsc::unbounded_channel();
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match Vec::from_iter(line.split(' '))[..] {
            ["join", count] => {
                let new = stream::iter(nodes + 1..=count.parse()?);
                let tokens = new.map(|number| enrol(&client, node_name(number)));
                for token in tokens.buffered(WRITES_AT_ONCE).try_collect::<Vec<_>>().await? {
                    tokio::spawn(agent::run(operator.clone(), token, starts.clone()));
                    nodes += 1;
                }
                println!("{nodes}");
            }
            ["running"] => println!("{}", running.len()),
            ["turn", jobs, at_once] => {
                println!("{}", turn(&mut running, jobs.parse()?, at_once.parse()?).await?)
            }
            _ => bail!("cannot read the command {line:?}"),
        }
    }
    Ok(())
}
