//! Keeping a job's endless output from filling the disk that the node's records and pods need.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use pbs_syntax::{Cause, Size, Stop};

use crate::Task;

/// Less than this is never the reason that a disk is full.
const HARMLESS: u64 = 64 << 20;

pub(crate) struct Flood<'a> {
    task: &'a Task,
    /// Those of the job's output files that may be in the node's state directory.
    files: Vec<PathBuf>,
    size: u64,
}

impl<'a> Flood<'a> {
    pub fn new(task: &'a Task) -> Self {
        let places = task.program.streams.iter().flatten().map(|stream| {
            stream
                .spool
                .as_ref()
                .map_or_else(|| stream.file.resolve(false), |(spool, _)| spool.clone())
        });
        // Any other path could lead to a mount that hangs.
        let mut files: Vec<_> =
            places.filter(|file| file.parent() == Some(&task.kept_output)).collect();
        files.dedup();
        Self { task, files, size: 0 }
    }

    /// The reason to end the job, if its output is still growing and has had its share.
    pub fn check(&mut self) -> Option<Stop> {
        let sizes = self.files.iter().filter_map(|file| fs::symlink_metadata(file).ok());
        let size = sizes.map(|file| file.blocks() * 512).sum();
        if size <= std::mem::replace(&mut self.size, size) {
            return None;
        }
        let disk = rustix::fs::statvfs(&self.task.kept_output).ok()?;
        let message = format!(
            "its output of {} was about to fill the disk of {}; write large files to a shared file system",
            Size(size).roughly(),
            self.task.header.slice.node
        );
        // The job has failed by its own doing, as one that runs into a quota.
        is_too_much(size, disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
            .then(|| Stop { kill_delay: Some(0), ..Stop::new(Cause::Exited, message) })
    }
}

/// A job gets half of what is free beyond the last tenth, at which a kubelet evicts pods.
fn is_too_much(output: u64, free: u64, disk: u64) -> bool {
    output > HARMLESS.min(disk / 16) && output > free.saturating_sub(disk / 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_output_that_is_large_for_its_disk_is_too_much() {
        const GB: u64 = 1 << 30;
        assert!(!is_too_much(19 * GB, 31 * GB, 100 * GB));
        assert!(is_too_much(21 * GB, 29 * GB, 100 * GB));
        assert!(!is_too_much(1 << 20, GB, 100 * GB), "someone else has filled this disk");
    }
}
