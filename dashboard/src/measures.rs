//! What the heat map can be coloured by.

use pbs_protocol::Levels;

use crate::{NodeSummary, words};

/// As many as there are `h` classes in the style sheet.
pub const SHADES: usize = 9;
const MIB: f64 = (1 << 20) as f64;

pub struct Measure {
    pub(crate) key: &'static str,
    pub(crate) label: &'static str,
    pub(crate) meaning: &'static str,
    read: fn(&NodeSummary, &Levels) -> Option<f32>,
    pub(crate) show: fn(f64) -> String,
    range: Range,
}

enum Range {
    Fixed(f64, f64),
    /// From zero to the highest value, or to this if that is lower, so an idle cluster stays pale.
    AtLeast(f64),
}

/// The readings, and last the one that is the operator's own.
pub static MEASURES: [Measure; 9] = [
    Measure {
        key: "cpu",
        label: "CPU",
        meaning: "Busy time of all CPUs",
        read: |_, levels| levels.cpu,
        show: words::percent,
        range: Range::Fixed(0.0, 1.0),
    },
    Measure {
        key: "load",
        label: "Load",
        meaning: "Load average per CPU",
        read: |node, levels| Some(levels.load? / node.readings.as_ref()?.cpus().max(1) as f32),
        show: |load| format!("{load:.2}"),
        range: Range::Fixed(0.0, 1.5),
    },
    Measure {
        key: "memory",
        label: "Free memory",
        meaning: "Memory that is available",
        read: |_, levels| levels.free_memory,
        show: words::bytes,
        range: Range::AtLeast(MIB),
    },
    Measure {
        key: "disk",
        label: "Disk",
        meaning: "Read from and written to local disks",
        read: |_, levels| levels.disk,
        show: |rate| words::bytes(rate) + "/s",
        range: Range::AtLeast(100.0 * MIB),
    },
    Measure {
        key: "network",
        label: "Network",
        meaning: "Sent and received",
        read: |_, levels| levels.network,
        show: |rate| words::bytes(rate) + "/s",
        range: Range::AtLeast(100.0 * MIB),
    },
    Measure {
        key: "switches",
        label: "Context switches",
        meaning: "Context switches",
        read: |_, levels| levels.context_switches,
        show: |rate| words::rounded(rate) + "/s",
        range: Range::AtLeast(50_000.0),
    },
    Measure {
        key: "temperature",
        label: "Temperature",
        meaning: "The hottest socket",
        read: |_, levels| levels.temperature,
        show: |degrees| format!("{degrees:.0} °C"),
        range: Range::Fixed(30.0, 95.0),
    },
    Measure {
        key: "gpu",
        label: "GPU",
        meaning: "Mean use of the GPUs",
        read: |_, levels| levels.gpu,
        show: words::percent,
        range: Range::Fixed(0.0, 1.0),
    },
    Measure {
        key: "allocation",
        label: "Allocation",
        meaning: "Cores that jobs hold",
        read: |node, _| (node.slots > 0).then(|| node.used as f32 / node.slots as f32),
        show: words::percent,
        range: Range::Fixed(0.0, 1.0),
    },
];

/// The values at the two ends of a legend or a chart.
#[derive(Clone, Copy)]
pub struct Scale {
    pub low: f64,
    pub high: f64,
}

impl Scale {
    pub fn up_to(high: f64) -> Self {
        Self { low: 0.0, high }
    }

    /// From 0 to 1.
    pub fn position(self, value: f64) -> f64 {
        let position = (value - self.low) / (self.high - self.low);
        if position.is_nan() { 0.0 } else { position.clamp(0.0, 1.0) }
    }

    pub fn shade(self, value: f64) -> usize {
        ((self.position(value) * SHADES as f64) as usize).min(SHADES - 1)
    }
}

impl Measure {
    pub(crate) fn now(&self, node: &NodeSummary) -> Option<f64> {
        self.at(node, &node.readings.as_ref().map(|found| found.levels).unwrap_or_default())
    }

    pub(crate) fn at(&self, node: &NodeSummary, levels: &Levels) -> Option<f64> {
        (self.read)(node, levels).map(f64::from)
    }

    pub(crate) fn scale(&self, values: impl Iterator<Item = f64>) -> Scale {
        match self.range {
            Range::Fixed(low, high) => Scale { low, high },
            Range::AtLeast(least) => Scale::up_to(values.fold(least, f64::max)),
        }
    }
}
