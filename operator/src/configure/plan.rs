//! From a change and the object as it is stored, to the one write that makes it. No I/O.

use kube::{ResourceExt, api::DynamicObject};
use pbs_crds::attributes;
use pbs_protocol::{Answer, Change, Configure};
use pbs_syntax::{
    ErrorCode, NodeName,
    qmgr::{Kind, Operation, Setting},
};
use serde_json::{Value, json};

use super::owners;
use crate::state::configuration::Permit;

/// The tokens of the object's last changes that would do harm if repeated. Written with each
/// change, they tell any later operator that it has been made.
const TOKENS: &str = "kube-pbs.io/qmgr-changes";
const TOKENS_KEPT: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Write {
    Nothing,
    Create(Box<DynamicObject>),
    /// A merge patch, on condition of the stored `resourceVersion`.
    Patch(Value),
    Delete,
}

/// Returns the write, and what to tell the caller.
pub fn plan(
    request: &Configure,
    permit: &Permit,
    stored: Option<&DynamicObject>,
) -> Answer<(Write, Vec<String>)> {
    let (kind, name, token) = (request.kind, &permit.name, request.token.simple().to_string());
    let earlier = stored.and_then(|object| object.annotations().get(TOKENS));
    let mut tokens: Vec<_> = earlier.iter().flat_map(|tokens| tokens.split(',')).collect();
    let (settings, is_creation) = match (&request.change, stored) {
        (Change::Delete, Some(object)) => return Ok((Write::Delete, owners::on_deletion(object))),
        (Change::Delete, None) => return Ok((Write::Nothing, Vec::new())),
        _ if tokens.contains(&token.as_str()) => return Ok((Write::Nothing, Vec::new())),
        (Change::Create(settings), _) => (settings, true),
        (Change::Edit(settings), _) => (settings, false),
    };
    let before = match stored {
        Some(object) => attributes::tidy(kind, object.data["spec"].clone())?,
        None => attributes::new_spec(kind),
    };
    match (kind, is_creation, stored.is_some()) {
        // A node that has only joined by itself has not been created by anyone yet.
        (Kind::Node, true, true) if tokens.is_empty() && before == json!({}) => {}
        (Kind::Server, ..) | (_, true, false) | (_, false, true) => {}
        (_, true, true) => return Err(attributes::exists(kind, name)),
        (_, false, false) => return Err(attributes::not_found(kind, name)),
    }

    let (mut after, mut notices) = (attributes::edit(kind, &before, settings)?, Vec::new());
    if let Some((user, host)) = permit.local.as_ref().filter(|_| kind == Kind::Server) {
        refuse_new_system_users(&before, &after)?;
        notices.extend(keep_caller(&before, &mut after, settings, (user, host)));
    }
    if kind == Kind::Node {
        notices.extend(node_notice(permit, is_creation, settings, &after));
    }

    let is_relative =
        |setting: &Setting| matches!(setting.operation, Operation::Add | Operation::Subtract);
    let mut metadata = json!({"name": name});
    if is_creation || settings.iter().any(is_relative) {
        tokens.insert(0, &token);
        tokens.truncate(TOKENS_KEPT);
        metadata["annotations"] = json!({TOKENS: tokens.join(",")});
    }
    let write = match stored {
        None => {
            let mut object =
                DynamicObject::new(name, &super::resource(kind)).data(json!({"spec": after}));
            object.metadata = serde_json::from_value(metadata).unwrap_or_default();
            Write::Create(Box::new(object))
        }
        Some(_) if after == before && !is_creation => Write::Nothing,
        Some(object) => {
            // Only what differs is sent, so that every other field keeps its owner.
            let spec = difference(&before, &after);
            notices.extend(owners::on_change(object, &spec));
            metadata["resourceVersion"] = json!(object.resource_version());
            Write::Patch(json!({"metadata": metadata, "spec": spec}))
        }
    };
    Ok((write, notices))
}

/// The merge patch that turns one into the other.
fn difference(before: &Value, after: &Value) -> Value {
    let (Some(old), Some(new)) = (before.as_object(), after.as_object()) else {
        return after.clone();
    };
    let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| (key.clone(), difference(&before[key], &after[key]))).collect()
}

fn list(spec: &Value, field: &str) -> Vec<String> {
    serde_json::from_value(spec[field].clone()).unwrap_or_default()
}

/// Root on a submit host could otherwise make itself root on every node.
fn refuse_new_system_users(before: &Value, after: &Value) -> Answer<()> {
    let known = list(before, "systemUsers");
    match list(after, "systemUsers").into_iter().find(|user| !known.contains(user)) {
        Some(user) => Err(ErrorCode::Unauthorized.because(format!(
            "letting {user} run jobs takes a manager's kubeconfig; use kubectl pbs qmgr"
        ))),
        None => Ok(()),
    }
}

/// In Torque, no list can lock out the server's own host. An old server's lists, read in on a new
/// host, would do so here halfway through. Only `-=` and `unset` take the caller's own rights away.
fn keep_caller(
    before: &Value,
    after: &mut Value,
    settings: &[Setting],
    (user, host): (&str, &NodeName),
) -> Vec<String> {
    let mut notices = Vec::new();
    for (attribute, field) in [("submit_hosts", "submitHosts"), ("managers", "managers")] {
        let is_own = |entry: &String| match attribute {
            "managers" => attributes::names_user(std::slice::from_ref(entry), user, host.as_str()),
            _ => entry == host.as_str(),
        };
        let replaces = |setting: &Setting| {
            setting.operation == Operation::Set && setting.attribute.eq_ignore_ascii_case(attribute)
        };
        let mut entries = list(after, field);
        if settings.iter().any(replaces)
            && !entries.iter().any(is_own)
            && let Some(own) = list(before, field).into_iter().find(is_own)
        {
            notices.push(format!(
                "{own} stays in {attribute}, so that you are not locked out; remove it with {attribute} -= {own}"
            ));
            entries.push(own);
            after[field] = json!(entries);
        }
    }
    notices
}

fn node_notice(
    permit: &Permit,
    is_creation: bool,
    settings: &[Setting],
    after: &Value,
) -> Option<String> {
    let name = &permit.name;
    let sets_state = settings.iter().any(|setting| setting.attribute.eq_ignore_ascii_case("state"));
    if is_creation && !permit.has_machine {
        Some(format!("{name} runs jobs once a Kubernetes Node of that name has joined"))
    } else {
        (sets_state && after["offline"] != true && permit.is_cordoned)
            .then(|| format!("{name} stays offline until you run kubectl uncordon {name}"))
    }
}

#[cfg(test)]
mod tests {
    use pbs_syntax::qmgr::{Statement, Verb};
    use uuid::Uuid;

    use super::*;

    fn request(text: &str) -> Configure {
        let Ok(Statement::Command(command)) = text.parse() else { panic!("{text}") };
        let change = if command.verb == Verb::Create { Change::Create } else { Change::Edit };
        Configure {
            token: Uuid::new_v4(),
            kind: command.kind,
            name: String::new(),
            change: change(command.settings),
        }
    }

    fn object(metadata: &Value, spec: Value) -> DynamicObject {
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn patch(request: &Configure, permit: &Permit, stored: &DynamicObject) -> Value {
        match plan(request, permit, Some(stored)).unwrap().0 {
            Write::Patch(patch) => patch,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_repeated_call_changes_nothing() {
        let permit = Permit::default();
        let create = request("create queue q max_running=2");
        let Ok((Write::Create(created), _)) = plan(&create, &permit, None) else { panic!() };
        assert_eq!(created.data["spec"]["enabled"], false);
        assert_eq!(plan(&create, &permit, Some(&created)).unwrap().0, Write::Nothing);
        let other = plan(&request("create queue q"), &permit, Some(&created));
        assert_eq!(other.unwrap_err().code, ErrorCode::QueueExists);

        let add = request("set queue q max_running += 3");
        let written = patch(&add, &permit, &created);
        assert_eq!(written["spec"], json!({"maxRunning": 5}));
        let stored = object(&written["metadata"], written["spec"].clone());
        for earlier in [&add, &create] {
            assert_eq!(plan(earlier, &permit, Some(&stored)).unwrap().0, Write::Nothing);
        }
    }

    #[test]
    fn only_what_differs_is_written() {
        let stored = object(
            &json!({"resourceVersion": "7"}),
            json!({"resourcesMax": {"walltime": 3600, "mem": "1gb"}, "aclUsers": []}),
        );
        let written =
            patch(&request("unset queue q resources_max.mem"), &Permit::default(), &stored);
        assert_eq!(written["spec"], json!({"resourcesMax": {"mem": null}}));
        assert_eq!(written["metadata"]["resourceVersion"], "7");
    }

    #[test]
    fn a_local_manager_neither_gains_root_nor_is_locked_out() {
        let local = Permit { local: Some(("ann".into(), "n1".into())), ..Permit::default() };
        let stored = object(&json!({}), json!({"submitHosts": ["n1"], "managers": ["ann@n1"]}));
        let roots = request("set server acl_roots = root");
        assert_eq!(plan(&roots, &local, Some(&stored)).unwrap_err().code, ErrorCode::Unauthorized);
        assert_eq!(
            patch(&roots, &Permit::default(), &stored)["spec"],
            json!({"systemUsers": ["root"]})
        );

        let replaced =
            patch(&request("set server submit_hosts = old, managers = root@old"), &local, &stored);
        assert_eq!(
            replaced["spec"],
            json!({"submitHosts": ["old", "n1"], "managers": ["root@old", "ann@n1"]})
        );
        let removed = patch(&request("set server submit_hosts -= n1"), &local, &stored);
        assert_eq!(removed["spec"], json!({"submitHosts": null}));
    }
}
