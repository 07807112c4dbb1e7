//! The API server's own limit: a job's writes with nothing else going on.

use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use pbs_crds::PbsJob;
use serde_json::json;

use crate::{NAMESPACE, WRITES_AT_ONCE, client_of};

async fn timed<T>(calls: impl Iterator<Item: Future<Output = kube::Result<T>>>) -> Result<Vec<T>> {
    let since = Instant::now();
    let answers = stream::iter(calls).buffer_unordered(WRITES_AT_ONCE).try_collect().await?;
    println!("{}", since.elapsed().as_secs_f64());
    Ok(answers)
}

pub async fn measure(count: usize) -> Result<()> {
    let api = Api::<PbsJob>::namespaced(client_of("operator").await?, NAMESPACE);
    let (post, delete) = (PostParams::default(), DeleteParams::default());
    let spec = serde_json::from_value::<pbs_crds::PbsJobSpec>(json!({"script": "true"}))?;
    let jobs = Vec::from_iter((0..count).map(|n| PbsJob::new(&format!("bare{n}"), spec.clone())));
    let mut jobs = timed(jobs.iter().map(|job| api.create(&post, job))).await?;

    // What `qdel` leaves.
    let (time, comment) = ("2030-01-01T00:00:00Z", "deleted at the request of someone");
    let condition = |kind, status| json!({"type": kind, "status": status, "reason": "Cancelled", "message": comment, "lastTransitionTime": time});
    let status = json!({
        "observedGeneration": 1, "id": "1.pbs", "phase": "Cancelled", "reason": "Cancelled", "comment": comment,
        "conditions": [condition("Ready", "False"), condition("Stalled", "True")],
        "queue": "batch", "eligibleAt": time, "finishedAt": time, "term": 1,
    });
    let status = Some(serde_json::from_value(status)?);
    for job in &mut jobs {
        (job.metadata.managed_fields, job.status) = (None, status.clone());
    }
    let names = Vec::from_iter(jobs.iter().map(ResourceExt::name_any));
    timed(names.iter().zip(&jobs).map(|(name, job)| api.replace_status(name, &post, job))).await?;
    timed(names.iter().map(|name| api.delete(name, &delete))).await.map(drop)
}
