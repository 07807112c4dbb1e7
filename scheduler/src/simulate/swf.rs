//! The Standard Workload Format: a line of numbers for each job, and comments that start with `;`.

use pbs_syntax::{ErrorCode, Refusal, abridged};

/// About three centuries, or more processors than any machine has.
const LARGEST: f64 = 1e10;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trace {
    /// The machine's size, from the header's `MaxProcs`, or else its `MaxNodes`.
    pub cores: Option<u64>,
    pub jobs: Vec<TracedJob>,
    /// How many lines had no submit time, no run time or no processors.
    pub incomplete: usize,
}

/// Times are in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TracedJob {
    pub submitted: i64,
    /// Cut at the walltime.
    pub run_time: i64,
    pub cores: u64,
    pub walltime: Option<i64>,
    pub user: i64,
    pub group: i64,
}

impl Trace {
    pub fn read(text: &str) -> Result<Self, Refusal> {
        let (mut trace, mut nodes) = (Self::default(), None);
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let (fields, comment) = line.split_once(';').unwrap_or((line, ""));
            if let Some((name, value)) = comment.split_once(':') {
                let size = value.split_whitespace().next().and_then(|size| size.parse().ok());
                match name.trim().to_ascii_lowercase().as_str() {
                    "maxprocs" => trace.cores = size,
                    "maxnodes" => nodes = size,
                    _ => {}
                }
            }
            if !fields.trim().is_empty() {
                match read_job(fields)
                    .map_err(|refusal| refusal.within(format!("line {number}")))?
                {
                    Some(job) => trace.jobs.push(job),
                    None => trace.incomplete += 1,
                }
            }
        }
        trace.cores = trace.cores.or(nodes);
        Ok(trace)
    }
}

fn read_job(line: &str) -> Result<Option<TracedJob>, Refusal> {
    let fields: Vec<_> = line.split_whitespace().collect();
    if fields.len() < 13 {
        let count = fields.len();
        let problem =
            format!("it has {count} fields, and a job in the Standard Workload Format has 18");
        return Err(ErrorCode::BadInput.because(problem));
    }
    let field = |number: usize| {
        let text = fields[number - 1];
        let value = text.parse::<f64>().ok().filter(|value| value.abs() <= LARGEST);
        value.map(|value| value.ceil() as i64).ok_or_else(|| {
            let text = abridged(text);
            ErrorCode::BadInput
                .because(format!("field {number} is {text:?}, not a number up to {LARGEST}"))
        })
    };
    let known = |number| Ok::<_, Refusal>(Some(field(number)?).filter(|value| *value > 0));
    let (submitted, walltime, user, group) = (field(2)?, known(9)?, field(12)?, field(13)?);
    let (Some(run_time), Some(cores), 0..) = (known(4)?, known(8)?.or(known(5)?), submitted) else {
        return Ok(None);
    };
    let run_time = run_time.min(walltime.unwrap_or(run_time));
    Ok(Some(TracedJob { submitted, run_time, cores: cores as u64, walltime, user, group }))
}
