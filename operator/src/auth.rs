//! Finding out who calls: a host from its token and a user from that host's word, or the holder of
//! a kubeconfig from the session that they made.

use std::{
    collections::HashMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use pbs_crds::PbsSession;
use pbs_protocol::{
    AGENT_ACCOUNT, CALLER_HEADER, GROUP_HEADER, OPERATOR_NAME, SESSION_HEADER, SUBMIT_HOST_ACCOUNT,
};
use pbs_syntax::NodeName;
use tokio::sync::{Mutex, Semaphore};
use tonic::{Code, Status, metadata::MetadataMap};

use crate::{api::call, state::Caller};

const NODE_CLAIM: &str = "authentication.kubernetes.io/node-name";
/// How long a credential that was good is taken for good without asking again.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// The same for a submit host outside Kubernetes, whose credential an administrator may revoke.
pub const OUTSIDE_TRUSTED_FOR: Duration = Duration::from_secs(5);
/// How long a session may wait to be presented. It allows for clocks that disagree.
const SESSION_LIFE: Duration = Duration::from_secs(300);

/// Anyone can present a secret, and each unknown one is a call to the API server. All nodes
/// come to a new leader at once, too.
static CHECKS: Semaphore = Semaphore::const_new(16);

/// What secrets were lately found to stand for.
struct Recent<T>(Mutex<HashMap<String, (T, Instant)>>);

impl<T: Clone> Recent<T> {
    async fn get_or(
        &self,
        secret: &str,
        trusted_for: impl Fn(&T) -> Duration,
        find_out: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let look_up = async || {
            let known = self.0.lock().await;
            let fresh =
                known.get(secret).filter(|(known, since)| since.elapsed() < trusted_for(known));
            fresh.map(|(known, _)| known.clone())
        };
        if let Some(known) = look_up().await {
            return Ok(known);
        }
        let _turn = CHECKS.acquire().await;
        // A burst of calls with one secret needs one check.
        if let Some(known) = look_up().await {
            return Ok(known);
        }
        let found = find_out.await?;
        let mut known = self.0.lock().await;
        // Only before the table would grow, or each of thousands of nodes would pay for all the others.
        if known.len() == known.capacity() {
            known.retain(|_, (_, since)| since.elapsed() < TRUSTED_FOR);
        }
        known.insert(secret.to_owned(), (found.clone(), Instant::now()));
        Ok(found)
    }
}

pub struct Authenticator {
    client: Client,
    /// What the user names of the service accounts in the operator's namespace start with.
    accounts: String,
    nodes: Recent<NodeName>,
    sessions: Recent<Caller>,
}

fn header<'a>(metadata: &'a MetadataMap, name: &str) -> Option<&'a str> {
    str::from_utf8(metadata.get(name)?.as_encoded_bytes()).ok()
}

fn unchecked(error: kube::Error) -> Status {
    Status::unavailable(format!("cannot check the caller with the API server: {error}"))
}

/// When the session was made, if that is not too long ago.
fn fresh_since(session: &PbsSession) -> Option<Timestamp> {
    session
        .creation_timestamp()
        .map(|time| time.0)
        .filter(|since| Timestamp::now() < *since + SESSION_LIFE)
}

impl Authenticator {
    pub fn new(client: Client, namespace: &str) -> Self {
        let accounts = format!("system:serviceaccount:{namespace}:");
        Self {
            client,
            accounts,
            nodes: Recent(Mutex::default()),
            sessions: Recent(Mutex::default()),
        }
    }

    pub async fn node(&self, metadata: &MetadataMap) -> Result<NodeName, Status> {
        let node = Some(self.host(metadata).await?).filter(|host| !host.is_outside());
        node.ok_or_else(|| Status::permission_denied("a submit host runs no jobs"))
    }

    /// Whether the API server says that the token is no longer good.
    pub async fn has_refused(&self, metadata: &MetadataMap) -> bool {
        self.host(metadata).await.is_err_and(|status| status.code() == Code::Unauthenticated)
    }

    /// A node or a submit host outside Kubernetes. It never names itself; the API server says whose
    /// token it has.
    pub async fn host(&self, metadata: &MetadataMap) -> Result<NodeName, Status> {
        let token =
            header(metadata, "authorization").and_then(|value| value.strip_prefix("Bearer "));
        let token = token.ok_or_else(|| Status::unauthenticated("the call has no token"))?;
        let trusted_for =
            |host: &NodeName| if host.is_outside() { OUTSIDE_TRUSTED_FOR } else { TRUSTED_FOR };
        self.nodes.get_or(token, trusted_for, self.review(token)).await
    }

    pub async fn caller(&self, metadata: &MetadataMap) -> Result<Caller, Status> {
        if let Some(secret) = header(metadata, SESSION_HEADER) {
            return self.sessions.get_or(secret, |_| TRUSTED_FOR, self.redeem(secret)).await;
        }
        let node = self.host(metadata).await?;
        let named = header(metadata, CALLER_HEADER).and_then(|value| value.split_once(':'));
        let group = header(metadata, GROUP_HEADER).map(str::to_owned);
        let caller = named.and_then(|(uid, user)| {
            Some(Caller::Local { node, uid: uid.parse().ok()?, user: user.to_owned(), group })
        });
        caller.ok_or_else(|| Status::unauthenticated("the call names no user"))
    }

    async fn review(&self, token: &str) -> Result<NodeName, Status> {
        let spec = TokenReviewSpec {
            token: Some(token.to_owned()),
            audiences: Some(vec![OPERATOR_NAME.to_owned()]),
        };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review =
            call(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await;
        let status = review.map_err(unchecked)?.status.unwrap_or_default();
        let is_for_us = status.authenticated == Some(true)
            && status.audiences.iter().flatten().any(|audience| audience == OPERATOR_NAME);
        let host = |user: UserInfo| match user.username?.strip_prefix(&self.accounts)? {
            AGENT_ACCOUNT => Some(user.extra?.remove(NODE_CLAIM)?.pop()?.as_str().into()),
            account => account.strip_prefix(SUBMIT_HOST_ACCOUNT).map(NodeName::outside),
        };
        status.user.filter(|_| is_for_us).and_then(host).ok_or_else(|| {
            Status::unauthenticated(format!(
                "the token must be {}{AGENT_ACCOUNT}'s, bound to a node, for {OPERATOR_NAME}, or a submit host's that is not revoked",
                self.accounts
            ))
        })
    }

    async fn redeem(&self, secret: &str) -> Result<Caller, Status> {
        let (sessions, name) =
            (Api::<PbsSession>::all(self.client.clone()), PbsSession::name_for(secret));
        let session = call(sessions.get_opt(&name)).await.map_err(unchecked)?;
        let caller = session.and_then(|session| {
            Some(Caller::Remote { since: fresh_since(&session)?, claims: session.spec })
        });
        let caller = caller
            .ok_or_else(|| Status::unauthenticated("the session is unknown or has run out"))?;
        tokio::spawn(async move {
            call(sessions.delete(&name, &DeleteParams::default())).await.is_ok()
        });
        Ok(caller)
    }

    /// Deletes the sessions that nobody presented.
    pub async fn sweep(&self) -> Infallible {
        let sessions = Api::<PbsSession>::all(self.client.clone());
        loop {
            tokio::time::sleep(SESSION_LIFE).await;
            let listed = call(sessions.list(&ListParams::default().limit(5000))).await;
            for session in
                listed.into_iter().flatten().filter(|session| fresh_since(session).is_none())
            {
                let _ = call(sessions.delete(&session.name_any(), &DeleteParams::default())).await;
            }
        }
    }
}
