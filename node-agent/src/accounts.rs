//! Users and groups, from the host's own `getent` and `id`, so that LDAP and SSSD work.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use pbs_supervisor::Account;
use tokio::{process::Command, sync::OnceCell};

const TIMEOUT: Duration = Duration::from_secs(20);
const CACHE_TIME: Duration = Duration::from_secs(30);
/// `getent` says the same of a deleted user as of one whose directory server is away. For this
/// long, a user that it once knew is taken for the second. A deleted user's waiting jobs hold
/// the node up meanwhile.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("there is no such name")]
    Unknown,
    /// The node's fault, not the job's.
    #[error("the name service failed: {0}")]
    Failed(String),
}

type Cached = (Instant, Arc<OnceCell<String>>);

#[derive(Default)]
pub struct Accounts {
    /// Answers by command line. A burst of launches waits for one look-up.
    cache: Mutex<HashMap<Vec<String>, Cached>>,
    /// The users that have been found, and since when each has been missing.
    known: Mutex<HashMap<String, Option<Instant>>>,
}

impl Accounts {
    /// Looks a user up by name or by uid.
    pub async fn user(&self, key: &str) -> Result<Account, LookupError> {
        let entry = self.doubt_absence(key, self.ask(&["getent", "--", "passwd", key]).await)?;
        let mut account = parse_passwd(&entry)
            .ok_or_else(|| LookupError::Failed(format!("odd entry for {key}")))?;
        let groups = self.ask(&["id", "-G", "--", &account.name]).await?;
        account.groups = groups.split_whitespace().filter_map(|gid| gid.parse().ok()).collect();
        Ok(account)
    }

    fn doubt_absence(
        &self,
        key: &str,
        answer: Result<String, LookupError>,
    ) -> Result<String, LookupError> {
        let mut known = self.known.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if answer.is_ok() {
            known.insert(key.to_owned(), None);
        } else if let (Err(LookupError::Unknown), Some(since)) = (&answer, known.get_mut(key))
            && since.get_or_insert_with(Instant::now).elapsed() < LONGEST_OUTAGE
        {
            return Err(LookupError::Failed(format!("it no longer knows the user {key}")));
        }
        answer
    }

    pub async fn group(&self, name: &str) -> Result<u32, LookupError> {
        let entry = self.ask(&["getent", "--", "group", name]).await?;
        entry.split(':').nth(2).and_then(|gid| gid.parse().ok()).ok_or(LookupError::Unknown)
    }

    /// The group's name, or else its number.
    pub async fn group_name(&self, gid: u32) -> String {
        let number = gid.to_string();
        let words = ["getent", "--", "group", number.as_str()];
        // That it has no name is remembered too, or every command and launch would ask again.
        let look_up = || async {
            match run(&words).await {
                Err(LookupError::Unknown) => Ok(number.clone()),
                answer => answer,
            }
        };
        let answer = self.answer_to(&words);
        let entry = answer.get_or_try_init(look_up).await.unwrap_or(&number);
        entry.split(':').next().unwrap_or_default().to_owned()
    }

    async fn ask(&self, words: &[&str]) -> Result<String, LookupError> {
        self.answer_to(words).get_or_try_init(|| run(words)).await.cloned()
    }

    fn answer_to(&self, words: &[&str]) -> Arc<OnceCell<String>> {
        let mut cache = self.cache.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        cache.retain(|_, (since, _)| since.elapsed() < CACHE_TIME);
        let key = words.iter().map(|word| word.to_string()).collect();
        cache.entry(key).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
    }
}

async fn run(words: &[&str]) -> Result<String, LookupError> {
    let failed = |cause: String| LookupError::Failed(format!("{}: {cause}", words.join(" ")));
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env_clear()
        .env("PATH", SYSTEM_PATH)
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(TIMEOUT, command.output())
        .await
        .map_err(|error| failed(error.to_string()))?;
    let output = output.map_err(|error| failed(error.to_string()))?;
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
        Some(2) => Err(LookupError::Unknown),
        _ => Err(failed(output.status.to_string())),
    }
}

fn parse_passwd(entry: &str) -> Option<Account> {
    let [name, _, uid, gid, _, home, shell] = entry.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(Account {
        name: name.to_owned(),
        uid: uid.parse().ok()?,
        gid: gid.parse().ok()?,
        groups: Vec::new(),
        home: home.into(),
        shell: if shell.is_empty() { "/bin/sh" } else { shell }.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_group_with_no_name_is_asked_for_once() {
        let accounts = Accounts::default();
        assert_eq!(accounts.group_name(1_987_654).await, "1987654");
        assert!(accounts.answer_to(&["getent", "--", "group", "1987654"]).initialized());
        assert!(matches!(accounts.group("1987654").await, Err(LookupError::Unknown)));
    }

    #[tokio::test]
    async fn a_user_who_vanishes_is_the_nodes_fault_for_a_while() {
        let (accounts, name) = (Accounts::default(), "no-such-user");
        assert!(matches!(accounts.user(name).await, Err(LookupError::Unknown)));
        accounts.doubt_absence(name, Ok(String::new())).unwrap();
        assert!(matches!(accounts.user(name).await, Err(LookupError::Failed(_))));
        accounts.known.lock().unwrap().insert(name.into(), Some(Instant::now() - LONGEST_OUTAGE));
        assert!(matches!(accounts.user(name).await, Err(LookupError::Unknown)));
    }
}
