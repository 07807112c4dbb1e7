//! Who may change the server, its queues, its nodes and its reservations through the commands.
//!
//! The operator makes these changes with its own rights, so each role gets here exactly what the
//! chart's roles give it in Kubernetes.

use kube::api::ObjectMeta;
use pbs_crds::{PbsReservation, Role, attributes};
use pbs_protocol::{Answer, Change, Configure, ReservationView};
use pbs_syntax::{ErrorCode, NodeName, qmgr::Kind};

use super::{Caller, State, nodes::NodeEntry};

/// Leave to make a change, with what is known of its object.
#[derive(Default)]
pub struct Permit {
    /// The resource's name.
    pub name: String,
    /// The user and the submit host, for a caller without a kubeconfig.
    pub local: Option<(String, NodeName)>,
    /// Whether it is a node that the operator makes a `PbsNode` for by itself.
    pub joins_by_itself: bool,
    /// Whether it is a node that Kubernetes knows.
    pub has_machine: bool,
    pub is_cordoned: bool,
}

/// An object's UID and generation.
pub type Version = (Option<String>, Option<i64>);

pub fn version(metadata: &ObjectMeta) -> Version {
    (metadata.uid.clone(), metadata.generation)
}

impl State {
    pub fn permit(&self, caller: &Caller, request: &Configure) -> Answer<Permit> {
        let Configure { kind, change, .. } = request;
        let rights = self.authorise(caller)?;
        let (needed, who) = match (kind, change) {
            (Kind::Queue | Kind::Node, Change::Edit(_)) => {
                (Role::Operator, "an operator or a manager")
            }
            _ => (Role::Manager, "a manager"),
        };
        if rights.role < needed {
            return Err(
                ErrorCode::Unauthorized.because(format!("operation not permitted; it takes {who}"))
            );
        }
        let mut permit = Permit {
            name: attributes::object_name(*kind, &request.name)?,
            local: rights
                .user
                .zip(rights.origin)
                .map(|(user, (host, _))| (user.to_owned(), host.clone())),
            ..Permit::default()
        };
        if let Some((name, node)) = self.node_called(&permit.name).filter(|_| *kind == Kind::Node) {
            permit.name = name.to_string();
            permit.joins_by_itself = node.is_expected();
            permit.has_machine = node.machine.is_some();
            permit.is_cordoned = node.machine.as_ref().is_some_and(|machine| machine.is_cordoned);
        }
        let name = &permit.name;
        match (kind, change) {
            (Kind::Server, Change::Create(_) | Change::Delete) => {
                Err(ErrorCode::InvalidRequest.because("the server is installed and removed with Helm"))
            }
            (Kind::Queue, Change::Delete) if self.counts_of(name).unfinished() > 0 => {
                Err(ErrorCode::QueueBusy.because("move or delete its jobs first"))
            }
            // It would be back in a moment, and no longer offline.
            (Kind::Node, Change::Delete) if permit.joins_by_itself => {
                Err(ErrorCode::InvalidRequest.because(format!(
                    "the Node {name} would join again at once; take it offline with pbsnodes -o, or \
                     first delete the Node or keep it out of the server's nodeTemplates"
                )))
            }
            _ => Ok(permit),
        }
    }

    /// The node of this name, or else the only one with this name before its first dot.
    fn node_called(&self, name: &str) -> Option<(&NodeName, &NodeEntry)> {
        self.nodes.get_key_value(&NodeName::from(name)).or_else(|| {
            let mut alike = self.nodes.iter().filter(|(own, _)| own.answers_to(name));
            alike.next().filter(|_| alike.next().is_none())
        })
    }

    /// The version of an object that commands are now answered from.
    pub fn version_of(&self, kind: Kind, name: &str) -> Option<Version> {
        let metadata = match kind {
            Kind::Server => &self.server.as_ref()?.metadata,
            Kind::Queue => &self.queues.get(name)?.metadata,
            Kind::Node => &self.nodes.get(&NodeName::from(name))?.object.as_ref()?.metadata,
            Kind::Reservation => {
                &self.reservations.objects().find(|(own, _)| *own == name)?.1.metadata
            }
        };
        Some(version(metadata))
    }

    pub fn query_reservations(&self, caller: &Caller) -> Answer<Vec<ReservationView>> {
        self.authorise(caller)?;
        let view = |(name, object): (&String, &PbsReservation)| ReservationView {
            name: name.clone(),
            spec: object.spec.clone(),
            status: object.status.clone().unwrap_or_default(),
        };
        Ok(self.reservations.objects().map(view).collect())
    }
}
