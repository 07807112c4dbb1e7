//! The sandbox itself, and the demo.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{BINARY, assert_has, await_gone, is_alive, run};

#[test]
fn the_demo_shows_pinned_processes_status_and_output() {
    let line = crate::release::readme_blocks()[0].strip_prefix("cargo run -- ").unwrap();
    let ran = run(Command::new(BINARY).args(line.split('#').next().unwrap().split_whitespace()));
    assert_eq!(ran.code, 0, "{ran:#?}");
    for words in [
        "Hello from job 1.pbs",
        "n1/0-1+n2/0-1",
        "Node file: n1 n1 n2 n2",
        "Cpus_allowed_list",
        "3 squared is 9",
        "Succeeded",
    ] {
        assert_has(&ran.stdout, words);
    }
}

#[test]
fn the_binary_is_static() {
    let ran = run(Command::new("ldd").arg(BINARY));
    assert_has(&(ran.stdout + &ran.stderr), "not a dynamic executable");
}

#[test]
fn it_exits_with_its_commands_status() {
    let script = "helm version --short; pbsnodes | grep -c 'np = 1000'; pbsnodes n3 | grep -o 'declared cores are mapped'; exit 9";
    let ran = run(Command::new(BINARY)
        .args(["sandbox", "--nodes", "3", "--cores", "1000", "--", "sh", "-c", script]));
    assert!(
        ran.code == 9
            && ran.stdout.starts_with('v')
            && ran.stdout.ends_with("\n3\ndeclared cores are mapped"),
        "{ran:#?}"
    );
}

#[test]
fn an_interrupted_sandbox_leaves_nothing_behind() {
    let directory = tempfile::tempdir().unwrap();
    let script = "qsub -z -- sh -c 'echo $$ $PPID > pids; exec sleep 600'; until [ -s pids ]; do sleep 0.1; done\n\
                  echo $KUBE_PBS_SANDBOX $$ $(cat pids; awk 1 $KUBE_PBS_SANDBOX/private/*.pid); exec sleep 600";
    let mut command = Command::new(BINARY);
    let mut sandbox = command
        .args(["sandbox", "--", "sh", "-c", script])
        .current_dir(&directory)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(sandbox.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (root, pids) = line.split_once(' ').unwrap();
    assert_eq!(pids.split(' ').filter(|pid| is_alive(pid)).count(), 8);
    let cgroups =
        fs::read_to_string(format!("/proc/{}/cgroup", pids.split(' ').nth(1).unwrap())).unwrap();

    kill_process(Pid::from_child(&sandbox), Signal::INT).unwrap();
    assert_eq!(sandbox.wait().unwrap().code(), Some(130));
    pids.split(' ').for_each(await_gone);
    assert!(!Path::new(root).exists());
    let name = Path::new(root).file_name().unwrap().display();
    assert_eq!(
        run(Command::new("find").args(["/sys/fs/cgroup", "-name", &format!("{name}*")])).stdout,
        "",
        "{cgroups}"
    );
}

#[test]
fn a_missing_conda_client_gives_one_message_with_the_install_step() {
    let empty = tempfile::tempdir().unwrap();
    let ran = run(Command::new(BINARY)
        .arg("demo")
        .env("PATH", empty.path())
        .env("XDG_CACHE_HOME", empty.path()));
    assert_eq!((ran.code, ran.stderr.lines().count()), (1, 1), "{ran:#?}");
    assert_has(&ran.stderr, "install micromamba");
}
