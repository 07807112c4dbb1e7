//! The dashboard in a real browser, with the keyboard alone.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Stdio},
};

use crate::{
    browser::{Browser, request},
    harness::{Sandbox, UNTIL_GATE, assert_has},
};

const LIKE_HTML: &str = r#""><img src=x onerror=alert(1)><b>&amp;"#;
const BACKGROUND: &str = "getComputedStyle(document.body).backgroundColor";

/// `kube-pbs dashboard`, while it runs.
struct Gateway<'a> {
    pbs: &'a Sandbox,
    process: Child,
    url: String,
}

impl<'a> Gateway<'a> {
    fn start(pbs: &'a Sandbox, script: &str) -> Self {
        let mut process = pbs.shell(script).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { pbs, process, url }
    }

    /// Where it listens, and its secret.
    fn parts(&self) -> (&str, &str) {
        self.url.trim_start_matches("http://").trim_end_matches('/').split_once('/').unwrap()
    }

    fn get(&self, page: &str) -> String {
        let (address, secret) = self.parts();
        request(self.pbs, address, &format!("GET /{secret}/{page}"), address)
    }
}

impl Drop for Gateway<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn lets_in_only_those_with_its_address(gateway: &Gateway) {
    let (address, secret) = gateway.parts();
    for (line, host, status) in [
        (format!("GET /{secret}/"), "localhost:8080", "200"),
        ("GET /".to_owned(), address, "403"),
        (format!("GET /{}/", "0".repeat(secret.len())), address, "403"),
        (format!("GET /{secret}/"), "127.0.0.1.example.org", "403"),
        (format!("POST /{secret}/"), address, "405"),
        (format!("GET /{secret}/job?id=999999"), address, "404"),
    ] {
        let response = request(gateway.pbs, address, &line, host);
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{line}\n{response}");
        assert_has(&response, "content-security-policy: default-src 'none'");
        assert!(!response.contains(secret));
    }
}

#[test]
fn a_browser_follows_a_job_named_like_html() {
    let pbs = Sandbox::start();
    // The default policy keeps nodes for a job only once it has waited for long.
    pbs.patch("pbsserver/pbs", serde_json::json!({"policy": {"order": "easy"}}));
    let options =
        format!("-N '{LIKE_HTML}' -l nodes=n2:ppn=3,walltime=1:00:00 -v KEY=hush -F hush");
    let job = pbs.qsub(&options, &format!("# hush\n{UNTIL_GATE}"));
    pbs.await_state(&job, 'R');
    let next = pbs.qsub("-N next -l nodes=2:ppn=4,walltime=10:00", "true");
    let gateway = Gateway::start(&pbs, "exec kube-pbs dashboard");
    lets_in_only_those_with_its_address(&gateway);

    let mut browser = Browser::start();
    browser.open(&gateway.url);
    browser.until("document.querySelectorAll('.map a[class^=h]').length", "2");
    browser.tab_to("[href$=allocation]");
    browser.press("Enter");
    browser.until("[...document.querySelectorAll('.map a')].map(tile => tile.className)", "h0,h6");
    browser.tab_to(".map a");
    browser.press("ArrowRight");
    browser.until("document.querySelector('#pointed').textContent", "n2: 75%");
    browser.press("Enter");
    assert_has(&browser.await_text("Socket 0"), LIKE_HTML);
    assert_eq!(browser.eval("document.querySelectorAll('.cores .j0').length"), "3");

    browser.tab_to("[href$=timeline]");
    browser.press("Enter");
    assert_has(&browser.await_text("cores held by running jobs"), LIKE_HTML);
    browser.until("document.querySelector('.lane:has(rect.reserved)')?.innerText", "next");
    browser.tab_to("[href$=queues]");
    browser.press("Enter");
    browser.await_text("qstop batch");
    browser.open(&format!("{}job?id={next}", gateway.url));
    assert_has(&browser.await_text("Not Running"), "Reserved start");

    browser.tab_to("[href$=jobs]");
    browser.press("Enter");
    browser.await_text("1–2 of 2");
    browser.press("/");
    "><IMG".chars().for_each(|letter| browser.press(&letter.to_string()));
    browser.press("Enter");
    assert_has(&browser.await_text("1–1 of 1"), LIKE_HTML);
    assert_eq!(browser.eval("document.querySelector('[type=search]').value"), "><IMG");
    browser.tab_to("tbody a");
    browser.press("Enter");
    browser.await_text(&format!("qdel {job}.pbs"));
    assert_eq!(browser.eval("document.querySelector('h1').textContent"), LIKE_HTML);
    for page in ["", "jobs", "timeline", "node?name=n2", &format!("job?id={job}")] {
        let page = gateway.get(page);
        assert!(!page.contains("hush") && !page.contains("<img src=x"), "{page}");
    }

    // The open page follows the job, and the focus stays where it was.
    let light = browser.eval(BACKGROUND);
    browser.tab_to("#theme");
    browser.press("Enter");
    assert_ne!(browser.eval(BACKGROUND), light);
    browser.tab_to(".heading a");
    pbs.open_gate();
    browser.await_text("Succeeded, with exit status 0");
    assert_eq!(browser.eval("document.activeElement.matches('.heading a')"), "true");
    assert_eq!(browser.complaints, [""; 0]);
    browser.requested.retain(|address| !address.starts_with(&gateway.url));
    assert_eq!(browser.requested, [""; 0]);
    drop(gateway);
    browser.await_text("Out of date");

    let elsewhere = "KUBE_PBS_SOCKET=$KUBE_PBS_SANDBOX/n2/agent.sock kube-pbs dashboard";
    pbs.refuses(elsewhere, 159, "n2 is not a submit host");
}

/// For a cluster with kubelets. `script` starts the dashboard as one who has only the job `hello`.
pub fn works_through_kubernetes(pbs: &Sandbox, script: &str) {
    let gateway = Gateway::start(pbs, script);
    let jobs = gateway.get("jobs");
    assert!(jobs.contains("hello") && jobs.contains("1–1 of 1"), "{jobs}");
    assert_has(&gateway.get("node?name=n2"), "class=\"system\" title=");
    let path = "/api/v1/namespaces/kube-pbs/services/kube-pbs-operator:tunnel/proxy/metrics";
    let metrics = pbs.until(&format!("kubectl get --raw {path}"), r#"node_load1{node="n2"}"#);
    assert_has(&metrics, r#"kube_pbs_node_fenced{node="n2"} 1"#);
}
