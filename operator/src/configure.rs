//! Edits the resources for `qmgr` and its relatives.

use tonic::Status;

use crate::{Settings, owner::Handle, state::Caller};

pub struct Configurer {}

impl Configurer {
    pub fn new(_client: kube::Client, _settings: &Settings, _state: Handle) -> Self {
        Self {}
    }

    pub async fn apply(
        &self,
        _caller: Caller,
        _request: pbs_protocol::Configure,
    ) -> Result<pbs_protocol::Answer<pbs_protocol::Configured>, Status> {
        Err(Status::unimplemented("apply"))
    }
}
