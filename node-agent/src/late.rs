//! Trying again to deliver the output of jobs that have ended.

use std::{collections::BTreeSet, convert::Infallible, fs, time::Duration};

use pbs_protocol::{Stage, Transfer};
use pbs_syntax::RunId;
use uuid::Uuid;

use crate::{host::Host, spool::spooled_job};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

impl Host {
    /// What is owed is read from the disk, so a new agent carries on.
    pub async fn deliver_late(&self) -> Infallible {
        let mut pause = FIRST_RETRY;
        loop {
            if tokio::time::timeout(pause, self.delivery_failed.notified()).await.is_ok() {
                tokio::time::sleep(FIRST_RETRY).await;
                pause = FIRST_RETRY;
            }
            for job in self.spool.owed_outputs() {
                self.deliver_output_of(job).await;
            }
            pause = LONGEST_RETRY.min(2 * pause);
        }
    }

    async fn deliver_output_of(&self, job: Uuid) {
        let elements = || -> BTreeSet<Option<u32>> {
            let files = fs::read_dir(self.spool.kept_output(job)).into_iter().flatten().flatten();
            files.filter_map(|file| Some(spooled_job(&file.path())?.index())).collect()
        };
        for index in elements() {
            let transfer =
                Transfer { run: RunId { job, attempt: 0 }, stage: Stage::Late { index } };
            // An array's elements nearly always fail for one reason.
            if self.operator.transfer(transfer).await.is_some() {
                return;
            }
        }
        if elements().is_empty() {
            self.spool.mark_delivered(job);
        }
    }
}
