//! Applying `qmgr`'s settings to a spec.

use pbs_syntax::{
    Duration, ErrorCode, Refusal, Request, ResourceList,
    qmgr::{Kind, Operation, Setting},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Acl, Form, Members, Support, Target, at, row,
    show::{self, text_of},
    unknown,
    values::{self, illegal},
};
use crate::{PbsNodeSpec, PbsQueue, PbsQueueSpec, PbsReservationSpec, PbsServerSpec};

/// The name of the resource for an object as someone typed it.
pub fn object_name(kind: Kind, name: &str) -> Result<String, Refusal> {
    let object = match kind {
        Kind::Server => return Ok(pbs_syntax::ServerName::DEFAULT.to_owned()),
        Kind::Queue | Kind::Reservation => PbsQueue::object_name(name),
        Kind::Node => name.to_ascii_lowercase(),
    };
    let is_label = |label: &str| {
        label.trim_matches('-') == label
            && !label.is_empty()
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    match object.len() <= 253 && object.split('.').all(is_label) {
        true => Ok(object),
        false => Err(illegal(format!(
            "{name:?} cannot name a {kind}; use letters and digits, with dashes or dots between them"
        ))),
    }
}

/// What `create` starts from. As in Torque, a new queue is disabled and stopped.
pub fn new_spec(kind: Kind) -> Value {
    match kind {
        Kind::Server => json!(PbsServerSpec::default()),
        Kind::Queue => json!({"enabled": false, "started": false, "priority": 0}),
        Kind::Node | Kind::Reservation => json!({}),
    }
}

/// The spec with all of the settings. It is unchanged if they only spell its values another way.
pub fn edit(kind: Kind, spec: &Value, settings: &[Setting]) -> Result<Value, Refusal> {
    let mut edited = spec.clone();
    settings.iter().try_for_each(|setting| apply(kind, &mut edited, setting))?;
    let edited = tidy(kind, settle_mail(spec, edited)?)?;
    if let (Kind::Reservation, Ok(spec)) = (kind, PbsReservationSpec::deserialize(&edited)) {
        spec.windows(spec.start)?;
    }
    let is_same = show::print(kind, &edited) == show::print(kind, spec);
    Ok(if is_same { spec.clone() } else { edited })
}

/// Whether a setting is valid, as far as that can be told without the object.
pub fn check(kind: Kind, setting: &Setting) -> Result<(), Refusal> {
    let operation = match setting.operation {
        Operation::Unset => Operation::Unset,
        _ if setting.attribute.eq_ignore_ascii_case("state") => setting.operation,
        _ => Operation::Set,
    };
    apply(kind, &mut new_spec(kind), &Setting { operation, ..setting.clone() })
}

/// A spec in the form that [`edit`] takes and gives: with its defaults, and without empty fields.
pub fn tidy(kind: Kind, spec: Value) -> Result<Value, Refusal> {
    match kind {
        Kind::Server => typed::<PbsServerSpec>(spec),
        Kind::Queue => typed::<PbsQueueSpec>(spec),
        Kind::Node => typed::<PbsNodeSpec>(spec),
        Kind::Reservation => typed::<PbsReservationSpec>(spec),
    }
}

fn typed<Spec: Serialize + DeserializeOwned>(spec: Value) -> Result<Value, Refusal> {
    let spec = serde_json::from_value::<Spec>(spec).map_err(|error| illegal(error.to_string()))?;
    Ok(json!(spec))
}

fn apply(kind: Kind, spec: &mut Value, setting: &Setting) -> Result<(), Refusal> {
    let Setting { attribute, operation, value } = setting;
    let (name, support, key) = row(kind, attribute).ok_or_else(|| unknown(kind, attribute))?;
    let refuse = |detail: String| Err(ErrorCode::UnknownAttribute.because(detail));
    match support {
        Support::Field(path, form) => {
            let target = Target::new(name, path, form, key)?;
            change(kind, spec, &target, *operation, value)
                .map_err(|refusal| refusal.within(attribute))
        }
        Support::Always(fixed, reason) => {
            let is_fixed = value.eq_ignore_ascii_case(fixed)
                || values::flag(value).is_ok_and(|flag| values::flag(fixed) == Ok(flag));
            match is_fixed && *operation == Operation::Set {
                true => Ok(()),
                false => refuse(format!("{name} is always {fixed} in kube-pbs: {reason}")),
            }
        }
        Support::Absent(reason) => {
            refuse(format!("{attribute} has no equivalent in kube-pbs: {reason}"))
        }
        Support::Reported | Support::Alias(_) => {
            Err(ErrorCode::ReadOnly.because(format!("{name} is only reported")))
        }
    }
}

fn change(
    kind: Kind,
    spec: &mut Value,
    target: &Target,
    operation: Operation,
    text: &str,
) -> Result<(), Refusal> {
    let (schema, old) = (values::schema_at(kind, &target.path), at(spec, &target.path));
    let value = match (target.form, operation) {
        (Form::Acl(_, switch), _) => {
            let (before, after) =
                (members(old), changed_list(schema, target, old, operation, text)?);
            // Only this list's field is off unless set, as all of Torque's are.
            let needs_switch = (kind, switch) == (Kind::Server, "aclHostEnable");
            let enable = spec[switch].as_bool().or(needs_switch.then_some(false));
            let is_on = Acl::new(&before, enable).is_in_force();
            let opens = |list| Acl::new(list, Some(is_on)).only_refuses();
            if operation == Operation::Subtract && opens(&after) && !opens(&before) {
                return Err(illegal(
                    "a list with only -NAME entries admits everyone else; unset it to admit nobody",
                ));
            }
            // Editing a list must neither switch it on nor, by emptying it, off.
            if !needs_switch {
                put(
                    spec,
                    &[switch.to_owned()],
                    json!((is_on || !after.is_empty()).then_some(is_on)),
                );
            }
            json!(after)
        }
        (Form::Days, _) => {
            json!(changed_list(schema, target, &json!(show::shown(spec, target)), operation, text)?)
        }
        _ if schema["type"] == "array" => {
            json!(changed_list(schema, target, old, operation, text)?)
        }
        (Form::Switch, Operation::Unset) => json!(false),
        (Form::AclSwitch(list), Operation::Unset) => json!(spec[list].is_array().then_some(false)),
        (_, Operation::Unset) => Value::Null,
        (Form::NodeState, _) => json!(is_offline(operation, text)?),
        (_, Operation::Set) => scalar(schema, target, text)?,
        (_, Operation::Add) if target.name == "note" => {
            json!(old.as_str().map_or_else(|| text.to_owned(), |old| format!("{old}, {text}")))
        }
        _ => {
            let old = text_of(old).unwrap_or_else(|| "0".to_owned());
            scalar(schema, target, &values::sum(&old, operation, text)?)?
        }
    };
    put(spec, &target.path, value);
    if target.form == Form::Defaults && operation != Operation::Unset {
        // Defaults that contradict each other would stall the queue.
        let defaults: ResourceList =
            serde_json::from_value(spec[&target.path[0]].clone()).unwrap_or_default();
        Request::parse(&defaults.normalised(), &mut Vec::new())
            .map_err(|refusal| illegal(refusal.detail))?;
    }
    Ok(())
}

fn scalar(schema: &Value, target: &Target, text: &str) -> Result<Value, Refusal> {
    match (target.form, &target.key) {
        (Form::Bounds, Some(resource)) => {
            let mut bound = ResourceList::default();
            bound.set(resource, text);
            bound.check_as_bounds()?;
            // A maximum time is also the default, which cannot be nothing.
            if target.name == "resources_max" && resource != "nodect" && resource != "procct" {
                Request::parse(&bound, &mut Vec::new())?;
            }
        }
        (Form::Time, _) if text.parse::<Duration>()? == Duration(0) => {
            return Err(illegal("it must be a second or more"));
        }
        (Form::QueueType, _) => {
            let word = text.to_ascii_lowercase();
            let full = ["execution", "route"].into_iter().find(|full| full.starts_with(&word));
            return values::read(schema, full.filter(|_| !word.is_empty()).unwrap_or(text));
        }
        _ => {}
    }
    values::read(schema, text)
}

/// The other flags follow from the node's jobs and health.
fn is_offline(operation: Operation, text: &str) -> Result<bool, Refusal> {
    let has = |flag: &str| text.split(',').any(|word| word.trim().eq_ignore_ascii_case(flag));
    match operation {
        _ if has("offline") => Ok(operation != Operation::Subtract),
        Operation::Set if has("free") => Ok(false),
        _ => Err(illegal(format!("{text} is for the node to report; set offline or free"))),
    }
}

fn members(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(text_of).collect()
}

fn changed_list(
    schema: &Value,
    target: &Target,
    old: &Value,
    operation: Operation,
    text: &str,
) -> Result<Vec<String>, Refusal> {
    let mut list = match operation {
        Operation::Set | Operation::Unset => Vec::new(),
        Operation::Add | Operation::Subtract => members(old),
    };
    let words = text.split(|c| c == ',' || c == ':' && target.form == Form::Features);
    for word in words.map(str::trim).filter(|word| !word.is_empty()) {
        let member = member(target.form, word)
            .and_then(|member| values::read(&schema["items"], member))
            .map(|member| text_of(&member).unwrap_or_default());
        match (operation, member) {
            (Operation::Subtract, member) => {
                // A grant that seems revoked and is not would be worse than an error.
                let is_meant = |own: &String| own == word || member.as_ref() == Ok(own);
                if !list.iter().any(is_meant) && !matches!(target.form, Form::Plain) {
                    return Err(illegal(format!("{word} is not in the list: {}", list.join(","))));
                }
                list.retain(|own| !is_meant(own));
            }
            (_, Ok(member)) if list.contains(&member) => {}
            (_, member) => list.push(member?),
        }
    }
    match schema["maxItems"].as_u64().filter(|most| list.len() as u64 > *most) {
        Some(most) => Err(illegal(format!("it takes at most {most} names"))),
        None => Ok(list),
    }
}

/// An entry as it is stored. What cannot be enforced as written is refused, never cut down.
fn member(form: Form, word: &str) -> Result<&str, Refusal> {
    let is_name = |name: &str| {
        !name.is_empty() && !name.starts_with(['+', '-']) && !name.contains(['*', '@'])
    };
    let is_host = |host: &str| is_name(&host.replacen('*', "x", 1));
    let is_user = |entry: &str| match entry.split_once('@') {
        Some((user, host)) => is_name(user) && is_host(host),
        None => is_name(entry),
    };
    let entry = word.strip_prefix('+').filter(|rest| !rest.is_empty()).unwrap_or(word);
    let unsigned = entry.strip_prefix('-').unwrap_or(entry);
    let (entry, is_valid, wanted) = match form {
        Form::Users => (entry, is_user(entry), "USER or USER@HOST"),
        Form::Acl(Members::Users, _) => {
            (entry, entry == "+" || is_user(unsigned), "[-]USER[@HOST]")
        }
        Form::Acl(Members::Hosts, _) => (entry, entry == "+" || is_host(unsigned), "[-]HOST"),
        Form::Names | Form::Acl(Members::Groups, _) => {
            let name = entry.strip_suffix("@*").unwrap_or(entry);
            (name, is_name(name), "a name alone, with no sign, * or @")
        }
        _ => return Ok(word),
    };
    is_valid
        .then_some(entry)
        .ok_or_else(|| illegal(format!("{word:?} cannot be honoured; write {wanted}")))
}

/// Sets a field. Null or an empty list removes it, and any maps that this leaves empty.
fn put(map: &mut Value, path: &[String], value: Value) {
    let Some((step, rest)) = path.split_first() else { return *map = value };
    put(&mut map[step], rest, value);
    if [Value::Null, json!([]), json!({})].contains(&map[step]) {
        map.as_object_mut().map(|map| map.remove(step));
    }
}

/// Mail needs both a relay and a domain, where Torque's attributes each stand alone.
fn settle_mail(before: &Value, mut spec: Value) -> Result<Value, Refusal> {
    let [relay, domain, from] =
        ["relay", "domain", "from"].map(|field| text_of(&spec["mail"][field]));
    let mail = match (relay, domain.as_deref()) {
        (_, Some("never")) => Value::Null,
        (Some(relay), Some(domain)) => {
            let from =
                from.map(|from| if from.contains('@') { from } else { format!("{from}@{domain}") });
            json!({"relay": relay, "domain": domain, "from": from})
        }
        _ if before["mail"].is_object() || spec["mail"].is_null() => Value::Null,
        _ => {
            return Err(ErrorCode::UnknownAttribute.because(
                "mail_from and mail_domain need a relay; set both at once: mail_relay = smtp://HOST, mail_domain = DOMAIN",
            ));
        }
    };
    put(&mut spec, &["mail".to_owned()], mail);
    Ok(spec)
}
