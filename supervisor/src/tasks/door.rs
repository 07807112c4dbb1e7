//! Where callers prove that they are the job's. Until they have, they cost it no process or memory.

use std::{
    collections::VecDeque,
    io::{self, Read},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, BorrowedFd},
};

use rustix::rand::{GetRandomFlags, getrandom};

use super::{Frame, proof};

/// Beyond this the oldest is dropped. The job's own callers answer at once.
const MOST_UNPROVEN: usize = 512;
const ACCEPTS_AT_A_TIME: usize = 64;

pub struct Door<'a> {
    listener: TcpListener,
    pub address: SocketAddr,
    secret: &'a str,
    callers: VecDeque<Caller>,
}

struct Caller {
    stream: TcpStream,
    expected: Vec<u8>,
    said: Vec<u8>,
}

impl<'a> Door<'a> {
    pub fn open(host: IpAddr, secret: &'a str) -> io::Result<Self> {
        let listener = TcpListener::bind((host, 0))?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener, secret, callers: VecDeque::new() })
    }

    /// What to wait on before calling [`Door::admit`].
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.callers.iter().map(|caller| caller.stream.as_fd()).chain([self.listener.as_fd()])
    }

    /// The callers who have proved themselves by now. It never blocks.
    pub fn admit(&mut self) -> Vec<TcpStream> {
        let mut proven = Vec::new();
        for mut caller in std::mem::take(&mut self.callers) {
            let missing = (caller.expected.len() - caller.said.len()) as u64;
            match (&caller.stream).take(missing).read_to_end(&mut caller.said) {
                Ok(_) if caller.said == caller.expected => proven.push(caller.stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.callers.push_back(caller)
                }
                Ok(_) | Err(_) => {}
            }
        }
        for stream in self.listener.incoming().take(ACCEPTS_AT_A_TIME).map_while(Result::ok) {
            self.callers.extend(self.challenge(stream));
        }
        self.callers.drain(..self.callers.len().saturating_sub(MOST_UNPROVEN));
        proven
    }

    fn challenge(&self, mut stream: TcpStream) -> io::Result<Caller> {
        let (mut challenge, mut expected) = ([0; 16], Vec::new());
        getrandom(&mut challenge, GetRandomFlags::empty())?;
        stream.set_nonblocking(true)?;
        Frame::Challenge.send(&mut stream, &challenge)?;
        Frame::Proof.send(&mut expected, &proof(self.secret, self.address, &challenge))?;
        Ok(Caller { stream, expected, said: Vec::new() })
    }
}
