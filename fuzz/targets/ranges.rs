//! Sets of indices and array requests.

#![no_main]

use pbs_syntax::{ArrayRequest, IndexSet};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = text.parse::<IndexSet>();
    if let Ok(ArrayRequest { indices, .. }) = text.parse() {
        assert_eq!(indices.to_string().parse().as_ref(), Ok(&indices));
        assert_eq!(indices.compact().parse().as_ref(), Ok(&indices));
    }
});
