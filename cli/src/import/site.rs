//! The specs that the files add up to, and the notes on what does not fit in them.

use std::collections::BTreeMap;

use pbs_crds::{NodeTemplate, attributes};
use pbs_syntax::{
    ErrorCode, Refusal, abridged,
    qmgr::{Kind, Operation, Setting},
};
use serde_json::{Value, json};

#[derive(Default)]
pub struct Site {
    pub specs: BTreeMap<(Kind, String), Value>,
    /// What all nodes have in common.
    pub template: NodeTemplate,
    /// Whether a `print server` has been read, so that there are no other queues.
    pub has_all_queues: bool,
    pub notes: Vec<String>,
    /// The file and the line being read; 0 for the file as a whole.
    file: String,
    pub line: usize,
}

impl Site {
    /// Takes in a file, if it was given.
    pub fn read(
        &mut self,
        file: &super::Input,
        read: impl FnOnce(&mut Self, &str) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Some((name, text)) = file else { return Ok(()) };
        if text.trim().is_empty() {
            return Err(ErrorCode::BadInput.because(format!("{name} is empty; leave it out")));
        }
        self.file.clone_from(name);
        read(self, text)
            .map_err(|refusal| ErrorCode::BadInput.because(format!("{name}: {refusal}")))
    }

    pub fn note(&mut self, text: impl std::fmt::Display) {
        let line = if self.line == 0 { String::new() } else { format!(":{}", self.line) };
        let note = format!("{}{line}: {}", self.file, abridged(&text.to_string()));
        // A range of nodes gives the same note for each.
        if !self.notes.iter().rev().take(16).any(|earlier| *earlier == note) {
            self.notes.push(note);
        }
    }

    pub fn no_equivalent(&mut self, setting: &str, reason: &str) {
        let colon = if reason.is_empty() { "" } else { ": " };
        self.note(format!("{setting} has no equivalent in kube-pbs{colon}{reason}"));
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&String, &Value)> {
        self.specs
            .iter()
            .filter(move |((own, _), _)| *own == kind)
            .map(|((_, name), spec)| (name, spec))
    }

    pub fn server(&self) -> Value {
        self.all(Kind::Server)
            .next()
            .map_or_else(|| attributes::new_spec(Kind::Server), |(_, spec)| spec.clone())
    }

    pub fn spec(&mut self, kind: Kind, name: &str) -> Result<&mut Value, Refusal> {
        let key = (kind, attributes::object_name(kind, name)?);
        if kind == Kind::Server {
            return Ok(self.specs.entry(key).or_insert_with(|| attributes::new_spec(kind)));
        }
        self.specs.get_mut(&key).ok_or_else(|| attributes::not_found(kind, name))
    }

    /// Two queues must not become one, as `A_b` and `a-b` would. A node may be in several files.
    pub fn create(&mut self, kind: Kind, name: &str) -> Result<(), Refusal> {
        let key = (kind, attributes::object_name(kind, name)?);
        if kind != Kind::Node && self.specs.contains_key(&key) {
            return Err(attributes::exists(kind, &key.1));
        }
        self.specs.entry(key).or_insert_with(|| attributes::new_spec(kind));
        Ok(())
    }

    pub fn edit(&mut self, kind: Kind, name: &str, settings: &[Setting]) -> Result<(), Refusal> {
        let spec = self.spec(kind, name)?;
        *spec = attributes::edit(kind, spec, settings)?;
        Ok(())
    }

    /// Makes a setting, or notes why not. Returns whether it was made.
    pub fn apply(&mut self, kind: Kind, name: &str, setting: Setting) -> bool {
        self.edit(kind, name, &[setting]).map_err(|refusal| self.note(refusal)).is_ok()
    }

    pub fn set(&mut self, kind: Kind, name: &str, attribute: &str, value: impl ToString) -> bool {
        self.apply(kind, name, Setting::new(attribute, Operation::Set, value))
    }

    /// Keeps everyone out of a queue, or out of all, rather than let in someone who was barred.
    pub fn shut(&mut self, queue: Option<&str>, cause: &str) {
        let meant = queue.map(pbs_crds::PbsQueue::object_name);
        for ((kind, name), spec) in &mut self.specs {
            if *kind == Kind::Queue && meant.as_ref().is_none_or(|meant| meant == name) {
                spec["enabled"] = json!(false);
            }
        }
        let what = queue.map_or("every queue".to_owned(), |name| format!("queue {name}"));
        self.note(format!(
            "{what} is left DISABLED, because {cause}; check who may use it, then enable it"
        ));
    }
}
