//! The policy with its defaults filled in, and the priority that it gives a job.

use std::collections::BTreeMap;

use pbs_syntax::{Allowance, Caps, Duration, JobOrder, Policy, Refusal, Scalar};

use crate::{
    NEVER, Owner, Queue, Scheduler, Seconds,
    history::{Meters, SHORTEST},
    protection::Protections,
    waiting::{Line, Member},
};

const HOUR: Seconds = 3600;
const WEEK: Seconds = 7 * 24 * HOUR;

pub(crate) struct Settings {
    pub order: JobOrder,
    pub depth: usize,
    weights: Weights,
    pub half_life: Seconds,
    pub starvation_time: Seconds,
    pub assumed_walltime: Seconds,
    pub caps: Caps,
    pub users: BTreeMap<String, Allowance>,
    pub groups: BTreeMap<String, Allowance>,
    pub accounts: BTreeMap<String, Allowance>,
}

struct Weights {
    queue: f64,
    job: f64,
    wait: f64,
    size: f64,
    short: f64,
    fair_share: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self::read(&Policy::default(), Caps::default()).0
    }
}

impl Settings {
    pub fn read(policy: &Policy, caps: Caps) -> (Self, Option<Refusal>) {
        let order = policy.order.unwrap_or_default();
        let is_strict = order != JobOrder::Default;
        let unless_strict = |weight| if is_strict { 0.0 } else { weight };
        let weights = Weights {
            queue: policy.queue_weight.map_or(1e6, f64::from),
            job: policy.job_weight.map_or(100.0, f64::from),
            wait: policy.wait_weight.map_or(unless_strict(100.0), f64::from),
            size: policy.size_weight.map_or(unless_strict(-50.0), f64::from),
            short: policy.short_weight.map_or(unless_strict(100.0), f64::from),
            fair_share: policy.fair_share_weight.map_or(unless_strict(10.0), f64::from),
        };
        let mut problem = None;
        let mut time = |name: &str, text: &Option<Scalar>, default| {
            match text.as_ref().map(|text| text.0.parse()) {
                Some(Ok(Duration(seconds))) => return (seconds as Seconds).max(1),
                Some(Err(refusal)) => problem = Some(refusal.within(format!("policy.{name}"))),
                None => {}
            }
            default
        };
        let patience = if is_strict { NEVER } else { 48 * HOUR };
        let settings = Self {
            order,
            depth: policy.reservation_depth.unwrap_or(1) as usize,
            weights,
            half_life: time("fairShareHalfLife", &policy.fair_share_half_life, WEEK),
            starvation_time: time("starvationTime", &policy.starvation_time, patience),
            assumed_walltime: time("assumedWalltime", &policy.assumed_walltime, WEEK),
            caps,
            users: policy.users.clone(),
            groups: policy.groups.clone(),
            accounts: policy.accounts.clone(),
        };
        (settings, problem)
    }
}

/// The parts of a priority that all of an owner's jobs have in common.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Standing {
    queue: f64,
    fair_share: f64,
    /// Before this, none of the user's jobs is protected for its age.
    pub rationed_until: Seconds,
}

/// Gives priorities at one moment.
pub(crate) struct Ranking<'a> {
    settings: &'a Settings,
    protections: &'a Protections,
    now: Seconds,
    total_use: f64,
    /// For users, groups and accounts: the share of one that has none of its own, if they count.
    kinds: [(&'a Meters, &'a BTreeMap<String, Allowance>, Option<f64>); 3],
    /// More than the other parts can add up to, the queue's apart.
    protection: f64,
}

impl<'a> Ranking<'a> {
    pub fn new(scheduler: &'a Scheduler, now: Seconds) -> Self {
        let (settings, history) = (&scheduler.settings, &scheduler.history);
        let kind = |meters: &'a Meters, allowances: &'a BTreeMap<String, Allowance>, always| {
            let shares = allowances.iter().filter_map(|(name, own)| Some((name, own.share?)));
            let (mut given, mut others, mut counts) = (0.0, meters.len(), always);
            for (name, share) in shares {
                (given, counts) = (given + share, true);
                others -= usize::from(meters.contains_key(name));
            }
            (meters, allowances, counts.then(|| (100.0 - given).max(0.0) / others.max(1) as f64))
        };
        let Weights { job, wait, size, short, fair_share, .. } = settings.weights;
        Self {
            settings,
            protections: &scheduler.protections,
            now,
            total_use: history.total.read(now, settings.half_life),
            kinds: [
                kind(&history.users, &settings.users, true),
                kind(&history.groups, &settings.groups, false),
                kind(&history.accounts, &settings.accounts, false),
            ],
            protection: 1024.0 * job
                + 32.0 * wait
                + 50.0 * size.abs()
                + 12.0 * short
                + 300.0 * fair_share,
        }
    }

    pub fn standing(&self, owner: &Owner, queue: &Queue) -> Standing {
        let names = [&*owner.user, &*owner.group, owner.account.as_deref().unwrap_or_default()];
        let mut under_share = 0.0;
        for ((meters, allowances, general), name) in self.kinds.iter().zip(names) {
            let Some(general) = general else { continue };
            let share = allowances.get(name).and_then(|own| own.share).unwrap_or(*general);
            let meter = meters.get(name);
            let used = meter.map_or(0.0, |meter| meter.read(self.now, self.settings.half_life));
            under_share += share - (100.0 * used / self.total_use.max(1.0)).min(100.0);
        }
        let weights = &self.settings.weights;
        Standing {
            queue: weights.queue * f64::from(queue.priority),
            fair_share: weights.fair_share * under_share,
            rationed_until: self.protections.rations.get(&owner.user).copied().unwrap_or(-NEVER),
        }
    }

    /// From when nothing of its queue's priority may overtake the job.
    pub fn protected_from(&self, standing: Standing, member: Member) -> Seconds {
        let by_age =
            (member.eligible_at + self.settings.starvation_time).max(standing.rationed_until);
        self.protections.promises.get(&member.number).map_or(by_age, |due| by_age.min(*due))
    }

    /// The named parts, which add up to the priority.
    pub fn parts(
        &self,
        standing: Standing,
        line: &Line,
        member: Member,
    ) -> [(&'static str, f64); 7] {
        let weights = &self.settings.weights;
        let waited = (self.now - member.eligible_at).clamp(0, self.settings.starvation_time);
        let stretch = 1.0 + waited as f64 / line.estimate.run_time.max(SHORTEST) as f64;
        let (usual, starvation) = match self.now - self.protected_from(standing, member) {
            // Protected jobs go strictly by seniority, so that none can lose its place.
            since @ 0.. => (0.0, self.protection + 1.0 + since as f64 / HOUR as f64),
            // A slightly better job should not undo the emptying of nodes for this one.
            _ if self.protections.promises.contains_key(&member.number) => {
                (1.0, 2.0 * weights.short)
            }
            _ => (1.0, 0.0),
        };
        [
            ("queue", standing.queue),
            ("job", usual * weights.job * f64::from(line.priority)),
            ("wait", usual * weights.wait * stretch.log2()),
            ("size", usual * weights.size * line.width),
            ("short", usual * weights.short * line.estimate.shortness),
            ("fairshare", usual * standing.fair_share),
            ("starvation", starvation),
        ]
    }

    pub fn priority(&self, standing: Standing, line: &Line, member: Member) -> f64 {
        self.parts(standing, line, member).iter().map(|(_, points)| points).sum()
    }
}
