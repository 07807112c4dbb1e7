//! The attributes of a job, a queue or the server, and the four ways to print them: as wrapped
//! lines, as XML, as JSON, and with a delimiter between them.

use std::{borrow::Cow, fmt::Write, io};

use jiff::{Timestamp, tz::TimeZone};
use serde::{Serialize, Serializer};
use serde_json::json;

const LINE_WIDTH: usize = 77;
const USUAL_ENTRIES: usize = 48;
const USUAL_LINE_BYTES: usize = 48;
const CTIME: &str = "%a %b %e %H:%M:%S %Y";

#[derive(Clone, Copy)]
pub enum Kind {
    Job,
    Queue,
    Server,
}

enum Value {
    Text(String),
    Number(i64),
    Time(Timestamp),
    Variables(Vec<(String, Vec<u8>)>),
}

/// In order. Labels such as `Resource_List.mem` that share their first part stand together.
pub struct Attributes {
    kind: Kind,
    name: String,
    entries: Vec<(Cow<'static, str>, Value)>,
}

impl Attributes {
    pub fn of(kind: Kind, name: impl ToString) -> Self {
        Self { kind, name: name.to_string(), entries: Vec::with_capacity(USUAL_ENTRIES) }
    }

    pub fn add(&mut self, label: &'static str, value: impl ToString) {
        self.entries.push((label.into(), Value::Text(value.to_string())));
    }

    pub fn add_some(&mut self, label: &'static str, value: Option<impl ToString>) {
        value.into_iter().for_each(|value| self.add(label, value));
    }

    pub fn add_flag(&mut self, label: &'static str, flag: bool) {
        self.add(label, if flag { "True" } else { "False" });
    }

    pub fn add_number(&mut self, label: &'static str, number: Option<impl TryInto<i64>>) {
        let number = number.and_then(|number| number.try_into().ok());
        self.entries.extend(number.map(|number| (label.into(), Value::Number(number))));
    }

    pub fn add_time(&mut self, label: &'static str, time: Option<Timestamp>) {
        self.entries.extend(time.map(|time| (label.into(), Value::Time(time))));
    }

    pub fn add_variables(&mut self, label: &'static str, variables: Vec<(String, Vec<u8>)>) {
        self.entries.push((label.into(), Value::Variables(variables)));
    }

    /// For resources and settings, which are numbers in JSON where they read as such.
    pub fn add_setting(&mut self, label: String, text: String) {
        let number = text.parse().ok().filter(|number: &i64| number.to_string() == text);
        self.entries.push((label.into(), number.map_or(Value::Text(text), Value::Number)));
    }

    pub fn keep_only(&mut self, labels: &[&str]) {
        self.entries.retain(|(label, _)| labels.contains(&label.as_ref()));
    }

    fn heading(&self) -> &'static str {
        match self.kind {
            Kind::Job => "Job Id",
            Kind::Queue => "Queue",
            Kind::Server => "Server",
        }
    }

    pub fn lines(&self, zone: &TimeZone, wraps: bool) -> String {
        let mut out = String::with_capacity(USUAL_LINE_BYTES * self.entries.len());
        out.extend([self.heading(), ": ", &self.name, "\n"]);
        for (label, value) in &self.entries {
            out += "    ";
            out += label;
            out += " = ";
            let text = value.text(zone);
            if wraps {
                write_wrapped(&mut out, &one_line(&text), label.len() + 7);
            } else {
                out += &one_line(&text);
            }
            out.push('\n');
        }
        out + "\n"
    }

    pub fn delimited(&self, zone: &TimeZone, delimiter: char) -> String {
        let mut out = format!("{}: {}", self.heading(), self.name);
        for (label, value) in &self.entries {
            out.push(delimiter);
            for c in label.chars().chain(['=']).chain(one_line(&value.text(zone)).chars()) {
                out.extend((c == delimiter || c == '\\').then_some('\\'));
                out.push(c);
            }
        }
        out + "\n"
    }

    /// A job's element of Torque's XML, in which times are seconds since 1970.
    pub fn xml(&self) -> String {
        let mut out = "<Job>".to_owned();
        write_element(&mut out, "Job_Id", &self.name);
        for (name, group) in self.groups() {
            let is_nested = split(&group[0].0).1.is_some();
            out.extend(is_nested.then_some(["<", name, ">"]).into_iter().flatten());
            for (label, value) in group {
                let text = match value {
                    Value::Time(time) => time.as_second().to_string().into(),
                    value => value.text(&TimeZone::UTC),
                };
                write_element(&mut out, split(label).1.unwrap_or(name), &text);
            }
            out.extend(is_nested.then_some(["</", name, ">"]).into_iter().flatten());
        }
        out + "</Job>"
    }

    fn groups(&self) -> impl Iterator<Item = (&str, &[(Cow<'static, str>, Value)])> {
        let groups = self.entries.chunk_by(|(one, _), (next, _)| split(one).0 == split(next).0);
        groups.map(|group| (split(&group[0].0).0, group))
    }
}

/// The attribute, and the resource if the label names one.
fn split(label: &str) -> (&str, Option<&str>) {
    label.split_once('.').map_or((label, None), |(name, resource)| (name, Some(resource)))
}

pub fn ctime(time: Timestamp, zone: &TimeZone) -> String {
    zone.to_datetime(time).strftime(CTIME).to_string()
}

/// Users' text must not start a line of its own, nor steer the terminal.
pub fn one_line(text: &str) -> Cow<'_, str> {
    // With no early exit, this takes many bytes at a time.
    let is_plain = text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'));
    match !is_plain && text.contains(char::is_control) {
        true => text.replace(char::is_control, " ").into(),
        false => text.into(),
    }
}

impl Value {
    fn text(&self, zone: &TimeZone) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.into(),
            Self::Number(number) => number.to_string().into(),
            Self::Time(time) => ctime(*time, zone).into(),
            Self::Variables(variables) => {
                let mut list = String::with_capacity(USUAL_LINE_BYTES * variables.len());
                for (name, value) in variables {
                    list += if list.is_empty() { "" } else { "," };
                    write_in_list(&mut list, name);
                    list.push('=');
                    write_readably(&mut list, value, write_in_list);
                }
                list.into()
            }
        }
    }
}

fn write_in_list(out: &mut String, mut text: &str) {
    while let Some(at) =
        text.bytes().position(|byte| matches!(byte, b'\n' | b'"' | b'\'' | b'\\' | b','))
    {
        let special = &text[at..=at];
        out.extend([&text[..at], "\\", if special == "\n" { "n" } else { special }]);
        text = &text[at + 1..];
    }
    *out += text;
}

/// Bytes that are not UTF-8 are shown as `\xff`.
fn write_readably(out: &mut String, bytes: &[u8], write_text: fn(&mut String, &str)) {
    for chunk in bytes.utf8_chunks() {
        write_text(out, chunk.valid());
        out.extend(chunk.invalid().escape_ascii().map(char::from));
    }
}

/// Wraps as Torque does. Parsers undo it by deleting each newline that a tab follows.
fn write_wrapped(out: &mut String, text: &str, mut column: usize) {
    if column + text.len() < LINE_WIDTH {
        return *out += text;
    }
    for (position, piece) in text.split(',').enumerate() {
        if position > 0 {
            out.push(',');
        }
        if column + piece.len() < LINE_WIDTH {
            *out += piece;
            column += piece.len();
            continue;
        }
        if position > 0 {
            *out += "\n\t";
            column = 9;
        }
        for c in piece.chars() {
            if column > LINE_WIDTH {
                *out += "\n\t";
                column = 8;
            }
            out.push(c);
            column += 1;
        }
    }
}

/// One document of Torque's, around what [`Attributes::xml`] has made.
pub fn write_xml<'a>(
    out: &mut impl io::Write,
    jobs: impl Iterator<Item = &'a str>,
) -> io::Result<()> {
    let head = ["<?xml version=\"1.0\"?>\n<Data>"].into_iter();
    head.chain(jobs).chain(["</Data>\n"]).try_for_each(|text| out.write_all(text.as_bytes()))
}

/// Users name their own resources, so neither the name nor the text can be trusted to be XML.
pub fn write_element(out: &mut String, name: &str, text: &str) {
    let is_foreign = |c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c);
    let lead = if name.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "_" };
    let name = name.replace(is_foreign, "_");
    out.extend(["<", lead, &name, ">"]);
    for c in quick_xml::escape::escape(text).chars() {
        let _ = match c {
            '\t' | '\n' | '\r' => write!(out, "&#{};", u32::from(c)),
            // XML has no way to write these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => write!(out, "{}", c.escape_unicode()),
            _ => out.write_char(c),
        };
    }
    out.extend(["</", lead, &name, ">"]);
}

/// Unlike `serde_json::Value`, it keeps the order of its keys.
#[derive(Serialize)]
#[serde(untagged)]
enum Json<'a> {
    Text(Cow<'a, str>),
    Number(i64),
    Object(#[serde(serialize_with = "as_map")] Vec<(&'a str, Json<'a>)>),
}

fn as_map<S: Serializer>(entries: &[(&str, Json)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(key, value)| (key, value)))
}

impl Value {
    fn json(&self, zone: &TimeZone) -> Json<'_> {
        match self {
            Self::Number(number) => Json::Number(*number),
            Self::Text(_) | Self::Time(_) => Json::Text(self.text(zone)),
            Self::Variables(variables) => {
                let text = |value| {
                    let mut text = String::new();
                    write_readably(&mut text, value, String::push_str);
                    Json::Text(text.into())
                };
                Json::Object(variables.iter().map(|(name, value)| (&**name, text(value))).collect())
            }
        }
    }
}

impl Attributes {
    /// Its name and its attributes, indented for their place in [`write_json`]'s document.
    pub fn json_member(&self, zone: &TimeZone) -> String {
        let mut members = Vec::new();
        for (name, group) in self.groups() {
            let resources =
                group.iter().filter_map(|(label, value)| Some((split(label).1?, value.json(zone))));
            members.push(match split(&group[0].0).1 {
                Some(_) => (name, Json::Object(resources.collect())),
                None => (name, group[0].1.json(zone)),
            });
        }
        let object = serde_json::to_string_pretty(&Json::Object(members)).unwrap_or_default();
        format!("\n{}: {object}", json!(self.name)).replace('\n', "\n    ")
    }
}

/// OpenPBS's document. The objects' key is there even if there are none.
pub fn write_json(
    out: &mut impl io::Write,
    kind: Kind,
    members: impl Iterator<Item: AsRef<str>>,
    site: &crate::dialect::Site,
    now: &jiff::Zoned,
) -> io::Result<()> {
    let key = match kind {
        Kind::Job => "Jobs",
        Kind::Queue => "Queue",
        Kind::Server => "Server",
    };
    writeln!(out, "{{\n  \"timestamp\": {},", now.timestamp().as_second())?;
    writeln!(out, "  \"pbs_version\": {},", json!(site.view.version))?;
    write!(out, "  \"pbs_server\": {},\n  \"{key}\": {{", json!(site.name.as_str()))?;
    let mut is_empty = true;
    for member in members {
        let comma = if std::mem::take(&mut is_empty) { "" } else { "," };
        write!(out, "{comma}{}", member.as_ref())?;
    }
    writeln!(out, "{}}}\n}}", if is_empty { "" } else { "\n  " })
}
