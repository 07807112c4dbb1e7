//! The CustomResourceDefinitions: the schemas of the types, and the rules that span fields.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::{PbsJob, PbsNode, PbsQueue, PbsReservation, PbsServer, PbsSession};

const SIZE: &str = r"^ *[0-9]*\.?[0-9]+ *([kKmMgGtTpPeE][iI]?)?[bBwW]? *$";
const TIME: &str = r"^ *([0-9]+:){0,3}[0-9]+(\.[0-9]+)? *$";

/// The definitions, as `kubectl apply` takes them.
pub fn definitions() -> [Value; 6] {
    [
        definition::<PbsJob>(job_rules),
        definition::<PbsNode>(optional_spec),
        definition::<PbsReservation>(|_| {}),
        definition::<PbsSession>(|_| {}),
        definition::<PbsQueue>(optional_spec),
        definition::<PbsServer>(|schema| {
            optional_spec(schema);
            let name = rule("self.metadata.name == 'pbs'", "the one PbsServer must be named pbs");
            schema["x-kubernetes-validations"] = json!([name]);
        }),
    ]
}

/// YAML that Kubernetes' own parser reads back as the same values.
pub fn to_yaml(value: &impl serde::Serialize) -> Result<String, impl std::error::Error> {
    serde_saphyr::to_string(value)
}

fn definition<K: CustomResourceExt>(adjust: impl FnOnce(&mut Value)) -> Value {
    let mut definition = json!(K::crd());
    let schema = &mut definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    // Flux and Helm take an object with no status for finished.
    if let Some(status) = schema["properties"].get_mut("status") {
        status["default"] = json!({"observedGeneration": -1});
    }
    adjust(schema);
    tidy(schema);
    definition
}

/// Unwraps doc comments, and drops the integer formats that the API server warns about.
fn tidy(schema: &mut Value) {
    let Value::Object(fields) = schema else { return };
    if let Some(Value::String(text)) = fields.get_mut("description") {
        *text = text.replace('\n', " ");
    }
    if fields.get("format").and_then(Value::as_str).is_some_and(|format| format.starts_with("uint"))
    {
        fields["format"] = json!("int64");
    }
    fields.values_mut().for_each(tidy);
}

fn optional_spec(schema: &mut Value) {
    schema["properties"]["spec"]["default"] = json!({});
}

fn rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

/// Comparing optionals would be shorter, but the API server cannot bound its cost.
fn same(field: &str) -> String {
    format!(
        "(has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field}))"
    )
}

fn job_rules(schema: &mut Value) {
    // Tracking who owns each field is much of what a write costs, and these have one owner each.
    schema["properties"]["status"]["x-kubernetes-map-type"] = json!("atomic");
    schema["properties"]["spec"]["properties"]["env"]["x-kubernetes-map-type"] = json!("atomic");

    // Checking hundreds of running elements against a schema on every write would only check the operator.
    schema["properties"]["status"]["properties"]["runs"]["items"] =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});

    let amendments = &mut schema["properties"]["status"]["properties"]["amendments"];
    *amendments = json!({"type": "object", "description": amendments["description"], "x-kubernetes-preserve-unknown-fields": true});
    let spec = &mut schema["properties"]["spec"];
    let fields = spec["properties"].as_object().into_iter().flat_map(|fields| fields.keys());
    let unchanged: Vec<_> = fields
        .filter(|field| *field != "cancel")
        .map(|field| same(&format!("spec.{field}")))
        .collect();

    spec["x-kubernetes-validations"] = json!([
        rule(
            "has(self.script) != has(self.command) || has(self.interactive) && self.interactive",
            "give either a script or a command"
        ),
        rule(&same("user"), "a job's user cannot be changed"),
    ]);
    let matches = |name: &str, pattern: &str, example: &str| {
        let value = format!("self['{name}']");
        rule(
            &format!(
                "!('{name}' in self) || type({value}) == int || {value}.matches(r'{pattern}')"
            ),
            &format!("{name} must be written like {example}"),
        )
    };
    spec["properties"]["resources"]["x-kubernetes-validations"] =
        json!([matches("walltime", TIME, "01:30:00, or as seconds"), matches("mem", SIZE, "16gb")]);
    // The bound lets the API server work out what the two patterns can cost.
    spec["properties"]["resources"]["additionalProperties"]["maxLength"] = json!(65_536);

    schema["x-kubernetes-validations"] = json!([rule(
        &format!(
            "self.spec == oldSelf.spec \
             || !oldSelf.?status.?startedAt.hasValue() && !oldSelf.?status.?finishedAt.hasValue() || {}",
            unchanged.join(" && ")
        ),
        "a job that has started or ended can only be cancelled; apply the change under a new name",
    )]);
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path};

    use super::*;

    #[test]
    fn generated_files_are_current() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let policy = fs::read_to_string(root.join("crds/policy.yaml")).unwrap();
        let policy =
            policy.replace("serviceaccount:kube-pbs:", "serviceaccount:{{ .Release.Namespace }}:");
        let mut files =
            vec![("charts/kube-pbs/templates/policy.yaml".to_owned(), "crds/policy.yaml", policy)];
        for definition in definitions() {
            let plural = definition["spec"]["names"]["plural"].as_str().unwrap();
            let copy = |folder| {
                (format!("{folder}/{plural}.yaml"), "the Rust types", to_yaml(&definition).unwrap())
            };
            files.extend(["crds", "charts/kube-pbs/crds"].map(copy));
        }
        let headed = |(path, source, body)| {
            (path, format!("# Generated by `cargo xtask generate`. Edit {source} instead.\n{body}"))
        };
        let reference =
            ("docs/resources.md".to_owned(), crate::reference::reference(&definitions()));
        for (path, text) in files.into_iter().map(headed).chain([reference]) {
            if env::var_os("KUBE_PBS_GENERATE").is_some() {
                fs::write(root.join(&path), &text).unwrap();
            }
            let is_current = fs::read_to_string(root.join(&path)).is_ok_and(|found| found == text);
            assert!(is_current, "{path} is out of date; run `cargo xtask generate`");
        }
    }
}
