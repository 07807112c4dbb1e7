//! What is recorded of a job, and who says so.
//!
//! A launch carries a signed ticket, which the node hands back with the run's outcome whenever
//! the database can take it. That needs nothing of this state, so it outlasts the operator and the
//! job's object. Where no node can tell the whole story, the operator signs a statement of its own,
//! and has a node keep a copy.

mod heads;
mod kept;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use jiff::Timestamp;
pub use kept::{Scope, view_of};
use kube::Resource;
use pbs_crds::Reason;
use pbs_protocol::{Close, Entry, Head, Order, Sealed, Used};
use pbs_syntax::{Cause, ErrorCode, IndexSet, NodeName, Outcome, Refusal, RunId, RunState};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::{
    State,
    job::{Ending, Job, Remark},
    runs::Run,
};

/// Keeps these signatures apart from the operator's others, and names the format of what is signed.
const PURPOSE: &str = "accounting 1";
/// Well within what one message may hold.
const BYTES_IN_ORDER: usize = 256 << 10;

#[derive(Default)]
pub struct Accounts {
    mode: Mode,
    unsent: Vec<Facts>,
    /// Copies that wait for a node to be connected.
    unkept: VecDeque<Facts>,
}

#[derive(Default)]
enum Mode {
    /// Jobs can end while the state is loaded, before anyone has said whether there is a database.
    #[default]
    Undecided,
    Off,
    /// Runs that started after `since` have tickets.
    On {
        since: Timestamp,
        writer: mpsc::Sender<Facts>,
    },
}

/// Rows for the database. Storing them again changes nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub attempt: Option<Attempt>,
    /// Unless empty, `attempt` is stored once for each of these elements.
    pub elements: IndexSet,
    pub shares: Vec<Share>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    #[serde(flatten)]
    pub head: Head,
    #[serde(flatten)]
    pub close: Close,
    /// Of two accounts of an attempt, the one with the higher number stands.
    pub authority: u8,
}

/// The job was deleted under the run, whose node may yet say better.
const GUESS: u8 = 0;
const NODES_WORD: u8 = 1;
const VERDICT: u8 = 2;

/// What an attempt used on one of its nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub uid: Uuid,
    pub attempt: u32,
    pub position: usize,
    pub node: NodeName,
    #[serde(flatten)]
    pub used: Used,
}

#[derive(Serialize, Deserialize)]
enum Statement {
    /// Lets this node report on this run. Only the first node's has the head.
    Ticket {
        run: RunId,
        node: NodeName,
        position: usize,
        head: Option<Box<Head>>,
    },
    Facts(Vec<Facts>),
}

fn close_of(ending: &Ending, requeued: bool) -> Close {
    Close {
        ended_at: ending.at,
        reason: ending.remark.reason,
        comment: pbs_syntax::abridged(&ending.remark.comment),
        exit_status: ending.exit_status,
        requeued,
    }
}

/// How an attempt ended, as far as its first node can tell.
fn close_by_node(head: &Head, outcome: &Outcome, now: Timestamp) -> Close {
    let mut ending = Ending::of(outcome, now);
    // The node's clock may be anywhere.
    ending.at = ending.at.min(now).max(head.started_at.unwrap_or(head.created_at));
    close_of(&ending, outcome.cause == Cause::Preempted && head.options.is_rerunnable())
}

/// What the run's nodes have last said that it used.
fn shares_of(uid: Uuid, run: &Run) -> Vec<Share> {
    let peers = run.node_names().zip(run.peers.iter().flatten()).enumerate();
    let share = |(position, (node, peer)): (usize, (&NodeName, &super::runs::Peer))| {
        let (RunState::Running { usage, .. } | RunState::Ended(Outcome { usage, .. })) =
            &peer.state
        else {
            return None;
        };
        let (attempt, node) = (run.status.attempt, node.clone());
        Some(Share { uid, attempt, position, node, used: (*usage).into() })
    };
    peers.filter_map(share).collect()
}

impl Accounts {
    fn is_off(&self) -> bool {
        matches!(self.mode, Mode::Off)
    }

    /// Takes note of a run that is over on all its nodes. With no `verdict` it is tried again.
    pub(super) fn run_ended(
        &mut self,
        job: &Job,
        run: &Run,
        verdict: Option<&Ending>,
        now: Timestamp,
    ) {
        let Some((_, first)) = run.outcomes().next().filter(|_| !self.is_off()) else { return };
        let has_begun = first.cause != Cause::NotStarted;
        let mut head = heads::of_run(job, &run.status);
        let by_node = close_by_node(&head, first, now);
        let close = match verdict {
            Some(ending) => close_of(ending, false),
            None if has_begun => Close { requeued: true, ..by_node.clone() },
            None => return,
        };
        let gist = |close: &Close| (close.reason, close.exit_status, close.requeued);
        // An outcome with no time was made up for a node that said nothing.
        let node_will_say_so = has_begun
            && first.ended_at.is_some()
            && gist(&by_node) == gist(&close)
            && matches!(self.mode, Mode::On { since, .. } if since < run.status.started_at);
        if !node_will_say_so {
            head.started_at.take_if(|_| !has_begun);
            self.unsent.push(Facts {
                attempt: Some(Attempt { head, close, authority: VERDICT }),
                shares: shares_of(job.key.uid, run),
                ..Facts::default()
            });
        }
    }

    /// Takes note of the elements that have ended while they waited.
    pub(super) fn note_dropped(&mut self, job: &mut Job) {
        for (indices, ending) in std::mem::take(&mut job.dropped) {
            self.never_ran(job, indices, &ending);
        }
    }

    fn never_ran(&mut self, job: &Job, indices: IndexSet, ending: &Ending) {
        if self.is_off() || indices.is_empty() {
            return;
        }
        let (head, close) = (heads::of_job(job), close_of(ending, false));
        self.unsent.push(Facts {
            attempt: Some(Attempt { head, close, authority: VERDICT }),
            elements: if job.is_array() { indices } else { IndexSet::default() },
            shares: Vec::new(),
        });
    }

    /// Takes note of all that had not ended when the job's object went away.
    pub(super) fn job_deleted(&mut self, job: &mut Job, now: Timestamp) {
        self.note_dropped(job);
        if self.is_off() {
            return;
        }
        let remark = Remark::new(Reason::Cancelled, super::nodes::deleted().message);
        let ending = Ending { remark, exit_status: None, at: now };
        let mut waiting = job.elements.queued.clone();
        for run in job.runs.values() {
            if run.peers.is_none() {
                waiting.insert(run.status.index.unwrap_or(0));
                continue;
            }
            let (head, close) = (heads::of_run(job, &run.status), close_of(&ending, false));
            self.unsent.push(Facts {
                attempt: Some(Attempt { head, close, authority: GUESS }),
                shares: shares_of(job.key.uid, run),
                ..Facts::default()
            });
        }
        self.never_ran(job, waiting, &ending);
    }
}

impl State {
    /// Says where the operator's own statements go, or that there is no database.
    pub fn keep_records(&mut self, writer: Option<mpsc::Sender<Facts>>) {
        self.accounts.mode =
            writer.map_or(Mode::Off, |writer| Mode::On { since: self.now, writer });
    }

    fn seal(&self, statement: &Statement) -> Option<Sealed> {
        let text = serde_json::to_string(statement).ok()?;
        Some(Sealed { signature: self.secret.sign(&(PURPOSE, &text)), text })
    }

    /// The ticket for the node at `position` among the run's, if there is a database.
    pub(super) fn ticket(&self, id: RunId, position: usize) -> Option<Sealed> {
        let Mode::On { .. } = self.accounts.mode else { return None };
        let job = self.jobs.get(&id.job)?;
        let run = &job.runs.get(&id.attempt)?.status;
        let node = run.nodes.get(position)?.slice.node.clone();
        let head = (position == 0).then(|| Box::new(heads::of_run(job, run)));
        self.seal(&Statement::Ticket { run: id, node, position, head })
    }

    /// Sends each new statement both to the database and to a node's disk. Either way may fail.
    pub(super) fn send_statements(&mut self) {
        let Accounts { mode, unsent, unkept } = &mut self.accounts;
        match mode {
            Mode::Undecided => return,
            Mode::Off => return unsent.clear(),
            Mode::On { writer, .. } => {
                unsent.iter().for_each(|facts| _ = writer.try_send(facts.clone()));
                unkept.extend(unsent.drain(..));
            }
        }
        let mut sound = self.nodes.values().filter(|node| node.trouble().is_none());
        let keeper = (!unkept.is_empty()).then(|| sound.find_map(|node| node.connection.as_ref()));
        let Some(keeper) = keeper.flatten() else { return };
        // One order a step, so that `qdel all` does not flood the node's stream.
        let (mut bytes, mut copies) = (0, Vec::new());
        while bytes < BYTES_IN_ORDER
            && let Some(facts) = unkept.pop_front()
        {
            bytes += serde_json::to_vec(&facts).map_or(0, |json| json.len());
            copies.push(facts);
        }
        if let Some(sealed) = self.seal(&Statement::Facts(copies)) {
            let _ = keeper.send(Order::Keep(sealed));
        }
    }

    /// What an entry from `sender`'s outbox proves.
    pub fn read_entry(&self, sender: &NodeName, entry: Entry) -> Result<Vec<Facts>, Refusal> {
        let Entry { sealed: Sealed { text, signature }, outcome } = entry;
        let refuse = |cause: &str| ErrorCode::Unauthorized.because(cause);
        if self.secret.sign(&(PURPOSE, &text)) != signature {
            return Err(refuse("a record does not bear this cluster's signature"));
        }
        let statement = serde_json::from_str(&text).map_err(|error| refuse(&error.to_string()))?;
        match (statement, outcome) {
            (Statement::Facts(facts), _) => Ok(facts),
            (Statement::Ticket { run, node, position, head }, Some(outcome)) if node == *sender => {
                let used = outcome.usage.into();
                Ok(vec![Facts {
                    attempt: head.map(|head| Attempt {
                        close: close_by_node(&head, &outcome, self.now),
                        head: *head,
                        authority: NODES_WORD,
                    }),
                    shares: vec![Share {
                        uid: run.job,
                        attempt: run.attempt,
                        position,
                        node,
                        used,
                    }],
                    ..Facts::default()
                }])
            }
            (Statement::Ticket { run, .. }, _) => {
                Err(refuse(&format!("{sender} may not report on run {run}")))
            }
        }
    }

    pub fn warn_about_database(&mut self, cause: &str) {
        if let Some(server) = &self.server {
            let note = format!("accounting records wait on the nodes: {cause}");
            self.warn(server.object_ref(&()), "DatabaseUnavailable", note);
        }
    }
}
