//! The largest array, with half its elements failing in no order, which makes its status largest.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    cluster::{self, sh},
    sheet::{A_SECOND, MIB, MS, Sheet, Unit, milliseconds, seconds, wait},
    system::System,
};

const ELEMENTS: usize = 100_000;
/// A multiplicative hash, squared so that its bits follow no step.
const SCRIPT: &str = "echo >> $here/ran; hash=$((PBS_ARRAYID * 40503 % 1000003)); exit $((hash * hash % 1000003 % 2))";

pub fn measure(sheet: &Sheet, ours: &System) -> Result<()> {
    let (place, count) = (ours.workplace(SCRIPT)?, sheet.size(ELEMENTS));
    let range = format!("1-{count}");
    let submit = |options: &[&str]| milliseconds(|| ours.submit(&place, options).map(drop));
    let often = |options: &[&str]| {
        Ok((0..10).map(|_| submit(options)).collect::<Result<Vec<_>>>()?.concat())
    };
    sheet.compare(
        &format!("qsub of an array of {count}"),
        MS,
        &[("the array", &|| often(&["-h", "-t", &range])), ("one job", &|| often(&["-h"]))],
    );
    sh("qdel all")?;

    let name = format!("An array of {count}, half failing");
    if !sheet.wants(&name) {
        return Ok(());
    }
    ours.submit(&place, &["-t", &range, "--"])?;
    let tenth = |tenths| {
        let is_past = || Ok(10 * place.marks() >= tenths * count);
        Ok(count as f64 / 10.0 / seconds(|| wait(Duration::from_millis(20), is_past))?)
    };
    let rates = (1..=10).map(tenth).collect::<Result<Vec<_>>>()?;
    ours.await_idle()?;
    ensure!(place.marks() == count, "{} elements ran instead of {count}", place.marks());
    let (first, last) = (vec![rates[0]], vec![rates[9]]);
    sheet.print(
        &name,
        A_SECOND,
        vec![("first tenth", first), ("last tenth", last), ("each tenth", rates)],
    );

    let stored = sh(
        "kubectl get --raw '/apis/kube-pbs.io/v1alpha1/pbsjobs?fieldSelector=status.phase=Failed'",
    )?;
    sheet.note("Its object at the end", Unit::Cost("KiB"), stored.len() as f64 / 1024.0);
    for (whose, service) in [("operator", "operator"), ("agent", "n1")] {
        let memory = cluster::memory_of(&cluster::pid_of(service)?, "VmHWM")?;
        sheet.note(&format!("The {whose}'s peak memory"), MIB, memory);
    }
    Ok(())
}
