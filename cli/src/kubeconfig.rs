//! Reaching the operator with nothing but a kubeconfig.
//!
//! The connection is tunnelled through the API server. Who the caller is, Kubernetes decides: they
//! create a `PbsSession` with their claims, which is admitted only if RBAC grants them.

use std::{env, time::Duration};

use k8s_openapi::api::{
    authorization::v1::{ResourceRule, SelfSubjectRulesReview, SelfSubjectRulesReviewSpec},
    core::v1::ConfigMap,
};
use kube::{Api, Client, Config, api::PostParams};
use pbs_crds::{PbsSession, PbsSessionSpec, Role};
use pbs_protocol::{CA_CONFIG_MAP, OPERATOR_NAME, PING_INTERVAL, PING_TIMEOUT, tunnel};
use tonic::{
    Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use uuid::Uuid;

/// The API server sends some calls to a replica that is dead or paused, until Kubernetes notices.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const GUEST: &str = "guest";
/// Asked about a namespace that does not exist, Kubernetes lists only cluster-wide rights.
const NO_NAMESPACE: &str = "kube-pbs-no-such-namespace";

pub struct Cluster {
    client: Client,
    /// Where kube-pbs is installed.
    home: String,
    /// Whose guest to be.
    pub namespace: String,
}

/// What the API server refuses stays refused; anything else may pass.
fn as_status(error: kube::Error) -> Status {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403 | 404 | 422) => {
            Status::permission_denied(format!(
                "{}; check that kube-pbs is in the namespace that KUBE_PBS_NAMESPACE names, and that you have one of its roles",
                status.message
            ))
        }
        error => Status::unavailable(error.to_string()),
    }
}

impl Cluster {
    pub async fn find(namespace: Option<String>) -> Result<Self, Box<dyn std::error::Error>> {
        let config = Config::infer().await?;
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        Ok(Self {
            client: config.try_into()?,
            home: env::var("KUBE_PBS_NAMESPACE").unwrap_or("kube-pbs".into()),
            namespace,
        })
    }

    /// A channel to the operator, and the secret to present on it.
    pub async fn log_in(&self) -> Result<(Channel, String), Status> {
        let config_maps = Api::<ConfigMap>::namespaced(self.client.clone(), &self.home);
        let rules = tokio::try_join!(
            self.rules_in(NO_NAMESPACE),
            self.rules_in(&self.namespace),
            config_maps.get(CA_CONFIG_MAP)
        );
        let (cluster_rules, namespace_rules, published) = rules.map_err(as_status)?;
        let claims = claims(&cluster_rules, &namespace_rules, &self.namespace)
            .map_err(Status::permission_denied)?;

        let secret = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        let session = PbsSession::new(&PbsSession::name_for(&secret), claims);
        Api::all(self.client.clone())
            .create(&PostParams::default(), &session)
            .await
            .map_err(as_status)?;

        let authority = Certificate::from_pem(
            published.data.unwrap_or_default().remove("ca.crt").unwrap_or_default(),
        );
        let endpoint = Endpoint::from_shared(format!("https://{OPERATOR_NAME}"))
            .and_then(|endpoint| {
                endpoint.tls_config(ClientTlsConfig::new().ca_certificate(authority))
            })
            .map_err(|error| Status::unavailable(error.to_string()))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        let (client, home) = (self.client.clone(), self.home.clone());
        Ok((
            endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
                tunnel(client.clone(), home.clone())
            })),
            secret,
        ))
    }

    async fn rules_in(&self, namespace: &str) -> kube::Result<Vec<ResourceRule>> {
        let spec = SelfSubjectRulesReviewSpec { namespace: Some(namespace.to_owned()) };
        let review = SelfSubjectRulesReview { spec, ..Default::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        Ok(review.status.map(|status| status.resource_rules).unwrap_or_default())
    }
}

/// The rules that allow `verb` on `resource`, each as the names it is limited to, if it is.
fn grants<'a>(rules: &'a [ResourceRule], verb: &str, resource: &str) -> Vec<&'a [String]> {
    let has = |list: &[String], word: &str| list.iter().any(|entry| entry == word || entry == "*");
    let applies = |rule: &&ResourceRule| {
        has(&rule.verbs, verb)
            && has(rule.api_groups.as_deref().unwrap_or_default(), "kube-pbs.io")
            && has(rule.resources.as_deref().unwrap_or_default(), resource)
    };
    rules
        .iter()
        .filter(applies)
        .map(|rule| rule.resource_names.as_deref().unwrap_or_default())
        .collect()
}

/// The most that the caller can claim. This is only a guess at what the policy will admit.
fn claims(
    cluster: &[ResourceRule],
    in_namespace: &[ResourceRule],
    namespace: &str,
) -> Result<PbsSessionSpec, String> {
    let accounts = grants(cluster, "use", "unixusers");
    let may_use = |name: &str| {
        accounts.iter().any(|names| names.is_empty() || names.iter().any(|granted| granted == name))
    };
    let named: std::collections::BTreeSet<_> =
        accounts.concat().into_iter().filter(|name| name != GUEST).collect();
    let user = match env::var("KUBE_PBS_USER")
        .ok()
        .or(env::var("USER").ok().filter(|local| may_use(local)))
    {
        None if named.len() > 1 => {
            return Err(format!(
                "set KUBE_PBS_USER to one of {}",
                Vec::from_iter(named).join(", ")
            ));
        }
        None => named.into_iter().next(),
        chosen => chosen,
    };
    let roles = [("manage", Role::Manager), ("operate", Role::Operator)];
    Ok(PbsSessionSpec {
        user: user.filter(|user| user != GUEST),
        guest_of: (may_use(GUEST) && !grants(in_namespace, "create", "pbsjobs").is_empty())
            .then(|| namespace.to_owned()),
        role: roles
            .into_iter()
            .find(|(verb, _)| !grants(cluster, verb, "pbsservers").is_empty())
            .map_or(Role::User, |(_, role)| role),
    })
}
