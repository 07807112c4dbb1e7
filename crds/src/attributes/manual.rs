//! Writes the table into the manual, and checks that it is current there.

use std::{env, fs, path::Path};

use pbs_syntax::qmgr::Kind;

use super::{Support, table};

const PAGE: &str = "docs/migrating.md";
const MARK: &str =
    "<!-- From here on, written by `cargo xtask generate` from crds/src/attributes/table.rs. -->\n";

/// One row of the manual for all the attributes that have the same to say.
fn section(kind: Kind) -> String {
    let mut rows: Vec<(&str, Vec<String>, String)> = Vec::new();
    for (name, support) in table::rows(kind) {
        let (mut label, mut fate) = (format!("`{name}`"), "supported");
        let remark = match support {
            Support::Field(path, _) => {
                if path.contains('*') {
                    label = format!("`{name}.NAME`");
                }
                format!("`{}`", path.replace('*', "NAME"))
            }
            Support::Alias(other) => {
                let row = rows.iter_mut().find(|(_, labels, _)| labels[0] == format!("`{other}`"));
                row.unwrap().1.push(label);
                continue;
            }
            Support::Reported => {
                fate = "read-only";
                String::new()
            }
            Support::Always(value, reason) => {
                fate = "different";
                format!("always `{value}`: {reason}")
            }
            Support::Absent(reason) => {
                fate = "absent";
                reason.to_owned()
            }
        };
        match rows.iter_mut().find(|row| (row.0, &row.2) == (fate, &remark)) {
            Some((_, labels, _)) => labels.push(label),
            None => rows.push((fate, vec![label], remark)),
        }
    }
    rows.sort_by_key(|(fate, ..)| {
        ["supported", "read-only", "different", "absent"].iter().position(|own| own == fate)
    });
    let lines = rows
        .iter()
        .map(|(fate, labels, remark)| format!("| {} | {fate} | {remark} |\n", labels.join(", ")));
    let title = kind.title();
    format!(
        "\n### {title} attributes\n\n| Attribute | | Field of the `Pbs{title}`, or reason |\n| --- | --- | --- |\n{}",
        lines.collect::<String>()
    )
}

#[test]
fn generated_files_list_every_attribute() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(PAGE);
    let page = fs::read_to_string(&path).unwrap();
    let (prose, _) = page.split_once(MARK).unwrap();
    let wanted = format!("{prose}{MARK}{}", Kind::ALL.map(section).concat());
    match env::var_os("KUBE_PBS_GENERATE") {
        Some(_) => fs::write(&path, wanted).unwrap(),
        None => assert!(page == wanted, "{PAGE} is out of date; run `cargo xtask generate`"),
    }
}
