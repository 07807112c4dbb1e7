//! The SQL, and the connections that it goes over.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use pbs_protocol::{Record, RecordQuery, causes};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{sync::Mutex, task::AbortHandle};
use tokio_postgres::{Client, types::Json};
use uuid::Uuid;

use super::address::Address;
use crate::{
    state::accounting::{Attempt, Facts, Scope},
    tls::BoxError,
};

const VERSION: i32 = 1;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);
/// For this long after a failure to connect, everyone gets that failure without a new try.
const REST: Duration = Duration::from_secs(1);
/// Few enough that turning them to or from JSON does not hold up the scheduler.
pub const ROWS_AT_ONCE: usize = 1000;
/// A larger number is a lie, and must neither fail its batch nor overflow a sum over many nodes.
const LARGEST_NUMBER: u64 = 1 << 50;

const STORE_SHARES: &str = "
    INSERT INTO pbs_shares AS old
    SELECT uid, attempt, position, min(node), max(walltime), max(cpu_time), max(peak_memory),
        max(bytes_read), max(bytes_written)
    FROM jsonb_populate_recordset(NULL::pbs_shares, $1)
    GROUP BY uid, attempt, position
    ON CONFLICT (uid, attempt, position) DO UPDATE SET
        walltime = greatest(old.walltime, excluded.walltime),
        cpu_time = greatest(old.cpu_time, excluded.cpu_time),
        peak_memory = greatest(old.peak_memory, excluded.peak_memory),
        bytes_read = greatest(old.bytes_read, excluded.bytes_read),
        bytes_written = greatest(old.bytes_written, excluded.bytes_written)";

const STORE_ATTEMPTS: &str = "
    INSERT INTO pbs_attempts AS old
    SELECT DISTINCT ON (a.uid, a.element, a.attempt) a.*
    FROM jsonb_array_elements($1) told,
        jsonb_populate_record(
            NULL::pbs_attempts, told || jsonb_build_object('serial', nextval('pbs_serial'))) a
    ORDER BY a.uid, a.element, a.attempt, a.authority DESC
    ON CONFLICT (uid, coalesce(element, -1), attempt) DO UPDATE SET
        ended_at = excluded.ended_at, reason = excluded.reason, comment = excluded.comment,
        exit_status = excluded.exit_status, requeued = excluded.requeued,
        authority = excluded.authority
    WHERE excluded.authority > old.authority";

const READ: &str = "
    SELECT to_jsonb(r) FROM (
        SELECT * FROM pbs_records
        WHERE (ended_at, serial) > (to_timestamp($1::bigint), $2)
            AND ($3::bigint IS NULL OR ended_at < to_timestamp($3))
            AND ($4::bigint IS NULL OR number = $4)
            AND ($5::bigint IS NULL OR element = $5)
            AND (cardinality($6::text[]) = 0 OR owner = ANY($6))
            AND ($7 OR guest_of IS NULL AND owner = $8
                OR guest_of = $9 AND created_at >= to_timestamp($11::bigint))
        ORDER BY ended_at, serial LIMIT $10
    ) r ORDER BY ended_at, serial";

const FIND_JOBS: &str = "
    SELECT coalesce(jsonb_agg(asked), '[]') FROM jsonb_array_elements_text($1) asked
    WHERE EXISTS (SELECT FROM pbs_attempts WHERE uid = asked::uuid)";

/// A record and its place among those that ended in the same second.
#[derive(Deserialize)]
struct Row {
    serial: i64,
    #[serde(flatten)]
    record: Record,
}

/// Errors are the cause, in words.
pub struct Database {
    address: Result<Address, String>,
    /// One each, so that a long report does not hold records up.
    writer: Mutex<Link>,
    reader: Mutex<Link>,
}

#[derive(Default)]
enum Link {
    #[default]
    Closed,
    Open(Arc<Client>, AbortHandle),
    Failed(Instant, String),
}

/// As JSON that PostgreSQL takes, whatever users and nodes have put in it.
fn storable(rows: &impl Serialize) -> Value {
    fn mend(value: Value) -> Value {
        let text = |text: String| text.replace('\0', "\u{fffd}");
        match value {
            Value::String(string) => text(string).into(),
            Value::Number(number) if number.as_u64() > Some(LARGEST_NUMBER) => {
                LARGEST_NUMBER.into()
            }
            Value::Array(items) => items.into_iter().map(mend).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(name, value)| (text(name), mend(value))).collect()
            }
            other => other,
        }
    }
    mend(json!(rows))
}

/// Creates the tables in an empty database, and refuses one that this version cannot use.
async fn prepare(client: &mut Client) -> Result<(), BoxError> {
    let transaction = client.transaction().await?;
    transaction.batch_execute("SELECT pg_advisory_xact_lock(hashtext('kube-pbs'))").await?;
    let about = "SELECT to_regclass('pbs_schema') IS NULL, current_setting('server_encoding')";
    let found = transaction.query_one(about, &[]).await?;
    let (is_empty, encoding): (bool, &str) = (found.try_get(0)?, found.try_get(1)?);
    if encoding != "UTF8" {
        return Err(format!("its encoding is {encoding}; create it with ENCODING 'UTF8'").into());
    } else if is_empty {
        transaction.batch_execute(include_str!("schema.sql")).await?;
    }
    let version: i32 =
        transaction.query_one("SELECT version FROM pbs_schema", &[]).await?.try_get(0)?;
    if version != VERSION {
        return Err(format!(
            "its tables are of version {version}, and this operator knows only {VERSION}; upgrade it"
        )
        .into());
    }
    Ok(transaction.commit().await?)
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, String> {
    let result = tokio::time::timeout(limit, work).await.map_err(|_| "it does not answer")?;
    result.map_err(|error| causes(error.as_ref()))
}

impl Database {
    /// A URL that cannot be read is an outage like any other, so jobs run and no record is lost.
    pub fn new(url: &str, authority: Option<&str>) -> Self {
        let address = Address::read(url, authority).map_err(|error| causes(error.as_ref()));
        Self { address, writer: Mutex::default(), reader: Mutex::default() }
    }

    async fn connect(&self) -> Result<Link, String> {
        let Address { config, tls } = self.address.as_ref()?;
        within(CONNECT_TIMEOUT, async {
            let (mut client, connection) = config.connect(tls.clone()).await?;
            let task = tokio::spawn(connection).abort_handle();
            prepare(&mut client).await?;
            Ok(Link::Open(Arc::new(client), task))
        })
        .await
    }

    async fn over<T, F: Future<Output = Result<T, BoxError>>>(
        &self,
        link: &Mutex<Link>,
        work: impl FnOnce(Arc<Client>) -> F,
    ) -> Result<T, String> {
        let mut link = link.lock().await;
        loop {
            match &*link {
                Link::Failed(at, cause) if at.elapsed() < REST => return Err(cause.clone()),
                Link::Open(client, task) if !client.is_closed() => {
                    let result = within(STATEMENT_TIMEOUT, work(client.clone())).await;
                    if let Err(cause) = &result {
                        task.abort();
                        *link = Link::Failed(Instant::now(), cause.clone());
                    }
                    return result;
                }
                _ => {
                    let fresh = self.connect().await;
                    *link = fresh.unwrap_or_else(|cause| Link::Failed(Instant::now(), cause));
                }
            }
        }
    }

    async fn write(&self, statement: &str, rows: &[impl Serialize + Sync]) -> Result<(), String> {
        let execute = |client: Arc<Client>| async move {
            client.execute(statement, &[&storable(&rows)]).await?;
            Ok(())
        };
        self.over(&self.writer, execute).await
    }

    /// Each statement may be repeated, so a failure halfway needs no undoing. With no facts, this
    /// still finds out whether any could be stored.
    pub async fn store(&self, facts: &[Facts]) -> Result<(), String> {
        // Usage goes first, so that it is there when its record appears.
        let shares: Vec<_> = facts.iter().flat_map(|facts| &facts.shares).collect();
        self.write(STORE_SHARES, &shares).await?;
        let mut rows: Vec<Attempt> = Vec::new();
        for Facts { attempt, elements, .. } in facts {
            let Some(attempt) = attempt else { continue };
            let own = elements.is_empty().then_some(attempt.head.element);
            for element in elements.iter().map(Some).chain(own).collect::<Vec<_>>() {
                let mut row = attempt.clone();
                row.head.element = element;
                rows.push(row);
                if rows.len() == ROWS_AT_ONCE {
                    self.write(STORE_ATTEMPTS, &std::mem::take(&mut rows)).await?;
                }
            }
        }
        if rows.is_empty() { Ok(()) } else { self.write(STORE_ATTEMPTS, &rows).await }
    }

    /// The next page, in the order of the ends. The last record of a full page has its place.
    pub async fn read(&self, query: &RecordQuery, scope: &Scope) -> Result<Vec<Record>, String> {
        let (after, serial) = query.after.unwrap_or((query.since.unwrap_or_default(), 0));
        let select = |client: Arc<Client>| async move {
            let number = query.job.map(|id| i64::try_from(id.number.0).unwrap_or(-1));
            let element = query.job.and_then(|id| id.index()).map(i64::from);
            let rows = client
                .query(
                    READ,
                    &[
                        &after.as_second(),
                        &serial,
                        &query.until.map(|until| until.as_second()),
                        &number,
                        &element,
                        &query.owners,
                        &scope.is_everyones,
                        &scope.user,
                        &scope.guest_of,
                        &(ROWS_AT_ONCE as i64),
                        &scope.guest_since.as_second(),
                    ],
                )
                .await?;
            let record = |(count, row): (usize, &tokio_postgres::Row)| {
                let Json(Row { serial, record }) = row.try_get(0)?;
                let place = (count == ROWS_AT_ONCE).then_some((record.close.ended_at, serial));
                Ok(Record { place, ..record })
            };
            (1..).zip(&rows).map(record).collect()
        };
        self.over(&self.reader, select).await
    }

    /// Those of the jobs that have any record.
    pub async fn known(&self, jobs: Vec<Uuid>) -> Result<HashSet<Uuid>, String> {
        let select = |client: Arc<Client>| async move {
            let row = client.query_one(FIND_JOBS, &[&json!(jobs)]).await?;
            Ok(row.try_get::<_, Json<_>>(0)?.0)
        };
        self.over(&self.reader, select).await
    }
}
