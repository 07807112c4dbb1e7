//! Keeps accounting records in PostgreSQL, if there is a database, and finds them again.

mod address;
mod database;

use std::{
    collections::{BTreeMap, HashSet},
    env,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use pbs_crds::Reason;
use pbs_protocol::{
    Answer, DATABASE_CA_VARIABLE, DATABASE_URL_VARIABLE, JobQuery, JobView, Place, Record,
    RecordBatch, RecordQuery, Refusals, Tally,
};
use pbs_syntax::{ErrorCode, JobId, NodeName, Part, Refusal};
use tokio::sync::mpsc;
use tonic::Status;

use self::database::{Database, ROWS_AT_ONCE};
use crate::{
    owner::Handle,
    state::{
        Caller, State,
        accounting::{Facts, view_of},
    },
};

/// Beyond these, the operator's own statements wait only on a node's disk.
const STATEMENTS_WAITING: usize = 20_000;
const RETRY: Duration = Duration::from_secs(2);
/// `qstat` must not hang on a database that does.
const RECALL_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Accounting {
    state: Handle,
    database: Option<Arc<Database>>,
    is_failing: Arc<AtomicBool>,
}

fn outage(cause: String) -> Refusal {
    ErrorCode::Unavailable.because(format!("the accounting database cannot be used: {cause}"))
}

impl Accounting {
    /// The URL is no option, since anyone on the host can read a command line.
    pub fn new(state: Handle) -> Self {
        let authority = env::var(DATABASE_CA_VARIABLE).ok();
        let url = env::var_os(DATABASE_URL_VARIABLE);
        let database =
            url.map(|url| Arc::new(Database::new(&url.to_string_lossy(), authority.as_deref())));
        let accounting = Self { state, database, is_failing: Arc::default() };
        tokio::spawn(accounting.clone().write_statements());
        accounting
    }

    async fn write_statements(self) {
        let (sender, mut statements) = mpsc::channel(STATEMENTS_WAITING);
        let sender = self.database.is_some().then_some(sender);
        self.state.tell(|state| state.keep_records(sender)).await;
        // The first round has nothing to write, and shows at once whether the database works.
        let mut batch = Vec::new();
        while self.database.is_some() {
            while self.write(&batch).await.is_err() {
                tokio::time::sleep(RETRY).await;
            }
            batch.clear();
            if statements.recv_many(&mut batch, ROWS_AT_ONCE).await == 0 {
                return;
            }
        }
    }

    async fn write(&self, facts: &[Facts]) -> Result<(), String> {
        let result = self.database.as_ref().ok_or("there is none")?.store(facts).await;
        match (self.is_failing.swap(result.is_err(), Ordering::Relaxed), result.clone()) {
            (false, Err(cause)) => {
                tracing::warn!(cause, "cannot use the accounting database");
                self.state.tell(move |state| state.warn_about_database(&cause)).await;
            }
            (true, Ok(())) => tracing::info!("the accounting database is back"),
            _ => {}
        }
        result
    }

    /// Stores what a node has had waiting. An error means that it must keep all of it.
    pub async fn store(&self, node: NodeName, batch: RecordBatch) -> Result<Refusals, Status> {
        let (mut facts, mut refusals) = (Vec::new(), Vec::new());
        let read = self.state.ask(move |state| {
            Vec::from_iter(batch.entries.into_iter().map(|entry| state.read_entry(&node, entry)))
        });
        for result in read.await? {
            match result {
                Ok(proven) => facts.extend(proven),
                Err(refusal) => refusals.push(refusal),
            }
        }
        self.write(&facts).await.map_err(|cause| Status::unavailable(outage(cause).detail))?;
        Ok(refusals)
    }

    pub async fn records(
        &self,
        caller: Caller,
        query: RecordQuery,
    ) -> Result<BoxStream<'static, Result<Answer<Record>, Status>>, Status> {
        let answers = match self.page(&caller, &query).await {
            Ok(records) => records.into_iter().map(Ok).collect(),
            Err(refusal) => vec![Err(refusal)],
        };
        Ok(stream::iter(answers).map(Ok).boxed())
    }

    async fn ask<T: Send + 'static>(
        &self,
        caller: &Caller,
        question: impl FnOnce(&State, &Caller) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let caller = caller.clone();
        let answer = self.state.ask(move |state| question(state, &caller)).await;
        answer.map_err(|status| ErrorCode::Unavailable.because(status.message()))?
    }

    /// A page of the database. The last also has a summary of each kept job that is not in there.
    async fn page(&self, caller: &Caller, query: &RecordQuery) -> Answer<Vec<Record>> {
        let asked = query.clone();
        let kept = self.ask(caller, move |state, caller| state.kept_records(caller, &asked));
        let Some(database) = self.database.as_ref().filter(|_| !query.only_kept) else {
            return kept.await;
        };
        let scope = self.ask(caller, State::scope_of).await?;
        let page = database.read(query, &scope).await.map_err(outage)?;
        if next_place(&page).is_some() {
            return Ok(page);
        }
        let mut kept = kept.await?;
        let jobs = || kept.iter().map(|record| record.head.uid);
        let known = database.known(jobs().collect()).await.map_err(outage)?;
        // Read again, or a job whose record came in just now would be in neither list.
        let mut page = database.read(query, &scope).await.map_err(outage)?;
        if next_place(&page).is_none() {
            let read: HashSet<_> = page.iter().map(|record| record.head.uid).collect();
            kept.retain(|Record { head, .. }| {
                !known.contains(&head.uid) && !read.contains(&head.uid)
            });
            page.append(&mut kept);
        }
        Ok(page)
    }

    /// Gives the answers to a query in place of a refusal: an unknown job may be one that is gone.
    pub fn recall(
        &self,
        caller: Caller,
        query: JobQuery,
    ) -> impl Fn(Refusal) -> BoxStream<'static, Answer<JobView>> + use<> {
        let shared = Arc::new((self.clone(), caller, query));
        move |refusal| {
            let shared = shared.clone();
            let views = async move {
                let (accounting, caller, query) = &*shared;
                let views = accounting.find(caller, query, refusal).await?;
                Ok::<_, Refusal>(stream::iter(views).map(Ok))
            };
            stream::once(views).try_flatten().boxed()
        }
    }

    async fn find(
        &self,
        caller: &Caller,
        query: &JobQuery,
        refusal: Refusal,
    ) -> Answer<Vec<JobView>> {
        let is_wanted = refusal.code == ErrorCode::UnknownJob && (query.full || query.history);
        let (Some(database), Ok(id), true) =
            (self.database.clone(), refusal.detail.parse::<JobId>(), is_wanted)
        else {
            return Err(refusal);
        };
        let scope = self.ask(caller, State::scope_of).await?;
        let mut asked =
            RecordQuery { job: Some(id), owners: query.owners.clone(), ..RecordQuery::default() };
        let reading = async {
            let mut records = Vec::new();
            loop {
                let page = database.read(&asked, &scope).await.map_err(outage)?;
                asked.after = next_place(&page);
                records.extend(page);
                if asked.after.is_none() {
                    return Ok(records);
                }
            }
        };
        let records = tokio::time::timeout(RECALL_PATIENCE, reading)
            .await
            .unwrap_or_else(|_| Err(outage("it does not answer".to_owned())))
            // Workflow tools need the usual code: the job is over, whatever else is unknown.
            .map_err(|outage| refusal.code.because(format!("{refusal} ({outage})")))?;
        let last = last_words(records, id, query.elements);
        if last.is_empty() { Err(refusal) } else { Ok(last.into_iter().map(view_of).collect()) }
    }
}

fn next_place(page: &[Record]) -> Option<Place> {
    page.last()?.place
}

/// Of records in the order of their ends, the last of each element, or one for their whole array.
fn last_words(mut records: Vec<Record>, id: JobId, wants_elements: bool) -> Vec<Record> {
    // A cluster that was built anew may have used the number again.
    let newest = records.last().map(|record| record.head.uid);
    records.retain(|record| Some(record.head.uid) == newest);
    let is_array = records.iter().any(|record| record.head.element.is_some());
    if !is_array && id.part == Part::Array {
        return Vec::new();
    } else if is_array && id.index().is_none() && !wants_elements {
        return records.into_iter().map(as_array).reduce(add_up).into_iter().collect();
    }
    // An end in the queue, which has no attempt, comes after any attempt of the same second.
    records.sort_by_key(|record| (record.close.ended_at, record.head.attempt.wrapping_sub(1)));
    let by_element: BTreeMap<_, _> =
        records.into_iter().map(|record| (record.head.element, record)).collect();
    by_element.into_values().collect()
}

fn as_array(mut record: Record) -> Record {
    record.array = Some(record.tally());
    (record.head.element, record.head.exec_host, record.close.requeued) = (None, None, false);
    record
}

/// As the status of an array that is still kept adds its elements up.
fn add_up(mut sum: Record, next: Record) -> Record {
    let (before, more) = (sum.tally(), next.tally());
    let Tally { succeeded, failed, cancelled } = *sum.array.insert(Tally {
        succeeded: before.succeeded + more.succeeded,
        failed: before.failed + more.failed,
        cancelled: before.cancelled + more.cancelled,
    });
    (sum.close.reason, sum.close.exit_status) = match (before.failed, failed, cancelled) {
        (1.., ..) => (Reason::ElementsFailed, sum.close.exit_status),
        (_, 1.., _) => (Reason::ElementsFailed, next.close.exit_status),
        (.., 1..) => (Reason::Cancelled, None),
        _ => (Reason::Completed, Some(0)),
    };
    sum.close.comment =
        format!("{succeeded} elements succeeded, {failed} failed and {cancelled} were cancelled");
    sum.close.ended_at = next.close.ended_at;
    sum.head.started_at = sum.head.started_at.into_iter().chain(next.head.started_at).min();
    sum.head.attempt = sum.head.attempt.max(next.head.attempt);
    sum.used = sum.used.then(next.used);
    sum
}
