//! The lease that makes one operator the leader. It only keeps the others from trying: what makes
//! a second leader harmless is that writes are conditional and agents obey the newest term.

use std::time::Duration;

use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder, LeaseManagerError};
use tokio::{sync::watch, task::JoinHandle};

use crate::Settings;

const NAME: &str = "kube-pbs";
const DURATION_SECONDS: u64 = 12;
/// How long before it runs out the lease is renewed.
const GRACE_SECONDS: u64 = 7;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Lease {
    is_held: watch::Receiver<bool>,
    keeper: JoinHandle<Result<LeaseManager, LeaseManagerError>>,
}

impl Lease {
    pub async fn contend(client: &Client, settings: &Settings) -> Result<Self, LeaseManagerError> {
        let manager = LeaseManagerBuilder::new(client.clone(), NAME)
            .with_namespace(&settings.namespace)
            .with_identity(&settings.identity)
            .with_duration(DURATION_SECONDS)
            .with_grace(GRACE_SECONDS)
            .build()
            .await?;
        let (is_held, keeper) = manager.watch().await;
        Ok(Self { is_held, keeper })
    }

    pub async fn until_held_is(&mut self, wanted: bool) {
        let _ = self.is_held.wait_for(|is_held| *is_held == wanted).await;
    }

    /// Spares the next operator the wait for the lease to run out.
    pub async fn release(self) {
        drop(self.is_held);
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, self.keeper).await;
    }
}
