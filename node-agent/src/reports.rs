//! What the agent has yet to tell the operator.

use pbs_protocol::Report;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

const MOST_PENDING: usize = 8192;

/// Sending never waits. An agent that is this far ahead of the operator connects anew, and then
/// says all that matters in one message.
#[derive(Clone)]
pub struct Reports(mpsc::Sender<Report>);

#[derive(Debug, thiserror::Error)]
#[error("the operator takes no more reports")]
pub struct Unheard;

impl Reports {
    pub fn open() -> (Self, ReceiverStream<Report>) {
        let (sender, receiver) = mpsc::channel(MOST_PENDING);
        (Self(sender), receiver.into())
    }

    pub fn send(&self, report: Report) -> Result<(), Unheard> {
        self.0.try_send(report).map_err(|_| Unheard)
    }
}
