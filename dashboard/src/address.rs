//! What a browser may ask for.

use std::collections::HashMap;

use pbs_protocol::{Answer, Page};
use pbs_syntax::{ErrorCode, JobId, NodeName};

use crate::{Measure, Search, Standing, measures::MEASURES};

const ASSETS: [(&str, &str, &str); 3] = [
    ("style.css", "text/css; charset=utf-8", include_str!("../assets/style.css")),
    ("live.js", "text/javascript; charset=utf-8", include_str!("../assets/live.js")),
    ("icon.svg", "image/svg+xml", include_str!("../assets/icon.svg")),
];

pub enum Address {
    /// `filter` is a part of a name, or a property.
    Nodes {
        measure: &'static Measure,
        filter: String,
    },
    Node(NodeName),
    Queues,
    /// `page` counts from 1.
    Jobs {
        search: Search,
        standing: Option<Standing>,
        page: usize,
    },
    Job(JobId),
    /// With no span, one that suits the jobs is picked.
    Timeline {
        search: Search,
        span: Option<&'static Span>,
    },
}

/// How far ahead the timeline looks.
#[derive(PartialEq)]
pub struct Span {
    pub(crate) key: &'static str,
    pub(crate) label: &'static str,
    pub(crate) seconds: i64,
}

pub(crate) static SPANS: [Span; 4] = [
    Span { key: "1h", label: "1 hour", seconds: 3600 },
    Span { key: "4h", label: "4 hours", seconds: 4 * 3600 },
    Span { key: "1d", label: "1 day", seconds: 24 * 3600 },
    Span { key: "8d", label: "8 days", seconds: 8 * 24 * 3600 },
];

/// The file at this address, if it is one that never changes.
pub fn asset(address: &str) -> Option<Page> {
    let (_, content_type, body) = ASSETS.into_iter().find(|(name, ..)| *name == address)?;
    Some(Page { status: 200, content_type: content_type.to_owned(), body: body.to_owned() })
}

impl Address {
    pub fn parse(address: &str) -> Answer<Self> {
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
        let text = |name: &str| query.get(name).map_or("", |value| value.trim());
        let search = || Search::parse(text("q"));
        Ok(match path {
            "" => Self::Nodes {
                measure: choice("measure", text("by"), &MEASURES, |measure| measure.key)?
                    .unwrap_or(&MEASURES[0]),
                filter: text("q").to_owned(),
            },
            "node" => Self::Node(text("name").into()),
            "queues" => Self::Queues,
            "jobs" => Self::Jobs {
                search: search()?,
                standing: choice("state", text("state"), &Standing::ALL, |state| state.key())?
                    .copied(),
                page: match text("page") {
                    "" => 1,
                    page => page.parse().map_err(|_| unknown("page", page))?,
                },
            },
            "job" => Self::Job(text("id").parse()?),
            "timeline" => Self::Timeline {
                search: search()?,
                span: choice("span", text("span"), &SPANS, |span| span.key)?,
            },
            _ => return Err(unknown("page", path)),
        })
    }
}

fn unknown(kind: &str, name: &str) -> pbs_syntax::Refusal {
    ErrorCode::BadInput.because(format!("there is no {kind} {name}"))
}

fn choice<T>(
    kind: &str,
    asked: &str,
    among: &'static [T],
    key: fn(&T) -> &str,
) -> Answer<Option<&'static T>> {
    let find = || among.iter().find(|one| key(one) == asked).ok_or_else(|| unknown(kind, asked));
    (!asked.is_empty()).then(find).transpose()
}

/// A link to `page`, without the parameters that are empty.
pub(crate) fn link(page: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish().as_str() {
        "" => format!("./{page}"),
        query => format!("./{page}?{query}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_leads_to_the_search_that_it_was_made_from() {
        let text = "<b> a&b=c#é+%";
        let address = link("jobs", &[("q", text), ("state", "failed"), ("page", "")]);
        let Ok(Address::Jobs { search, standing, page }) = Address::parse(&address[2..]) else {
            panic!("{address}")
        };
        assert_eq!((&*search.text, standing, page), (text, Some(Standing::Failed), 1));
    }

    #[test]
    fn a_bad_address_is_refused_with_its_cause() {
        for (address, cause) in [
            ("?by=smell", "there is no measure smell"),
            ("jobs?page=-1", "there is no page -1"),
            ("job?id=x", "illegally formed job identifier: x"),
            ("../style.css", "there is no page ../style.css"),
            ("jobs?q=1+2+3+4+5+6+7+8+9", "a search may have 8 words and 256 bytes"),
        ] {
            assert_eq!(Address::parse(address).err().unwrap().detail, cause);
        }
    }
}
