//! How soon and how fast jobs run. All systems get one node declared as 64 cores and the same scripts.

use std::{
    fs, thread,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use super::{
    CORES,
    cluster::{self, FIRST_COPY},
    hyperqueue,
    sheet::{A_SECOND, MS, Sheet, wait},
    slurm,
    system::{Interface, System},
    tasks,
};
use crate::shell;

const SPREAD_SAMPLES: u32 = 5;
const JOBS: usize = 500;
const ELEMENTS: usize = 1000;
/// With this many, the operator deletes a finished job for each that ends.
const FINISHED_JOBS_KEPT: usize = 20_000;

pub fn measure(sheet: &Sheet, ours: &System) -> Result<()> {
    let (_daemons, slurm) = slurm::start(ours)?;
    latencies(sheet, ours, &slurm);
    tasks::measure(sheet, ours, &slurm);
    arrays(sheet, ours, &slurm);
    separate_jobs(sheet, ours, &slurm)
}

fn latencies(sheet: &Sheet, ours: &System, slurm: &System) {
    sheet.compare(
        "Submit to start, idle",
        MS,
        &[("kube-pbs", &|| spread_starts(ours)), ("Slurm", &|| spread_starts(slurm))],
    );
    let starts = |interface, count| ours.through(interface).start_delays(sheet.size(count));
    sheet.compare(
        "Submit to start, one after another",
        MS,
        &[
            ("socket", &|| starts(Interface::Local, 100)),
            ("manifest", &|| starts(Interface::Manifest, 5)),
        ],
    );
    let refill =
        |system: &System| gaps(system, |_| Some(format!("{}{CORES}", system.cores_option)));
    sheet.compare(
        "Freed cores refilled",
        MS,
        &[("kube-pbs", &|| refill(ours)), ("Slurm", &|| refill(slurm))],
    );
    let chain =
        |system: &System| gaps(system, |last| Some(format!("{}{}", system.after_option, last?)));
    sheet.compare(
        "The next job of a chain started",
        MS,
        &[("kube-pbs", &|| chain(ours)), ("Slurm", &|| chain(slurm))],
    );
}

/// Submissions are spread evenly over a second, so that a scheduler's tick favours nobody.
fn spread_starts(system: &System) -> Result<Vec<f64>> {
    let sample = |position: u32| {
        let phase = Duration::from_secs(1) * position / SPREAD_SAMPLES;
        let past = (SystemTime::UNIX_EPOCH.elapsed()? - phase).subsec_nanos();
        thread::sleep(Duration::from_secs(1) - Duration::new(0, past));
        system.start_delay()
    };
    (0..SPREAD_SAMPLES).map(sample).collect()
}

/// Milliseconds from each job's only command to the next job's, for jobs that can run only one at
/// a time. `option` is given the id of the job before.
fn gaps(system: &System, option: impl Fn(Option<&str>) -> Option<String>) -> Result<Vec<f64>> {
    const LENGTH: usize = 5;
    let place = system
        .workplace("until [ -e $here/go ]; do sleep 0.01; done; date +%s%N >> $here/times")?;
    let mut last = None;
    for _ in 0..LENGTH {
        last = Some(system.submit(&place, option(last.as_deref()).as_deref().as_slice())?);
    }
    fs::write(place.path().join("go"), "")?;
    wait(Duration::from_millis(100), || Ok(place.read("times").lines().count() == LENGTH))?;
    system.await_idle()?;
    let times = place.read("times").lines().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    Ok(times.windows(2).map(|pair| (pair[1] - pair[0]) as f64 / 1e6).collect())
}

fn arrays(sheet: &Sheet, ours: &System, slurm: &System) {
    let array = |system: &System, count: usize, more: &[&str]| {
        let range = format!("1-{count}");
        let options = [&[system.array_option, &range], more].concat();
        system.rate(count, |place| system.submit(place, &options).map(drop))
    };
    // The same work with no batch system at all, on every core.
    let xargs = |count: usize, command: &str| {
        let script = format!("seq {count} | xargs -P $(nproc) -n 1 {command}");
        ours.rate(count, |place| {
            let mut sh = ours.command("sh");
            sh.args(["-c", &script]).current_dir(place.path());
            shell::run(sh.env_clear().env("HOME", &ours.home))
        })
    };
    let count = sheet.size(ELEMENTS);
    sheet.compare(
        &format!("An array of {count}, through a login bash"),
        A_SECOND,
        &[
            ("kube-pbs", &|| array(ours, count, &[])),
            ("Slurm, half as many and with no shell", &|| array(slurm, count / 2, &[])),
            ("xargs", &|| xargs(count, "bash -lc 'exec ./job'")),
        ],
    );
    sheet.compare(
        &format!("An array of {count}, no shell"),
        A_SECOND,
        &[
            ("kube-pbs", &|| array(ours, count, &["--"])),
            ("HyperQueue", &|| hyperqueue::rate(ours, count)),
            ("xargs", &|| xargs(count, "./job")),
        ],
    );
    let count = 10 * count;
    sheet.compare_once(
        &format!("An array of {count}, no shell"),
        A_SECOND,
        &[
            ("kube-pbs", &|| array(ours, count, &["--"])),
            ("HyperQueue", &|| hyperqueue::rate(ours, count)),
        ],
    );
}

fn separate_jobs(sheet: &Sheet, ours: &System, slurm: &System) -> Result<()> {
    let (count, name) = (sheet.size(JOBS), "Separate jobs, submit to end");
    let pruning = format!("{name}, with pruning");
    if !sheet.wants(&pruning) {
        return Ok(());
    }
    let rate =
        |system: &System, count| system.rate(count, |place| system.submit_many(place, count));
    // With no operator, each job is created, given one status and deleted.
    let bare = || {
        cluster::choose_original("Succeeded")?;
        let [create, end, _, delete] =
            cluster::without_operator(|| cluster::bare_writes(2 * count))?;
        Ok(vec![2.0 * count as f64 / (create + end + delete)])
    };
    sheet.compare_once(
        name,
        A_SECOND,
        &[("socket, nothing to prune", &|| rate(ours, count)), ("bare API writes", &bare)],
    );

    // There is a job to copy even if the measure above was left out.
    rate(ours, 1)?;
    cluster::choose_original("Succeeded")?;
    cluster::copy_jobs(FIRST_COPY, sheet.size(FINISHED_JOBS_KEPT), "")?;
    cluster::await_quiet()?;
    sheet.compare(
        &pruning,
        A_SECOND,
        &[
            ("socket", &|| rate(ours, count)),
            ("Slurm", &|| rate(slurm, count)),
            ("manifests, half as many", &|| rate(&ours.through(Interface::Manifest), count / 2)),
        ],
    );
    Ok(())
}
