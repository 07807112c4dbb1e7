//! The dashboard's pages, and the readings from the nodes that they and the metrics show.

use pbs_syntax::IndexSet;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PageRequest {
    /// Relative to the dashboard's first page, such as `jobs?q=melt`.
    pub address: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Page {
    /// As in HTTP.
    pub status: u16,
    pub content_type: String,
    pub body: String,
}

/// How a whole machine is doing, its pods included.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Readings {
    pub levels: Levels,
    /// The kernel's CPUs in each socket.
    pub sockets: Vec<IndexSet>,
    pub scratch: Option<Storage>,
    pub shared: Vec<Storage>,
}

/// `None` stands for what the machine cannot measure.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Levels {
    /// The busy part of all CPUs' time, from 0 to 1.
    pub cpu: Option<f32>,
    /// The load average over a minute.
    pub load: Option<f32>,
    /// Bytes that programs could have without swapping.
    pub free_memory: Option<f32>,
    /// Bytes a second, both ways.
    pub disk: Option<f32>,
    pub network: Option<f32>,
    /// In a second.
    pub context_switches: Option<f32>,
    /// Of the hottest socket, in °C.
    pub temperature: Option<f32>,
    /// The mean of all GPUs, from 0 to 1.
    pub gpu: Option<f32>,
}

/// A file system, in bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    pub path: String,
    pub used: u64,
    /// Without the part that is kept for root.
    pub free: u64,
}

impl Readings {
    /// The most shared file systems that a node reports.
    pub const MOST_SHARED: usize = 16;

    pub fn cpus(&self) -> u64 {
        self.sockets.iter().map(IndexSet::len).sum()
    }
}

impl Storage {
    /// From 0 to 1, as `df` reckons it.
    pub fn fullness(&self) -> f64 {
        self.used as f64 / self.used.saturating_add(self.free).max(1) as f64
    }
}
