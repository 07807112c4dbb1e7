//! Holds, which keep a job from starting until they are released.

use std::{collections::BTreeSet, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ErrorCode, Refusal};

/// In the order that Torque prints them.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Hold {
    System,
    Operator,
    User,
}

impl Hold {
    pub const ALL: [Self; 3] = [Self::System, Self::Operator, Self::User];

    fn letter(self) -> char {
        match self {
            Self::System => 's',
            Self::Operator => 'o',
            Self::User => 'u',
        }
    }
}

/// Written as letters from `s`, `o` and `u`, or `n` for none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldSet(pub BTreeSet<Hold>);

impl FromStr for HoldSet {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let read = |letter| Hold::ALL.into_iter().find(|hold| hold.letter() == letter);
        let holds = match text {
            "n" => Some(BTreeSet::new()),
            "" => None,
            _ => text.chars().map(read).collect(),
        };
        holds.map(Self).ok_or_else(|| {
            ErrorCode::Usage
                .because(format!("illegal -h value {text:?}; use n, or letters from u, o and s"))
        })
    }
}

impl fmt::Display for HoldSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letters: String = self.0.iter().map(|hold| hold.letter()).collect();
        f.write_str(if letters.is_empty() { "n" } else { &letters })
    }
}
