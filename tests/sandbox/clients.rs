//! What Nextflow and Open OnDemand run, with the answers read as they read them. The tools that
//! can be installed are run for real by `cargo xtask test-clients`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{Sandbox, UNTIL_GATE, assert_has, eventually};

/// One of Nextflow's two executors.
struct Nextflow<'a> {
    pbs: &'a Sandbox,
    resources: &'a str,
    /// The directive for an array, and the variable with the index.
    array: (&'a str, &'a str),
    poll: &'a str,
    /// The state of a job that has ended, if it is listed at all.
    ended: Option<&'a str>,
}

impl Nextflow<'_> {
    fn submit(&self, task: &str, directives: &str, body: &str) -> String {
        let directory = self.pbs.directory.path().join(task);
        let (directory, resources) = (directory.display(), self.resources);
        self.pbs.sh(&format!("mkdir {task}"));
        self.pbs.write(
            &format!("{task}/.command.run"),
            format!(
                "#!/bin/bash\n#PBS -N nf-{task}\n#PBS -o {directory}/.command.log\n#PBS -j oe\n\
                 #PBS -q batch\n#PBS -l walltime=00:10:00\n#PBS -P lab\n{resources}\n{directives}\n\
                 cd {directory}\ntrap 'echo $? > .exitcode' EXIT\ntrap 'exit 143' TERM\n{body}\n"
            ),
        );
        let reply = self.pbs.sh(&format!("cd {task}; qsub -N nf-{task} .command.run 2>&1"));
        assert_eq!(reply.lines().count(), 1, "{reply}");
        reply
    }

    fn states(&self) -> BTreeMap<String, String> {
        let kept = self.pbs.sh(&format!(
            "bash -c 'set -o pipefail; {} | {{ grep -E \"(Job Id:|job_state =)\" || true; }}'",
            self.poll
        ));
        let (mut states, mut id) = (BTreeMap::new(), "");
        for line in kept.lines() {
            match line.split_once("job_state =") {
                Some((_, state)) => _ = states.insert(id.to_owned(), state.trim().to_owned()),
                None => id = line.strip_prefix("Job Id:").unwrap().trim(),
            }
        }
        states
    }

    #[track_caller]
    fn await_state(&self, id: &str, state: Option<&str>) {
        eventually(|| match self.states() {
            states if states.get(id).map(String::as_str) == state => Ok(()),
            states => Err(format!("{id} is not {state:?} in {states:?}")),
        });
    }

    fn run_pipeline(&self, name: &str) {
        let task = |step: &str| format!("{name}_{step}");
        let exit_code = |step| self.pbs.await_file(&format!("{}/.exitcode", task(step)));
        let good = self.submit(&task("good"), "", &format!("echo out; echo err >&2; {UNTIL_GATE}"));
        let failing = self.submit(&task("fails"), "", "exit 3");
        let endless = self.submit(&task("endless"), "", "echo > started; sleep 600 & wait");
        let (directive, index) = self.array;
        let body = format!("echo ${index} > element-${index}; sleep 600 & wait");
        let array = self.submit(&task("array"), &format!("#PBS {directive} 0-1"), &body);

        self.await_state(&good, Some("R"));
        self.pbs.write(&format!("{}/gate", task("good")), "");
        self.await_state(&good, self.ended);
        self.await_state(&failing, self.ended);
        assert_eq!([exit_code("good"), exit_code("fails")], ["0", "3"]);
        assert_eq!(self.pbs.read(&format!("{}/.command.log", task("good"))), "out\nerr");

        self.pbs.await_file(&format!("{}/started", task("endless")));
        let elements = ["0", "1"].map(|index| {
            assert_eq!(self.pbs.await_file(&format!("{}/element-{index}", task("array"))), index);
            format!("'{}'", array.replace("[]", &format!("[{index}]")))
        });
        self.pbs.sh(&format!("qdel {endless} {}", elements.join(" ")));
        self.await_state(&endless, self.ended);
        self.await_state(&array, self.ended);
        assert_eq!(exit_code("endless"), "143");
    }
}

#[test]
fn nextflow_runs_a_pipeline_with_either_executor() {
    let pbs = Sandbox::start();
    let torque = Nextflow {
        pbs: &pbs,
        resources: "#PBS -l nodes=1:ppn=2\n#PBS -l mem=0.25gb",
        array: ("-t", "PBS_ARRAYID"),
        poll: "qstat -f -1 batch",
        ended: Some("C"),
    };
    assert_eq!(torque.states(), BTreeMap::new());
    torque.run_pipeline("pbs");

    pbs.patch("pbsserver/pbs", json!({"dialect": "openpbs", "serverName": "ctrl01"}));
    let openpbs = Nextflow {
        pbs: &pbs,
        resources: "#PBS -l select=1:ncpus=2:mem=256mb",
        array: ("-J", "PBS_ARRAY_INDEX"),
        poll: r#"qstat -f $(qstat -B -f | grep -E "^Server:" | sed "s/Server: /@/")"#,
        ended: None,
    };
    assert_eq!(openpbs.states(), BTreeMap::new());
    assert_has(&pbs.sh("qstat -B -f"), "Server: ctrl01\n");
    openpbs.run_pipeline("pro");
}

/// The jobs of `qstat -f -t`, or none if the failure says that they are over.
fn ondemand_jobs(pbs: &Sandbox, id: &str) -> Vec<BTreeMap<String, String>> {
    let ran = pbs.attempt(&format!("qstat -f -t {id}"));
    assert!(ran.code == 0 || says_it_is_over(&ran.stderr), "{ran:?}");
    let mut jobs = Vec::new();
    for line in ran.stdout.replace("\n\t", "").lines().map(str::trim) {
        if let Some(id) = line.strip_prefix("Job Id: ") {
            jobs.push(BTreeMap::from([("job_id".to_owned(), id.to_owned())]));
        } else if let Some((key, value)) = line.split_once(" = ") {
            jobs.last_mut().unwrap().insert(key.to_owned(), value.to_owned());
        }
    }
    jobs
}

fn says_it_is_over(stderr: &str) -> bool {
    stderr.contains("Unknown Job Id") || stderr.contains("Job has finished")
}

#[test]
fn open_ondemand_follows_its_jobs() {
    let pbs = Sandbox::start();
    pbs.patch("pbsserver/pbs", json!({"dialect": "openpbs"}));
    let submit = |options: &str| {
        pbs.sh(&format!(
            "echo 'echo $A $B; sleep 600' | PBS_DEFAULT=pbs PBS_EXEC=/opt/pbs qsub {options}"
        ))
    };
    let states = |id: &str| -> String {
        ondemand_jobs(&pbs, &format!("'{id}'")).iter().map(|job| &*job["job_state"]).collect()
    };
    let await_states = |id: &str, wanted: &str| {
        eventually(|| {
            Some(states(id)).filter(|seen| seen == wanted).ok_or(format!("{id} is not {wanted}"))
        })
    };

    let session = submit(
        "-h -r n -M a@example.org,b@example.org -m be -N sys/dashboard/sys/jupyter -S /bin/bash \
         -o $PWD/output.log -j oe -q batch -p 10 -a 202001020304.05 -A lab -l walltime=01:00:00 \
         -l select=2:ncpus=3 -l place=scatter -v A=1,B=2 -V",
    );
    let after = submit(&format!(
        "-l ncpus=1 -W depend=after:{session},afterany:{session} -a 209901020304.05"
    ));
    assert_eq!([states(&session), states(&after)], ["H", "H"]);
    pbs.sh(&format!("qrls {session}"));
    assert_eq!(pbs.await_file("output.log"), "1 2");

    let job = ondemand_jobs(&pbs, &session).remove(0);
    let user = pbs.sh("id -un");
    for (key, value) in [
        ("job_id", &*session),
        ("job_state", "R"),
        ("Job_Name", "sys/dashboard/sys/jupyter"),
        ("Job_Owner", &format!("{user}@n1")),
        ("Account_Name", "lab"),
        ("queue", "batch"),
        ("exec_host", "n1/0*3+n2/0*3"),
        ("Resource_List.walltime", "01:00:00"),
        ("Resource_List.nodect", "2"),
        ("Resource_List.ncpus", "6"),
    ] {
        assert_eq!(job[key], value, "{key}");
    }
    for key in ["ctime", "stime"] {
        jiff::civil::DateTime::strptime("%a %b %e %H:%M:%S %Y", &job[key]).unwrap();
    }
    for key in ["resources_used.walltime", "resources_used.cput"] {
        job[key].parse::<pbs_syntax::Duration>().unwrap();
    }
    let nodes: Value = serde_json::from_str(&pbs.sh("pbsnodes -aSj -F json")).unwrap();
    let node = &nodes["nodes"]["n2"];
    assert_eq!([&node["state"], &node["ncpus f/t"], &node["ngpus f/t"]], ["free", "1/4", "0/0"]);

    // The array comes first, and then its elements, of which two find a core.
    let array = submit("-J 1-3 -S /bin/sh");
    await_states(&array, "BRRQ");
    assert_eq!(ondemand_jobs(&pbs, "").len(), 6);
    assert_eq!(pbs.sh(&format!("qselect -u {user},other")), format!("{session}\n{after}\n{array}"));
    assert_eq!(pbs.sh("qselect -T").lines().count(), 5);

    pbs.sh(&format!("qdel '{array}'; qdel {session}"));
    await_states(&session, "");
    await_states(&array, "");
    await_states(&after, "W");
    pbs.sh(&format!("qhold {after}"));
    assert_eq!(states(&after), "H");
    for command in ["qdel", "qhold", "qrls"] {
        for id in [&*session, "999.pbs"] {
            let ran = pbs.attempt(&format!("{command} {id}"));
            assert!(ran.code != 0 && says_it_is_over(&ran.stderr), "{command} {id}: {ran:?}");
        }
    }
}
