//! The network of a plain sandbox with several operators. It does the Service's part, and can be cut.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use uuid::Uuid;

/// Passes each connection on to one of `targets` at random, dead or alive, as kube-proxy does.
/// While the file `cut` exists nothing gets through, and nobody is told.
pub fn relay(at: (IpAddr, u16), targets: Vec<SocketAddr>, cut: PathBuf) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind(at)?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let target = targets[usize::from(Uuid::new_v4().as_bytes()[0]) % targets.len()];
            let cut = cut.clone();
            thread::spawn(move || {
                await_mended(&cut);
                let callee = TcpStream::connect(target)?;
                thread::scope(|scope| {
                    scope.spawn(|| carry(&caller, &callee, &cut));
                    carry(&callee, &caller, &cut);
                });
                io::Result::Ok(())
            });
        }
    });
    Ok(address)
}

fn await_mended(cut: &Path) {
    while cut.exists() {
        thread::sleep(Duration::from_millis(50));
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, cut: &Path) {
    let _ = to.set_nodelay(true);
    let mut buffer = [0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).unwrap_or(0);
        await_mended(cut);
        if length == 0 || to.write_all(&buffer[..length]).is_err() {
            let _ = to.shutdown(Shutdown::Both);
            return;
        }
    }
}
