//! `qmgr`'s language, and the lines of Torque's other files.

#![allow(clippy::unwrap_used)]

use pbs_syntax::{
    qmgr::{Operation, Setting, Statement, statements},
    torque_files::{expand_names, read_nodes, read_parameters},
};
use proptest::{prelude::*, test_runner::RngSeed};

/// Each statement spelled out in full, or its error.
fn read(script: &str) -> String {
    let spell = |(_, text): (usize, String)| match text.parse() {
        Ok(Statement::Command(command)) => {
            let settings: Vec<_> = command.settings.iter().map(Setting::to_string).collect();
            format!(
                "{:?} {} {:?} {}",
                command.verb,
                command.kind,
                command.names,
                settings.join(" & ")
            )
        }
        Ok(other) => format!("{other:?}"),
        Err(refusal) => refusal.detail,
    };
    statements(script)
        .into_iter()
        .map(spell)
        .collect::<Vec<_>>()
        .join(" | ")
        .replace('"', "'")
        .trim()
        .to_owned()
}

#[test]
fn commands_are_read_as_people_type_them() {
    for (script, wanted) in [
        ("p s", "Print server []"),
        ("SET Server submit_hosts +=n02", "Set server [] submit_hosts += n02"),
        ("s s srv acl_hosts-=a-b", "Set server ['srv'] acl_hosts -= a-b"),
        (
            "c n n01 np=8 properties=ib,big, note = x",
            "Create node ['n01'] np = 8 & properties = 'ib,big' & note = x",
        ),
        (
            "s q a@srv, b resources_default.nodes = 1:ppn=4",
            "Set queue ['a', 'b'] resources_default.nodes = 1:ppn=4",
        ),
        ("l nodes @srv state,np", "List node [''] state & np"),
        (
            "u q max_running; u q priority priority",
            "Unset queue [] max_running | Unset queue ['priority'] priority",
        ),
        ("s s comment = don't panic # why; q", "Set server [] comment = 'don't panic'"),
        ("s s comment = 'a; #b'; quit", "Set server [] comment = 'a; #b' | Quit"),
        (
            "\u{feff}s q a \\\r\n\tenabled = t\r\n\r\n# no \\\r\nh",
            "Set queue ['a'] enabled = t | Help",
        ),
        ("Max open servers: 9\nd r maint", "Delete reservation ['maint']"),
        ("frob s", "Illegal operation: frob"),
        ("set hook x", "Illegal object type: hook."),
        ("list", "No object type given"),
        ("set queue a", "Syntax error - attribute required for operation"),
        ("delete queue a b", "Syntax error - unexpected 'b'"),
        ("s s comment = \"open\nq", "Syntax error - unmatched '; close it or remove it | Quit"),
        ("s s comment =", "Syntax error - a value is missing; to clear an attribute, unset it"),
    ] {
        assert_eq!(read(script), wanted, "{script}");
    }
}

#[test]
fn ranges_of_names_keep_their_width() {
    assert_eq!(expand_names("n[08-10]-ib").unwrap(), ["n08-ib", "n09-ib", "n10-ib"]);
    for bad in ["n[2-1]", "n[1]", "n[1-", "n[0-5000]"] {
        assert!(expand_names(bad).is_err(), "{bad}");
    }
    assert!(read_nodes("a[1-3000]\nb[1-3000]").unwrap_err().detail.contains("more than 5000"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_text_panics(text in "(s q |c n |u s |l s )?([-+=,;#@.\\[\\]\"'\\\\ \t\r\na1é\u{a0}]|\\PC){0,30}") {
        read(&text);
        let _ = (read_nodes(&text), read_parameters(&text));
    }

    #[test]
    fn any_value_reads_back_as_that_one_setting(values in prop::collection::vec("([=,;#\"'\\\\ a+-]|[^\\pC\u{fffd}]){0,12}", 1..4)) {
        let settings: Vec<_> = values.iter().map(|value| Setting::new("note", Operation::Add, value)).collect();
        let written: Vec<_> = settings.iter().map(Setting::to_string).collect();
        let found = statements(&format!("set node n {}\nquit", written.join(", ")));
        prop_assert_eq!(found.len(), 2);
        let Ok(Statement::Command(command)) = found[0].1.parse() else { panic!("{found:?}") };
        prop_assert_eq!(command.settings, settings);
    }
}
