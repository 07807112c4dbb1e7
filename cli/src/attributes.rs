//! The attributes of a job, a queue or the server, and the four ways to print them: as wrapped
//! lines, as XML, as JSON, and with a delimiter between them.

use std::{borrow::Cow, fmt::Write};

use jiff::{Timestamp, tz::TimeZone};
use serde::{Serialize, Serializer};

const LINE_WIDTH: usize = 77;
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
        Self { kind, name: name.to_string(), entries: Vec::new() }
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

    pub fn write_lines(&self, out: &mut String, zone: &TimeZone, wraps: bool) {
        out.extend([self.heading(), ": ", &self.name, "\n"]);
        for (label, value) in &self.entries {
            out.extend(["    ", label, " = "]);
            let text = value.text(zone);
            if wraps {
                write_wrapped(out, &one_line(&text), label.len() + 7);
            } else {
                *out += &one_line(&text);
            }
            out.push('\n');
        }
        out.push('\n');
    }

    pub fn write_delimited(&self, out: &mut String, zone: &TimeZone, delimiter: char) {
        out.extend([self.heading(), ": ", &self.name]);
        for (label, value) in &self.entries {
            out.push(delimiter);
            for c in label.chars().chain(['=']).chain(one_line(&value.text(zone)).chars()) {
                out.extend((c == delimiter || c == '\\').then_some('\\'));
                out.push(c);
            }
        }
        out.push('\n');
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
    match text.contains(char::is_control) {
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
                let entry = |(name, value): &(String, Vec<u8>)| {
                    format!("{}={}", in_list(name), readable(value, in_list))
                };
                variables.iter().map(entry).collect::<Vec<_>>().join(",").into()
            }
        }
    }
}

fn in_list(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\n' => escaped += r"\n",
            '"' | '\'' | '\\' | ',' => escaped.extend(['\\', c]),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Bytes that are not UTF-8 are shown as `\xff`.
fn readable(bytes: &[u8], escape: fn(&str) -> String) -> String {
    let chunks = bytes.utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", escape(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}

/// Wraps as Torque does. Parsers undo it by deleting each newline that a tab follows.
fn write_wrapped(out: &mut String, text: &str, mut column: usize) {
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

/// One document of Torque's, in which times are seconds since 1970.
pub fn write_xml(out: &mut String, jobs: impl Iterator<Item = Attributes>) {
    *out += "<?xml version=\"1.0\"?>\n<Data>";
    for job in jobs {
        *out += "<Job>";
        write_element(out, "Job_Id", &job.name);
        for (name, group) in job.groups() {
            let is_nested = split(&group[0].0).1.is_some();
            out.extend(is_nested.then_some(["<", name, ">"]).into_iter().flatten());
            for (label, value) in group {
                let text = match value {
                    Value::Time(time) => time.as_second().to_string().into(),
                    value => value.text(&TimeZone::UTC),
                };
                write_element(out, split(label).1.unwrap_or(name), &text);
            }
            out.extend(is_nested.then_some(["</", name, ">"]).into_iter().flatten());
        }
        *out += "</Job>";
    }
    *out += "</Data>\n";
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
                let text = |value| Json::Text(readable(value, str::to_owned).into());
                Json::Object(variables.iter().map(|(name, value)| (&**name, text(value))).collect())
            }
        }
    }
}

impl Attributes {
    fn json(&self, zone: &TimeZone) -> Json<'_> {
        let mut members = Vec::new();
        for (name, group) in self.groups() {
            let resources =
                group.iter().filter_map(|(label, value)| Some((split(label).1?, value.json(zone))));
            members.push(match split(&group[0].0).1 {
                Some(_) => (name, Json::Object(resources.collect())),
                None => (name, group[0].1.json(zone)),
            });
        }
        Json::Object(members)
    }
}

/// OpenPBS's document. The objects' key is there even if there are none.
pub fn json(
    kind: Kind,
    objects: &[Attributes],
    site: &crate::dialect::Site,
    now: &jiff::Zoned,
) -> serde_json::Result<String> {
    let key = match kind {
        Kind::Job => "Jobs",
        Kind::Queue => "Queue",
        Kind::Server => "Server",
    };
    let objects = objects.iter().map(|object| (&*object.name, object.json(now.time_zone())));
    let document = Json::Object(vec![
        ("timestamp", Json::Number(now.timestamp().as_second())),
        ("pbs_version", Json::Text(site.view.version.as_str().into())),
        ("pbs_server", Json::Text(site.name.as_str().into())),
        (key, Json::Object(objects.collect())),
    ]);
    Ok(serde_json::to_string_pretty(&document)? + "\n")
}
