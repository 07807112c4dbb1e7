//! What must be alike on all nodes: each one's name, the time, and the users.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::SignedDuration;
use pbs_protocol::{JobQuery, NodeView, Selector};
use pbs_syntax::NodeName;

use super::{
    Args, Finding, Trouble, Verdict,
    jobs::{Runner, probing},
    listed,
    probe::{Observations, Probe},
    trouble,
};

/// How many of the nodes after it each node looks up. All by all would be millions of queries.
const NAMES_EACH: usize = 16;
const MOST_USERS: usize = 50;
const TOLERATED_SKEW: SignedDuration = SignedDuration::from_secs(2);

pub struct Survey {
    pub node: NodeName,
    seen: Observations,
    /// The least and the most by which its clock can be ahead of the doctor's.
    lead: (SignedDuration, SignedDuration),
}

/// Runs a job on each node, and says where none could run.
pub async fn survey(
    runner: &mut Runner,
    nodes: &[&NodeView],
    args: &Args,
) -> Result<(Vec<Survey>, Finding), Trouble> {
    let query = JobQuery { selectors: vec![Selector::All], ..JobQuery::default() };
    let (jobs, _) = crate::jobs::list(&runner.server, &query).await?;
    let owners: BTreeSet<_> = jobs.into_iter().map(|job| job.owner).collect();
    let owners = owners.into_iter().filter(|owner| owner != "guest").take(MOST_USERS);
    let users: Vec<_> = args.user.iter().cloned().chain(owners).collect();

    let (free, full): (Vec<&NodeView>, Vec<&NodeView>) =
        nodes.iter().partition(|node| node.status.used < node.status.np);
    let spec = |(position, node): (usize, &&NodeView)| {
        let others = free.iter().cycle().skip(position + 1).take(NAMES_EACH.min(free.len() - 1));
        let hosts = others.map(|other| other.name.to_string()).collect();
        probing(node.name.as_str(), &Probe::Survey { hosts, users: users.clone() })
    };
    let results = runner.run(free.iter().enumerate().map(spec).collect(), Duration::ZERO).await?;

    let mut missed: Vec<_> = full.iter().map(|node| format!("{} (full)", node.name)).collect();
    let (mut surveys, mut failures) = (Vec::new(), Vec::new());
    for (NodeView { name, .. }, ran) in free.into_iter().zip(results) {
        let account = format!("{name} ({})", ran.account());
        match ran.answer::<Observations>() {
            Some(seen) => {
                let (after, before) = ran.between;
                let lead = (seen.time.duration_since(before), seen.time.duration_since(after));
                surveys.push(Survey { node: name.clone(), seen, lead });
            }
            None if ran.was_kept_waiting() => missed.push(account),
            None => failures.push(account),
        }
    }
    if !failures.is_empty() {
        let what = format!("a guest's job failed on {}", listed(failures));
        return trouble(what, "mend that, or give --queue a queue that admits guests");
    } else if surveys.is_empty() {
        let what = format!("no job could start, on {}", listed(missed));
        return trouble(what, "mend that; if the cluster is only busy, try later or raise --wait");
    }
    let mut finding = Finding::sound(format!("one ran on each of {} nodes", surveys.len()));
    finding.unchecked.extend((!missed.is_empty()).then(|| listed(missed)));
    Ok((surveys, finding))
}

pub fn names(surveys: &[Survey]) -> Verdict {
    if surveys.iter().all(|survey| survey.seen.machine == surveys[0].seen.machine) {
        return Ok(Finding::unchecked("the nodes that were reached are all one machine"));
    }
    let faults = surveys.iter().flat_map(|Survey { node, seen, .. }| {
        seen.hosts.iter().filter_map(move |(host, address)| match address {
            None => Some(format!("{node} cannot resolve {host}")),
            Some(own) if own.is_loopback() => Some(format!("{node} takes {host} for {own}")),
            Some(_) => None,
        })
    });
    match listed(faults) {
        none if none.is_empty() => Ok(Finding::sound("the nodes resolve each other's")),
        faults => trouble(faults, "put every node's name in DNS, or in each node's /etc/hosts"),
    }
}

/// A job's start and end are all that bound a clock, so only a skew beyond those bounds is certain.
pub fn clocks(surveys: &[Survey]) -> Verdict {
    let ahead = surveys.iter().max_by_key(|survey| survey.lead.0);
    let behind = surveys.iter().min_by_key(|survey| survey.lead.1);
    let Some((ahead, behind)) = ahead.zip(behind).filter(|_| surveys.len() > 1) else {
        return Ok(Finding::unchecked("only one node was reached"));
    };
    let skew = ahead.lead.0 - behind.lead.1;
    if skew > TOLERATED_SKEW {
        let (early, late, seconds) = (&ahead.node, &behind.node, skew.as_secs());
        let what = format!("{early}'s clock is at least {seconds} seconds ahead of {late}'s");
        return trouble(what, "run chrony or systemd-timesyncd on every node, from one source");
    }
    let bounds = || surveys.iter().flat_map(|survey| [survey.lead.0, survey.lead.1]);
    let widest = bounds().max().unwrap_or_default() - bounds().min().unwrap_or_default();
    Ok(Finding::sound(format!("within {:.1} seconds of each other", widest.as_secs_f64())))
}

/// `required` must exist. Another user whom no node knows is a mistake in some job, and no fault.
pub fn users(surveys: &[Survey], required: &[String]) -> Verdict {
    let mut by_user = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for Survey { node, seen, .. } in surveys {
        for (user, uid) in &seen.uids {
            by_user.entry(user).or_default().entry(*uid).or_default().push(node);
        }
    }
    by_user.retain(|user, uids| required.contains(user) || uids.keys().any(Option::is_some));
    for (user, uids) in &by_user {
        if let Some(nodes) = uids.get(&None) {
            let what = format!("there is no user {user} on {}", listed(nodes));
            return trouble(
                what,
                "create the user there, or mend LDAP or SSSD; getent passwd tells",
            );
        } else if uids.len() > 1 {
            let each = uids
                .iter()
                .map(|(uid, nodes)| format!("{} on {}", uid.unwrap_or_default(), listed(nodes)));
            let what = format!("{user} has uid {}", each.collect::<Vec<_>>().join(" but "));
            return trouble(what, "give the user one uid everywhere, and their files too");
        }
    }
    Ok(match by_user.is_empty() {
        true => Finding::unchecked("nobody has a job; name users with --user"),
        false => Finding::sound(format!("one uid everywhere for {}", listed(by_user.keys()))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(node: &str, lead: (i64, i64), peer: Option<&str>, uid: Option<u32>) -> Survey {
        let seen = Observations {
            machine: node.to_owned(),
            hosts: [("peer".to_owned(), peer.map(|address| address.parse().unwrap()))].into(),
            uids: [("ann".to_owned(), uid), ("typo".to_owned(), None)].into(),
            ..Observations::default()
        };
        let lead = (SignedDuration::from_secs(lead.0), SignedDuration::from_secs(lead.1));
        Survey { node: node.into(), seen, lead }
    }

    fn beside_a_sound_node(other: Survey) -> [Option<String>; 3] {
        let surveys = [survey("n1", (99, 101), Some("10.0.0.2"), Some(1001)), other];
        [names(&surveys), clocks(&surveys), users(&surveys, &[])]
            .map(|verdict| verdict.err().map(|trouble| trouble.what))
    }

    #[test]
    fn a_slow_job_and_the_doctors_own_clock_are_no_skew() {
        let slow = survey("n2", (40, 100), Some("10.0.0.1"), Some(1001));
        assert_eq!(beside_a_sound_node(slow), [None, None, None]);
    }

    #[test]
    fn each_difference_is_named() {
        assert_eq!(
            beside_a_sound_node(survey("n2", (131, 132), None, Some(1002))).map(Option::unwrap),
            [
                "n2 cannot resolve peer",
                "n2's clock is at least 30 seconds ahead of n1's",
                "ann has uid 1001 on n1 but 1002 on n2"
            ]
        );
        assert_eq!(
            beside_a_sound_node(survey("n2", (9, 10), Some("127.0.1.1"), None)).map(Option::unwrap),
            [
                "n2 takes peer for 127.0.1.1",
                "n1's clock is at least 89 seconds ahead of n2's",
                "there is no user ann on n2"
            ]
        );
    }
}
