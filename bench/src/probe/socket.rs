//! What two cores can do through a polled loopback socket, with no library in the way.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Result, bail, ensure};

use crate::cores::Bench;
use crate::memory::{buffers, on_a_page};

fn connected_pair() -> Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let pair = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &pair {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    Ok(pair)
}

/// Calls `step` with the bytes moved so far, until they are `len`.
fn transfer(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> Result<()> {
    let mut moved = 0;
    while moved < len {
        match step(moved) {
            Ok(0) => bail!("the socket closed"),
            Ok(bytes) => moved += bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn send(mut socket: &TcpStream, bytes: &[u8]) -> Result<()> {
    transfer(bytes.len(), |moved| socket.write(&bytes[moved..]))
}

fn receive(mut socket: &TcpStream, bytes: &mut [u8]) -> Result<()> {
    transfer(bytes.len(), |moved| socket.read(&mut bytes[moved..]))
}

/// Nanoseconds one way for a message of `bytes` that goes back and forth.
pub(crate) fn latency(bench: Bench, bytes: usize) -> Result<f64> {
    let ([near, far], (source, target, batch)) = (connected_pair()?, buffers(bytes)?);
    let echo = on_a_page(bytes);
    let batches = bench.together(
        |_| (0..batch).try_for_each(|_| send(&near, source).and_then(|()| receive(&near, target))),
        |_| (0..batch).try_for_each(|_| receive(&far, echo).and_then(|()| send(&far, echo))),
    )?;
    ensure!(source == target, "the message is damaged");
    Ok(batches.mean_ns(2 * batch))
}

/// Nanoseconds per message of `bytes` in a stream of them.
pub(crate) fn stream(bench: Bench, bytes: usize) -> Result<f64> {
    let ([near, far], (source, target, batch)) = (connected_pair()?, buffers(bytes)?);
    let batches = bench.together(
        |_| (0..batch).try_for_each(|_| send(&near, source)),
        |_| (0..batch).try_for_each(|_| receive(&far, target)),
    )?;
    ensure!(source == target, "the message is damaged");
    Ok(batches.mean_ns(batch))
}
