//! What only root can test. The users exist only in the sandbox's own mount namespace.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::json;
use tempfile::TempDir;

use crate::harness::{BINARY, Sandbox, UNTIL_GATE, assert_has, run};

const ADD_USERS: &str = "
    cd $0; mkdir ann bob; chown 61001 ann; chown 61002 bob
    (cat /etc/passwd; echo ann:x:61001:61001::$0/ann:/bin/bash; echo bob:x:61002:61002::$0/bob:/bin/bash) > passwd
    (cat /etc/group; echo ann:x:61001:; echo bob:x:61002:; echo lab:x:61003:ann) > group
    mount --bind passwd /etc/passwd; mount --bind group /etc/group
    cd - > /dev/null; exec \"$@\"";
const AS_ANN: &str = "setpriv --reuid=61001 --regid=61001 --clear-groups";
const AS_BOB: &str = "setpriv --reuid=61002 --regid=61002 --clear-groups";
/// Runs a command in the sandbox's mount namespace, which all its nodes share.
const INSIDE: &str = "nsenter --mount --target $(cat $KUBE_PBS_SANDBOX/private/n1.pid)";

/// A command that runs its arguments where the users ann and bob exist, and their homes.
fn with_users() -> (Command, TempDir) {
    let homes = tempfile::tempdir().unwrap();
    fs::set_permissions(&homes, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", ADD_USERS]).arg(homes.path());
    (command, homes)
}

/// Their homes, and root's sandbox in which they exist. Bound in this order, the sandbox ends first.
fn start_with_users(options: &[&str]) -> (TempDir, Sandbox) {
    let (mut command, homes) = with_users();
    command.arg(BINARY);
    (homes, Sandbox::start_with(command, options))
}

/// A sandbox with a disk of this size at `path`, seen only from [`INSIDE`]. It can clean up only
/// once the test has unmounted that.
fn with_small_disk(path: &str, size: &str) -> Sandbox {
    let mut command = Command::new("unshare");
    command.args(["--mount", BINARY]);
    let pbs = Sandbox::start_with(command, &[]);
    pbs.sh(&format!("{INSIDE} mount -t tmpfs -o size={size},mode=711 small {path}"));
    pbs
}

#[test]
#[ignore = "needs root"]
fn jobs_run_as_their_user_and_users_are_kept_apart() {
    let (homes, pbs) = start_with_users(&[]);
    fs::write(homes.path().join("ann/.profile"), "export FROM_PROFILE=yes").unwrap();
    pbs.write("job", format!("echo $(id -un) $(id -Gn) $FROM_PROFILE; {UNTIL_GATE}"));
    pbs.sh(&format!("{AS_ANN} qsub -W group_list=lab -v SECRET=hunter2 job"));
    assert_eq!(pbs.await_file("job.o1"), "ann lab ann yes");
    assert_eq!(pbs.sh("stat -c %u job.o1"), "61001");

    assert_eq!(pbs.sh(&format!("{AS_BOB} qstat; {AS_BOB} qdel all")), "");
    for command in ["qdel 1", "qstat -f 1", "kube-pbs logs 1"] {
        pbs.refuses(&format!("{AS_BOB} {command}"), 159, "Unauthorized Request");
    }
    pbs.refuses(
        &format!("script=$(echo $KUBE_PBS_SANDBOX/n1/runs/*/script); {AS_BOB} cat $script"),
        1,
        "Permission denied",
    );
    // Root's epilogues trust the node file.
    pbs.refuses(
        &format!("nodes=$(echo $KUBE_PBS_SANDBOX/n1/runs/*/1.pbs); {AS_ANN} chmod 666 $nodes"),
        1,
        "Operation not permitted",
    );
    pbs.patch("pbsserver/pbs", json!({"queryOtherJobs": true}));
    assert!(!pbs.sh(&format!("{AS_BOB} qstat -f 1")).contains("hunter2"));
    assert_has(&pbs.await_state("1", 'R'), "hunter2");
    pbs.refuses(
        &format!("KUBE_PBS_SOCKET=$KUBE_PBS_SANDBOX/n2/agent.sock {AS_ANN} qsub job"),
        159,
        "spec.submitHosts",
    );

    pbs.sh(&format!("{AS_BOB} qsub -W group_list=lab job"));
    assert_has(&pbs.await_state("2", 'C'), "bob is not in group lab");
    pbs.sh(&format!("ln -s job.o1 link; {AS_BOB} qsub -o link job"));
    assert_has(&pbs.await_state("3", 'C'), "Permission denied");
    assert_eq!(pbs.read("job.o1"), "ann lab ann yes");

    pbs.patch("pbsserver/pbs", json!({"systemUsers": []}));
    pbs.refuses("qsub job", 177, "root is a system account");
    for (name, user, words) in
        [("named", "root", "root is a system account"), ("numbered", "0", "no user 0")]
    {
        pbs.apply(name, json!({"script": "true", "user": user}));
        assert_has(pbs.await_phase(name, "Failed")["comment"].as_str().unwrap(), words);
    }
}

#[test]
#[ignore = "needs root"]
fn a_keyring_is_shared_by_a_jobs_tasks_and_by_no_other_job() {
    let (_homes, pbs) = start_with_users(&["--nodes=1"]);
    // A user sees the session keyrings that it possesses, and no other of root's.
    let show = "awk '/ _ses: / { print $1 }' /proc/keys";
    pbs.write("job", format!("{show}; pbsdsh {show}"));
    let [first, second] = ["first", "second"].map(|name| {
        pbs.sh(&format!("{AS_ANN} qsub -W block=true -o {name} job"));
        let seen = pbs.read(name);
        let [script, task] = seen.lines().collect::<Vec<_>>()[..] else { panic!("{seen}") };
        assert_eq!(script, task);
        seen
    });
    assert_ne!(first, second);
}

#[test]
#[ignore = "needs root"]
fn a_long_jobs_files_outlast_a_cleaner_and_an_outage_of_the_name_service() {
    let (homes, pbs) = start_with_users(&[]);
    pbs.patch("pbsserver/pbs", json!({"sharedPaths": []}));
    pbs.write(
        "job",
        format!("echo precious; cd $PBS_O_WORKDIR; echo $TMPDIR > scratch; {UNTIL_GATE}"),
    );
    pbs.sh(&format!("{AS_ANN} qsub -l nodes=n2 -o out -j oe job"));
    // This is how `systemd-tmpfiles` asks whether it may clean a directory.
    let scratch = pbs.await_file("scratch");
    pbs.refuses(&format!("flock --nonblock --conflict-exit-code 9 {scratch} true"), 9, "");

    let passwd = homes.path().join("passwd");
    let everyone = fs::read_to_string(&passwd).unwrap();
    fs::write(&passwd, everyone.replace("\nann:", "\nnot-ann:")).unwrap();
    // A new agent has no earlier answer to go by.
    pbs.restart("n2");
    pbs.open_gate();
    assert_has(&pbs.await_state("1", 'C'), "not all files were delivered");
    fs::write(&passwd, everyone).unwrap();
    pbs.until("cat out", "precious");
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_users_sandbox_confines_jobs_by_affinity() {
    let (mut command, homes) = with_users();
    // Root's own directories are closed to the user, so the programs are copied out.
    let copy = "for program in $(cat $KUBE_PBS_SANDBOX/private/etcd.pid; echo; cat $KUBE_PBS_SANDBOX/private/kube-apiserver.pid); do\n\
                cp $(readlink /proc/$program/exe) .; done; cp $(which kubectl helm kube-pbs) .; chmod 755 etcd kube* helm";
    assert_eq!(
        run(Command::new(BINARY)
            .args(["sandbox", "--nodes=1", "--", "sh", "-ec", copy])
            .current_dir(&homes))
        .code,
        0
    );
    command.args(AS_ANN.split(' ')).arg(homes.path().join("kube-pbs"));
    command
        .env("PATH", format!("{}:/usr/bin:/bin", homes.path().display()))
        .env("HOME", homes.path().join("ann"));
    let mut pbs = Sandbox::start_with(command, &[]);
    pbs.act_as(61001);

    assert_has(&pbs.sh("kubectl get pbsnodes"), "affinity");
    crate::scheduling::jobs_are_pinned_apart_in(&pbs);
    crate::endings::limits_end_jobs_in(&pbs);
    crate::signals::suspension_holds_in(&pbs);
    crate::restarts::supervisor_is_killed_in(&pbs);
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn under_cgroups_a_job_cannot_widen_its_cpus() {
    let pbs = Sandbox::start();
    assert_has(&pbs.sh("kubectl get pbsnodes"), "cgroup");
    let show = "grep Cpus_allowed_list /proc/$$/status";
    let job = pbs.qsub("", &format!("{show} > before; taskset -pc 0-1023 $$; {show} > after"));
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert_eq!(pbs.read("before"), pbs.read("after"));
    assert_ne!(pbs.read("after"), pbs.sh(show));
}

/// Two devices that any machine has stand in for GPUs.
pub fn other_gpus_are_denied_on(pbs: &Sandbox, node: &str) {
    let template = json!({"name": "gpus", "mode": "dedicated", "gpus": [{"device": "/dev/full"}, {"device": "/dev/random"}]});
    pbs.patch("pbsserver/pbs", json!({"nodeTemplates": [template]}));
    let script = "for device in full random zero; do head -c 1 /dev/$device > /dev/null 2>&1 && echo $device; done | xargs";
    for (gpus, open) in [(2, "full random zero"), (1, "full zero"), (0, "zero")] {
        let name = format!("gpus-{gpus}");
        let nodes = if gpus == 0 { node.to_owned() } else { format!("{node}:gpus={gpus}") };
        pbs.apply(&name, json!({"resources": {"nodes": nodes}, "workDir": null, "script": script}));
        pbs.await_phase(&name, "Succeeded");
        assert_eq!(pbs.sh(&format!("kube-pbs logs {name}")), open);
    }
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn under_cgroups_a_job_can_open_only_its_own_gpus() {
    other_gpus_are_denied_on(&Sandbox::start(), "n1");
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn under_cgroups_a_fork_bomb_harms_only_its_own_job() {
    let pbs = Sandbox::start();
    let neighbour =
        pbs.qsub("-l nodes=n1", &format!("{UNTIL_GATE}; seq 50 | xargs -P 50 -n 1 true"));
    // It stops by itself at 1,023 processes, so the machine is safe even if the limit fails.
    let bomb = "#!/bin/bash\necho $(grep :pids: /proc/self/cgroup | cut -d: -f3) > cgroup; until [ -e fuse ]; do sleep 0.1; done
                f() { trap '' TERM; [ $1 = 0 ] || { f $(($1 - 1)) & f $(($1 - 1)) & }; read < never; }; mkfifo never; f 9";
    let bomb = pbs.qsub("-N bomb -l nodes=n1,mem=500mb -K 1", bomb);
    let cgroup = format!("/sys/fs/cgroup/pids{}", pbs.await_file("cgroup"));
    let number = |file: &str| pbs.sh(&format!("cat {file}")).parse::<u64>().unwrap();
    assert!(number(&format!("{cgroup}/pids.max")) <= number("/proc/sys/kernel/pid_max") / 4);
    assert!(number(&format!("{cgroup}/../pids.max")) < number("/proc/sys/kernel/pid_max"));
    pbs.sh(&format!("echo 100 > {cgroup}/pids.max; touch fuse"));
    pbs.until(&format!("grep -qx 'max 0' {cgroup}/pids.events || echo refused"), "refused");

    pbs.open_gate();
    assert_has(&pbs.await_state(&neighbour, 'C'), "exit_status = 0");
    assert!(number(&format!("{cgroup}/pids.current")) <= 100);
    pbs.sh(&format!("qdel {bomb}"));
    assert_has(&pbs.await_state(&bomb, 'C'), "it was refused more processes on n1");
    assert_eq!(number(&format!("{cgroup}/pids.current")), 0);
    let next = pbs.await_state(&pbs.qsub("-l nodes=n1:ppn=4", "true"), 'C');
    assert!(next.contains("exit_status = 0") && !next.contains("refused"), "{next}");
}

#[test]
#[ignore = "needs root"]
fn endless_output_ends_its_job_before_the_nodes_disk_is_full() {
    let disk = "$KUBE_PBS_SANDBOX/n1/output";
    let pbs = with_small_disk(disk, "100m");
    let spec =
        |script: &str| json!({"script": script, "workDir": null, "resources": {"nodes": "n1"}});
    let gate = pbs.directory.path().join("gate");
    pbs.apply(
        "modest",
        spec(&format!("until [ -e {} ]; do echo on; sleep 0.1; done; echo last", gate.display())),
    );
    // At a pace that suits so small a disk.
    pbs.apply("endless", spec("while :; do head -c 1000000 /dev/zero; sleep 0.1; done"));
    let status = pbs.await_phase("endless", "Failed");
    let free = pbs.sh(&format!("{INSIDE} df -m --output=avail {disk} | tail -1"));
    pbs.open_gate();
    pbs.await_phase("modest", "Succeeded");
    let said = pbs.sh("kube-pbs logs modest");
    pbs.sh(&format!("{INSIDE} umount {disk}"));
    assert_has(status["comment"].as_str().unwrap(), "was about to fill the disk of n1");
    assert!(free.trim().parse::<u32>().unwrap() > 20, "{free}");
    assert!(said.ends_with("on\nlast"), "{said}");
}

#[test]
#[ignore = "needs root"]
fn a_node_that_has_prepared_starts_though_its_disk_fills() {
    let disk = "$KUBE_PBS_SANDBOX/n2/runs";
    let pbs = with_small_disk(disk, "1m");
    let here = pbs.directory.path().display();
    pbs.write("wait", format!("#!/bin/sh\nuntil [ -e {here}/gate ]; do sleep 0.1; done\n"));
    pbs.sh("chmod 700 wait");
    let job = pbs.qsub(&format!("-l nodes=n1+n2,prologue={here}/wait"), "pbsdsh -u true");
    pbs.until(&format!("{INSIDE} find {disk} -name peers -size +0"), "peers");
    pbs.refuses(&format!("{INSIDE} cp /dev/zero {disk}/filler"), 1, "filler");
    pbs.open_gate();
    let shown = pbs.await_state(&job, 'C');
    pbs.sh(&format!("{INSIDE} umount --lazy {disk}"));
    assert_has(&shown, "exit_status = 0");
    assert_has(&shown, "start_count = 1");
}
