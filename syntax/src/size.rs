//! Sizes as PBS writes them: every unit is a power of 1024.

use std::{fmt, str::FromStr};

use crate::{ErrorCode, Refusal};

const PREFIXES: &str = "kmgtpe";

/// An amount of memory or disk, in bytes.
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
pub struct Size(pub u64);

impl Size {
    pub fn kilobytes(self) -> u64 {
        self.0.div_ceil(1024)
    }

    /// Rounded down to megabytes, for messages in which odd bytes would only distract.
    pub fn roughly(self) -> Self {
        if self.0 >> 20 == 0 { self } else { Self(self.0 >> 20 << 20) }
    }

    fn read(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let (power, rest) = match unit.chars().next().and_then(|prefix| PREFIXES.find(prefix)) {
            Some(position) => (position + 1, unit[1..].strip_prefix('i').unwrap_or(&unit[1..])),
            None => (0, unit),
        };
        let unit: u128 = match rest {
            "" | "b" => 1,
            "w" => 8,
            _ => return None,
        } << (10 * power);
        let (whole, fraction) =
            number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
        let scaled: u128 = crate::digits(&format!("{whole}{fraction}"))?;
        let scale = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
        u64::try_from(scaled.checked_mul(unit)?.div_ceil(scale)).ok().map(Self)
    }
}

impl FromStr for Size {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Self::read(text).ok_or_else(|| {
            ErrorCode::IllegalValue.because(format!(
                "{text:?} is not a size; write a number and one of b, kb, mb, gb or tb, such as 4gb"
            ))
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match if self.0 == 0 { 0 } else { self.0.trailing_zeros() as usize / 10 } {
            0 => write!(f, "{}b", self.0),
            power => write!(f, "{}{}b", self.0 >> (10 * power), &PREFIXES[power - 1..power]),
        }
    }
}

crate::scalar::text_schema!(Size);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_powers_of_1024_however_they_are_spelled() {
        for (text, bytes) in [
            ("100", 100),
            ("010kb", 10 << 10),
            ("4g", 4 << 30),
            ("16Gb", 16 << 30),
            ("16Gi", 16 << 30),
            ("4GiB", 4 << 30),
            ("1.5gb", 3 << 29),
            ("2 GB", 2 << 30),
            ("2mw", 16 << 20),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "gb", "4qb", "-1gb", "1,5gb", "16eb", "4ib", "1.2.3kb", "4é"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
