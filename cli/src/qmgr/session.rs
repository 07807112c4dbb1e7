//! Carries out `qmgr`'s commands, and remembers the active objects between them.

use std::collections::BTreeMap;

use pbs_crds::attributes;
use pbs_protocol::{Answer, Change};
use pbs_syntax::{
    ErrorCode, Refusal,
    qmgr::{Command, Kind, Operation, Setting, Verb},
};

use super::{
    objects::{self, Object},
    output,
};
use crate::{
    cluster,
    server::{Route, Server},
};

/// What came of a command. Notices and refusals go with their objects' names.
#[derive(Default)]
pub struct Outcome {
    pub text: String,
    pub notices: Vec<(String, String)>,
    pub refusals: Vec<(String, Refusal)>,
}

impl Outcome {
    /// A lost connection is no refusal of one object, and ends the session.
    fn refuse(&mut self, name: &str, refusal: Refusal) -> Answer<()> {
        if refusal.code == ErrorCode::Unreachable {
            return Err(refusal);
        }
        self.refusals.push((name.to_owned(), refusal));
        Ok(())
    }
}

/// What can be said against a command without the server.
pub fn check(command: &Command) -> Outcome {
    let changes = matches!(command.verb, Verb::Create | Verb::Set | Verb::Unset);
    let problem = |setting: &Setting| match changes {
        true => attributes::check(command.kind, setting).err(),
        false if attributes::is_known(command.kind, &setting.attribute) => None,
        false => Some(attributes::unknown(command.kind, &setting.attribute)),
    };
    let refusals = command.settings.iter().filter_map(problem);
    Outcome {
        refusals: refusals.map(|refusal| (command.names.join(","), refusal)).collect(),
        ..Outcome::default()
    }
}

pub struct Session {
    route: Route,
    server: Option<Server>,
    active: BTreeMap<Kind, Vec<String>>,
}

impl Session {
    pub fn new(route: Route) -> Self {
        Self { route, server: None, active: BTreeMap::new() }
    }

    /// Fails only if the server cannot be reached.
    pub async fn execute(&mut self, mut command: Command) -> Answer<Outcome> {
        let (verb, kind, mut outcome) = (command.verb, command.kind, Outcome::default());
        if verb == Verb::Active && !command.names.is_empty() {
            self.active.insert(kind, command.names);
            return Ok(outcome);
        }
        if kind == Kind::Server {
            // In `list server scheduling`, the word is not the server's name.
            let words = command.names.drain(..).filter(|word| attributes::is_known(kind, word));
            for word in words {
                if verb == Verb::Set {
                    outcome.refuse(
                        "",
                        ErrorCode::IllegalValue.because(format!("{word} needs a value")),
                    )?;
                    return Ok(outcome);
                }
                command.settings.push(Setting::new(&word, Operation::Unset, ""));
            }
            command.names.push(String::new());
        } else if command.names.is_empty() {
            command.names = self.active.get(&kind).cloned().unwrap_or_default();
        }
        let result =
            match verb {
                _ if command.names.is_empty() => Err(ErrorCode::BadInput
                    .because(format!("No Active {}s, nothing done.", kind.title()))),
                Verb::Active => {
                    outcome.text = format!("Active {kind}s:\n{}\n", command.names.join("\n"));
                    Ok(())
                }
                _ => {
                    let server = match self.server.take() {
                        Some(server) => server,
                        None => self.route.server().await?,
                    };
                    let server = self.server.insert(server);
                    match verb {
                        Verb::List | Verb::Print => show(server, &command, &mut outcome).await,
                        _ => change(server, &command, &mut outcome).await,
                    }
                }
            };
        result.or_else(|refusal| outcome.refuse(&command.names.join(","), refusal))?;
        Ok(outcome)
    }
}

/// The objects that a command names. Names of none are refused.
async fn named(server: &Server, command: &Command, outcome: &mut Outcome) -> Answer<Vec<Object>> {
    let mut objects = objects::all(server, command.kind).await?;
    let is_meant = |object: &Object, name: &String| name.is_empty() || object.answers_to(name);
    for name in command.names.iter().filter(|name| !name.is_empty()) {
        if !objects.iter().any(|object| is_meant(object, name)) {
            outcome.refuse(name, attributes::not_found(command.kind, name))?;
        }
    }
    objects.retain(|object| command.names.iter().any(|name| is_meant(object, name)));
    Ok(objects)
}

async fn show(server: &Server, command: &Command, outcome: &mut Outcome) -> Answer<()> {
    if let Some((_, refusal)) = check(command).refusals.pop() {
        return Err(refusal);
    }
    let (kind, asked) = (command.kind, &command.settings);
    let objects = named(server, command, outcome).await?;
    if command.verb == Verb::List {
        outcome.text = objects.iter().map(|object| output::list(object, asked)).collect();
    } else if !objects.is_empty() {
        if kind == Kind::Server && asked.is_empty() {
            outcome.text =
                output::print(Kind::Queue, &objects::all(server, Kind::Queue).await?, &[]);
        }
        outcome.text += &output::print(kind, &objects, asked);
    }
    Ok(())
}

async fn change(server: &Server, command: &Command, outcome: &mut Outcome) -> Answer<()> {
    let change = match command.verb {
        Verb::Create => Change::Create(command.settings.clone()),
        Verb::Delete => Change::Delete,
        _ => Change::Edit(command.settings.clone()),
    };
    let needs_list = match change {
        _ if command.kind == Kind::Server => false,
        Change::Create(_) => false,
        Change::Edit(_) => command.names.iter().any(String::is_empty),
        // The server cannot tell a wrong name from a deletion that is repeated.
        Change::Delete => true,
    };
    let names = match needs_list {
        true => {
            named(server, command, outcome).await?.into_iter().map(|object| object.name).collect()
        }
        false => command.names.clone(),
    };
    for name in names {
        match cluster::configure(server, command.kind, &name, change.clone()).await {
            Ok(notices) => {
                outcome.notices.extend(notices.into_iter().map(|text| (name.clone(), text)))
            }
            Err(refusal) => outcome.refuse(&name, refusal)?,
        }
    }
    Ok(())
}
