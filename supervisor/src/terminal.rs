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
/// A job whose `qsub` has been silent for this long is ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(300);
const LONG_POLL: Duration = Duration::from_secs(5);
/// The shell is held up when this much has not been fetched.
const BACKLOG: usize = 256 << 10;
const TICK: Duration = Duration::from_millis(20);

struct Session {
    /// Output that `qsub` has not confirmed, which starts at `confirmed`.
    output: Vec<u8>,
    confirmed: u64,
    input_taken: u64,
    last_request: Option<Instant>,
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
    let session = Mutex::new(Session {
        output: Vec::new(),
        confirmed: 0,
        input_taken: 0,
        last_request: None,
    });
    let terminal = Arc::new(Terminal { master: master.into(), session, changed: Condvar::new() });
    let (reader, server) = (terminal.clone(), terminal.clone());
    thread::spawn(move || reader.collect_output());
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let server = server.clone();
            thread::spawn(move || server.answer(connection));
        }
    });

    let (mut since, mut last_look, mut child) = (Instant::now(), Instant::now(), None::<Child>);
    let status = loop {
        // While the job was suspended, nobody was here to hear from `qsub`.
        if std::mem::replace(&mut last_look, Instant::now()).elapsed() > LONG_POLL {
            since = last_look;
        }
        let last_request = terminal.session().last_request;
        if last_look.saturating_duration_since(last_request.unwrap_or(since).max(since))
            > ABANDONED_AFTER
        {
            return Ok(ABANDONED);
        }
        match &mut child {
            // Started only now, when the window's size is known.
            None if last_request.is_some() => {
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
        BufReader::new(&connection).read_line(&mut request)?;
        let TerminalRequest { rows, columns, input_offset, input, output_offset } =
            serde_json::from_str(&request)?;
        tcsetwinsize(
            &self.master,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )?;

        let mut session = self.session();
        session.last_request = Some(Instant::now());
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
