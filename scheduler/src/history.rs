//! What the scheduler remembers: recent use for fair share, and how long each user's jobs ran.

use std::{cmp::Reverse, collections::BTreeMap, f64::consts::LN_2};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Owner, Scheduler, Seconds};

/// With these bounds a stored history stays well within a ConfigMap.
const MOST_NAMES: usize = 1000;
const LONGEST_NAME: usize = 64;
const SAMPLES: usize = 12;
/// The guess for a job with no walltime whose user has finished none.
const FIRST_GUESS: Seconds = 3600;
/// Starting and ending take time too, so no job is worth more for being shorter than this.
pub(crate) const SHORTEST: Seconds = 10;
/// What a job counts for beside the next newer one, and when its cores or its walltime differ.
const OLDER: f64 = 0.7;
const UNLIKE: f64 = 0.3;
/// What the walltime counts for beside the newest job.
const PRIOR: f64 = 0.05;
/// The part of its user's usual run time that a job is hoped to take.
const HOPE: f64 = 0.3;

/// The part of a scheduler's state that should outlive it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct History {
    pub(crate) total: Meter,
    pub(crate) users: Meters,
    pub(crate) groups: Meters,
    pub(crate) accounts: Meters,
    run_times: BTreeMap<String, Habits>,
}

pub(crate) type Meters = BTreeMap<String, Meter>;

/// Core-seconds, which decay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Meter {
    used: f64,
    at: Seconds,
    /// In use since `at`.
    #[serde(skip)]
    cores: i64,
}

impl Meter {
    pub fn read(&self, now: Seconds, half_life: Seconds) -> f64 {
        let kept = (-(now.saturating_sub(self.at).max(0) as f64) / half_life as f64).exp2();
        self.used * kept + self.cores as f64 * half_life as f64 / LN_2 * (1.0 - kept)
    }

    fn add(&mut self, cores: i64, now: Seconds, half_life: Seconds) {
        *self = Self { used: self.read(now, half_life), at: now, cores: self.cores + cores };
    }
}

/// One user's last jobs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Habits {
    at: Seconds,
    /// Cores, walltime (0 for none) and run time, the newest first.
    jobs: Vec<(u32, u32, u32)>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Estimate {
    /// The mean, which a few long runs pull up.
    pub run_time: Seconds,
    /// What it stands a fair chance of ending within, since most runs are far below the mean.
    pub hopeful: Seconds,
    /// How many times shorter than an hour it is, as a logarithm.
    pub shortness: f64,
}

impl Habits {
    /// Weighs the user's last jobs by how recent they are and how like this one. The walltime
    /// always counts a little, and with no such jobs it is all there is.
    pub fn estimate(&self, cores: i64, walltime: Option<Seconds>) -> Estimate {
        let longest = walltime.unwrap_or(Seconds::MAX);
        let (mut weights, mut time, mut recency) = (0.0, 0.0, 1.0);
        for &(its_cores, its_walltime, ran) in &self.jobs {
            let like = |is_same| if is_same { 1.0 } else { UNLIKE };
            let weight = recency
                * like(i64::from(its_cores) == cores)
                * like(i64::from(its_walltime) == walltime.unwrap_or(0));
            weights += weight;
            time += weight * i64::from(ran).min(longest).max(SHORTEST) as f64;
            recency *= OLDER;
        }
        let (prior, weight) = match walltime {
            Some(walltime) => (walltime.max(SHORTEST), PRIOR),
            None => (FIRST_GUESS, PRIOR * recency),
        };
        let mean = |time: f64| (time + weight * prior as f64) / (weights + weight);
        Estimate {
            run_time: (mean(time).round() as Seconds).min(longest),
            hopeful: (mean(HOPE * time).round() as Seconds).min(longest),
            shortness: (3600.0 / mean(time)).log2(),
        }
    }
}

impl History {
    pub(crate) fn habits(&self, user: &str) -> &Habits {
        static NONE: Habits = Habits { at: 0, jobs: Vec::new() };
        self.run_times.get(user).unwrap_or(&NONE)
    }

    pub(crate) fn learn(
        &mut self,
        user: &str,
        (cores, walltime, ran): (i64, Option<Seconds>, Seconds),
        now: Seconds,
    ) {
        let small = |number: i64| number.clamp(0, u32::MAX.into()) as u32;
        let habits = self.run_times.entry(user.to_owned()).or_default();
        habits.at = now;
        habits.jobs.insert(0, (small(cores), small(walltime.unwrap_or(0)), small(ran)));
        habits.jobs.truncate(SAMPLES);
        if self.run_times.len() > 2 * MOST_NAMES {
            keep_best(&mut self.run_times, |habits| habits.at);
        }
    }

    /// Notes that `owner` has this many more cores at work from now on, or fewer.
    pub(crate) fn meter(&mut self, owner: &Owner, cores: i64, now: Seconds, half_life: Seconds) {
        self.total.add(cores, now, half_life);
        let names = [Some(&owner.user), Some(&owner.group), owner.account.as_ref()];
        for (meters, name) in self.kinds().into_iter().zip(names) {
            let Some(name) = name else { continue };
            let is_new = !meters.contains_key(&**name);
            meters.entry(name.to_string()).or_default().add(cores, now, half_life);
            // Anyone may make up accounts.
            if is_new && meters.len().is_multiple_of(10 * MOST_NAMES) {
                let mut kept = meters.clone();
                keep_best(&mut kept, |meter| meter.read(now, half_life) as i64);
                meters.retain(|name, meter| meter.cores != 0 || kept.contains_key(name));
            }
        }
    }

    fn kinds(&mut self) -> [&mut Meters; 3] {
        [&mut self.users, &mut self.groups, &mut self.accounts]
    }
}

fn keep_best<T>(map: &mut BTreeMap<String, T>, worth: impl Fn(&T) -> i64) {
    let mut entries: Vec<_> = std::mem::take(map).into_iter().collect();
    entries.retain(|(name, _)| name.len() <= LONGEST_NAME);
    entries.sort_by_cached_key(|(_, entry)| Reverse(worth(entry)));
    map.extend(entries.into_iter().take(MOST_NAMES));
}

impl Scheduler {
    /// The history up to `now`, to be stored: that of the 1,000 most active users, groups and
    /// accounts.
    pub fn history(&self, now: Timestamp) -> History {
        let (now, mut history) = (now.as_second(), self.history.clone());
        let settle = |meter: &mut Meter| {
            let used = meter.read(now, self.settings.half_life).round();
            *meter = Meter { used, at: now, cores: 0 };
        };
        settle(&mut history.total);
        for meters in history.kinds() {
            meters.values_mut().for_each(settle);
            meters.retain(|_, meter| meter.used > 0.0);
            keep_best(meters, |meter| meter.used as i64);
        }
        keep_best(&mut history.run_times, |habits| habits.at);
        history
    }

    /// Takes up a stored history in place of its own.
    pub fn restore(&mut self, history: History, now: Timestamp) {
        self.history = history;
        for run in self.runs.values() {
            if let Some(job) = &run.job {
                let (cores, half_life) = (run.cores_at_work(), self.settings.half_life);
                self.history.meter(&job.owner, cores, now.as_second(), half_life);
            }
        }
        self.waiting.reconsider(None, &self.history);
    }
}
