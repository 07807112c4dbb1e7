//! `maui.cfg`: limits, fair share and the weights of priority.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use pbs_crds::attributes;
use pbs_syntax::{
    Duration, Refusal,
    qmgr::Kind,
    torque_files::{Parameter, pairs, read_parameters},
};

use super::{site::Site, standing::Standing};

/// Each attribute is a component's weight, which defaults to 1, times the largest of these
/// factors' weights, times what turns Maui's unit into ours.
const WEIGHTS: [(&str, &str, &[&str], i64); 5] = [
    ("wait_weight", "servweight", &["queuetimeweight"], 60),
    ("job_weight", "servweight", &["userprioweight"], 1),
    ("queue_weight", "credweight", &["classweight"], 1),
    ("size_weight", "resweight", &["procweight"], 1),
    ("fair_share_weight", "fsweight", &["fsuserweight", "fsgroupweight", "fsaccountweight"], 1),
];

/// Parameters that mean something only together.
#[derive(Default)]
struct Priority {
    weights: BTreeMap<String, i64>,
    counts_usage: bool,
    interval: Option<Duration>,
    depth: Option<u32>,
    decay: Option<f64>,
}

pub fn read(site: &mut Site, text: &str, zone: &TimeZone) -> Result<(), Refusal> {
    let (mut priority, mut standing) = (Priority::default(), BTreeMap::<String, Standing>::new());
    for (line, Parameter { name, index, value }) in read_parameters(text)? {
        site.line = line;
        let index = index.unwrap_or_else(|| "0".to_owned());
        let settings = pairs(&value)
            .into_iter()
            .map(|(key, value)| (key.to_ascii_uppercase(), value.unwrap_or_default()));
        match name.as_str() {
            "usercfg" | "groupcfg" | "accountcfg" => settings.for_each(|(key, value)| {
                credential(site, name.trim_end_matches("cfg"), &index, &key, &value)
            }),
            "classcfg" => settings.for_each(|(key, value)| class(site, &index, &key, &value)),
            "srcfg" => standing.entry(index).or_default().add(line, settings),
            // Before SRCFG, each of its attributes was a parameter, such as SRHOSTLIST[0].
            _ if let Some(key) = name.strip_prefix("sr") => standing
                .entry(index)
                .or_default()
                .add(line, [(key.to_ascii_uppercase(), value.replace(' ', ","))]),
            _ => {
                if general(site, &mut priority, &name, &value).is_none() {
                    let index = if index == "0" { String::new() } else { format!("[{index}]") };
                    site.no_equivalent(
                        &format!("{}{index} {value}", name.to_ascii_uppercase()),
                        reason(&name),
                    );
                }
            }
        }
    }
    site.line = 0;
    priority.apply(site);
    standing.into_iter().for_each(|(name, reservation)| reservation.import(site, &name, zone));
    Ok(())
}

/// `None` if the parameter, or this value of it, has no equivalent.
fn general(site: &mut Site, priority: &mut Priority, name: &str, value: &str) -> Option<()> {
    let name = match name {
        "serviceweight" => "servweight",
        "resourceweight" => "resweight",
        name => name,
    };
    match (name, value.to_ascii_uppercase().as_str()) {
        ("backfillpolicy", "NONE") => _ = site.set(Kind::Server, "", "job_order", "fifo"),
        ("backfillpolicy", "FIRSTFIT") => {}
        ("reservationdepth", _) => _ = site.set(Kind::Server, "", "reservation_depth", value),
        ("fspolicy", "NONE" | "[NONE]" | "OFF") => priority.counts_usage = false,
        ("fspolicy", policy) => {
            priority.counts_usage = true;
            ["DEDICATEDPS", "PSDEDICATED", "ON"]
                .contains(&policy.trim_end_matches('%'))
                .then_some(())?
        }
        ("fsinterval", _) => priority.interval = Some(value.parse().ok()?),
        ("fsdepth", _) => priority.depth = Some(value.parse().ok()?),
        ("fsdecay", _) => {
            priority.decay = Some(value.parse().ok().filter(|decay| *decay > 0.0 && *decay <= 1.0)?)
        }
        _ if WEIGHTS
            .iter()
            .any(|(_, component, factors, _)| *component == name || factors.contains(&name)) =>
        {
            priority.weights.insert(name.to_owned(), value.parse::<i32>().ok()?.into());
        }
        _ => return None,
    }
    Some(())
}

fn reason(name: &str) -> &'static str {
    match name {
        "backfillpolicy" => "jobs are backfilled in the order of their priority",
        "fspolicy" => "usage is counted in the core-seconds that jobs hold",
        "xfactorweight" => "short_weight also favours short jobs",
        "qoscfg" | "qosweight" => "use queues for levels of service",
        "nodecfg" => "set properties and np on the nodes",
        "preemptpolicy" => "set preemptible on the queues whose jobs give way",
        "nodeallocationpolicy" => "jobs are packed, to keep whole nodes free",
        _ if name.starts_with("admin") => "set the server's managers and operators",
        _ if ["server", "rm", "log", "stat"].iter().any(|start| name.starts_with(start)) => {
            "the scheduler is a part of the operator"
        }
        _ => "",
    }
}

impl Priority {
    fn apply(&self, site: &mut Site) {
        if self.counts_usage {
            let windows = f64::from(self.depth.unwrap_or(8)) / 2.0;
            // Without decay, usage counts in full until it drops out.
            let intervals = self
                .decay
                .filter(|decay| *decay < 1.0)
                .map_or(windows, |decay| windows.min(0.5f64.ln() / decay.ln()));
            let interval = self.interval.unwrap_or(Duration(12 * 3600));
            site.set(
                Kind::Server,
                "",
                "fair_share_half_life",
                Duration((interval.0 as f64 * intervals).round() as u64),
            );
        }
        if self.weights.is_empty() {
            return;
        }
        // Ours are on another scale, so none of their defaults may stay beside Maui's.
        site.set(Kind::Server, "", "short_weight", 0);
        for (attribute, component, factors, unit) in WEIGHTS {
            let given: Vec<_> = factors
                .iter()
                .filter_map(|factor| self.weights.get(*factor).copied())
                .filter(|weight| *weight != 0)
                .collect();
            let default =
                i64::from(attribute == "wait_weight" && !self.weights.contains_key(factors[0]));
            let factor = given.iter().max().copied().unwrap_or(default);
            let weight = (self.weights.get(component).unwrap_or(&1) * factor).saturating_mul(unit);
            let weight =
                if attribute == "fair_share_weight" && !self.counts_usage { 0 } else { weight };
            site.set(Kind::Server, "", attribute, weight);
            if attribute == "wait_weight" && weight != 0 {
                site.note("QUEUETIMEWEIGHT counts each minute, and wait_weight each doubling of the expansion factor; try it with kube-pbs simulate");
            } else if attribute == "size_weight" && weight != 0 {
                site.note("PROCWEIGHT counts each core, and size_weight each doubling of cores; try it with kube-pbs simulate");
            } else if weight != 0 && given.iter().any(|own| *own != factor) {
                site.note("users, groups and accounts have one fair_share_weight, so the largest is taken");
            }
        }
    }
}

/// Of `MAXJOB=4,8`, the hard limit.
fn limit(site: &mut Site, kind: Kind, object: &str, attribute: &str, value: &str) {
    let hard = value.rsplit(',').next().unwrap_or(value);
    if hard != value {
        site.note(format!("{attribute} has no soft limit, so {value} becomes {hard}"));
    }
    // Where Torque has a limit too, both held.
    let known =
        site.spec(kind, object).map(|spec| attributes::print(kind, spec)).unwrap_or_default();
    let known = known.iter().find(|setting| setting.attribute == attribute);
    match (known.and_then(|setting| setting.value.parse::<u32>().ok()), hard.parse::<u32>()) {
        (Some(known), Ok(new)) if known < new && !attribute.contains("_max_") => {}
        _ => _ = site.set(kind, object, attribute, hard),
    }
}

/// `who` is `user`, `group` or `account`.
fn credential(site: &mut Site, who: &str, name: &str, key: &str, value: &str) {
    let is_default = name.eq_ignore_ascii_case("DEFAULT");
    let attribute = match (key, is_default) {
        ("FSTARGET", false) => {
            let share = value.trim_end_matches(['+', '-']);
            if share != value {
                site.note(format!(
                    "a share is neither a floor nor a ceiling, so {value} becomes {share}"
                ));
            }
            site.set(Kind::Server, "", &format!("{who}_share.{name}"), share);
            return;
        }
        ("MAXJOB", false) => format!("{who}_max_running.{name}"),
        ("MAXPROC", false) => format!("{who}_max_cores.{name}"),
        ("MAXJOB", true) if who != "account" => format!("max_{who}_run"),
        ("MAXPROC", true) if who != "account" => format!("max_{who}_cores"),
        _ => {
            let reason = match key {
                "FSTARGET" => "those without a share of their own divide the rest equally",
                "MAXIJOB" | "MAXJOBQUEUED" => {
                    "max_user_queuable refuses jobs, where this only holds them back"
                }
                _ => "",
            };
            return site.no_equivalent(
                &format!("{}CFG[{name}] {key}={value}", who.to_ascii_uppercase()),
                reason,
            );
        }
    };
    limit(site, Kind::Server, "", &attribute, value);
}

fn class(site: &mut Site, name: &str, key: &str, value: &str) {
    let setting = format!("CLASSCFG[{name}] {key}={value}");
    let queues = match site.spec(Kind::Queue, name).is_ok() {
        true => vec![name.to_owned()],
        false if name.eq_ignore_ascii_case("DEFAULT") => {
            site.all(Kind::Queue).map(|(name, _)| name.clone()).collect()
        }
        false => Vec::new(),
    };
    if queues.is_empty() {
        return site.note(format!(
            "{setting} is left out, since the dump given with --server has no such queue"
        ));
    }
    for queue in &queues {
        let attribute = match key {
            "MAXJOB" => "max_running",
            "MAXPROC" => "resources_available.ncpus",
            "MAXJOBPERUSER" | "MAXJOB[USER]" => "max_user_run",
            "MAXPROCPERUSER" | "MAXPROC[USER]" => "max_user_cores",
            "MAXJOB[GROUP]" => "max_group_run",
            "MAXPROC[GROUP]" => "max_group_cores",
            "PRIORITY" => "Priority",
            "DEFAULT.FEATURES" => "resources_default.neednodes",
            "MAX.WCLIMIT" => "resources_max.walltime",
            _ => {
                site.no_equivalent(&setting, "");
                if key.ends_with("LIST")
                    && ["USER", "GROUP", "ACCOUNT", "QOS"].iter().any(|who| key.contains(who))
                {
                    site.shut(Some(queue), "an access rule could not be imported");
                }
                continue;
            }
        };
        match key.starts_with("MAXJOB") || key.starts_with("MAXPROC") {
            true => limit(site, Kind::Queue, queue, attribute, value),
            false => _ = site.set(Kind::Queue, queue, attribute, value.replace(',', ":")),
        }
    }
}
