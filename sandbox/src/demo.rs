//! `kube-pbs demo`: a tour of the examples in a sandbox.

use std::{env, fs};

use anyhow::Result;

use crate::Settings;

const EXAMPLES: [(&str, &str); 4] = [
    ("hello.yaml", include_str!("../../examples/hello.yaml")),
    ("two-nodes.yaml", include_str!("../../examples/two-nodes.yaml")),
    ("queue.yaml", include_str!("../../examples/queue.yaml")),
    ("sweep.pbs", include_str!("../../examples/sweep.pbs")),
];

pub fn demo() -> Result<u8> {
    let directory = tempfile::tempdir()?;
    EXAMPLES.iter().try_for_each(|(name, text)| fs::write(directory.path().join(name), text))?;
    println!(
        "# Starting a sandbox: etcd, kube-apiserver, the operator and two nodes of four cores."
    );
    let settings = Settings {
        operators: 1,
        nodes: 2,
        cores: 4,
        kubelet: false,
        vm: None,
        command: ["sh", "-ec", include_str!("demo.sh")].map(Into::into).into(),
    };
    env::set_current_dir(&directory)?;
    crate::run(&settings)
}
