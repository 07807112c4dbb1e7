//! The agent of a submit host outside Kubernetes. It passes its users' commands on and takes
//! delivery of their files, and has no way to run a job.

use std::{convert::Infallible, net::Ipv4Addr, path::PathBuf, sync::Arc, time::Duration};

use pbs_protocol::{CREDENTIAL_FILE, Order, Question, Report, SUBMIT_HOST_STATE_DIR};

use crate::{Error, Places, Settings, credential::CredentialFile, host::Host, socket};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, clap::Args)]
pub struct SubmitSettings {
    /// Directory in which `submit-host` has put the credential
    #[arg(long, default_value = SUBMIT_HOST_STATE_DIR)]
    state_dir: PathBuf,
    /// Directory in which the commands are linked
    #[arg(long, default_value = "/usr/local/bin")]
    link_dir: PathBuf,
    /// Socket for the PBS commands
    #[arg(long, default_value = pbs_protocol::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Longest time between renewals of the credential
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    renew_every: u64,
}

/// Runs until something fails that a restart may mend.
pub async fn run_submit_only(own: SubmitSettings) -> Result<(), Error> {
    let failed = |what| move |error| Error::Host(what, error);
    let SubmitSettings { state_dir, link_dir, socket, renew_every } = own;
    let credential = CredentialFile(state_dir.join(CREDENTIAL_FILE));
    credential
        .read()
        .map_err(failed("read the credential; `kube-pbs submit-host add` makes one"))?;
    let settings = Settings {
        // The tunnel decides where a connection goes.
        operator: Ipv4Addr::UNSPECIFIED.into(),
        credential: Some(credential.clone()),
        ca_file: state_dir.join("ca.crt"),
        token_file: state_dir.join("token"),
        places: Places { state_dir, link_dir },
        kubelet_dir: PathBuf::new(),
        socket,
        ready_port: None,
        sandbox: None,
    };
    let host = Arc::new(Host::open(settings.clone()).map_err(failed("set the host up"))?);
    let mut spawner = host.spawner.start(&settings).map_err(failed("start the spawner"))?;
    let listener = socket::listen(&settings.socket).map_err(failed("open the local socket"))?;
    tokio::select! {
        never = credential.keep_fresh(&settings, Duration::from_secs(renew_every)) => match never {},
        never = socket::serve(listener, host.clone()) => match never {},
        never = stay_attached(&host) => match never {},
        _ = spawner.wait() => Err(Error::SpawnerEnded),
    }
}

async fn stay_attached(host: &Arc<Host>) -> Infallible {
    let mut last_error = String::new();
    loop {
        let Err(error) = session(host).await;
        let error = pbs_protocol::causes(error.as_ref());
        if error != std::mem::replace(&mut last_error, error.clone()) {
            tracing::warn!(error, "no connection to the operator");
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn session(host: &Arc<Host>) -> Result<Infallible, Box<dyn std::error::Error>> {
    let (reports, mut orders) = host.operator.attach().await?;
    let Some(Order::Welcome { node, term, .. }) = orders.message().await? else {
        return Err("the operator sent no welcome".into());
    };
    tracing::info!(host = %node, term, "connected to the operator");
    loop {
        if let Order::Ask { ticket, question } =
            orders.message().await?.ok_or("the operator hung up")?
            && matches!(*question, Question::File { .. })
        {
            let (host, node, reports) = (host.clone(), node.clone(), reports.clone());
            tokio::spawn(async move {
                let reply = host.answer(*question, &node).await;
                reports.send(Report::Answer { ticket, reply }).is_ok()
            });
        }
    }
}
