//! Keeps and finds accounting records.

use tonic::Status;

use crate::{Settings, owner::Handle, state::Caller};

pub struct Accounting {}

impl Accounting {
    pub fn new(_client: kube::Client, _settings: &Settings, _state: Handle) -> Self {
        Self {}
    }

    pub async fn records(
        &self,
        _caller: Caller,
        _request: pbs_protocol::RecordQuery,
    ) -> Result<
        futures::stream::BoxStream<
            'static,
            Result<pbs_protocol::Answer<pbs_protocol::Record>, Status>,
        >,
        Status,
    > {
        Err(Status::unimplemented("records"))
    }

    pub async fn store(
        &self,
        _node: pbs_syntax::NodeName,
        _request: pbs_protocol::RecordBatch,
    ) -> Result<pbs_protocol::Refusals, Status> {
        Err(Status::unimplemented("store"))
    }
}
