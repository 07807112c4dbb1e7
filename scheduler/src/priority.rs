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

    /// The points for `-p`, waiting, size and shortness.
    fn points(&self, line: &Line, member: Member, now: Seconds) -> [f64; 4] {
        let waited = (now - member.eligible_at).clamp(0, self.starvation_time);
        let expansion = 1.0 + waited as f64 / line.estimate.run_time.max(SHORTEST) as f64;
        [
            self.weights.job * f64::from(line.priority),
            self.weights.wait * expansion.log2(),
            self.weights.size * line.width,
            self.weights.short * line.estimate.shortness,
        ]
    }
}

/// What none of an owner's lines is ahead of, unless it is protected or has a promise. It lets a
/// pass leave those lines unread until it knows what fits.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ceiling {
    pub points: f64,
    pub first: Member,
    pub oldest: Seconds,
    pub until: Seconds,
}

impl Scheduler {
    pub(crate) fn renew_ceilings(&mut self, now: Seconds) {
        for (index, lines) in (0..).zip(self.waiting.lines.values_mut()) {
            if lines.ceiling.is_some_and(|ceiling| now <= ceiling.until) {
                continue;
            }
            // Not all at the same time.
            let until = now + 60 + index % 60;
            let each = lines.all.iter().map(|line| Ceiling {
                points: self.settings.points(line, line.head, until).iter().sum(),
                first: line.head,
                oldest: line.head.eligible_at,
                until,
            });
            lines.ceiling = each.reduce(|one, other| Ceiling {
                points: one.points.max(other.points),
                first: one.first.min(other.first),
                oldest: one.oldest.min(other.oldest),
                until,
            });
        }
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

impl Standing {
    /// The priority of a job that has these points of its own.
    pub fn with(self, points: f64) -> f64 {
        self.queue + self.fair_share + points + 0.0
    }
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

    pub fn protected_by_age(&self, standing: Standing, eligible_at: Seconds) -> Seconds {
        (eligible_at + self.settings.starvation_time).max(standing.rationed_until)
    }

    /// From when nothing of its queue's priority may overtake the job.
    pub fn protected_from(&self, standing: Standing, member: Member) -> Seconds {
        let by_age = self.protected_by_age(standing, member.eligible_at);
        self.protections.promises.get(&member.number).map_or(by_age, |due| by_age.min(*due))
    }

    /// The named parts, which add up to the priority.
    pub fn parts(&self, standing: Standing, line: &Line, member: Member) -> Vec<(String, f64)> {
        let (is_protected, starvation) = self.starvation(standing, member);
        let [job, wait, size, short] = self.settings.points(line, member, self.now);
        let usual = [job, wait, size, short, standing.fair_share];
        let usual = ["job", "wait", "size", "short", "fairshare"].into_iter().zip(usual);
        let parts = [("queue", standing.queue)].into_iter().chain(usual.filter(|_| !is_protected));
        // Adding 0 turns -0 into 0.
        parts
            .chain([("starvation", starvation)])
            .map(|(name, points)| (name.into(), points + 0.0))
            .collect()
    }

    pub fn priority(&self, standing: Standing, line: &Line, member: Member) -> f64 {
        match self.starvation(standing, member) {
            (true, points) => standing.queue + points,
            (false, points) => {
                standing.with(self.settings.points(line, member, self.now).iter().sum()) + points
            }
        }
    }

    /// Whether the job is protected, and the points that keep it from starving.
    fn starvation(&self, standing: Standing, member: Member) -> (bool, f64) {
        match self.now - self.protected_from(standing, member) {
            // Protected jobs go strictly by seniority, so that none can lose its place.
            since @ 0.. => (true, self.protection + 1.0 + since as f64 / HOUR as f64),
            // A slightly better job should not undo the emptying of nodes for this one.
            _ if self.protections.promises.contains_key(&member.number) => {
                (false, 2.0 * self.settings.weights.short)
            }
            _ => (false, 0.0),
        }
    }
}
