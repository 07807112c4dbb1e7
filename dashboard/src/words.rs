//! Numbers and times as people read them.

use jiff::Timestamp;

pub const NONE: &str = "–";

/// `12,345`.
pub fn count(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// `1 core`, `12,345 cores`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn percent(part: f64) -> String {
    format!("{:.0}%", part * 100.0)
}

/// `12k`.
pub fn rounded(number: f64) -> String {
    in_units(number, 1000.0, &["", "k", "M", "G"])
}

pub fn bytes(number: f64) -> String {
    in_units(number, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"])
}

fn in_units(number: f64, step: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if number >= 999.5 && !larger.is_empty() => {
            in_units(number / step, step, larger)
        }
        _ if number < 9.95 => format!("{}{}", (number * 10.0).round() / 10.0, units[0]),
        _ => format!("{number:.0}{}", units[0]),
    }
}

/// `3 h 12 min`: the largest unit that there is any of, and the next.
pub fn duration(seconds: u64) -> String {
    let parts = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "min"),
        (seconds % 60, "s"),
    ];
    let leading = parts.iter().skip_while(|(amount, _)| *amount == 0).take(2);
    let shown = leading.filter(|(amount, _)| *amount > 0);
    let texts: Vec<_> = shown.map(|(amount, unit)| format!("{amount} {unit}")).collect();
    if texts.is_empty() { "0 s".to_owned() } else { texts.join(" ") }
}

/// From a minute on, without the seconds.
pub fn between(one: Timestamp, other: Timestamp) -> String {
    let seconds = one.as_second().abs_diff(other.as_second());
    duration(if seconds < 60 { seconds } else { seconds / 60 * 60 })
}

/// `5 min ago`, `in 2 h 5 min`.
pub fn relative(at: Timestamp, now: Timestamp) -> String {
    match at.as_second() - now.as_second() {
        0 => "now".to_owned(),
        1.. => format!("in {}", between(now, at)),
        _ => format!("{} ago", between(at, now)),
    }
}

/// With a capital, for a message that stands by itself.
pub fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_right() {
        assert_eq!([0, 999, 1000, 1_002_003].map(count), ["0", "999", "1,000", "1,002,003"]);
        assert_eq!([0.0, 1023.0, 1536.0, 5e10].map(bytes), ["0 B", "1 KiB", "1.5 KiB", "47 GiB"]);
        assert_eq!([0, 61, 3601, 90_000].map(duration), ["0 s", "1 min 1 s", "1 h", "1 d 1 h"]);
    }
}
