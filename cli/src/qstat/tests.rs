//! The layouts, to the column. Trailing blanks are part of them.

use clap::Parser;
use pbs_crds::Dialect::{self, OpenPbs, Torque};
use pbs_protocol::{JobView, QueueView, Selector};
use proptest::{prelude::*, test_runner::RngSeed};
use quick_xml::{Reader, events::Event};
use serde_json::{Value, from_value, json};

use super::{Args, Found, Page, selection::Shown};
use crate::{dialect::Site, samples};

fn args(options: &str) -> Args {
    Args::parse_from(format!("qstat {options}").split_whitespace())
}

fn queues() -> Vec<QueueView> {
    let views = json!([
        {"name": "batch", "spec": {"resourcesMax": {"walltime": "24:00:00"}}, "jobs": {"running": 2, "queued": 1}},
        {
            "name": "debug", "jobs": {"waiting": 3, "completed": 4},
            "spec": {"enabled": false, "started": false, "maxRunning": 4, "resourcesMax": {"mem": "8gb", "walltime": 1800, "nodect": 2}},
        },
        {"name": "entry", "spec": {"queueType": "route", "routeDestinations": ["debug", "batch"]}, "jobs": {}},
    ]);
    from_value(views).unwrap()
}

fn output(dialect: Dialect, options: &str, jobs: &[JobView]) -> String {
    let site = Site::new(samples::server(), Some(dialect));
    let page = Page { args: args(options), site, now: samples::now().into() };
    page.args.check().unwrap();
    let mut text = Vec::new();
    match &page.args {
        Args { server: true, .. } => page.write_server(&mut text),
        Args { limits: true, .. } | Args { queues: true, .. } => {
            page.write_queues(&mut text, &queues())
        }
        _ => {
            let jobs = jobs.iter().map(|job| Shown::new(job, page.job(job))).collect();
            let found = Found { selectors: vec![Selector::All], jobs, refusals: Vec::new() };
            page.write_jobs(&mut text, &found)
        }
    }
    .unwrap();
    String::from_utf8(text).unwrap()
}

fn transcript(dialect: Dialect, calls: &[&str], jobs: &[JobView]) -> String {
    let call = |options: &&str| format!("$ qstat {options}\n{}", output(dialect, options, jobs));
    calls.iter().map(call).collect::<String>() + "$"
}

#[test]
fn torque_tables() {
    let calls = ["", "-a", "-n", "-n -1", "-s -G", "-R -M"];
    insta::assert_snapshot!(transcript(Torque, &calls, &samples::jobs()));
}

#[test]
fn openpbs_tables() {
    let calls = ["", "-w", "-p", "-n", "-a -w", "-T"];
    insta::assert_snapshot!(transcript(OpenPbs, &calls, &samples::jobs()));
}

#[test]
fn torque_attributes() {
    let jobs = samples::jobs();
    let others = transcript(Torque, &["-f -1", "-x", "-f -C"], &jobs[..1]);
    insta::assert_snapshot!(transcript(Torque, &["-f"], &jobs) + "\n" + &others);
}

#[test]
fn openpbs_attributes() {
    let jobs = samples::jobs();
    let others = transcript(OpenPbs, &["-f -F json", "-f -F dsv -D ,"], &jobs[..1]);
    insta::assert_snapshot!(transcript(OpenPbs, &["-f"], &jobs) + "\n" + &others);
}

#[test]
fn queues_and_the_server() {
    let torque = transcript(Torque, &["-q", "-q -M", "-Q", "-Q -f", "-B", "-B -f"], &[]);
    let openpbs = transcript(OpenPbs, &["-Q", "-B", "-Q -f -F json", "-B -f -F dsv"], &[]);
    insta::assert_snapshot!(torque + "\n" + &openpbs);
}

#[test]
fn no_jobs_give_no_header_but_a_whole_document() {
    assert_eq!(["", "-a", "-f"].map(|options| output(Torque, options, &[])), ["", "", ""]);
    assert_eq!(output(Torque, "-x", &[]), "<?xml version=\"1.0\"?>\n<Data></Data>\n");
    let report: Value = serde_json::from_str(&output(OpenPbs, "-F json", &[])).unwrap();
    assert_eq!(report["Jobs"], json!({}));
}

#[test]
fn a_long_list_of_hosts_is_broken_between_them() {
    let hosts =
        Vec::from_iter((0..30).map(|node| format!("n{node:02}.lab.example/0-31"))).join("+");
    let mut job = samples::jobs().remove(0);
    job.status.exec_host = Some(hosts.clone());
    let text = output(Torque, "-n", &[job]);
    let lines: Vec<_> = text.lines().skip(6).collect();
    assert!(lines.iter().all(|line| line.len() < 77 && line.ends_with("/0-31")), "{text}");
    assert_eq!(lines.concat().replace("   ", ""), hosts);
}

#[test]
fn an_output_path_is_shown_without_a_look_at_it() {
    for (given, shown) in [("/dev", "/dev"), ("/dev/", "/dev/sim.o101")] {
        let mut job = samples::jobs().remove(0);
        job.options.output_path = Some(given.to_owned());
        let text = output(Torque, "-f -1", &[job]);
        assert!(text.contains(&format!("Output_Path = login1:{shown}\n")), "{text}");
    }
}

#[test]
fn options_that_exclude_one_another_are_refused() {
    for options in
        ["-a -r", "-i -q", "-a -f", "-Q -B", "-Q -x", "-1", "-C", "--xml -w", "-F json -D ,"]
    {
        assert!(args(options).check().is_err(), "{options}");
    }
    for options in ["-an1", "-f -u bob", "-x -f -F json", "-Bf", "-rn", "-q -G", "-f -1 -t"] {
        assert_eq!(args(options).check(), Ok(()), "{options}");
    }
}

fn element_names(document: &str) -> Vec<String> {
    let (mut reader, mut names) = (Reader::from_str(document), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Start(tag) => names.push(format!("{:?}", tag.name())),
            Event::Eof => return names,
            _ => {}
        }
    }
}

fn job_full_of(text: &str) -> [JobView; 1] {
    let mut job = samples::jobs().remove(0);
    job.options.job_name = Some(text.to_owned());
    job.options.output_path = Some(format!("/{text}"));
    job.options.env.insert("TEXT".to_owned(), text.into());
    job.options.resources.set(&format!("x{}", text.replace(char::is_control, "")), text);
    job.status.comment = Some(text.to_owned());
    [job]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn users_text_stays_text(text in r#"a([<>&"',|\\ =.\x01\x1b\t\r\n\u{ffff}é]|</Job>|\]\]>|\nJob Id: 1|b{1,40}){0,12}"#) {
        let (jobs, plain) = (job_full_of(&text), job_full_of("a"));

        let report: Value = serde_json::from_str(&output(OpenPbs, "-F json", &jobs)).unwrap();
        prop_assert_eq!(&report["Jobs"]["101.srv"]["Job_Name"], &text);
        prop_assert_eq!(&report["Jobs"]["101.srv"]["Variable_List"]["TEXT"], &text);

        let xml = output(Torque, "-x", &jobs);
        prop_assert_eq!(element_names(&xml).len(), element_names(&output(Torque, "-x", &plain)).len());
        let is_forbidden = |c: char| c < ' ' || c == '\u{ffff}';
        prop_assert!(!xml.replacen('\n', "", 2).contains(is_forbidden));

        let unwrapped = output(Torque, "-f", &jobs).replace("\n\t", "");
        prop_assert_eq!(&unwrapped, &output(Torque, "-f -1", &jobs));
        prop_assert_eq!(unwrapped.lines().count(), output(Torque, "-f -1", &plain).lines().count());
        prop_assert_eq!(output(OpenPbs, "-F dsv", &jobs).lines().count(), 1);
        for dialect in [Torque, OpenPbs] {
            let table = output(dialect, "", &jobs);
            prop_assert_eq!(table.lines().skip(2).flat_map(str::split_whitespace).count(), 6);
        }
    }
}
