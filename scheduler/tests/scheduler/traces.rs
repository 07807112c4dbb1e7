//! Reading traces, and `easy` against the textbook's algorithm.

use pbs_scheduler::simulate::{Trace, TracedJob, replay};
use pbs_syntax::JobOrder;

use crate::rig::ordered;

const REST: &str = "-1 1 7 3 -1 -1 -1 -1 -1";

#[test]
fn a_trace_is_read_as_people_save_it() {
    let text = format!(
        "\u{feff}; Café\r\n;\tMAXPROCS:  16 (later 32)\r\n\r\n1\t5 0 90.5 4 -1 -1 -1 60 {REST} ; cut\r\n\
         2 6 0 -1 4 -1 -1 4 60 {REST}\r\n3 7 0 9 4 -1 -1 8 -1 {REST}"
    );
    let first =
        TracedJob { submitted: 5, run_time: 60, cores: 4, walltime: Some(60), user: 7, group: 3 };
    let last = TracedJob { submitted: 7, run_time: 9, cores: 8, walltime: None, ..first };
    assert_eq!(
        Trace::read(&text),
        Ok(Trace { cores: Some(16), jobs: vec![first, last], incomplete: 1 })
    );
}

#[test]
fn a_bad_line_is_named() {
    for (line, words) in [
        ("1 2 3".into(), "line 2: it has 3 fields"),
        (format!("1 x 0 9 4 -1 -1 4 60 {REST}"), "line 2: field 2 is \"x\""),
        (format!("1 0 0 NaN 4 -1 -1 4 60 {REST}"), "field 4"),
        (format!("1 0 0 9 4 -1 -1 4 1e30 {REST}"), "field 9"),
    ] {
        let error = Trace::read(&format!(";\n{line}")).unwrap_err().detail;
        assert!(error.contains(words), "{error}");
    }
}

/// EASY backfilling after Mu'alem and Feitelson. Returns the sum of the waits.
fn textbook(jobs: &[TracedJob], cores: u64) -> i64 {
    let (mut queue, mut running, mut waits) = (Vec::new(), Vec::<(i64, TracedJob)>::new(), 0);
    for now in 0..20_000 {
        let before = (running.len(), queue.len());
        running.retain(|(start, job)| start + job.run_time > now);
        queue.extend(jobs.iter().filter(|job| job.submitted == now).copied());
        if before == (running.len(), queue.len()) {
            continue;
        }
        let mut shadow = None;
        queue.retain(|job: &TracedJob| {
            let free_at = |time| {
                let staying =
                    running.iter().filter(|(start, job)| start + job.walltime.unwrap() > time);
                cores - staying.map(|(_, job)| job.cores).sum::<u64>()
            };
            let fits = job.cores <= free_at(now);
            match &mut shadow {
                None if !fits => {
                    let time = (now..).find(|time| free_at(*time) >= job.cores).unwrap();
                    shadow = Some((time, free_at(time) - job.cores));
                    return true;
                }
                Some(_) if !fits => return true,
                Some((time, extra)) if now + job.walltime.unwrap() > *time => {
                    match job.cores <= *extra {
                        true => *extra -= job.cores,
                        false => return true,
                    }
                }
                _ => {}
            }
            running.push((now, *job));
            waits += now - job.submitted;
            false
        });
    }
    assert_eq!(queue, []);
    waits
}

#[test]
fn easy_is_the_textbook_algorithm() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut any = || {
            let (submitted, run_time) = (random.i64(0..2000), random.i64(1..100));
            let walltime = Some(run_time + random.i64(0..200));
            TracedJob {
                submitted,
                run_time,
                cores: random.u64(1..=16),
                walltime,
                user: random.i64(0..5),
                group: 0,
            }
        };
        let trace = Trace { jobs: (0..100).map(|_| any()).collect(), ..Trace::default() };
        let report = replay(&trace, 16, &ordered(JobOrder::Easy)).unwrap();
        assert_eq!(
            (report.mean_wait_s * 100.0).round() as i64,
            textbook(&trace.jobs, 16),
            "seed {seed}"
        );
    }
}
