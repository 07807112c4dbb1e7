//! `/metrics`, for Prometheus. Whoever reaches the port may read it, so it names no user and no job.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use http::{Response, StatusCode, header::CONTENT_TYPE};
use pbs_dashboard::{Backlog, NodeSummary, QueueSummary, shared_storage};
use pbs_protocol::Levels;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use tokio::{sync::Mutex, task::spawn_blocking};

use crate::{owner::Handle, state::overview::Census};

/// However often they are asked for, the state is asked no more often than this.
const GOOD_FOR: Duration = Duration::from_secs(1);

/// A gauge's name, its help, and how to read it from one of the things that have it.
type Column<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);
type Labels = Vec<(&'static str, String)>;

const OF_NODES: [Column<NodeSummary>; 12] = [
    ("node_up", "Whether its agent is connected and its health checks pass", |node| {
        Some(node.outage.is_none().into())
    }),
    ("node_offline", "Whether it is marked offline or cordoned", |node| {
        Some(node.offline.is_some().into())
    }),
    ("node_fenced", "On a shared node, whether pods are kept off the jobs' cores", |node| {
        node.is_fenced.map(f64::from)
    }),
    ("node_cores", "Slots that it offers to jobs", |node| Some(node.slots as f64)),
    ("node_used_cores", "Slots that jobs hold", |node| Some(node.used as f64)),
    ("node_cpus", "CPUs, as the kernel counts them", |node| {
        Some(node.readings.as_ref()?.cpus() as f64)
    }),
    ("node_load1", "Load average over a minute", |node| level(node, |levels| levels.load)),
    ("node_cpu_busy_ratio", "Busy time of all CPUs", |node| level(node, |levels| levels.cpu)),
    ("node_gpu_busy_ratio", "Mean use of the GPUs", |node| level(node, |levels| levels.gpu)),
    ("node_memory_available_bytes", "Memory that can be had without swapping", |node| {
        level(node, |levels| levels.free_memory)
    }),
    ("node_cpu_temperature_celsius", "Temperature of the hottest socket", |node| {
        level(node, |levels| levels.temperature)
    }),
    ("node_scratch_used_ratio", "How full the scratch disk is", |node| {
        Some(node.readings.as_ref()?.scratch.as_ref()?.fullness())
    }),
];

const OF_QUEUES: [Column<QueueSummary>; 4] = [
    ("queue_enabled", "Whether it takes jobs", |it| Some(it.queue.spec.enabled.into())),
    ("queue_started", "Whether its jobs are started", |it| Some(it.queue.spec.started.into())),
    ("queue_used_cores", "Slots that its running jobs hold", |it| Some(it.cores as f64)),
    ("queue_longest_wait_seconds", "Longest that a job now in it has been free to start", |it| {
        Some(it.longest_wait as f64)
    }),
];

const OF_BACKLOGS: [Column<Backlog>; 2] = [
    ("waiting_jobs", "Jobs and array elements that wait, by reason", |it| Some(it.jobs as f64)),
    ("waiting_smallest_cores", "Slots that the smallest of those asks for", |it| {
        Some(it.least_cores as f64)
    }),
];

fn level(node: &NodeSummary, read: fn(&Levels) -> Option<f32>) -> Option<f64> {
    read(&node.readings.as_ref()?.levels).map(f64::from)
}

#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Option<(Instant, String)>>>);

impl Metrics {
    pub async fn answer(&self, state: &Handle) -> http::Result<Response<String>> {
        match self.text(state).await {
            Some(text) => {
                Response::builder().header(CONTENT_TYPE, prometheus_text::CONTENT_TYPE).body(text)
            }
            None => Response::builder().status(StatusCode::SERVICE_UNAVAILABLE).body(String::new()),
        }
    }

    async fn text(&self, state: &Handle) -> Option<String> {
        let mut last = self.0.lock().await;
        if last.as_ref().is_none_or(|(at, _)| at.elapsed() > GOOD_FOR) {
            let census = state.ask(|state| state.census()).await.ok()?;
            let text = spawn_blocking(|| encode(census)).await.ok()?.ok()?;
            *last = Some((Instant::now(), text));
        }
        last.as_ref().map(|(_, text)| text.clone())
    }
}

pub fn encode(census: Census) -> Result<String, std::fmt::Error> {
    let Census { is_scheduling, unstored_for, nodes, queues, tallies } = census;
    let registry = &mut Registry::with_prefix("kube_pbs");
    for (name, help, value) in [
        ("scheduling_enabled", "Whether jobs are started", u64::from(is_scheduling)),
        (
            "unstored_start_seconds",
            "Age of the oldest start that is yet to be stored",
            unstored_for,
        ),
        ("idle_cores", "Slots that a job could have now", nodes.iter().map(|node| node.idle).sum()),
    ] {
        registry.register(name, help, ConstGauge::new(value as f64));
    }
    registry.register("step_seconds", "Time to act on events, scheduling included", tallies.steps);
    registry.register(
        "wait_seconds",
        "Time from being free to start until starting",
        tallies.waits,
    );
    registry.register("launch_seconds", "Time from a stored start to its script", tallies.launches);
    registry.register("runs_ended", "Attempts that have ended, by reason", tallies.endings);

    let of_queue =
        |it: &QueueSummary, more: Labels| [vec![("queue", it.queue.name.clone())], more].concat();
    let jobs = queues.iter().flat_map(|it| {
        let jobs = it.queue.jobs;
        [
            ("queued", jobs.queued),
            ("held", jobs.held),
            ("waiting", jobs.waiting),
            ("running", jobs.running),
        ]
        .map(|(state, count)| (of_queue(it, vec![("state", state.to_owned())]), count as f64))
    });
    gauge(registry, "queue_jobs", "Jobs and array elements, by state", jobs);
    table(registry, &OF_QUEUES, queues.iter().map(|it| (of_queue(it, Vec::new()), it)));
    let backlogs = queues.iter().flat_map(|it| {
        let labelled = |backlog: &Backlog| of_queue(it, vec![("reason", backlog.reason_name())]);
        it.backlogs.iter().map(move |backlog| (labelled(backlog), backlog))
    });
    table(registry, &OF_BACKLOGS, backlogs);

    table(
        registry,
        &OF_NODES,
        nodes.iter().map(|node| (vec![("node", node.name.to_string())], node)),
    );
    let shared = shared_storage(&nodes).into_iter();
    let shared = shared.map(|(path, fullness)| (vec![("path", path.to_owned())], fullness));
    gauge(registry, "shared_storage_used_ratio", "How full a shared file system is", shared);

    let mut text = String::new();
    prometheus_text::encode(&mut text, registry)?;
    Ok(text)
}

fn table<'a, T: 'a>(
    registry: &mut Registry,
    columns: &[Column<T>],
    rows: impl Iterator<Item = (Labels, &'a T)>,
) {
    let rows: Vec<_> = rows.collect();
    for (name, help, read) in columns {
        let values = rows.iter().filter_map(|(labels, row)| Some((labels.clone(), read(row)?)));
        gauge(registry, name, help, values);
    }
}

fn gauge(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl Iterator<Item = (Labels, f64)>,
) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    values.for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
    registry.register(name, help, family);
}
