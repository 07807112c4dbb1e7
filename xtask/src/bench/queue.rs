//! The commands, over a long queue of held jobs.

use std::process::Stdio;

use anyhow::{Result, ensure};

use super::{
    cluster::{self, FIRST_COPY, sh},
    sheet::{A_SECOND, MIB, MS, Sheet, milliseconds, seconds},
    slurm,
    system::{System, Workplace},
};
use crate::shell;

const JOBS: usize = 1000;
const LISTINGS: usize = 3;

pub fn measure(sheet: &Sheet, ours: &System) -> Result<()> {
    let (_daemons, slurm) = slurm::start(ours)?;
    let (place, count) = (ours.workplace("true")?, sheet.size(JOBS));
    // So that a job that is released stays where it is.
    sh("qstop batch")?;
    manifests(sheet, &place, count);
    cluster::await_quiet()?;

    let hold = |system| submissions(system, &place, count.div_ceil(5));
    sheet.compare(
        "qsub calls in a loop",
        A_SECOND,
        &[("socket", &|| hold(ours)), ("sbatch", &|| hold(&slurm))],
    );
    sh("kubectl delete --raw /apis/kube-pbs.io/v1alpha1/namespaces/kube-pbs/pbsjobs > /dev/null")?;
    ours.submit(&place, &[ours.hold_option])?;
    cluster::choose_original("Held")?;

    let mut present = 1;
    for size in [count, 10 * count] {
        cluster::copy_jobs(FIRST_COPY + present, size - present, "")?;
        present = size;
        if ["qstat", "qstat -f"].iter().any(|name| sheet.wants(&format!("{name} over {size} jobs")))
        {
            let missing = size - slurm.sh("squeue --noheader")?.lines().count();
            let job = place.path().join("job");
            slurm
                .sh(&format!("seq {missing} | xargs -P 4 -n 1 sbatch --hold {}", job.display()))?;
        }
        cluster::await_quiet()?;
        listings(sheet, ours, &slurm, size);
        let memory = cluster::memory_of(&cluster::pid_of("operator")?, "VmHWM")?;
        sheet.note(&format!("The operator's peak memory with {size} jobs"), MIB, memory);
    }
    changes(sheet, ours, count)
}

/// Calls a second, one after another.
pub fn submissions(system: &System, place: &Workplace, count: usize) -> Result<Vec<f64>> {
    let submit = |_| system.submit(place, &[system.hold_option]).map(drop);
    Ok(vec![count as f64 / seconds(|| (0..count).try_for_each(submit))?])
}

/// Milliseconds for each of a few runs of a command, which must print at least `lines`.
pub fn listing(system: &System, words: &str, lines: usize) -> Result<Vec<f64>> {
    ensure!(system.sh(words)?.lines().count() >= lines, "{words} printed too little");
    let run = |_| {
        let mut sh = system.command("sh");
        sh.args(["-c", &format!("exec {words}")]).stdout(Stdio::null());
        Ok(seconds(|| shell::output(&mut sh).map(drop))? * 1000.0)
    };
    (0..LISTINGS).map(run).collect()
}

fn listings(sheet: &Sheet, ours: &System, slurm: &System, size: usize) {
    for (own, theirs) in [("qstat", "squeue"), ("qstat -f", "scontrol show job")] {
        sheet.compare(
            &format!("{own} over {size} jobs"),
            MS,
            &[("socket", &|| listing(ours, own, size)), (theirs, &|| listing(slurm, theirs, size))],
        );
    }
    let others = [
        ("qstat -x", 2),
        ("qstat -f -F json", size),
        ("qselect", size),
        ("showq", size),
        ("pbsnodes", 1),
        ("qmgr -c 'print server'", 1),
    ];
    for (words, lines) in others {
        let name = format!("{words} with {size} jobs");
        sheet.compare_once(&name, MS, &[("socket", &|| listing(ours, words, lines))]);
    }
}

/// Each command is given the ids of `count` jobs, and returns when its changes are stored.
fn changes(sheet: &Sheet, ours: &System, count: usize) -> Result<()> {
    let first = std::cell::Cell::new(FIRST_COPY + 1);
    let change = |words: &str| {
        let ids = format!("$(seq -f %.0f {} {})", first.get(), first.get() + count - 1);
        milliseconds(|| ours.sh(&format!("{words} {ids}")).map(drop))
    };
    for words in ["qrls", "qhold", "qalter -l walltime=60"] {
        sheet.compare_once(
            &format!("{words} of {count} jobs"),
            MS,
            &[("socket", &|| change(words))],
        );
    }
    let name = format!("qdel of {count} jobs");
    if sheet.wants(&name) {
        let delete = |_| change("qdel").inspect(|_| first.set(first.get() + count));
        let own = (0..sheet.rounds()).map(delete).collect::<Result<Vec<_>>>()?.concat();
        let write = |_| Ok(cluster::bare_writes(count)?[2] * 1000.0);
        cluster::stop_operator()?;
        let bare = (0..sheet.rounds()).map(write).collect::<Result<_>>()?;
        sheet.print(&name, MS, vec![("socket", own), ("bare status writes", bare)]);
    }
    Ok(())
}

/// With the operator, the time runs until every job has its status.
fn manifests(sheet: &Sheet, place: &Workplace, count: usize) {
    let apply = |is_answered: bool| {
        let mut kubectl = place.manifests(count, true)?;
        let took = milliseconds(|| {
            shell::output(&mut kubectl)?;
            let has_all = |ids: &str| ids.lines().count() == count;
            if is_answered { cluster::until("qselect -s H", has_all) } else { Ok(()) }
        });
        sh(
            "kubectl delete --raw /apis/kube-pbs.io/v1alpha1/namespaces/default/pbsjobs > /dev/null",
        )?;
        took
    };
    sheet.compare_once(
        &format!("kubectl apply of {count} jobs"),
        MS,
        &[
            ("kube-pbs", &|| apply(true)),
            ("the API server alone", &|| cluster::without_operator(|| apply(false))),
        ],
    );
}
