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
};

use rustix::{fs::Mode, process, stdio};

use crate::{Request, line, output, supervise::supervise, sys};

/// Serves the listening socket that is this process's standard input.
pub fn serve() -> io::Result<()> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    stdio::dup2_stdin(&null)?;
    process::umask(Mode::from(0o077));
    process::chdir("/")?;
    sys::disown_children();
    let mut listener = Some(listener);
    while let Some(socket) = &listener {
        let (connection, _) = socket.accept()?;
        // If the fork fails the connection closes, and the agent reports that nothing started.
        let _ = sys::fork(|| {
            drop(listener.take());
            i32::from(answer(connection, &null).is_err())
        });
    }
    Ok(())
}

fn answer(mut connection: UnixStream, null: &File) -> io::Result<()> {
    // Leave the agent's session and its log pipes, both of which end before the job does.
    process::setsid()?;
    stdio::dup2_stdout(null)?;
    stdio::dup2_stderr(null)?;
    // The agent sends nothing more until it is answered, so the buffer holds just this line.
    let mut request = String::new();
    BufReader::new(&connection).read_line(&mut request)?;
    match serde_json::from_str(&request)? {
        Request::Supervise(task) => supervise(task, connection),
        Request::Read { account, file, offset } => {
            connection.write_all(&line(&output::read(&account, &file, offset)))
        }
    }
}
