//! Stock MPI packages, on nodes with their own names, networks, `/tmp` and `/dev/shm`.

use pbs_sandbox::Mpi;
use serde_json::json;

use crate::harness::{Sandbox, assert_has, eventually};

/// Only for want of an ordinary user who can read the packages.
const AS_ROOT: &str = "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";
const BOTH_NODES: &str = "-j oe -l nodes=n1+n2";

/// Returns each package's `mpirun`, and the program built for it.
pub fn install(pbs: &Sandbox) -> [(String, &'static str); 3] {
    let Mpi { debian, conda } = Mpi::get().unwrap();
    let (debian, conda, here) = (debian.display(), conda.display(), pbs.directory.path().display());
    for node in ["n1", "n2"] {
        pbs.on_node(
            node,
            &format!(
                "for part in bin lib share include; do mount -t overlay -o lowerdir={debian}/usr/$part:/usr/$part mpi /usr/$part; done
                 cp -r {debian}/etc/openmpi /etc; ldconfig -X"
            ),
        );
    }
    pbs.write("ranks.c", include_str!("ranks.c"));
    pbs.on_node(
        "n1",
        &format!(
            "cd {here}; mpicc.openmpi -o ranks-ompi4 ranks.c; mpicc.mpich -o ranks-mpich ranks.c
             gcc -o ranks-ompi5 ranks.c -I {conda}/include -L {conda}/lib -Wl,-rpath,{conda}/lib -lmpi"
        ),
    );
    [
        ("mpirun.openmpi".into(), "./ranks-ompi4"),
        ("mpirun.mpich".into(), "./ranks-mpich"),
        (format!("{conda}/bin/mpirun"), "./ranks-ompi5"),
    ]
}

fn ranks_on(pbs: &Sandbox, node: &str) -> String {
    pbs.on_node(node, "pgrep -c '^(ranks-|orted|prted|hydra_)' || true")
}

#[test]
#[ignore = "needs root and cgroup v1"]
fn mpirun_fills_the_allocation_and_outlives_every_service() {
    let pbs = Sandbox::with_options(&["--kubelet"]);
    let packages = install(&pbs);
    for (mpirun, program) in &packages {
        for options in ["", "-np 2 -machinefile $PBS_NODEFILE"] {
            let script = format!("{AS_ROOT}; cat /proc/self/cpuset; {mpirun} {options} {program}");
            let job = pbs.qsub(BOTH_NODES, &script);
            let status = pbs.await_state(&job, 'C');
            let output = pbs.read(&format!("job.o{job}"));
            assert!(status.contains("exit_status = 0"), "{mpirun} {options}\n{output}");
            let mut ranks: Vec<Vec<_>> = output
                .lines()
                .filter_map(|line| Some(line.strip_prefix("rank ")?.split(' ').collect()))
                .collect();
            ranks.sort();
            assert_eq!(
                ranks.iter().map(|rank| rank[0]).collect::<Vec<_>>(),
                ["n1", "n2"],
                "{output}"
            );
            assert_eq!(Some(ranks[0][1]), output.lines().next());
            for rank in ranks {
                assert!(
                    rank[1].starts_with("/kube-pbs/")
                        && rank[2] == rank[3]
                        && !rank[2].split([',', '-']).any(|cpu| cpu == "0"),
                    "{output}"
                );
            }
        }

        let job = pbs.qsub(BOTH_NODES, &format!("{AS_ROOT}; {mpirun} {program} gate"));
        pbs.until(&format!("cat job.o{job}"), "round 1");
        assert_ne!(ranks_on(&pbs, "n2"), "0");
        pbs.sh(&format!("qdel {job}"));
        pbs.await_state(&job, 'C');
        pbs.await_idle();
        assert_eq!([ranks_on(&pbs, "n1"), ranks_on(&pbs, "n2")], ["0", "0"], "{mpirun}");
    }

    let (mpirun, program) = &packages[0];
    let job = pbs.qsub(BOTH_NODES, &format!("{AS_ROOT}; {mpirun} {program} gate"));
    let rounds = || -> Vec<usize> {
        pbs.read(&format!("job.o{job}"))
            .lines()
            .filter_map(|line| line.strip_prefix("round ")?.parse().ok())
            .collect()
    };
    pbs.until(&format!("cat job.o{job}"), "round 1");
    pbs.sh("kubectl delete pods --namespace kube-pbs -l app.kubernetes.io/component=operator --force --grace-period=0
            kubectl delete pods --namespace kube-pbs -l app.kubernetes.io/component=agent
            kubectl rollout status --namespace kube-pbs daemonset,deployment");
    let before = rounds().len();
    eventually(|| (rounds().len() > before).then_some(()).ok_or("no more rounds".into()));
    pbs.open_gate();
    assert_has(&pbs.await_state(&job, 'C'), "exit_status = 0");
    assert!(rounds().into_iter().eq(0..rounds().len()), "output was lost");

    // With several slots on each node, all are filled.
    pbs.patch(
        "pbsserver/pbs",
        json!({"nodeTemplates": [{"name": "all", "mode": "dedicated", "slots": "threads"}]}),
    );
    for (mpirun, program) in &packages {
        let job = pbs.qsub("-j oe -l nodes=2:ppn=2", &format!("{AS_ROOT}; {mpirun} {program}"));
        pbs.await_state(&job, 'C');
        let output = pbs.read(&format!("job.o{job}"));
        assert_eq!(
            ["rank n1", "rank n2"].map(|rank| output.matches(rank).count()),
            [2, 2],
            "{output}"
        );
    }
}
