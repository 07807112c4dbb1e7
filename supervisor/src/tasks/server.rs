//! Serving one task. By now the process is the job's user's, and inside the job's cgroup.

use std::{
    ffi::OsString,
    io::{self, BufReader, Write},
    net::{SocketAddr, TcpStream},
    os::unix::process::CommandExt,
    process::{ChildStdin, Command, Stdio},
    sync::Mutex,
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};

use super::{ADDRESS_VARIABLE, Frame, Spawn, pump};
use crate::Program;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A caller's values for these describe its own node.
const OF_THE_NODE: &[&str] = &[
    "HOSTNAME",
    "TMPDIR",
    "CUDA_VISIBLE_DEVICES",
    "PBS_NODENUM",
    "PBS_NODEFILE",
    "PBS_TASK_NODEFILE",
    "PBS_GPUFILE",
    "KUBE_PBS_SOCKET",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    ADDRESS_VARIABLE,
];

/// The job's environment, with the way to this node's supervisor.
pub fn environment(
    program: &Program,
    address: SocketAddr,
) -> impl Iterator<Item = (&str, OsString)> {
    let own = program.variables().map(|(name, value)| (name, value.to_owned()));
    own.chain([(ADDRESS_VARIABLE, address.to_string().into())])
}

pub fn serve(mut stream: TcpStream, program: &Program, address: SocketAddr) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let task: Spawn = serde_json::from_slice(&Frame::Spawn.expect(&mut stream)?)?;
    stream.set_read_timeout(None)?;

    let (name, args) = task.words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let directories = task.directory.iter().chain([&program.start_directory]);
    let mut command = Command::new(name);
    command.args(args).current_dir(
        directories.map(|path| path.as_path()).find(|path| path.is_dir()).unwrap_or("/".as_ref()),
    );
    command
        .env_clear()
        .envs(environment(program, address))
        .envs(task.env.iter().filter(|(name, _)| !OF_THE_NODE.contains(&name.as_str())));
    let mut child = match command
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
    {
        Ok(child) => child,
        Err(error) => {
            Frame::Error.send(&mut stream, format!("{name}: {error}\n").as_bytes())?;
            return Frame::Exit.send(&mut stream, &[127]).and_then(|()| linger(stream));
        }
    };
    // The task gets the job's kill delay, and its last output still needs passing on.
    crate::sys::outlive_polite_signals();

    let (caller, group, stdin) =
        (BufReader::new(stream.try_clone()?), Pid::from_child(&child), child.stdin.take());
    let feeder = thread::spawn(move || feed(caller, stdin, group));
    let stream = Mutex::new(stream);
    let send = |kind: Frame, bytes: &[u8]| {
        kind.send(&mut *stream.lock().map_err(|_| io::ErrorKind::Other)?, bytes)
    };
    thread::scope(|scope| {
        child
            .stderr
            .take()
            .map(|stderr| scope.spawn(|| pump(stderr, |bytes| send(Frame::Error, bytes))));
        child.stdout.take().map(|stdout| pump(stdout, |bytes| send(Frame::Output, bytes)));
    });
    let status = child.wait()?;
    send(Frame::Exit, &[crate::shell_code(status)])?;
    // Closing with input unread would reset the connection, and could lose what was just sent.
    feeder.join().map_err(|_| io::ErrorKind::Other.into())
}

fn linger(mut stream: TcpStream) -> io::Result<()> {
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

/// Passes the caller's input on. A caller that goes away hangs up on the task, as with a terminal.
fn feed(mut caller: BufReader<TcpStream>, mut stdin: Option<ChildStdin>, group: Pid) {
    let mut payload = Vec::new();
    while Frame::receive(&mut caller, &mut payload).is_ok() {
        stdin.take_if(|stdin| payload.is_empty() || stdin.write_all(&payload).is_err());
    }
    // Once the task has been reaped its id means nothing, and what it left running stays with the job.
    let options = rustix::process::WaitIdOptions::EXITED
        | rustix::process::WaitIdOptions::NOHANG
        | rustix::process::WaitIdOptions::NOWAIT;
    if rustix::process::waitid(rustix::process::WaitId::Pid(group), options).is_ok() {
        let _ = kill_process_group(group, Signal::HUP);
    }
}
