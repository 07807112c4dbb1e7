//! Every attribute of a job, in Torque's order. OpenPBS's differs only towards the end.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::{SignedDuration, Timestamp};
use pbs_crds::{Dialect, Phase};
use pbs_protocol::JobView;
use pbs_syntax::{JobId, Join, Keep, Part, Stream};

use super::Page;
use crate::{
    attributes::{Attributes, Kind},
    dialect::Site,
    jobs,
};

/// Torque's `job_full_report_time`, and what `-C` shows after it.
const REPORTED_IN_FULL: SignedDuration = SignedDuration::from_mins(5);
const CONDENSED: [&str; 5] = ["Job_Name", "Job_Owner", "resources_used.cput", "job_state", "queue"];

impl Page {
    pub(super) fn job_attributes(&self, job: &JobView) -> Attributes {
        let mut list = Attributes::of(Kind::Job, job.id);
        add_common(&mut list, job, &self.site);
        match self.site.dialect {
            Dialect::Torque => add_torques(&mut list, job),
            Dialect::OpenPbs => add_openpbss(&mut list, job),
        }
        list.add_time("estimated.start_time", jobs::estimated_start(job));
        let failed = job.status.array.as_ref().map(|array| array.failed.compact());
        list.add_some("failed_indices", failed.and_then(filled));
        list.add_some("warnings", filled(job.status.warnings.join("; ")));
        if self.args.condensed
            && self.now().timestamp().duration_since(changed_at(job)) > REPORTED_IN_FULL
        {
            list.keep_only(&CONDENSED);
        }
        list
    }
}

fn filled(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn changed_at(job: &JobView) -> Timestamp {
    job.status.finished_at.or(job.status.started_at).unwrap_or(job.created_at)
}

fn submit_host(job: &JobView) -> Option<&str> {
    Some(job.submission.as_ref()?.host.as_ref()?.as_str())
}

fn submit_args(job: &JobView) -> Option<String> {
    filled(job.submission.as_ref()?.args.clone())
}

fn starts(job: &JobView) -> Option<u32> {
    Some(job.status.attempts).filter(|count| *count > 0 && job.status.array.is_none())
}

fn add_common(list: &mut Attributes, job: &JobView, site: &Site) {
    let dialect = site.dialect;
    let JobView { options, status, .. } = job;
    let is_openpbs = dialect == Dialect::OpenPbs;
    let host = submit_host(job).unwrap_or(site.name.as_str());
    list.add("Job_Name", jobs::name(job, dialect));
    list.add("Job_Owner", format!("{}@{host}", job.owner));
    if let Some(usage) = status.usage {
        list.add("resources_used.cput", usage.cput);
        list.add("resources_used.mem", format!("{}kb", usage.mem.kilobytes()));
        list.add_number("resources_used.ncpus", is_openpbs.then_some(job.cores));
        list.add("resources_used.walltime", usage.walltime);
    }
    list.add("job_state", jobs::state(job, dialect));
    list.add_some("queue", jobs::queue(job));
    list.add("server", site.name);
    list.add_some("Account_Name", options.account.as_ref());
    list.add("Checkpoint", "u");
    list.add_time("ctime", Some(job.created_at));
    list.add_some("depend", options.depend.as_ref());
    list.add_some("Error_Path", path(job, host, Stream::Error));
    list.add_some("exec_host", jobs::exec_host(job, dialect));
    if is_openpbs {
        let chunks = jobs::hosts(job).map(|(host, cores)| format!("({host}:ncpus={cores})"));
        list.add_some("exec_vnode", filled(Vec::from_iter(chunks).join("+")));
    } else {
        list.add_some("exec_gpus", filled(gpus(job).join("+")));
    }
    list.add_time("Execution_Time", jobs::earliest_start(job));
    list.add_some("group_list", options.group.as_ref());
    list.add("Hold_Types", &job.holds);
    list.add_some("interactive", options.interactive.then_some("True"));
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
    list.add_time("mtime", Some(changed_at(job)));
    list.add_some("Output_Path", path(job, host, Stream::Output));
    list.add_number("Priority", Some(options.priority.unwrap_or(0)));
    list.add_time("qtime", Some(job.created_at));
    list.add_flag("Rerunable", options.is_rerunnable());
    for name in options.resources.keys().filter(|name| !(is_openpbs && *name == "ncpus")) {
        let value = options.resources.shown(name).unwrap_or_default();
        list.add_setting(format!("Resource_List.{name}"), value);
    }
    list.add_number("Resource_List.ncpus", is_openpbs.then_some(job.cores));
    list.add_number("Resource_List.nodect", Some(job.node_count));
    list.add_time("stime", status.started_at.filter(|_| is_openpbs));
    list.add_number("session_id", jobs::session(job));
    list.add_some("Shell_Path_List", options.shell.as_ref());
    list.add_some("stagein", options.stage_in.as_ref());
    list.add_some("stageout", options.stage_out.as_ref());
    // The server leaves them out for anyone but the owner and managers.
    if !options.env.is_empty() || !options.binary_env.is_empty() {
        list.add_variables("Variable_List", variables(job));
    }
    list.add("euser", &job.owner);
    list.add_some("egroup", filled(jobs::group(job).to_owned()));
    list.add("queue_type", "E");
    list.add_some("comment", status.comment.as_ref());
    list.add_time("etime", status.eligible_at);
}

fn add_torques(list: &mut Attributes, job: &JobView) {
    let JobView { options, status, .. } = job;
    list.add_number("exit_status", status.exit_status);
    list.add_some("submit_args", submit_args(job));
    list.add_number("job_array_id", job.id.index());
    list.add_some("job_array_request", options.array.as_ref().filter(|_| job.id.index().is_none()));
    list.add_number("umask", options.umask.as_ref().and_then(|mask| decimal(&mask.0)));
    list.add_time("start_time", status.started_at);
    let is_running = status.phase == Some(Phase::Running) && status.array.is_none();
    if let Some((limit, usage)) = jobs::time_limit(job, "walltime").zip(status.usage)
        && is_running
    {
        let label = if usage.walltime > limit { "Walltime.Exceeded" } else { "Walltime.Remaining" };
        list.add_number(label, limit.0.checked_signed_diff(usage.walltime.0));
    }
    list.add_number("start_count", starts(job));
    list.add_flag("fault_tolerant", false);
    list.add_time("comp_time", status.finished_at);
    list.add("job_radix", 0);
    let runtime =
        status.started_at.zip(status.finished_at).map(|(from, to)| to.duration_since(from));
    list.add_some("total_runtime", runtime.map(|time| format!("{:.6}", time.as_secs_f64())));
    list.add_some("submit_host", submit_host(job));
    list.add_some("init_work_dir", options.work_dir.as_ref());
    list.add("request_version", 1);
    list.add_some("project", options.project.as_ref());
}

fn add_openpbss(list: &mut Attributes, job: &JobView) {
    let JobView { options, status, .. } = job;
    list.add_some("umask", options.umask.as_ref());
    list.add_number("run_count", starts(job));
    list.add_number("Exit_status", openpbs_exit_status(job));
    list.add_some("Submit_arguments", submit_args(job));
    if let Some(array) = &status.array {
        let (queued, running) = (array.queued.len(), status.runs.len());
        let ended = array.succeeded + array.failed.len() + array.cancelled.len();
        list.add_flag("array", true);
        list.add(
            "array_state_count",
            format!("Queued:{queued} Running:{running} Exiting:0 Expired:{ended} "),
        );
        list.add_some("array_indices_submitted", options.array.as_ref());
        list.add("array_indices_remaining", filled(array.queued.compact()).unwrap_or("-".into()));
    }
    list.add_some("array_id", job.id.index().map(|_| JobId { part: Part::Array, ..job.id }));
    list.add_number("array_index", job.id.index());
    list.add("project", options.project.as_deref().unwrap_or("_pbs_project_default"));
    list.add_some("Submit_Host", submit_host(job));
}

fn openpbs_exit_status(job: &JobView) -> Option<i32> {
    // PSI/J knows a deleted job only by this number, and takes one with none for a success.
    const DELETED: i32 = 265;
    if job.status.phase == Some(Phase::Cancelled) {
        return Some(DELETED);
    }
    // Torque's numbers for memory, walltime and CPU time mean other things here.
    Some(match job.status.exit_status? {
        -10 => -27,
        -11 => -29,
        -12 => -28,
        status => status,
    })
}

fn decimal(umask: &str) -> Option<u32> {
    u32::from_str_radix(umask, if umask.starts_with('0') { 8 } else { 10 }).ok()
}

fn path(job: &JobView, host: &str, stream: Stream) -> Option<String> {
    let options = &job.options;
    let home = if job.owner == "guest" { "" } else { "$HOME" };
    let directory = options.work_dir.as_deref().unwrap_or(home);
    let file = options.output_file(stream, job.id, directory.as_ref(), None).ok()?;
    // Only a final slash marks a directory here: one user's dead mount must not hang every list.
    Some(format!("{host}:{}", file.resolve(false).display()))
}

fn gpus(job: &JobView) -> Vec<String> {
    let runs = job.status.runs.iter().filter(|_| job.status.array.is_none());
    let slices = runs.flat_map(|run| &run.nodes).map(|placement| &placement.slice);
    slices
        .flat_map(|slice| slice.gpus.iter().map(|gpu| format!("{}-gpu/{gpu}", slice.node)))
        .collect()
}

fn variables(job: &JobView) -> Vec<(String, Vec<u8>)> {
    let JobView { options, status, .. } = job;
    let text = |name: &str, value: &str| (name.to_owned(), Vec::from(value));
    let route = options.env.get("PBS_O_QUEUE").map(|queue| &queue.0);
    let queue = route.or(status.queue.as_ref()).into_iter().map(|queue| text("PBS_O_QUEUE", queue));
    let work_dir = options.work_dir.iter().map(|directory| text("PBS_O_WORKDIR", directory));
    // `qsub -V` inside a job passes on that job's directory, which the node replaces.
    let own =
        options.env.iter().filter(|(name, _)| *name != "PBS_O_QUEUE" && *name != "PBS_O_WORKDIR");
    let binary = options
        .binary_env
        .iter()
        .map(|(name, value)| (name.clone(), BASE64_STANDARD.decode(value).unwrap_or_default()));
    queue
        .chain(own.map(|(name, value)| text(name, &value.0)))
        .chain(binary)
        .chain(work_dir)
        .collect()
}
