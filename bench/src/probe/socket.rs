//! What two cores can do through a polled loopback socket, with no library in the way.

use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Result, ensure};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpCongestion;

use crate::cores::Bench;
use crate::memory::{buffers, on_a_page};

fn connected_pair() -> Result<[Polled; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let pair = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &pair {
        socket.set_nodelay(true)?;
        // The cheapest congestion control, which rucx also picks on loopback where it may.
        let _ = setsockopt(socket, TcpCongestion, &"reno".into());
        socket.set_nonblocking(true)?;
    }
    Ok(pair.map(Polled))
}

/// A socket on which a call is repeated until it does something.
struct Polled(TcpStream);

fn polling<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
}

impl Read for Polled {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        polling(|| self.0.read(bytes))
    }
}

impl Write for Polled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        polling(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Nanoseconds one way for a message of `bytes` that goes back and forth.
pub(crate) fn latency(bench: Bench, bytes: usize) -> Result<f64> {
    let ([mut near, mut far], (source, target, batch)) = (connected_pair()?, buffers(bytes)?);
    let echo = on_a_page(bytes);
    let batches = bench.together(
        |_| {
            Ok((0..batch)
                .try_for_each(|_| near.write_all(source).and_then(|()| near.read_exact(target)))?)
        },
        |_| {
            Ok((0..batch)
                .try_for_each(|_| far.read_exact(echo).and_then(|()| far.write_all(echo)))?)
        },
    )?;
    ensure!(source == target, "the message is damaged");
    Ok(batches.mean_ns(2 * batch))
}

/// Nanoseconds per message of `bytes` in a stream of them. Small ones share their system calls.
pub(crate) fn stream(bench: Bench, bytes: usize) -> Result<f64> {
    const GATHERED: usize = 64 << 10;
    let ([near, far], (source, target, batch)) = (connected_pair()?, buffers(bytes)?);
    let mut near = BufWriter::with_capacity(GATHERED, near);
    let mut far = BufReader::with_capacity(GATHERED, far);
    let batch = batch.max((GATHERED / bytes) as u64);
    let batches = bench.together(
        |_| Ok((0..batch).try_for_each(|_| near.write_all(source)).and_then(|()| near.flush())?),
        |_| Ok((0..batch).try_for_each(|_| far.read_exact(target))?),
    )?;
    ensure!(source == target, "the message is damaged");
    Ok(batches.mean_ns(batch))
}
