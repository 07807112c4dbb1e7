//! Asking a node something and waiting for its answer, and copying files between nodes that way.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use pbs_protocol::{ChunkOrigin, FileOperation, JobContext, JobFile, Order, OutputChunk, Question};
use pbs_syntax::NodeName;
use tokio::sync::{Mutex, oneshot};

use crate::state::{Place, Reach};

const TIMEOUT: Duration = Duration::from_secs(25);

/// `None` if the node has no such file.
pub type Reply = Result<Option<OutputChunk>, String>;

/// The attempt at a job or an element for which files are copied.
pub struct Errand {
    pub job: JobContext,
    pub attempt: u32,
}

#[derive(Default)]
pub struct Questions {
    open: Mutex<HashMap<(NodeName, u64), oneshot::Sender<Reply>>>,
    tickets: AtomicU64,
    /// Late output of one job from two nodes passes through one draft, so they take turns.
    late_turns: [Mutex<()>; 32],
}

impl Questions {
    pub async fn ask(&self, (node, connection): &Reach, question: Question) -> Reply {
        let down = || format!("{node} is down");
        let connection = connection.as_ref().ok_or_else(down)?;
        let ticket = self.tickets.fetch_add(1, Ordering::Relaxed);
        let (reply, answer) = oneshot::channel();
        let mut open = self.open.lock().await;
        open.retain(|_, waiting| !waiting.is_closed());
        open.insert((node.clone(), ticket), reply);
        drop(open);
        connection.send(Order::Ask { ticket, question: Box::new(question) }).map_err(|_| down())?;
        tokio::select! {
            answer = tokio::time::timeout(TIMEOUT, answer) => answer.ok().and_then(Result::ok).ok_or_else(down)?,
            () = connection.closed() => Err(down()),
        }
    }

    pub async fn answered(&self, node: NodeName, ticket: u64, reply: Reply) {
        self.open.lock().await.remove(&(node, ticket)).map(|waiting| waiting.send(reply));
    }

    pub async fn about_file(
        &self,
        job: &JobContext,
        (reach, file): &Place,
        operation: FileOperation,
    ) -> Reply {
        self.ask(reach, Question::File { job: job.clone(), file: file.clone(), operation }).await
    }

    /// Spooled output is removed once its copy is on disk; any other file stays.
    pub async fn copy(&self, errand: &Errand, from: &Place, to: &Place) -> Result<(), String> {
        let (job, attempt, mut offset) = (&errand.job, errand.attempt, 0);
        let turn = &self.late_turns[job.uid.as_u128() as usize % self.late_turns.len()];
        let _turn =
            if matches!(to.1, JobFile::LateOutput(_)) { Some(turn.lock().await) } else { None };
        let mode = loop {
            let chunk = match (
                self.about_file(job, from, FileOperation::Read { offset }).await?,
                &from.1,
            ) {
                (Some(chunk), _) => chunk,
                (None, JobFile::Staged(path)) => {
                    return Err(format!("there is no {path} on {}", from.0.0));
                }
                // It went straight to its place.
                (None, _) => return Ok(()),
            };
            let (length, mode) = (chunk.bytes.len() as u64, chunk.mode);
            let origin = job.is_rerun.then_some(ChunkOrigin { attempt, offset });
            let write = FileOperation::Write { chunk, is_first: offset == 0, origin };
            self.about_file(job, to, write).await?;
            offset += length;
            if length == 0 {
                break mode;
            }
        };
        self.about_file(job, to, FileOperation::Finish { mode }).await?;
        if matches!(from.1, JobFile::Spool(_)) {
            self.about_file(job, from, FileOperation::Remove).await?;
        }
        Ok(())
    }
}
