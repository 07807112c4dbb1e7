//! The ledger: a ConfigMap with the next free job number and the number of the last term of office.
//! No chart owns it, so it outlives an uninstall and numbers never repeat.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};

use crate::{effects::call, state::NUMBER_BLOCK};

const NAME: &str = "kube-pbs-ledger";
const TERM: &str = "term";
const NEXT_NUMBER: &str = "nextJobNumber";

pub struct Ledger {
    api: Api<ConfigMap>,
    pub term: u64,
}

impl Ledger {
    /// Starts a term, and returns the first number of a block that is reserved for it.
    pub async fn begin_term(client: &Client, namespace: &str) -> kube::Result<(Self, u64)> {
        let api = Api::namespaced(client.clone(), namespace);
        let (term, next) = call(update(&api, |term, next| (term + 1, next + NUMBER_BLOCK))).await?;
        Ok((Self { api, term }, next - NUMBER_BLOCK))
    }

    /// Never returns if another operator has begun a term since, for the numbers may then be its own.
    pub async fn reserve(&self, until: u64) -> kube::Result<()> {
        let (term, _) =
            update(&self.api, |term, next| (term.max(self.term), next.max(until))).await?;
        if term == self.term { Ok(()) } else { std::future::pending().await }
    }
}

/// Changes the term and the next number, unless someone else does so meanwhile.
async fn update(
    api: &Api<ConfigMap>,
    change: impl FnOnce(u64, u64) -> (u64, u64),
) -> kube::Result<(u64, u64)> {
    let mut ledger = api.get_opt(NAME).await?.unwrap_or_default();
    ledger.metadata.name = Some(NAME.to_owned());
    let data = ledger.data.get_or_insert_default();
    let read = |key, first| {
        data.get(key)
            .map_or(Ok(first), |text| serde_json::from_str(text))
            .map_err(kube::Error::SerdeError)
    };
    let (term, next) = change(read(TERM, 0)?, read(NEXT_NUMBER, 1)?);
    data.extend([(TERM.to_owned(), term.to_string()), (NEXT_NUMBER.to_owned(), next.to_string())]);
    match ledger.metadata.resource_version {
        Some(_) => api.replace(NAME, &PostParams::default(), &ledger).await?,
        None => api.create(&PostParams::default(), &ledger).await?,
    };
    Ok((term, next))
}
