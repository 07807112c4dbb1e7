//! Serves the dashboard. The state's task only takes a snapshot; another thread makes the page.

use std::sync::Arc;

use pbs_dashboard::Address;
use pbs_protocol::{Answer, Page, PageRequest};
use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{Instant, sleep_until},
};
use tonic::Status;

use crate::{
    owner::Handle,
    state::{Caller, State},
};

/// However many browsers ask, the state spends at most one part in this many on them.
const SHARE: u32 = 5;

pub struct Dashboard {
    state: Handle,
    /// When the next snapshot may be taken.
    next_turn: Arc<Mutex<Instant>>,
}

impl Dashboard {
    pub fn new(state: Handle) -> Self {
        Self { state, next_turn: Arc::new(Mutex::new(Instant::now())) }
    }

    pub async fn page(&self, caller: Caller, request: PageRequest) -> Result<Answer<Page>, Status> {
        if let Some(asset) = pbs_dashboard::asset(&request.address) {
            return Ok(Ok(asset));
        }
        let address = Address::parse(&request.address);
        let mut next_turn = self.next_turn.clone().lock_owned().await;
        sleep_until(*next_turn).await;
        // The turn goes along, so that it counts even if the caller hangs up.
        let take = move |state: &mut State| {
            let since = Instant::now();
            let snapshot = state.snapshot(&caller, address);
            *next_turn = since + SHARE * since.elapsed();
            snapshot
        };
        let snapshot = self.state.ask(take).await?;
        let page = spawn_blocking(move || snapshot.map(|snapshot| snapshot.render())).await;
        page.map_err(|error| Status::internal(error.to_string()))
    }
}
