//! The layers that are checked by trying: shared paths, a job that must run, and one that must not.

use std::time::Duration;

use pbs_crds::Reason;
use pbs_syntax::{JobOptions, NodeName};

use super::{
    Finding, Verdict,
    jobs::{Ran, Runner, job, probing, silenced},
    listed,
    probe::{Mark, NO_DIRECTORY, NO_MARK, NOT_ALLOWED, Probe},
    trouble,
};

const MOUNT_IT: &str = "mount the same file system there on every node, or take it out of the \
                        server's sharedPaths, so that output is delivered instead";

fn status(ran: &Ran) -> Option<u8> {
    ran.status.exit_status?.try_into().ok()
}

/// One node writes a file in each path, and all the others must see it.
pub async fn paths(
    runner: &mut Runner,
    nodes: &[NodeName],
    paths: &[String],
    user: Option<&str>,
) -> Verdict {
    let [first, others @ ..] = nodes else { return Ok(Finding::default()) };
    if paths.is_empty() {
        return Ok(Finding::unchecked("the server's sharedPaths name no directory; give --path"));
    } else if others.is_empty() {
        return Ok(Finding::unchecked("only one node was reached"));
    }
    let on = |node: &NodeName, probe| silenced(probing(node.as_str(), &probe), user);
    let (mut shared, mut unchecked) = (Vec::new(), Vec::new());
    for path in paths {
        let mark = Mark {
            directory: path.into(),
            token: runner.token.clone(),
            may_use_home: user.is_some(),
        };
        runner.last_jobs.push(on(first, Probe::Unmark(mark.clone())));
        let written = runner.run_one(on(first, Probe::Mark(mark.clone()))).await?;
        runner.last_jobs.pop_if(|_| status(&written) != Some(0));
        match status(&written) {
            Some(0) => {}
            Some(NO_DIRECTORY) => {
                return trouble(format!("there is no {path} on {first}"), MOUNT_IT);
            }
            Some(NOT_ALLOWED) => {
                let who = user.unwrap_or("a guest");
                unchecked
                    .push(format!("{path}, as {who} may not write there; give --user who may"));
                continue;
            }
            _ if written.was_kept_waiting() => {
                unchecked.push(format!("{path} ({})", written.account()));
                continue;
            }
            _ => {
                let what = format!("cannot write in {path} on {first}: {}", written.account());
                return trouble(what, "mend that");
            }
        }

        let specs = others.iter().map(|node| on(node, Probe::Seek(mark.clone()))).collect();
        let results = runner.run(specs, Duration::ZERO).await?;
        let where_it = |holds: fn(&Ran) -> bool| {
            listed(others.iter().zip(&results).filter(|(_, ran)| holds(ran)).map(|(node, _)| node))
        };
        let blind = where_it(|ran| matches!(status(ran), Some(NO_MARK | NO_DIRECTORY)));
        let is_failure = |ran: &&Ran| status(ran) != Some(0) && !ran.was_kept_waiting();
        if !blind.is_empty() {
            let what = format!("{path} is not shared: what {first} wrote there is not on {blind}");
            return trouble(what, MOUNT_IT);
        } else if let Some((node, ran)) = others.iter().zip(&results).find(|(_, r)| is_failure(r)) {
            return trouble(format!("cannot read {path} on {node}: {}", ran.account()), MOUNT_IT);
        }
        match where_it(Ran::was_kept_waiting) {
            none if none.is_empty() => shared.push(path),
            busy => unchecked.push(format!("{path} on {busy}, where no job could start")),
        }
    }
    let sound = (!shared.is_empty()).then(|| format!("every node sees {}", listed(shared)));
    Ok(Finding { sound, unchecked })
}

/// A script under a login shell, on two nodes if there are two, that starts a task on each.
pub async fn real_job(runner: &mut Runner, nodes: &[NodeName], user: Option<&str>) -> Verdict {
    let hosts: Vec<_> = nodes.iter().take(2).map(NodeName::as_str).collect();
    let script = "#!/bin/sh\nset -e\necho > \"$TMPDIR/scratch\"\n\
                  test \"$(pbsdsh -u echo task | grep -c task)\" -eq \"$PBS_NUM_NODES\"\n";
    let options = JobOptions { script: Some(script.to_owned()), ..JobOptions::default() };
    let spec = job(&hosts.join("+"), options);
    let ran = runner.run_one(if user.is_some() { silenced(spec, user) } else { spec }).await?;
    let about = format!("a script of {} on {}", user.unwrap_or("a guest"), hosts.join(" and "));
    match status(&ran) {
        Some(0) => Ok(Finding::sound(format!("{about} started a task on each node"))),
        _ if ran.was_kept_waiting() => Ok(Finding::unchecked(ran.account())),
        _ => trouble(
            format!("{about} failed: {}", ran.account()),
            "mend that; nodes must reach each other on any TCP port, and login shells must work",
        ),
    }
}

/// It asks for a property, not for many nodes, which a queue's limit might refuse.
pub async fn impossible_job(runner: &mut Runner) -> Verdict {
    let options = JobOptions { command: vec!["true".to_owned()], ..JobOptions::default() };
    let ran = runner.run_one(job(&format!("1:nowhere-{}", runner.token), options)).await?;
    match ran.status.reason {
        Some(Reason::NeverFits) => Ok(Finding::sound("it waits, and says that no node fits it")),
        Some(_) if ran.was_kept_waiting() => Ok(Finding::unchecked(ran.account())),
        _ => trouble(
            format!("a job that no node fits does not wait with a reason: {}", ran.account()),
            "report this as a bug in kube-pbs, with the operator's log",
        ),
    }
}
