//! Cores, memory and GPUs as plain amounts. Plans are made in these; which cores, comes last.

use std::ops::{Add, AddAssign, Sub, SubAssign};

/// Negative where more is promised than is free.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub cores: i64,
    pub memory: i64,
    pub gpus: i64,
}

/// What the chunks placed on one node add up to.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Demand {
    pub room: Room,
    pub ranks: u32,
    /// Whether a chunk named no memory.
    pub unbounded: bool,
}

impl Room {
    pub fn new(cores: u64, memory: u64, gpus: u64) -> Self {
        // A petabyte: more than any node has, and thousands of them can be added up.
        let bounded = |amount: u64| amount.min(1 << 50) as i64;
        Self { cores: bounded(cores), memory: bounded(memory), gpus: bounded(gpus) }
    }

    pub fn only_cores(self) -> Self {
        Self { cores: self.cores, ..Self::default() }
    }

    pub fn min(self, other: Self) -> Self {
        self.combine(other, i64::min)
    }

    /// Whether there is enough of each thing that `need` has any of.
    pub fn covers(self, need: Self) -> bool {
        self.cores.max(0) >= need.cores
            && self.memory.max(0) >= need.memory
            && self.gpus.max(0) >= need.gpus
    }

    /// How many times `need`, which has at least one core, fits.
    pub fn copies_of(self, need: Self) -> i64 {
        if !self.covers(need) {
            return 0;
        }
        let times = |have: i64, need: i64| have.checked_div(need).unwrap_or(i64::MAX);
        times(self.cores, need.cores)
            .min(times(self.memory, need.memory))
            .min(times(self.gpus, need.gpus))
    }

    pub fn times(self, copies: i64) -> Self {
        self.combine(self, |amount, _| amount.saturating_mul(copies))
    }

    fn combine(self, other: Self, with: impl Fn(i64, i64) -> i64) -> Self {
        Self {
            cores: with(self.cores, other.cores),
            memory: with(self.memory, other.memory),
            gpus: with(self.gpus, other.gpus),
        }
    }
}

impl Add for Room {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, i64::saturating_add)
    }
}

impl Sub for Room {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, i64::saturating_sub)
    }
}

impl AddAssign for Room {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Room {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
