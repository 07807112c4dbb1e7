//! What a cluster uses while its only job sleeps.

use std::{collections::BTreeMap, fs, thread, time::Duration};

use anyhow::Result;

use super::{
    cluster::{cpu_seconds_of, memory_of, sh},
    sheet::{MIB, Sheet, Unit},
    system::System,
};

/// For the statuses that follow the job's start.
const SETTLING: Duration = Duration::from_secs(7);
const WATCHED: Duration = Duration::from_secs(20);

/// The product's processes in these roles. Those of this sandbox share its network.
fn processes(roles: &[&str]) -> Result<Vec<String>> {
    let network = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let is_meant = |pid: &String| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        network(pid) == network("self")
            && words.split('\0').nth(1).is_some_and(|role| roles.contains(&role))
    };
    let names =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(is_meant).collect())
}

/// How many writes the API server has taken, by resource.
fn writes() -> Result<BTreeMap<String, f64>> {
    let mut writes = BTreeMap::new();
    for line in sh("kubectl get --raw /metrics")?.lines() {
        let label = |name: &str| line.split(&format!(",{name}=\"")).nth(1)?.split('"').next();
        if line.starts_with("apiserver_request_total")
            && matches!(label("verb"), Some("POST" | "PUT" | "PATCH" | "APPLY" | "DELETE"))
            && let Some((resource, (_, count))) = label("resource").zip(line.rsplit_once(' '))
        {
            *writes.entry(resource.to_owned()).or_default() += count.parse::<f64>()?;
        }
    }
    Ok(writes)
}

pub fn measure(sheet: &Sheet, ours: &System) -> Result<()> {
    let place = ours.workplace("exec sleep 1000")?;
    ours.submit(&place, &[])?;
    thread::sleep(SETTLING);
    let groups = [
        ("The agent and its supervisors", processes(&["agent", "supervisor", "keeper"])?),
        ("The operator", processes(&["operator"])?),
    ];
    let cpu = |pids: &[String]| pids.iter().map(|pid| cpu_seconds_of(pid)).sum::<Result<f64>>();
    let (written, used) = (writes()?, [cpu(&groups[0].1)?, cpu(&groups[1].1)?]);
    thread::sleep(WATCHED);
    for ((name, pids), before) in groups.iter().zip(used) {
        let share = (cpu(pids)? - before) / WATCHED.as_secs_f64();
        sheet.note(name, Unit::Cost("% of a core"), 100.0 * share);
        // Pages of the binary count once for each process.
        let memory = pids.iter().map(|pid| memory_of(pid, "VmRSS")).sum::<Result<_>>()?;
        sheet.note(&format!("{name}, resident in {} processes", pids.len()), MIB, memory);
    }
    for (resource, count) in writes()? {
        let more = count - written.get(&resource).unwrap_or(&0.0);
        if more > 0.0 {
            sheet.note(&format!("Writes to {resource} in {WATCHED:?}"), Unit::Cost("writes"), more);
        }
    }
    Ok(())
}
