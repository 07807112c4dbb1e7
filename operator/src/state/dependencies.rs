//! Holding a job until other jobs have done what it waits for.

use std::collections::{BTreeSet, HashMap, HashSet};

use pbs_crds::{PbsJobStatus, Phase, Reason};
use pbs_syntax::{
    Dependency, ErrorCode, JobNumber, Parent, Quorum, Refusal, Relation, Terms, Trigger,
};
use uuid::Uuid;

use super::{
    State,
    job::{Job, Remark},
    status::element_phase,
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum JobKey {
    Number(JobNumber),
    Name(String, String),
}

/// The jobs whose dependencies name each job, which need not exist yet.
#[derive(Default)]
pub struct Dependents(HashMap<JobKey, BTreeSet<Uuid>>);

fn dependencies_of(job: &Job) -> &[Dependency] {
    job.terms.as_ref().map_or(&[], |terms| &terms.dependencies.list)
}

fn related(job: &Job, relation: Relation) -> impl Iterator<Item = &Dependency> {
    dependencies_of(job).iter().filter(move |dependency| dependency.relation == relation)
}

fn keys_named_by(job: &Job) -> impl Iterator<Item = JobKey> {
    dependencies_of(job).iter().map(|dependency| match &dependency.parent {
        Parent::Id(id) => JobKey::Number(id.number),
        Parent::Name(name) => JobKey::Name(job.key.namespace.clone(), name.clone()),
    })
}

fn releases_needed(job: &Job) -> u32 {
    job.terms.as_ref().map_or(0, |terms| terms.dependencies.releases_needed)
}

/// Whether a job, or one element of it, meets the trigger; `None` if that is still open.
fn is_met(trigger: Trigger, job: &PbsJobStatus, index: Option<u32>) -> Option<bool> {
    let (phase, has_started) = match index {
        _ if trigger == Trigger::Submitted => return Some(true),
        Some(index) => {
            let phase = element_phase(job, index);
            (
                phase,
                !matches!(phase, Phase::Queued | Phase::Held | Phase::Waiting | Phase::Cancelled),
            )
        }
        None => (
            job.phase?,
            job.started_at.is_some()
                && job.array.as_ref().is_none_or(|array| array.queued.is_empty()),
        ),
    };
    match trigger {
        Trigger::Started if has_started => Some(true),
        _ if !phase.is_final() => None,
        Trigger::Started => Some(false),
        Trigger::Succeeded => Some(phase == Phase::Succeeded),
        Trigger::Failed => Some(phase != Phase::Succeeded),
        Trigger::Submitted | Trigger::Ended => Some(true),
    }
}

fn is_met_by(dependency: &Dependency, parent: &PbsJobStatus) -> Option<bool> {
    let index = match dependency.parent {
        Parent::Id(id) => id.index(),
        Parent::Name(_) => None,
    };
    let (Some(quorum), Some(array), None) = (dependency.quorum, &parent.array, index) else {
        return is_met(dependency.trigger, parent, index);
    };
    let (queued, running, bad) =
        (array.queued.len(), parent.runs.len() as u64, array.failed.len() + array.cancelled.len());
    let (met, open) = match dependency.trigger {
        Trigger::Submitted | Trigger::Started => {
            (running + array.succeeded + array.failed.len(), queued)
        }
        Trigger::Succeeded => (array.succeeded, queued + running),
        Trigger::Failed => (bad, queued + running),
        Trigger::Ended => (array.succeeded + bad, queued + running),
    };
    let needed = match quorum {
        Quorum::All => queued + running + array.succeeded + bad,
        Quorum::AtLeast(count) => count,
    };
    (met >= needed || met + open < needed).then_some(met >= needed)
}

fn wait(comment: String) -> Option<Remark> {
    Some(Remark::new(Reason::Dependency, comment))
}

fn fail(other: impl std::fmt::Display, cause: &str) -> Option<Remark> {
    Some(Remark::new(
        Reason::DependencyFailed,
        format!("Job deleted as result of dependency on job {other}, which {cause}"),
    ))
}

impl State {
    fn find_parent(&self, namespace: &str, parent: &Parent) -> Option<&Job> {
        match parent {
            Parent::Id(id) => self.find(*id),
            Parent::Name(name) => {
                self.jobs.get(self.by_name.get(&(namespace.to_owned(), name.clone()))?)
            }
        }
    }

    fn parents<'a>(&'a self, job: &'a Job, relation: Relation) -> impl Iterator<Item = &'a Job> {
        related(job, relation)
            .filter_map(|dependency| self.find_parent(&job.key.namespace, &dependency.parent))
    }

    /// The jobs whose dependencies name this one.
    fn naming(&self, job: &Job) -> impl Iterator<Item = &Job> {
        let keys = [
            JobKey::Number(job.number),
            JobKey::Name(job.key.namespace.clone(), job.key.name.clone()),
        ];
        let uids: BTreeSet<_> =
            keys.iter().filter_map(|key| self.dependents.0.get(key)).flatten().collect();
        uids.into_iter().filter_map(|uid| self.jobs.get(uid))
    }

    /// What a command is refused for. A manifest waits instead, since Git applies things in any order.
    pub(super) fn check_parents(
        &self,
        namespace: &str,
        terms: &Terms,
        is_own: impl Fn(&Job) -> bool,
    ) -> Result<(), Refusal> {
        for Dependency { relation, parent, .. } in &terms.dependencies.list {
            let objection = match self.find_parent(namespace, parent) {
                None => format!("there is no job {parent}; name one that qstat knows"),
                Some(_) if *relation != Relation::Releases => continue,
                Some(other) if !is_own(other) => format!("job {parent} is another user's"),
                Some(other) if releases_needed(other) == 0 => {
                    format!("job {parent} waits for no other; submit it with depend=on:COUNT")
                }
                Some(_) => continue,
            };
            return Err(ErrorCode::BadDependency.because(objection));
        }
        Ok(())
    }

    /// Enters a job's dependencies in the index.
    pub(super) fn link(&mut self, uid: Uuid) {
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        keys_named_by(job)
            .for_each(|key| _ = self.dependents.0.entry(key).or_default().insert(uid));
        job.has_new_dependencies = true;
        self.touch_dependents(uid);
    }

    pub(super) fn unlink(&mut self, uid: Uuid) {
        self.touch_dependents(uid);
        let index = &mut self.dependents.0;
        for key in self.jobs.get(&uid).into_iter().flat_map(keys_named_by) {
            if index.get_mut(&key).is_some_and(|jobs| jobs.remove(&uid) && jobs.is_empty()) {
                index.remove(&key);
            }
        }
    }

    /// Other jobs are judged by their stored status, which no crash can take back.
    pub(super) fn check_dependencies(&mut self, uid: Uuid) {
        let Some(job) =
            self.jobs.get(&uid).filter(|job| job.queue.is_some() && job.ending.is_none())
        else {
            return;
        };
        let is_held = job.eligible_at.is_none();
        let is_relevant = |dependency: &&Dependency| match dependency.relation {
            Relation::After => is_held,
            Relation::Until => !job.elements.queued.is_empty(),
            Relation::Releases => false,
        };
        let obstacles = dependencies_of(job)
            .iter()
            .filter(is_relevant)
            .filter_map(|dependency| self.obstacle_from(job, dependency));
        let obstacles = obstacles.chain(
            is_held
                .then(|| self.ring_through(job).or_else(|| self.lack_of_releases(job)))
                .flatten(),
        );
        let obstacle = obstacles.min_by_key(|obstacle| obstacle.reason != Reason::DependencyFailed);
        let idle = job.has_new_dependencies.then(|| {
            self.parents(job, Relation::Releases)
                .find(|other| releases_needed(other) == 0 || !other.has_owner_of(job))
        });
        let warning = idle.flatten().map(|other| {
            format!(
                "job {} does not wait for this one; it needs depend=on:COUNT and the same user",
                other.id()
            )
        });
        let Some(job) = self.jobs.get_mut(&uid) else { return };
        job.has_new_dependencies = false;
        job.warnings.extend(warning);
        match obstacle {
            None if is_held => {
                (job.eligible_at, job.obstacle) = (Some(self.now), None);
                // Once it is stored, the parents may go.
                job.must_write |= job.options.depend.is_some();
            }
            None => {}
            Some(remark) if remark.reason == Reason::DependencyFailed => {
                job.drop_queued(None, remark, self.now)
            }
            waiting => job.obstacle = waiting,
        }
    }

    fn obstacle_from(&self, job: &Job, dependency: &Dependency) -> Option<Remark> {
        let name = &dependency.parent;
        let parent = self.find_parent(&job.key.namespace, name);
        let is_met = parent.and_then(|parent| is_met_by(dependency, &parent.stored.status));
        match (dependency.relation, parent, is_met) {
            (Relation::Until, _, Some(true)) => fail(name, "got that far before this job started"),
            (Relation::Until | Relation::Releases, ..) | (_, _, Some(true)) => None,
            (_, None, _) if matches!(name, Parent::Name(_)) => {
                wait(format!("waiting for job {name}, which does not exist yet"))
            }
            (_, None, _) => fail(name, "does not exist"),
            (_, Some(parent), _) if parent.key.uid == job.key.uid => {
                fail(name, "is this job itself")
            }
            (_, _, None) => wait(format!("waiting for job {name}")),
            (_, _, Some(false)) => fail(name, "ended otherwise"),
        }
    }

    fn lack_of_releases(&self, job: &Job) -> Option<Remark> {
        let needed = Some(releases_needed(job) as usize).filter(|needed| *needed > 0)?;
        let is_this = |other: &Job, named: &Parent| {
            self.find_parent(&other.key.namespace, named)
                .is_some_and(|found| found.key.uid == job.key.uid)
        };
        let (mut released, mut failure) = (0, None);
        for other in self.naming(job).filter(|other| other.has_owner_of(job)) {
            for dependency in related(other, Relation::Releases)
                .filter(|dependency| is_this(other, &dependency.parent))
            {
                match is_met(dependency.trigger, &other.stored.status, None) {
                    Some(true) => released += 1,
                    Some(false) => failure = fail(other.id(), "ended otherwise"),
                    None => {}
                }
            }
        }
        let lack =
            || wait(format!("waiting to be released by {needed} jobs; {released} have done so"));
        failure.or_else(lack).filter(|_| released < needed)
    }

    /// Jobs that wait for each other would wait for ever. Only a job that is waited for can close a ring.
    fn ring_through(&self, job: &Job) -> Option<Remark> {
        // A restart must not walk every chain again, and `qsub` can name only jobs that are older.
        let stored = &job.stored.status;
        let is_checked = stored.reason == Some(Reason::Dependency)
            && stored.observed_generation == job.generation
            && stored.amendments.options == job.amendments.options
            || job.submission.is_some() && job.amendments.options.is_none();
        if !job.has_new_dependencies || is_checked || self.naming(job).next().is_none() {
            return None;
        }
        let (mut seen, mut open) = (
            HashSet::new(),
            Vec::from_iter(self.parents(job, Relation::After).map(|parent| (parent, parent))),
        );
        while let Some((first, next)) = open.pop() {
            if next.key.uid == job.key.uid {
                return fail(first.id(), "waits for this one");
            } else if next.eligible_at.is_none()
                && next.ending.is_none()
                && seen.insert(next.key.uid)
            {
                open.extend(self.parents(next, Relation::After).map(|parent| (first, parent)));
            }
        }
        None
    }

    /// The jobs that this one's progress may let start, or end.
    fn followers<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = &'a Job> {
        self.naming(job)
            .chain(self.parents(job, Relation::Releases))
            .filter(|other| other.ending.is_none())
    }

    pub(super) fn touch_dependents(&mut self, uid: Uuid) {
        let followers = self.jobs.get(&uid).into_iter().flat_map(|job| self.followers(job));
        let followers: Vec<_> = followers.map(|job| (job.number, job.key.uid)).collect();
        self.touched.extend(followers);
    }

    pub(super) fn is_awaited(&self, job: &Job) -> bool {
        self.followers(job).any(|other| other.stored.status.eligible_at.is_none())
    }
}
