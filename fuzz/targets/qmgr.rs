//! `qmgr` scripts. Whatever they set must print as settings that read back.

#![no_main]

use pbs_crds::attributes;
use pbs_syntax::qmgr::{Kind, Statement, statements};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut specs = Kind::ALL.map(attributes::new_spec);
    for (_, text) in statements(text) {
        let Ok(Statement::Command(command)) = text.parse() else { continue };
        let spec = &mut specs[command.kind as usize];
        if let Ok(edited) = attributes::edit(command.kind, spec, &command.settings) {
            *spec = edited;
        }
    }
    for (kind, spec) in Kind::ALL.into_iter().zip(&specs) {
        for mut setting in attributes::print(kind, spec) {
            let lines = statements(&format!("set {kind} x {setting}"));
            let [(_, line)] = &lines[..] else { panic!("{setting} reads as {lines:?}") };
            let Ok(Statement::Command(command)) = line.parse() else { panic!("{line}") };
            setting.value = setting.value.replace(char::is_control, " ");
            assert_eq!(command.settings, [setting]);
        }
    }
});
