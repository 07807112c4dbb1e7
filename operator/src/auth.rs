//! Finding out who calls: the node from its token, and the user from that node's word.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, Client, api::PostParams};
use pbs_protocol::{AGENT_ACCOUNT, CALLER_HEADER, OPERATOR_NAME};
use pbs_syntax::NodeName;
use tokio::sync::Mutex;
use tonic::{Status, metadata::MetadataMap};

use crate::{effects::call, state::Caller};

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
/// How long a token that was good is taken for good without asking again.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

pub struct Authenticator {
    reviews: Api<TokenReview>,
    agent_user: String,
    known: Mutex<HashMap<String, (NodeName, Instant)>>,
}

fn header<'a>(metadata: &'a MetadataMap, name: &str) -> Option<&'a str> {
    str::from_utf8(metadata.get(name)?.as_encoded_bytes()).ok()
}

impl Authenticator {
    pub fn new(client: Client, namespace: &str) -> Self {
        let agent_user = format!("system:serviceaccount:{namespace}:{AGENT_ACCOUNT}");
        Self { reviews: Api::all(client), agent_user, known: Mutex::default() }
    }

    /// A caller never names its node; the API server says which one its token is bound to.
    pub async fn node(&self, metadata: &MetadataMap) -> Result<NodeName, Status> {
        let token =
            header(metadata, "authorization").and_then(|value| value.strip_prefix("Bearer "));
        let token = token.ok_or_else(|| Status::unauthenticated("the call has no token"))?;
        if let Some((node, _)) =
            self.known.lock().await.get(token).filter(|(_, since)| since.elapsed() < TRUSTED_FOR)
        {
            return Ok(node.clone());
        }

        let spec = TokenReviewSpec {
            token: Some(token.to_owned()),
            audiences: Some(vec![OPERATOR_NAME.to_owned()]),
        };
        let review = call(
            self.reviews
                .create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() }),
        )
        .await;
        let status = review
            .map_err(|error| Status::unavailable(format!("cannot check the token: {error}")))?
            .status
            .unwrap_or_default();
        let is_for_us = status.authenticated == Some(true)
            && status.audiences.iter().flatten().any(|audience| audience == OPERATOR_NAME);
        let agent = status
            .user
            .filter(|user| is_for_us && user.username.as_ref() == Some(&self.agent_user));
        let node: NodeName = agent
            .and_then(|user| user.extra?.remove(NODE_CLAIM)?.pop())
            .as_deref()
            .map(Into::into)
            .ok_or_else(|| {
                Status::unauthenticated(format!(
                    "the token must be {}'s, bound to a node, for {OPERATOR_NAME}",
                    self.agent_user
                ))
            })?;

        let mut known = self.known.lock().await;
        known.retain(|_, (_, since)| since.elapsed() < TRUSTED_FOR);
        known.insert(token.to_owned(), (node.clone(), Instant::now()));
        Ok(node)
    }

    pub async fn caller(&self, metadata: &MetadataMap) -> Result<Caller, Status> {
        let node = self.node(metadata).await?;
        let named = header(metadata, CALLER_HEADER).and_then(|value| value.split_once(':'));
        let caller = named.and_then(|(uid, user)| {
            Some(Caller { node, uid: uid.parse().ok()?, user: user.to_owned() })
        });
        caller.ok_or_else(|| Status::unauthenticated("the call names no user"))
    }
}
