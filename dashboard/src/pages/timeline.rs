//! Running and planned jobs along an axis of time.

use askama::Template;
use jiff::Timestamp;

use crate::{
    Booking, Span, Stay, Timeline,
    address::{SPANS, link},
    charts::{self, Tab},
    measures::Scale,
    words::{self, count, counted},
};

/// The span is divided into this many parts, and one more of them shows the past.
const PARTS: i64 = 4;
const PROFILE_STEPS: usize = 400;

#[derive(Template)]
#[template(path = "timeline.html")]
pub struct TimelinePage<'a> {
    timeline: &'a Timeline,
    span: &'static str,
    tabs: Vec<Tab>,
    ticks: Vec<String>,
    /// The cores that the running jobs hold over time, as a line, and now.
    profile: String,
    cores: String,
    sections: [Section<'a>; 2],
}

struct Section<'a> {
    title: &'static str,
    note: String,
    bars: Vec<Bar<'a>>,
}

struct Bar<'a> {
    booking: &'a Booking,
    /// Each with its class, and where it starts and how wide it is, in percent.
    pieces: Vec<(&'static str, f64, f64)>,
    remark: String,
}

pub fn page(timeline: &Timeline, now: Timestamp) -> TimelinePage<'_> {
    let span = timeline.span.unwrap_or_else(|| suitable_span(timeline, now));
    let part = span.seconds / PARTS;
    let axis = Scale {
        low: (now.as_second() - part) as f64,
        high: (now.as_second() + span.seconds) as f64,
    };
    let tick = |step: i64| match step {
        0 => "now".to_owned(),
        1.. => format!("+{}", words::duration((step * part) as u64)),
        _ => format!("−{}", words::duration(part as u64)),
    };
    let tab = |other: &Span| Tab {
        label: other.label.to_owned(),
        count: None,
        link: link("timeline", &[("q", &timeline.search.text), ("span", other.key)]),
        is_current: other == span,
    };
    let profile = profile(&timeline.stays, axis, now);
    let peak = profile.iter().copied().fold(0.0, f64::max);
    let (running, planned) = (timeline.running.len(), timeline.planned.len());
    TimelinePage {
        timeline,
        span: timeline.span.map_or("", |span| span.key),
        tabs: SPANS.iter().map(tab).collect(),
        ticks: (-1..=PARTS).map(tick).collect(),
        profile: charts::line(&profile, Scale::up_to(peak)),
        cores: count(timeline.stays.iter().map(|stay| stay.cores).sum()),
        sections: [
            Section {
                title: "Running",
                note: match timeline.stays.len() {
                    all if all == running => counted(all as u64, "job"),
                    all => format!("the largest {running} of {}", count(all as u64)),
                },
                bars: timeline.running.iter().map(|job| running_bar(job, axis, now)).collect(),
            },
            Section {
                title: "Planned",
                note: format!("{planned} of {}", counted(timeline.waiting as u64, "waiting job")),
                bars: timeline.planned.iter().map(|job| planned_bar(job, axis, now)).collect(),
            },
        ],
    }
}

/// The shortest in which three quarters of the jobs shown come to their end.
fn suitable_span(timeline: &Timeline, now: Timestamp) -> &'static Span {
    let stays = timeline.running.iter().chain(&timeline.planned).map(|job| job.stay);
    let mut ends: Vec<_> = stays.map(|stay| stay.end.unwrap_or(stay.start)).collect();
    ends.sort();
    let ahead = ends.get(ends.len() * 3 / 4).map_or(0, |end| end.as_second() - now.as_second());
    SPANS.iter().find(|span| span.seconds >= ahead).unwrap_or(&SPANS[SPANS.len() - 1])
}

fn profile(stays: &[Stay], axis: Scale, now: Timestamp) -> Vec<f64> {
    let step =
        |at: Timestamp| (axis.position(at.as_second() as f64) * PROFILE_STEPS as f64) as usize;
    let mut changes = [0.0; PROFILE_STEPS + 2];
    for stay in stays {
        changes[step(stay.start)] += stay.cores as f64;
        changes[stay.end.map_or(PROFILE_STEPS, |end| step(end.max(now))) + 1] -= stay.cores as f64;
    }
    let levels = changes[..=PROFILE_STEPS].iter().scan(0.0, |level, change| {
        *level += change;
        Some(*level)
    });
    levels.collect()
}

fn piece(
    class: &'static str,
    axis: Scale,
    from: Timestamp,
    to: Option<Timestamp>,
) -> (&'static str, f64, f64) {
    /// So that the shortest job can be seen.
    const LEAST_WIDTH: f64 = 0.3;
    let place = |at: Timestamp| charts::percentage(axis, at.as_second() as f64);
    (class, place(from), (to.map_or(100.0, place) - place(from)).max(LEAST_WIDTH))
}

fn running_bar(booking: &Booking, axis: Scale, now: Timestamp) -> Bar<'_> {
    let Stay { start, end, .. } = booking.stay;
    let ahead = piece(if end.is_some() { "ahead" } else { "endless" }, axis, now, end);
    Bar {
        booking,
        pieces: vec![ahead, piece("behind", axis, start, Some(now))],
        remark: end.map_or("no walltime".to_owned(), |end| {
            format!("{} left", words::between(now, end.max(now)))
        }),
    }
}

fn planned_bar(booking: &Booking, axis: Scale, now: Timestamp) -> Bar<'_> {
    let Stay { start, end, .. } = booking.stay;
    let class = if booking.is_reserved { "reserved" } else { "estimated" };
    Bar {
        booking,
        pieces: vec![piece(class, axis, start, end)],
        remark: format!("starts {}", words::relative(start.max(now), now)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_held_to_the_walltime_and_at_least_until_now() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let stay =
            |cores, start, end: Option<i64>| Stay { cores, start: at(start), end: end.map(at) };
        let stays = [stay(1, -50, None), stay(2, 40, Some(200)), stay(4, 10, Some(20))];
        let profile = profile(&stays, Scale::up_to(PROFILE_STEPS as f64), at(100));
        assert_eq!([0, 30, 100, 150, 400].map(|step| profile[step]), [1.0, 5.0, 7.0, 3.0, 1.0]);
    }
}
