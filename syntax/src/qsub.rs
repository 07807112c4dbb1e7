//! `qsub`'s options. The command line and `#PBS` lines go through the same code.

use lexopt::{Arg, ValueExt};

use crate::{ErrorCode, JobOptions, Join, Keep, Refusal, chunks, resources::split_list};

/// What a command line or a script's directives say.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct QsubArgs {
    pub options: JobOptions,
    /// `-V`: pass on the whole environment of `qsub`.
    pub export_all: bool,
    /// `-v NAME`: variables whose values come from the environment of `qsub`.
    pub exports: Vec<String>,
    /// `-z`: do not print the id.
    pub quiet: bool,
    /// `-W block=true`: wait for the job, and exit with its status.
    pub block: bool,
    /// `-x`: the operand is a command line for the interactive job, not a script.
    runs_operand: bool,
    /// `-b`: seconds to keep trying to reach the server.
    pub retry_seconds: Option<u64>,
    /// `-u`: the user to run as, who must be the caller.
    pub user: Option<String>,
    pub dry_run: bool,
    /// The script's path; `None` means standard input.
    pub script_path: Option<String>,
    /// What was accepted but has no effect.
    pub warnings: Vec<String>,
}

fn usage(detail: impl ToString) -> Refusal {
    ErrorCode::Usage.because(detail.to_string())
}

fn illegal(option: char, value: &str, fix: &str) -> Refusal {
    usage(format!("illegal -{option} value {value:?}; {fix}"))
}

impl QsubArgs {
    pub fn from_command_line(mut words: Vec<String>) -> Result<Self, Refusal> {
        let mut args = Self::default();
        if let Some(separator) = words.iter().position(|word| word == "--") {
            args.options.command = words.split_off(separator).split_off(1);
            if args.options.command.is_empty() {
                return Err(usage("name a program after --"));
            }
        }
        match args.read_words(words)?.as_slice() {
            _ if args.runs_operand && !args.options.interactive => {
                return Err(usage("-x needs -I"));
            }
            [] => {}
            words if args.runs_operand => args.options.command = words.to_vec(),
            [path] if args.options.command.is_empty() => {
                args.script_path = Some(path.clone()).filter(|path| path != "-");
            }
            [.., extra] => {
                return Err(usage(format!(
                    "unexpected operand {extra:?}; pass arguments to a script with -F"
                )));
            }
        }
        Ok(args)
    }

    /// Takes from a script's directives what the command line leaves open.
    pub fn fill_from(&mut self, directives: Self) {
        self.options.fill_from(directives.options);
        self.export_all |= directives.export_all;
        self.exports.extend(directives.exports);
        self.quiet |= directives.quiet;
        self.block |= directives.block;
        self.retry_seconds = self.retry_seconds.or(directives.retry_seconds);
        self.user = self.user.take().or(directives.user);
    }

    /// Applies the options among `words` and returns the other words.
    pub fn read_words(&mut self, words: Vec<String>) -> Result<Vec<String>, Refusal> {
        let mut parser = lexopt::Parser::from_args(words);
        let mut operands = Vec::new();
        while let Some(arg) = parser.next().map_err(usage)? {
            match arg {
                Arg::Value(word) => operands.push(word.string().map_err(usage)?),
                Arg::Long("dry-run") => self.dry_run = true,
                Arg::Short('V') => self.export_all = true,
                Arg::Short('I') => self.options.interactive = true,
                Arg::Short('x') => self.runs_operand = true,
                Arg::Short('z') => self.quiet = true,
                Arg::Short('n' | 'E') => self.options.resources.set("naccesspolicy", "singlejob"),
                Arg::Short('h') => self.options.hold = true,
                Arg::Short('f') => {
                    self.warn("-f: a job does not outlive the loss of one of its nodes")
                }
                Arg::Short('D') => {
                    return Err(usage("option -D is not supported: jobs cannot run in a chroot"));
                }
                Arg::Short('G') => {
                    return Err(usage("option -G is not supported: it is for Windows"));
                }
                Arg::Short('X') => self.warn("-X: X11 is not forwarded"),
                Arg::Short(option) if "aAbcCdeFijJkKlLmMNopPqrRStTuvwW".contains(option) => {
                    let value = parser.value().and_then(ValueExt::string).map_err(usage)?;
                    self.set(option, value)?;
                }
                other => return Err(usage(other.unexpected())),
            }
        }
        Ok(operands)
    }

    fn warn(&mut self, warning: impl ToString) {
        self.warnings.push(warning.to_string());
    }

    fn set(&mut self, option: char, value: String) -> Result<(), Refusal> {
        let bad = |fix| illegal(option, &value, fix);
        let options = &mut self.options;
        match (option, value.as_str()) {
            ('C', _) => options.directive_prefix = Some(value),
            ('F', _) => {
                options.args = shlex::split(&value).ok_or_else(|| bad("close its quote"))?
            }
            (_, "") => return Err(bad("it is empty")),
            ('a', _) => options.execution_time = Some(value.as_str().into()),
            ('b', _) => self.retry_seconds = Some(value.parse().map_err(|_| bad("give seconds"))?),
            ('u', _) => self.user = value.split(',').next().and_then(local_part),
            ('i', _) if !value.parse().is_ok_and(|limit: u32| limit > 0) => {
                return Err(bad("use 1 or more"));
            }
            // An array is one object however many of its elements wait, which is all that -i is for.
            ('i', _) => {
                self.warn(format!("-i {value}: elements that wait take no room, so all are shown"))
            }
            ('R', _) => self.warn(format!("-R {value}: output files are not removed")),
            ('T', _) => self.warn(format!(
                "-T {value}: the usual prologue and epilogue run, not prologue.{value}"
            )),
            ('A', _) => options.account = Some(value),
            ('P', _) => options.project = Some(value),
            ('N', _) => options.job_name = Some(value),
            ('d', _) => options.init_dir = Some(value),
            ('w', _) => options.work_dir = Some(value),
            ('o', _) => options.output_path = Some(value),
            ('e', _) => options.error_path = Some(value),
            ('S', _) => options.shell = Some(value),
            ('t' | 'J', _) => options.array = Some(value.as_str().into()),
            ('q', _) => options.queue = local_part(&value),
            ('j', "oe") => options.join = Some(Join::Oe),
            ('j', "eo") => options.join = Some(Join::Eo),
            ('j', "n") => options.join = Some(Join::Separate),
            ('j', _) => return Err(bad("use oe, eo or n")),
            ('k', letters) => {
                if letters.contains('d') {
                    self.warnings.push("-k d: output goes straight to its destination only on a shared file system".to_owned());
                }
                options.keep = Some(read_keep(&value).ok_or_else(|| bad("use o, e, oe or n"))?)
            }
            ('r', "y" | "Y" | "n" | "N") => {
                options.rerunnable = Some(value.eq_ignore_ascii_case("y"))
            }
            ('r', _) => return Err(bad("use y or n")),
            ('p', _) => {
                options.priority = Some(value.parse().map_err(|_| bad("use -1024 to 1023"))?)
            }
            ('K', _) => options.kill_delay = Some(value.parse().map_err(|_| bad("give seconds"))?),
            ('l', _) => options.resources.read(&value),
            ('L', _) => {
                let (chunk, is_exclusive) = chunks::tasks_as_select(&value, &mut self.warnings)
                    .map_err(|refusal| refusal.within("-L"))?;
                if is_exclusive {
                    options.resources.set("place", "scatter:excl");
                }
                let earlier = options.resources.value("select").map(|select| format!("{select}+"));
                options.resources.set("select", &(earlier.unwrap_or_default() + &chunk));
            }
            ('m', _) => options.mail_points = Some(value),
            ('M', _) => options.mail_users = Some(value),
            ('c', "n" | "u" | "none") => {}
            ('c', _) => self.warnings.push(format!("-c {value}: no checkpoints are taken")),
            ('v', _) => self.read_variables(&value)?,
            _ => self.read_attributes(&value)?,
        }
        Ok(())
    }

    fn read_variables(&mut self, list: &str) -> Result<(), Refusal> {
        for item in split_list(list) {
            match item.trim_start().split_once('=') {
                Some(("", _)) => {
                    let detail = format!("invalid -v syntax {list:?}; write NAME=value or NAME");
                    return Err(ErrorCode::BadVariableList.because(detail));
                }
                Some((name, value)) => drop(self.options.env.insert(name.to_owned(), value.into())),
                None => self.exports.push(item.trim().to_owned()),
            }
        }
        Ok(())
    }

    /// Reads one `-W`, which in OpenPBS may hold several attributes.
    fn read_attributes(&mut self, text: &str) -> Result<(), Refusal> {
        let mut attribute = "x";
        for item in text.split(',') {
            // An item with no name continues the one before: `depend=afterok:1,afterany:2`.
            let value;
            (attribute, value) = item.split_once('=').unwrap_or((attribute, item));
            let options = &mut self.options;
            match attribute.trim() {
                "depend" => append(&mut options.depend, value),
                "stagein" => append(&mut options.stage_in, value),
                "stageout" => append(&mut options.stage_out, value),
                "group_list" => options.group = options.group.take().or(local_part(value)),
                "block" => {
                    self.block = value
                        .to_ascii_lowercase()
                        .parse()
                        .map_err(|_| illegal('W', item, "use true or false"))?
                }
                "job_array_request" => match &mut options.array {
                    Some(ranges) if !item.contains('=') => ranges.0.extend([",", value]),
                    array => *array = Some(value.into()),
                },
                "interactive" => options.interactive = value.starts_with(['t', 'T', 'y', 'Y', '1']),
                "fault_tolerant" if value.starts_with(['f', 'F', 'n', 'N', '0']) => {}
                name @ ("fault_tolerant"
                | "job_radix"
                | "sandbox"
                | "run_count"
                | "release_nodes_on_stageout") => {
                    self.warn(format!("-W {name}={value} has no effect"))
                }
                "umask" => options.umask = Some(value.into()),
                "x" => {
                    for setting in value.split(';').filter(|setting| !setting.is_empty()) {
                        let (name, value) =
                            setting.split_once([':', '=']).unwrap_or((setting, "true"));
                        options.resources.set(name, value);
                    }
                }
                other => {
                    return Err(ErrorCode::UnknownAttribute.because(format!(
                        "-W {other} is not supported; -W takes block, depend, group_list, stagein, stageout, umask and x"
                    )));
                }
            }
        }
        Ok(())
    }
}

fn append(list: &mut Option<String>, item: &str) {
    match list {
        Some(list) => list.extend([",", item]),
        None => *list = Some(item.to_owned()),
    }
}

/// The `name` of `name@host`, if there is one.
fn local_part(text: &str) -> Option<String> {
    text.split('@').next().filter(|name| !name.is_empty()).map(str::to_owned)
}

fn read_keep(letters: &str) -> Option<Keep> {
    if letters != "n" && !letters.chars().all(|c| "oed".contains(c)) {
        return None;
    }
    Some(match (letters.contains('o'), letters.contains('e')) {
        // OpenPBS's `d` asks for output straight at its destination, which happens wherever it can.
        _ if letters.contains('d') => Keep::Neither,
        (true, true) => Keep::Oe,
        (true, false) => Keep::O,
        (false, true) => Keep::E,
        (false, false) => Keep::Neither,
    })
}
