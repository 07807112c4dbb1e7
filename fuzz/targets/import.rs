//! The files that `kube-pbs import` reads, besides `qmgr`'s dump.

#![no_main]

use pbs_syntax::torque_files::{expand_names, pairs, read_nodes, read_parameters};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = read_nodes(text);
    for (_, parameter) in read_parameters(text).unwrap_or_default() {
        for (_, value) in pairs(&parameter.value) {
            let _ = value.as_deref().map(expand_names);
        }
    }
});
