//! `kube-pbs report`: what the jobs that have ended used.

mod figures;
mod sheet;
mod swf;
#[cfg(test)]
pub mod tests;
pub mod torque;

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
};

use clap::ValueEnum;
use jiff::{Span, Timestamp, Zoned, civil::DateTime, tz::TimeZone};
use pbs_protocol::{Head, Record, RecordQuery};
use pbs_syntax::ErrorCode;

use self::{
    figures::Figures,
    sheet::{Cell, Row, Sheet},
};
use crate::{
    Failure,
    server::{Route, Server},
};

/// Report on the jobs that have ended
#[derive(clap::Parser)]
pub struct Args {
    /// Only jobs that ended at or after TIME: a local date or time such as 2030-01-31 or
    /// 2030-01-31T18:00, or an age such as 30d or 12h
    #[arg(long, value_name = "TIME", value_parser = read_time)]
    since: Option<Timestamp>,
    /// Only jobs that ended before TIME
    #[arg(long, value_name = "TIME", value_parser = read_time)]
    until: Option<Timestamp>,
    /// Only the jobs of these users
    #[arg(short, long, value_delimiter = ',')]
    user: Vec<String>,
    /// Only jobs charged to this account; may be repeated
    #[arg(short = 'A', long)]
    account: Vec<String>,
    /// Only the jobs of these queues
    #[arg(short, long, value_delimiter = ',')]
    queue: Vec<String>,
    /// What to add usage up by [default: user,account,queue]
    #[arg(long, value_delimiter = ',', conflicts_with = "jobs")]
    by: Vec<Key>,
    /// List each record instead of adding them up
    #[arg(long)]
    jobs: bool,
    #[arg(short, long, default_value = "table")]
    format: Format,
    /// Do without the database, and report on the jobs that Kubernetes still has
    #[arg(long)]
    kept: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Key {
    User,
    Group,
    Account,
    Project,
    Queue,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
    /// The Standard Workload Format, for `kube-pbs simulate`
    Swf,
    /// Torque's accounting log
    Torque,
}

fn read_time(text: &str) -> Result<Timestamp, String> {
    let now = Zoned::now();
    let local = || text.parse::<DateTime>()?.to_zoned(now.time_zone().clone());
    let earlier = || now.checked_sub(text.parse::<Span>()?.abs());
    let time = text.parse().or_else(|_| local().or_else(|_| earlier()).map(|at| at.timestamp()));
    // Records have whole seconds.
    time.and_then(|time: Timestamp| Timestamp::from_second(time.as_second().max(0)))
        .map_err(|_| "write a date such as 2030-01-31, or an age such as 30d".to_owned())
}

/// Guests are told apart by their namespaces.
fn user_of(head: &Head) -> String {
    let guest = |namespace| format!("{}/{namespace}", head.owner);
    head.guest_of.as_ref().map_or_else(|| head.owner.clone(), guest)
}

impl Key {
    fn of(self, head: &Head) -> Label {
        match self {
            Self::User => ("user", Some(user_of(head))),
            Self::Group => ("group", Some(head.group_name.clone())),
            Self::Account => ("account", head.account.clone()),
            Self::Project => ("project", head.project.clone()),
            Self::Queue => ("queue", head.queue.clone()),
        }
    }
}

/// The name of a key, and a record's value for it.
type Label = (&'static str, Option<String>);

struct Summary {
    groups: Vec<(Key, BTreeMap<Label, Figures>)>,
    all: Figures,
    has_whole_arrays: bool,
}

impl Summary {
    fn by(keys: &[Key]) -> Self {
        let keys = if keys.is_empty() { &[Key::User, Key::Account, Key::Queue] } else { keys };
        let groups = keys.iter().map(|key| (*key, BTreeMap::new())).collect();
        Self { groups, all: Figures::default(), has_whole_arrays: false }
    }

    fn add(&mut self, record: &Record) {
        for (key, groups) in &mut self.groups {
            groups.entry(key.of(&record.head)).or_default().add(record);
        }
        self.all.add(record);
        self.has_whole_arrays |= record.array.is_some();
    }

    fn rows(&self) -> impl Iterator<Item = Row> {
        let groups = self.groups.iter().flat_map(|(_, groups)| groups);
        groups.chain([(&("all", None), &self.all)]).map(|((key, name), figures)| {
            let label = vec![("by", Cell::text(key)), ("name", Cell::Text(name.clone()))];
            [label, figures.usage(), figures.sizing()].concat()
        })
    }

    fn show(&self, zone: &TimeZone) -> String {
        let mut text = String::new();
        for (_, groups) in self.groups.iter().filter(|(_, groups)| !groups.is_empty()) {
            let rows = groups.iter().map(|((key, name), figures)| {
                [vec![(*key, Cell::Text(name.clone()))], figures.usage()].concat()
            });
            text += &(sheet::table(&rows.collect::<Vec<_>>(), zone) + "\n");
        }
        for (name, cell) in [self.all.usage(), self.all.sizing()].concat() {
            text += &format!("{:<22}{:>12}\n", name.replace('_', " "), cell.for_people(zone));
        }
        if self.has_whole_arrays {
            text +=
                "\nSome arrays have only a summary, so waits, peaks and memory are estimates.\n";
        }
        text
    }
}

/// The columns of `--jobs` that fit a terminal.
const IN_TABLE: &[&str] = &[
    "id",
    "name",
    "user",
    "queue",
    "cores",
    "ended",
    "wait",
    "walltime",
    "cpu_time",
    "peak_memory",
    "exit_status",
    "reason",
];

fn row_of(record: &Record) -> Row {
    let Record { head, close, used, .. } = record;
    let resources = head.options.resources.iter().map(|(name, value)| format!("{name}={value}"));
    vec![
        ("id", Cell::text(record.id())),
        ("attempt", u64::from(head.attempt).into()),
        ("jobs", record.tally().total().into()),
        ("name", Cell::text(&head.job_name)),
        ("user", Cell::text(user_of(head))),
        ("group", Cell::text(&head.group_name)),
        ("account", Cell::Text(head.account.clone())),
        ("project", Cell::Text(head.project.clone())),
        ("queue", Cell::Text(head.queue.clone())),
        ("resources", Cell::text(resources.collect::<Vec<_>>().join(","))),
        ("nodes", head.nodes.into()),
        ("cores", head.cores.into()),
        ("gpus", head.gpus.into()),
        ("requested_memory", Cell::Bytes(head.requested_memory)),
        ("requested_walltime", Cell::Seconds(head.requested_walltime)),
        ("exec_host", Cell::Text(head.exec_host.clone())),
        ("submitted", Cell::Time(Some(head.created_at))),
        ("started", Cell::Time(head.started_at)),
        ("ended", Cell::Time(Some(close.ended_at))),
        ("wait", Cell::Seconds(record.wait())),
        ("walltime", Cell::Seconds(Some(used.walltime))),
        ("cpu_time", Cell::Seconds(Some(used.cpu_time))),
        ("peak_memory", Cell::Bytes(Some(used.peak_memory))),
        ("bytes_read", Cell::Bytes(Some(used.bytes_read))),
        ("bytes_written", Cell::Bytes(Some(used.bytes_written))),
        ("exit_status", Cell::Whole(close.exit_status.map(i64::from))),
        ("reason", Cell::text(format!("{:?}", close.reason))),
        ("comment", Cell::text(&close.comment)),
    ]
}

/// Hands each record to `take` a page at a time, since there may be millions.
pub async fn read_records(
    server: &Server,
    query: &RecordQuery,
    mut take: impl FnMut(Record) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut query = query.clone();
    loop {
        let (page, refusals) =
            server.list(async |server| server.records(query.clone()).await).await?;
        if !refusals.is_empty() {
            return Err(Failure(refusals));
        }
        query.after = page.last().and_then(|record| record.place);
        page.into_iter().try_for_each(&mut take)?;
        if query.after.is_none() {
            return Ok(());
        }
    }
}

impl Args {
    async fn read(
        &self,
        route: Route,
        mut take: impl FnMut(&Record) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let Self { since, until, kept: only_kept, .. } = *self;
        let query = RecordQuery {
            since,
            until,
            owners: self.user.clone(),
            only_kept,
            ..RecordQuery::default()
        };
        let queues: Vec<_> =
            self.queue.iter().map(|name| pbs_crds::PbsQueue::object_name(name)).collect();
        let is_among = |wanted: &[String], name: &Option<String>| {
            wanted.is_empty() || name.as_ref().is_some_and(|name| wanted.contains(name))
        };
        read_records(&route.server().await?, &query, |record| {
            let Head { account, queue, .. } = &record.head;
            let is_wanted = is_among(&self.account, account) && is_among(&queues, queue);
            if is_wanted { take(&record) } else { Ok(()) }
        })
        .await
    }

    async fn gather(&self, route: Route, mut take: impl FnMut(&Record)) -> Result<(), Failure> {
        self.read(route, |record| {
            take(record);
            Ok(())
        })
        .await
    }
}

pub async fn run(_name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    if args.since.zip(args.until).is_some_and(|(since, until)| since >= until) {
        return Err(ErrorCode::Usage.because("--since must be earlier than --until").into());
    }
    let (mut out, zone) = (BufWriter::new(io::stdout()), TimeZone::system());
    let is_csv = args.format == Format::Csv;
    match (args.format, args.jobs) {
        (Format::Swf | Format::Torque, _) if !args.by.is_empty() => {
            return Err(ErrorCode::Usage
                .because("that format adds nothing up; remove --by")
                .into());
        }
        (Format::Swf, _) => {
            let mut trace = swf::Trace::default();
            args.gather(route, |record| trace.add(record)).await?;
            trace.write(&mut out)?;
        }
        (Format::Torque, _) => {
            let mut lines = Vec::new();
            args.gather(route, |record| lines.extend(torque::lines(record))).await?;
            // So that one day's log has only that day's lines.
            lines.retain(|line| args.since.is_none_or(|since| since <= line.at));
            lines.sort();
            lines.iter().try_for_each(|line| out.write_all(line.show(&zone).as_bytes()))?;
        }
        (Format::Table, true) => {
            let mut rows = Vec::new();
            let narrow = |row: Row| row.into_iter().filter(|(name, _)| IN_TABLE.contains(name));
            args.gather(route, |record| rows.push(narrow(row_of(record)).collect())).await?;
            out.write_all(sheet::table(&rows, &zone).as_bytes())?;
        }
        (Format::Csv | Format::Json, true) => {
            let mut sheet = Sheet::new(&mut out, is_csv);
            args.read(route, |record| sheet.add(&row_of(record))).await?;
            sheet.finish()?;
        }
        (format, false) => {
            let mut summary = Summary::by(&args.by);
            args.gather(route, |record| summary.add(record)).await?;
            if format == Format::Table {
                out.write_all(summary.show(&zone).as_bytes())?;
            } else {
                let mut sheet = Sheet::new(&mut out, is_csv);
                summary.rows().try_for_each(|row| sheet.add(&row))?;
                sheet.finish()?;
            }
        }
    }
    out.flush()?;
    Ok(0)
}
