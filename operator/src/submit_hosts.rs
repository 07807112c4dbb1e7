//! The streams of submit hosts outside Kubernetes. Such a host is no node: it is asked about its
//! users' files, and nothing else that it says is heard.

use std::{collections::BTreeMap, time::Duration};

use pbs_protocol::Report;
use pbs_syntax::NodeName;
use tonic::{Streaming, metadata::MetadataMap};

use crate::{
    auth::{Authenticator, OUTSIDE_TRUSTED_FOR},
    owner::Handle,
    questions::Questions,
    state::Connection,
};

/// Those that are connected.
pub type OutsideHosts = BTreeMap<NodeName, Connection>;

/// Returns, which ends the stream, when the host hangs up or its credential is revoked.
pub async fn listen_to(
    (host, credential): (NodeName, MetadataMap),
    (connection, mut reports): (Connection, Streaming<Report>),
    state: &Handle,
    authenticator: &Authenticator,
    questions: &Questions,
) {
    let entry = (host.clone(), connection.clone());
    state.tell(move |state| state.outside_hosts.extend([entry])).await;
    tracing::info!(%host, "a submit host has connected");
    let answers = async {
        while let Ok(Some(report)) = reports.message().await {
            if let Report::Answer { ticket, reply } = report {
                questions.answered(host.clone(), ticket, reply).await;
            }
        }
    };
    let revoked = async {
        // An API server that does not answer has revoked nothing.
        while !authenticator.has_refused(&credential).await {
            tokio::time::sleep(OUTSIDE_TRUSTED_FOR + Duration::from_millis(100)).await;
        }
        tracing::warn!(%host, "a submit host's credential is no longer good");
    };
    tokio::select! {
        () = answers => {}
        () = revoked => {}
    }
    state
        .tell(move |state| state.outside_hosts.retain(|_, open| !open.same_channel(&connection)))
        .await;
}
