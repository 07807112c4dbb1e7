//! Serves the dashboard.

use tonic::Status;

use crate::{Settings, owner::Handle, state::Caller};

pub struct Dashboard {}

impl Dashboard {
    pub fn new(_client: kube::Client, _settings: &Settings, _state: Handle) -> Self {
        Self {}
    }

    pub async fn page(
        &self,
        _caller: Caller,
        _request: pbs_protocol::PageRequest,
    ) -> Result<pbs_protocol::Answer<pbs_protocol::Page>, Status> {
        Err(Status::unimplemented("page"))
    }
}
