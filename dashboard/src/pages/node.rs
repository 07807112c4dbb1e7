//! One node: its cores, its jobs and its readings.

use askama::Template;
use pbs_protocol::Storage;

use super::{
    FULL,
    cores::{self, Group, Holder},
    nodes::{Concern, concerns},
};
use crate::{
    NodeDetail, Tenant,
    charts::{self, Command, Figure, Meter},
    measures::MEASURES,
    words,
};

#[derive(Template)]
#[template(path = "node.html")]
pub struct NodePage<'a> {
    node: &'a NodeDetail,
    concerns: Vec<Concern<'a>>,
    figures: Vec<Figure>,
    groups: Vec<Group>,
    tenants: Vec<(Holder, &'a Tenant)>,
    storage: Vec<Meter>,
    facts: Vec<(&'static str, String)>,
    commands: Vec<Command>,
}

pub fn page(node: &NodeDetail) -> NodePage<'_> {
    let NodeDetail { summary, status, .. } = node;
    let figure = |measure: &crate::Measure| {
        let past: Vec<_> = node.past.iter().filter_map(|then| measure.at(summary, then)).collect();
        Some(Figure {
            label: measure.label,
            value: (measure.show)(measure.now(summary)?),
            detail: if measure.key == "load" { "per CPU" } else { "" }.to_owned(),
            line: charts::line(&past, measure.scale(past.iter().copied())),
        })
    };
    let readings = summary.readings.iter();
    let scratch = readings.clone().flat_map(|found| &found.scratch).map(|disk| ("Scratch", disk));
    let shared = readings.flat_map(|found| &found.shared).map(|disk| ("Shared", disk));
    let found = status.facts.as_ref();
    let facts = [
        ("Properties", Some(status.properties.join(", "))),
        ("Template", status.template.clone()),
        ("Memory for jobs", Some(words::bytes(status.memory.0 as f64))),
        ("GPUs", (status.gpus > 0).then(|| status.gpus.to_string())),
        ("Isolation", found.map(|facts| facts.isolation.name().to_owned())),
        ("Kernel", found.map(|facts| facts.uname.clone())),
        ("Note", found.and_then(|facts| facts.message.clone())),
    ];
    let name = &summary.name;
    NodePage {
        node,
        concerns: concerns(summary).collect(),
        figures: MEASURES[..MEASURES.len() - 1].iter().filter_map(figure).collect(),
        groups: cores::groups(node),
        tenants: (0..).map(Holder::Job).zip(&node.tenants).collect(),
        storage: scratch.chain(shared).map(|(kind, disk)| meter(kind, disk)).collect(),
        facts: (facts.into_iter())
            .filter_map(|(label, text)| Some((label, text.filter(|text| !text.is_empty())?)))
            .collect(),
        commands: vec![
            Command::new("Show it in full", "pbsnodes", name),
            Command::new("See its events", "kubectl describe pbsnode", name),
            match summary.offline {
                Some(_) => Command::new("Put it back in service", "pbsnodes -c", name),
                None => Command::new("Start no more jobs here", "pbsnodes -o", name),
            },
        ],
    }
}

fn meter(kind: &str, disk: &Storage) -> Meter {
    let fullness = disk.fullness();
    let text = format!("{} · {} free", words::percent(fullness), words::bytes(disk.free as f64));
    let meter = Meter::new(&format!("{kind} {}", disk.path), text, fullness, 1.0);
    Meter { is_alarming: fullness > FULL, ..meter }
}

impl NodePage<'_> {
    fn name_of(&self, holder: &Holder) -> String {
        match *holder {
            Holder::Job(position) => (self.node.tenants[position].id)
                .map_or("a deleted job".to_owned(), |id| id.to_string()),
            other => other.class(),
        }
    }

    fn memory_of(slice: &pbs_syntax::Slice) -> String {
        words::bytes(slice.memory.iter().map(|size| size.0 as f64).sum())
    }
}
