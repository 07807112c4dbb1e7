//! Guests: each namespace's own uid, for jobs that name no user.

use std::collections::HashMap;

use pbs_protocol::Guest;

use super::{Effect, State};

/// By the namespace's UID, so that a later namespace of the same name inherits nothing.
#[derive(Default)]
pub struct Guests {
    namespaces: HashMap<String, String>,
    /// `None` while the ledger is being asked.
    uids: HashMap<String, Option<u32>>,
}

impl Guests {
    pub fn of(&self, namespace: &str) -> Option<Guest> {
        let key = self.namespaces.get(namespace)?;
        Some(Guest { uid: (*self.uids.get(key)?)?, key: key.clone() })
    }
}

impl State {
    pub fn set_namespace(&mut self, name: String, uid: Option<String>) {
        match uid {
            Some(uid) => self.guests.namespaces.insert(name, uid),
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
        let Some(key) = self.guests.namespaces.get(namespace) else { return false };
        let ask = || {
            self.effects.push(Effect::ReserveGuest(key.clone()));
            None
        };
        self.guests.uids.entry(key.clone()).or_insert_with(ask).is_some()
    }
}
