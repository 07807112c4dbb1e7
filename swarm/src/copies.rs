//! Fills the store in a fraction of the time that the API server would take. It reads the copies
//! from etcd as it does any object, and the operator gets them from it.

use std::io;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use pbs_crds::Submission;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tonic::{Request, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;
use uuid::Uuid;

use crate::{herd::node_name, private};

/// Each has a revision of its own, as under Kubernetes, or a watch that resumes would skip some.
const PUTS_AT_ONCE: usize = 128;
const USERS: u64 = 100;
/// With no factor in common with the users, so that each user has them all.
const WALLTIMES: u64 = 23;

#[derive(clap::Args)]
pub struct Options {
    /// The number of the first job or node
    first: u64,
    count: u64,
    /// Spread the jobs over 100 users and 23 walltimes
    #[arg(long)]
    varied: bool,
}

#[derive(prost::Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

/// Gives the object another identity, and returns its key.
fn renumber(object: &mut Value, number: u64, is_varied: bool) -> Result<String> {
    object["metadata"]["uid"] = json!(Uuid::new_v4());
    if object["kind"] == "PbsNode" {
        object["metadata"]["name"] = json!(node_name(number));
        return Ok(format!("pbsnodes/{}", node_name(number)));
    }
    let name = format!("qsub-{number:032}");
    object["metadata"]["name"] = json!(name);
    object["status"]["id"] = json!(format!("{number}.pbs"));
    let note = &mut object["metadata"]["annotations"][Submission::ANNOTATION];
    let mut submission: Value = serde_json::from_str(note.as_str().context("not qsub's job")?)?;
    submission["number"] = json!(number);
    *note = json!(submission.to_string());
    if is_varied {
        object["spec"]["user"] = json!(format!("user{}", number % USERS));
        object["spec"]["resources"]["walltime"] =
            json!(format!("{}:00:00", 1 + number % WALLTIMES));
    }
    Ok(format!("pbsjobs/{}/{name}", crate::NAMESPACE))
}

pub async fn write(&Options { first, count, varied }: &Options) -> Result<()> {
    let mut object: Value = serde_json::from_reader(io::stdin().lock())?;
    let metadata = object["metadata"].as_object_mut().context("not an object of Kubernetes")?;
    metadata.retain(|field, _| field != "resourceVersion" && field != "ownerReferences");

    let socket = private("etcd:0")?;
    let connect = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let etcd =
        Grpc::new(Endpoint::from_static("http://etcd").connect_with_connector(connect).await?);
    let put = |number: u64| {
        let entry = renumber(&mut object, number, varied).and_then(|key| {
            let key = format!("/registry/kube-pbs.io/{key}");
            Ok(Put { key, value: serde_json::to_vec(&object)? })
        });
        let mut etcd = etcd.clone();
        async move {
            etcd.ready().await?;
            let path = PathAndQuery::from_static("/etcdserverpb.KV/Put");
            etcd.unary(Request::new(entry?), path, ProstCodec::<Put, ()>::default()).await?;
            anyhow::Ok(())
        }
    };
    stream::iter(first..first + count).map(put).buffered(PUTS_AT_ONCE).try_collect::<()>().await
}
