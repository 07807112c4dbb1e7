//! The lease that makes one operator the leader. It only keeps the others from trying: what makes
//! a second leader harmless is that writes are conditional and agents obey the newest term.

use kube::Client;
use kube_lease_manager::{LeaseManagerBuilder, LeaseManagerError};

use crate::Settings;

const NAME: &str = "kube-pbs";
const DURATION_SECONDS: u64 = 12;
/// How long before it runs out the lease is renewed.
const GRACE_SECONDS: u64 = 7;

/// Waits for the lease, and returns a future that ends when it is lost.
pub async fn acquire(
    client: &Client,
    settings: &Settings,
) -> Result<impl Future<Output = ()> + use<>, LeaseManagerError> {
    let manager = LeaseManagerBuilder::new(client.clone(), NAME)
        .with_namespace(&settings.namespace)
        .with_identity(&settings.identity)
        .with_duration(DURATION_SECONDS)
        .with_grace(GRACE_SECONDS)
        .build()
        .await?;
    let (mut is_leader, _task) = manager.watch().await;
    tracing::info!("waiting for the lease");
    let _ = is_leader.wait_for(|is_leader| *is_leader).await;
    Ok(async move { drop(is_leader.wait_for(|is_leader| !is_leader).await) })
}
