//! The options of `qstat`: Torque's, and those that only OpenPBS has.

use clap::ArgGroup;
use pbs_syntax::{ErrorCode, Refusal};

const OPENPBS: &str = "Options that also choose OpenPBS's output";

/// Show jobs, queues or the server
#[derive(clap::Parser)]
#[command(group(ArgGroup::new("unit").args(["gigabytes", "megawords"])))]
pub struct Args {
    /// Show the wide table
    #[arg(short = 'a')]
    pub all: bool,
    /// Show the wide table of jobs that are not running
    #[arg(short = 'i')]
    pub idle: bool,
    /// Show the wide table of jobs that are running or suspended
    #[arg(short = 'r')]
    pub running: bool,
    /// Show the wide table of these users' jobs
    #[arg(short = 'u', value_name = "USERS", value_delimiter = ',')]
    pub owners: Vec<String>,
    /// Show the wide table with each job's nodes
    #[arg(short = 'n')]
    pub nodes: bool,
    /// Show the wide table with why each job waits or why it ended
    #[arg(short = 's')]
    pub comments: bool,
    /// Show the wide table with sizes in gigabytes
    #[arg(short = 'G')]
    pub gigabytes: bool,
    /// Show the wide table with sizes in megawords of 8 bytes
    #[arg(short = 'M')]
    pub megawords: bool,
    /// Show the wide table with disk reservations, which are always empty
    #[arg(short = 'R')]
    pub disks: bool,
    /// Show every attribute, with why a job waits or why it ended
    #[arg(short = 'f')]
    pub full: bool,
    /// With -f, -n or -s: do not break lines
    #[arg(short = '1')]
    pub unbroken: bool,
    /// With -f or -x: show few attributes of jobs that have not changed for five minutes
    #[arg(short = 'C')]
    pub condensed: bool,
    /// Show every attribute as XML; in OpenPBS's dialect, include finished jobs instead
    #[arg(short = 'x')]
    pub extended: bool,
    /// Show every attribute as XML, in Torque's dialect
    #[arg(long)]
    pub xml: bool,
    /// List the elements of arrays
    #[arg(short = 't')]
    pub elements: bool,
    /// Leave out finished jobs; also $PBS_QSTAT_NO_COMPLETE
    #[arg(short = 'c')]
    pub no_complete: bool,
    /// Leave out route queues and their jobs; also $PBS_QSTAT_EXECONLY
    #[arg(short = 'e')]
    pub execution_only: bool,
    /// Show the limits of queues
    #[arg(short = 'q')]
    pub limits: bool,
    /// Show the job counts of queues, or with -f their attributes
    #[arg(short = 'Q')]
    pub queues: bool,
    /// Show the job counts of the server, or with -f its attributes
    #[arg(short = 'B')]
    pub server: bool,
    /// Show every attribute in this format
    #[arg(short = 'F', ignore_case = true, help_heading = OPENPBS)]
    pub format: Option<Format>,
    /// What stands between the attributes of -F dsv [default: |]
    #[arg(short = 'D', requires = "format", help_heading = OPENPBS)]
    pub delimiter: Option<char>,
    /// Show the wide table of finished jobs
    #[arg(short = 'H', help_heading = OPENPBS)]
    pub history: bool,
    /// Show the wide table with estimated starts, soonest first
    #[arg(short = 'T', help_heading = OPENPBS)]
    pub estimates: bool,
    /// Show only arrays
    #[arg(short = 'J', help_heading = OPENPBS)]
    pub arrays_only: bool,
    /// Show how much of an array or of a time limit is done
    #[arg(short = 'p', help_heading = OPENPBS)]
    pub percent: bool,
    /// Widen the columns, or with -f do not break lines
    #[arg(short = 'w', help_heading = OPENPBS)]
    pub roomy: bool,
    /// Sort the jobs by id
    #[arg(short = 'E', help_heading = OPENPBS)]
    pub sorted: bool,
    /// Job ids or queues
    pub operands: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Dsv,
}

impl Args {
    pub fn is_openpbs(&self) -> bool {
        let flags =
            [self.history, self.estimates, self.arrays_only, self.percent, self.roomy, self.sorted];
        flags.contains(&true) || self.format.is_some()
    }

    pub fn lists_attributes(&self) -> bool {
        self.full || self.xml || self.format.is_some()
    }

    /// Whether an option means nothing without the wide table.
    fn needs_wide_table(&self) -> bool {
        [self.all, self.nodes, self.comments, self.disks, self.has_unit()].contains(&true)
    }

    fn has_unit(&self) -> bool {
        self.gigabytes || self.megawords
    }

    fn picks_jobs(&self) -> bool {
        [self.idle, self.running, self.history, self.estimates, !self.owners.is_empty()]
            .contains(&true)
    }

    pub fn is_wide(&self) -> bool {
        self.needs_wide_table() || self.picks_jobs()
    }

    pub fn check(&self) -> Result<(), Refusal> {
        let several = |flags: &[bool]| flags.iter().filter(|flag| **flag).count() > 1;
        let about_jobs = [self.extended, self.xml, self.elements, self.arrays_only, self.percent];
        let about_jobs = about_jobs.contains(&true) || self.picks_jobs();
        let table_of_jobs = self.all || self.nodes || self.comments || self.disks;
        let conflicts = [
            several(&[self.all, self.idle, self.running, self.history, self.limits]),
            several(&[self.limits, self.queues, self.server, about_jobs || table_of_jobs]),
            self.has_unit() && (self.queues || self.server),
            self.lists_attributes() && (self.needs_wide_table() || self.limits),
            self.percent && (self.lists_attributes() || self.is_wide()),
            (self.xml || self.disks) && self.is_openpbs(),
            self.delimiter.is_some() && self.format != Some(Format::Dsv),
            self.condensed && !(self.lists_attributes() || self.extended),
            self.unbroken && !(self.full || self.nodes || self.comments),
        ];
        match conflicts.contains(&true) {
            true => Err(ErrorCode::Usage.because("conflicting options. See qstat --help")),
            false => Ok(()),
        }
    }
}
