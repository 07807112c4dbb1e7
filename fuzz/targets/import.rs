//! `kube-pbs import`, with the text as each of its four files in turn.

#![no_main]

use jiff::tz::TimeZone;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for position in 0..4 {
        let mut files = [const { None }; 4];
        files[position] = Some((String::new(), text.to_owned()));
        let _ = pbs_cli::convert_torque_files(&files, &TimeZone::UTC, text.len().is_multiple_of(2));
    }
});
