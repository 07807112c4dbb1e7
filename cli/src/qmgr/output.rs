//! The layouts of `list` and `print`.

use pbs_crds::attributes;
use pbs_syntax::qmgr::{Kind, Setting};

use super::objects::Object;
use crate::attributes::one_line;

const LINE_WIDTH: usize = 80;
const TAB_WIDTH: usize = 8;

fn is_asked(kind: Kind, asked: &[Setting], label: &str) -> bool {
    asked.is_empty()
        || asked.iter().any(|setting| attributes::selects(kind, &setting.attribute, label))
}

pub fn list(object: &Object, asked: &[Setting]) -> String {
    let mut text = format!("{} {}\n", object.kind.title(), object.name);
    for (label, value) in
        object.attributes.iter().filter(|(label, _)| is_asked(object.kind, asked, label))
    {
        text += &format!("\t{label} = ");
        let mut column = TAB_WIDTH + label.len() + " = ".len();
        for (position, piece) in one_line(value).split_inclusive(',').enumerate() {
            if position > 0 && column + piece.len() >= LINE_WIDTH {
                text += "\n\t\t";
                column = 2 * TAB_WIDTH;
            }
            text += piece;
            column += piece.len();
        }
        text.push('\n');
    }
    text + "\n"
}

fn heading(text: &str) -> String {
    format!("#\n# {text}\n#\n")
}

/// The commands that would make these objects again.
pub fn print(kind: Kind, objects: &[Object], asked: &[Setting]) -> String {
    let mut text = heading(&match kind {
        Kind::Server => "Set server attributes.".to_owned(),
        Kind::Node => "Create nodes and set their properties.".to_owned(),
        _ => format!("Create {kind}s and set their attributes."),
    });
    for Object { name, spec, .. } in objects {
        let mut settings = attributes::print(kind, spec);
        settings.retain(|setting| is_asked(kind, asked, &setting.attribute));
        let joined = |settings: &[Setting]| {
            settings.iter().map(Setting::to_string).collect::<Vec<_>>().join(", ")
        };
        if kind != Kind::Server {
            text += &heading(&format!("Create and define {kind} {name}"));
        }
        let object = match kind {
            Kind::Server => kind.to_string(),
            // Half made, it would keep every job off every node.
            Kind::Reservation => {
                text += &format!("create {kind} {name} {}\n", joined(&settings));
                continue;
            }
            Kind::Queue | Kind::Node => {
                text += &format!("create {kind} {name}\n");
                format!("{kind} {name}")
            }
        };
        // Mail's relay and domain can only be set together.
        let is_mail = |setting: &Setting| setting.attribute.starts_with("mail_");
        for line in settings.chunk_by(|one, next| is_mail(one) && is_mail(next)) {
            text += &format!("set {object} {}\n", joined(line));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use pbs_protocol::{QueueView, ReservationView, ServerView};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn list_and_print() {
        let jobs = json!({"queued": 1, "running": 2});
        let hosts: Vec<_> = (1..8).map(|number| format!("login{number}.example.org")).collect();
        let server = json!({"jobs": jobs, "version": "1.0", "status": {}, "spec": {
            "defaultQueue": "batch", "managers": ["root@srv", "alice"], "submitHosts": hosts,
            "comment": "down on \"Friday\"; sorry", "mail": {"relay": "smtp://mail", "domain": "example.org"},
            "policy": {"order": "easy", "groups": {"physics": {"share": 40}}},
        }});
        let queue = json!({"name": "batch", "jobs": jobs, "spec": {
            "priority": 5, "aclUsers": ["ann", "-bob"], "resourcesDefault": {"nodes": 1, "walltime": 3600},
        }});
        let reservation = json!({"name": "course", "status": {"nodes": ["n1"]}, "spec": {
            "start": "2030-12-24T08:00:00Z", "duration": 7200, "users": ["ann", "bob"],
        }});
        let objects: [Object; 3] = [
            from_value::<QueueView>(queue).unwrap().into(),
            from_value::<ServerView>(server).unwrap().into(),
            from_value::<ReservationView>(reservation).unwrap().into(),
        ];
        let both = |object: &Object| {
            list(object, &[]) + &print(object.kind, std::slice::from_ref(object), &[])
        };
        insta::assert_snapshot!(objects.iter().map(both).collect::<String>());
    }
}
