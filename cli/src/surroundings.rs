//! What a job takes from where `qsub` or `qalter` is run: variables, the time zone, directories
//! and the user.

use std::{
    env,
    ffi::OsString,
    io, mem,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Zoned;
use pbs_syntax::{ErrorCode, JobOptions, QsubArgs, Refusal, read_date};

use crate::server::Route;

/// No argument can hold a NUL, so it can mark the next character as standing for one byte.
const BYTE_MARK: char = '\0';

pub fn text(what: &str, value: OsString) -> Result<String, Refusal> {
    value.into_string().map_err(|value| {
        ErrorCode::BadInput.because(format!("{what} is not UTF-8 text: {value:?}"))
    })
}

/// The command line as text. Only a list after `-v` may hold other bytes, which [`export`] restores.
pub fn read_words(words: &[OsString]) -> Result<Vec<String>, Refusal> {
    let read = |(position, word): (usize, &OsString)| {
        if !word.as_bytes().starts_with(b"-v")
            && words[..position].last().is_none_or(|last| last != "-v")
        {
            return text("an argument", word.clone());
        }
        let mut marked = String::new();
        for chunk in word.as_bytes().utf8_chunks() {
            marked += chunk.valid();
            marked.extend(chunk.invalid().iter().flat_map(|byte| [BYTE_MARK, char::from(*byte)]));
        }
        Ok(marked)
    };
    words.iter().enumerate().map(read).collect()
}

fn unmarked(text: &str) -> OsString {
    let mut bytes = Vec::new();
    for (position, part) in text.split(BYTE_MARK).enumerate() {
        let mut rest = part.chars();
        if position > 0 {
            bytes.extend(rest.next().and_then(|byte| u8::try_from(byte).ok()));
        }
        bytes.extend(rest.as_str().bytes());
    }
    OsString::from_vec(bytes)
}

/// Gives the job the values that `-v` and `-V` ask for. The first value of a name stands.
pub fn export(args: &mut QsubArgs) -> Result<(), Refusal> {
    let JobOptions { env: texts, binary_env, .. } = &mut args.options;
    let written =
        mem::take(texts).into_iter().map(|(name, value)| (name.into(), unmarked(&value.0)));
    let named =
        args.exports.iter().map(|name| (name.into(), env::var_os(name).unwrap_or_default()));
    for (name, value) in written.chain(named).chain(env::vars_os().filter(|_| args.export_all)) {
        let name = text("a variable's name", name)?;
        if texts.contains_key(&name) || binary_env.contains_key(&name) {
            continue;
        }
        match value.to_str() {
            Some(text) => _ = texts.insert(name, text.into()),
            None => _ = binary_env.insert(name, BASE64_STANDARD.encode(value.as_bytes())),
        }
    }
    Ok(())
}

/// `-a` is in the caller's time zone, which the server does not know.
pub fn resolve_start(options: &mut JobOptions) -> Result<(), Refusal> {
    if let Some(date) = &mut options.execution_time {
        date.0 = read_date(&date.0, &Zoned::now())?.to_string();
    }
    Ok(())
}

/// Ends `-o` and `-e` with a slash where they name a directory, since `qstat` does not look.
pub fn mark_directories(options: &mut JobOptions) {
    let work_dir = Path::new(options.work_dir.as_deref().unwrap_or_default());
    for path in [&mut options.output_path, &mut options.error_path].into_iter().flatten() {
        // Variables, the home directory and hosts are the node's to work out.
        let is_literal = !path.is_empty() && !path.contains(['$', '~', ':']);
        if is_literal && !path.ends_with('/') && work_dir.join(path.as_str()).is_dir() {
            path.push('/');
        }
    }
}

/// Asks the host, since a static binary cannot load its name services.
pub fn user_name() -> io::Result<Option<String>> {
    let id = Command::new("id").arg("-un").output()?;
    Ok(id.status.success().then(|| String::from_utf8_lossy(&id.stdout).trim().to_owned()))
}

/// `-u` may only say what is so anyway.
pub fn require_caller(user: Option<&str>, route: Route) -> Result<(), Refusal> {
    let Some(user) = user else { return Ok(()) };
    // A kubeconfig may grant several users, and only the variable says for sure which it will be.
    let (caller, fix) = match route.socket() {
        Some(_) => (user_name().ok().flatten(), "log in as that user"),
        None => (env::var("KUBE_PBS_USER").ok(), "set KUBE_PBS_USER to that user"),
    };
    if caller.as_deref() == Some(user) {
        return Ok(());
    }
    Err(ErrorCode::BadUser
        .because(format!("-u {user}: a job runs as whoever submits it; {fix}, or remove -u")))
}
