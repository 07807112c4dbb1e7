//! `qsub`: turns a command line, a script and the caller's surroundings into a job.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    mem,
    path::Path,
    time::{Duration, Instant},
};

use clap::{ValueHint, arg};
use pbs_crds::{PbsJob, PbsJobSpec, Phase};
use pbs_protocol::{Selector, Submit};
use pbs_syntax::{
    ErrorCode, JobId, JobOptions, MAX_JOB_BYTES, QsubArgs, Refusal, normalise_script,
};
use uuid::Uuid;

use crate::{
    Failure,
    attributes::one_line,
    dialect, finish,
    server::{Route, Server},
    surroundings,
};

pub fn definition() -> clap::Command {
    crate::job_options::with_options(clap::Command::default(), |_| true)
        .about("Submit a job")
        .override_usage("qsub [OPTIONS] [SCRIPT]\n       qsub [OPTIONS] -- PROGRAM [ARG]...")
        .args([
            arg!(--"dry-run" "Print the job as a PbsJob manifest; needs no cluster"),
            arg!([SCRIPT] "Read from standard input if left out").value_hint(ValueHint::FilePath),
        ])
        .after_help(
            "Options may also stand in the script, on #PBS lines before its first command. \
             A PROGRAM runs with no shell. -f, -i, -R, -T and -X only give a warning.",
        )
}

/// Passed to the job as `PBS_O_<name>`.
const ORIGINALS: [&str; 7] = ["HOME", "LOGNAME", "PATH", "MAIL", "SHELL", "TZ", "LANG"];

fn bad_input(detail: String) -> Refusal {
    ErrorCode::BadInput.because(detail)
}

/// Returns the exit code, which with `-W block=true` is the job's.
pub async fn run(words: Vec<OsString>, route: Route) -> Result<u8, Failure> {
    let mut args = QsubArgs::from_command_line(surroundings::read_words(&words)?)?;
    // Before the directives are read, since the command line beats them. `-V` gives way to both.
    let export_all = mem::take(&mut args.export_all);
    surroundings::export(&mut args)?;
    args.export_all = export_all;
    // The operator finds the script's warnings by itself, but it never sees the command line.
    let from_command_line = args.warnings.clone();
    let mut warnings = from_command_line.clone();
    if args.options.command.is_empty() && (args.script_path.is_some() || !args.options.interactive)
    {
        let script = read_script(args.script_path.as_deref())?;
        let mut directives =
            QsubArgs::from_script(&script, args.options.directive_prefix.as_deref())?;
        warnings.append(&mut directives.warnings);
        args.fill_from(directives);
        // An interactive job takes only its directives from a script.
        args.options.script = Some(script).filter(|_| !args.options.interactive);
    }
    surroundings::require_caller(args.user.as_deref(), route)?;
    surroundings::export(&mut args)?;
    let QsubArgs { dry_run: is_dry_run, quiet: is_quiet, block: blocks, retry_seconds, .. } = args;
    let is_on_cluster = is_dry_run || route.socket().is_some();
    let mut options = with_surroundings(args, is_on_cluster)?;
    options.validate(&mut warnings)?;
    // Workflow tools take any output but the id for a failure.
    if io::stderr().is_terminal() {
        warnings
            .iter()
            .try_for_each(|warning| writeln!(io::stderr(), "qsub: warning: {warning}"))?;
    }
    if is_dry_run {
        return print(&manifest(options, &warnings)?);
    }

    for (name, value) in ORIGINALS
        .into_iter()
        .filter(|_| is_on_cluster)
        .filter_map(|name| Some((name, env::var(name).ok()?)))
    {
        options.env.insert(format!("PBS_O_{name}"), value.as_str().into());
    }
    let is_interactive = options.interactive;
    if is_interactive {
        if options.command.is_empty() && !(io::stdin().is_terminal() && io::stdout().is_terminal())
        {
            return Err(bad_input(
                "standard input and output must be a terminal for interactive job submission"
                    .to_owned(),
            )
            .into());
        }
        options
            .env
            .extend(env::var("TERM").map(|terminal| ("TERM".to_owned(), terminal.as_str().into())));
    }
    let submit = Submit {
        token: Uuid::new_v4(),
        options,
        args: words.join(OsStr::new(" ")).to_string_lossy().into_owned(),
        warnings: from_command_line,
    };
    let server = crate::server_for(route, retry_seconds).await?;
    let id = match server.call(async |server| server.submit(submit.clone()).await).await? {
        Ok(id) => id,
        Err(refusal) => return dialect::conclude("qsub", &server, vec![refusal]).await,
    };
    if is_interactive {
        return crate::interactive::attach(&server, id).await;
    }
    print(&if is_quiet { String::new() } else { format!("{id}\n") })?;
    if blocks { Ok(await_end(&server, id).await?) } else { Ok(0) }
}

fn print(text: &str) -> Result<u8, Failure> {
    finish(text, Vec::new()).map(|()| 0)
}

/// As in OpenPBS, a job that has no exit code of its own gives 3.
pub async fn await_end(server: &Server, id: JobId) -> Result<u8, Refusal> {
    let since = Instant::now();
    loop {
        let status = server.job(Selector::Id(id)).await?.status;
        if status.phase.is_some_and(Phase::is_final) {
            let code = status.exit_status.and_then(|status| u8::try_from(status).ok());
            if code.is_none() {
                eprintln!("qsub: job {id} ended: {}", status.comment.unwrap_or_default());
            }
            return Ok(code.unwrap_or(3));
        }
        tokio::time::sleep(
            (since.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(5)),
        )
        .await;
    }
}

fn read_script(path: Option<&str>) -> Result<String, Refusal> {
    let source: io::Result<Box<dyn Read>> = match path {
        Some(path) => File::open(path).map(|file| Box::new(file) as _),
        None => Ok(Box::new(io::stdin())),
    };
    let (name, mut bytes) = (path.unwrap_or("STDIN"), Vec::new());
    source
        .and_then(|source| source.take(MAX_JOB_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            let cause = error.to_string();
            bad_input(format!(
                "script file '{name}' cannot be loaded - {}",
                cause.split(" (os error").next().unwrap_or(&cause)
            ))
        })?;
    if bytes.len() > MAX_JOB_BYTES {
        return Err(bad_input(format!(
            "script '{name}' is over the limit of {} KiB; move data into files, or run a program with qsub -- PROGRAM",
            MAX_JOB_BYTES >> 10
        )));
    }
    str::from_utf8(&bytes).map(normalise_script).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
        bad_input(format!("line {line} of script '{name}' is not UTF-8 text; save it as UTF-8, or convert it with iconv"))
    })
}

/// Fills in what depends on where, and with which environment, `qsub` is run.
/// Away from the cluster, the current directory means nothing to the nodes unless `-d` or `-w` says so.
fn with_surroundings(args: QsubArgs, is_on_cluster: bool) -> Result<JobOptions, Refusal> {
    let QsubArgs { mut options, script_path, .. } = args;
    let program = script_path.as_ref().or(options.command.first().filter(|_| !options.interactive));
    let default_name = program
        .and_then(|path| Path::new(path).file_name()?.to_str())
        .unwrap_or("STDIN")
        .to_owned();
    options.job_name.get_or_insert(default_name);

    let resolve = |path: &str, code: ErrorCode| {
        if !is_on_cluster && path.starts_with('/') {
            return Ok(path.to_owned());
        }
        let found = fs::canonicalize(path).ok().filter(|path| path.is_dir()).ok_or_else(|| {
            code.because(format!("Requested working directory '{path}' is not a valid directory; create it, or name another"))
        })?;
        surroundings::text("the working directory", found.into())
    };
    options.init_dir =
        options.init_dir.map(|path| resolve(&path, ErrorCode::BadInput)).transpose()?;
    let work_dir = options
        .work_dir
        .as_deref()
        .or(options.init_dir.as_deref())
        .or(is_on_cluster.then_some("."));
    options.work_dir = work_dir.map(|path| resolve(path, ErrorCode::BadWorkDir)).transpose()?;
    if is_on_cluster {
        surroundings::mark_directories(&mut options);
    }

    surroundings::resolve_start(&mut options)?;
    Ok(options)
}

fn manifest(options: JobOptions, warnings: &[String]) -> Result<String, Failure> {
    let user = surroundings::user_name()?;
    let name = object_name(options.job_name.as_deref().unwrap_or_default());
    let job = PbsJob::new(&name, PbsJobSpec { user, options, cancel: false });
    let yaml = pbs_crds::to_yaml(&job).map_err(|error| bad_input(error.to_string()))?;
    Ok(warnings
        .iter()
        .map(|warning| format!("# warning: {}\n", one_line(warning)))
        .chain([yaml])
        .collect())
}

/// The job's name within Kubernetes' rules.
fn object_name(job_name: &str) -> String {
    let words: Vec<_> = job_name
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    let name: String = words.join("-").to_ascii_lowercase().chars().take(63).collect();
    if name.is_empty() { "job" } else { name.trim_end_matches('-') }.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored_output_path(given: &str, is_on_cluster: bool) -> String {
        let mut args = QsubArgs::default();
        args.options.work_dir = Some("/".to_owned());
        args.options.output_path = Some(given.to_owned());
        with_surroundings(args, is_on_cluster).unwrap().output_path.unwrap()
    }

    #[test]
    fn a_directory_for_output_gets_a_final_slash_on_the_cluster() {
        assert_eq!(stored_output_path("dev", true), "dev/");
        assert_eq!(stored_output_path("/dev", true), "/dev/");
        assert_eq!(stored_output_path("/dev", false), "/dev");
        for given in ["", "/dev/", "/dev/null", "/no/such/place"] {
            assert_eq!(stored_output_path(given, true), given);
        }
    }
}
