//! `qstat -f`: every attribute, in Torque's order.

use jiff::{Timestamp, tz::TimeZone};
use pbs_crds::Reason;
use pbs_protocol::JobView;
use pbs_syntax::{Duration, Join, Keep, ResourceList, Stream};

use super::{name, state};

const LINE_WIDTH: usize = 77;

/// A heading and its `name = value` lines.
pub struct Attributes(String);

impl Attributes {
    pub fn under(heading: String) -> Self {
        Self(heading + "\n")
    }

    /// Wraps as Torque does. Parsers undo it by deleting each newline that a tab follows.
    pub fn add(&mut self, label: &str, value: impl ToString) {
        let text = &mut self.0;
        *text += &format!("    {label} = ");
        let mut column = label.len() + 7;
        for (position, piece) in
            value.to_string().replace(char::is_control, " ").split(',').enumerate()
        {
            if position > 0 {
                text.push(',');
            }
            if column + piece.len() < LINE_WIDTH {
                *text += piece;
                column += piece.len();
                continue;
            }
            if position > 0 {
                *text += "\n\t";
                column = 9;
            }
            for c in piece.chars() {
                if column > LINE_WIDTH {
                    *text += "\n\t";
                    column = 8;
                }
                text.push(c);
                column += 1;
            }
        }
        text.push('\n');
    }

    pub fn add_some(&mut self, label: &str, value: Option<impl ToString>) {
        value.into_iter().for_each(|value| self.add(label, value));
    }

    pub fn add_flag(&mut self, label: &str, flag: bool) {
        self.add(label, if flag { "True" } else { "False" });
    }

    pub fn add_resources(&mut self, label: &str, resources: &ResourceList) {
        resources
            .keys()
            .for_each(|name| self.add_some(&format!("{label}.{name}"), resources.shown(name)));
    }

    pub fn finish(self) -> String {
        self.0 + "\n"
    }
}

pub fn job(job: &JobView, zone: &TimeZone) -> String {
    let JobView { options, status, submission, .. } = job;
    let time =
        |at: Timestamp| at.to_zoned(zone.clone()).strftime("%a %b %e %H:%M:%S %Y").to_string();
    let submit_host = submission.as_ref().and_then(|submission| submission.host.as_ref());
    let host = submit_host.map_or(pbs_syntax::ServerName::DEFAULT, |host| host.as_str());
    let path = |stream| {
        let directory =
            options.work_dir.as_deref().unwrap_or(if job.owner == "guest" { "" } else { "$HOME" });
        let file = options.output_file(stream, job.id, directory.as_ref(), None).ok()?;
        Some(format!("{host}:{}", file.resolve(file.path.is_dir()).display()))
    };

    let mut list = Attributes::under(format!("Job Id: {}", job.id));
    list.add("Job_Name", name(job));
    list.add("Job_Owner", format!("{}@{host}", job.owner));
    if let Some(usage) = status.usage {
        list.add("resources_used.cput", usage.cput);
        list.add("resources_used.mem", format!("{}kb", usage.mem.kilobytes()));
        list.add("resources_used.walltime", usage.walltime);
    }
    list.add("job_state", state(job));
    list.add_some("queue", status.queue.as_ref().or(options.queue.as_ref()));
    list.add("server", pbs_syntax::ServerName::DEFAULT);
    list.add_some("Account_Name", options.account.as_ref());
    list.add("Checkpoint", "u");
    list.add("ctime", time(job.created_at));
    list.add_some("depend", options.depend.as_ref());
    list.add_some("Error_Path", path(Stream::Error));
    list.add_some("exec_host", status.exec_host.as_ref());
    let slices = status
        .runs
        .iter()
        .filter(|_| status.array.is_none())
        .flat_map(|run| &run.nodes)
        .map(|placement| &placement.slice);
    let gpus =
        slices.flat_map(|slice| slice.gpus.iter().map(|gpu| format!("{}-gpu/{gpu}", slice.node)));
    list.add_some("exec_gpus", gpus.reduce(|all, next| all + "+" + &next));
    list.add_some("group_list", options.group.as_ref());
    list.add(
        "Hold_Types",
        if matches!(status.reason, Some(Reason::Dependency | Reason::PolicyMissing)) {
            "s"
        } else {
            "n"
        },
    );
    list.add(
        "Join_Path",
        match options.join {
            Some(Join::Oe) => "oe",
            Some(Join::Eo) => "eo",
            Some(Join::Separate) | None => "n",
        },
    );
    list.add(
        "Keep_Files",
        match options.keep {
            Some(Keep::O) => "o",
            Some(Keep::E) => "e",
            Some(Keep::Oe) => "oe",
            Some(Keep::Neither) | None => "n",
        },
    );
    list.add("Mail_Points", options.mail_points.as_deref().unwrap_or("a"));
    list.add_some("Mail_Users", options.mail_users.as_ref());
    list.add("mtime", time(status.finished_at.or(status.started_at).unwrap_or(job.created_at)));
    list.add_some("Output_Path", path(Stream::Output));
    list.add("Priority", options.priority.unwrap_or(0));
    list.add("qtime", time(job.created_at));
    list.add_flag("Rerunable", options.rerunnable.unwrap_or(true));
    list.add_resources("Resource_List", &options.resources);
    list.add("Resource_List.nodect", job.node_count);
    list.add_some("session_id", job.session.filter(|session| *session > 0));
    list.add_some("Shell_Path_List", options.shell.as_ref());
    list.add_some("stagein", options.stage_in.as_ref());
    list.add_some("stageout", options.stage_out.as_ref());
    list.add_some("Variable_List", variables(job));
    list.add("euser", &job.owner);
    list.add("queue_type", "E");
    list.add_some("comment", status.comment.as_ref());
    list.add_some("etime", status.eligible_at.map(time));
    list.add_some("exit_status", status.exit_status);
    list.add_some(
        "submit_args",
        submission.as_ref().map(|submission| &submission.args).filter(|args| !args.is_empty()),
    );
    list.add_some("job_array_id", job.id.index());
    list.add_some("job_array_request", options.array.as_ref().filter(|_| job.id.index().is_none()));
    list.add_some("umask", options.umask.as_ref());
    list.add_some("start_time", status.started_at.map(time));
    let limit =
        options.resources.value("walltime").and_then(|limit| limit.parse::<Duration>().ok());
    if let (Some(limit), Some(usage), 'R', None) = (limit, status.usage, state(job), &status.array)
    {
        let label = if usage.walltime > limit { "Walltime.Exceeded" } else { "Walltime.Remaining" };
        list.add(label, limit.0 as i64 - usage.walltime.0 as i64);
    }
    list.add_some(
        "start_count",
        Some(status.attempts).filter(|count| *count > 0 && status.array.is_none()),
    );
    list.add_some("comp_time", status.finished_at.map(time));
    list.add_some("submit_host", submit_host);
    list.add_some("init_work_dir", options.work_dir.as_ref());
    list.add_some("project", options.project.as_ref());
    list.add_some(
        "failed_indices",
        status
            .array
            .as_ref()
            .map(|array| array.failed.compact())
            .filter(|failed| !failed.is_empty()),
    );
    list.add_some(
        "warnings",
        Some(status.warnings.join("; ")).filter(|warnings| !warnings.is_empty()),
    );
    list.finish()
}

fn variables(job: &JobView) -> Option<String> {
    let env = Some(&job.options.env).filter(|env| !env.is_empty())?;
    let queue = job.status.queue.iter().map(|queue| format!("PBS_O_QUEUE={queue}"));
    let work_dir =
        job.options.work_dir.iter().map(|directory| format!("PBS_O_WORKDIR={directory}"));
    let own = env.iter().map(|(name, value)| format!("{name}={value}"));
    let escape =
        |entry: String| entry.replace('\\', r"\\").replace(',', r"\,").replace('\n', r"\n");
    Some(queue.chain(own).chain(work_dir).map(escape).collect::<Vec<_>>().join(","))
}
