//! `qsub -I`: this end of an interactive job's terminal.

use std::{
    io::{self, Read, Write},
    time::{Duration, Instant},
};

use pbs_protocol::{Cancel, Selector, TerminalCall};
use pbs_syntax::{ErrorCode, JobId, Refusal, TerminalRequest};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::{Failure, jobs, server::Server};

const POLL: Duration = Duration::from_millis(100);

/// Gives the terminal back as it was.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Returns the exit code of the job's shell or command.
pub async fn attach(server: &Server, id: JobId) -> Result<u8, Failure> {
    let mut leaving = Vec::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        leaving.push(signal(kind)?);
    }
    let is_left =
        futures::future::select_all(leaving.iter_mut().map(|signal| Box::pin(signal.recv())));
    let failure = tokio::select! {
        result = session(server, id) => match result {
            // Nobody reads the output any more, as in `qsub -I -x yes | head`.
            Err(failure) if failure.0.is_empty() => failure,
            result => return result,
        },
        _ = is_left => ErrorCode::BadInput.because(format!("Job {id} is being deleted")).into(),
    };
    let cancel = Cancel { jobs: Some(vec![id]), ..Cancel::default() };
    server.call(async |server| server.cancel(cancel.clone()).await).await?;
    Err(failure)
}

async fn session(server: &Server, id: JobId) -> Result<u8, Failure> {
    writeln!(io::stdout(), "qsub: waiting for job {id} to start")?;
    let since = Instant::now();
    loop {
        let job = outlast(|| server.job(Selector::Id(id))).await?;
        if jobs::session(&job).is_some() {
            break;
        } else if jobs::is_finished(&job) {
            return Err(ErrorCode::BadInput
                .because(format!(
                    "job {id} did not start: {}",
                    job.status.comment.unwrap_or_default()
                ))
                .into());
        }
        tokio::time::sleep((since.elapsed() / 10).clamp(POLL / 5, 10 * POLL)).await;
    }
    writeln!(io::stdout(), "qsub: job {id} ready\n")?;
    let raw = RawMode::enter();
    tokio::select! {
        result = show_output(server, id) => result?,
        Err(failure) = send_input(server, id) => return Err(failure),
    }
    drop(raw);
    let code = outlast(|| crate::qsub::await_end(server, id)).await?;
    let _ = writeln!(io::stdout(), "\nqsub: job {id} completed");
    Ok(code)
}

/// Repeats an attempt for as long as an outage lasts, since the job waits that long too.
async fn outlast<T, F: Future<Output = Result<T, Refusal>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Refusal> {
    let since = Instant::now();
    loop {
        match attempt().await {
            Err(Refusal { code: ErrorCode::Unavailable | ErrorCode::Unreachable, .. }) => {}
            result => return result,
        }
        tokio::time::sleep((since.elapsed() / 10).clamp(POLL, 10 * POLL)).await;
    }
}

/// Repeats a request until the job's node answers it. Returns `None` once the job is over.
async fn exchange(
    server: &Server,
    job: JobId,
    request: TerminalRequest,
) -> Result<Option<Vec<u8>>, Refusal> {
    let attempt = || {
        let (rows, columns) =
            termios::tcgetwinsize(io::stdout()).map_or((24, 80), |size| (size.ws_row, size.ws_col));
        let call =
            TerminalCall { job, request: TerminalRequest { rows, columns, ..request.clone() } };
        async move { server.call(async |server| server.terminal(call.clone()).await).await.flatten() }
    };
    match outlast(attempt).await {
        Ok(chunk) => Ok(Some(chunk.bytes)),
        Err(Refusal { code: ErrorCode::BadState | ErrorCode::UnknownJob, .. }) => Ok(None),
        Err(refusal) => Err(refusal),
    }
}

async fn show_output(server: &Server, id: JobId) -> Result<(), Failure> {
    let mut offset = 0;
    while let Some(bytes) = exchange(
        server,
        id,
        TerminalRequest { output_offset: Some(offset), ..TerminalRequest::default() },
    )
    .await?
    {
        offset += bytes.len() as u64;
        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?;
    }
    Ok(())
}

/// Sends keys, and an empty request whenever the window changes.
async fn send_input(server: &Server, id: JobId) -> Result<(), Failure> {
    let (sender, mut keys) = mpsc::channel(4);
    // A thread, since a read of the terminal cannot be called off.
    std::thread::spawn(move || {
        let mut chunk = [0; 2048];
        while let Ok(length @ 1..) = io::stdin().read(&mut chunk)
            && sender.blocking_send(chunk[..length].to_vec()).is_ok()
        {}
        // Ctrl-D, which is how a terminal says that its input has ended.
        sender.blocking_send(vec![4])
    });
    let (mut resized, mut input_offset) = (signal(SignalKind::window_change())?, 0);
    loop {
        let input = tokio::select! {
            Some(input) = keys.recv() => input,
            _ = resized.recv() => Vec::new(),
        };
        let length = input.len() as u64;
        exchange(server, id, TerminalRequest { input_offset, input, ..TerminalRequest::default() })
            .await?;
        input_offset += length;
    }
}
