//! Usage added up by user, account and the like.

use std::collections::BTreeMap;

use clap::ValueEnum;
use jiff::tz::TimeZone;
use pbs_protocol::{Head, Record};

use super::{
    figures::Figures,
    sheet::{self, Cell, Row},
    user_of,
};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Key {
    User,
    Group,
    Account,
    Project,
    Queue,
}

impl Key {
    fn of(self, head: &Head) -> Label {
        match self {
            Self::User => ("user", Some(user_of(head))),
            Self::Group => ("group", Some(head.group_name.clone())),
            Self::Account => ("account", head.account.clone()),
            Self::Project => ("project", head.project.clone()),
            Self::Queue => ("queue", head.queue.clone()),
        }
    }
}

/// The name of a key, and a record's value for it.
type Label = (&'static str, Option<String>);

pub struct Summary {
    groups: Vec<(Key, BTreeMap<Label, Figures>)>,
    all: Figures,
    has_whole_arrays: bool,
}

impl Summary {
    pub fn by(keys: &[Key]) -> Self {
        let keys = if keys.is_empty() { &[Key::User, Key::Account, Key::Queue] } else { keys };
        let groups = keys.iter().map(|key| (*key, BTreeMap::new())).collect();
        Self { groups, all: Figures::default(), has_whole_arrays: false }
    }

    pub fn add(&mut self, record: &Record) {
        for (key, groups) in &mut self.groups {
            groups.entry(key.of(&record.head)).or_default().add(record);
        }
        self.all.add(record);
        self.has_whole_arrays |= record.array.is_some();
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let groups = self.groups.iter().flat_map(|(_, groups)| groups);
        groups.chain([(&("all", None), &self.all)]).map(|((key, name), figures)| {
            let label = vec![("by", Cell::text(key)), ("name", Cell::Text(name.clone()))];
            [label, figures.usage(), figures.sizing()].concat()
        })
    }

    pub fn show(&self, zone: &TimeZone) -> String {
        let mut text = String::new();
        for (_, groups) in self.groups.iter().filter(|(_, groups)| !groups.is_empty()) {
            let rows = groups.iter().map(|((key, name), figures)| {
                [vec![(*key, Cell::Text(name.clone()))], figures.usage()].concat()
            });
            text += &(sheet::table(&rows.collect::<Vec<_>>(), zone) + "\n");
        }
        for (name, cell) in [self.all.usage(), self.all.sizing()].concat() {
            text += &format!("{:<22}{:>12}\n", name.replace('_', " "), cell.for_people(zone));
        }
        if self.has_whole_arrays {
            text +=
                "\nSome arrays have only a summary, so waits, peaks and memory are estimates.\n";
        }
        text
    }
}
