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
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};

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
        // After a reboot the record may lack its last lines, so it cannot show that nothing ran.
        _ if header.incarnation != incarnation => Outcome {
            is_cut_short: matches!(state, RunState::Running { .. })
                && !record::has_script_ended(directory),
            ..Outcome::new(Cause::Lost, format!("{node} restarted under the job"))
        },
        RunState::Running { session, .. } => Outcome {
            is_cut_short: halt_script(directory, &header, session),
            ..Outcome::new(Cause::Lost, format!("its supervisor on {node} was killed"))
        },
        RunState::Preparing | RunState::Prepared { .. } => {
            Outcome::new(Cause::NotStarted, "its supervisor was killed")
        }
    };
    kill_leftovers(directory, &header);
    // Should this fail, the next agent comes to the same outcome.
    let _ =
        Record::open(directory).and_then(|record| record.append(&RunState::Ended(outcome.clone())));
    Ok(Some(outcome))
}

fn leftovers(directory: &Path, cell: &Cell) -> Vec<Pid> {
    cell.0.as_ref().map_or_else(|| processes::started_from(directory), |cgroup| cgroup.members())
}

/// Stops the job's top process, and returns whether it was still there to be stopped.
fn halt_script(directory: &Path, header: &Header, session: i32) -> bool {
    let status =
        |pid: &Pid| Process::new(pid.as_raw_pid()).and_then(|process| process.status()).ok();
    // The supervisor has recorded its pid in the jobs' own namespace.
    let is_top = |pid: &Pid| status(pid).and_then(|status| status.nspid?.pop()) == Some(session);
    let top = leftovers(directory, &Cell::of(header)).into_iter().find(is_top);
    top.filter(|_| !record::has_script_ended(directory)).is_some_and(|top| {
        kill_process(top, Signal::STOP).is_ok()
            && status(&top).is_some_and(|status| !status.state.starts_with(['Z', 'X']))
    })
}

fn kill_leftovers(directory: &Path, header: &Header) {
    let cell = Cell::of(header);
    cell.0.iter().for_each(|cgroup| cgroup.kill());
    let kill_members = || {
        let members = leftovers(directory, &cell);
        members.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
        !members.is_empty()
    };
    // They are not our children, so there is nothing to wait on.
    while kill_members() {
        thread::sleep(Duration::from_millis(20));
    }
    let _ = cell.remove();
    crate::scratch::release(&header.scratch, &header.slice.node, || {
        _ = crate::remove_users_tree(&header.scratch)
    });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_script_that_cannot_have_finished_is_cut_short() {
        let header = r#"{"format":1,"run":"7b0c7f0e-2f0b-4c0e-9f63-0d6f4f5a8a11.1","slice":{"node":"n1","cores":"0","memory":["2gb"],"ranks":1},"incarnation":"first","pool":"Affinity","scratch":"SCRATCH","spools":false,"stages_out":false}"#;
        let running = r#"{"Running":{"address":"10.0.0.1:40000","session":77,"usage":{"walltime":"00:00:00","cput":"00:00:00","mem":"0b"}}}"#;
        for (lines, incarnation, is_cut_short) in [
            (&[running][..], "rebooted", true),
            (&[running, "\"ScriptEnded\""], "rebooted", false),
            (&[], "rebooted", false),
            // Its supervisor was killed, and its script is nowhere to be found.
            (&[running], "first", false),
        ] {
            let directory = tempfile::tempdir().unwrap();
            let header = header.replace("SCRATCH", directory.path().join("tmp").to_str().unwrap());
            fs::write(directory.path().join("record"), format!("{header}\n{}\n", lines.join("\n")))
                .unwrap();
            let outcome = close_abandoned(directory.path(), incarnation).unwrap().unwrap();
            assert_eq!(
                (outcome.cause, outcome.is_cut_short),
                (Cause::Lost, is_cut_short),
                "{lines:?}"
            );
        }
    }
}
