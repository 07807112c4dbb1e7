//! `PbsSession`: how a command that has only a kubeconfig proves its rights to the operator.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// What the creator claims. The admission policy admits the object only if RBAC grants all of it.
#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kube-pbs.io",
    version = "v1alpha1",
    kind = "PbsSession",
    doc = "Made by the PBS commands, and deleted by the operator within minutes. Its name is the hash \
           of a secret, which the command then presents to the operator."
)]
#[serde(rename_all = "camelCase")]
pub struct PbsSessionSpec {
    /// The Unix user to act as.
    pub user: Option<String>,
    /// The namespace whose guest to act as.
    pub guest_of: Option<String>,
    /// `user`, or `operator` or `manager` to see and end anyone's jobs.
    #[serde(default)]
    pub role: Role,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    User,
    Operator,
    Manager,
}

impl PbsSession {
    pub fn name_for(secret: &str) -> String {
        format!("{:x}", Sha256::digest(secret))
    }
}
