//! The node's state directory.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
    str::FromStr,
};

use pbs_protocol::{Guest, Milestone};
use pbs_supervisor::{Account, Pool, at};
use pbs_syntax::{JobId, RunId, Stream};
use uuid::Uuid;

const RUNS: &str = "runs";
const GUEST_HOMES: &str = "guests";
pub const UNDELIVERED: &str = "undelivered";
const KEPT_OUTPUT: &str = "output";
const BOOKMARKS: &str = "bookmarks";
const MOST_BOOKMARKS: usize = 4096;

pub struct Spool {
    root: PathBuf,
    /// Names this boot together with these records; see `Placement::incarnation`.
    pub incarnation: String,
    /// Two agents on one directory would each take the other's runs for abandoned.
    _lock: File,
}

impl Spool {
    pub fn open(root: &Path) -> io::Result<Self> {
        for directory in [
            root.to_owned(),
            root.join(RUNS),
            root.join(GUEST_HOMES),
            root.join(KEPT_OUTPUT),
            root.join(UNDELIVERED),
            root.join(BOOKMARKS),
        ] {
            at(&directory, fs::create_dir_all(&directory))?;
            // Users reach their own files in here, and list nothing.
            fs::set_permissions(&directory, Permissions::from_mode(0o711))?;
        }
        let lock = File::open(root)?;
        lock.lock()?;

        let path = incarnation_in(root);
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let incarnation = match fs::read_to_string(&path).unwrap_or_default().strip_prefix(&boot) {
            Some(known) if !known.is_empty() => known.to_owned(),
            _ => {
                let fresh = Uuid::new_v4().simple().to_string()[..10].to_owned();
                at(&path, fs::write(&path, boot + &fresh))?;
                fresh
            }
        };
        Ok(Self { root: root.to_owned(), incarnation, _lock: lock })
    }

    pub fn run_directory(&self, run: RunId) -> PathBuf {
        self.root.join(RUNS).join(run.to_string())
    }

    pub fn runs(&self) -> io::Result<Vec<RunId>> {
        self.list(RUNS)
    }

    pub fn guest_home(&self, guest: &Guest) -> PathBuf {
        self.root.join(GUEST_HOMES).join(&guest.key)
    }

    /// Where output stays that has no other place: a guest's, and what has not been delivered.
    pub fn kept_output(&self, job: Uuid) -> PathBuf {
        self.root.join(KEPT_OUTPUT).join(job.to_string())
    }

    /// Sees to it that the job's output outlasts the job, and returns where it will be then.
    pub fn mark_undelivered(&self, job: Uuid) -> io::Result<PathBuf> {
        let place = self.undelivered(job);
        fs::create_dir_all(&place).map(|()| place)
    }

    pub fn mark_delivered(&self, job: Uuid) {
        let _ = fs::remove_dir(self.undelivered(job));
    }

    /// The jobs that still exist, and whose output could not be delivered.
    pub fn owed_outputs(&self) -> Vec<Uuid> {
        let marked = self.list(UNDELIVERED).into_iter().flatten();
        marked.filter(|job| self.kept_output(*job).exists()).collect()
    }

    fn undelivered(&self, job: Uuid) -> PathBuf {
        self.root.join(UNDELIVERED).join(job.to_string())
    }

    /// Where this host notes how much of a rerun's output it has appended.
    pub fn bookmark(&self, run: RunId, stream: Stream) -> PathBuf {
        self.root.join(BOOKMARKS).join(format!("{run}.{stream:?}"))
    }

    /// Nothing says that a copy will not be repeated, so the older half makes way when there are too many.
    pub fn prune_bookmarks(&self) {
        let entries = fs::read_dir(self.root.join(BOOKMARKS)).into_iter().flatten().flatten();
        let mut bookmarks: Vec<_> = entries.collect();
        if bookmarks.len() > MOST_BOOKMARKS {
            bookmarks
                .sort_by_cached_key(|entry| entry.metadata().and_then(|file| file.modified()).ok());
            for entry in &bookmarks[..bookmarks.len() - MOST_BOOKMARKS / 2] {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// For when the job has been deleted. It may take long.
    pub fn discard_output(&self, job: Uuid) -> io::Result<()> {
        let (kept, undelivered) = (self.kept_output(job), self.undelivered(job));
        // The mark is missing if the disk was full, or the node was away when the job ended.
        if undelivered.exists() || holds_spooled_output(&kept) {
            fs::rename(kept, undelivered)
        } else if kept.exists() {
            pbs_supervisor::remove_users_tree(&kept)
        } else {
            Ok(())
        }
    }

    pub fn kept_outputs(&self) -> io::Result<Vec<Uuid>> {
        self.list(KEPT_OUTPUT)
    }

    fn list<T: FromStr>(&self, directory: &str) -> io::Result<Vec<T>> {
        let entries = fs::read_dir(self.root.join(directory))?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
    }

    /// The term and the identity of the newest operator that this node has obeyed.
    pub fn leader(&self) -> (u64, Uuid) {
        self.stored("leader")
    }

    /// The last state of the ledger that this node was told of.
    pub fn milestone(&self) -> Milestone {
        self.stored("milestone")
    }

    /// One that cannot be written leaves the last, which only makes the node a lesser witness.
    pub fn set_milestone(&self, milestone: Milestone) {
        let _ = pbs_supervisor::replace_privately(
            &self.root.join("milestone"),
            &pbs_supervisor::line(&milestone),
        );
    }

    fn stored<T: serde::de::DeserializeOwned + Default>(&self, name: &str) -> T {
        fs::read(self.root.join(name))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }

    pub fn set_leader(&self, leader: (u64, Uuid)) -> io::Result<()> {
        pbs_supervisor::replace_privately(&self.root.join("leader"), &pbs_supervisor::line(&leader))
    }
}

/// Makes a directory that only `account` can enter.
pub fn private_directory(path: &Path, account: &Account) -> io::Result<()> {
    at(path, fs::DirBuilder::new().recursive(true).mode(0o700).create(path))?;
    at(path, lchown(path, Some(account.uid), None))
}

pub fn runs_in(state_dir: &Path) -> PathBuf {
    state_dir.join(RUNS)
}

/// It lies among the runs, so whatever wipes them wipes it too. Only a state directory has one.
pub fn incarnation_in(state_dir: &Path) -> PathBuf {
    runs_in(state_dir).join("incarnation")
}

/// Delivery removes a spool file, so one that has any bytes is their only copy.
fn holds_spooled_output(directory: &Path) -> bool {
    fs::read_dir(directory).into_iter().flatten().flatten().any(|file| {
        spooled_job(&file.path()).is_some() && file.metadata().is_ok_and(|file| file.len() > 0)
    })
}

/// A job's directory with output that has not been delivered, if there is one.
pub fn spooled_output_in(state_dir: &Path) -> Option<PathBuf> {
    let jobs = fs::read_dir(state_dir.join(KEPT_OUTPUT)).ok()?.flatten();
    jobs.map(|job| job.path()).find(|job| holds_spooled_output(job))
}

pub fn spool_name(job: JobId, stream: Stream) -> String {
    format!("{job}.{}", if stream == Stream::Output { "OU" } else { "ER" })
}

/// The job or element whose output this is, if the file has a [`spool_name`].
pub fn spooled_job(file: &Path) -> Option<JobId> {
    file.extension().filter(|stream| *stream == "OU" || *stream == "ER")?;
    file.file_stem()?.to_str()?.parse().ok()
}

/// Ends a stopped sandbox agent's jobs and removes their cgroups.
pub fn take_apart(state_dir: &Path, cgroup: &str, message: &str) -> io::Result<()> {
    let runs = runs_in(state_dir);
    if runs.exists() {
        pbs_supervisor::end_every_run(&runs, message)?;
    }
    Pool::named(cgroup).remove()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn the_oldest_bookmarks_make_way() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path()).unwrap();
        let bookmark =
            |attempt| spool.bookmark(RunId { job: Uuid::nil(), attempt }, Stream::Output);
        let newest = MOST_BOOKMARKS as u32;
        for attempt in 0..=newest {
            let written = UNIX_EPOCH + Duration::from_secs(attempt.into());
            File::create(bookmark(attempt)).unwrap().set_modified(written).unwrap();
        }
        spool.prune_bookmarks();
        let kept = (0..=newest).filter(|attempt| bookmark(*attempt).exists());
        assert!(kept.eq(newest / 2 + 1..=newest));
    }

    #[test]
    fn a_deleted_jobs_output_goes_unless_it_was_to_be_delivered() {
        let root = tempfile::tempdir().unwrap();
        let spool = Spool::open(root.path()).unwrap();
        for (name, text, is_kept) in [
            ("7[2].pbs.ER", "result", true),
            ("7.pbs.OU", "", false),
            ("guest.o7", "result", false),
        ] {
            let job = Uuid::new_v4();
            fs::create_dir(spool.kept_output(job)).unwrap();
            fs::write(spool.kept_output(job).join(name), text).unwrap();
            assert_eq!(spooled_output_in(root.path()).is_some(), is_kept, "{name}");
            spool.discard_output(job).unwrap();
            assert!(!spool.kept_output(job).exists());
            assert_eq!(spool.undelivered(job).join(name).exists(), is_kept, "{name}");
        }
    }
}
