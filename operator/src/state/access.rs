//! Who may do what through the commands. Every call starts at [`State::authorise`].

use jiff::Timestamp;
use pbs_crds::{
    PbsQueueSpec, PbsSessionSpec, Role,
    attributes::{Acl, names_user},
};
use pbs_syntax::{ErrorCode, NodeName, Refusal, RunId};

use super::{
    State,
    admission::NO_POLICY,
    entry::Submitter,
    job::{GUEST, Job},
};

#[derive(Debug, Clone)]
pub enum Caller {
    /// A Unix user, as the node that passed the call on names them. `group` is their primary one.
    Local { node: NodeName, uid: u32, user: String, group: Option<String> },
    /// The holder of a kubeconfig, with the claims that the admission policy let through.
    Remote { claims: PbsSessionSpec, since: Timestamp },
}

/// What a caller has been found to be.
pub struct Rights<'a> {
    pub user: Option<&'a str>,
    pub guest_of: Option<&'a str>,
    /// When that namespace was created.
    pub guest_since: Timestamp,
    /// The caller's node and uid there.
    pub origin: Option<(&'a NodeName, u32)>,
    pub role: Role,
    /// Root on a submit host, who could become any user there.
    is_anyone: bool,
    sees_all_jobs: bool,
}

fn not_permitted() -> Refusal {
    ErrorCode::Unauthorized.because("operation not permitted")
}

impl Rights<'_> {
    pub fn owns(&self, job: &Job) -> bool {
        match &job.user {
            Some(user) => self.user == Some(user),
            None => {
                self.guest_of == Some(job.guest_namespace()) && self.guest_since <= job.created_at
            }
        }
    }

    pub fn may_end(&self, job: &Job) -> bool {
        self.role >= Role::Operator || self.owns(job)
    }

    pub fn may_list_all(&self) -> bool {
        self.sees_all_jobs || self.role >= Role::Operator
    }

    pub fn may_list(&self, job: &Job) -> bool {
        self.may_list_all() || self.owns(job)
    }

    /// Whether the caller may read the job's variables, arguments and output.
    pub fn may_read(&self, job: &Job) -> bool {
        // On a host nobody is a guest, so a manager there stands in for them.
        let stands_in = job.user.is_none() && self.role == Role::Manager && self.origin.is_some();
        self.is_anyone || stands_in || self.owns(job)
    }

    pub fn require(&self, right: fn(&Self, &Job) -> bool, job: &Job) -> Result<(), Refusal> {
        right(self, job).then_some(()).ok_or_else(not_permitted)
    }

    pub fn require_role(&self, least: Role) -> Result<(), Refusal> {
        (self.role >= least).then_some(()).ok_or_else(not_permitted)
    }

    /// Says who had something `done` to a job, with their `message`.
    pub fn on_request(&self, done: &str, message: Option<&str>) -> String {
        let message = message.map(|text| {
            format!(": {}", text[..text.floor_char_boundary(100)].replace(char::is_control, " "))
        });
        format!("{done} at request of {}{}", self.name(), message.unwrap_or_default())
    }

    pub fn name(&self) -> String {
        let name = self.user.unwrap_or(if self.role == Role::User { GUEST } else { "an operator" });
        self.origin.map_or_else(|| name.to_owned(), |(node, _)| format!("{name}@{node}"))
    }
}

impl State {
    pub(super) fn authorise<'a>(&self, caller: &'a Caller) -> Result<Rights<'a>, Refusal> {
        let sees_all_jobs = self.settings.query_other_jobs;
        let (node, uid, user) = match caller {
            Caller::Local { node, uid, user, .. } => (node, *uid, user),
            Caller::Remote { claims, since }
                if self.guard.as_ref().is_some_and(|guard| guard.since <= *since) =>
            {
                let (user, guest_of) = (
                    claims.user.as_deref().filter(|user| *user != GUEST),
                    claims.guest_of.as_deref(),
                );
                return Ok(Rights {
                    user,
                    guest_of,
                    guest_since: self.guests.since(guest_of.unwrap_or_default()),
                    origin: None,
                    role: claims.role,
                    is_anyone: false,
                    sees_all_jobs,
                });
            }
            Caller::Remote { .. } => return Err(ErrorCode::Unavailable.because(NO_POLICY)),
        };
        // Names are compared whole: a short name could match a node that anyone can add.
        let is_submit_host = node.is_outside()
            || self.settings.submit_hosts.iter().any(|host| host == node.as_str());
        // What a node says that it holds proves nothing; the job must say so too.
        let is_users_run = |id: &RunId| {
            let job = self.jobs.get(&id.job).filter(|job| job.user.as_ref() == Some(user));
            job.and_then(|job| job.runs.get(&id.attempt))
                .is_some_and(|run| run.node_names().any(|name| name == node))
        };
        if !is_submit_host
            && !self.nodes.get(node).is_some_and(|entry| entry.holds.keys().any(is_users_run))
        {
            return Err(ErrorCode::Unauthorized.because(format!(
                "{node} is not a submit host, and {user} has no job running there; an administrator can add \
                 {node} to spec.submitHosts of the PbsServer pbs, or to the chart's value server.submitHosts"
            )));
        }
        let role = match is_submit_host {
            true if uid == 0 || names_user(&self.settings.managers, user, node.as_str()) => {
                Role::Manager
            }
            true if names_user(&self.settings.operators, user, node.as_str()) => Role::Operator,
            _ => Role::User,
        };
        Ok(Rights {
            user: Some(user),
            guest_of: None,
            guest_since: Timestamp::MAX,
            origin: Some((node, uid)),
            role,
            is_anyone: is_submit_host && uid == 0,
            sees_all_jobs,
        })
    }

    /// Checks the lists of users and hosts. Only a node knows a user's groups, so it checks those.
    pub(super) fn check_acls(
        &self,
        (name, queue): (&str, &PbsQueueSpec),
        Submitter { user, host, .. }: Submitter,
    ) -> Result<(), Refusal> {
        let (server, host) = (&self.settings, host.map(NodeName::as_str));
        let server_hosts = Acl::new(&server.acl_hosts, server.acl_host_enable.or(Some(false)));
        let objection = if let Some(host_name) = host.filter(|_| !server_hosts.admits_host(host)) {
            format!(
                "host ACL rejected the submitting host: {host_name} is not in the server's aclHosts"
            )
        } else if !Acl::new(&server.acl_users, server.acl_user_enable).admits_user(user, host) {
            format!(
                "user ACL rejected the submitting user: user {user} is not in the server's aclUsers"
            )
        } else if Acl::new(&queue.acl_groups, queue.acl_group_enable).is_shut() {
            format!("group ACL rejected the submitting user: queue {name} lists no group")
        } else if !Acl::new(&queue.acl_users, queue.acl_user_enable).admits_user(user, host) {
            format!("user ACL rejected the submitting user: user {user}, queue {name}")
        } else if !Acl::new(&queue.acl_hosts, queue.acl_host_enable).admits_host(host) {
            format!(
                "host ACL rejected the submitting host: queue {name} takes jobs only from qsub on {}",
                queue.acl_hosts.join(", ")
            )
        } else {
            return Ok(());
        };
        Err(ErrorCode::Unauthorized
            .because(format!("{objection}; pick another queue, or ask a manager")))
    }
}
