//! `qmgr`'s language: `verb object [name,...] [attribute [= value],...]`.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{ErrorCode, Refusal};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Create,
    Delete,
    Set,
    Unset,
    List,
    Print,
    Active,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Server,
    Queue,
    Node,
    Reservation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Set,
    Add,
    Subtract,
    /// Also an attribute that `list` or `print` only names.
    Unset,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    /// With what follows its dot, as in `resources_max.walltime`.
    pub attribute: String,
    pub operation: Operation,
    pub value: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Command {
    pub verb: Verb,
    pub kind: Kind,
    /// Without any `@server`. The empty name, which `@server` alone gives, means every object.
    pub names: Vec<String>,
    pub settings: Vec<Setting>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Statement {
    Command(Command),
    Help,
    Quit,
}

/// What `qmgr` prints first, and so what some saved dumps start with.
pub const GREETING: &str = "Max open servers:";

const VERBS: [(&str, Verb); 7] = [
    ("create", Verb::Create),
    ("delete", Verb::Delete),
    ("set", Verb::Set),
    ("unset", Verb::Unset),
    ("list", Verb::List),
    ("print", Verb::Print),
    ("active", Verb::Active),
];

impl Kind {
    pub const ALL: [Self; 4] = [Self::Server, Self::Queue, Self::Node, Self::Reservation];

    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Queue => "queue",
            Self::Node => "node",
            Self::Reservation => "reservation",
        }
    }

    /// The name with a capital, as in headings.
    pub fn title(self) -> String {
        self.name()[..1].to_ascii_uppercase() + &self.name()[1..]
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

impl Setting {
    pub fn new(attribute: &str, operation: Operation, value: impl ToString) -> Self {
        Self { attribute: attribute.to_owned(), operation, value: value.to_string() }
    }
}

/// As `qmgr` reads it back. No value can end the command or start another.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { attribute, operation, value } = self;
        let operator = match operation {
            Operation::Set => "=",
            Operation::Add => "+=",
            Operation::Subtract => "-=",
            Operation::Unset => return attribute.fmt(f),
        };
        let value = value.replace(char::is_control, " ");
        match value.is_empty()
            || value.contains(|c: char| c.is_whitespace() || ",;#\"'\\".contains(c))
        {
            true => write!(f, "{attribute} {operator} \"{}\"", value.replace('"', "\"\"")),
            false => write!(f, "{attribute} {operator} {value}"),
        }
    }
}

/// Whether `text` can be written as the name of an attribute.
pub fn is_attribute_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_in_name) && !text.ends_with(['+', '-'])
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "_.-+@$/:".contains(c)
}

/// The statements of a script, without comments, each with the number of its first line.
pub fn statements(script: &str) -> Vec<(usize, String)> {
    let mut found = Vec::new();
    let (mut text, mut start, mut quote) = (String::new(), 1, None);
    let mut finish = |text: &mut String, start| {
        let whole = std::mem::take(text);
        found.extend((!whole.trim().is_empty()).then(|| (start, whole.trim().to_owned())));
    };
    for (number, line) in crate::numbered_lines(script) {
        let (line, mut goes_on) =
            line.strip_suffix('\\').map_or((line, false), |rest| (rest, true));
        for c in line.chars() {
            if text.is_empty() {
                start = number;
            }
            match (c, quote) {
                ('#', None) => {
                    goes_on = false;
                    break;
                }
                (';', None) => {
                    finish(&mut text, start);
                    continue;
                }
                // The apostrophe of `note = don't use` opens nothing.
                ('"' | '\'', None) if text.trim_end().ends_with('=') || text.ends_with(c) => {
                    quote = Some(c)
                }
                (_, Some(open)) if c == open => quote = None,
                _ => {}
            }
            text.push(c);
        }
        if !goes_on {
            quote = None;
            finish(&mut text, start);
        }
    }
    finish(&mut text, start);
    found.retain(|(_, text)| !text.starts_with(GREETING));
    found
}

fn syntax_error(detail: impl fmt::Display) -> Refusal {
    ErrorCode::BadInput.because(format!("Syntax error - {detail}"))
}

fn abbreviates(word: &str, full: &str) -> bool {
    !word.is_empty() && full.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
}

/// What is left of a statement, which never starts with a blank.
#[derive(Clone, Copy)]
struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(length);
        self.0 = rest.trim_start();
        taken
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.take(self.0.find(|c| !belongs(c)).unwrap_or(self.0.len()))
    }

    fn skip(&mut self, token: &str) -> bool {
        self.0.starts_with(token).then(|| self.take(token.len())).is_some()
    }

    /// `a,b` or `a, b`.
    fn words(&mut self) -> Result<Vec<&'a str>, Refusal> {
        let mut words = Vec::new();
        while !self.0.is_empty() && (words.is_empty() || self.skip(",")) {
            match self.take_while(is_in_name) {
                "" => return Err(syntax_error(format!("expected a name at {:?}", self.0))),
                word => words.push(word),
            }
        }
        Ok(words)
    }

    /// Takes an attribute and its operator, if those come next.
    fn assignment(&mut self) -> Option<(&'a str, Operation)> {
        let mut ahead = *self;
        let mut length = self.0.find(|c| !is_in_name(c))?;
        if self.0[length..].starts_with('=') && self.0[..length].ends_with(['+', '-']) {
            length -= 1;
        }
        let attribute = ahead.take(length);
        let (_, operation) =
            [("=", Operation::Set), ("+=", Operation::Add), ("-=", Operation::Subtract)]
                .into_iter()
                .find(|(operator, _)| !attribute.is_empty() && ahead.skip(operator))?;
        *self = ahead;
        Some((attribute, operation))
    }

    fn value(&mut self) -> Result<String, Refusal> {
        let Some(quote) = self.0.chars().next().filter(|c| "\"'".contains(*c)) else {
            // Torque prints values without quotes, so one goes on until the next assignment.
            let starts_word = |at: usize| !self.0[at..].starts_with(char::is_whitespace);
            let end = self.0.char_indices().find(|(at, c)| {
                let next = at + c.len_utf8();
                (*c == ',' || c.is_whitespace())
                    && starts_word(next)
                    && Rest(&self.0[next..]).assignment().is_some()
            });
            let value = self.take(end.map_or(self.0.len(), |(at, _)| at));
            return match value.trim_end_matches(|c: char| c == ',' || c.is_whitespace()) {
                "" => Err(syntax_error("a value is missing; to clear an attribute, unset it")),
                value => Ok(value.to_owned()),
            };
        };
        let (mut pieces, mut rest) = (Vec::new(), self.0);
        while let Some(inside) = rest.strip_prefix(quote) {
            let (piece, after) = inside
                .split_once(quote)
                .ok_or_else(|| syntax_error(format!("unmatched {quote}; close it or remove it")))?;
            pieces.push(piece);
            rest = after;
        }
        self.0 = rest.trim_start();
        Ok(pieces.join(&quote.to_string()))
    }

    fn settings(&mut self) -> Result<Vec<Setting>, Refusal> {
        let mut settings = Vec::new();
        while let Some((attribute, operation)) = self.assignment() {
            settings.push(Setting::new(attribute, operation, self.value()?));
            self.skip(",");
        }
        Ok(settings)
    }
}

impl FromStr for Statement {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let mut rest = Rest(crate::torque_files::readable(text)?.trim());
        let illegal = |detail: String| ErrorCode::BadInput.because(detail);
        let word = rest.take_while(|c| !c.is_whitespace());
        let verb = match VERBS.into_iter().find(|(name, _)| abbreviates(word, name)) {
            Some((_, verb)) => verb,
            None if abbreviates(word, "help") || word == "?" => return Ok(Self::Help),
            None if abbreviates(word, "quit") || abbreviates(word, "exit") => {
                return Ok(Self::Quit);
            }
            None => return Err(illegal(format!("Illegal operation: {word}"))),
        };
        let word = rest.take_while(|c| !c.is_whitespace());
        let kind = match Kind::ALL.into_iter().find(|kind| abbreviates(word, &format!("{kind}s"))) {
            Some(kind) => kind,
            None if word.is_empty() => return Err(illegal("No object type given".to_owned())),
            None => return Err(illegal(format!("Illegal object type: {word}."))),
        };

        let mut names = if { rest }.assignment().is_some() { Vec::new() } else { rest.words()? };
        let settings = match verb {
            Verb::Create | Verb::Set => rest.settings()?,
            Verb::Delete | Verb::Active => Vec::new(),
            Verb::Unset | Verb::List | Verb::Print => {
                let mut attributes = rest.words()?;
                if attributes.is_empty() && verb == Verb::Unset {
                    attributes = std::mem::take(&mut names);
                }
                attributes
                    .into_iter()
                    .map(|name| Setting::new(name, Operation::Unset, ""))
                    .collect()
            }
        };
        if !rest.0.is_empty() {
            return Err(syntax_error(format!("unexpected {:?}", rest.0)));
        } else if settings.is_empty() && matches!(verb, Verb::Set | Verb::Unset) {
            return Err(syntax_error("attribute required for operation"));
        }
        let names = names.into_iter().map(|name| without_server(name).to_owned()).collect();
        Ok(Self::Command(Command { verb, kind, names, settings }))
    }
}

/// There is one server, whatever old scripts call it.
pub fn without_server(name: &str) -> &str {
    name.split_once('@').map_or(name, |(name, _)| name)
}
