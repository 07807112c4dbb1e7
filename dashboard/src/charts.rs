//! The pieces that several pages are made of. `templates/parts.html` draws them.

use crate::measures::Scale;

/// A number on a card, over a line of its recent past.
pub struct Figure {
    pub label: &'static str,
    pub value: String,
    pub detail: String,
    /// See [`line`].
    pub line: String,
}

/// A bar that is filled in part.
pub struct Meter {
    pub label: String,
    pub text: String,
    /// From 0 to 100, or `None` if there is no whole to compare with.
    pub percent: Option<f64>,
    pub is_alarming: bool,
}

impl Meter {
    pub fn new(label: &str, text: String, part: f64, whole: f64) -> Self {
        let percent = (whole > 0.0).then(|| percentage(Scale::up_to(whole), part));
        Self { label: label.to_owned(), text, percent, is_alarming: false }
    }
}

/// One of the links that switch between views of a page.
pub struct Tab {
    pub label: String,
    pub count: Option<String>,
    pub link: String,
    pub is_current: bool,
}

/// The dashboard changes nothing itself, and shows how to.
pub struct Command {
    pub purpose: &'static str,
    pub line: String,
}

impl Command {
    /// `operand` is a job's id or the name of an object, so it has no quote in it.
    pub fn new(purpose: &'static str, program: &str, operand: impl ToString) -> Self {
        let operand = operand.to_string();
        let quote = if operand.contains('[') { "'" } else { "" };
        Self { purpose, line: format!("{program} {quote}{operand}{quote}") }
    }
}

/// Where a value lies on a scale, from 0 to 100 and to two places.
pub fn percentage(scale: Scale, value: f64) -> f64 {
    (scale.position(value) * 10_000.0).round() / 100.0
}

/// The points of a line through the values, in a box of 100 by 100. One value gives a level line.
pub fn line(values: &[f64], scale: Scale) -> String {
    let values = if let [only] = values { &[*only; 2] } else { values };
    let across = Scale::up_to(values.len().saturating_sub(1) as f64);
    let point = |(step, value): (usize, &f64)| {
        format!("{},{:.1} ", percentage(across, step as f64), 100.0 - percentage(scale, *value))
    };
    values.iter().enumerate().map(point).collect()
}
