//! One module and one template for each page, and the frame around them all.

mod cores;
mod job;
mod jobs;
mod node;
mod nodes;
mod queues;
mod timeline;

use askama::Template;
use pbs_protocol::Page;
use pbs_syntax::{ErrorCode, Refusal};

use crate::{Content, Snapshot, words};

/// The pages in the header, and their links.
const SECTIONS: [(&str, &str); 4] =
    [("Nodes", "./"), ("Queues", "./queues"), ("Jobs", "./jobs"), ("Timeline", "./timeline")];

/// What is pointed out on a node. The chart's alerts have the same levels.
const HOT: f32 = 85.0;
const FULL: f64 = 0.85;

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame<'a> {
    snapshot: &'a Snapshot,
    section: &'a str,
    title: String,
    body: String,
}

#[derive(Template)]
#[template(path = "refusal.html")]
struct RefusalPage {
    cause: String,
    is_unknown_job: bool,
}

impl RefusalPage {
    fn new(refusal: &Refusal) -> Self {
        let is_unknown_job = refusal.code == ErrorCode::UnknownJob;
        let cause = match is_unknown_job {
            true => format!("There is no job {}", refusal.detail),
            false => words::sentence(&refusal.detail),
        };
        Self { cause, is_unknown_job }
    }
}

impl Snapshot {
    pub fn render(&self) -> Page {
        let now = self.now;
        let section = |name: &'static str, body| (name, name.to_owned(), body);
        let (section, title, body) = match &self.content {
            Ok(Content::Nodes(map)) => section("Nodes", nodes::page(map).to_string()),
            Ok(Content::Node(node)) => {
                ("Nodes", node.summary.name.to_string(), node::page(node).to_string())
            }
            Ok(Content::Queues(queues)) => section("Queues", queues::page(queues).to_string()),
            Ok(Content::Jobs(list)) => section("Jobs", jobs::page(list, now).to_string()),
            Ok(Content::Job(job)) => ("Jobs", job.id.to_string(), job::page(job, now).to_string()),
            Ok(Content::Timeline(timeline)) => {
                section("Timeline", timeline::page(timeline, now).to_string())
            }
            Err(refusal) => ("", "Not shown".to_owned(), RefusalPage::new(refusal).to_string()),
        };
        Page {
            status: match self.content.as_ref().map_err(|refusal| refusal.code) {
                Ok(_) => 200,
                Err(ErrorCode::Unauthorized) => 403,
                Err(_) => 404,
            },
            content_type: "text/html; charset=utf-8".to_owned(),
            body: Frame { snapshot: self, section, title, body }.to_string(),
        }
    }
}
