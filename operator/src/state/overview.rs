//! What the dashboard and the metrics show.

use super::{State, job::Job, runs::Run};

#[derive(Default)]
pub struct Overview {}

impl Overview {
    /// A run has been booked.
    pub(super) fn run_booked(&mut self, _job: &Job, _now: jiff::Timestamp) {}

    /// A run is over on all its nodes. `ending` is `None` if it is queued again.
    pub(super) fn run_ended(
        &mut self,
        _job: &Job,
        _run: &Run,
        _ending: Option<&super::job::Ending>,
    ) {
    }
}

impl State {
    pub fn readings_reported(
        &mut self,
        _node: &pbs_syntax::NodeName,
        _readings: pbs_protocol::Readings,
    ) {
    }
}
