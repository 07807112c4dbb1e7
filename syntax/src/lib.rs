//! The PBS language and the values that every part of kube-pbs shares. No I/O.
//!
//! Text is parsed here and nowhere else. [`QsubArgs`] reads a command line or a script's
//! directives into [`JobOptions`], which is also the body of a `PbsJob`;
//! [`JobOptions::validate`] turns that into the typed [`Terms`] the operator works with.

mod array;
mod bounds;
mod chunks;
mod date;
mod depend;
mod directives;
mod duration;
mod error;
mod hold;
mod id;
mod index_set;
mod options;
mod output;
mod policy;
pub mod qmgr;
mod qsub;
mod request;
mod resources;
mod run;
mod scalar;
mod signal;
mod size;
mod staging;
pub mod torque_files;

pub use array::ArrayRequest;
pub use chunks::{Chunk, Spread};
pub use date::read_date;
pub use depend::{Dependencies, Dependency, Parent, Quorum, Relation, Trigger};
pub use directives::normalise_script;
pub use duration::Duration;
pub use error::{ErrorCode, Refusal};
pub use hold::{Hold, HoldSet};
pub use id::{JobId, JobNumber, NodeName, Part, RunId, ServerName, is_system_uid};
pub use index_set::IndexSet;
pub use options::{JobOptions, Join, Keep, MAX_JOB_BYTES, Terms};
pub use output::{OutputFile, Stream, expand_variables};
pub use policy::*;
pub use qsub::QsubArgs;
pub use request::{Limits, Request};
pub use resources::ResourceList;
pub use run::*;
pub use scalar::Scalar;
pub use signal::signal_number;
pub use size::Size;
pub use staging::Staging;

/// Messages quote the user's values, which may be long. This keeps the start and the end of one.
pub fn abridged(message: &str) -> String {
    const KEPT: usize = 500;
    if message.len() <= 2 * KEPT + 5 {
        return message.to_owned();
    }
    format!(
        "{} ... {}",
        &message[..message.floor_char_boundary(KEPT)],
        &message[message.ceil_char_boundary(message.len() - KEPT)..]
    )
}

/// The lines of a settings file, without a byte-order mark or what ends them.
fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    (1..).zip(lines.flat_map(|line| line.split('\r')).map(str::trim_end))
}

/// Reads plain decimal digits; `str::parse` would also take a sign.
fn digits<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}
