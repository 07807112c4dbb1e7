//! The server's objects of every kind, in the one form that `qmgr` lists and prints.

use pbs_crds::attributes;
use pbs_protocol::{Answer, NodeView, QueueView, ReservationView, ServerView};
use pbs_syntax::{NodeName, qmgr::Kind};
use serde_json::{Value, json};

use crate::{cluster, pbsnodes, server::Server};

/// An object of any kind.
pub struct Object {
    pub kind: Kind,
    pub name: String,
    pub spec: Value,
    /// What `list` shows.
    pub attributes: Vec<(String, String)>,
}

impl Object {
    pub fn answers_to(&self, name: &str) -> bool {
        match self.kind {
            Kind::Node => NodeName::from(self.name.as_str()).answers_to(name),
            kind => attributes::object_name(kind, name).is_ok_and(|name| name == self.name),
        }
    }
}

impl From<ServerView> for Object {
    fn from(ServerView { spec, jobs, version, .. }: ServerView) -> Self {
        let name =
            pbs_syntax::ServerName::or_default(spec.server_name.as_deref().unwrap_or_default());
        let attributes = attributes::list_server(&spec, &jobs, &version);
        Self { kind: Kind::Server, name: name.to_string(), spec: json!(spec), attributes }
    }
}

impl From<QueueView> for Object {
    fn from(QueueView { name, spec, jobs, .. }: QueueView) -> Self {
        let attributes = attributes::list_queue(&spec, &jobs);
        Self { kind: Kind::Queue, name, spec: json!(spec), attributes }
    }
}

impl From<NodeView> for Object {
    fn from(node: NodeView) -> Self {
        let attributes = pbsnodes::torque_attributes(&node);
        Self { kind: Kind::Node, name: node.name.to_string(), spec: json!(node.spec), attributes }
    }
}

impl From<ReservationView> for Object {
    fn from(ReservationView { name, spec, status }: ReservationView) -> Self {
        let state = status.conditions.first().map(|condition| condition.reason.clone());
        let reported =
            [("state", state.unwrap_or_default()), ("assigned_nodes", status.nodes.join(","))];
        let (kind, spec) = (Kind::Reservation, json!(spec));
        Self { kind, name, attributes: attributes::list(kind, &spec, &reported), spec }
    }
}

pub async fn all(server: &Server, kind: Kind) -> Answer<Vec<Object>> {
    fn objects(views: Vec<impl Into<Object>>) -> Vec<Object> {
        views.into_iter().map(Into::into).collect()
    }
    Ok(match kind {
        Kind::Server => vec![cluster::server(server).await?.into()],
        Kind::Queue => objects(cluster::queues(server).await?),
        Kind::Node => objects(cluster::nodes(server).await?),
        Kind::Reservation => objects(cluster::reservations(server).await?),
    })
}
