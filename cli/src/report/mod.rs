//! `kube-pbs report`: what the jobs that have ended used.

mod figures;
mod listing;
mod sheet;
mod summary;
mod swf;
#[cfg(test)]
pub mod tests;
pub mod torque;

use std::io::{self, BufWriter, Write};

use clap::ValueEnum;
use jiff::{Span, Timestamp, Zoned, civil::DateTime, tz::TimeZone};
use pbs_protocol::{Head, Record, RecordQuery};
use pbs_syntax::ErrorCode;

use self::{
    listing::{IN_TABLE, row_of},
    sheet::{Row, Sheet},
    summary::{Key, Summary},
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
    /// Only the jobs of these users; guest/NAMESPACE is one guest, and guest all of them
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

/// The server knows all guests as one owner.
fn owner_of(user: &str) -> &str {
    user.split_once('/').map_or(user, |(owner, _)| owner)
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
    fn wants_user(&self, head: &Head) -> bool {
        self.user.is_empty()
            || self.user.contains(&head.owner)
            || self.user.contains(&user_of(head))
    }

    async fn read(
        &self,
        route: Route,
        mut take: impl FnMut(&Record) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let Self { since, until, kept: only_kept, .. } = *self;
        let query = RecordQuery {
            since,
            until,
            owners: self.user.iter().map(|user| owner_of(user).to_owned()).collect(),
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
            let is_wanted = self.wants_user(&record.head)
                && is_among(&self.account, account)
                && is_among(&queues, queue);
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
