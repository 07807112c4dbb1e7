//! Who may do what through the commands. Every call starts at [`State::authorise`].

use pbs_syntax::{ErrorCode, NodeName, Refusal};

use super::{State, job::Job};

/// A Unix user, as the node that passed the call on names them.
#[derive(Debug, Clone)]
pub struct Caller {
    pub node: NodeName,
    pub uid: u32,
    pub user: String,
}

/// What a caller has been found to be.
pub struct Rights<'a> {
    user: &'a str,
    is_manager: bool,
    sees_all_jobs: bool,
}

impl Rights<'_> {
    /// Whether the caller may cancel the job, and read its variables and output.
    pub fn controls(&self, job: &Job) -> bool {
        self.is_manager || job.user.as_deref() == Some(self.user)
    }

    pub fn sees(&self, job: &Job) -> bool {
        self.sees_all_jobs || self.controls(job)
    }

    pub fn check_control(&self, job: &Job) -> Result<(), Refusal> {
        self.controls(job)
            .then_some(())
            .ok_or_else(|| ErrorCode::Unauthorized.because("operation not permitted"))
    }
}

impl State {
    pub(super) fn authorise<'a>(&self, caller: &'a Caller) -> Result<Rights<'a>, Refusal> {
        let Caller { node, uid, user } = caller;
        // Names are compared whole: a short name could match a node that anyone can add.
        let is_submit_host = self.settings.submit_hosts.iter().any(|host| host == node.as_str());
        let mut jobs_there = self
            .nodes
            .get(node)
            .into_iter()
            .flat_map(|node| node.holds.keys())
            .filter_map(|run| self.jobs.get(&run.job));
        if !is_submit_host && !jobs_there.any(|job| job.user.as_ref() == Some(user)) {
            return Err(ErrorCode::Unauthorized.because(format!(
                "{node} is not a submit host, and {user} has no job running there; an administrator \
                 can add {node} to spec.submitHosts of the PbsServer pbs"
            )));
        }
        let is_manager = is_submit_host && (*uid == 0 || self.settings.managers.contains(user));
        Ok(Rights { user, is_manager, sees_all_jobs: self.settings.query_other_jobs })
    }
}
