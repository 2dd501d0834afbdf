//! Frames on a non-blocking stream socket. Memory grows with the bytes that came, never with a
//! length that the peer claims.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{MsgFlags, recv, sendmsg};

use super::{MESSAGE_OVERHEAD, socket};
use crate::fork::CloseOnFork;
use crate::wire::Reader;
use crate::{Deadline, Error, Result, Status};

/// Kind, rank, tag and the length of the body.
const HEADER: usize = 1 + 4 + 8 + 4;
const READ_SIZE: usize = 16 << 10;
/// Fewer bytes than this never fill a peer's receive window.
const WITHIN_WINDOW: usize = 32 << 10;
const FRAMES_PER_WRITE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// The root's first frame.
    Challenge = 0xb0,
    /// A rank's first frame.
    Hello,
    Welcome,
    /// The root ends the connection. The tag is a status and the body its cause.
    Refusal,
    /// For one rank. The rank is the receiver on the way to the root, and then the sender.
    Message,
    /// A rank's part of a collective, for all ranks.
    Part,
    /// The root's answer to a message, a part or a goodbye. The tag is a status.
    Receipt,
    Goodbye,
    /// The rank has gone. The tag says whether it said goodbye.
    Gone,
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        let all = [Challenge, Hello, Welcome, Refusal, Message, Part, Receipt, Goodbye, Gone];
        all.into_iter().find(|&kind| kind as u8 == byte)
    }
}

pub(super) struct Frame {
    pub(super) kind: Kind,
    pub(super) rank: u32,
    pub(super) tag: u64,
    pub(super) body: Vec<u8>,
}

/// A frame's bytes, shared by all channels that it is queued on.
pub(super) type Encoded = Arc<[u8]>;

impl Frame {
    pub(super) fn encode(kind: Kind, rank: u32, tag: u64, body: &[u8]) -> Encoded {
        let len = body.len() as u32;
        let fields =
            [&[kind as u8][..], &rank.to_le_bytes(), &tag.to_le_bytes(), &len.to_le_bytes()];
        [&fields.concat(), body].concat().into()
    }

    pub(super) fn encode_receipt(status: Status) -> Encoded {
        Self::encode(Kind::Receipt, 0, status.code() as u64, &[])
    }

    pub(super) fn encode_refusal(error: &Error) -> Encoded {
        Self::encode(Kind::Refusal, 0, error.status().code() as u64, error.cause().as_bytes())
    }

    pub(super) fn status(&self) -> Status {
        Status::from_code(self.tag as i8).unwrap_or(Status::IoError)
    }

    pub(super) fn refusal(&self) -> Error {
        let status = Some(self.status()).filter(|status| status.is_error());
        let cause = format!("the root refused: {}", crate::wire::printable(&self.body));
        Error::new(status.unwrap_or(Status::IoError), cause)
    }
}

pub(super) fn protocol_error() -> Error {
    Error::new(Status::IoError, "the other side does not speak rucx's bootstrap protocol")
}

/// The frame that `input` starts with and its length, once all of it is there.
fn parse(input: &[u8], longest: usize) -> Result<Option<(Frame, usize)>> {
    let Some(&first) = input.first() else { return Ok(None) };
    let kind = Kind::from_byte(first).ok_or_else(protocol_error)?;
    if input.len() < HEADER {
        return Ok(None);
    }
    let mut reader = Reader::new(&input[1..], "bootstrap frame");
    let (rank, tag, len) = (reader.u32()?, reader.u64()?, reader.u32()? as usize);
    if len > longest {
        return Err(protocol_error());
    }
    let body = reader.rest().get(..len);
    Ok(body.map(|body| (Frame { kind, rank, tag, body: body.to_vec() }, HEADER + len)))
}

/// Frames that wait for a socket, which need not exist yet.
#[derive(Default)]
pub(super) struct Outbox {
    frames: VecDeque<Encoded>,
    /// How much of the first frame has been written.
    written: usize,
    cost: usize,
}

impl Outbox {
    pub(super) fn push(&mut self, frame: Encoded) {
        self.cost += frame.len() + MESSAGE_OVERHEAD;
        self.frames.push_back(frame);
    }

    /// The memory that the frames take.
    pub(super) fn cost(&self) -> usize {
        self.cost
    }

    fn advance(&mut self, bytes: usize) {
        self.written += bytes;
        while let Some(frame) = self.frames.pop_front_if(|frame| frame.len() <= self.written) {
            self.written -= frame.len();
            self.cost -= frame.len() + MESSAGE_OVERHEAD;
        }
    }
}

pub(super) struct Channel {
    socket: CloseOnFork<OwnedFd>,
    input: Vec<u8>,
    parsed: usize,
    /// The bytes written since the peer last sent a frame, and so showed that it reads.
    unanswered: usize,
    pub(super) outbox: Outbox,
}

impl Channel {
    pub(super) fn new(socket: OwnedFd) -> Self {
        let socket = CloseOnFork::new(socket);
        Self { socket, input: Vec::new(), parsed: 0, unanswered: 0, outbox: Outbox::default() }
    }

    pub(super) fn queue(&mut self, frame: Encoded) {
        self.outbox.push(frame);
    }

    pub(super) fn queue_all(&mut self, waiting: Outbox) {
        waiting.frames.into_iter().for_each(|frame| self.queue(frame));
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.outbox.frames.is_empty()
    }

    pub(super) fn interest(&self) -> PollFd<'_> {
        let write = if self.is_flushed() { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(self.socket.as_fd(), PollFlags::POLLIN | write)
    }

    /// Writes what the socket takes. A broken one is left for `receive` to report, after the
    /// frames that came before it broke.
    pub(super) fn flush(&mut self) {
        while !self.is_flushed() {
            let frames = self.outbox.frames.iter().take(FRAMES_PER_WRITE);
            let mut slices: Vec<_> = frames.map(|frame| IoSlice::new(frame)).collect();
            slices[0].advance(self.outbox.written);
            let flags = MsgFlags::MSG_NOSIGNAL;
            match sendmsg::<()>(self.socket.as_raw_fd(), &slices, &[], flags, None) {
                Ok(bytes) => {
                    self.outbox.advance(bytes);
                    self.unanswered += bytes;
                    if self.unanswered > WITHIN_WINDOW {
                        socket::tolerate_slow_reader(&self.socket);
                    }
                }
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return,
                Err(_) => self.outbox = Outbox::default(),
            }
        }
    }

    /// The next frame, whose body may have `longest` bytes, if it has come.
    pub(super) fn receive(&mut self, longest: usize) -> Result<Option<Frame>> {
        loop {
            if let Some((frame, len)) = parse(&self.input[self.parsed..], longest)? {
                self.parsed += len;
                self.unanswered = 0;
                return Ok(Some(frame));
            }
            if self.parsed > 0 {
                self.input = self.input.split_off(std::mem::take(&mut self.parsed));
            }
            let mut chunk = [0; READ_SIZE];
            match recv(self.socket.as_raw_fd(), &mut chunk, MsgFlags::empty()) {
                Ok(0) => return Err(Error::new(Status::ConnectionReset, "the connection closed")),
                Ok(len) => self.input.extend(&chunk[..len]),
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return Ok(None),
                Err(errno) => return Err(Error::os("reach it", errno)),
            }
        }
    }

    /// Writes what is queued and waits for the next frame.
    pub(super) fn exchange(&mut self, longest: usize, deadline: Deadline) -> Result<Frame> {
        loop {
            self.flush();
            if let Some(frame) = self.receive(longest)? {
                return Ok(frame);
            }
            if deadline.has_passed() {
                return Err(Error::new(Status::TimedOut, "no answer"));
            }
            socket::wait(&mut [self.interest()], deadline)?;
        }
    }
}
