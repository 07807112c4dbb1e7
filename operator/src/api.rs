//! Calls to the API server: their deadlines, their repetition, and what their errors mean.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};

use crate::tls::BoxError;

/// The field manager of the operator's own writes.
pub const MANAGER: &str = "kube-pbs";
pub const RETRY: Duration = Duration::from_millis(500);
const DEADLINE: Duration = Duration::from_secs(15);

/// Gives a call to the API server a deadline, which the client does not do by itself.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    call_within(DEADLINE, request).await
}

pub async fn call_within<T>(
    deadline: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    tokio::time::timeout(deadline, request)
        .await
        .map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// Whether the API server has refused a write for good, so that it cannot still go through.
pub fn is_final_word(status: &kube::core::Status) -> bool {
    // What etcd finds too large comes back as an internal error.
    matches!(status.code, 400 | 403 | 413 | 422)
        || ["request is too large", "larger than max"]
            .iter()
            .any(|words| status.message.contains(words))
}

/// Repeats a call that is safe to repeat until it succeeds.
pub async fn insist<T, F: Future<Output = kube::Result<T>>>(
    what: &str,
    mut request: impl FnMut() -> F,
) -> T {
    loop {
        match call(request()).await {
            Ok(value) => return value,
            Err(error) => tracing::warn!(%error, "cannot {what}; trying again"),
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// The value under `key` in a Secret, which is made with `fresh` if there is none yet. No chart
/// owns such a Secret, so it outlives an uninstall.
pub async fn lasting_secret(
    client: &Client,
    namespace: &str,
    (name, key): (&str, &str),
    fresh: String,
) -> Result<String, BoxError> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let fresh = Secret {
        metadata: ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() },
        string_data: Some([(key.to_owned(), fresh)].into()),
        ..Secret::default()
    };
    let secret = insist(&format!("read the Secret {name}"), || async {
        match secrets.create(&PostParams::default(), &fresh).await {
            Err(error) if has_code(&error, 409) => secrets.get(name).await,
            created => created,
        }
    })
    .await;
    let value = secret.data.unwrap_or_default().remove(key).filter(|value| !value.0.is_empty());
    Ok(String::from_utf8(value.ok_or_else(|| format!("the Secret {name} has no {key}"))?.0)?)
}
