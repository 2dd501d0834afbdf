//! The channel between a test and its child: values, in order, with a deadline on every wait.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_core::Serialize;
use serde_core::de::DeserializeOwned;

use crate::{patience, until};

/// What can cross between processes: numbers, strings, vectors, tuples, anything serde can derive.
pub trait Value: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Value for T {}

/// One end of a connection between a process and its child.
///
/// The `_while` methods keep calling a closure as they wait, typically a worker's `progress`.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
}

const BARRIER: &str = "barrier";

impl Channel {
    pub(crate) fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(patience())).expect("the timeout is not zero");
        stream.set_write_timeout(Some(patience())).expect("the timeout is not zero");
        Self { stream }
    }

    /// Sends a value. This waits only if some hundred kilobytes are already unread.
    #[track_caller]
    pub fn send<T: Serialize + ?Sized>(&mut self, value: &T) {
        self.send_frame(&rmp_serde::to_vec(value).expect("the value can be serialised"));
    }

    /// Sleeps until the next value arrives.
    #[track_caller]
    pub fn recv<T: Value>(&mut self) -> T {
        self.recv_or_end().expect("the other process ended; its output is above")
    }

    /// Like [`recv`](Self::recv), or `None` once the other side has ended and all is read.
    #[track_caller]
    pub fn recv_or_end<T: Value>(&mut self) -> Option<T> {
        let frame = self.recv_frame()?;
        match rmp_serde::from_slice(&frame) {
            Ok(value) => Some(value),
            Err(error) => panic!(
                "{:?} is no {}: {error}",
                String::from_utf8_lossy(&frame),
                std::any::type_name::<T>()
            ),
        }
    }

    /// Calls `idle` until the next value arrives.
    #[track_caller]
    pub fn recv_while<T: Value>(&mut self, mut idle: impl FnMut()) -> T {
        until("a word from the other process", || {
            idle();
            self.is_ready()
        });
        self.recv()
    }

    /// Whether [`recv`](Self::recv) would not wait: a value is there, or the other side has ended.
    pub fn is_ready(&self) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// Sends our value and returns the other side's.
    #[track_caller]
    pub fn exchange<T: Value>(&mut self, value: &T) -> T {
        self.send(value);
        self.recv()
    }

    /// Sleeps until the other side has reached its barrier too.
    #[track_caller]
    pub fn barrier(&mut self) {
        self.send(BARRIER);
        assert_eq!(self.recv::<String>(), BARRIER);
    }

    /// Calls `idle` until the other side has reached its barrier too.
    #[track_caller]
    pub fn barrier_while(&mut self, idle: impl FnMut()) {
        self.send(BARRIER);
        assert_eq!(self.recv_while::<String>(idle), BARRIER);
    }

    #[track_caller]
    pub(crate) fn send_frame(&mut self, bytes: &[u8]) {
        let frame = [&bytes.len().to_ne_bytes(), bytes].concat();
        self.stream.write_all(&frame).expect("the other process has ended, or does not read");
    }

    /// The next frame, or `None` once the other side has ended.
    #[track_caller]
    pub(crate) fn recv_frame(&mut self) -> Option<Vec<u8>> {
        let mut len = [0; size_of::<usize>()];
        let frame = self.stream.read_exact(&mut len).and_then(|()| {
            let mut frame = vec![0; usize::from_ne_bytes(len)];
            self.stream.read_exact(&mut frame).map(|()| frame)
        });
        let timed_out = frame.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        assert!(!timed_out, "no word from the other process for {:?}", patience());
        frame.ok()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
