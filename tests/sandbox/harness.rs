//! A sandbox that stays up while a test runs shell commands in it.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io::{BufRead, BufReader},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_kube-pbs");
const DEADLINE: Duration = Duration::from_secs(120);

const PROCESS_LOGS: &str = "cd $KUBE_PBS_SANDBOX/private; tail -n 15 operator*.log n?.log";
const POD_LOGS: &str = "kubectl get pods,pbs -A -o wide; kubectl logs -n kube-pbs -l app.kubernetes.io/name=kube-pbs --prefix";

/// A script that runs until the test calls [`Sandbox::open_gate`].
pub const UNTIL_GATE: &str = "until [ -e \"$PBS_O_WORKDIR/gate\" ]; do sleep 0.1; done";

pub struct Sandbox {
    process: Child,
    env: BTreeMap<String, String>,
    pub directory: TempDir,
    uid: Option<u32>,
    has_kubelets: bool,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    Ran {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Waits until `probe` succeeds. Its last error says what was seen instead.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let since = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(seen) => assert!(since.elapsed() < DEADLINE, "gave up waiting: {seen}"),
        }
        thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

pub fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim()))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
pub fn await_gone(pid: &str) {
    eventually(|| if is_alive(pid) { Err(format!("{pid} runs")) } else { Ok(()) });
}

impl Sandbox {
    pub fn start() -> Self {
        Self::with_options(&[])
    }

    pub fn with_options(options: &[&str]) -> Self {
        Self::start_with(Command::new(BINARY), options)
    }

    /// `command` leads to the binary, and `options` are for its `sandbox` subcommand.
    pub fn start_with(mut command: Command, options: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
        command.arg("sandbox").args(options).args([
            "--",
            "sh",
            "-c",
            "env -0; printf '\\0'; exec cat",
        ]);
        let mut process = command
            .current_dir(&directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let entries = BufReader::new(process.stdout.as_mut().unwrap())
            .split(0)
            .map(|entry| String::from_utf8(entry.unwrap()).unwrap());
        let env: BTreeMap<_, _> = entries
            .map_while(|entry| {
                entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
            })
            .collect();
        assert!(env.contains_key("KUBE_PBS_SANDBOX"), "the sandbox did not start");
        Self { process, env, directory, uid: None, has_kubelets: options.contains(&"--kubelet") }
    }

    /// Runs all later commands as this user.
    pub fn act_as(&mut self, uid: u32) {
        self.uid = Some(uid);
    }

    pub fn root(&self) -> PathBuf {
        self.env["KUBE_PBS_SANDBOX"].clone().into()
    }

    pub fn shell(&self, script: &str) -> Command {
        // With kubelets, the sandbox has a network of its own.
        let mut command = Command::new(if self.has_kubelets { "nsenter" } else { "sh" });
        if self.has_kubelets {
            command.args(["--net", "--target", &self.process.id().to_string(), "sh"]);
        }
        command.args(["-ec", script]).env_clear().envs(&self.env).current_dir(&self.directory);
        command.env("REPO", env!("CARGO_MANIFEST_DIR"));
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    pub fn attempt(&self, script: &str) -> Ran {
        run(&mut self.shell(script))
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let ran = self.attempt(script);
        assert_eq!(ran.code, 0, "{script}\n{ran:#?}");
        ran.stdout
    }

    /// The output of a script that must succeed as root on a node that has a kubelet.
    #[track_caller]
    pub fn on_node(&self, node: &str, script: &str) -> String {
        let ran = run(self.shell(&format!("on-node {node} \"$SCRIPT\"")).env("SCRIPT", script));
        assert_eq!(ran.code, 0, "{script}\n{ran:#?}");
        ran.stdout
    }

    /// Asserts that a script fails with this code, and with these words on its standard error.
    #[track_caller]
    pub fn refuses(&self, script: &str, code: i32, words: &str) {
        let ran = self.attempt(script);
        assert!(
            ran.code == code && ran.stderr.contains(words),
            "{script}\nwanted {code} and {words:?}\n{ran:#?}"
        );
    }

    /// Waits until a script's output holds `part`, and returns all of it.
    #[track_caller]
    pub fn until(&self, script: &str, part: &str) -> String {
        eventually(|| match self.attempt(script) {
            ran if ran.code == 0 && ran.stdout.contains(part) => Ok(ran.stdout),
            ran => Err(format!("{script}\nwanted {part:?}\n{ran:#?}")),
        })
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.directory.path().join(name), content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap().trim_end().to_owned()
    }

    /// Waits for a job to write a line to this file.
    #[track_caller]
    pub fn await_file(&self, name: &str) -> String {
        eventually(|| match fs::read_to_string(self.directory.path().join(name)) {
            Ok(text) if text.ends_with('\n') => Ok(text.trim_end().to_owned()),
            other => Err(format!("{name}: {other:?}")),
        })
    }

    /// Waits for a job to create this file, or to end before it gets that far.
    #[track_caller]
    pub fn await_file_or_end(&self, name: &str, job: &str) {
        self.until(&format!("test -e {name} || qstat -f {job} | grep 'job_state = C'"), "");
    }

    /// Waits for this file to have at least `count` lines.
    #[track_caller]
    pub fn await_lines(&self, name: &str, count: usize) {
        let path = self.directory.path().join(name);
        eventually(|| match fs::read_to_string(&path).map(|text| text.lines().count()) {
            Ok(lines) if lines >= count => Ok(()),
            seen => Err(format!("{name}: wanted {count} lines, and has {seen:?}")),
        });
    }

    pub fn open_gate(&self) {
        self.write("gate", "");
    }

    /// Submits a script that starts in the test's directory, and returns the job's number.
    #[track_caller]
    pub fn qsub(&self, options: &str, script: &str) -> String {
        self.write("job", script);
        let id = self.sh(&format!("qsub -d . -S /bin/sh {options} job"));
        id.split(['.', '[']).next().unwrap().to_owned()
    }

    /// Waits for a job to be in the state with this letter, and returns its unwrapped `qstat -f`.
    #[track_caller]
    pub fn await_state(&self, job: &str, state: char) -> String {
        self.until(&format!("qstat -f '{job}'"), &format!("job_state = {state}"))
            .replace("\n\t", "")
    }

    /// Writes a manifest to `<name>.json`. The job's working directory is the test's.
    pub fn manifest(&self, name: &str, mut spec: Value) {
        spec.as_object_mut().unwrap().entry("workDir").or_insert(json!(self.directory.path()));
        let job = json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": "PbsJob", "metadata": {"name": name}, "spec": spec});
        self.write(&format!("{name}.json"), job.to_string());
    }

    #[track_caller]
    pub fn apply(&self, name: &str, spec: Value) {
        self.manifest(name, spec);
        self.sh(&format!("kubectl apply -f {name}.json"));
    }

    #[track_caller]
    pub fn patch(&self, object: &str, spec: Value) {
        self.sh(&format!("kubectl patch {object} --type=merge -p '{}'", json!({"spec": spec})));
        let generation =
            self.sh(&format!("kubectl get {object} -o jsonpath={{.metadata.generation}}"));
        self.await_status(object, "observedGeneration", generation.parse::<u64>().unwrap());
    }

    /// Waits for a field of an object's status to have a value, and returns the status.
    #[track_caller]
    pub fn await_status(&self, object: &str, field: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        eventually(|| {
            let ran = self.attempt(&format!("kubectl get {object} -o jsonpath={{.status}}"));
            let status: Value = serde_json::from_str(&ran.stdout).unwrap_or_default();
            if status[field] == value {
                Ok(status)
            } else {
                Err(format!("{object}: wanted {field} {value} in {status:#}"))
            }
        })
    }

    #[track_caller]
    pub fn await_phase(&self, job: &str, phase: &str) -> Value {
        self.await_status(&format!("pbsjob/{job}"), "phase", phase)
    }

    #[track_caller]
    pub fn await_idle(&self) {
        self.until("nodes=$(pbsnodes); echo \"$nodes\" | grep -q 'jobs = ' || echo idle", "idle");
    }

    #[track_caller]
    pub fn await_nodes_up(&self) {
        self.until("down=$(pbsnodes -l down); echo \"down: [$down]\"", "down: []");
    }

    /// Signals one of the sandbox's services: `operator`, `n1`, `kube-apiserver`, ...
    pub fn signal(&self, service: &str, signal: &str) {
        self.sh(&format!("kill -{signal} $(cat $KUBE_PBS_SANDBOX/private/{service}.pid)"));
    }

    /// Kills a service, which stays down until [`Self::bring_back`].
    pub fn take_down(&self, service: &str) {
        let pid = self
            .sh(&format!("cd $KUBE_PBS_SANDBOX/private; touch {service}.down; cat {service}.pid"));
        self.signal(service, "KILL");
        await_gone(&pid);
    }

    pub fn bring_back(&self, service: &str) {
        self.sh(&format!("rm $KUBE_PBS_SANDBOX/private/{service}.down"));
    }

    /// Kills a service, and waits for the sandbox to start it again.
    pub fn restart(&self, service: &str) {
        let read_pid =
            || fs::read_to_string(self.root().join(format!("private/{service}.pid"))).unwrap();
        let old = read_pid();
        self.signal(service, "KILL");
        eventually(|| {
            Some(read_pid())
                .filter(|pid| !pid.is_empty() && *pid != old)
                .ok_or(format!("{service} is not back"))
        });
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!(
                "{}",
                self.attempt(if self.has_kubelets { POD_LOGS } else { PROCESS_LOGS }).stdout
            );
        }
        drop(self.process.stdin.take());
        let status = self.process.wait().unwrap();
        assert!(
            thread::panicking() || status.success() && !self.root().exists(),
            "the sandbox did not clean up"
        );
    }
}
