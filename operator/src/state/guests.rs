//! Guests: each namespace's own uid, for jobs that name no user.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use pbs_protocol::Guest;

use super::{Effect, State};

/// By the namespace's UID, so that a later namespace of the same name inherits nothing.
#[derive(Default)]
pub struct Guests {
    /// The UID of each, and when it was created.
    namespaces: HashMap<String, (String, Timestamp)>,
    /// `None` while the ledger is being asked.
    uids: HashMap<String, Option<u32>>,
}

impl Guests {
    /// When the present namespace of this name began. A `qsub` job and its records are stored
    /// elsewhere and outlive their namespace, so any that is older was another tenant's.
    pub fn since(&self, namespace: &str) -> Timestamp {
        self.namespaces.get(namespace).map_or(Timestamp::MAX, |(_, since)| *since)
    }

    /// The guest of a job that was created at this time.
    pub fn of(&self, namespace: &str, created_at: Timestamp) -> Option<Guest> {
        let (key, _) = self.namespaces.get(namespace).filter(|(_, since)| *since <= created_at)?;
        Some(Guest { uid: (*self.uids.get(key)?)?, key: key.clone() })
    }
}

impl State {
    pub fn set_namespace(&mut self, name: String, identity: Option<(String, Timestamp)>) {
        match identity {
            Some(identity) => self.guests.namespaces.insert(name, identity),
            None => self.guests.namespaces.remove(&name),
        };
        self.reconsider_outside();
    }

    pub fn set_guest(&mut self, key: String, uid: u32) {
        self.guests.uids.insert(key, Some(uid));
        self.reconsider_outside();
    }

    /// Whether the namespace has its guest. If not, one is asked for.
    pub(super) fn ensure_guest(&mut self, namespace: &str) -> bool {
        let Guests { namespaces, uids } = &mut self.guests;
        let Some((key, _)) = namespaces.get(namespace) else { return false };
        if let Some(uid) = uids.get(key) {
            return uid.is_some();
        }
        // The ledger is written often, so it must not grow with every namespace there ever was.
        let live: HashSet<_> = namespaces.values().map(|(key, _)| key).collect();
        let gone = uids.extract_if(|key, _| !live.contains(key)).map(|(key, _)| key).collect();
        self.effects.push(Effect::ReserveGuest { key: key.clone(), gone });
        uids.insert(key.clone(), None);
        false
    }
}
