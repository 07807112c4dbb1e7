//! The dashboard's pages. Pure: an [`Address`] says what to take a [`Snapshot`] of, and that
//! becomes HTML.
//!
//! Links are relative and no page is below another, so any prefix may stand before them. There is
//! no inline script or style: sizes are attributes of SVG, and colours are classes.

mod address;
mod charts;
mod measures;
mod pages;
mod search;
mod snapshot;
mod words;

pub use address::{Address, Span, asset};
pub use measures::Measure;
pub use search::{JobFacts, Search, Standing};
pub use snapshot::*;
