use insta::assert_snapshot;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const EXAMPLES: [(&str, &str); 4] = [
    ("server.qmgr", include_str!("../../../examples/torque/server.qmgr")),
    ("nodes", include_str!("../../../examples/torque/nodes")),
    ("mom-config", include_str!("../../../examples/torque/mom-config")),
    ("maui.cfg", include_str!("../../../examples/torque/maui.cfg")),
];

/// The YAML and then the notes, or the error. Empty texts stand for no file.
fn imported(texts: [&str; 4], as_values: bool) -> String {
    let files = std::array::from_fn(|at| {
        (!texts[at].is_empty()).then(|| (EXAMPLES[at].0.to_owned(), texts[at].to_owned()))
    });
    match convert(&files, &TimeZone::UTC, as_values) {
        Ok((yaml, notes)) => format!("{yaml}\n{}", notes.join("\n")),
        Err(refusal) => refusal.detail,
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

#[test]
fn the_example_site() {
    let texts = EXAMPLES.map(|(_, text)| text);
    assert_snapshot!("manifests", imported(texts, false));
    assert_snapshot!("values", imported(texts, true));
}

#[test]
fn files_as_windows_saves_them_give_the_same_result() {
    let untidy = EXAMPLES
        .map(|(_, text)| format!("\u{feff}{}", text.replace(' ', " \t").replace('\n', " \r\n")));
    assert_eq!(
        imported(untidy.each_ref().map(String::as_str), false),
        imported(EXAMPLES.map(|(_, text)| text), false)
    );
}

#[test]
fn a_lost_access_rule_shuts_the_queue() {
    let open = "create queue q enabled=true; create queue other enabled=true";
    for (rule, maui, shut) in [
        ("s q q acl_users = ann", "", 0),
        ("s q q acl_group_enable = 1, acl_groups = -guests", "", 1),
        ("s q q acl_user_enable = maybe", "", 1),
        ("s q q acl_user_enable = 1; s q q acl_users = -eve", "", 1),
        ("s s authorized_users = ann@login1", "", 2),
        ("", "CLASSCFG[q] REQUIREDUSERLIST=ann", 1),
    ] {
        let result = imported([&format!("{open}\n{rule}"), "", "", maui], false);
        assert_eq!(result.matches("enabled: false").count(), shut, "{result}");
        assert_eq!(result.contains("DISABLED"), shut > 0, "{result}");
    }
}

#[test]
fn what_cannot_be_read_stops_the_import() {
    for (texts, words) in [
        (["c q a_b\nc q A-b", "", "", ""], "server.qmgr: line 2: there is a queue a-b already"),
        (["set queue q acl_users = ann", "", "", ""], "line 1: cannot locate queue q"),
        (["n01 np=8", "", "", ""], "line 1: Illegal operation: n01"),
        (["s s comment = caf\u{fffd}", "", "", ""], "not UTF-8"),
        (["", "n[1-999999] np=1", "", ""], "nodes: line 1: \"n[1-999999]\" is not a range"),
        (["", "\nbad_name np=1", "", ""], "nodes: line 2: \"bad_name\" cannot name a node"),
        (["", "\n", "", ""], "nodes is empty"),
        (["", "", "", "USERCFG[ann MAXJOB=1"], "is not closed"),
    ] {
        assert_has(&imported(texts, false), &[words]);
    }
}

#[test]
fn standing_reservations_keep_their_times_and_admit_no_more() {
    let standing = |attributes: &str| {
        imported(["", "n[1-2] np=1", "", &format!("SRCFG[r] {attributes}")], false)
    };
    let weekend =
        standing("PERIOD=WEEK STARTTIME=5:18:00:00 ENDTIME=1:06:00:00 TASKCOUNT=1 CLASSLIST=big-");
    assert_has(&weekend, &["T18:00:00Z", "60:00:00", "- fri", "nodeCount: 1", "- big\n"]);
    assert_has(&standing("STARTTIME=22:00:00 ENDTIME=6:00:00 HOSTLIST=n1"), &["08:00:00", "- sun"]);
    assert_has(&standing("PERIOD=INFINITY NODEFEATURES=ib"), &["876000:00:00", "- ib"]);
    let excluding = standing("HOSTLIST=n1 GROUPLIST=staff USERLIST=!eve");
    assert!(excluding.contains("admits NOBODY") && !excluding.contains("- staff"), "{excluding}");
    // With no nodes it would take them all.
    for vague in
        ["HOSTLIST=n.*", "HOSTLIST=n", "HOSTLIST=", "USERLIST=ann", "TASKCOUNT=4 RESOURCES=PROCS:1"]
    {
        assert!(!standing(vague).contains("PbsReservation"), "{vague}");
        assert_has(&standing(vague), &["LEFT OUT"]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_files_never_panic(file in 0..4usize, at: prop::sample::Index, cut in 0..12usize, put in "[-0-9:=,.#\\[\\]\" \né]{0,24}") {
        let mut texts = EXAMPLES.map(|(_, text)| text.to_owned());
        let start = at.index(texts[file].len() - cut);
        texts[file].replace_range(start..start + cut, &put);
        prop_assert!(!imported(texts.each_ref().map(String::as_str), cut % 2 == 0).is_empty());
    }
}
