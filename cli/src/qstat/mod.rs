//! `qstat`. Scripts parse its output, so the layouts are Torque's and OpenPBS's to the column.

mod args;
mod full;
mod queues;
mod selection;
mod tables;
#[cfg(test)]
mod tests;

use std::{cell::OnceCell, env, io};

pub use args::Args;
use args::Format;
use jiff::Zoned;
use pbs_crds::{Dialect, PbsQueue};
use pbs_protocol::{JobView, Selector};
use pbs_syntax::{ErrorCode, Refusal, Size};

use crate::{
    Failure,
    attributes::{self, Attributes, Kind},
    dialect::{self, Site},
    finish, jobs,
    server::{Route, Server},
};

pub async fn run(name: &str, mut args: Args, route: Route) -> Result<u8, Failure> {
    args.check()?;
    args.no_complete |= env::var_os("PBS_QSTAT_NO_COMPLETE").is_some();
    args.execution_only |= env::var_os("PBS_QSTAT_EXECONLY").is_some();
    let chosen = match (args.is_openpbs(), args.xml) {
        (true, _) => Some(Dialect::OpenPbs),
        (_, true) => Some(Dialect::Torque),
        _ => dialect::chosen()?,
    };
    let server = route.server().await?;
    let (dialect, text, refusals) = if args.server {
        let page = Page::new(args, Site::ask(&server, chosen).await?);
        (page.site.dialect, page.server()?, Vec::new())
    } else if args.limits || args.queues {
        show_queues(args, &server, chosen).await?
    } else {
        let found = selection::find(&args, &server, chosen).await?;
        let page = Page::new(args, found.site);
        let text = page.jobs(&found.jobs, &found.selectors, found.refusals.is_empty())?;
        (page.site.dialect, text, found.refusals)
    };
    finish(&text, Vec::new())?;
    dialect::conclude_in(dialect, name, refusals)
}

async fn show_queues(
    args: Args,
    server: &Server,
    chosen: Option<Dialect>,
) -> Result<(Dialect, String, Vec<Refusal>), Failure> {
    let (site, (mut queues, mut refusals)) =
        tokio::try_join!(Site::ask(server, chosen), jobs::queues(server))?;
    let named = args.operands.iter().map(|operand| jobs::local_part(operand));
    let names: Vec<_> = named.filter(|name| !name.is_empty()).map(PbsQueue::object_name).collect();
    let unknown = names.iter().filter(|name| !queues.iter().any(|queue| queue.name == **name));
    refusals.extend(
        unknown.map(|name| ErrorCode::UnknownQueue.because(format!("cannot locate queue {name}"))),
    );
    queues.retain(|queue| names.is_empty() || names.contains(&queue.name));
    queues.retain(|queue| !(args.execution_only && jobs::is_route(queue)));
    let page = Page::new(args, site);
    Ok((page.site.dialect, page.queues(&queues)?, refusals))
}

/// All that decides how something is printed.
struct Page {
    args: Args,
    site: Site,
    /// Finding the time zone takes as long as a short table, which has no need of it.
    now: OnceCell<Zoned>,
}

impl Page {
    fn new(args: Args, site: Site) -> Self {
        Self { args, site, now: OnceCell::new() }
    }

    fn now(&self) -> &Zoned {
        self.now.get_or_init(Zoned::now)
    }

    fn is_torque(&self) -> bool {
        self.site.dialect == Dialect::Torque
    }

    fn jobs(&self, jobs: &[JobView], asked: &[Selector], all_known: bool) -> io::Result<String> {
        if self.args.xml || self.args.extended && self.is_torque() {
            Ok(self.xml(jobs, asked, all_known))
        } else if self.args.lists_attributes() {
            self.attributes(Kind::Job, jobs.iter().map(|job| self.job_attributes(job)))
        } else if jobs.is_empty() {
            Ok(String::new())
        } else if self.args.is_wide() {
            Ok(self.wide_table(jobs))
        } else {
            Ok(self.plain_table(jobs))
        }
    }

    /// A document for each operand. The server answers in their order.
    fn xml(&self, mut jobs: &[JobView], asked: &[Selector], all_known: bool) -> String {
        let mut text = String::new();
        for selector in asked {
            let count = jobs.iter().take_while(|job| selection::selects(selector, job)).count();
            let own;
            (own, jobs) = jobs.split_at(count);
            if count > 0 || all_known {
                attributes::write_xml(&mut text, own.iter().map(|job| self.job_attributes(job)));
            }
        }
        text
    }

    fn attributes(
        &self,
        kind: Kind,
        objects: impl Iterator<Item = Attributes>,
    ) -> io::Result<String> {
        let (mut text, zone) = (String::new(), self.now().time_zone());
        let Args { format, delimiter, unbroken, roomy, .. } = self.args;
        match format {
            Some(Format::Json) => {
                text = attributes::json(kind, &Vec::from_iter(objects), &self.site, self.now())?;
            }
            Some(Format::Dsv) => objects.for_each(|object| {
                object.write_delimited(&mut text, zone, delimiter.unwrap_or('|'))
            }),
            None => {
                objects.for_each(|object| object.write_lines(&mut text, zone, !unbroken && !roomy))
            }
        }
        Ok(text)
    }

    /// In the unit of `-G` or `-M`, rounded up.
    fn size(&self, written: String) -> String {
        match written.parse::<Size>() {
            Ok(size) if self.args.gigabytes => format!("{}gb", size.0.div_ceil(1 << 30)),
            Ok(size) if self.args.megawords => format!("{}mw", size.0.div_ceil(8 << 20)),
            _ => written,
        }
    }
}
