//! The part of a record that comes from the job and its placement.

use std::collections::BTreeSet;

use pbs_crds::RunStatus;
use pbs_protocol::Head;
use pbs_syntax::{Chunk, IndexSet, JobOptions, Scalar, abridged, exec_host};

use crate::state::job::Job;

/// The head of a job as it waits.
pub fn of_job(job: &Job) -> Head {
    let (options, id) = (&*job.options, job.id());
    let request = job.terms.as_ref().map(|terms| &terms.request);
    let total = |amount: fn(&Chunk) -> u64| request.map_or(0, |request| request.total(amount));
    // Each element of an array gets a copy, and a refused job's texts may be of any length.
    let short = |text: &Option<String>| text.as_deref().map(abridged);
    let mut resources = options.resources.clone();
    resources.values_mut().for_each(|value| *value = Scalar(abridged(&value.0)));
    Head {
        uid: job.key.uid,
        number: id.number.0,
        server: id.server.to_string(),
        element: None,
        attempt: 0,
        owner: job.owner().to_owned(),
        guest_of: job.user.is_none().then(|| job.guest_namespace().to_owned()),
        group_name: abridged(job.group()),
        submit_host: job.submission.as_ref().and_then(|submission| submission.host.clone()),
        job_name: short(&options.job_name).unwrap_or_default(),
        queue: job.queue.clone().or_else(|| short(&options.queue)),
        account: short(&options.account),
        project: short(&options.project),
        nodes: request.map_or(0, |request| request.node_count()),
        cores: request.map_or(0, |request| request.cores()),
        gpus: total(|chunk| chunk.gpus.into()),
        requested_memory: Some(total(|chunk| chunk.memory.map_or(0, |size| size.0)))
            .filter(|bytes| *bytes > 0),
        requested_walltime: request.and_then(|request| request.limits.walltime).map(|time| time.0),
        created_at: job.created_at,
        eligible_at: job.eligible_at,
        started_at: None,
        exec_host: None,
        options: JobOptions {
            resources,
            priority: options.priority,
            rerunnable: options.rerunnable,
            interactive: options.interactive,
            work_dir: short(&options.work_dir),
            output_path: short(&options.output_path),
            error_path: short(&options.error_path),
            join: options.join,
            keep: options.keep,
            ..JobOptions::default()
        },
    }
}

pub fn of_run(job: &Job, run: &RunStatus) -> Head {
    let hosts = exec_host(run.nodes.iter().map(|placement| &placement.slice));
    let (element, attempt, started_at) = (run.index, run.attempt, Some(run.started_at));
    placed(Head { element, attempt, started_at, ..of_job(job) }, hosts)
}

/// Counts what was held, which for whole nodes is more than was asked for. A finished job has
/// only its `exec_host` left to say so.
pub fn placed(head: Head, exec_host: String) -> Head {
    let slices = || exec_host.split('+').filter_map(|slice| slice.split_once('/'));
    let cores = slices().filter_map(|(_, cores)| cores.parse::<IndexSet>().ok());
    Head {
        cores: cores.map(|cores| cores.len()).sum(),
        nodes: slices().map(|(node, _)| node).collect::<BTreeSet<_>>().len() as u64,
        exec_host: Some(exec_host),
        ..head
    }
}
