//! `pbsdsh`.

use std::{collections::BTreeMap, env, io, thread};

use clap::ArgAction;
use pbs_supervisor::tasks::{Spawn, client::Allocation};
use pbs_syntax::NodeName;

use super::{not_ours, own_environment};

/// Run a program on the slots of this job
#[derive(clap::Parser)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Run only on the first COUNT slots
    #[arg(short = 'c', group = "where")]
    count: Option<usize>,
    /// Run only on this slot, counted from 0
    #[arg(short = 'n', group = "where")]
    slot: Option<usize>,
    /// Run once, on this host
    #[arg(short = 'h', group = "where")]
    host: Option<String>,
    /// Run once on each host
    #[arg(short = 'u', group = "where")]
    unique: bool,
    /// Run one copy after another
    #[arg(short = 's')]
    serial: bool,
    /// Send the tasks' output to that of pbsdsh, as is always done
    #[arg(short = 'o')]
    _output: bool,
    /// Pass these variables on: NAME or NAME=value
    #[arg(short = 'e', value_delimiter = ',')]
    variables: Vec<String>,
    /// Pass every variable on
    #[arg(short = 'E')]
    all_variables: bool,
    /// Report each task's end
    #[arg(short = 'v')]
    verbose: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<String>,
}

/// Returns the exit code of the first task that failed.
pub fn run(args: &Args) -> io::Result<u8> {
    let job = Allocation::own()?;
    let mut slots: Vec<_> = job.slots.iter().enumerate().collect();
    let too_few = || io::Error::other(format!("only {} nodes available", job.slots.len()));
    if let Some(count) = args.count {
        slots = slots.get(..count).ok_or_else(too_few)?.to_vec();
    } else if let Some(slot) = args.slot {
        slots = vec![*slots.get(slot).ok_or_else(too_few)?];
    } else if let Some(host) = &args.host {
        let node = job.find(host).ok_or_else(|| not_ours(host))?;
        slots = vec![(job.slots.iter().position(|own| own == node).unwrap_or(0), node)];
    } else if args.unique {
        slots.dedup_by_key(|(_, node)| *node);
    }

    let mut passed = if args.all_variables { own_environment() } else { BTreeMap::new() };
    for variable in &args.variables {
        let (name, value) = variable.split_once('=').map_or(
            (variable.as_str(), env::var(variable).unwrap_or_default()),
            |(name, value)| (name, value.into()),
        );
        passed.insert(name.to_owned(), value);
    }
    let run = |&(slot, node): &(usize, &NodeName)| {
        let mut task = Spawn { words: args.words.clone(), env: passed.clone(), directory: None };
        task.env.extend([
            ("PBS_VNODENUM".to_owned(), slot.to_string()),
            ("PBS_TASKNUM".to_owned(), (slot + 2).to_string()),
        ]);
        let code = job
            .run(node, &task, false)
            .inspect_err(|error| eprintln!("pbsdsh(): task {slot} on {node}: {error}"))
            .unwrap_or(1);
        if code != 0 || args.verbose {
            eprintln!("pbsdsh(): task {slot} exit status {code}");
        }
        code
    };
    let codes: Vec<_> = match args.serial {
        true => slots.iter().map(run).collect(),
        false => thread::scope(|scope| {
            let threads: Vec<_> = slots.iter().map(|slot| scope.spawn(|| run(slot))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap_or(1)).collect()
        }),
    };
    Ok(codes.into_iter().find(|code| *code != 0).unwrap_or(0))
}
