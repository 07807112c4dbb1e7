//! Lengths of time as PBS writes them.

use std::{fmt, str::FromStr};

use crate::{ErrorCode, Refusal};

/// Longer than all the CPU time of any array, and far from overflowing a clock that it is added to.
const MAX_SECONDS: u64 = 10_000_000 * 365 * 86_400;

/// Whole seconds, written `[[[DD:]HH:]MM:]SS`.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde_with::SerializeDisplay,
    serde_with::DeserializeFromStr,
)]
pub struct Duration(pub u64);

impl Duration {
    pub fn to_std(self) -> std::time::Duration {
        std::time::Duration::from_secs(self.0)
    }

    /// Stops at the longest time that can be read back.
    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0).min(MAX_SECONDS))
    }

    fn read(text: &str) -> Option<Self> {
        let (clock, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), "0"));
        crate::digits::<u128>(fraction)?;
        let mut seconds = u64::from(fraction >= "5");
        let mut weights = [1, 60, 3600, 86_400].into_iter();
        for field in clock.rsplit(':') {
            let part = crate::digits::<u64>(field)?.checked_mul(weights.next()?)?;
            seconds = seconds.checked_add(part)?;
        }
        (seconds <= MAX_SECONDS).then_some(Self(seconds))
    }
}

impl FromStr for Duration {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Self::read(text).ok_or_else(|| {
            ErrorCode::IllegalValue.because(format!(
                "{text:?} is not a length of time; write HH:MM:SS or seconds, such as 01:30:00"
            ))
        })
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02}:{:02}:{:02}", self.0 / 3600, self.0 / 60 % 60, self.0 % 60)
    }
}

crate::scalar::text_schema!(Duration);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_count_from_the_seconds() {
        for (text, seconds) in [
            ("90", 90),
            ("10:30", 630),
            ("076:00:00", 273_600),
            ("3:00:00:00", 259_200),
            ("1.49", 1),
            ("1.5", 2),
        ] {
            assert_eq!(text.parse(), Ok(Duration(seconds)), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "1h", "1-00:00", "1:2:3:4:5", "1::2", "-5", "99999999999999999:00"] {
            assert!(text.parse::<Duration>().is_err(), "{text}");
        }
    }
}
