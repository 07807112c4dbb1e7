//! The list of jobs, newest first.

use askama::Template;
use jiff::Timestamp;
use pbs_protocol::JobView;

use super::job::{phase, walltime_limit};
use crate::{
    JobList, Standing,
    address::link,
    charts::{Meter, Tab},
    words::{self, count},
};

#[derive(Template)]
#[template(path = "jobs.html")]
pub struct JobsPage<'a> {
    list: &'a JobList,
    state: &'static str,
    tabs: Vec<Tab>,
    rows: Vec<Row<'a>>,
    range: String,
    newer: Option<String>,
    older: Option<String>,
}

struct Row<'a> {
    job: &'a JobView,
    submitted: String,
    /// How much of its walltime a running job has used.
    progress: Option<Meter>,
}

pub fn page(list: &JobList, now: Timestamp) -> JobsPage<'_> {
    let key = |standing: Option<Standing>| standing.map_or("", Standing::key);
    let total = |standing: Option<Standing>| {
        standing.map_or(list.counts.iter().sum(), |standing| list.counts[standing as usize])
    };
    let link = |standing, page: &str| {
        link("jobs", &[("q", &list.search.text), ("state", key(standing)), ("page", page)])
    };
    let tab = |standing: Option<Standing>| Tab {
        label: words::sentence(standing.map_or("all", Standing::key)),
        count: Some(count(total(standing) as u64)),
        link: link(standing, ""),
        is_current: standing == list.standing,
    };
    let (found, page) = (total(list.standing), list.skipped / JobList::PAGE + 1);
    let end = found.min(list.skipped + JobList::PAGE);
    let [first, last, all] = [list.skipped + 1, end, found].map(|number| count(number as u64));
    let row =
        |job| Row { job, submitted: words::relative(job.created_at, now), progress: progress(job) };
    JobsPage {
        list,
        state: key(list.standing),
        tabs: [None].into_iter().chain(Standing::ALL.map(Some)).map(tab).collect(),
        rows: list.jobs.iter().map(row).collect(),
        range: format!("{first}–{last} of {all}"),
        newer: (page > 1).then(|| link(list.standing, &(page - 1).to_string())),
        older: (end < found).then(|| link(list.standing, &(page + 1).to_string())),
    }
}

fn progress(job: &JobView) -> Option<Meter> {
    let status = &job.status;
    let is_plain_run = status.comment.is_none() && status.array.is_none();
    let used = status.usage.filter(|_| is_plain_run)?.walltime.0;
    let limit = walltime_limit(job);
    let text = match limit {
        Some(limit) => format!("{} of {}", words::duration(used), words::duration(limit)),
        None => words::duration(used),
    };
    Some(Meter::new("", text, used as f64, limit.unwrap_or(0) as f64))
}
