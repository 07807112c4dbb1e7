//! The terminal of an interactive job. This is the job's top process, and runs as its user.
//!
//! `qsub` sends keys and asks for output by offset, a request at a time. A request can therefore be
//! repeated, and the session outlasts a restart of anything in between.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    process::{Child, Command},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use pbs_syntax::TerminalRequest;
use rustix::{
    fs::{Mode, OFlags},
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};

use crate::{FileReply, line, shell_code, sys};

pub const SOCKET: &str = "terminal";
/// While `qsub` has a way to the job, the agent connects this often and says nothing. Silence is
/// counted in these beats, so that an outage or a suspension does not pass for it.
pub const BEAT: Duration = Duration::from_secs(10);
/// A job whose `qsub` has been silent for this many beats is ended.
const ABANDONED_AFTER: u32 = 30;
const LONG_POLL: Duration = Duration::from_secs(5);
/// The shell is held up when this much has not been fetched.
const BACKLOG: usize = 256 << 10;
const TICK: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Session {
    /// Output that `qsub` has not confirmed, which starts at `confirmed`.
    output: Vec<u8>,
    confirmed: u64,
    input_taken: u64,
    has_had_request: bool,
    silent_beats: u32,
}

struct Terminal {
    master: File,
    session: Mutex<Session>,
    changed: Condvar,
}

/// Runs `shell` on a new terminal on which `typed` comes first, and returns its exit code.
pub(crate) fn hold(listener: UnixListener, mut shell: Command, typed: &str) -> io::Result<i32> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&master)?;
    let slave = rustix::fs::open(
        pty::ptsname(&master, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    rustix::io::write(&master, typed.as_bytes())?;
    let terminal = Arc::new(Terminal::new(master.into()));
    let (reader, server) = (terminal.clone(), terminal.clone());
    thread::spawn(move || reader.collect_output());
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let server = server.clone();
            thread::spawn(move || server.answer(connection));
        }
    });

    let mut child = None::<Child>;
    let status = loop {
        if terminal.is_abandoned() {
            return Ok(ABANDONED);
        }
        let has_had_request = terminal.session().has_had_request;
        match &mut child {
            // Started only now, when the window's size is known.
            None if has_had_request => {
                shell
                    .stdin(slave.try_clone()?)
                    .stdout(slave.try_clone()?)
                    .stderr(slave.try_clone()?);
                child = Some(sys::lead_terminal(&mut shell).spawn()?);
            }
            None => thread::sleep(TICK),
            Some(child) => match child.try_wait()? {
                Some(status) => break status,
                None => thread::sleep(5 * TICK),
            },
        }
    };
    let ended = Instant::now();
    while (ended.elapsed() < 2 * TICK || !terminal.session().output.is_empty())
        && ended.elapsed() < 6 * LONG_POLL
    {
        thread::sleep(TICK);
    }
    Ok(shell_code(status).into())
}

/// As if the shell had died of SIGHUP.
const ABANDONED: i32 = 128 + libc::SIGHUP;

impl Terminal {
    fn new(master: File) -> Self {
        Self { master, session: Mutex::default(), changed: Condvar::new() }
    }

    fn is_abandoned(&self) -> bool {
        self.session().silent_beats >= ABANDONED_AFTER
    }

    fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn collect_output(&self) {
        let mut chunk = [0; 8192];
        while let Ok(length @ 1..) = (&self.master).read(&mut chunk) {
            let room =
                self.changed.wait_while(self.session(), |session| session.output.len() > BACKLOG);
            room.unwrap_or_else(PoisonError::into_inner).output.extend(&chunk[..length]);
            self.changed.notify_all();
        }
    }

    fn answer(&self, mut connection: UnixStream) -> io::Result<()> {
        let mut request = String::new();
        if BufReader::new(&connection).read_line(&mut request)? == 0 {
            self.session().silent_beats += 1;
            return Ok(());
        }
        let TerminalRequest { rows, columns, input_offset, input, output_offset } =
            serde_json::from_str(&request)?;
        tcsetwinsize(
            &self.master,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )?;

        let mut session = self.session();
        session.has_had_request = true;
        session.silent_beats = 0;
        let fresh = input
            .get(session.input_taken.saturating_sub(input_offset) as usize..)
            .unwrap_or_default();
        session.input_taken =
            session.input_taken.max(input_offset.saturating_add(input.len() as u64));
        let mut bytes = Vec::new();
        if let Some(offset) = output_offset {
            let done =
                (offset.saturating_sub(session.confirmed) as usize).min(session.output.len());
            session.output.drain(..done);
            session.confirmed += done as u64;
            self.changed.notify_all();
            let waited = self
                .changed
                .wait_timeout_while(session, LONG_POLL, |session| session.output.is_empty());
            bytes.clone_from(&waited.unwrap_or_else(PoisonError::into_inner).0.output);
        } else {
            drop(session);
        }
        (&self.master).write_all(fresh)?;
        connection.write_all(&line(&FileReply::Bytes(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_beats_without_a_request_abandon_a_terminal() {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        let terminal = Terminal::new(master.into());
        let call = |said: &[u8]| {
            let (mut agent, holder) = UnixStream::pair().unwrap();
            agent.write_all(said).unwrap();
            agent.shutdown(std::net::Shutdown::Write).unwrap();
            terminal.answer(holder).unwrap();
        };
        (1..ABANDONED_AFTER).for_each(|_| call(b""));
        call(&line(&TerminalRequest::default()));
        (1..ABANDONED_AFTER).for_each(|_| call(b""));
        assert!(!terminal.is_abandoned());
        call(b"");
        assert!(terminal.is_abandoned());
    }
}
