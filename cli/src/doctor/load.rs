//! The loads of a burn-in, as they run on a node. Each also checks that its results are right.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    hint::black_box,
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use pbs_supervisor::{
    at,
    tasks::{ADDRESS_VARIABLE, Spawn, client::Allocation},
};
use rustix::fs::{Advice, fadvise};

use super::probe::Probe;

/// By name and unit. All are rates, so higher is always better.
pub type Rates = BTreeMap<String, f64>;

const SIDE: usize = 96;
const BLOCK: usize = 1 << 20;
const BLOCKS_IN_FILE: u64 = 64;

fn wrong(what: &str) -> io::Error {
    io::Error::other(format!("{what}; suspect the hardware"))
}

/// Rounds of `work` a second. There is at least one.
fn rate(length: Duration, mut work: impl FnMut() -> io::Result<()>) -> io::Result<f64> {
    let (since, mut rounds) = (Instant::now(), 0.0);
    while rounds == 0.0 || since.elapsed() < length {
        work()?;
        rounds += 1.0;
    }
    Ok(rounds / since.elapsed().as_secs_f64())
}

/// Bytes that no file system or link can compress.
fn noise() -> io::Result<Vec<u8>> {
    let mut block = vec![0; BLOCK];
    File::open("/dev/urandom")?.read_exact(&mut block)?;
    Ok(block)
}

fn square(matrix: &[f64]) -> Vec<f64> {
    let mut product = vec![0.0; matrix.len()];
    for (sums, row) in product.chunks_mut(SIDE).zip(matrix.chunks(SIDE)) {
        for (factor, other) in row.iter().zip(matrix.chunks(SIDE)) {
            sums.iter_mut().zip(other).for_each(|(sum, value)| *sum += factor * value);
        }
    }
    product
}

/// Multiplies matrices on every CPU of the job. The slowest counts, as it would in an MPI job.
pub fn cpu(length: Duration) -> io::Result<Rates> {
    let matrix: Vec<_> = (0..SIDE * SIDE).map(|place| (place as f64).sin()).collect();
    let expected = square(&matrix);
    let multiply = || match square(black_box(&matrix)) == expected {
        true => Ok(()),
        false => Err(wrong("a product of matrices came out differently the second time")),
    };
    let count = thread::available_parallelism()?.get();
    let slowest = thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(|| rate(length, multiply))).collect();
        threads.into_iter().try_fold(f64::MAX, |slowest, thread| {
            Ok::<_, io::Error>(slowest.min(thread.join().map_err(|_| wrong("a thread died"))??))
        })
    })?;
    Ok([("MFLOP/s of the slowest CPU".into(), slowest * 2.0 * SIDE.pow(3) as f64 / 1e6)].into())
}

/// Sends each message back. A message is its length and its bytes.
pub fn echo(address: SocketAddr) -> io::Result<()> {
    let (mut stream, mut message) = (TcpStream::connect(address)?, vec![0; BLOCK]);
    stream.set_nodelay(true)?;
    loop {
        let mut length = [0; 4];
        match stream.read_exact(&mut length) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            result => result?,
        }
        let message = &mut message[..BLOCK.min(u32::from_be_bytes(length) as usize)];
        stream.read_exact(message)?;
        stream.write_all(message)?;
    }
}

fn ping(mut stream: TcpStream, length: Duration) -> io::Result<Rates> {
    stream.set_nodelay(true)?;
    let block = noise()?;
    let mut round_trips = |size: usize| {
        let message = [&(size as u32).to_be_bytes(), &block[..size]].concat();
        let mut answer = vec![0; size];
        rate(length / 2, || {
            stream.write_all(&message)?;
            stream.read_exact(&mut answer)?;
            (answer == block[..size]).then_some(()).ok_or_else(|| wrong("bytes came back changed"))
        })
    };
    let (small, large) = (round_trips(8)?, round_trips(BLOCK)?);
    Ok([("TCP round trips/s".into(), small), ("TCP MiB/s".into(), 2.0 * large)].into())
}

pub fn link(length: Duration) -> io::Result<Rates> {
    let job = Allocation::own()?;
    let own = env::var(ADDRESS_VARIABLE).ok().and_then(|text| text.parse::<SocketAddr>().ok());
    let (own, peer) = own.zip(job.slots.last()).ok_or(io::Error::other("the job has no peer"))?;
    let listener = TcpListener::bind((own.ip(), 0))?;
    let task = Spawn { words: Probe::Echo(listener.local_addr()?).command(), ..Spawn::default() };
    // It is not waited for if the peer fails, and so never connects.
    let measuring = thread::spawn(move || ping(listener.accept()?.0, length));
    match job.run(peer, &task, false)? {
        0 => measuring.join().map_err(|_| wrong("a thread died"))?,
        _ => Err(io::Error::other(format!("{peer} could not connect, or broke off"))),
    }
}

/// Mebibytes a second, written and read.
fn write_and_read(file: &File, length: Duration) -> io::Result<(f64, f64)> {
    let (block, mut back) = (noise()?, vec![0; BLOCK]);
    let offsets = || (0..BLOCKS_IN_FILE).map(|number| number * BLOCK as u64);
    let written = rate(length / 2, || {
        offsets().try_for_each(|offset| file.write_all_at(&block, offset))?;
        file.sync_data()
    })?;
    let read = rate(length / 2, || {
        fadvise(file, 0, None, Advice::DontNeed)?;
        offsets().try_for_each(|offset| {
            file.read_exact_at(&mut back, offset)?;
            (back == block).then_some(()).ok_or_else(|| wrong("bytes were read back changed"))
        })
    })?;
    Ok((written * BLOCKS_IN_FILE as f64, read * BLOCKS_IN_FILE as f64))
}

/// Leaves out the shared directories that the job's user may not write in.
pub fn storage(shared: &[PathBuf], length: Duration) -> io::Result<Rates> {
    let (scratch, mut rates) = (env::temp_dir(), Rates::new());
    let places = shared.iter().map(|path| (path.as_path(), path.as_path()));
    for (directory, name) in places.chain([(scratch.as_path(), Path::new("$TMPDIR"))]) {
        let path = directory.join(format!(".kube-pbs-doctor-{}", uuid::Uuid::new_v4()));
        let is_barred =
            |kind| matches!(kind, ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem);
        let file = match File::create_new(&path) {
            Err(error) if directory != scratch && is_barred(error.kind()) => continue,
            file => at(&path, file)?,
        };
        // With no name, the file goes when the job does, however that ends.
        at(&path, fs::remove_file(&path))?;
        let (written, read) = at(directory, write_and_read(&file, length))?;
        rates.insert(format!("MiB/s written in {}", name.display()), written);
        rates.insert(format!("MiB/s read in {}", name.display()), read);
    }
    Ok(rates)
}
