//! The queues: what is in each, why it waits, and the limits.

use askama::Template;
use pbs_crds::PbsQueueSpec;

use super::job::resources;
use crate::{
    QueueSummary,
    address::link,
    charts::{Command, Meter},
    words::{self, count},
};

#[derive(Template)]
#[template(path = "queues.html")]
pub struct QueuesPage<'a> {
    cards: Vec<Card<'a>>,
}

struct Card<'a> {
    name: &'a str,
    spec: &'a PbsQueueSpec,
    link: String,
    numbers: [(&'static str, String); 4],
    backlogs: Vec<Meter>,
    facts: Vec<(&'static str, String)>,
    commands: Vec<Command>,
}

pub fn page(queues: &[QueueSummary]) -> QueuesPage<'_> {
    let mut cards: Vec<_> = queues.iter().map(card).collect();
    cards.sort_by_key(|card| std::cmp::Reverse(card.spec.priority));
    QueuesPage { cards }
}

fn card(summary: &QueueSummary) -> Card<'_> {
    let (name, spec, jobs) = (&summary.queue.name, &summary.queue.spec, summary.queue.jobs);
    let waiting = jobs.queued + jobs.held + jobs.waiting;
    let mut backlogs: Vec<_> = summary.backlogs.iter().collect();
    backlogs.sort_by_key(|backlog| std::cmp::Reverse(backlog.jobs));
    let backlog = |backlog: &crate::Backlog| {
        Meter::new(&backlog.reason_name(), count(backlog.jobs), backlog.jobs as f64, waiting as f64)
    };
    let listed = |list| {
        let items = resources(list).into_iter().map(|(name, value)| format!("{name}={value}"));
        items.collect::<Vec<_>>().join(", ")
    };
    let cap = |cap: Option<u32>| cap.map(|most| count(most.into())).unwrap_or_default();
    let facts = [
        ("Priority", spec.priority.to_string()),
        ("Routes to", spec.route_destinations.join(", ")),
        ("Defaults", listed(&spec.resources_default)),
        ("At least", listed(&spec.resources_min)),
        ("At most", listed(&spec.resources_max)),
        ("Most running", cap(spec.caps.max_running)),
        ("Most running for a user", cap(spec.caps.max_user_run)),
        ("Most cores", cap(spec.caps.max_cores)),
        ("Most cores for a user", cap(spec.caps.max_user_cores)),
    ];
    Card {
        name,
        spec,
        link: link("jobs", &[("q", &format!("queue:{name}"))]),
        numbers: [
            ("Running", count(jobs.running)),
            ("Waiting", count(waiting)),
            ("Cores", count(summary.cores)),
            (
                "Longest wait",
                match summary.longest_wait {
                    0 => words::NONE.to_owned(),
                    seconds => words::duration(seconds),
                },
            ),
        ],
        backlogs: backlogs.into_iter().map(backlog).collect(),
        facts: facts.into_iter().filter(|(_, text)| !text.is_empty()).collect(),
        commands: vec![
            Command::new("Show it in full", "qstat -Qf", name),
            match spec.started {
                true => Command::new("Start no more jobs", "qstop", name),
                false => Command::new("Start its jobs", "qstart", name),
            },
            match spec.enabled {
                true => Command::new("Take no new jobs", "qdisable", name),
                false => Command::new("Take new jobs", "qenable", name),
            },
        ],
    }
}
