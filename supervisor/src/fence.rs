//! The fence: what keeps pods off the CPUs of jobs.
//!
//! A cpuset partition takes the CPUs from everything else on the host, and survives a kubelet
//! restart. Where the kernel has none, the pods' own cgroups are narrowed, again and again if need be.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use pbs_syntax::IndexSet;

use crate::{
    Pool,
    cgroup::{self, read, write},
};

const CPUS: &str = "cpuset.cpus";
const EXCLUSIVE: &str = "cpuset.cpus.exclusive";
const PARTITION: &str = "cpuset.cpus.partition";
/// A pod that starts while its parent is being narrowed makes the write fail.
const TRIES: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Method {
    Partition,
    Narrowing,
}

pub struct Fence {
    pool: Pool,
    all: IndexSet,
    /// Exists while the pods are narrowed, and holds the CPUs that they had before.
    note: PathBuf,
    pub method: Method,
}

fn cpus_in(cgroup: &Path, file: &str) -> IndexSet {
    read(cgroup, file).trim().parse().unwrap_or_default()
}

fn without(all: &IndexSet, taken: &IndexSet) -> IndexSet {
    let mut rest = all.clone();
    rest.remove_all(taken);
    rest
}

/// A cgroup and all below it, parents first.
fn tree(top: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(top)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    [top.to_owned()].into_iter().chain(children.flat_map(|child| tree(&child.path()))).collect()
}

impl Fence {
    pub fn new(pool: Pool, all: IndexSet, state_dir: &Path) -> Self {
        let note = state_dir.join("unfenced-cpus");
        let has_partitions = matches!(&pool, Pool::CgroupV2(jobs) if jobs.0.join(EXCLUSIVE).exists())
            && !note.exists();
        Self {
            pool,
            all,
            note,
            method: if has_partitions { Method::Partition } else { Method::Narrowing },
        }
    }

    fn is_v1(&self) -> bool {
        matches!(self.pool, Pool::CgroupV1(_))
    }

    /// The cgroup of all pods, under either of the kubelet's drivers.
    fn kubepods(&self) -> io::Result<PathBuf> {
        let top = Path::new(cgroup::ROOT).join(if self.is_v1() { "cpuset" } else { "" });
        let found = ["kubepods.slice", "kubepods"]
            .map(|name| top.join(name))
            .into_iter()
            .find(|path| path.join(CPUS).exists());
        found.ok_or_else(|| {
            io::Error::other(format!("there is no cpuset for kubepods in {}", top.display()))
        })
    }

    fn effective(&self, cgroup: &Path) -> IndexSet {
        cpus_in(
            cgroup,
            if self.is_v1() { "cpuset.effective_cpus" } else { "cpuset.cpus.effective" },
        )
    }

    /// Asks the kernel whether any pod can use one of these CPUs.
    pub fn check(&self, cpus: &IndexSet) -> io::Result<()> {
        if cpus.is_empty() {
            return Ok(());
        }
        match self.effective(&self.kubepods()?).intersection(cpus) {
            shared if shared.is_empty() => Ok(()),
            shared => Err(io::Error::other(format!("pods can use the jobs' CPUs {shared}"))),
        }
    }

    /// Keeps pods off exactly these CPUs.
    pub fn set(&mut self, cpus: &IndexSet) -> io::Result<()> {
        if let (Method::Partition, Pool::CgroupV2(jobs)) = (self.method, &self.pool) {
            // A write that succeeds proves nothing: kernels before 6.11 then call the partition invalid.
            if self.partition(&jobs.0, cpus).and_then(|()| self.check(cpus)).is_ok() {
                return Ok(());
            }
            let _ = self.partition(&jobs.0, &IndexSet::default());
            self.method = Method::Narrowing;
        }
        (1..TRIES).fold(self.narrow(cpus), |result, _| result.or_else(|_| self.narrow(cpus)))?;
        self.check(cpus)
    }

    /// The pool becomes a remote partition, for which every cgroup above it must list its CPUs.
    fn partition(&self, jobs: &Path, cpus: &IndexSet) -> io::Result<()> {
        let inside_out: Vec<_> = jobs.ancestors().take(3).collect();
        let set_all = |mut order: &mut dyn Iterator<Item = &&Path>, cpus: &IndexSet| {
            (&mut order).try_for_each(|cgroup| write(cgroup, EXCLUSIVE, format!("{cpus}\n")))
        };
        if cpus.is_empty() {
            write(jobs, PARTITION, "member")?;
            write(jobs, CPUS, &self.all)?;
        } else {
            let mut both = cpus_in(jobs, EXCLUSIVE);
            both.add_all(cpus);
            set_all(&mut inside_out.iter().rev(), &both)?;
            write(jobs, CPUS, cpus)?;
            write(jobs, PARTITION, "root")?;
        }
        set_all(&mut inside_out.iter(), cpus)
    }

    fn narrow(&self, cpus: &IndexSet) -> io::Result<()> {
        if cpus.is_empty() && !self.note.exists() {
            return Ok(());
        }
        let top = self.kubepods()?;
        if !self.note.exists() {
            fs::write(&self.note, self.effective(&top).to_string())?;
        }
        let unfenced: IndexSet =
            fs::read_to_string(&self.note)?.parse().map_err(io::Error::other)?;
        let rest = without(&unfenced, cpus);
        // Under v2 the cgroups below follow the top one. Under v1 none may have more than its parent.
        let cgroups = if self.is_v1() { tree(&top) } else { vec![top] };
        let set = |cgroup: &PathBuf, wanted: IndexSet| match cpus_in(cgroup, CPUS) {
            present if present == wanted => Ok(()),
            _ => write(cgroup, CPUS, wanted)
                .or_else(|error| if cgroup.exists() { Err(error) } else { Ok(()) }),
        };
        for cgroup in &cgroups {
            let mut both = cpus_in(cgroup, CPUS);
            both.add_all(&rest);
            set(cgroup, both)?;
        }
        cgroups.iter().rev().try_for_each(|cgroup| set(cgroup, rest.clone()))?;
        if cpus.is_empty() { fs::remove_file(&self.note) } else { Ok(()) }
    }

    /// Whether the static CPU manager has moved every other pod off the CPUs that it granted to one.
    pub fn is_clear(&self, pod_uid: &str, cpus: &IndexSet) -> bool {
        let Ok(top) = self.kubepods() else { return false };
        // systemd writes the dashes of a UID as underscores.
        let name_of = |cgroup: &Path| {
            cgroup.file_name().unwrap_or_default().to_string_lossy().replace('_', "-")
        };
        let is_pod = |cgroup: &&PathBuf| {
            name_of(cgroup)
                .trim_end_matches(".slice")
                .rsplit_once("pod")
                .is_some_and(|(_, uid)| uid.len() >= 32 && uid != pod_uid)
        };
        let overlapping = |pod: &PathBuf| {
            tree(pod)
                .iter()
                .skip(1)
                .filter(|container| !self.effective(container).intersection(cpus).is_empty())
                .count()
        };
        // The kubelet never moves a pod's pause container, which runs nothing.
        tree(&top).iter().filter(is_pod).all(|pod| overlapping(pod) <= 1)
    }
}
