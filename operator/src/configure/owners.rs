//! Says when Helm, Git or a manifest also sets what `qmgr` changes, and what will come of that.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::Value;

/// Who will apply the object again, and what that does to a value that was changed meanwhile.
fn applier(entry: &ManagedFieldsEntry) -> Option<(String, &'static str)> {
    let is_server_side = entry.operation.as_deref() == Some("Apply");
    let manager = entry.manager.as_deref()?;
    let is_git =
        ["kustomize-controller", "helm-controller", "argocd-controller"].contains(&manager);
    Some(match (manager, is_server_side) {
        ("helm", true) => (
            "Helm".to_owned(),
            "make the same change in the chart's values, or the next helm upgrade stops at a conflict \
             (and with --force-conflicts undoes it)",
        ),
        ("helm", false) => (
            "Helm".to_owned(),
            "make the same change in the chart's values, or a later helm upgrade may undo it",
        ),
        _ if is_git => {
            (format!("Git ({manager})"), "make the same change there, or a later sync undoes it")
        }
        ("kubectl-client-side-apply", _) | (_, true) => (
            format!("a manifest ({manager})"),
            "make the same change there, or applying it again undoes it or stops at a conflict",
        ),
        _ => return None,
    })
}

/// Each applier with the fields of the spec that it sets.
fn appliers(object: &DynamicObject) -> impl Iterator<Item = ((String, &'static str), &Value)> {
    let entries = object.managed_fields().iter().filter(|entry| entry.subresource.is_none());
    entries.filter_map(|entry| Some((applier(entry)?, &entry.fields_v1.as_ref()?.0["f:spec"])))
}

/// The fields that a patch sets or removes and that are `owned`, each with whether it is removed.
fn overlap(patch: &Value, owned: &Value, path: &str) -> Vec<(String, bool)> {
    match patch.as_object() {
        _ if owned.is_null() => Vec::new(),
        None => vec![(path.to_owned(), patch.is_null())],
        Some(fields) => fields
            .iter()
            .flat_map(|(key, inner)| {
                overlap(inner, &owned[format!("f:{key}")], &format!("{path}.{key}"))
            })
            .collect(),
    }
}

pub fn on_change(object: &DynamicObject, patch: &Value) -> Vec<String> {
    let mut notices = Vec::new();
    for ((who, consequence), owned) in appliers(object) {
        for (field, is_removed) in overlap(patch, owned, "spec") {
            let consequence = if is_removed { COMES_BACK } else { consequence };
            notices.push(format!("{field} is also set by {who}; {consequence}"));
        }
    }
    notices
}

const COMES_BACK: &str = "remove it there too, or it comes back";

pub fn on_deletion(object: &DynamicObject) -> Vec<String> {
    appliers(object)
        .map(|((who, _), _)| format!("it is also defined by {who}; {COMES_BACK}"))
        .collect()
}
