//! The site as manifests, or as values for the chart.

use std::collections::BTreeMap;

use pbs_crds::{Mode, NodeTemplate, PbsNodeSpec, SlotKind};
use pbs_syntax::qmgr::Kind;
use serde_json::{Map, Value, from_value, json};

use super::site::Site;

/// The label that each kubelet gives its Node.
const HOST_NAME: &str = "kubernetes.io/hostname";

/// As under Torque, only these nodes run jobs, and they run nothing else.
fn template(site: &Site, name: &str, nodes: &[&String]) -> NodeTemplate {
    let selector =
        json!({"matchExpressions": [{"key": HOST_NAME, "operator": "In", "values": nodes}]});
    NodeTemplate {
        name: name.to_owned(),
        selector: from_value(selector).ok(),
        mode: Some(Mode::Dedicated),
        slots: Some(SlotKind::Auto),
        ..site.template.clone()
    }
}

fn server(site: &Site, mut templates: Vec<NodeTemplate>) -> Value {
    if templates.is_empty() && site.template != NodeTemplate::default() {
        templates.push(NodeTemplate { name: "all".to_owned(), ..site.template.clone() });
    }
    let mut spec = site.server();
    if !templates.is_empty() {
        spec["nodeTemplates"] = json!(templates);
    }
    spec
}

pub fn manifests(site: &Site) -> Vec<Value> {
    let nodes: Vec<_> = site.all(Kind::Node).map(|(name, _)| name).collect();
    let templates = (!nodes.is_empty()).then(|| template(site, "imported", &nodes));
    let manifest = |kind: Kind, name: &str, spec: &Value| json!({"apiVersion": "kube-pbs.io/v1alpha1", "kind": format!("Pbs{}", kind.title()), "metadata": {"name": name}, "spec": spec});
    let server = manifest(
        Kind::Server,
        pbs_syntax::ServerName::DEFAULT,
        &server(site, templates.into_iter().collect()),
    );
    let others = site.specs.iter().filter(|((kind, _), _)| *kind != Kind::Server);
    [server]
        .into_iter()
        .chain(others.map(|((kind, name), spec)| manifest(*kind, name, spec)))
        .collect()
}

/// Helm cannot own the `PbsNode`s, which the operator makes, so like nodes share a template.
pub fn values(site: &mut Site) -> Value {
    let (mut groups, mut marked) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (name, spec) in site.all(Kind::Node) {
        let PbsNodeSpec { np, properties, offline, note } =
            from_value(spec.clone()).unwrap_or_default();
        groups.entry((np, properties)).or_default().push(name);
        marked.extend((offline || note.is_some()).then(|| {
            format!("the chart has no value for the state and note of {name}; set them with pbsnodes -o and -N")
        }));
    }
    let templates = groups.into_iter().map(|((np, properties), nodes)| NodeTemplate {
        np,
        properties,
        ..template(site, &format!("like-{}", nodes[0]), &nodes)
    });
    let specs = |kind| {
        site.all(kind).map(|(name, spec)| (name.clone(), spec.clone())).collect::<Map<_, _>>()
    };
    let mut values = json!({"server": server(site, templates.collect())});
    if site.has_all_queues {
        values["queues"] = specs(Kind::Queue).into();
        // Null takes the chart's own defaults away, among them a queue that is open to all.
        for (section, key) in [("queues", "batch"), ("server", "defaultQueue")] {
            values[section][key] = values[section][key].take();
        }
    }
    if site.all(Kind::Reservation).next().is_some() {
        values["reservations"] = specs(Kind::Reservation).into();
    }
    site.notes.extend(marked);
    values
}
