//! A job as its owner describes it, in a manifest or to `qsub`, and the check that it is sound.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::{Timestamp, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ArrayRequest, Dependencies, ErrorCode, QsubArgs, Refusal, Request, ResourceList, Scalar,
    Staging,
};

/// The most that a job's script, environment and other settings may hold together.
pub const MAX_JOB_BYTES: usize = 256 << 10;
const MAX_NAME_CHARS: usize = 256;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_RESOURCES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Join {
    Oe,
    Eo,
    // Not `n`, which YAML reads as false.
    #[serde(rename = "none")]
    Separate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    O,
    E,
    Oe,
    #[serde(rename = "none")]
    Neither,
}

// These comments are the text of `kubectl explain pbsjob.spec`.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
    BTreeMap => #[serde(default, skip_serializing_if = "BTreeMap::is_empty")],
)]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobOptions {
    /// Name shown by `qstat` and used for output files: any printable text (`qsub -N`).
    /// Defaults to `metadata.name`.
    #[schemars(length(min = 1, max = MAX_NAME_CHARS))]
    pub job_name: Option<String>,
    /// Queue to run in (`qsub -q`). Defaults to the server's default queue.
    pub queue: Option<String>,
    /// What the job needs (`qsub -l`), such as `{nodes: "2:ppn=8", walltime: "01:00:00", mem: 16gb}`.
    /// Ask for cores with one of `nodes`, `select`, `procs` and `ncpus`; the default is one core.
    /// Sizes are powers of 1024, and times are `HH:MM:SS` or seconds.
    #[serde(default, skip_serializing_if = "ResourceList::is_empty")]
    #[schemars(extend("maxProperties" = MAX_RESOURCES))]
    pub resources: ResourceList,
    /// Runs the job once for each index, such as `1-100`, `1,5,9` or `0-100:10`. `%10` at the end
    /// lets ten run at once (`qsub -t`). The index is in `$PBS_ARRAYID`.
    pub array: Option<Scalar>,
    /// Jobs to wait for, such as `afterok:prepare` (`qsub -W depend=`). A job is named by its id,
    /// or by its `metadata.name` in this namespace. The types are Torque's: `after`, `afterok`,
    /// `afternotok`, `afterany`, their `before` and `array` forms, `on`, `synccount` and `syncwith`.
    pub depend: Option<String>,
    /// Set to true to keep the job from starting until `qrls`, or until this is removed (`qsub -h`).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hold: bool,
    /// Earliest start, such as `2030-12-24T18:30:00Z` (`qsub -a`). In a manifest, Torque's
    /// `[[[[CC]YY]MM]DD]hhmm[.SS]` is in UTC, and counts from the job's creation.
    pub execution_time: Option<Scalar>,
    /// Order within the queue, from -1024 to 1023, higher first (`qsub -p`). Defaults to 0.
    #[schemars(range(min = -1024, max = 1023))]
    pub priority: Option<i32>,
    /// Account to charge, for shares, limits and reservations (`qsub -A`). Anyone may name any account.
    pub account: Option<String>,
    /// Project the job belongs to, shown by `qstat -f` (`qsub -P`).
    pub project: Option<String>,
    /// Set to false if the job must never be started a second time (`qsub -r n`).
    pub rerunnable: Option<bool>,
    /// Seconds between SIGTERM and SIGKILL when the job is ended (`qsub -K`). Defaults to the
    /// queue's value, then the server's, then 2. More than both that and 60 counts only for `qdel`.
    #[schemars(range(max = 3600))]
    pub kill_delay: Option<u32>,
    /// Primary group of the job, which must be one of the user's (`qsub -W group_list=`).
    pub group: Option<String>,
    /// File mode mask of the job, such as `"022"` (`qsub -W umask=`). Without a leading 0 it is
    /// decimal, as in Torque. Defaults to `"077"`.
    pub umask: Option<Scalar>,
    /// Absolute path that becomes `$PBS_O_WORKDIR`, where output files go and where a `command`
    /// starts. Defaults to the user's home directory.
    pub work_dir: Option<String>,
    /// Directory that the job starts in (`qsub -d`). A script otherwise starts in the user's home
    /// directory, as in Torque.
    pub init_dir: Option<String>,
    /// File for standard output (`qsub -o`). Variables such as `$PBS_JOBID` are expanded on the
    /// node. Defaults to `<jobName>.o<number>` in `workDir`.
    pub output_path: Option<String>,
    /// File for standard error (`qsub -e`). Defaults to `<jobName>.e<number>` in `workDir`.
    pub error_path: Option<String>,
    /// `oe` sends both streams to the output file, `eo` to the error file, and `none`, the
    /// default, keeps them apart (`qsub -j`).
    pub join: Option<Join>,
    /// Streams to write in the user's home directory instead: `o`, `e`, `oe` or `none` (`qsub -k`).
    pub keep: Option<Keep>,
    /// When to send mail: letters from `a` (aborted, the default), `b` (begun), `e` (ended) and `f`
    /// (failed), or `"n"` for never (`qsub -m`).
    pub mail_points: Option<String>,
    /// Addresses for that mail, separated by commas (`qsub -M`). Defaults to the job's user.
    pub mail_users: Option<String>,
    /// Files to copy to the first node before the job: `path_on_node@host:path_on_host`, separated
    /// by commas (`qsub -W stagein=`). The host must be a submit host.
    pub stage_in: Option<String>,
    /// Files to copy from the first node after the job, in the same form (`qsub -W stageout=`).
    pub stage_out: Option<String>,
    /// Set by `qsub -I`: the job is a shell, or `command`, on a terminal that `qsub` is attached to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interactive: bool,
    /// Login shell that starts the script (`qsub -S`). Defaults to the user's shell on the node.
    pub shell: Option<String>,
    /// Environment variables for the job (`qsub -v`).
    pub env: BTreeMap<String, Scalar>,
    /// Variables whose values are not UTF-8 text, in base64.
    pub binary_env: BTreeMap<String, String>,
    /// Start of the script's directive lines (`qsub -C`). Defaults to `#PBS`; empty turns them off.
    pub directive_prefix: Option<String>,
    /// Arguments for the script (`qsub -F`).
    pub args: Vec<String>,
    /// Program and arguments to run with no shell, instead of a `script` (`qsub -- prog args`).
    pub command: Vec<String>,
    /// The job script. Its `#PBS` lines count, and fields of the spec take precedence over them.
    #[schemars(length(max = MAX_JOB_BYTES))]
    pub script: Option<String>,
}

/// The typed meaning of sound [`JobOptions`].
#[derive(Debug, Clone, PartialEq)]
pub struct Terms {
    pub request: Arc<Request>,
    pub array: Option<ArrayRequest>,
    pub dependencies: Dependencies,
    pub umask: u32,
    pub stage_in: Vec<Staging>,
    pub stage_out: Vec<Staging>,
}

impl JobOptions {
    /// Takes from `weaker` what these options leave open. Variables and dependencies add up.
    pub fn fill_from(&mut self, weaker: Self) {
        macro_rules! fill {
            ($($field:ident)*) => { $(self.$field = self.$field.take().or(weaker.$field);)* };
        }
        fill!(job_name queue array priority account project rerunnable kill_delay group umask);
        fill!(work_dir init_dir output_path error_path join keep shell);
        fill!(mail_points mail_users stage_in stage_out execution_time);
        self.hold |= weaker.hold;
        self.interactive |= weaker.interactive;
        self.resources = self.resources.normalised();
        self.resources.fill_from(&weaker.resources);
        for (name, value) in weaker.env {
            self.env.entry(name).or_insert(value);
        }
        for (name, value) in weaker.binary_env {
            self.binary_env.entry(name).or_insert(value);
        }
        if self.args.is_empty() {
            self.args = weaker.args;
        }
        let lists = self.depend.iter().chain(&weaker.depend);
        let mut seen = HashSet::new();
        let clauses: Vec<_> =
            lists.flat_map(|list| list.split(',')).filter(|clause| seen.insert(*clause)).collect();
        self.depend = (!clauses.is_empty()).then(|| clauses.join(","));
    }

    /// These options after `qalter` has set those of `changes`.
    pub fn altered_by(mut self, mut changes: Self) -> Self {
        self.depend.take_if(|_| changes.depend.is_some());
        self.env.retain(|name, _| !changes.binary_env.contains_key(name));
        self.binary_env.retain(|name, _| !changes.env.contains_key(name));
        (changes.script, changes.command, changes.directive_prefix) =
            (self.script.take(), std::mem::take(&mut self.command), self.directive_prefix.take());
        changes.fill_from(self);
        changes
    }

    pub fn is_rerunnable(&self) -> bool {
        self.rerunnable != Some(false) && !self.interactive
    }

    /// The earliest start of a job that was created at `created_at`.
    pub fn not_before(&self, created_at: Timestamp) -> Result<Option<Timestamp>, Refusal> {
        let read = |date: &Scalar| crate::read_date(&date.0, &created_at.to_zoned(TimeZone::UTC));
        self.execution_time.as_ref().map(read).transpose()
    }

    /// These options with the directives of their own script beneath them.
    pub fn with_directives(mut self, warnings: &mut Vec<String>) -> Result<Self, Refusal> {
        self.script = self.script.as_deref().map(crate::normalise_script);
        let script = self.script.as_deref().unwrap_or_default();
        let directives = QsubArgs::from_script(script, self.directive_prefix.as_deref())?;
        warnings.extend(directives.warnings);
        // `qsub` has put the values in `env`; a manifest has no environment to take them from.
        let unset = directives
            .exports
            .iter()
            .filter(|name| !self.env.contains_key(*name) && !self.binary_env.contains_key(*name));
        let all = (directives.export_all && self.env.is_empty()).then(|| "-V".to_owned());
        let asked = unset.map(|name| format!("-v {name}")).chain(all);
        warnings.extend(
            asked.map(|option| format!("{option} has no effect in a manifest; use spec.env")),
        );
        warnings.extend(
            directives
                .user
                .map(|user| format!("-u {user} changes nothing: a job runs as its owner")),
        );
        self.fill_from(directives.options);
        Ok(self)
    }

    /// Bytes that the job takes to store, most of which are its script and environment.
    pub fn size(&self) -> usize {
        serde_json::to_vec(self).map_or(usize::MAX, |json| json.len())
    }

    /// Checks every value. Whatever is accepted but has no effect is added to `warnings`.
    pub fn validate(&self, warnings: &mut Vec<String>) -> Result<Terms, Refusal> {
        self.check_payload()?;
        self.check_texts()?;
        // 1972 is a leap year, so any day will do.
        self.not_before(Timestamp::constant(2 * 365 * 86_400, 0))?;
        self.check_settings().map_err(|detail| ErrorCode::Usage.because(detail))?;
        Ok(Terms {
            request: Arc::new(Request::parse(&self.resources, warnings)?),
            array: self.array.as_ref().map(|array| array.0.parse()).transpose()?,
            dependencies: self
                .depend
                .as_deref()
                .map(Dependencies::parse)
                .transpose()?
                .unwrap_or_default(),
            stage_in: self.stage_in.as_deref().map_or(Ok(Vec::new()), Staging::parse_list)?,
            stage_out: self.stage_out.as_deref().map_or(Ok(Vec::new()), Staging::parse_list)?,
            umask: self.umask.as_ref().map_or(Ok(0o077), |umask| read_umask(&umask.0))?,
        })
    }

    fn check_payload(&self) -> Result<(), Refusal> {
        let bad = |detail: String| Err(ErrorCode::BadInput.because(detail));
        if self.size() > MAX_JOB_BYTES {
            return bad(format!(
                "the script and its environment are over the limit of {} KiB; move data into files",
                MAX_JOB_BYTES >> 10
            ));
        }
        if self.script.is_some() != self.command.is_empty() && !self.interactive {
            return bad("give either a script or a command".to_owned());
        }
        if self.script.as_deref().is_some_and(|script| script.trim().is_empty()) {
            return bad("the script is empty; give it at least one command".to_owned());
        }
        if let Some(name) = self
            .env
            .keys()
            .chain(self.binary_env.keys())
            .find(|name| name.is_empty() || name.contains(['=', '\0']))
        {
            return bad(format!("{name:?} cannot be the name of a variable"));
        }
        let values = self.env.values().map(|value| &value.0);
        if self
            .script
            .iter()
            .chain(&self.command)
            .chain(&self.args)
            .chain(values)
            .any(|text| text.contains('\0'))
        {
            return bad(
                "the job holds a NUL byte; save the script as UTF-8 text, or run a program \
                        with qsub -- PROGRAM"
                    .to_owned(),
            );
        }
        Ok(())
    }

    /// These values are printed in tables and used in paths, so they must be one short line.
    fn check_texts(&self) -> Result<(), Refusal> {
        let texts = [
            ("job name (-N)", &self.job_name),
            ("queue (-q)", &self.queue),
            ("account (-A)", &self.account),
            ("project (-P)", &self.project),
            ("group", &self.group),
            ("mail address (-M)", &self.mail_users),
            ("stagein", &self.stage_in),
            ("stageout", &self.stage_out),
            ("dependency", &self.depend),
            ("working directory", &self.work_dir),
            ("starting directory (-d)", &self.init_dir),
            ("output path (-o)", &self.output_path),
            ("error path (-e)", &self.error_path),
            ("shell (-S)", &self.shell),
        ];
        let resources = self.resources.iter().flat_map(|(name, value)| [name, &value.0]);
        let texts = texts.into_iter().filter_map(|(what, text)| Some((what, text.as_ref()?)));
        for (what, text) in texts.chain(resources.map(|text| ("resource", text))) {
            // A host list or a dependency on a thousand jobs is long.
            let most = if matches!(what, "resource" | "dependency") {
                16 * MAX_TEXT_BYTES
            } else {
                MAX_TEXT_BYTES
            };
            if text.len() > most {
                return Err(ErrorCode::Usage
                    .because(format!("the {what} is over the limit of {most} bytes")));
            }
            if text.contains(char::is_control) {
                return Err(ErrorCode::Usage
                    .because(format!("illegal {what} {text:?}; remove the control character")));
            }
        }
        Ok(())
    }

    fn check_settings(&self) -> Result<(), String> {
        if self.job_name.as_ref().is_some_and(|name| name.chars().count() > MAX_NAME_CHARS) {
            return Err(format!("illegal -N value; use at most {MAX_NAME_CHARS} characters"));
        }
        if self.resources.len() > MAX_RESOURCES {
            return Err(format!("a job may name at most {MAX_RESOURCES} resources"));
        }
        if let Some(priority) = self.priority.filter(|priority| !(-1024..=1023).contains(priority))
        {
            return Err(format!("illegal -p value {priority}; use -1024 to 1023"));
        }
        if let Some(delay) = self.kill_delay.filter(|delay| *delay > 3600) {
            return Err(format!("illegal -K value {delay}; use at most 3600 seconds"));
        }
        let shells = self.shell.iter().flat_map(|list| list.split(','));
        let paths = shells
            .map(|shell| ("shell (-S)", shell))
            .chain(self.work_dir.as_deref().map(|dir| ("workDir", dir)));
        if let Some((what, path)) = paths.into_iter().find(|(_, path)| !path.starts_with('/')) {
            return Err(format!("illegal {what} {path:?}; give an absolute path"));
        }
        if self.interactive && self.array.is_some() {
            return Err("interactive job can not be job array.".to_owned());
        }
        if let Some(points) = self.mail_points.as_ref().filter(|points| {
            !matches!(points.as_str(), "n" | "p") && !points.chars().all(|c| "abefj,".contains(c))
        }) {
            return Err(format!(
                "illegal -m value {points:?}; use n, or letters from a, b, e and f"
            ));
        }
        if self.mail_users.as_ref().is_some_and(|users| users.split(',').count() > 10) {
            return Err("illegal -M value; name at most 10 addresses".to_owned());
        }
        if !self.command.is_empty()
            && !self.interactive
            && (self.shell.is_some() || !self.args.is_empty())
        {
            return Err(
                "a command runs with no shell and takes its arguments itself; remove -S and -F"
                    .to_owned(),
            );
        }
        Ok(())
    }
}

fn read_umask(text: &str) -> Result<u32, Refusal> {
    let radix = if text.starts_with('0') { 8 } else { 10 };
    u32::from_str_radix(text, radix).ok().filter(|mask| *mask <= 0o777).ok_or_else(|| {
        ErrorCode::Usage.because(format!("illegal umask {text:?}; write it in octal, such as 022"))
    })
}
