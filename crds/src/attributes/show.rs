//! A spec as Torque's attributes.

use pbs_syntax::{
    Duration, ResourceList,
    qmgr::{Kind, Operation, Setting},
};
use serde_json::{Value, json};

use super::{Form, Support, Target, at, row, table};
use crate::{JobCounts, PbsQueueSpec, PbsServerSpec};

pub(super) fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::Bool(flag) => Some(if *flag { "True" } else { "False" }.to_owned()),
        Value::Number(number) => number.as_f64().map(|number| number.to_string()),
        Value::String(text) => Some(text.clone()),
        _ => None,
    }
}

/// The value of a field, or the members of a list.
pub(super) fn shown(spec: &Value, target: &Target) -> Vec<String> {
    let value = at(spec, &target.path);
    let members = value.as_array().into_iter().flatten().filter_map(text_of);
    let text = match (target.form, &target.key) {
        (Form::Features, _) if value.is_array() => Some(members.collect::<Vec<_>>().join(":")),
        _ if value.is_array() => return members.collect(),
        (Form::Days, _) if spec["repeat"].is_object() => {
            return crate::reservation::DAYS.map(String::from).into();
        }
        (Form::AclSwitch(list), _) if value.is_null() => {
            spec[list].is_array().then(|| "True".to_owned())
        }
        (Form::QueueType, _) => {
            Some(if value == "route" { "Route" } else { "Execution" }.to_owned())
        }
        (Form::NodeState, _) => Some(if value == true { "offline" } else { "free" }.to_owned()),
        (Form::Defaults | Form::Bounds, Some(resource)) => {
            let list = serde_json::from_value::<ResourceList>(spec[&target.path[0]].clone());
            list.ok().and_then(|list| list.normalised().shown(resource))
        }
        (Form::Time, _) => text_of(value)
            .map(|text| text.parse::<Duration>().map_or(text, |time| time.to_string())),
        _ if target.name == "Priority" && value == 0 => None,
        _ => text_of(value),
    };
    text.into_iter().collect()
}

/// What is set of one row: one attribute, or one for each resource or name.
fn of_row(spec: &Value, name: &'static str, support: Support) -> Vec<(String, Vec<String>)> {
    let Support::Field(path, form) = support else { return Vec::new() };
    let keys = match path.split_once(".*") {
        Some((map, _)) => {
            let entries = at(spec, map.split('.')).as_object().into_iter().flatten();
            entries.map(|(key, _)| Some(key.as_str())).collect()
        }
        None => vec![None],
    };
    // A key that could not be typed is left out, since it might read as another command.
    let targets = keys.into_iter().filter_map(|key| Target::new(name, path, form, key).ok());
    let attribute = |target: Target| {
        let label =
            target.key.as_ref().map_or_else(|| name.to_owned(), |key| format!("{name}.{key}"));
        Some((label, shown(spec, &target))).filter(|(_, values)| !values.is_empty())
    };
    targets.filter_map(attribute).collect()
}

/// The settings that would rebuild a spec: `=` for a list's first member, and `+=` for the others.
pub fn print(kind: Kind, spec: &Value) -> Vec<Setting> {
    let mut settings = Vec::new();
    for (label, values) in table::rows(kind).flat_map(|(name, support)| of_row(spec, name, support))
    {
        let operations = [Operation::Set].into_iter().chain(std::iter::repeat(Operation::Add));
        settings
            .extend(operations.zip(values).map(|(how, value)| Setting::new(&label, how, value)));
    }
    settings
}

/// The attributes of a spec, with those that are `reported` in their places.
pub fn list(kind: Kind, spec: &Value, reported: &[(&str, String)]) -> Vec<(String, String)> {
    let mut attributes = Vec::new();
    for (name, support) in table::rows(kind) {
        match reported.iter().find(|(label, _)| *label == name) {
            Some((_, value)) if value.is_empty() => {}
            Some((_, value)) => attributes.push((name.to_owned(), value.clone())),
            None => attributes.extend(
                of_row(spec, name, support)
                    .into_iter()
                    .map(|(label, values)| (label, values.join(","))),
            ),
        }
    }
    attributes
}

/// Whether asking for an attribute, as in `list queue batch resources_max`, shows this label.
pub fn selects(kind: Kind, asked: &str, label: &str) -> bool {
    row(kind, asked).is_some_and(|(name, _, key)| match key {
        Some(key) => label.eq_ignore_ascii_case(&format!("{name}.{key}")),
        None => {
            label.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        }
    })
}

fn counts(jobs: &JobCounts) -> [(&'static str, String); 2] {
    let JobCounts { queued, held, waiting, running, completed } = jobs;
    let states = format!(
        "Transit:0 Queued:{queued} Held:{held} Waiting:{waiting} Running:{running} Exiting:0 Complete:{completed} "
    );
    [("total_jobs", (jobs.unfinished() + completed).to_string()), ("state_count", states)]
}

pub fn list_server(spec: &PbsServerSpec, jobs: &JobCounts, version: &str) -> Vec<(String, String)> {
    let state = if spec.scheduling { "Active" } else { "Idle" };
    let own = [("server_state", state.to_owned()), ("pbs_version", version.to_owned())];
    list(Kind::Server, &json!(spec), &[own, counts(jobs)].concat())
}

pub fn list_queue(spec: &PbsQueueSpec, jobs: &JobCounts) -> Vec<(String, String)> {
    list(Kind::Queue, &json!(spec), &counts(jobs))
}
