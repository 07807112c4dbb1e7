//! Dates as `qsub -a` takes them.

use jiff::{Timestamp, ToSpan, Zoned, civil::Date};

use crate::{ErrorCode, Refusal, digits};

/// Reads RFC 3339, or `[[[[CC]YY]MM]DD]hhmm[.SS]` in the zone of `now`. What is left out of the
/// latter is filled in so that the time is ahead, by Torque's rules.
pub fn read_date(text: &str, now: &Zoned) -> Result<Timestamp, Refusal> {
    read_digits(text, now).or_else(|| text.parse().ok()).ok_or_else(|| {
        ErrorCode::Usage.because(format!(
            "illegal -a value {text:?}; write [[[[CC]YY]MM]DD]hhmm[.SS], such as 1830 or 203012241830"
        ))
    })
}

fn read_digits(text: &str, now: &Zoned) -> Option<Timestamp> {
    let (text, second) = text.split_once('.').unwrap_or((text, "00"));
    let pair =
        |pair: &[u8]| digits::<i8>(str::from_utf8(pair).ok().filter(|pair| pair.len() == 2)?);
    let pairs: Vec<_> = text.as_bytes().chunks(2).map(pair).collect::<Option<_>>()?;
    let (date, &[hour, minute]) = pairs.split_last_chunk()?;
    let today = now.date();
    let date = match *date {
        [] if (hour, minute) <= (now.hour(), now.minute()) => today.tomorrow(),
        [] => Ok(today),
        [day] => {
            let month = today.first_of_month().checked_add(i8::from(day < today.day()).months());
            month.ok()?.with().day(day).build()
        }
        [month, day] => Date::new(today.year() + i16::from(month < today.month()), month, day),
        [year, month, day] => {
            Date::new(i16::from(year) + if year > 68 { 1900 } else { 2000 }, month, day)
        }
        [century, year, month, day] => {
            Date::new(i16::from(century) * 100 + i16::from(year), month, day)
        }
        _ => return None,
    };
    let time = jiff::civil::Time::new(hour, minute, pair(second.as_bytes())?, 0).ok()?;
    now.time_zone().to_timestamp(date.ok()?.to_datetime(time)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_left_out_lies_ahead() {
        let now: Zoned = "2030-12-15T10:30:20+01:00[+01:00]".parse().unwrap();
        for (text, expected) in [
            ("1031.05", "2030-12-15T09:31:05Z"),
            ("1030", "2030-12-16T09:30:00Z"),
            ("141200", "2031-01-14T11:00:00Z"),
            ("150900", "2030-12-15T08:00:00Z"),
            ("03011200", "2031-03-01T11:00:00Z"),
            ("6901021200", "1969-01-02T11:00:00Z"),
            ("203201021200", "2032-01-02T11:00:00Z"),
            ("2032-01-02T12:00:00Z", "2032-01-02T12:00:00Z"),
        ] {
            assert_eq!(read_date(text, &now).unwrap().to_string(), expected, "{text}");
        }
        for text in ["", "12", "123", "2460", "02301200", "1200.5", "1200.60", "12é0"] {
            assert!(read_date(text, &now).is_err(), "{text}");
        }
    }
}
