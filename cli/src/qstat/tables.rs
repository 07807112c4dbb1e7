//! The plain and the wide table of jobs, in each dialect. No id is ever cut.

use std::{borrow::Cow, fmt::Write};

use jiff::{Timestamp, ToSpan};
use pbs_crds::Dialect;
use pbs_protocol::JobView;
use pbs_syntax::Duration;

use super::Page;
use crate::{
    attributes::one_line,
    jobs::{self, word},
};

const MISSING: &str = " -- ";
const LINE_WIDTH: usize = 77;
const PLAIN_ROW_BYTES: usize = 88;

const TORQUE_PLAIN: &str = "\
Job ID                    Name             User            Time Use S Queue
------------------------- ---------------- --------------- -------- - -----
";
const TORQUE_WIDE: &str = "                                                                                  Req'd       Req'd       Elap
Job ID                  Username    Queue    Jobname          SessID  NDS   TSK   Memory      Time    S   Time
----------------------- ----------- -------- ---------------- ------ ----- ------ --------- --------- - ---------
";
const TORQUE_DISKS: &str = "                                                          Req'd       Req'd       Elap
Job ID                  Username    Queue     NDS   TSK   Memory      Time    S   Time     BIG  FAST   PFS
----------------------- ----------- -------- ----- ------ --------- --------- - --------- ----- ----- -----
";

/// What a row of the wide table says in both dialects.
struct Row<'a> {
    job: &'a JobView,
    id: String,
    name: String,
    queue: Cow<'a, str>,
    session: String,
    memory: String,
    state: char,
    asked: Option<Duration>,
    used: Option<Duration>,
}

fn or_missing(value: Option<impl ToString>) -> String {
    value.map_or_else(|| MISSING.to_owned(), |value| value.to_string())
}

fn queue(job: &JobView) -> Cow<'_, str> {
    word(jobs::queue(job).unwrap_or("--"))
}

/// OpenPBS marks what it cuts.
fn starred(text: &str, width: usize) -> Cow<'_, str> {
    match text.chars().nth(width) {
        Some(_) => text.chars().take(width - 1).chain(['*']).collect(),
        None => text.into(),
    }
}

/// The limit that counts, CPU time if there is one, and how much of it is used.
fn times(job: &JobView) -> (Option<Duration>, Option<Duration>) {
    let usage = job.status.usage;
    match jobs::time_limit(job, "cput") {
        Some(limit) => (Some(limit), usage.map(|usage| usage.cput)),
        None => (jobs::time_limit(job, "walltime"), usage.map(|usage| usage.walltime)),
    }
}

fn percent_done(job: &JobView) -> Option<u64> {
    let (done, all) = match (&job.status.array, times(job)) {
        (Some(array), _) => {
            let ended = array.succeeded + array.failed.len() + array.cancelled.len();
            (ended, ended + array.queued.len() + job.status.runs.len() as u64)
        }
        (None, (asked, used)) => (used?.0, asked?.0),
    };
    done.saturating_mul(100).checked_div(all)
}

impl Page {
    /// OpenPBS's, of the id, the name and the user.
    fn plain_widths(&self) -> [usize; 3] {
        if self.args.roomy { [31, 15, 16] } else { [17, 16, 17] }
    }

    pub(super) fn plain_head(&self) -> String {
        if self.is_torque() {
            return TORQUE_PLAIN.to_owned();
        }
        let [id_width, name_width, user_width] = self.plain_widths();
        let time = if self.args.percent { "% done" } else { "Time Use" };
        let [id_rule, name_rule, user_rule] =
            [id_width - 1, name_width, user_width - 1].map(|width| "-".repeat(width));
        format!(
            "{:id_width$} {:name_width$} {:user_width$} {time:>8} S Queue\n\
             {id_rule}  {name_rule} {user_rule}  -------- - -----\n",
            "Job id", "Name", "User"
        )
    }

    pub(super) fn plain_row(&self, job: &JobView) -> String {
        let name = jobs::name(job, self.site.dialect);
        let (id, name, queue) = (job.id.to_string(), word(&name), queue(job));
        let (owner, state) = (&job.owner, jobs::state(job, self.site.dialect));
        let time: Cow<str> = match job.status.usage {
            _ if self.args.percent => or_missing(percent_done(job)).into(),
            Some(usage) => usage.cput.to_string().into(),
            None => "0".into(),
        };
        let mut text = String::with_capacity(PLAIN_ROW_BYTES);
        let _ = if self.is_torque() {
            let name = match name.chars().count() {
                length @ 17.. => "...".chars().chain(name.chars().skip(length - 13)).collect(),
                _ => name,
            };
            writeln!(text, "{id:26} {name:16} {owner:15.15} {time:>8} {state} {queue:15.15}")
        } else {
            let [id_width, name_width, user_width] = self.plain_widths();
            let (name, owner) = (starred(&name, name_width), starred(owner, user_width - 1));
            let queue = starred(&queue, 16);
            writeln!(
                text,
                "{id:id_width$} {name:name_width$} {owner:user_width$} {time:>8} {state} {queue:16}"
            )
        };
        text
    }

    pub(super) fn wide_head(&self) -> String {
        let comment = one_line(self.site.view.spec.comment.as_deref().unwrap_or_default());
        let mut text = format!("\n{}: {comment}\n", self.site.name);
        match self.site.dialect {
            Dialect::Torque if self.args.disks => text += TORQUE_DISKS,
            Dialect::Torque => text += TORQUE_WIDE,
            Dialect::OpenPbs => self.write_openpbs_header(&mut text),
        }
        text
    }

    pub(super) fn wide_row(&self, job: &JobView) -> String {
        let mut text = String::new();
        match self.site.dialect {
            Dialect::Torque => self.write_torque_row(&mut text, self.row(job)),
            Dialect::OpenPbs => self.write_openpbs_row(&mut text, self.row(job)),
        }
        if self.args.nodes {
            let hosts = or_missing(jobs::exec_host(job, self.site.dialect));
            self.write_below(&mut text, &hosts, '+');
        }
        if self.args.comments {
            let comment = or_missing(job.status.comment.as_deref().map(one_line));
            self.write_below(&mut text, &comment, '\n');
        }
        text + "\n"
    }

    fn row<'a>(&self, job: &'a JobView) -> Row<'a> {
        let state = jobs::state(job, self.site.dialect);
        let sizes = ["vmem", "pmem", "pvmem", "mem"];
        let memory = sizes.into_iter().find_map(|name| job.options.resources.shown(name));
        let (asked, used) = times(job);
        Row {
            job,
            id: job.id.to_string(),
            name: word(&jobs::name(job, self.site.dialect)).into_owned(),
            queue: queue(job),
            session: or_missing(jobs::session(job)),
            memory: or_missing(memory.map(|memory| self.size(word(&memory).into_owned()))),
            state,
            asked,
            used: used.filter(|_| "RSEFX".contains(state)),
        }
    }

    fn write_torque_row(&self, text: &mut String, row: Row) {
        let Row { id, name, queue, session, memory, state, .. } = row;
        let JobView { owner, node_count, cores, .. } = row.job;
        let (asked, used) = (or_missing(row.asked), or_missing(row.used));
        let _ = write!(text, "{id:23} {owner:11.11} {queue:8.8} ");
        if !self.args.disks {
            let _ = write!(text, "{name:16.16} {session:>6} ");
        }
        let _ = write!(text, "{node_count:>5} {cores:>6} {memory:>9} {asked:>9} {state} {used:>9}");
        if self.args.disks {
            let _ = write!(text, " {MISSING:>5} {MISSING:>5} {MISSING:>5}");
        }
    }

    /// Of the id, the user, the queue, the name, the session, the nodes and the cores.
    fn openpbs_widths(&self) -> [usize; 7] {
        if self.args.roomy { [30, 15, 15, 15, 8, 4, 5] } else { [15, 8, 8, 10, 6, 3, 3] }
    }

    fn write_openpbs_header(&self, text: &mut String) {
        let titles = ["Job ID", "Username", "Queue", "Jobname", "SessID", "NDS", "TSK"];
        let (mut names, mut rules) = (String::new(), String::new());
        for (title, width) in titles.into_iter().zip(self.openpbs_widths()) {
            let _ = write!(names, "{title:width$} ");
            let _ = write!(rules, "{:-<width$} ", "");
        }
        let margin = " ".repeat(names.len());
        if self.args.estimates {
            let _ = writeln!(text, "{margin}               Est");
        }
        let last = if self.args.estimates { "Start" } else { "Elap" };
        let _ = writeln!(
            text,
            "{margin}Req'd  Req'd   {last}\n{names}Memory Time  S Time\n{rules}------ ----- - -----"
        );
    }

    fn write_openpbs_row(&self, text: &mut String, row: Row) {
        let [
            id_width,
            user_width,
            queue_width,
            name_width,
            session_width,
            nodes_width,
            cores_width,
        ] = self.openpbs_widths();
        let Row { id, name, queue, session, memory, state, .. } = row;
        let JobView { owner, node_count, cores, .. } = row.job;
        let (owner, queue) = (starred(owner, user_width), starred(&queue, queue_width));
        let name = starred(&name, name_width);
        let minutes = |time: Duration| format!("{:02}:{:02}", time.0 / 3600, time.0 / 60 % 60);
        let asked = or_missing(row.asked.map(minutes));
        let last = or_missing(match self.args.estimates {
            true => jobs::estimated_start(row.job).map(|start| self.roughly(start)),
            false => row.used.map(minutes),
        });
        let _ = write!(
            text,
            "{id:id_width$} {owner:user_width$} {queue:queue_width$} {name:name_width$} \
             {session:>session_width$} {node_count:>nodes_width$} {cores:>cores_width$} \
             {memory:>6} {asked:>5} {state} {last:>5}"
        );
    }

    /// In five characters: the time today, else the weekday and hour, else the month or the year.
    fn roughly(&self, time: Timestamp) -> String {
        let (today, then) = (self.now().date(), self.now().time_zone().to_datetime(time));
        if then.date() <= today {
            then.strftime("%H:%M").to_string()
        } else if then.date() < today.saturating_add(7.days()) {
            format!("{:.2} {:02}", then.strftime("%a").to_string(), then.hour())
        } else {
            then.strftime(if then.year() == today.year() { "%b" } else { "%Y" }).to_string()
        }
    }

    /// Adds lines to a row, broken before a `separator`, or with `-1` lengthens it.
    fn write_below(&self, text: &mut String, value: &str, separator: char) {
        let mut column = LINE_WIDTH;
        if self.args.unbroken {
            return text.extend(["   ", value]);
        }
        for (position, piece) in value.split(separator).enumerate() {
            if column + 1 + piece.len() >= LINE_WIDTH {
                *text += "\n   ";
                column = 3;
            }
            text.extend((position > 0).then_some(separator));
            *text += piece;
            column += usize::from(position > 0) + piece.len();
        }
    }
}
