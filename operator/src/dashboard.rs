//! Serves the dashboard. The state's task only takes a snapshot; another thread makes the page.

use pbs_dashboard::Address;
use pbs_protocol::{Answer, Page, PageRequest};
use tokio::{sync::Mutex, task::spawn_blocking};
use tonic::Status;

use crate::{owner::Handle, state::Caller};

pub struct Dashboard {
    state: Handle,
    /// One page at a time, so that however many browsers ask, the state does its own work between them.
    turn: Mutex<()>,
}

impl Dashboard {
    pub fn new(state: Handle) -> Self {
        Self { state, turn: Mutex::default() }
    }

    pub async fn page(&self, caller: Caller, request: PageRequest) -> Result<Answer<Page>, Status> {
        if let Some(asset) = pbs_dashboard::asset(&request.address) {
            return Ok(Ok(asset));
        }
        let address = Address::parse(&request.address);
        let _turn = self.turn.lock().await;
        let snapshot = self.state.ask(move |state| state.snapshot(&caller, address)).await?;
        let page = spawn_blocking(move || snapshot.map(|snapshot| snapshot.render())).await;
        page.map_err(|error| Status::internal(error.to_string()))
    }
}
