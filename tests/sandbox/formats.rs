//! What the job commands print and how they exit. The layouts themselves have snapshots in `cli/`.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::harness::{BINARY, Ran, Sandbox, UNTIL_GATE, assert_has, run};

fn without_a_server(words: &str) -> Ran {
    run(Command::new(BINARY).args(words.split(' ')).env("KUBE_PBS_SOCKET", "/no/such"))
}

#[test]
fn every_command_has_help_a_version_a_page_and_completions() {
    let share = tempfile::tempdir().unwrap();
    assert_eq!(run(Command::new(BINARY).arg("manuals").arg(share.path())).code, 0);
    let read = |path: &str| fs::read_to_string(share.path().join(path)).expect(path);
    let overview = without_a_server("--help").stdout;
    for name in pbs_protocol::COMMANDS.iter().filter(|name| **name != "kubectl-pbs") {
        assert_has(&overview, &format!("\n  {name} "));
        let (help, version) = (
            without_a_server(&format!("{name} --help")),
            without_a_server(&format!("{name} --version")),
        );
        assert_eq!((help.code, version.code), (0, 0), "{help:?} {version:?}");
        assert_has(&help.stdout, &format!("Usage: {name}"));
        assert_eq!(version.stdout, concat!("Version: ", env!("CARGO_PKG_VERSION")));
        assert_has(&read(&format!("man/man1/{name}.1")), &format!(".TH {name} 1"));
        assert_has(&read(&format!("zsh/site-functions/_{name}")), &format!("#compdef {name}"));
        assert_has(&read(&format!("fish/vendor_completions.d/{name}.fish")), &format!("-c {name}"));
    }
    assert_has(&read("man/man1/qsub.1"), "Earliest start");
    assert_has(&read("man/man1/kube-pbs-logs.1"), "until the job has ended");

    let complete = |name: &str, word: &str| {
        let script = format!(
            ". {name}.bash; COMP_WORDS=({name} {word}); COMP_CWORD=1; \
             $(complete -p {name} | grep -o '_[^ ]*' | head -1) {name} {word} {name}; echo ${{COMPREPLY[@]}}"
        );
        let directory = share.path().join("bash-completion/completions");
        run(Command::new("bash").args(["-c", &script]).current_dir(directory)).stdout
    };
    assert_eq!(complete("qsub", "--d"), "--dry-run");
    assert_eq!(complete("kube-pbs", "showst"), "showstart");
}

#[test]
fn mistakes_exit_as_torques_commands_do() {
    for (words, code, complaint) in [
        ("qstat -a -r", 2, "qstat: conflicting options."),
        ("qstat -Z", 2, "-Z"),
        ("qdel", 2, "Usage: qdel"),
        ("qdel -W soon 1", 2, "at most 3600 seconds, or force"),
        ("qhold -h x 1", 2, "letters from u, o and s"),
        ("qrls x", 1, "qrls: illegally formed job identifier: x"),
        ("qorder 1 x", 1, "qorder: illegally formed job identifier: x"),
        ("qalter 1", 2, "nothing to alter"),
        ("qalter -j x 1", 2, "illegal -j value"),
        ("qalter -a 2500 1", 2, "illegal -a value"),
        ("qsig -s NOPE 1", 167, "qsig: Unknown/illegal signal name"),
        ("qmove @other 1", 2, "name a queue"),
        ("qselect -l walltime=1", 2, "walltime.gt.1:00:00"),
        ("qrerun all", 1, "not confirmed"),
        ("qsub -u someone -- true", 177, "-u someone: a job runs as whoever submits it"),
        ("qrun", 1, "Usage: qrun"),
        ("qrun 1", 2, "qrun: cannot connect to server"),
        ("qselect", 111, "qselect: cannot connect to server"),
        ("showq", 1, "showq: cannot connect to server"),
        ("pbsnodes -Z", 1, "-Z"),
        ("qmgr -Z", 1, "-Z"),
    ] {
        let ran = without_a_server(words);
        assert!(ran.code == code && ran.stderr.contains(complaint), "{words}: {ran:?}");
        assert_eq!(ran.stdout, "", "{words}");
    }
}

#[test]
fn a_caller_may_have_less_patience_with_a_server_that_is_away() {
    let dead_socket = tempfile::NamedTempFile::new().unwrap();
    for words in ["qsub -b 0 -- true", "qdel -b 0 1", "qdel 1"] {
        // Without the option or the variable, `timeout` would end the 30 seconds of retries.
        let mut command = Command::new("timeout");
        command
            .args(["25", BINARY])
            .args(words.split(' '))
            .env("KUBE_PBS_SOCKET", dead_socket.path());
        let ran =
            run(command.env("PBS_CLIENTRETRY", if words.contains("-b") { "99" } else { "0" }));
        assert!(ran.code == 111 && ran.stderr.contains("cannot connect to server"), "{ran:?}");
    }
}

#[test]
fn qstat_and_its_kin_pick_jobs_in_both_dialects() {
    let pbs = Sandbox::start();
    let ids = |command: &str| {
        pbs.sh(&format!("{command} > listed; grep -o '^[0-9][^ ]*' listed | tr '\\n' ' '"))
    };
    pbs.await_state(&pbs.qsub("-N failed", "exit 3"), 'C');
    pbs.patch("pbsserver/pbs", json!({"serverName": "ctrl01"}));
    pbs.await_state(&pbs.qsub("-N busy -l nodes=2:ppn=4,walltime=1:00:00", UNTIL_GATE), 'R');
    pbs.qsub("-N next -l walltime=10:00 -t 1-2", "true");
    pbs.qsub("-N held -h", "true");

    for (command, expected) in [
        ("qstat", "1.pbs 2.ctrl01 3[].ctrl01 4.ctrl01"),
        ("qstat -c -e -t batch@ctrl01", "2.ctrl01 3[1].ctrl01 3[2].ctrl01 4.ctrl01"),
        ("qstat -i", "3[].ctrl01 4.ctrl01"),
        ("qstat -r", "2.ctrl01"),
        ("qstat -H", "1.pbs"),
        ("qstat -J -t", "3[].ctrl01 3[1].ctrl01 3[2].ctrl01"),
        ("qstat -E 4 2", "2.ctrl01 4.ctrl01"),
        ("PBS_DIALECT=openpbs qstat", "2.ctrl01 3[].ctrl01 4.ctrl01"),
        ("PBS_DIALECT=OpenPBS qstat -x", "1.pbs 2.ctrl01 3[].ctrl01 4.ctrl01"),
        ("qselect -s QH -l walltime.lt.1:00:00", "3[].ctrl01"),
        ("qselect -h u", "4.ctrl01"),
    ] {
        assert_eq!(ids(command), expected, "{command}");
    }
    let xml = pbs.attempt("qstat -x 1 99 '3[2]'");
    assert_eq!((xml.code, xml.stdout.matches("<?xml").count()), (153, 2), "{xml:?}");
    assert_has(&xml.stdout, "<job_state>C</job_state>");
    pbs.refuses("PBS_DIALECT=slurm qstat", 2, "use torque or openpbs");

    // The array is expected to start within the hour of the job before it.
    assert_eq!([ids("showq -r"), ids("showq -b")], ["2", "4"]);
    assert_has(&pbs.sh("showq"), "8 of    8 Processors Active (100.00%)");
    assert_has(&pbs.sh("showq"), "Total Jobs: 4   Active Jobs: 1   Idle Jobs: 2   Blocked Jobs: 1");
    let start = pbs.sh("showstart 3 | awk '/Earliest start/ { print $4 }'");
    assert!(("00:00:01"..="01:00:10").contains(&start.as_str()), "{start}");
    assert_has(&pbs.sh("checkjob 3"), "StartPriority: ");
    pbs.refuses("showstart 4", 1, "cannot determine start time for job 4");

    pbs.patch("pbsserver/pbs", json!({"dialect": "openpbs", "keepCompleted": 0}));
    assert_eq!(ids("qstat -x"), "1.pbs 2.ctrl01 3[].ctrl01 4.ctrl01");
    assert_eq!(ids("PBS_DIALECT=torque qstat"), "2.ctrl01 3[].ctrl01 4.ctrl01");
    pbs.refuses("qstat 1", 35, "qstat: 1.pbs Job has finished, use -x or -H");
    pbs.refuses("qstat 99", 153, "qstat: Unknown Job Id 99");
    pbs.refuses("qsub -q nope job", 170, "qsub: Unknown queue");
    let report = pbs.sh("PBS_DIALECT=torque qstat -x -f -F json 1 2");
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["pbs_server"], "ctrl01");
    let failed = &report["Jobs"]["1.pbs"];
    assert_eq!((&failed["job_state"], &failed["Exit_status"]), (&json!("F"), &json!(3)));
    assert_eq!(report["Jobs"]["2.ctrl01"]["exec_vnode"], "(n1:ncpus=4)+(n2:ncpus=4)");
}

#[test]
fn variables_arrive_byte_for_byte_and_dates_are_local() {
    let pbs = Sandbox::start();
    pbs.write(
        "job",
        "#!/bin/bash\n#PBS -v NAMED=directive\ngreet; printf '%s|' \"$NAMED\" \"$LATIN\" \"$INLINE\" \"$ODD\"",
    );
    pbs.write(
        "submit",
        r#"greet() { printf 'a,"b"|'; }; export -f greet
           export NAMED='x,y\z' LATIN=$'caf\xe9\n' ODD=$'\'\t\x01 $(id) '
           qsub -S /bin/bash -u $(id -un) -o out -V -v NAMED -v INLINE=$'\xff=1' job"#,
    );
    pbs.sh("bash submit");
    assert_has(&pbs.await_state("1", 'C'), r"LATIN=caf\xe9\n");
    let expected = b"a,\"b\"|x,y\\z|caf\xe9\n|\xff=1|'\t\x01 $(id) |";
    assert_eq!(fs::read(pbs.directory.path().join("out")).unwrap(), expected);

    let start = || pbs.sh("TZ=UTC0 qstat -f 2 | grep Execution_Time");
    pbs.sh("TZ=JST-9 qsub -a 209901021200 job");
    assert_has(&start(), "Fri Jan  2 03:00:00 2099");
    pbs.sh("mkdir logs; cd logs; TZ=EST5 qalter -a 209901021200.30 -o new.log -p -5 2");
    assert_has(&start(), "Fri Jan  2 17:00:30 2099");
    let full = pbs.await_state("2", 'W');
    assert_has(&full, "/logs/new.log\n    Priority = -5\n");
}
