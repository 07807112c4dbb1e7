//! Putting kube-pbs on a real host, and taking it off again.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use pbs_protocol::{COMMANDS, DEFAULT_SOCKET};
use pbs_supervisor::{Pool, at, fence::Fence, keeper, record};
use pbs_syntax::RunState;
use rustix::thread::move_into_link_name_space;

use crate::{Settings, accounting, spool};

pub const PROGRAM: &str = "kube-pbs";
pub const IN_JOB: &str = "in-job";
/// Leads to the program in the state directory, even on a host whose link directory is read-only.
const CLAIM: &str = "/run/kube-pbs/program";

/// Where things go on a host.
#[derive(Debug, Clone, clap::Args)]
pub struct Places {
    /// Directory for job records, scripts, guests' files and this program
    #[arg(long, default_value = "/var/lib/kube-pbs")]
    pub state_dir: PathBuf,
    /// Directory in which the commands are linked
    #[arg(long, default_value = "/usr/local/bin")]
    pub link_dir: PathBuf,
}

impl Places {
    pub fn commands(&self) -> PathBuf {
        self.state_dir.join("bin")
    }

    pub fn keeper(&self) -> PathBuf {
        self.state_dir.join("keeper")
    }

    /// The state directory that `link` leads into, if it is another node agent's than ours.
    fn other_state_dir(&self, link: &Path) -> Option<PathBuf> {
        let state_dir = fs::read_link(link).ok()?.ancestors().nth(2)?.to_owned();
        let other = Self { state_dir, ..self.clone() };
        let keeper = fs::canonicalize(other.keeper()).ok()?;
        (fs::canonicalize(self.keeper()).ok() != Some(keeper)).then_some(other.state_dir)
    }

    /// Whether the state directory has files that are not an agent's. One that was wiped in part is
    /// still known by the `links` that lead into it.
    fn is_anothers(&self, links: &[PathBuf]) -> bool {
        let program = self.commands().join(PROGRAM);
        let is_ours = spool::incarnation_in(&self.state_dir).exists()
            || links.iter().flat_map(fs::read_link).any(|target| target == program);
        let mut entries = fs::read_dir(&self.state_dir).into_iter().flatten().flatten();
        !is_ours && entries.any(|entry| entry.file_name() != "lost+found")
    }

    /// Each link, and what it leads to.
    fn links(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        COMMANDS
            .iter()
            .copied()
            .chain([PROGRAM])
            .map(|name| (self.link_dir.join(name), self.commands().join(PROGRAM)))
    }
}

/// The pod's own files, which stay within reach after the agent has moved to the host.
pub struct Pod {
    root: File,
    /// Its volumes stay mounted only while something refers to its namespace.
    _namespace: File,
}

impl Pod {
    /// Moves this process, which must have one thread, among the host's files and cgroups.
    pub fn leave() -> io::Result<Self> {
        let pod = Self { root: File::open("/")?, _namespace: File::open("/proc/self/ns/mnt")? };
        for kind in ["cgroup", "mnt"] {
            let path = PathBuf::from(format!("/proc/1/ns/{kind}"));
            at(
                &path,
                File::open(&path)
                    .and_then(|namespace| Ok(move_into_link_name_space(namespace.as_fd(), None)?)),
            )?;
        }
        Ok(pod)
    }

    pub fn path_to(&self, file: &Path) -> PathBuf {
        format!("/proc/self/fd/{}/{}", self.root.as_raw_fd(), file.display()).into()
    }
}

/// Copies this program into `directory`, with the commands as links to it. Processes that run an
/// earlier copy keep theirs.
pub fn place_commands(directory: &Path) -> io::Result<()> {
    at(directory, fs::create_dir_all(directory))?;
    let draft = directory.join("new");
    at(&draft, fs::copy("/proc/self/exe", &draft))?;
    [directory, &draft]
        .into_iter()
        .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
    fs::rename(draft, directory.join(PROGRAM))?;
    let in_job = directory.join(IN_JOB);
    at(
        &in_job,
        fs::create_dir_all(&in_job)
            .and_then(|()| fs::set_permissions(&in_job, Permissions::from_mode(0o755))),
    )?;
    let for_jobs = COMMANDS
        .iter()
        .copied()
        .chain([PROGRAM, "ssh", "rsh"])
        .map(|name| (in_job.join(name), Path::new("..").join(PROGRAM)));
    let links =
        COMMANDS.iter().copied().map(|name| (directory.join(name), PROGRAM.into())).chain(for_jobs);
    links
        .filter(|(link, _)| !link.exists())
        .try_for_each(|(link, target)| at(&link, symlink(target, &link)))
}

/// A host has one pool of jobs, and an agent with another directory would end them all as strays.
pub fn claim_host(places: &Places) -> io::Result<()> {
    let claim = Path::new(CLAIM);
    let links = [claim.to_owned(), places.link_dir.join(PROGRAM)];
    if let Some(old) = links.iter().find_map(|link| places.other_state_dir(link)) {
        return Err(io::Error::other(format!(
            "this host is still set up for the state directory {old}; set agent.stateDir back, or run `kube-pbs clean-host --state-dir {old}` here once its jobs have ended",
            old = old.display()
        )));
    }
    // The agent would close it to other users, and `clean-host` would delete it.
    if places.is_anothers(&links) {
        return Err(io::Error::other(format!(
            "{} holds files that are not the agent's; set agent.stateDir to a new or empty directory",
            places.state_dir.display()
        )));
    }
    let _ = fs::remove_file(claim);
    at(claim, claim.parent().map_or(Ok(()), fs::create_dir_all))?;
    at(claim, symlink(places.commands().join(PROGRAM), claim))
}

pub fn install_commands(settings: &Settings) -> io::Result<()> {
    pbs_supervisor::require_static_binary()?;
    let places = &settings.places;
    place_commands(&places.commands())?;
    for (link, target) in
        places.links().filter(|(link, target)| fs::read_link(link).ok().as_ref() != Some(target))
    {
        // Torque's own commands may still be there, or the directory may be read-only. Jobs find ours anyway.
        if let Err(error) = symlink(target, &link) {
            tracing::warn!(link = %link.display(), %error, "cannot link a command; users will find it in {}", places.commands().display());
        }
    }
    let sockets = settings.socket.parent().unwrap_or(Path::new("/"));
    at(sockets, fs::create_dir_all(sockets))
}

/// Removes all that the agent put on this host, guests' files included.
pub fn clean_host(places: &Places, kill_jobs: bool) -> io::Result<()> {
    let lock = at(&places.state_dir, File::open(&places.state_dir))?;
    let runs = spool::runs_in(&places.state_dir);
    // Guards against a mistyped directory, since all of it is about to go.
    let incarnation = spool::incarnation_in(&places.state_dir);
    at(&incarnation, fs::metadata(&incarnation))?;
    lock.try_lock().map_err(|_| {
        io::Error::other("the node agent is still running here; uninstall the chart first")
    })?;
    let undelivered = places.state_dir.join(spool::UNDELIVERED);
    if fs::read_dir(&undelivered).is_ok_and(|mut jobs| jobs.next().is_some()) {
        return Err(io::Error::other(format!(
            "the jobs listed in {} have output that exists only on this host, there or in output/ beside it; save it, and empty that directory",
            undelivered.display()
        )));
    }
    let outbox = places.state_dir.join(accounting::DIRECTORY);
    if accounting::has_unsent(&outbox, |run| {
        matches!(record::read(&runs.join(run)), Ok(Some((_, RunState::Ended(_)))))
    }) {
        return Err(io::Error::other(format!(
            "accounting records in {} have not reached the database; run the agent until they have, or move that directory away",
            outbox.display()
        )));
    }
    let is_live = |entry: &fs::DirEntry| matches!(record::read(&entry.path()), Ok(Some((_, state))) if !matches!(state, RunState::Ended(_)));
    let live = fs::read_dir(&runs)?.flatten().filter(is_live).count();
    if live > 0 && !kill_jobs {
        return Err(io::Error::other(format!(
            "jobs still running here: {live}; wait for them, or add --kill-jobs"
        )));
    }
    let end_runs = || pbs_supervisor::end_every_run(&runs, "kube-pbs was removed from the node");
    // First, since jobs print as they die. Otherwise a refusal leaves the records as they are.
    if live > 0 {
        end_runs()?;
    }
    if let Some(output) = spool::spooled_output_in(&places.state_dir) {
        return Err(io::Error::other(format!(
            "{} has a job's output that was never delivered; move that directory out of {}",
            output.display(),
            places.state_dir.display()
        )));
    }
    end_runs()?;
    let pool = Pool::of_host()?;
    Fence::new(pool.clone(), pool.host_cpus()?, &places.state_dir).set(&Default::default())?;
    keeper::stop(&places.keeper())?;
    for (link, _) in
        places.links().filter(|(link, target)| fs::read_link(link).ok().as_ref() == Some(target))
    {
        at(&link, fs::remove_file(&link))?;
    }
    let _ = (fs::remove_file(DEFAULT_SOCKET), fs::remove_file(CLAIM));
    at(&places.state_dir, fs::remove_dir_all(&places.state_dir))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_belongs_to_its_state_directory_until_it_is_cleaned() {
        let host = tempfile::tempdir().unwrap();
        let [old, alias, new] = ["old", "alias", "new"]
            .map(|name| Places { state_dir: host.path().join(name), link_dir: host.path().into() });
        let link = host.path().join(PROGRAM);
        fs::create_dir_all(old.keeper()).unwrap();
        symlink(&old.state_dir, &alias.state_dir).unwrap();
        symlink(old.commands().join(PROGRAM), &link).unwrap();
        assert_eq!(old.other_state_dir(&link), None);
        assert_eq!(alias.other_state_dir(&link), None);
        assert_eq!(new.other_state_dir(&link), Some(old.state_dir.clone()));
        fs::remove_dir_all(&old.state_dir).unwrap();
        assert_eq!(new.other_state_dir(&link), None);
    }

    #[test]
    fn a_directory_with_others_files_is_not_taken_over() {
        let host = tempfile::tempdir().unwrap();
        let places =
            Places { state_dir: host.path().join("scratch"), link_dir: host.path().into() };
        let links = [host.path().join("claim")];
        assert!(!places.is_anothers(&links));
        fs::create_dir_all(places.state_dir.join("lost+found")).unwrap();
        assert!(!places.is_anothers(&links));
        fs::create_dir(places.state_dir.join("runs")).unwrap();
        assert!(places.is_anothers(&links));

        symlink(places.commands().join(PROGRAM), &links[0]).unwrap();
        assert!(!places.is_anothers(&links));
        // A reboot takes the claim away.
        fs::remove_file(&links[0]).unwrap();
        spool::Spool::open(&places.state_dir).unwrap();
        assert!(!places.is_anothers(&links));
    }
}
