//! Every page and the metrics, for generated clusters.

use std::{env, fs, path::Path, time::Instant};

use pbs_dashboard::{Address, Snapshot};

use super::generated::{self, SECRET};
use crate::{
    metrics,
    state::{Caller, State},
};

/// What one gRPC message may hold.
const MOST_BYTES: usize = 4 << 20;

fn user(name: &str) -> Caller {
    let uid = if name == "root" { 0 } else { 1000 };
    Caller::Local { node: "login".into(), uid, user: name.into(), group: None }
}

fn snapshot(state: &State, name: &str, address: &str) -> Snapshot {
    let address = address.replace("LAST", &state.jobs.values().count().to_string());
    state.snapshot(&user(name), Address::parse(&address)).unwrap()
}

fn page(state: &State, name: &str, address: &str) -> String {
    snapshot(state, name, address).render().body
}

const PAGES: [(&str, &str); 11] = [
    ("nodes", ""),
    ("temperature", "?by=temperature"),
    ("node", "node?name=n2"),
    ("queues", "queues"),
    ("jobs", "jobs"),
    ("search", "jobs?q=melt+queue:long"),
    ("running-jobs", "jobs?state=running"),
    ("last-jobs", "jobs?page=999999"),
    ("running-job", "job?id=1"),
    ("waiting-job", "job?id=LAST"),
    ("timeline", "timeline"),
];

/// Also the benchmark, and the source of screenshots; see docs/monitoring.md.
#[test]
fn every_page_of_a_large_cluster_fits_in_a_message() {
    let size = |name, usual| env::var(name).map_or(usual, |size| size.parse().unwrap());
    let state = generated::cluster(size("KUBE_PBS_NODES", 5000), size("KUBE_PBS_JOBS", 2000));
    let save = |name: &str, body: &str| {
        env::var_os("KUBE_PBS_PAGES")
            .map(|into| fs::write(Path::new(&into).join(name), body).unwrap())
    };
    for asset in ["style.css", "live.js", "icon.svg"] {
        save(asset, &pbs_dashboard::asset(asset).unwrap().body);
    }
    let report = |name: &str, since: Instant, in_state, bytes: usize| {
        println!(
            "{name:12} {in_state:9.1?} in the state, {:9.1?} in all, {bytes:8} bytes",
            since.elapsed()
        );
    };
    for (name, address) in PAGES {
        let since = Instant::now();
        let snapshot = snapshot(&state, "root", address);
        let (in_state, page) = (since.elapsed(), snapshot.render());
        let bytes = serde_json::to_vec(&page).unwrap().len();
        report(name, since, in_state, bytes);
        assert!(page.status == 200 && bytes < MOST_BYTES / 4, "{name}: {}, {bytes}", page.status);
        save(&format!("{name}.html"), &page.body);
    }
    let since = Instant::now();
    let (census, in_state) = (state.census(), since.elapsed());
    report("metrics", since, in_state, metrics::encode(census).unwrap().len());
}

#[test]
fn a_user_is_shown_no_job_of_anothers_and_nobody_a_script() {
    let state = generated::cluster(20, 300);
    for (name, address) in PAGES {
        assert!(!page(&state, "root", address).contains(SECRET), "{name}");
        let seen = page(&state, "mallory", address).replace("user:alice,", "");
        assert!(!generated::USERS.iter().any(|user| seen.contains(user)), "{name}: {seen}");
        assert!(!seen.contains("-run"), "{name}: {seen}");
    }
    for address in ["node?name=n2", "jobs", "timeline", "job?id=1"] {
        assert!(page(&state, "root", address).contains("-run"), "{address}");
    }
}

#[test]
fn the_pages_of_jobs_list_each_once_newest_first() {
    let state = generated::cluster(20, 120);
    let listed = |number| {
        let page = page(&state, "root", &format!("jobs?page={number}"));
        let links = page.split("job?id=").skip(1);
        links
            .map(|link| link.split(['.', '%']).next().unwrap().parse().unwrap())
            .collect::<Vec<u32>>()
    };
    assert_eq!([1, 2, 3].map(listed).concat(), (1..=120).rev().collect::<Vec<_>>());
    assert_eq!((listed(0), listed(4)), (listed(1), listed(3)));
}

#[test]
fn a_node_shows_whose_each_core_is() {
    let page = page(&generated::cluster(20, 300), "root", "node?name=n2");
    let cores = |class: &str| page.matches(&format!("<li class=\"{class}")).count();
    assert_eq!(["system", "j", "pods", "free"].map(cores), [1, 48, 6, 9]);
    assert!(page.contains("Socket 1 · NUMA node 1"));
}

#[test]
fn the_timeline_and_a_waiting_jobs_page_say_when_it_starts() {
    let state = generated::cluster(20, 300);
    assert_eq!(page(&state, "root", "timeline").matches("<small>starts ").count(), 20);
    assert!(page(&state, "root", "job?id=LAST").contains("Estimated start"));
}

#[test]
fn the_alerts_the_panels_and_the_manual_name_only_metrics_that_exist() {
    let mut state = generated::cluster(100, 300);
    let job = state.jobs.values().find(|job| !job.runs.is_empty()).unwrap();
    let (attempt, run) = job.runs.first_key_value().unwrap();
    let id = pbs_syntax::RunId { job: job.key.uid, attempt: *attempt };
    state.overview.run_launched(job, id, state.instant);
    state.overview.run_ended(job, run, None);
    let metrics = metrics::encode(state.census()).unwrap();
    for file in [
        "charts/kube-pbs/monitoring/alerts.yaml",
        "charts/kube-pbs/monitoring/grafana.json",
        "docs/monitoring.md",
    ] {
        let text = fs::read_to_string(Path::new("..").join(file)).unwrap();
        let words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let names: Vec<_> = words.filter(|word| word.starts_with("kube_pbs_")).collect();
        assert!(!names.is_empty(), "{file}");
        for name in names {
            let forms = [format!("\n{name}{{"), format!("# TYPE {name} ")];
            assert!(forms.iter().any(|form| metrics.contains(form)), "{file}: {name}");
        }
    }
}
