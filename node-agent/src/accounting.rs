//! The node's outbox of accounting records, where they wait until the database has them.
//!
//! A run's ticket is a file while the run lasts. At its end, ticket and outcome become a line of a
//! numbered file, which is removed once the operator has stored it. Any step may be repeated
//! after a crash, since the database takes each record once.

use std::{
    collections::VecDeque,
    convert::Infallible,
    error::Error,
    ffi::OsStr,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use pbs_protocol::{Entry, Launch, RecordBatch, Refusals, Sealed, agents_client::AgentsClient};
use pbs_supervisor::{at, line};
use pbs_syntax::{Cause, Outcome, RunId};
use tokio::sync::Notify;
use tonic::metadata::MetadataMap;

use crate::operator::Operator;

pub const DIRECTORY: &str = "accounting";
/// A file is sent in one message, and those are limited to 4 MiB.
const FULL: usize = 512 << 10;
/// Lets the records of short jobs travel together.
const GATHER: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(3);

pub struct Outbox {
    directory: PathBuf,
    files: Mutex<Files>,
    news: Notify,
}

#[derive(Default)]
struct Files {
    /// Those that take no more lines, oldest first.
    closed: VecDeque<u64>,
    /// The one that does, and how much it holds.
    current: u64,
    length: usize,
    /// What the disk would not take.
    unwritten: Vec<Entry>,
}

impl Outbox {
    /// `runs` are those that the node still has.
    pub fn open(state_dir: &Path, runs: &[RunId]) -> io::Result<Self> {
        let directory = state_dir.join(DIRECTORY);
        at(&directory, DirBuilder::new().recursive(true).mode(0o700).create(&directory))?;
        let mut files = Files::default();
        for entry in at(&directory, fs::read_dir(&directory))? {
            let path = entry?.path();
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            match (path.extension().and_then(|kind| kind.to_str()), stem.parse::<u64>()) {
                (Some(kind @ ("records" | "refused")), Ok(number)) => {
                    files.closed.extend((kind == "records").then_some(number));
                    files.current = files.current.max(number + 1);
                }
                (Some("ticket"), _) if !stem.parse().is_ok_and(|run| runs.contains(&run)) => {
                    at(&path, fs::remove_file(&path))?;
                }
                _ => {}
            }
        }
        files.closed.make_contiguous().sort();
        Ok(Self { directory, files: Mutex::new(files), news: Notify::new() })
    }

    fn files(&self) -> MutexGuard<'_, Files> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ticket_file(&self, run: RunId) -> PathBuf {
        self.directory.join(format!("{run}.ticket"))
    }

    fn file(&self, number: u64) -> PathBuf {
        self.directory.join(format!("{number}.records"))
    }

    /// The run's ticket, if it has one. With no `launch`, an earlier agent has put it away.
    pub fn ticket(&self, run: RunId, launch: Option<&Launch>) -> Option<Sealed> {
        let Some(launch) = launch else {
            return serde_json::from_slice(&fs::read(self.ticket_file(run)).ok()?).ok();
        };
        let ticket = launch.ticket.clone()?;
        if let Err(error) = fs::write(self.ticket_file(run), line(&ticket)) {
            tracing::warn!(%run, %error, "cannot write an accounting ticket");
        }
        Some(ticket)
    }

    /// Call it before the outcome is reported, after which the run may be forgotten.
    pub fn run_ended(&self, run: RunId, ticket: Option<Sealed>, outcome: &Outcome) {
        let Some(sealed) = ticket else { return };
        if outcome.cause != Cause::NotStarted {
            // The operator would take the time of arrival, which may be days from now.
            let now = SystemTime::UNIX_EPOCH.elapsed().map(|since| since.as_secs() as i64);
            let outcome = Outcome { ended_at: outcome.ended_at.or(now.ok()), ..outcome.clone() };
            self.add(Entry { sealed, outcome: Some(outcome) });
        }
        let _ = fs::remove_file(self.ticket_file(run));
    }

    /// Takes a statement of the operator's into safe keeping.
    pub fn keep(&self, sealed: Sealed) {
        self.add(Entry { sealed, outcome: None });
    }

    fn add(&self, entry: Entry) {
        // The leading newline ends whatever a full disk left of the line before.
        let (bytes, mut files) = ([b"\n", line(&entry).as_slice()].concat(), self.files());
        let file = File::options().create(true).append(true).open(self.file(files.current));
        match file.and_then(|mut file| file.write_all(&bytes)) {
            Ok(()) => files.length += bytes.len(),
            Err(error) => {
                tracing::warn!(%error, "cannot write an accounting record; keeping it in memory");
                files.unwritten.push(entry);
            }
        }
        if files.length >= FULL {
            files.close_current();
        }
        self.news.notify_one();
    }

    /// Sends all that waits, until a call fails.
    async fn drain<F: Future<Output = Result<Refusals, Box<dyn Error>>>>(
        &self,
        send: impl Fn(Vec<Entry>) -> F,
    ) -> Result<(), Box<dyn Error>> {
        while let Some(entry) = { self.files().unwritten.first().cloned() } {
            send(vec![entry]).await?;
            self.files().unwritten.remove(0);
        }
        self.files().close_current();
        while let Some(number) = { self.files().closed.front().copied() } {
            let path = self.file(number);
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                result => at(&path, result)?,
            };
            let lines = bytes.split(|byte| *byte == b'\n');
            let entries = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
            let _ = match send(entries).await?.first() {
                None => fs::remove_file(&path),
                Some(refusal) => {
                    tracing::warn!(file = number, %refusal, "setting accounting records aside");
                    fs::rename(&path, path.with_extension("refused"))
                }
            };
            self.files().closed.pop_front();
        }
        Ok(())
    }

    /// Only records that have to wait are synced, which spares short jobs a disk flush each.
    async fn sync(&self, from: u64) -> u64 {
        let current = self.files().current;
        let mut paths: Vec<_> = (from..=current).map(|number| self.file(number)).collect();
        paths.push(self.directory.clone());
        let sync = move || paths.iter().flat_map(File::open).for_each(|file| _ = file.sync_all());
        let _ = tokio::task::spawn_blocking(sync).await;
        current
    }

    pub async fn deliver(&self, operator: &Operator) -> Infallible {
        let send = |entries| async move {
            let mut request = tonic::Request::new(RecordBatch { entries });
            *request.metadata_mut() = MetadataMap::from_headers(operator.credentials()?);
            let channel = operator.channel().ok_or("the operator is not connected")?;
            Ok(AgentsClient::new(channel).account(request).await?.into_inner())
        };
        loop {
            if let Err(cause) =
                self.drain(send).await.map_err(|error| pbs_protocol::causes(error.as_ref()))
            {
                tracing::warn!(cause, "accounting records wait on this node");
                let mut unsynced = self.files().oldest();
                // Asking with an empty batch spares the operator every node's full one.
                loop {
                    unsynced = self.sync(unsynced).await;
                    tokio::time::sleep(RETRY).await;
                    if send(Vec::new()).await.is_ok() {
                        break;
                    }
                }
            } else {
                self.news.notified().await;
                tokio::time::sleep(GATHER).await;
            }
        }
    }
}

/// Whether the outbox in `directory` has what the database lacks: records, or the ticket of a run
/// that `has_ended` with no agent there to write its record.
pub fn has_unsent(directory: &Path, has_ended: impl Fn(&OsStr) -> bool) -> bool {
    let mut paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|file| file.path());
    paths.any(|path| match path.extension().and_then(OsStr::to_str) {
        Some("records" | "refused") => true,
        Some("ticket") => path.file_stem().is_some_and(&has_ended),
        _ => false,
    })
}

impl Files {
    fn oldest(&self) -> u64 {
        self.closed.front().copied().unwrap_or(self.current)
    }

    fn close_current(&mut self) {
        if std::mem::take(&mut self.length) > 0 {
            self.closed.push_back(self.current);
            self.current += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use pbs_syntax::ErrorCode;

    use super::*;

    fn sealed(text: &str) -> Sealed {
        Sealed { text: text.to_owned(), signature: String::new() }
    }

    /// The texts that are sent, when each call is answered so.
    fn drained(outbox: &Outbox, answer: Option<Refusals>) -> Vec<String> {
        let sent = RefCell::new(Vec::new());
        let send = |entries: Vec<Entry>| {
            sent.borrow_mut().extend(entries.into_iter().map(|entry| entry.sealed.text));
            std::future::ready(answer.clone().ok_or("down".into()))
        };
        let result = futures::executor::block_on(outbox.drain(send));
        assert!(result.is_ok() || answer.is_none());
        sent.into_inner()
    }

    #[test]
    fn records_wait_through_failures_restarts_and_a_torn_line() {
        let state = tempfile::tempdir().unwrap();
        let outbox = Outbox::open(state.path(), &[]).unwrap();
        outbox.keep(sealed("a"));
        File::options().append(true).open(outbox.file(0)).unwrap().write_all(b"{\"sea").unwrap();
        outbox.keep(sealed("b"));
        assert_eq!(drained(&outbox, None), ["a", "b"]);
        outbox.keep(sealed("c"));

        let outbox = Outbox::open(state.path(), &[]).unwrap();
        outbox.keep(sealed("d"));
        assert_eq!(drained(&outbox, Some(Vec::new())), ["a", "b", "c", "d"]);
        assert_eq!(fs::read_dir(&outbox.directory).unwrap().count(), 0);
    }

    #[test]
    fn records_and_the_tickets_of_ended_runs_count_as_unsent() {
        let state = tempfile::tempdir().unwrap();
        let outbox = Outbox::open(state.path(), &[]).unwrap();
        outbox.keep(sealed("a"));
        assert!(has_unsent(&outbox.directory, |_| false));
        drained(&outbox, Some(Vec::new()));
        fs::write(outbox.directory.join("job.1.ticket"), "").unwrap();
        assert!(!has_unsent(&outbox.directory, |_| false));
        assert!(has_unsent(&outbox.directory, |run| run == "job.1"));
    }

    #[test]
    fn refused_records_are_set_aside_and_block_no_others() {
        let state = tempfile::tempdir().unwrap();
        let outbox = Outbox::open(state.path(), &[]).unwrap();
        outbox.keep(sealed("a"));
        drained(&outbox, Some(vec![ErrorCode::Unauthorized.because("no")]));
        let outbox = Outbox::open(state.path(), &[]).unwrap();
        outbox.keep(sealed("b"));
        assert_eq!(drained(&outbox, Some(Vec::new())), ["b"]);
        assert!(outbox.directory.join("0.refused").exists());
    }
}
