//! The spawner: a small single-threaded process that forks for each of the agent's requests.
//!
//! A fork costs a fraction of starting a program, so every run can have its own supervisor.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
};

use rustix::{fs::Mode, process, stdio};

use crate::{Request, keeper, line, output, supervise::supervise, sys};

/// The agent has given up by then, and forks that hang on a mount would pile up.
const FILE_SECONDS: u32 = 60;

/// Serves the listening socket that is this process's standard input. On a real host,
/// `keeper` is the keeper's directory.
pub fn serve(keeper: Option<&Path>) -> io::Result<()> {
    keeper.map_or(Ok(()), keeper::join)?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    stdio::dup2_stdin(File::open("/dev/null")?)?;
    process::umask(Mode::from(0o077));
    process::chdir("/")?;
    sys::disown_children();
    let mut listener = Some(listener);
    while let Some(socket) = &listener {
        let (connection, _) = socket.accept()?;
        // If the fork fails the connection closes, and the agent reports that nothing started.
        let _ = sys::fork(|| {
            drop(listener.take());
            i32::from(answer(connection).is_err())
        });
    }
    Ok(())
}

/// The container runtime waits for its log pipes to close, and jobs outlive the container.
pub(crate) fn leave_pods_log() -> io::Result<()> {
    let null = File::options().write(true).open("/dev/null")?;
    Ok(stdio::dup2_stdout(&null).and(stdio::dup2_stderr(&null))?)
}

fn answer(mut connection: UnixStream) -> io::Result<()> {
    process::setsid()?;
    leave_pods_log()?;
    // The agent sends nothing more until it is answered, so the buffer holds just this line.
    let mut request = String::new();
    BufReader::new(&connection).read_line(&mut request)?;
    match serde_json::from_str(&request)? {
        Request::Supervise(task) => supervise(task, connection),
        Request::File(request) => {
            sys::die_after(FILE_SECONDS);
            connection.write_all(&line(&output::serve(&request)))
        }
    }
}
