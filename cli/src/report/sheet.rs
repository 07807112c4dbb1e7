//! Rows of named cells, as a table, as CSV and as JSON.

use std::io::{self, Write};

use jiff::{Timestamp, tz::TimeZone};
use pbs_syntax::{Duration, Size};
use serde_json::{Value, json};

use crate::attributes::one_line;

pub type Row = Vec<(&'static str, Cell)>;

/// `None` is a value that is not known, or does not apply.
#[derive(Debug, Clone, PartialEq)]
pub enum Cell {
    Text(Option<String>),
    Whole(Option<i64>),
    Real(Option<f64>),
    /// A part of 1.
    Share(Option<f64>),
    Seconds(Option<u64>),
    Bytes(Option<u64>),
    Time(Option<Timestamp>),
}

impl From<u64> for Cell {
    fn from(number: u64) -> Self {
        Self::Whole(number.try_into().ok())
    }
}

impl Cell {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(Some(text.to_string()))
    }

    fn for_programs(&self) -> Value {
        match self {
            Self::Text(text) => json!(text),
            Self::Whole(number) => json!(number),
            Self::Real(number) | Self::Share(number) => {
                json!(number.map(|number| (number * 1e4).round() / 1e4))
            }
            Self::Seconds(number) | Self::Bytes(number) => json!(number),
            Self::Time(time) => json!(time),
        }
    }

    pub fn for_people(&self, zone: &TimeZone) -> String {
        let shown = match self {
            Self::Text(text) => text.as_ref().map(|text| one_line(text).into_owned()),
            Self::Whole(number) => number.map(|number| number.to_string()),
            Self::Real(number) => number.map(|number| format!("{number:.2}")),
            Self::Share(share) => share.map(|share| format!("{:.0}%", 100.0 * share)),
            Self::Seconds(seconds) => seconds.map(|seconds| Duration(seconds).to_string()),
            Self::Bytes(bytes) => bytes.map(|bytes| Size(bytes).roughly().to_string()),
            Self::Time(time) => {
                time.map(|time| time.to_zoned(zone.clone()).strftime("%F %T").to_string())
            }
        };
        shown.unwrap_or_else(|| "-".to_owned())
    }

    /// A spreadsheet runs what starts like a formula, quoted or not, unless an apostrophe leads it.
    fn for_spreadsheets(&self) -> String {
        match self.for_programs() {
            Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
                format!("'{text}")
            }
            Value::String(text) => text,
            Value::Null => String::new(),
            number => number.to_string(),
        }
    }
}

pub fn table(rows: &[Row], zone: &TimeZone) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let headings = first.iter().map(|(name, _)| name.to_uppercase()).collect();
    let cells = |row: &Row| row.iter().map(|(_, cell)| cell.for_people(zone)).collect();
    let lines: Vec<Vec<String>> = [headings].into_iter().chain(rows.iter().map(cells)).collect();
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..first.len()).filter_map(width).collect();
    let pad = |((text, width), (_, cell)): ((&String, &usize), &(_, Cell))| match cell {
        Cell::Text(_) => format!("{text:width$}"),
        _ => format!("{text:>width$}"),
    };
    let line = |line: &Vec<String>| {
        let padded: Vec<_> = line.iter().zip(&widths).zip(first).map(pad).collect();
        padded.join("  ").trim_end().to_owned() + "\n"
    };
    lines.iter().map(line).collect()
}

/// CSV or a JSON list, written a row at a time so that a year of records needs no memory.
pub struct Sheet<W: Write> {
    out: W,
    is_csv: bool,
    is_empty: bool,
}

impl<W: Write> Sheet<W> {
    pub fn new(out: W, is_csv: bool) -> Self {
        Self { out, is_csv, is_empty: true }
    }

    pub fn add(&mut self, row: &Row) -> io::Result<()> {
        let is_first = std::mem::take(&mut self.is_empty);
        if !self.is_csv {
            let fields = row.iter().map(|(name, cell)| (*name, cell.for_programs()));
            let lead = if is_first { '[' } else { ',' };
            return write!(self.out, "{lead}\n{}", fields.collect::<Value>());
        }
        let mut csv = csv::Writer::from_writer(Vec::new());
        if is_first {
            csv.write_record(row.iter().map(|(name, _)| name))?;
        }
        csv.write_record(row.iter().map(|(_, cell)| cell.for_spreadsheets()))?;
        self.out.write_all(&csv.into_inner().map_err(|error| error.into_error())?)
    }

    pub fn finish(mut self) -> io::Result<()> {
        if !self.is_csv {
            self.out.write_all(if self.is_empty { b"[]\n" } else { b"\n]\n" })?;
        }
        self.out.flush()
    }
}
