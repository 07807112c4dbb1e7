//! The sums, worked out by hand, and the formats.

use pbs_crds::Reason;
use pbs_protocol::{Close, Tally, Used};
use pbs_syntax::JobOptions;
use serde_json::{Value, json};

use super::*;

const GB: u64 = 1 << 30;

fn at(second: u64) -> Timestamp {
    Timestamp::from_second(1_709_546_400 + second as i64).unwrap()
}

/// A job that was submitted at second 0, and used half of its cores' time.
pub fn record(number: u64, owner: &str, cores: u64, (start, end): (u64, u64)) -> Record {
    let resources = format!("nodes=1:ppn={cores},walltime=7200").as_str().into();
    Record {
        head: Head {
            number,
            server: "pbs".into(),
            attempt: 1,
            owner: owner.into(),
            group_name: "users".into(),
            submit_host: Some("login1".into()),
            job_name: "sim".into(),
            queue: Some("batch".into()),
            nodes: 1,
            cores,
            requested_walltime: Some(7200),
            created_at: at(0),
            started_at: Some(at(start)),
            exec_host: Some(format!("n1/0-{}", cores - 1)),
            options: JobOptions { resources, ..JobOptions::default() },
            ..Head::default()
        },
        close: Close {
            ended_at: at(end),
            reason: Reason::Completed,
            comment: "exited with status 0".into(),
            exit_status: Some(0),
            requeued: false,
        },
        used: Used {
            walltime: end - start,
            cpu_time: cores * (end - start) / 2,
            peak_memory: GB,
            bytes_read: 3 * GB,
            bytes_written: GB,
        },
        array: None,
        place: None,
    }
}

/// Job 2 is preempted and runs again, job 3 never starts, and of array 4 there is only a summary.
pub fn history() -> Vec<Record> {
    let mut records = vec![
        record(1, "ann", 4, (0, 3600)),
        record(2, "bob", 2, (600, 2400)),
        record(2, "bob", 2, (3600, 7200)),
        record(3, "bob", 8, (0, 50)),
        record(4, "ann", 2, (7200, 9000)),
    ];
    (records[0].head.account, records[0].head.requested_memory) =
        (Some("lab".into()), Some(4 * GB));
    (records[1].close.reason, records[1].close.requeued) = (Reason::Preempted, true);
    records[1].close.comment = "a pod needs the room".into();
    records[2].head.attempt = 2;
    let Record { head, close, used, .. } = &mut records[3];
    (head.attempt, head.started_at, head.exec_host, *used) = (0, None, None, Used::default());
    (close.reason, close.exit_status) = (Reason::Cancelled, None);
    close.comment = "deleted at request of bob@login1".into();
    records[4].array = Some(Tally { succeeded: 3, failed: 0, cancelled: 0 });
    (records[4].used.walltime, records[4].used.cpu_time) = (5400, 10_800);
    records
}

fn summary() -> Summary {
    let mut summary = Summary::by(&[]);
    history().iter().for_each(|record| summary.add(record));
    summary
}

fn written(rows: impl IntoIterator<Item = Row>, is_csv: bool) -> String {
    let mut bytes = Vec::new();
    let mut sheet = Sheet::new(&mut bytes, is_csv);
    rows.into_iter().for_each(|row| sheet.add(&row).unwrap());
    sheet.finish().unwrap();
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_requeued_attempt_adds_its_usage_and_no_job() {
    let rows: Vec<Value> = serde_json::from_str(&written(summary().rows(), false)).unwrap();
    let expected = json!({
        "by": "all", "name": null, "jobs": 6, "failed": 0, "cancelled": 1, "requeues": 1,
        "core_hours": 10.0, "cpu_hours": 6.5, "gpu_hours": 0.0, "cpu_efficiency": 0.65,
        "memory_efficiency": 0.25, "mean_wait": 3600, "mean_cores_per_job": 2.4,
        "peak_concurrent_jobs": 3, "peak_cores": 6, "bytes_read": 12 * GB,
        "bytes_written": 4 * GB, "read_write_ratio": 3.0,
    });
    assert_eq!(rows.last(), Some(&expected));
    // One attempt ends before the next begins.
    assert_eq!((&rows[1]["name"], &rows[1]["peak_concurrent_jobs"]), (&json!("bob"), &json!(1)));
    assert_eq!(written([], false), "[]\n");
}

#[test]
fn formats() {
    let (records, zone) = (history(), TimeZone::UTC);
    let mut lines: Vec<_> = records.iter().flat_map(torque::lines).collect();
    lines.sort();
    let (mut trace, mut swf) = (swf::Trace::default(), Vec::new());
    records.iter().for_each(|record| trace.add(record));
    trace.write(&mut swf).unwrap();
    let texts = [
        summary().show(&zone),
        written(summary().rows(), true),
        written(records.iter().map(row_of), true),
        lines.iter().map(|line| line.show(&zone)).collect(),
        String::from_utf8(swf).unwrap(),
    ];
    insta::assert_snapshot!(texts.join("\n"));
}

#[test]
fn a_users_text_stays_text() {
    for name in ["=1+1", "+1", "-1", "@SUM(A1)", " \t=cmd|' /C calc'!A0", "=a,\"b\";c user=root"] {
        let mut record = record(1, "ann", 1, (0, 1));
        (record.head.job_name, record.close.exit_status) = (name.into(), Some(-11));
        let csv = written([row_of(&record)], true);
        let cells =
            csv::Reader::from_reader(csv.as_bytes()).into_records().next().unwrap().unwrap();
        assert_eq!((&cells[3], &cells[25]), (&*format!("'{name}"), "-11"));

        let end = torque::lines(&record).pop().unwrap().show(&TimeZone::UTC);
        let [_, "E", _, fields] = end.split(';').collect::<Vec<_>>()[..] else { panic!("{end}") };
        let users = fields.split_whitespace().filter(|field| field.starts_with("user="));
        assert_eq!(users.collect::<Vec<_>>(), ["user=ann"]);
    }
}

#[test]
fn times_are_dates_or_ages() {
    assert_eq!(read_time("2024-03-04T10:00:00Z"), Ok(at(0)));
    assert!(read_time("2024-03-05").unwrap() > read_time("2024-03-04 10:00").unwrap());
    assert!(read_time("30d").unwrap() < read_time("12h").unwrap());
    assert!(["", "30", "yesterday", "2024-13-01"].iter().all(|text| read_time(text).is_err()));
}
