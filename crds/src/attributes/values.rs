//! Reading what someone typed as the value of a field, by the field's schema.

use std::sync::LazyLock;

use jiff::Timestamp;
use kube::CustomResourceExt;
use pbs_syntax::{
    Duration, ErrorCode, Refusal, Size,
    qmgr::{Kind, Operation},
};
use regex::Regex;
use serde_json::{Value, json};

use crate::{PbsNode, PbsQueue, PbsReservation, PbsServer};

pub(super) fn illegal(detail: impl Into<String>) -> Refusal {
    ErrorCode::IllegalValue.because(detail)
}

pub(super) fn spec_schema(kind: Kind) -> &'static Value {
    static DEFINITIONS: LazyLock<[Value; 4]> = LazyLock::new(|| {
        [PbsServer::crd(), PbsQueue::crd(), PbsNode::crd(), PbsReservation::crd()]
            .map(|definition| json!(definition))
    });
    let version = &DEFINITIONS[kind as usize]["spec"]["versions"][0];
    &version["schema"]["openAPIV3Schema"]["properties"]["spec"]
}

pub(super) fn schema_at(kind: Kind, path: &[String]) -> &'static Value {
    path.iter().fold(spec_schema(kind), |schema, step| {
        schema["properties"].get(step).unwrap_or(&schema["additionalProperties"])
    })
}

pub(super) fn flag(text: &str) -> Result<bool, Refusal> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "0" => Ok(false),
        _ => Err(illegal(format!("{text:?} is neither True nor False"))),
    }
}

/// Refuses what the API server would, so that an import is sure to apply.
pub(super) fn read(schema: &Value, text: &str) -> Result<Value, Refusal> {
    if let Some(choices) = schema["enum"].as_array() {
        let choices: Vec<_> = choices.iter().filter_map(Value::as_str).collect();
        let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
        return choice
            .map(|choice| json!(choice))
            .ok_or_else(|| illegal(format!("{text:?} is not one of {}", choices.join(", "))));
    }
    match (schema["type"].as_str(), schema["pattern"].as_str()) {
        (Some("boolean"), _) => flag(text).map(Value::from),
        (Some(kind @ ("integer" | "number")), _) => {
            let least = schema["minimum"].as_f64().unwrap_or(i32::MIN.into());
            let most = schema["maximum"].as_f64().unwrap_or(i32::MAX.into());
            let number = match kind {
                "integer" => text.parse::<i64>().ok().map(Value::from),
                _ => text.parse::<f64>().ok().map(Value::from),
            };
            number
                .filter(|number| number.as_f64().is_some_and(|at| (least..=most).contains(&at)))
                .ok_or_else(|| illegal(format!("{text:?} is not a number from {least} to {most}")))
        }
        _ if schema["format"] == "date-time" => (text.parse::<Timestamp>().map(|at| json!(at)))
            .map_err(|_| illegal(format!("{text:?} is not a time such as 2030-12-24T08:00:00Z"))),
        (_, Some(pattern)) if !Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text)) => {
            Err(illegal(format!("{text:?} does not have the form {pattern}")))
        }
        _ => Ok(json!(text)),
    }
}

/// `old += change` or `old -= change`, for numbers, lengths of time and sizes.
pub(super) fn sum(old: &str, operation: Operation, change: &str) -> Result<String, Refusal> {
    let whole = |old: u64, change: u64| match operation {
        Operation::Subtract => old.checked_sub(change),
        _ => old.checked_add(change),
    };
    let result = if let (Ok(old), Ok(change)) = (old.parse::<f64>(), change.parse::<f64>()) {
        Some(if operation == Operation::Subtract { old - change } else { old + change }.to_string())
    } else if let (Ok(Duration(old)), Ok(Duration(change))) = (old.parse(), change.parse()) {
        whole(old, change).map(|seconds| Duration(seconds).to_string())
    } else if let (Ok(Size(old)), Ok(Size(change))) = (old.parse(), change.parse()) {
        whole(old, change).map(|bytes| Size(bytes).to_string())
    } else {
        None
    };
    result.ok_or_else(|| illegal(format!("{old:?} cannot be changed by {change:?}; set it with =")))
}
