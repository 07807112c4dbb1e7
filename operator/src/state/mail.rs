//! Which events of a job are mailed, and to whom. An array counts as one job.

use pbs_crds::{Phase, Reason};
use uuid::Uuid;

use super::{Effect, State, job::Job};

#[derive(Debug)]
pub struct Mail {
    pub relay: String,
    pub from: String,
    pub to: Vec<String>,
    pub subject: String,
    pub body: String,
}

impl State {
    pub(super) fn mail_warning(&self, job: &Job) -> Option<String> {
        let is_asked_for = job
            .options
            .mail_points
            .as_deref()
            .map_or(job.options.mail_users.is_some(), |points| !matches!(points, "n" | "p"));
        (is_asked_for && self.settings.mail.is_none())
            .then(|| "no mail is sent, because the server has no mail relay".to_owned())
    }

    pub(super) fn mail_begin(&mut self, uid: Uuid) {
        self.mail(uid, "b", "Begun execution".to_owned());
    }

    pub(super) fn mail_end(&mut self, uid: Uuid) {
        let Some(ending) = self.jobs.get(&uid).and_then(|job| job.ending.as_ref()) else { return };
        let (points, headline) = match (ending.phase(), ending.remark.reason) {
            (Phase::Succeeded, _) => ("e", "Execution terminated"),
            (_, Reason::NonZeroExit | Reason::ElementsFailed) => ("ef", "Execution terminated"),
            (_, Reason::Cancelled) => ("e", "Job deleted"),
            _ => ("aef", "Aborted by PBS Server"),
        };
        let status =
            ending.exit_status.map(|status| format!("\nExit_status={status}")).unwrap_or_default();
        self.mail(uid, points, format!("{headline}\n{}{status}", ending.remark.comment));
    }

    /// Sends `news` if the job has asked for any of `points`.
    fn mail(&mut self, uid: Uuid, points: &str, news: String) {
        let (Some(job), Some(settings)) = (self.jobs.get(&uid), &self.settings.mail) else {
            return;
        };
        let (options, id) = (&job.options, job.id());
        let users = options
            .mail_users
            .as_ref()
            .or(job.user.as_ref())
            .into_iter()
            .flat_map(|users| users.split(','))
            .map(str::trim);
        let to: Vec<_> = users
            .map(|user| {
                if user.contains('@') {
                    user.to_owned()
                } else {
                    format!("{user}@{}", settings.domain)
                }
            })
            .collect();
        if to.is_empty()
            || !options
                .mail_points
                .as_deref()
                .unwrap_or("a")
                .contains(|point| points.contains(point))
        {
            return;
        }
        let (name, host) = (
            options.job_name.as_deref().unwrap_or_default(),
            job.exec_host.as_deref().unwrap_or("--"),
        );
        let mail = Mail {
            relay: settings.relay.clone(),
            from: settings.from.clone().unwrap_or_else(|| format!("adm@{}", settings.domain)),
            to,
            subject: format!("PBS JOB {id}"),
            body: format!("PBS Job Id: {id}\nJob Name:   {name}\nExec host:  {host}\n{news}\n"),
        };
        self.effects.push(Effect::Mail(Box::new(job.key.reference()), mail));
    }
}
