//! Headless Chromium, driven over its debugging pipe.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
};

use pbs_sandbox::Unpacked;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Sandbox, eventually};

const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --no-first-run \
    --disable-dev-shm-usage --disable-background-networking --disable-component-update \
    --disable-sync --disable-quic --no-proxy-server --window-size=1360,900";

/// The whole response to a request that no browser would make.
pub fn request(pbs: &Sandbox, address: &str, method_and_path: &str, host: &str) -> String {
    // From a shell, since the sandbox may have a network of its own.
    let talk = format!("exec 3<> /dev/tcp/{}; cat >&3; cat <&3", address.replace(':', "/"));
    let head = format!("{method_and_path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    pbs.sh(&format!("printf %s '{head}' | bash -ec '{talk}'"))
}

pub struct Browser {
    process: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    calls: u64,
    /// Every address that a page has asked for.
    pub requested: Vec<String>,
    /// Exceptions, dialogs, and whatever the browser has logged, such as a breach of the policy.
    pub complaints: Vec<String>,
    profile: TempDir,
}

/// Debian's, with fonts, for a machine that has no Chromium.
fn unpacked(command: &mut Command, profile: &Path) {
    let unpacked = Unpacked::get("chromium", &["chromium", "fonts-inter", "fonts-dejavu-core"]);
    let (unpacked, fonts) = (unpacked.unwrap(), profile.join("fonts.conf"));
    let (root, cache) = (unpacked.0.display(), profile.display());
    let places = format!("<dir>{root}/usr/share/fonts</dir><cachedir>{cache}</cachedir>");
    fs::write(&fonts, format!("<fontconfig>{places}</fontconfig>")).unwrap();
    let [_, (variable, libraries)] = unpacked.environment();
    // PulseAudio keeps a library of its own below each directory of libraries.
    let more = libraries.split(':').map(|path| format!("{path}:{path}/pulseaudio"));
    command.env(variable, more.collect::<Vec<_>>().join(":")).env("FONTCONFIG_FILE", fonts);
    command.arg(unpacked.0.join("usr/lib/chromium/chromium"));
}

impl Browser {
    pub fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 3<&0 4>&1 < /dev/null > "$HOME/log" 2>&1"#, "sh"]);
        match which::which("chromium") {
            Ok(program) => _ = command.arg(program),
            Err(_) => unpacked(&mut command, profile.path()),
        }
        // Its own sandbox does not work for root.
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.args(FLAGS.split(' ')).arg(format!("--user-data-dir={}", profile.path().display()));
        command.env("HOME", profile.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut browser = Self {
            answers: BufReader::new(process.stdout.take().unwrap()),
            process,
            session: None,
            calls: 0,
            requested: Vec::new(),
            complaints: Vec::new(),
            profile,
        };
        let mut target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        target["flatten"] = true.into();
        browser.session = Some(browser.call("Target.attachToTarget", target)["sessionId"].take());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    /// Returns null if the call failed, as one does that a navigation cuts short.
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        self.session.iter().for_each(|session| call["sessionId"] = session.clone());
        self.process.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).unwrap();
            let log = || fs::read_to_string(self.profile.path().join("log")).unwrap();
            assert!(bytes.pop().is_some(), "Chromium has ended:\n{}", log());
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            let params = &message["params"];
            match message["method"].as_str().unwrap_or_default() {
                _ if message["id"] == call["id"] => return message["result"].take(),
                "Network.requestWillBeSent" => {
                    self.requested.push(params["request"]["url"].as_str().unwrap().to_owned())
                }
                "Page.javascriptDialogOpening" => panic!("a script has run: {params}"),
                "Log.entryAdded" | "Runtime.exceptionThrown" => {
                    self.complaints.push(params.to_string())
                }
                _ => {}
            }
        }
    }

    /// The value of a JavaScript expression, as text.
    pub fn eval(&mut self, expression: &str) -> String {
        let params = json!({"expression": format!("String({expression})")});
        let answer = self.call("Runtime.evaluate", params);
        answer["result"]["value"].as_str().map_or_else(|| answer.to_string(), str::to_owned)
    }

    /// Waits until the expression's value holds `part`, on a page that has loaded.
    #[track_caller]
    pub fn until(&mut self, expression: &str, part: &str) -> String {
        let expression = format!("document.readyState == 'complete' ? {expression} : ''");
        eventually(|| match self.eval(&expression) {
            value if value.contains(part) => Ok(value),
            value => Err(format!("{expression}\nwanted {part:?} in:\n{value}")),
        })
    }

    /// Waits for the page to show `part`, and returns all that it shows.
    #[track_caller]
    pub fn await_text(&mut self, part: &str) -> String {
        self.until("document.body.innerText", part)
    }

    pub fn open(&mut self, address: &str) {
        self.call("Page.navigate", json!({"url": address}));
        self.until("location.href", address);
    }

    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            _ => (0, if key.len() == 1 { key } else { "" }),
        };
        for (kind, text) in [("keyDown", text), ("keyUp", "")] {
            let event =
                json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    /// Presses Tab until the focus is on what the selector matches.
    #[track_caller]
    pub fn tab_to(&mut self, selector: &str) {
        let is_there = format!("document.activeElement.matches({})", json!(selector));
        let mut step = |_| {
            self.press("Tab");
            self.eval(&is_there) == "true"
        };
        assert!((0..80).any(&mut step), "Tab does not reach {selector}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends, and its children with it, when the pipe is closed.
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}
