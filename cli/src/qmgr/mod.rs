//! `qmgr`: its options, where its commands come from, and how it exits.

mod objects;
mod output;
mod session;

use std::io::{self, IsTerminal, Read, Write};

use pbs_crds::attributes;
use pbs_syntax::{
    ErrorCode, Refusal,
    qmgr::{Command, GREETING, Operation, Statement, Verb, statements},
};

use self::session::Session;
use crate::{Failure, server::Route};

/// Far more than the settings of 5,000 nodes take.
const MAX_INPUT: u64 = 16 << 20;
const BAD_SYNTAX: u8 = 1;
const FAILED: u8 = 2;

const HELP: &str = "\
Commands have the form: VERB OBJECT [NAME,...] [ATTRIBUTE [= VALUE],...]
  VERB    create, delete, set, unset, list, print, active, help or quit
  OBJECT  server, queue, node or reservation
  NAME    @server stands for all objects; with none, those named by `active` are meant
Verbs and objects may be shortened. += and -= change numbers and lists.
  create queue short queue_type=execution, enabled=true, started=true
  set queue short resources_max.walltime = 01:00:00
  set server submit_hosts += login2
  print server
";

/// Show and change the settings of the server, its queues, its nodes and its reservations
#[derive(clap::Parser)]
#[command(after_help = HELP)]
pub struct Args {
    /// Stop at the first error
    #[arg(short = 'a')]
    abort: bool,
    /// Run this instead of reading standard input
    #[arg(short = 'c', value_name = "COMMAND")]
    command: Option<String>,
    /// Print each command before it runs
    #[arg(short = 'e')]
    echo: bool,
    /// Only check the commands
    #[arg(short = 'n')]
    check_only: bool,
    /// Print no errors
    #[arg(short = 'z')]
    quiet: bool,
    /// The name to call the server by in errors; there is only one
    server: Option<String>,
}

/// A statement as it was typed, and as it was read.
type Step = (String, Result<Statement, Refusal>);

pub async fn run(_: &str, args: Args, route: Route) -> Result<u8, Failure> {
    let mut run = Run { args: &args, session: Session::new(route), code: 0 };
    if let Some(command) = &args.command {
        run.script(command).await?;
        return Ok(run.code);
    }
    writeln!(io::stdout(), "{GREETING} 1")?;
    if !io::stdin().is_terminal() {
        run.script(&read_text(io::stdin())?).await?;
        return Ok(run.code);
    }
    while let Some(lines) = prompt()?
        && run.script(&lines).await?
    {}
    Ok(run.code)
}

/// All of a file. Bytes that are not UTF-8 are refused later, unless they are in a comment.
pub(crate) fn read_text(file: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if file.take(MAX_INPUT + 1).read_to_end(&mut bytes)? as u64 > MAX_INPUT {
        return Err(io::Error::other(format!("the input is over {} MiB", MAX_INPUT >> 20)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A line, with those that continue it. `None` at the end of the input.
fn prompt() -> io::Result<Option<String>> {
    let mut lines = String::new();
    while lines.is_empty() || lines.trim_end().ends_with('\\') {
        write!(io::stdout(), "{}", if lines.is_empty() { "Qmgr: " } else { "Qmgr< " })?;
        io::stdout().flush()?;
        if io::stdin().read_line(&mut lines)? == 0 {
            return Ok(None);
        }
    }
    Ok(Some(lines))
}

/// Reads a script, and joins `list = a` with the `list += b` lines after it. Taken one by one,
/// they would leave a list of managers or of barred users incomplete for a moment.
fn steps(script: &str) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for (_, text) in statements(script) {
        match (steps.last_mut(), text.parse()) {
            (Some((texts, Ok(Statement::Command(first)))), Ok(Statement::Command(next)))
                if continues(first, &next) =>
            {
                *texts += &format!("\n{text}");
                first.settings.extend(next.settings);
            }
            (_, statement) => steps.push((text, statement)),
        }
    }
    steps
}

fn continues(first: &Command, next: &Command) -> bool {
    let (Some(last), [addition]) = (first.settings.last(), &next.settings[..]) else {
        return false;
    };
    (first.verb, next.verb, addition.operation) == (Verb::Set, Verb::Set, Operation::Add)
        && (first.kind, &first.names) == (next.kind, &next.names)
        && first.settings[0].attribute == addition.attribute
        && last.attribute == addition.attribute
        // A line that is refused must not take its neighbours with it.
        && [last, addition].into_iter().all(|setting| attributes::check(first.kind, setting).is_ok())
}

struct Run<'a> {
    args: &'a Args,
    session: Session,
    code: u8,
}

impl Run<'_> {
    /// Returns whether to go on.
    async fn script(&mut self, script: &str) -> Result<bool, Failure> {
        for (text, statement) in steps(script) {
            if self.args.echo {
                writeln!(io::stdout(), "{text}")?;
            }
            let code = match statement {
                Ok(Statement::Quit) => return Ok(false),
                Ok(Statement::Help) => write!(io::stdout(), "{HELP}").map(|()| 0)?,
                Ok(Statement::Command(command)) => self.command(command).await?,
                Err(refusal) => {
                    self.complain(&format!("qmgr: {refusal}"));
                    if self.args.abort { BAD_SYNTAX } else { FAILED }
                }
            };
            // As in Torque, the last command of standard input decides.
            let any_decides = self.args.command.is_some() || self.args.check_only;
            self.code = if any_decides { self.code.max(code) } else { code };
            if code != 0 && self.args.abort {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn command(&mut self, command: Command) -> Result<u8, Failure> {
        let outcome = match self.args.check_only {
            true => session::check(&command),
            false => self.session.execute(command).await?,
        };
        io::stdout().write_all(outcome.text.as_bytes())?;
        let server = self.args.server.as_deref().unwrap_or("default");
        for (name, notice) in &outcome.notices {
            self.complain(&format!("qmgr obj={name} svr={server}: note: {notice}"));
        }
        for (name, refusal) in &outcome.refusals {
            self.complain(&match refusal.code {
                ErrorCode::BadInput => refusal.to_string(),
                _ => format!("qmgr obj={name} svr={server}: {}", refusal.torque_text()),
            });
        }
        Ok(if outcome.refusals.is_empty() { 0 } else { FAILED })
    }

    fn complain(&self, text: &str) {
        if !self.args.quiet {
            let _ = writeln!(io::stderr(), "{text}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_of_one_list_are_one_change() {
        let script = "s s managers = a; s s managers += b; s s managers += *@x; s s managers += c
            s s operators += d; s q a acl_users += e; s q b acl_users += f";
        let sizes = steps(script).into_iter().map(|(text, _)| text.lines().count());
        assert_eq!(sizes.collect::<Vec<_>>(), [2, 1, 1, 1, 1, 1]);
    }
}
