//! The ConfigMap in which fair-share usage and what is known of run times outlive the operator.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams},
};
use pbs_scheduler::History;

use crate::api::{MANAGER, insist};

const NAME: &str = "kube-pbs-usage";
const KEY: &str = "history.json";

/// Usage only orders jobs, so one that cannot be read is no reason to start none.
pub async fn load(client: &Client, namespace: &str) -> History {
    let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let stored = insist("read the usage", || api.get_opt(NAME))
        .await
        .and_then(|stored| stored.data?.remove(KEY));
    serde_json::from_str(stored.as_deref().unwrap_or("{}"))
        .inspect_err(|error| tracing::error!(%error, "cannot read the ConfigMap {NAME}; usage starts from nothing"))
        .unwrap_or_default()
}

pub async fn store(client: Client, namespace: &str, history: String) -> kube::Result<ConfigMap> {
    let usage = ConfigMap {
        metadata: ObjectMeta { name: Some(NAME.to_owned()), ..ObjectMeta::default() },
        data: Some([(KEY.to_owned(), history)].into()),
        ..ConfigMap::default()
    };
    Api::namespaced(client, namespace)
        .patch(NAME, &PatchParams::apply(MANAGER).force(), &Patch::Apply(usage))
        .await
}
