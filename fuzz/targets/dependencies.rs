//! `-W depend=` and the job ids in it.

#![no_main]

use pbs_syntax::{JobId, JobOptions};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (script, depend) = (Some("true".to_owned()), Some(text.to_owned()));
    let _ = JobOptions { script, depend, ..JobOptions::default() }.validate(&mut Vec::new());
    if let Ok(id) = text.parse::<JobId>() {
        assert_eq!(id.to_string().parse(), Ok(id));
    }
});
