//! The ledger: a ConfigMap with the last term of office, the next free job number and the guests'
//! uids. No chart owns it, so it outlives an uninstall and none of them is ever given twice.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};
use pbs_protocol::Milestone;

use crate::{api::insist, state::NUMBER_BLOCK};

const NAME: &str = "kube-pbs-ledger";
const TERM: &str = "term";
const NEXT_NUMBER: &str = "nextJobNumber";
const MARK: &str = "mark";
/// Followed by a namespace's UID.
const GUEST: &str = "guest.";
/// Above the ranges that systemd, FreeIPA's defaults and user namespaces start from, and below 2^31.
const FIRST_GUEST_UID: u64 = 2_100_000_000;

type Entries = BTreeMap<String, u64>;

pub struct Ledger {
    api: Api<ConfigMap>,
    pub term: u64,
    /// The last mark that is known to be stored.
    mark: AtomicU64,
}

/// What a new leader starts from.
pub struct Opening {
    /// The first of a block of numbers that is reserved for it.
    pub first_number: u64,
    pub mark: u64,
    pub guests: Vec<(String, u32)>,
}

fn guests(entries: &Entries) -> impl Iterator<Item = (&str, u64)> {
    entries.iter().filter_map(|(key, uid)| Some((key.strip_prefix(GUEST)?, *uid)))
}

fn mark_of(entries: &Entries) -> u64 {
    entries.get(MARK).copied().unwrap_or(0)
}

impl Ledger {
    pub async fn begin_term(client: &Client, namespace: &str) -> (Self, Opening) {
        let api = Api::namespaced(client.clone(), namespace);
        let entries = insist("open the ledger", || {
            update(&api, |entries| {
                *entries.entry(TERM.to_owned()).or_insert(0) += 1;
                *entries.entry(NEXT_NUMBER.to_owned()).or_insert(1) += NUMBER_BLOCK;
            })
        })
        .await;
        let guests = guests(&entries).map(|(key, uid)| (key.to_owned(), uid as u32)).collect();
        (
            Self { api, term: entries[TERM], mark: mark_of(&entries).into() },
            Opening {
                mark: mark_of(&entries),
                first_number: entries[NEXT_NUMBER] - NUMBER_BLOCK,
                guests,
            },
        )
    }

    /// Changes the ledger if it is as this operator left it. If not, another has begun a term, or the
    /// store has been put back, and the answer is `None`.
    async fn advance(&self, change: impl FnOnce(&mut Entries)) -> kube::Result<Option<Milestone>> {
        let (known, mut is_own) = (self.mark.load(Relaxed), false);
        let entries = update(&self.api, |entries| {
            is_own = entries.get(TERM) == Some(&self.term) && mark_of(entries) >= known;
            if is_own {
                change(entries);
            }
        })
        .await?;
        let mark = mark_of(&entries);
        self.mark.fetch_max(mark, Relaxed);
        Ok(entries.get(NEXT_NUMBER).filter(|_| is_own).map(|&next_number| Milestone {
            term: self.term,
            mark,
            next_number,
        }))
    }

    pub async fn check(&self) -> kube::Result<Option<Milestone>> {
        self.advance(|_| {}).await
    }

    pub async fn count_mark_up(&self) -> kube::Result<Option<Milestone>> {
        self.advance(|entries| *entries.entry(MARK.to_owned()).or_default() += 1).await
    }

    /// Brings each number up to `least`'s.
    pub async fn raise_to(&self, least: Milestone) -> kube::Result<Option<Milestone>> {
        self.advance(|entries| {
            for (key, least) in
                [(TERM, least.term), (MARK, least.mark), (NEXT_NUMBER, least.next_number)]
            {
                let value = entries.entry(key.to_owned()).or_default();
                *value = least.max(*value);
            }
        })
        .await
    }

    /// The newest entry has the highest uid, so dropping those that are `gone` frees none.
    pub async fn reserve_guest(&self, namespace_uid: &str, gone: &[String]) -> kube::Result<u32> {
        let key = format!("{GUEST}{namespace_uid}");
        let entries = update(&self.api, |entries| {
            let next = guests(entries).map(|(_, uid)| uid + 1).fold(FIRST_GUEST_UID, u64::max);
            if !entries.contains_key(&key) {
                entries.insert(key.clone(), next);
                gone.iter().for_each(|gone| _ = entries.remove(&format!("{GUEST}{gone}")));
            }
        });
        Ok(entries.await?[&key] as u32)
    }
}

/// Changes the entries, unless someone else does so meanwhile.
async fn update(api: &Api<ConfigMap>, change: impl FnOnce(&mut Entries)) -> kube::Result<Entries> {
    let mut ledger = api.get_opt(NAME).await?.unwrap_or_default();
    let read = |(key, text): (String, String)| Ok((key, serde_json::from_str(&text)?));
    let mut entries: Entries = ledger
        .data
        .take()
        .into_iter()
        .flatten()
        .map(read)
        .collect::<Result<_, _>>()
        .map_err(kube::Error::SerdeError)?;
    let before = entries.clone();
    change(&mut entries);
    if entries == before {
        return Ok(entries);
    }
    ledger.metadata.name = Some(NAME.to_owned());
    ledger.data =
        Some(entries.iter().map(|(key, value)| (key.clone(), value.to_string())).collect());
    match ledger.metadata.resource_version {
        Some(_) => api.replace(NAME, &PostParams::default(), &ledger).await?,
        None => api.create(&PostParams::default(), &ledger).await?,
    };
    Ok(entries)
}
