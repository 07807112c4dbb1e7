//! The API server's own limit: a job's writes with nothing else going on.

use std::{io, time::Instant};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use pbs_crds::{Condition, PbsJob, PbsJobStatus, Phase, Reason};

use crate::{NAMESPACE, WRITES_AT_ONCE, client_of};

async fn timed<T>(calls: impl Iterator<Item: Future<Output = kube::Result<T>>>) -> Result<Vec<T>> {
    let since = Instant::now();
    let answers = stream::iter(calls).buffer_unordered(WRITES_AT_ONCE).try_collect().await?;
    println!("{}", since.elapsed().as_secs_f64());
    Ok(answers)
}

/// What `qdel` makes of a status.
fn cancelled(status: PbsJobStatus) -> PbsJobStatus {
    let (at, comment) =
        (status.eligible_at.unwrap_or_default(), "deleted at the request of someone");
    let condition = |kind, holds| Condition::new(kind, holds, "Cancelled", comment, at);
    PbsJobStatus {
        phase: Some(Phase::Cancelled),
        reason: Some(Reason::Cancelled),
        comment: Some(comment.to_owned()),
        conditions: vec![condition("Ready", false), condition("Stalled", true)],
        finished_at: Some(at),
        ..status
    }
}

/// What a write costs depends on the object, so these are copies of a job that `qsub` has made.
pub async fn measure(count: usize) -> Result<()> {
    let original: PbsJob = serde_json::from_reader(io::stdin().lock())?;
    let api = Api::<PbsJob>::namespaced(client_of("operator").await?, NAMESPACE);
    let (post, delete) = (PostParams::default(), DeleteParams::default());
    let names = Vec::from_iter((0..count).map(|number| format!("bare{number}")));
    let copy = |name: &String| {
        let mut job = PbsJob::new(name, original.spec.clone());
        job.metadata.annotations = original.metadata.annotations.clone();
        job
    };
    let jobs = Vec::from_iter(names.iter().map(copy));
    let mut jobs = timed(jobs.iter().map(|job| api.create(&post, job))).await?;
    for status in [original.status.clone(), original.status.clone().map(cancelled)] {
        // As the operator does, they send no spec.
        for job in &mut jobs {
            (job.metadata.managed_fields, job.metadata.annotations) = (None, None);
            (job.spec, job.status) = (Default::default(), status.clone());
        }
        let (api, post) = (&api, &post);
        let writes = jobs
            .iter()
            .map(|job| async move { api.replace_status(&job.name_any(), post, job).await });
        jobs = timed(writes).await?;
    }
    timed(names.iter().map(|name| api.delete(name, &delete))).await.map(drop)
}
