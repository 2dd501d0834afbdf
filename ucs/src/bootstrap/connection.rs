//! The bootstrap's messages, and the connection between a rank and the root that carries them.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::MAX_MESSAGE;
use crate::net::{self, Channel, Encoded, Frame, Outbox, Watchdog};
use crate::wire::Reader;
use crate::{Deadline, Error, Result, Status};

/// Kind, rank and tag. They follow the body, so that parsing does not move the body.
const TRAILER_BYTES: usize = 1 + 4 + 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// A message for one rank. The rank field names the receiver on the way to the root, and the
    /// sender after it.
    Message,
    /// A rank's part of a collective, for all ranks.
    Part,
    /// The root's acknowledgement of a message, a part or a goodbye. The tag is a status.
    Ack,
    Goodbye,
    /// The rank has disconnected. The tag says whether it did so in good order.
    Gone,
}

pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) rank: u32,
    pub(super) tag: u64,
    pub(super) body: Vec<u8>,
}

impl Message {
    pub(super) fn encode(kind: Kind, rank: u32, tag: u64, body: &[u8]) -> Encoded {
        let parts = [body, &[kind as u8], &rank.to_le_bytes(), &tag.to_le_bytes()];
        Frame::encode(net::Kind::Control, &parts, 0)
    }

    pub(super) fn encode_ack(status: Status) -> Encoded {
        Self::encode(Kind::Ack, 0, status.code() as u64, &[])
    }

    fn parse(frame: Frame) -> Result<Self> {
        let mut body = frame.expect(net::Kind::Control)?.bytes;
        let trailer = body.split_off(body.len().saturating_sub(TRAILER_BYTES));
        let mut reader = Reader::new(&trailer, "bootstrap's message");
        let kinds = [Kind::Message, Kind::Part, Kind::Ack, Kind::Goodbye, Kind::Gone];
        let kind = *kinds.get(usize::from(reader.u8()?)).ok_or_else(protocol_error)?;
        Ok(Self { kind, rank: reader.u32()?, tag: reader.u64()?, body })
    }

    pub(super) fn status(&self) -> Status {
        Status::from_code(self.tag as i8).unwrap_or(Status::IoError)
    }
}

pub(super) fn protocol_error() -> Error {
    Error::new(Status::IoError, "the other side broke the bootstrap's protocol")
}

pub(super) struct Connection {
    channel: Channel,
    /// Only a TCP connection has one.
    watchdog: Option<Watchdog>,
    /// The error of a failed write, or of the watchdog. It is reported after the messages that
    /// arrived before it.
    failure: Option<Error>,
}

impl Connection {
    pub(super) fn new(channel: Channel, watchdog: Option<Watchdog>) -> Self {
        Self { channel, watchdog, failure: None }
    }

    /// When [`receive`](Self::receive) must be called even if the socket is not ready.
    pub(super) fn due(&self) -> Option<Instant> {
        self.watchdog.as_ref()?.due()
    }

    pub(super) fn outbox(&mut self) -> &mut Outbox {
        &mut self.channel.outbox
    }

    pub(super) fn queue(&mut self, message: Encoded) {
        self.outbox().push(message);
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.channel.unsent_frames() == 0
    }

    pub(super) fn interest(&self) -> PollFd<'_> {
        let write = if self.is_flushed() { PollFlags::empty() } else { PollFlags::POLLOUT };
        PollFd::new(self.channel.socket().as_fd(), PollFlags::POLLIN | write)
    }

    /// Writes what the socket takes.
    pub(super) fn flush(&mut self) {
        match self.channel.flush() {
            Ok(0) => {}
            Ok(bytes) => {
                if let Some(watchdog) = &mut self.watchdog {
                    watchdog.note_write(self.channel.socket(), bytes);
                }
            }
            Err(error) => drop(self.failure.get_or_insert(error)),
        }
    }

    /// The next message, if it has come.
    pub(super) fn receive(&mut self) -> Result<Option<Message>> {
        if let Some(watchdog) = &mut self.watchdog
            && watchdog.due().is_some_and(|due| due <= Instant::now())
            && let Err(error) = watchdog.check(self.channel.socket(), Duration::MAX)
        {
            self.channel.reset_on_close();
            self.failure.get_or_insert(error);
        }
        match self.channel.try_receive(MAX_MESSAGE + TRAILER_BYTES) {
            Ok(Some(frame)) => Message::parse(frame).map(Some),
            outcome => self.failure.clone().or(outcome.err()).map_or(Ok(None), Err),
        }
    }
}

/// Sleeps until one of `sockets` is ready, a signal comes, or `deadline` or `due` passes, and says
/// which are ready.
pub(super) fn wait(
    sockets: &mut [PollFd<'_>],
    deadline: Deadline,
    due: Option<Instant>,
) -> Result<Vec<bool>> {
    let until_due = due.map(|due| due.saturating_duration_since(Instant::now()));
    let left = deadline.remaining().into_iter().chain(until_due).min();
    match ppoll(sockets, left.map(Into::into), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(sockets.iter().map(|s| s.any() != Some(false)).collect()),
        Err(errno) => Err(Error::os("wait for the bootstrap's sockets", errno)),
    }
}
