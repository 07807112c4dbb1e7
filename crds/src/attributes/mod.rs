//! Torque's attributes of the server, its queues and its nodes, and the fields that stand for them.
//!
//! One table serves `qmgr`, `qstat -f`, `import` and the manual. It names each field by its path in
//! the spec, and what values the field takes is read from the resource's schema.

mod acl;
mod edit;
#[cfg(test)]
mod manual;
mod show;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub use acl::{Acl, names_user};
pub use edit::{check, edit, new_spec, object_name, tidy};
use pbs_syntax::{
    ErrorCode, Refusal,
    qmgr::{Kind, is_attribute_name},
};
use serde_json::Value;
pub use show::{list, list_queue, list_server, print, selects};

/// What kube-pbs has for an attribute.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Support {
    /// A field, as a path with dots. `*` stands for what follows the dot in the attribute's name.
    Field(&'static str, Form),
    /// Another name for this attribute.
    Alias(&'static str),
    /// Shown, and never set.
    Reported,
    /// kube-pbs behaves as if it had this value, and no other is accepted.
    Always(&'static str, &'static str),
    Absent(&'static str),
}

/// What an attribute means beyond its field's type.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    Plain,
    /// Off unless set, although the field is on unless set.
    Switch,
    /// Entries of the form `user[@host]`.
    Users,
    /// Names that are compared whole.
    Names,
    /// A list that admits, and the path of its switch.
    Acl(Members, &'static str),
    /// The switch of the list at this path.
    AclSwitch(&'static str),
    Defaults,
    Bounds,
    /// A list whose members are written with colons between them.
    Features,
    Time,
    /// A list of days that stands for all of them when it is empty.
    Days,
    QueueType,
    NodeState,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Members {
    Users,
    Groups,
    Hosts,
}

/// An attribute that has a field.
struct Target {
    name: &'static str,
    /// What followed the dot, if the field has a `*`.
    key: Option<String>,
    path: Vec<String>,
    form: Form,
}

/// The row for a name as someone typed it, and what follows its dot.
fn row(kind: Kind, attribute: &str) -> Option<(&'static str, Support, Option<&str>)> {
    let find = |wanted: &str| table::rows(kind).find(|(name, _)| name.eq_ignore_ascii_case(wanted));
    match find(attribute) {
        Some((_, Support::Alias(other))) => find(other).map(|(name, row)| (name, row, None)),
        Some((name, support)) => Some((name, support, None)),
        None => {
            let (name, key) = attribute.split_once('.')?;
            find(name).map(|(name, support)| (name, support, Some(key)))
        }
    }
}

pub fn is_known(kind: Kind, attribute: &str) -> bool {
    row(kind, attribute).is_some()
}

pub fn unknown(kind: Kind, attribute: &str) -> Refusal {
    ErrorCode::UnknownAttribute.because(format!("a {kind} has no attribute {attribute}"))
}

pub fn not_found(kind: Kind, name: &str) -> Refusal {
    match kind {
        Kind::Queue => ErrorCode::UnknownQueue.because(format!("cannot locate queue {name}")),
        Kind::Node => {
            ErrorCode::UnknownNode.because(format!("cannot locate specified node {name}"))
        }
        _ => ErrorCode::InvalidRequest.because(format!("cannot locate {kind} {name}")),
    }
}

pub fn exists(kind: Kind, name: &str) -> Refusal {
    let code = match kind {
        Kind::Queue => ErrorCode::QueueExists,
        Kind::Node => ErrorCode::NodeExists,
        _ => ErrorCode::InvalidRequest,
    };
    code.because(format!("there is a {kind} {name} already; change it with set"))
}

impl Target {
    fn new(name: &'static str, path: &str, form: Form, key: Option<&str>) -> Result<Self, Refusal> {
        let key = match (key, path.contains('*')) {
            (None, false) => None,
            (Some(key), true) if is_attribute_name(key) => Some(match form {
                Form::Defaults | Form::Bounds => key.to_ascii_lowercase(),
                _ => key.to_owned(),
            }),
            (_, true) => {
                return Err(ErrorCode::UnknownAttribute.because(format!("write {name}.NAME")));
            }
            (Some(_), false) => {
                return Err(ErrorCode::UnknownAttribute.because(format!("write {name} alone")));
            }
        };
        let step = |step| key.as_deref().filter(|_| step == "*").unwrap_or(step).to_owned();
        Ok(Self { name, path: path.split('.').map(step).collect(), key, form })
    }
}

fn at(spec: &Value, path: impl IntoIterator<Item = impl AsRef<str>>) -> &Value {
    path.into_iter().fold(spec, |value, step| &value[step.as_ref()])
}
