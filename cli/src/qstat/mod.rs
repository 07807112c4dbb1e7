//! `qstat`. Scripts parse its output, so the layouts are Torque's and OpenPBS's to the column.

mod args;
mod full;
mod queues;
mod selection;
mod tables;
#[cfg(test)]
mod tests;

use std::{
    cell::OnceCell,
    env,
    io::{self, BufWriter, Write},
};

pub use args::Args;
use args::Format;
use jiff::Zoned;
use pbs_crds::Dialect;
use pbs_protocol::JobView;
use pbs_syntax::Size;
use selection::Found;

use crate::{
    Failure,
    attributes::{self, Attributes, Kind},
    dialect::{self, Site},
    server::Route,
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
    // The dialect comes first: it decides which jobs to ask for, and how each is worded as it arrives.
    let page = Page { args, site: Site::ask(&server, chosen).await?, now: OnceCell::new() };
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let refusals = if page.args.server {
        page.write_server(&mut out).map(|()| Vec::new())?
    } else if page.args.limits || page.args.queues {
        let (queues, refusals) = selection::queues(&page.args, &server).await?;
        page.write_queues(&mut out, &queues).map(|()| refusals)?
    } else {
        let found = selection::jobs(&page, &server).await?;
        page.write_jobs(&mut out, &found).map(|()| found.refusals)?
    };
    out.flush()?;
    dialect::conclude_in(page.site.dialect, name, refusals)
}

/// All that decides how something is printed.
struct Page {
    args: Args,
    site: Site,
    /// Finding the time zone takes as long as a short table, which has no need of it.
    now: OnceCell<Zoned>,
}

impl Page {
    fn now(&self) -> &Zoned {
        self.now.get_or_init(Zoned::now)
    }

    fn is_torque(&self) -> bool {
        self.site.dialect == Dialect::Torque
    }

    fn is_xml(&self) -> bool {
        self.args.xml || self.args.extended && self.is_torque()
    }

    /// The job's part of the output.
    fn job(&self, job: &JobView) -> String {
        if self.is_xml() {
            self.job_attributes(job).xml()
        } else if self.args.lists_attributes() {
            self.object(&self.job_attributes(job))
        } else if self.args.is_wide() {
            self.wide_row(job)
        } else {
            self.plain_row(job)
        }
    }

    fn write_jobs(&self, out: &mut impl Write, found: &Found) -> io::Result<()> {
        let mut texts = found.jobs.iter().map(|job| job.text.as_str());
        if self.is_xml() {
            write_xml(out, found)
        } else if self.args.lists_attributes() {
            self.write_objects(out, Kind::Job, texts)
        } else if found.jobs.is_empty() {
            Ok(())
        } else {
            let head = if self.args.is_wide() { self.wide_head() } else { self.plain_head() };
            out.write_all(head.as_bytes())?;
            texts.try_for_each(|text| out.write_all(text.as_bytes()))
        }
    }

    fn object(&self, object: &Attributes) -> String {
        let (Args { delimiter, unbroken, roomy, .. }, zone) = (&self.args, self.now().time_zone());
        match self.args.format {
            Some(Format::Json) => object.json_member(zone),
            Some(Format::Dsv) => object.delimited(zone, delimiter.unwrap_or('|')),
            None => object.lines(zone, !unbroken && !roomy),
        }
    }

    /// Takes what [`Self::object`] has made.
    fn write_objects(
        &self,
        out: &mut impl Write,
        kind: Kind,
        mut texts: impl Iterator<Item: AsRef<str>>,
    ) -> io::Result<()> {
        match self.args.format {
            Some(Format::Json) => attributes::write_json(out, kind, texts, &self.site, self.now()),
            _ => texts.try_for_each(|text| out.write_all(text.as_ref().as_bytes())),
        }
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

/// A document for each operand. The server answers in their order.
fn write_xml(out: &mut impl Write, found: &Found) -> io::Result<()> {
    let mut jobs = &found.jobs[..];
    for selector in &found.selectors {
        let own;
        (own, jobs) = jobs.split_at(jobs.iter().take_while(|job| job.is_in(selector)).count());
        if !own.is_empty() || found.refusals.is_empty() {
            attributes::write_xml(out, own.iter().map(|job| job.text.as_str()))?;
        }
    }
    Ok(())
}
