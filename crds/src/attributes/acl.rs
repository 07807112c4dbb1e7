//! Whom Torque's access lists admit: `[-]user[@host]`, `[-]host`, `[-]group`, and `+` for everyone.

/// An access list and its switch.
#[derive(Clone, Copy)]
pub struct Acl<'a> {
    entries: &'a [String],
    enable: Option<bool>,
}

impl<'a> Acl<'a> {
    pub fn new(entries: &'a [String], enable: Option<bool>) -> Self {
        Self { entries, enable }
    }

    pub fn is_in_force(self) -> bool {
        self.enable.unwrap_or(!self.entries.is_empty())
    }

    /// A list that is switched on before it has entries admits nobody.
    pub fn is_shut(self) -> bool {
        self.is_in_force() && self.entries.is_empty()
    }

    /// Such a list lets everyone else in.
    pub fn only_refuses(self) -> bool {
        self.is_in_force()
            && !self.is_shut()
            && self.entries.iter().all(|entry| entry.starts_with('-'))
    }

    /// `host` is `None` for a job that came through Kubernetes.
    pub fn admits_user(self, user: &str, host: Option<&str>) -> bool {
        self.admits(|entry, is_refusal| match entry.split_once('@') {
            // Some sites' user names hold an `@` themselves.
            _ if entry == user => true,
            Some((name, "*")) => name == user,
            Some((name, pattern)) => {
                name == user && host.map_or(is_refusal, |host| covers(pattern, host, is_refusal))
            }
            None => false,
        })
    }

    pub fn admits_host(self, host: Option<&str>) -> bool {
        self.admits(|pattern, is_refusal| {
            host.is_some_and(|host| covers(pattern, host, is_refusal))
        })
    }

    /// `groups` are those that the user is in.
    pub fn admits_member(self, groups: &[&str]) -> bool {
        self.admits(|group, _| groups.contains(&group))
    }

    fn admits(self, matches: impl Fn(&str, bool) -> bool) -> bool {
        let refuses =
            |entry: &String| entry.strip_prefix('-').is_some_and(|rest| matches(rest, true));
        let allows =
            |entry: &String| entry == "+" || !entry.starts_with('-') && matches(entry, false);
        !self.is_in_force()
            || !self.entries.iter().any(refuses)
                && (self.only_refuses() || self.entries.iter().any(allows))
    }
}

/// Whether a list of managers or operators names this user on this host.
pub fn names_user(entries: &[String], user: &str, host: &str) -> bool {
    entries.iter().filter(|entry| !entry.starts_with(['+', '-'])).any(|entry| {
        Acl::new(std::slice::from_ref(entry), Some(true)).admits_user(user, Some(host))
    })
}

/// A grant needs the whole name, since anyone can add a node with the same short one. A refusal does not.
fn covers(pattern: &str, host: &str, is_refusal: bool) -> bool {
    let (pattern, host) = (pattern.to_ascii_lowercase(), host.to_ascii_lowercase());
    match pattern.split_once('*') {
        Some((start, end)) => host.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => {
            pattern == host || is_refusal && pattern.split('.').next() == host.split('.').next()
        }
    }
}
