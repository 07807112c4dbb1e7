//! `qselect`.

use std::{cmp::Ordering, str::FromStr};

use clap::{ArgAction, Parser, builder::NonEmptyStringValueParser};
use jiff::{Timestamp, Zoned};
use pbs_crds::Dialect;
use pbs_protocol::{JobQuery, JobView};
use pbs_syntax::{Duration, HoldSet, Part, Size, read_date};

use crate::{
    Failure,
    dialect::{self, Site},
    finish, jobs,
    server::Route,
};

/// Print the ids of the jobs that pass every test
#[derive(Parser)]
#[command(disable_help_flag = true, after_help = "OP is .eq. .ne. .lt. .le. .gt. or .ge.")]
pub struct Args {
    /// In one of these states, such as QH
    #[arg(short = 's', value_parser = read_states)]
    states: Option<String>,
    /// Of one of these users
    #[arg(short = 'u', value_name = "USERS", value_delimiter = ',')]
    owners: Vec<String>,
    /// With this name
    #[arg(short = 'N')]
    name: Option<String>,
    /// Charged to this account
    #[arg(short = 'A')]
    account: Option<String>,
    /// Of this project
    #[arg(short = 'P')]
    project: Option<String>,
    /// In this queue
    // An empty variable in `qdel $(qselect -q "$queue")` must not mean every queue.
    #[arg(short = 'q', value_parser = NonEmptyStringValueParser::new())]
    queue: Option<String>,
    /// In an execution queue
    #[arg(short = 'e')]
    execution_only: bool,
    /// That may be run again, or may not
    #[arg(short = 'r', value_name = "y|n", value_parser = ["y", "n"], hide_possible_values = true)]
    rerunnable: Option<String>,
    /// With exactly these holds: letters from u, o and s, or n for none
    #[arg(short = 'h')]
    holds: Option<HoldSet>,
    /// With such a priority
    #[arg(short = 'p', value_name = "[OP]NUMBER", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| Test::read(text, i32::from_str))]
    priority: Option<Test<i32>>,
    /// With such an earliest start, as in qsub -a
    #[arg(short = 'a', value_name = "[OP]DATE")]
    #[arg(value_parser = |text: &str| Test::read(text, |date| read_date(date, &Zoned::now())))]
    start: Option<Test<Timestamp>>,
    /// With such a checkpoint setting, which is u for every job
    #[arg(short = 'c', value_name = "[OP]VALUE")]
    #[arg(value_parser = |text: &str| Test::read(text, String::from_str))]
    checkpoint: Option<Test<String>>,
    /// With such resources, as in walltime.gt.1:00:00,nodect.eq.2
    #[arg(short = 'l', value_name = "LIST", value_delimiter = ',', value_parser = read_resource)]
    resources: Vec<(String, Test<String>)>,
    /// List the elements of arrays
    #[arg(short = 'T', short_alias = 't')]
    elements: bool,
    /// Only arrays
    #[arg(short = 'J')]
    arrays_only: bool,
    /// Include every finished job that is still kept
    #[arg(short = 'x')]
    with_history: bool,
    /// Only finished jobs
    #[arg(short = 'H')]
    only_history: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

type Operator = fn(Ordering) -> bool;

const OPERATORS: [(&str, Operator); 6] = [
    (".eq.", Ordering::is_eq),
    (".ne.", Ordering::is_ne),
    (".lt.", Ordering::is_lt),
    (".le.", Ordering::is_le),
    (".gt.", Ordering::is_gt),
    (".ge.", Ordering::is_ge),
];

/// A comparison with a value.
#[derive(Clone)]
struct Test<T>(Operator, T);

impl<T: Ord> Test<T> {
    fn read<E>(text: &str, read: impl Fn(&str) -> Result<T, E>) -> Result<Self, E> {
        let mut known = OPERATORS.into_iter();
        let named = known.find_map(|(name, operator)| Some((operator, text.strip_prefix(name)?)));
        let (operator, value) = named.unwrap_or((Ordering::is_eq, text));
        Ok(Self(operator, read(value)?))
    }

    fn passes(&self, own: &T) -> bool {
        self.0(own.cmp(&self.1))
    }
}

fn read_states(letters: &str) -> Result<String, &'static str> {
    match !letters.is_empty() && letters.chars().all(|letter| "BCEFHQRSTWX".contains(letter)) {
        true => Ok(letters.to_owned()),
        false => Err("use letters from C, E, H, Q, R, S, T and W, or OpenPBS's B, F and X"),
    }
}

fn read_resource(text: &str) -> Result<(String, Test<String>), &'static str> {
    let found = OPERATORS.into_iter().find_map(|(name, operator)| {
        let (resource, value) = text.split_once(name)?;
        Some((resource.trim().to_ascii_lowercase(), Test(operator, value.to_owned())))
    });
    found.ok_or("write a resource, an operator and a value, as in walltime.gt.1:00:00")
}

/// Times and sizes compare by amount, and plain numbers read as either.
fn compare(own: &str, other: &str) -> Ordering {
    fn as_amounts<T: FromStr + Ord>(own: &str, other: &str) -> Option<Ordering> {
        Some(own.parse::<T>().ok()?.cmp(&other.parse().ok()?))
    }
    as_amounts::<Duration>(own, other).or(as_amounts::<Size>(own, other)).unwrap_or(own.cmp(other))
}

fn resource(job: &JobView, name: &str) -> Option<String> {
    match name {
        "nodect" => Some(job.node_count.to_string()),
        "ncpus" | "procct" => Some(job.cores.to_string()),
        _ => job.options.resources.shown(name),
    }
}

impl Args {
    fn selects(&self, job: &JobView, dialect: Dialect) -> bool {
        let options = &job.options;
        let is = |wanted: &Option<String>, own: Option<&str>| {
            wanted.is_none() || wanted.as_deref() == own
        };
        let has = |(name, Test(operator, value)): &(String, Test<String>)| {
            resource(job, name).is_some_and(|own| operator(compare(&own, value)))
        };
        let is_listed = match jobs::is_finished(job) {
            true => dialect == Dialect::Torque || self.with_history || self.only_history,
            false => !self.only_history,
        };
        is_listed
            && self.states.as_ref().is_none_or(|states| states.contains(jobs::state(job, dialect)))
            && is(&self.name, Some(&jobs::name(job, dialect)))
            && is(&self.account, options.account.as_deref())
            && is(&self.project, options.project.as_deref())
            && is(&self.rerunnable, Some(if job.options.is_rerunnable() { "y" } else { "n" }))
            && self.holds.as_ref().is_none_or(|holds| *holds == job.holds)
            && self.priority.iter().all(|test| test.passes(&options.priority.unwrap_or(0)))
            && self
                .start
                .iter()
                .all(|test| jobs::earliest_start(job).is_some_and(|at| test.passes(&at)))
            && self.checkpoint.iter().all(|test| test.passes(&"u".to_owned()))
            && self.resources.iter().all(has)
            && (!self.arrays_only || job.id.part != Part::Job)
    }
}

pub async fn run(name: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let query = JobQuery {
        selectors: vec![jobs::destination(args.queue.as_deref().unwrap_or_default())],
        owners: args.owners.iter().map(|owner| jobs::local_part(owner).to_owned()).collect(),
        elements: args.elements,
        history: args.with_history || args.only_history,
        ..JobQuery::default()
    };
    let (server, chosen) = (route.server().await?, dialect::chosen()?);
    let (site, routes) = tokio::try_join!(
        Site::ask(&server, chosen),
        jobs::route_queues(&server, args.execution_only),
    )?;
    let (lines, refusals) = jobs::list_as(&server, &query, |job| {
        let is_selected = args.selects(&job, site.dialect) && !jobs::is_in_any(&job, &routes);
        is_selected.then(|| format!("{}\n", job.id))
    })
    .await?;
    finish(&lines.concat(), Vec::new())?;
    dialect::conclude_in(site.dialect, name, refusals)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(options: &str, dialect: Dialect) -> String {
        let args = Args::try_parse_from(options.split_whitespace()).unwrap();
        let jobs = crate::samples::jobs().into_iter().filter(|job| args.selects(job, dialect));
        jobs.map(|job| job.id.number.to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn an_empty_queue_is_not_every_queue() {
        assert!(Args::try_parse_from(["qselect", "-q", ""]).is_err());
        assert!(Args::try_parse_from(["qselect", "-q", "@pbs"]).is_ok());
    }

    #[test]
    fn every_test_must_pass() {
        for (options, expected) in [
            ("", "101 102 103 104 105 106"),
            ("-s QH", "102 104"),
            ("-N sim", "101"),
            ("-A chem -s R", ""),
            ("-A chem -r n -h su -P p1", "104"),
            ("-h n -s RH", "101 103"),
            ("-p .lt.0", "104"),
            ("-p -5", "104"),
            ("-a .gt.202403040000", "104"),
            ("-c .ne.u", ""),
            ("-l walltime.gt.1800", "101"),
            ("-l walltime.ge.30:00,mem.eq.4096mb", "102"),
            ("-l nodect.ne.1", "101"),
            ("-l nodes.eq.2:ppn=4", "101"),
            ("-J", "102 103"),
            ("-H", "105 106"),
        ] {
            assert_eq!(
                selected(&format!("qselect {options}"), Dialect::Torque),
                expected,
                "{options}"
            );
        }
        assert_eq!(selected("qselect", Dialect::OpenPbs), "101 102 103 104");
        assert_eq!(selected("qselect -x -s BF", Dialect::OpenPbs), "103 105 106");
    }
}
