//! Resource lists as written (`-l nodes=2:ppn=4,mem=8gb`), and which names mean something.

use std::{
    collections::BTreeMap,
    ops::{Deref, DerefMut},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Duration, ErrorCode, Refusal, Scalar, Size};

pub(crate) const SIZES: &[&str] = &["mem", "pmem", "vmem", "pvmem", "file"];
pub(crate) const TIMES: &[&str] = &["walltime", "cput", "pcput"];
/// The ways of asking for cores. A list that has one takes none of them from a weaker list.
const SHAPES: &[&str] = &["nodes", "select", "procs", "ncpus"];
const OTHER_HONOURED: &[&str] = &[
    "place",
    "gpus",
    "ngpus",
    "mpiprocs",
    "ompthreads",
    "host",
    "feature",
    "naccesspolicy",
    "advres",
    "nice",
    "prologue",
    "epilogue",
    "signal",
];

/// Names that Torque accepts and leaves to an external scheduler; never taken for typing errors.
const STORED_BY_TORQUE: &[&str] = &[
    "arch",
    "other",
    "software",
    "gres",
    "deadline",
    "depend",
    "ddisk",
    "dmem",
    "flags",
    "gattr",
    "geometry",
    "gmetric",
    "hostlist",
    "image",
    "jgroup",
    "jobflags",
    "latency",
    "loglevel",
    "nodeset",
    "opsys",
    "os",
    "partition",
    "pref",
    "qos",
    "sid",
    "size",
    "tid",
    "tpn",
    "trig",
    "trl",
    "var",
    "vcores",
];

/// Resources by name, with their values as written.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceList(BTreeMap<String, Scalar>);

impl ResourceList {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.0.trim())
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.insert(name.trim().to_ascii_lowercase(), value.trim().into());
    }

    /// Adds the `name=value` items of one `-l` option.
    pub(crate) fn read(&mut self, text: &str) {
        for item in split_list(text) {
            // OpenPBS sites define flags such as `-l wd`.
            let (name, value) = item.split_once('=').unwrap_or((&item, "true"));
            self.set(name, value);
        }
    }

    /// Takes from `weaker` (directives, then defaults) what this list leaves open.
    pub fn fill_from(&mut self, weaker: &Self) {
        let has_shape = SHAPES.iter().any(|name| self.0.contains_key(*name));
        for (name, value) in &weaker.0 {
            if !(has_shape && SHAPES.contains(&name.as_str())) {
                self.0.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
    }

    /// The list with names in lower case, as `-l` stores them.
    pub fn normalised(&self) -> Self {
        let mut list = Self::default();
        self.0.iter().for_each(|(name, value)| list.set(name, &value.0));
        list
    }

    /// A value as Torque shows it: times as `HH:MM:SS`, sizes in lower case.
    pub fn shown(&self, name: &str) -> Option<String> {
        let value = self.value(name)?;
        let canonical = if TIMES.contains(&name) {
            value.parse::<Duration>().ok().map(|time| time.to_string())
        } else if SIZES.contains(&name) {
            let lower = value.to_ascii_lowercase();
            let is_torque_form = lower.ends_with('b') && !lower.contains(['.', 'i', ' ']);
            if is_torque_form {
                Some(lower)
            } else {
                value.parse::<Size>().ok().map(|size| size.to_string())
            }
        } else {
            None
        };
        Some(canonical.unwrap_or_else(|| value.to_owned()))
    }

    /// Refuses names that look like mistakes, and warns of those that have no effect.
    pub(crate) fn check_names(&self, warnings: &mut Vec<String>) -> Result<(), Refusal> {
        let honoured = || [SHAPES, SIZES, TIMES, OTHER_HONOURED].into_iter().flatten().copied();
        for (name, value) in &self.0 {
            let name = name.as_str();
            if honoured().any(|known| known == name) {
                continue;
            }
            let fix = match name {
                "ppn" => {
                    let nodes = self.value("nodes").unwrap_or("1");
                    Some(format!("write nodes={nodes}:ppn={value}, with a colon before ppn"))
                }
                "memory" => Some(format!("write mem={value}")),
                "time" | "wall" | "wtime" => Some(format!("write walltime={value}")),
                "cores" | "cpu" => Some(format!("write ncpus={value}")),
                "nodect" | "procct" | "neednodes" => Some("it follows from nodes=".to_owned()),
                _ if !name.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                    Some("write each resource as name=value".to_owned())
                }
                _ if STORED_BY_TORQUE.contains(&name) => None,
                _ => near_miss(name, honoured()).map(|known| format!("write {known}={value}")),
            };
            match fix {
                Some(fix) => {
                    let detail = format!("unknown resource {name}={value}; {fix}");
                    return Err(ErrorCode::UnknownResource.because(detail));
                }
                None => warnings.push(stored_warning(name, &value.0)),
            }
        }
        Ok(())
    }
}

pub(crate) fn stored_warning(name: &str, value: &str) -> String {
    format!("resource {name}={value} is stored but has no effect")
}

/// The known name that `name` is most likely a slip for.
pub(crate) fn near_miss<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let tolerance = |known: &str| if known.len() >= 8 { 2 } else { 1 };
    known
        .filter(|known| known.len().abs_diff(name.len()) <= 2)
        .map(|known| (strsim::osa_distance(name, known), known))
        .filter(|(distance, known)| *distance <= tolerance(known))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, known)| known)
}

/// Splits at commas, except inside `[...]` or a value quoted as in `a='x,y'`.
pub(crate) fn split_list(text: &str) -> Vec<String> {
    let mut items = Vec::new();
    let mut item = String::new();
    let mut closer = None;
    let last = ['\'', '"', ']'].map(|closer| (closer, text.rfind(closer)));
    for (position, c) in text.char_indices() {
        let closes_later =
            |closer| last.iter().any(|(kind, at)| *kind == closer && *at > Some(position));
        match (c, closer) {
            ('\'' | '"', Some(quote)) if c == quote => closer = None,
            ('\'' | '"', None) if item.ends_with('=') && closes_later(c) => closer = Some(c),
            (',', None) => items.push(std::mem::take(&mut item)),
            _ => {
                match (c, closer) {
                    ('[', None) if closes_later(']') => closer = Some(']'),
                    (']', Some(']')) => closer = None,
                    _ => {}
                }
                item.push(c);
            }
        }
    }
    items.push(item);
    items.retain(|item| !item.trim().is_empty());
    items
}

impl Deref for ResourceList {
    type Target = BTreeMap<String, Scalar>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for ResourceList {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl From<&str> for ResourceList {
    fn from(text: &str) -> Self {
        let mut list = Self::default();
        list.read(text);
        list
    }
}
