//! The operator's certificates. It keeps an authority in a Secret, publishes that authority's
//! certificate for the agents, and issues its own short-lived one from it.

use std::{
    error::Error,
    time::{Duration, SystemTime},
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams},
};
use pbs_protocol::{CA_CONFIG_MAP, OPERATOR_NAME};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tonic::transport::Identity;

use crate::api::{MANAGER, insist, lasting_secret};

const SECRET: (&str, &str) = ("kube-pbs-ca", "ca.key");
const DAY: Duration = Duration::from_secs(86_400);
/// A certificate is replaced after this long, and is valid three times as long.
pub const RENEW_AFTER: Duration = Duration::from_secs(30 * 86_400);

pub type BoxError = Box<dyn Error + Send + Sync>;

/// `ring` is many times slower with the default, P-384, and all nodes shake hands with a new leader.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    pub async fn load(client: &Client, namespace: &str) -> Result<Self, BoxError> {
        let key = lasting_secret(client, namespace, SECRET, new_key()?.serialize_pem()).await?;
        let key = KeyPair::from_pem(&key)?;

        // Agents trust the name and the key, so a certificate made anew from them changes nothing.
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "kube-pbs authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let data = [("ca.crt".to_owned(), params.self_signed(&key)?.pem())];
        let published = ConfigMap {
            metadata: ObjectMeta { name: Some(CA_CONFIG_MAP.to_owned()), ..ObjectMeta::default() },
            data: Some(data.into()),
            ..ConfigMap::default()
        };
        let (config_maps, apply) = (
            Api::<ConfigMap>::namespaced(client.clone(), namespace),
            PatchParams::apply(MANAGER).force(),
        );
        let published = Patch::Apply(published);
        insist("publish the certificate authority", || {
            config_maps.patch(CA_CONFIG_MAP, &apply, &published)
        })
        .await;
        Ok(Self(Issuer::new(params, key)))
    }

    /// A certificate for a key that never leaves this process.
    pub fn issue(&self) -> Result<Identity, rcgen::Error> {
        let key = new_key()?;
        let mut params = CertificateParams::new([OPERATOR_NAME.to_owned()])?;
        params.not_before = (SystemTime::now() - DAY).into();
        params.not_after = (SystemTime::now() + 3 * RENEW_AFTER).into();
        Ok(Identity::from_pem(params.signed_by(&key, &self.0)?.pem(), key.serialize_pem()))
    }
}
