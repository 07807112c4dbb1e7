//! Taking measures by turns, and printing them as a table.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::Options;

const DEADLINE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    /// Less is better.
    Cost(&'static str),
    Rate(&'static str),
}

pub const MS: Unit = Unit::Cost("ms");
pub const SECONDS: Unit = Unit::Cost("s");
pub const MIB: Unit = Unit::Cost("MiB");
pub const A_SECOND: Unit = Unit::Rate("a second");

/// Who is measured, and how to take one round's samples.
pub type Contender<'a> = (&'a str, &'a dyn Fn() -> Result<Vec<f64>>);

pub struct Sheet<'a> {
    options: &'a Options,
    failures: Cell<usize>,
}

impl<'a> Sheet<'a> {
    pub fn begin(options: &'a Options) -> Self {
        println!("| Measure | Of | Median | Samples | The first is better by |");
        println!("| --- | --- | --- | --- | --- |");
        Self { options, failures: Cell::new(0) }
    }

    pub fn end(self) -> Result<()> {
        ensure!(self.failures.get() == 0, "{} measures failed", self.failures.get());
        Ok(())
    }

    pub fn rounds(&self) -> usize {
        self.options.rounds
    }

    pub fn size(&self, usual: usize) -> usize {
        (usual / self.options.shrink).max(2)
    }

    pub fn wants(&self, name: &str) -> bool {
        let only = &self.options.only;
        only.is_empty() || only.iter().any(|words| name.contains(words))
    }

    /// By turns, since the machine's own speed drifts. A failure costs only this measure.
    pub fn compare(&self, name: &str, unit: Unit, contenders: &[Contender]) {
        self.compare_over(self.rounds(), name, unit, contenders);
    }

    /// For what takes too long to repeat.
    pub fn compare_once(&self, name: &str, unit: Unit, contenders: &[Contender]) {
        self.compare_over(1, name, unit, contenders);
    }

    fn compare_over(&self, rounds: usize, name: &str, unit: Unit, contenders: &[Contender]) {
        if !self.wants(name) {
            return;
        }
        let mut columns = Vec::from_iter(contenders.iter().map(|(who, _)| (*who, Vec::new())));
        for _ in 0..rounds {
            for ((who, take), (_, samples)) in contenders.iter().zip(&mut columns) {
                match take() {
                    Ok(more) => samples.extend(more),
                    Err(error) => {
                        self.failures.set(self.failures.get() + 1);
                        return println!("| {name} | {who} | failed: {error:#} | | |");
                    }
                }
            }
        }
        self.print(name, unit, columns);
    }

    pub fn note(&self, name: &str, unit: Unit, figure: f64) {
        self.print(name, unit, vec![("kube-pbs", vec![figure])]);
    }

    pub fn print(&self, name: &str, unit: Unit, columns: Vec<(&str, Vec<f64>)>) {
        let (Unit::Cost(symbol) | Unit::Rate(symbol)) = unit;
        let mut first = None;
        for (who, mut samples) in columns {
            samples.sort_by(f64::total_cmp);
            let rank = |percent: usize| samples[(samples.len() * percent).div_ceil(100).max(1) - 1];
            let (count, median) = (samples.len(), samples[samples.len() / 2]);
            let spread = match count {
                1 => "1".to_owned(),
                2..100 => format!("{count}: {} to {}", short(rank(0)), short(rank(100))),
                _ => format!("{count}: p99 {}", short(rank(99))),
            };
            let ratio = first.map_or_else(String::new, |first| match unit {
                Unit::Cost(_) => short(median / first),
                Unit::Rate(_) => short(first / median),
            });
            first.get_or_insert(median);
            println!("| {name} | {who} | {} {symbol} | {spread} | {ratio} |", short(median));
        }
    }
}

/// Three digits or so.
fn short(figure: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|limit| figure < **limit).count();
    format!("{figure:.decimals$}")
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let since = Instant::now();
    work().map(|()| since.elapsed().as_secs_f64())
}

/// One sample of how long the work takes.
pub fn milliseconds(work: impl FnOnce() -> Result<()>) -> Result<Vec<f64>> {
    Ok(vec![seconds(work)? * 1000.0])
}

/// Polls until `is_done` says so.
pub fn wait(interval: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let since = Instant::now();
    while !is_done()? {
        ensure!(since.elapsed() < DEADLINE, "gave up waiting");
        thread::sleep(interval);
    }
    Ok(())
}
