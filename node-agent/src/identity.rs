//! Which account a job runs as on this node, and whether it may.

use pbs_crds::attributes::Acl;
use pbs_protocol::{JobContext, RunAs};
use pbs_supervisor::Account;
use pbs_syntax::{NodeName, Outcome};

use crate::{
    accounts::LookupError,
    host::{Host, decline, refuse},
};

impl Host {
    pub async fn account(&self, job: &JobContext, node: &NodeName) -> Result<Account, Outcome> {
        let explain = |what: String| {
            move |error| match error {
                LookupError::Unknown => refuse(format!(
                    "there is no {what} on {node}; check the name, or create it there"
                )),
                LookupError::Failed(_) => decline(error),
            }
        };
        let mut account = match &job.run_as {
            RunAs::Guest(guest) => {
                let home = self.spool.guest_home(guest);
                let own = Account {
                    name: "guest".to_owned(),
                    uid: guest.uid,
                    gid: guest.uid,
                    groups: Vec::new(),
                    home,
                    shell: "/bin/sh".into(),
                };
                match &self.settings.sandbox {
                    Some(sandbox) => Account {
                        home: own.home,
                        shell: own.shell,
                        ..self.accounts.user(&sandbox.guest_account).await.map_err(decline)?
                    },
                    None => match self.accounts.user(&guest.uid.to_string()).await {
                        Err(LookupError::Unknown) => own,
                        Err(error) => return Err(decline(error)),
                        Ok(user) => {
                            return Err(refuse(format!(
                                "the guest's uid {} is {}'s on {node}",
                                guest.uid, user.name
                            )));
                        }
                    },
                }
            }
            RunAs::User { name, uid, may_be_system } => {
                // `getent` also takes a uid for a name, which would get around a grant by name.
                let found = self.accounts.user(name).await;
                let found = found.and_then(|account| {
                    if account.name == *name { Ok(account) } else { Err(LookupError::Unknown) }
                });
                let account = found.map_err(explain(format!("user {name}")))?;
                if let Some(uid) = uid.filter(|uid| *uid != account.uid) {
                    return Err(refuse(format!(
                        "{name} has uid {uid} on the submit host but {} on {node}",
                        account.uid
                    )));
                }
                if pbs_syntax::is_system_uid(account.uid) && !may_be_system {
                    return Err(refuse(format!(
                        "{name} is a system account on {node}; run as an ordinary user, or list it in the PbsServer's systemUsers"
                    )));
                }
                account
            }
        };
        if let Some(group) = &job.options.group {
            account.gid =
                self.accounts.group(group).await.map_err(explain(format!("group {group}")))?;
            if !account.groups.contains(&account.gid) {
                return Err(refuse(format!(
                    "{} is not in group {group} on {node}; name a group that `id` lists",
                    account.name
                )));
            }
        }
        Ok(account)
    }

    pub async fn check_groups(&self, account: &Account, acl: &[String]) -> Result<(), Outcome> {
        let mut own = Vec::new();
        for entry in acl {
            let group = entry.strip_prefix('-').unwrap_or(entry);
            match self.accounts.group(group).await {
                Ok(gid) if account.groups.contains(&gid) => own.push(group),
                Ok(_) | Err(LookupError::Unknown) => {}
                Err(error) => return Err(decline(error)),
            }
        }
        Acl::new(acl, None).admits_member(&own).then_some(()).ok_or_else(|| {
            refuse(format!(
                "group ACL rejected {}: the queue's groups are {}; pick another queue",
                account.name,
                acl.join(", ")
            ))
        })
    }
}
