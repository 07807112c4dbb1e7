//! A job script's `#PBS` lines.

#![no_main]

use pbs_syntax::QsubArgs;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(args) = QsubArgs::from_script(text, None) {
        let _ = args.options.validate(&mut Vec::new());
    }
});
