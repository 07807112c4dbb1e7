//! The commands that change jobs.

pub type Changes = (pbs_protocol::Refusals, Vec<tokio::sync::oneshot::Receiver<()>>);

impl super::State {
    pub fn control_jobs(&mut self, _: &super::Caller, _: &pbs_protocol::Control) -> Changes {
        (vec![pbs_syntax::ErrorCode::InvalidRequest.because("not built")], Vec::new())
    }
}
