//! What a newcomer meets first: the README and the examples. Also the licences and the workflows.

use std::{fs, process::Command};

use crate::harness::{Sandbox, assert_has, run};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The README's blocks of shell commands.
pub fn readme_blocks() -> Vec<&'static str> {
    let blocks = include_str!("../../README.md").split("```sh\n").skip(1);
    blocks.filter_map(|block| block.split("```").next()).collect()
}

#[test]
fn the_readme_and_every_example_work_as_written() {
    let pbs = Sandbox::start();
    pbs.sh("cp -R $REPO/examples .; ln -s $REPO/charts .");
    // The first block is the demo, which has a test of its own, and these tests.
    let [_, first_job, install] = readme_blocks()[..] else { panic!("the README has a new block") };
    let output = pbs.sh(first_job);
    assert_has(&output, "Hello from job");
    assert_eq!(
        pbs.until("cat STDIN.o1", "n2\nn2").lines().skip(1).collect::<Vec<_>>(),
        ["n1", "n1", "n2", "n2"]
    );

    // There is no registry and no kubelet here. The tests that have kubelets build the image and install the chart.
    let helm = &install[install.find("helm install").unwrap()..];
    assert_has(
        &pbs.sh(&format!("{} --dry-run=client", helm.trim_end())),
        "registry.example.org/kube-pbs:",
    );

    pbs.sh(
        "kubectl create namespace argocd; kubectl create configmap argocd-cm --namespace argocd",
    );
    let mut examples: Vec<_> = fs::read_dir(pbs.directory.path().join("examples"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    // The settings from Git replace the sandbox's own.
    examples.sort_by_key(|name| (name == "gitops", name.clone()));
    for name in examples.iter().map(|name| name.to_str().unwrap()) {
        let text = fs::read_to_string(format!("{REPOSITORY}/examples/{name}")).unwrap_or_default();
        pbs.sh(&format!("cd examples; {}", match name {
            "argocd-health.yaml" => text.lines().find_map(|line| line.strip_prefix("#   ")).unwrap().to_owned(),
            "gitops" => "kubectl apply -k gitops; kubectl wait --for=condition=Ready pbsqueue,pbsserver --all".to_owned(),
            "torque" => "cd torque; kube-pbs import --server server.qmgr --nodes nodes --mom-config mom-config --maui maui.cfg --time-zone UTC \
                | kubectl apply --dry-run=server -f -".to_owned(),
            // Its thousand elements would keep the machine busy for an hour.
            "redis-beside-jobs.yaml" => format!("kubectl apply -f {name}; kubectl wait --for=jsonpath={{.status.phase}}=Running pbsjob/stream; kubectl delete -f {name}"),
            _ if name.ends_with(".pbs") => format!("qsub -W block=true {name}"),
            _ => format!("kubectl apply -f {name}; kubectl wait --for=condition=Ready --timeout=100s -f {name}"),
        }));
    }
}

#[test]
fn the_licences_are_allowed_and_the_workflows_are_sound() {
    let tools = pbs_sandbox::linters().unwrap();
    let workflows = fs::read_dir(format!("{REPOSITORY}/.github/workflows"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut checks =
        [Command::new(tools.join("actionlint")), Command::new(tools.join("cargo-deny"))];
    checks[0].args(workflows);
    checks[1].args(["--locked", "check", "licenses", "sources"]);
    for mut check in checks {
        let ran = run(check.current_dir(REPOSITORY));
        assert_eq!(ran.code, 0, "{check:?}\n{}\n{}", ran.stdout, ran.stderr);
    }
}
