//! The first page: the cluster's totals, the heat map, and the nodes that stand out.

use askama::Template;

use super::{FULL, HOT};
use crate::{
    NodeMap, NodeSummary, Totals,
    address::link,
    charts::{self, Figure, Tab},
    measures::{MEASURES, SHADES, Scale},
    shared_storage,
    words::{self, count, counted},
};

const HIGHEST: usize = 6;
const MOST_CONCERNS: usize = 100;

#[derive(Template)]
#[template(path = "nodes.html")]
pub struct NodesPage<'a> {
    map: &'a NodeMap,
    figures: [Figure; 4],
    tabs: Vec<Tab>,
    /// How much of a node there is room to show.
    size: &'static str,
    tiles: Vec<Tile<'a>>,
    legend: (String, String),
    highest: Vec<Tile<'a>>,
    concerns: Vec<Concern<'a>>,
    more_concerns: usize,
}

#[derive(Clone)]
struct Tile<'a> {
    node: &'a NodeSummary,
    value: Option<f64>,
    text: String,
    class: String,
    percent: f64,
}

pub struct Concern<'a> {
    /// `None` for what is no one node's.
    pub node: Option<&'a str>,
    pub is_grave: bool,
    pub text: String,
}

pub fn page(map: &NodeMap) -> NodesPage<'_> {
    let measure = map.measure;
    let scale = measure.scale(map.nodes.iter().filter_map(|node| measure.now(node)));
    let tile = |node| {
        let value = measure.now(node).filter(|_| node.outage.is_none());
        let (text, mut class) = match value {
            Some(value) => ((measure.show)(value), format!("h{}", scale.shade(value))),
            None if node.outage.is_some() => ("down".to_owned(), "down".to_owned()),
            None => (words::NONE.to_owned(), "blank".to_owned()),
        };
        class.extend(node.offline.as_ref().map(|_| " offline"));
        Tile { node, value, text, class, percent: charts::percentage(scale, value.unwrap_or(0.0)) }
    };
    let mut tiles: Vec<_> = map.nodes.iter().map(tile).collect();
    tiles.sort_by_key(|tile| natural_order(tile.node.name.as_str()));

    let mut highest: Vec<_> = tiles.iter().filter_map(|tile| Some((tile.value?, tile))).collect();
    highest.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    let highest = highest.into_iter().take(HIGHEST).map(|(_, tile)| tile.clone()).collect();

    let full = shared_storage(&map.nodes).into_iter().filter(|(_, fullness)| *fullness > FULL);
    let full = full.map(|(path, fullness)| Concern {
        node: None,
        is_grave: true,
        text: format!("{path} is {} full", words::percent(fullness)),
    });
    let mut concerns: Vec<_> =
        full.chain(tiles.iter().flat_map(|tile| concerns(tile.node))).collect();
    concerns.sort_by_key(|concern| !concern.is_grave);
    let more_concerns = concerns.drain(concerns.len().min(MOST_CONCERNS)..).count();

    let tab = |other: &crate::Measure| Tab {
        label: other.label.to_owned(),
        count: None,
        link: link("", &[("by", other.key), ("q", &map.filter)]),
        is_current: other.key == measure.key,
    };
    NodesPage {
        map,
        figures: figures(&map.totals),
        tabs: MEASURES.iter().map(tab).collect(),
        size: match tiles.len() {
            0..=48 => "large",
            49..=1000 => "medium",
            _ => "small",
        },
        tiles,
        legend: ((measure.show)(scale.low), (measure.show)(scale.high)),
        highest,
        concerns,
        more_concerns,
    }
}

/// Puts `n9` before `n10`.
fn natural_order(name: &str) -> (&str, usize, &str) {
    let host = name.split('.').next().unwrap_or(name);
    (host.trim_end_matches(|letter: char| letter.is_ascii_digit()), host.len(), name)
}

pub fn concerns(node: &NodeSummary) -> impl Iterator<Item = Concern<'_>> {
    let readings = node.readings.as_deref();
    let levels = readings.map(|readings| readings.levels).unwrap_or_default();
    let cpus = readings.map_or(0, |readings| readings.cpus());
    let scratch = readings.and_then(|readings| Some(readings.scratch.as_ref()?.fullness()));
    let grave = [
        node.outage.as_ref().map(|cause| format!("Down: {cause}")),
        (node.is_fenced == Some(false)).then(|| "Pods are not kept off the jobs' cores".to_owned()),
        levels
            .temperature
            .filter(|degrees| *degrees > HOT)
            .map(|hot| format!("CPU at {hot:.0} °C")),
    ];
    let mild = [
        scratch
            .filter(|fullness| *fullness > FULL)
            .map(|fullness| format!("Scratch disk {} full", words::percent(fullness))),
        (levels.load.filter(|load| cpus > 0 && *load > cpus as f32))
            .map(|load| format!("Load {load:.1} on {}", counted(cpus, "CPU"))),
        node.offline.as_ref().map(|cause| format!("Offline: {cause}")),
    ];
    let found = grave.map(|text| (true, text)).into_iter().chain(mild.map(|text| (false, text)));
    found.filter_map(|(is_grave, text)| {
        Some(Concern { node: Some(node.name.as_str()), is_grave, text: text? })
    })
}

fn figures(past: &[Totals]) -> [Figure; 4] {
    let now = past.last().copied().unwrap_or_default();
    let figure = |label, read: fn(&Totals) -> u64, whole: Option<u64>| {
        let values: Vec<_> = past.iter().map(|totals| read(totals) as f64).collect();
        let peak = values.iter().copied().fold(0.0, f64::max);
        Figure {
            label,
            value: count(read(&now)),
            detail: whole.map(|whole| format!("of {}", count(whole))).unwrap_or_default(),
            line: charts::line(&values, Scale::up_to(peak.max(whole.unwrap_or(0) as f64))),
        }
    };
    [
        figure("Nodes up", |totals| totals.nodes_up, Some(now.nodes)),
        figure("Cores in use", |totals| totals.used, Some(now.slots)),
        figure("Jobs running", |totals| totals.running, None),
        figure("Jobs waiting", |totals| totals.waiting, None),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_in_the_order_of_their_numbers() {
        let mut names = ["n10", "gpu2.lab", "n9", "gpu10.lab", "login"];
        names.sort_by_key(|name| natural_order(name));
        assert_eq!(names, ["gpu2.lab", "gpu10.lab", "login", "n9", "n10"]);
    }
}
