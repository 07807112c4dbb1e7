//! Holding a job until its parents have done what it waits for.

use std::collections::{BTreeSet, HashMap};

use pbs_crds::{PbsJobStatus, Phase, Reason};
use pbs_syntax::{Dependency, JobNumber, Parent, Trigger};
use uuid::Uuid;

use super::{
    State,
    job::{Job, Remark},
    status::element_phase,
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum ParentKey {
    Number(JobNumber),
    Name(String, String),
}

/// The jobs that have waited on each parent, which need not exist yet.
#[derive(Default)]
pub struct Dependents(HashMap<ParentKey, BTreeSet<Uuid>>);

impl Dependents {
    fn of<'a>(&'a self, parent: &Job) -> impl Iterator<Item = Uuid> + use<'a> {
        let keys = [
            ParentKey::Number(parent.number),
            ParentKey::Name(parent.key.namespace.clone(), parent.key.name.clone()),
        ];
        keys.into_iter().filter_map(|key| self.0.get(&key)).flatten().copied()
    }

    pub fn forget(&mut self, child: &Job) {
        for key in parents_of(child) {
            if self
                .0
                .get_mut(&key)
                .is_some_and(|children| children.remove(&child.key.uid) && children.is_empty())
            {
                self.0.remove(&key);
            }
        }
    }
}

fn dependencies_of(job: &Job) -> &[Dependency] {
    job.terms.as_ref().map_or(&[], |terms| &terms.dependencies)
}

fn parents_of(job: &Job) -> impl Iterator<Item = ParentKey> {
    dependencies_of(job).iter().map(|dependency| match &dependency.parent {
        Parent::Id(id) => ParentKey::Number(id.number),
        Parent::Name(name) => ParentKey::Name(job.key.namespace.clone(), name.clone()),
    })
}

/// Whether the parent meets the trigger, or `None` if that is still open.
fn is_met(dependency: &Dependency, parent: &PbsJobStatus) -> Option<bool> {
    let (phase, has_started) = match dependency.parent {
        Parent::Id(id) if let Some(index) = id.index() => {
            let phase = element_phase(parent, index);
            (phase, !matches!(phase, Phase::Queued | Phase::Held | Phase::Cancelled))
        }
        _ => (
            parent.phase?,
            parent.started_at.is_some()
                && parent.array.as_ref().is_none_or(|array| array.queued.is_empty()),
        ),
    };
    match dependency.trigger {
        Trigger::Started if has_started => Some(true),
        _ if !phase.is_final() => None,
        Trigger::Started => Some(false),
        Trigger::Succeeded => Some(phase == Phase::Succeeded),
        Trigger::Failed => Some(phase != Phase::Succeeded),
        Trigger::Ended => Some(true),
    }
}

impl State {
    pub(super) fn find_parent(&self, namespace: &str, parent: &Parent) -> Option<&Job> {
        match parent {
            Parent::Id(id) => self.find(*id),
            Parent::Name(name) => {
                self.jobs.get(self.by_name.get(&(namespace.to_owned(), name.clone()))?)
            }
        }
    }

    /// Parents are judged by their stored status, which no crash can take back.
    pub(super) fn check_dependencies(&mut self, uid: Uuid) {
        let is_held =
            |job: &&Job| job.queue.is_some() && job.eligible_at.is_none() && job.ending.is_none();
        let Some(job) = self.jobs.get(&uid).filter(is_held) else { return };
        let obstacle_from = |dependency: &Dependency| {
            let name = &dependency.parent;
            let wait = |comment| Some(Remark::new(Reason::Dependency, comment));
            let fail = |cause| {
                Some(Remark::new(
                    Reason::DependencyFailed,
                    format!("Job deleted as result of dependency on job {name}, which {cause}"),
                ))
            };
            match (self.find_parent(&job.key.namespace, name), name) {
                (None, Parent::Name(_)) => {
                    wait(format!("waiting for job {name}, which does not exist yet"))
                }
                (None, Parent::Id(_)) => fail("does not exist"),
                (Some(parent), _) if parent.key.uid == uid => fail("is this job itself"),
                (Some(parent), _) => match is_met(dependency, &parent.stored.status) {
                    None => wait(format!("waiting for job {name}")),
                    Some(false) => fail("ended otherwise"),
                    Some(true) => None,
                },
            }
        };
        let obstacles = dependencies_of(job).iter().filter_map(obstacle_from);
        let obstacle = obstacles.min_by_key(|obstacle| obstacle.reason != Reason::DependencyFailed);
        for key in parents_of(job) {
            self.dependents.0.entry(key).or_default().insert(uid);
        }

        let Some(job) = self.jobs.get_mut(&uid) else { return };
        match obstacle {
            None => {
                (job.eligible_at, job.obstacle) = (Some(self.now), None);
                // Once it is stored, the parents may go.
                job.must_write |= !dependencies_of(job).is_empty();
            }
            Some(remark) if remark.reason == Reason::DependencyFailed => {
                job.drop_queued(None, remark, self.now)
            }
            waiting => job.obstacle = waiting,
        }
    }

    pub(super) fn touch_dependents(&mut self, uid: Uuid) {
        let children: Vec<_> =
            self.jobs.get(&uid).into_iter().flat_map(|parent| self.dependents.of(parent)).collect();
        children.into_iter().for_each(|child| self.touch(child));
    }

    pub(super) fn is_awaited(&self, parent: &Job) -> bool {
        let mut children = self.dependents.of(parent).filter_map(|child| self.jobs.get(&child));
        children.any(|child| child.stored.status.eligible_at.is_none() && child.ending.is_none())
    }
}
