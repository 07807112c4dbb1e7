//! Ending runs without their supervisor's help.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    thread,
    time::Duration,
};

use pbs_syntax::{Cause, Outcome, RunState, Stop};
use rustix::process::{Signal, kill_process};

use crate::{
    Command,
    isolation::Cell,
    line, processes,
    record::{self, Header, Record},
    socket_in,
};

/// The outcome of a run whose supervisor is gone, or `None` if it left no record. Returns only
/// when none of its processes is left.
pub fn close_abandoned(directory: &Path, incarnation: &str) -> io::Result<Option<Outcome>> {
    let Some((header, state)) = record::read(directory)? else { return Ok(None) };
    let node = &header.slice.node;
    let outcome = match state {
        RunState::Ended(outcome) => return Ok(Some(outcome)),
        // After a reboot the record may lack its last lines, so it proves nothing.
        _ if header.incarnation != incarnation => {
            Outcome::new(Cause::Lost, format!("{node} restarted under the job"))
        }
        RunState::Running { .. } => {
            Outcome::new(Cause::Lost, format!("its supervisor on {node} was killed"))
        }
        RunState::Preparing | RunState::Prepared { .. } => {
            Outcome::new(Cause::NotStarted, "its supervisor was killed")
        }
    };
    kill_leftovers(directory, &header);
    // Should this fail, the next agent comes to the same outcome.
    let _ = Record::open(directory)
        .and_then(|mut record| record.append(&RunState::Ended(outcome.clone())));
    Ok(Some(outcome))
}

fn kill_leftovers(directory: &Path, header: &Header) {
    let cell = Cell::of(header);
    cell.0.iter().for_each(|cgroup| cgroup.kill());
    let kill_members = || {
        let members = cell
            .0
            .as_ref()
            .map_or_else(|| processes::started_from(directory), |cgroup| cgroup.members());
        members.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
        !members.is_empty()
    };
    // They are not our children, so there is nothing to wait on.
    while kill_members() {
        thread::sleep(Duration::from_millis(20));
    }
    let _ = (cell.remove(), crate::remove_users_tree(&header.scratch));
}

/// Ends all the runs recorded below `runs`, for taking a node apart. No agent may be running.
pub fn end_every_run(runs: &Path, message: &str) -> io::Result<()> {
    let stop = line(&Command::Stop(Stop {
        kill_delay: None,
        cause: Cause::Cancelled,
        message: message.to_owned(),
    }));
    let directories =
        fs::read_dir(runs)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    let order = |directory: &Path| {
        let (_handle, socket) = socket_in(directory)?;
        let mut supervisor = UnixStream::connect(socket)?;
        supervisor.write_all(&stop).map(|()| supervisor)
    };
    let ending: Vec<_> = directories.map(|directory| (order(&directory), directory)).collect();
    for (supervisor, directory) in ending {
        let mut states = supervisor
            .iter()
            .flat_map(|supervisor| BufReader::new(supervisor).lines().map_while(Result::ok));
        states.find(|state| matches!(serde_json::from_str(state), Ok(RunState::Ended(_))));
        close_abandoned(&directory, "")?;
        fs::remove_dir_all(&directory)?;
    }
    Ok(())
}
