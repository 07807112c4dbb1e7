//! `qmgr` scripts. Each value must print as one setting that reads back.

#![no_main]

use pbs_syntax::qmgr::{Operation, Statement, statements};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for (_, text) in statements(text) {
        let Ok(Statement::Command(command)) = text.parse() else { continue };
        for mut setting in command.settings {
            if setting.operation == Operation::Unset {
                continue;
            }
            let lines = statements(&format!("set node n {setting}"));
            let [(_, line)] = &lines[..] else { panic!("{setting} reads as {lines:?}") };
            let Ok(Statement::Command(command)) = line.parse() else { panic!("{line}") };
            setting.value = setting.value.replace(char::is_control, " ");
            assert_eq!(command.settings, [setting]);
        }
    }
});
