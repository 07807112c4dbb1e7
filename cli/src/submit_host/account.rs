//! A submit host's service account, and the little that it may do in Kubernetes.

use std::{env, time::Duration};

use k8s_openapi::api::{
    core::v1::{ConfigMap, ServiceAccount},
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
    core::NamespaceResourceScope,
};
use pbs_protocol::{CA_CONFIG_MAP, SUBMIT_HOST_ACCOUNT, SubmitHostCredential, TUNNEL_SERVICE};
use pbs_syntax::{ErrorCode, Refusal};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The agent trades the first credential for a longer one, so a copy left behind soon goes stale.
const FIRST_LIFE: Duration = Duration::from_secs(3600);

pub struct Accounts {
    config: Config,
    client: Client,
    /// Where kube-pbs is installed.
    namespace: String,
}

fn unreachable(cause: impl std::fmt::Display) -> Refusal {
    ErrorCode::Unreachable.because(format!("cannot use the Kubernetes API: {cause}"))
}

fn refusal(error: kube::Error) -> Refusal {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403 | 404) => {
            ErrorCode::Unauthorized.because(format!(
                "{}; this takes an administrator of the namespace that KUBE_PBS_NAMESPACE names",
                status.message
            ))
        }
        error => unreachable(error),
    }
}

impl Accounts {
    pub async fn find() -> Result<Self, Refusal> {
        let config = Config::infer().await.map_err(unreachable)?;
        let accounts = Self {
            client: config.clone().try_into().map_err(unreachable)?,
            config,
            namespace: env::var("KUBE_PBS_NAMESPACE").unwrap_or("kube-pbs".into()),
        };
        // Only where an operator has run.
        accounts.api::<ConfigMap>().get(CA_CONFIG_MAP).await.map_err(refusal)?;
        Ok(accounts)
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn apply<K>(&self, name: &str, mut object: Value) -> Result<K, Refusal>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + std::fmt::Debug,
    {
        (object["apiVersion"], object["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
        object["metadata"] = json!({"name": name});
        let params = PatchParams::apply("kube-pbs-submit-host").force();
        self.api().patch(name, &params, &Patch::Apply(object)).await.map_err(refusal)
    }

    /// Safe to repeat. A credential that the host has already stays good.
    pub async fn add(
        &self,
        host: &str,
        server: Option<http::Uri>,
    ) -> Result<SubmitHostCredential, Refusal> {
        let server = server.unwrap_or(self.config.cluster_url.clone());
        if self.config.accept_invalid_certs || server.scheme_str() != Some("https") {
            return Err(ErrorCode::BadInput.because(format!(
                "the host could not tell {server} from an impostor; use https, and a kubeconfig with the cluster's certificate authority"
            )));
        }
        let name = format!("{SUBMIT_HOST_ACCOUNT}{host}");
        self.apply::<ServiceAccount>(&name, json!({"automountServiceAccountToken": false})).await?;
        let rule = |verb, resource, name: &str| json!({"apiGroups": [""], "verbs": [verb], "resources": [resource], "resourceNames": [name]});
        let rules = [
            rule("create", "serviceaccounts/token", &name),
            rule("get", "services/proxy", TUNNEL_SERVICE),
            rule("get", "configmaps", CA_CONFIG_MAP),
        ];
        self.apply::<Role>(&name, json!({"rules": rules})).await?;
        let binding = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}],
        });
        self.apply::<RoleBinding>(&name, binding).await?;

        let mut credential = SubmitHostCredential {
            host: host.to_owned(),
            namespace: self.namespace.clone(),
            server: server.to_string(),
            tls_server_name: self.config.tls_server_name.clone(),
            authorities: self.config.root_cert.clone().unwrap_or_default(),
            token: String::new(),
        };
        credential.renew(&self.client, FIRST_LIFE).await.map_err(refusal)?;
        Ok(credential)
    }

    pub async fn list(&self) -> Result<String, Refusal> {
        let all =
            self.api::<ServiceAccount>().list(&ListParams::default()).await.map_err(refusal)?;
        let line = |account: &ServiceAccount| {
            Some(format!("{}\n", account.name_any().strip_prefix(SUBMIT_HOST_ACCOUNT)?))
        };
        Ok(all.iter().filter_map(line).collect())
    }

    /// Tokens name their account's UID, so adding the host again brings none of them back.
    pub async fn revoke(&self, host: &str) -> Result<(), Refusal> {
        let (name, params) = (format!("{SUBMIT_HOST_ACCOUNT}{host}"), DeleteParams::default());
        let deletions = [
            self.api::<ServiceAccount>().delete(&name, &params).await.map(drop),
            self.api::<RoleBinding>().delete(&name, &params).await.map(drop),
            self.api::<Role>().delete(&name, &params).await.map(drop),
        ];
        let is_missing = |result: &kube::Result<()>| matches!(result, Err(kube::Error::Api(status)) if status.code == 404);
        if deletions.iter().all(is_missing) {
            return Err(ErrorCode::UnknownNode
                .because(format!("{host} has no credential; `submit-host list` shows who has")));
        }
        deletions
            .into_iter()
            .filter(|result| !is_missing(result))
            .try_for_each(|result| result.map_err(refusal))
    }
}
