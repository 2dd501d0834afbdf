//! Frames on a control socket.
//!
//! Each frame starts with the magic number and the version, which are checked as their bytes come
//! in. Nothing past a frame's end is read, so a socket can change hands between two frames.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{Error, Interest, Result, Status};

use super::task::Io;
use super::{MAX_PACKET_BYTES, MAX_PACKET_FDS, Packet, sys};

const MAGIC: &[u8; 4] = b"rucx";
const VERSION: u8 = 1;
/// Magic, version, kind, number of descriptors, and the 16-bit length of the body.
const HEADER_BYTES: usize = 9;
/// A packet, and the handshake's own fields in front of it.
pub(super) const MAX_BODY_BYTES: usize = MAX_PACKET_BYTES + 512;
const MAX_CAUSE_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The dialler's nonce.
    Hello,
    /// The acceptor's nonce and proof.
    Challenge,
    /// The dialler's proof, and what it wants.
    Request,
    Answer,
    /// The sender gives up: a status and a cause.
    Refusal,
    /// The request crossed another for the same connection. Dial again unless that one succeeds.
    Crossed,
    /// Opens a data socket: the ticket of its control connection.
    Attach,
    Attached,
    Control,
    Goodbye,
    /// The dialler has acted on the answer.
    Confirm,
}

impl Kind {
    fn from_code(code: u8) -> Option<Self> {
        use Kind::*;
        [
            Hello, Challenge, Request, Answer, Refusal, Crossed, Attach, Attached, Control,
            Goodbye, Confirm,
        ]
        .into_iter()
        .find(|&kind| kind as u8 == code)
    }
}

pub(super) struct Frame {
    pub(super) kind: Kind,
    packet: Packet,
    lost_fds: bool,
}

impl Frame {
    /// The contents, if the frame is of this kind. A refusal gives the peer's error.
    pub(super) fn expect(self, kind: Kind) -> Result<Packet> {
        if self.kind != kind {
            return Err(self.into_error());
        }
        self.open().map_err(|(_, error)| error)
    }

    /// The contents, or the bytes alone if descriptors were lost.
    pub(super) fn open(self) -> Result<Packet, (Vec<u8>, Error)> {
        if self.lost_fds {
            return Err((self.packet.bytes, Error::os("receive a descriptor", Errno::EMFILE)));
        }
        Ok(self.packet)
    }

    /// Why this frame ends an exchange that expected another.
    pub(super) fn into_error(self) -> Error {
        match (self.kind, self.packet.bytes.split_first()) {
            (Kind::Refusal, Some((code, cause))) => {
                let status = Status::from_code(code.cast_signed())
                    .filter(|&status| status.is_error() && status != Status::NoResource);
                let cause = rucx_ucs::wire::printable(cause);
                Error::new(status.unwrap_or(Status::Rejected), format!("the peer refused: {cause}"))
            }
            (Kind::Goodbye, _) => Error::new(Status::NotConnected, "the peer gave up"),
            (kind, _) => broken(format!("sent {kind:?} out of turn")),
        }
    }
}

pub(super) fn broken(what: impl std::fmt::Display) -> Error {
    Error::new(Status::IoError, format!("the other end {what}"))
}

pub(super) struct Channel {
    socket: CloseOnFork<Arc<OwnedFd>>,
    /// The frame being read, header included.
    incoming: Packet,
    lost_fds: bool,
    /// Frames, or the rest of one, that the socket had no room for.
    outbox: VecDeque<Packet>,
}

impl Channel {
    pub(super) fn new(socket: Arc<OwnedFd>) -> Self {
        let socket = CloseOnFork::new(socket);
        Self { socket, incoming: Packet::default(), lost_fds: false, outbox: VecDeque::new() }
    }

    pub(super) fn socket(&self) -> &Arc<OwnedFd> {
        &self.socket
    }

    /// The socket, which nothing may be watching.
    pub(super) fn into_socket(self) -> Result<OwnedFd> {
        Arc::try_unwrap(self.socket.into_inner())
            .or_else(|shared| shared.try_clone())
            .map_err(|error| Error::os("take over a socket", error))
    }

    pub(super) fn unsent_frames(&self) -> usize {
        self.outbox.len()
    }

    /// Writes a frame whose body is `parts` joined, and queues what does not fit.
    pub(super) fn send(&mut self, kind: Kind, parts: &[&[u8]], fds: &[OwnedFd]) -> Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        assert!(len <= MAX_BODY_BYTES && fds.len() <= MAX_PACKET_FDS, "callers check sizes");
        let mut bytes = Vec::with_capacity(HEADER_BYTES + len);
        bytes.extend(MAGIC);
        bytes.extend([VERSION, kind as u8, fds.len() as u8]);
        bytes.extend((len as u16).to_le_bytes());
        bytes.extend(parts.iter().copied().flatten());
        let sent = if self.outbox.is_empty() { write(&self.socket, &bytes, fds)? } else { 0 };
        if sent < bytes.len() {
            let unsent = if sent == 0 { fds } else { &[] };
            let fds = unsent.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>();
            let fds = fds.map_err(|error| Error::os("queue a descriptor", error))?;
            self.outbox.push_back(Packet { bytes: bytes.split_off(sent), fds });
        }
        Ok(())
    }

    /// Sends a last frame if there is room. If not, the closing socket tells the peer enough.
    pub(super) fn send_last(&mut self, kind: Kind, parts: &[&[u8]]) {
        if let Err(error) = self.flush().and_then(|()| self.send(kind, parts, &[])) {
            rucx_ucs::log!(debug, "{kind:?} was not sent: {error}");
        }
    }

    pub(super) fn refuse(&mut self, error: &Error) {
        let cause = &error.cause()[..error.cause().floor_char_boundary(MAX_CAUSE_BYTES)];
        self.send_last(Kind::Refusal, &[&error.status().code().to_le_bytes(), cause.as_bytes()]);
    }

    /// Writes as much of the queue as fits.
    pub(super) fn flush(&mut self) -> Result<()> {
        while let Some(frame) = self.outbox.front_mut() {
            match write(&self.socket, &frame.bytes, &frame.fds)? {
                0 => break,
                sent if sent == frame.bytes.len() => drop(self.outbox.pop_front()),
                sent => *frame = frame.bytes.split_off(sent).into(),
            }
        }
        Ok(())
    }

    /// What to wait for before calling `flush` and `try_receive` again.
    pub(super) fn interest(&self) -> Interest {
        if self.outbox.is_empty() { Interest::Read } else { Interest::ReadOrWrite }
    }

    /// The next frame, whose body may have `limit` bytes. Abandoning the wait loses nothing.
    pub(super) async fn receive(&mut self, io: &Io, limit: usize) -> Result<Frame> {
        loop {
            self.flush()?;
            match self.try_receive(limit)? {
                Some(frame) => return Ok(frame),
                None => io.ready(&self.socket, self.interest()).await?,
            }
        }
    }

    pub(super) fn try_receive(&mut self, limit: usize) -> Result<Option<Frame>> {
        loop {
            let Packet { bytes, fds } = &mut self.incoming;
            let header = Header::parse(bytes, limit)?;
            let (have, want) = (bytes.len(), HEADER_BYTES + header.map_or(0, |it| it.body_bytes));
            if fds.len() > header.map_or(MAX_PACKET_FDS, |header| header.fds) {
                return Err(broken("passed descriptors that it did not announce"));
            }
            if let Some(header) = header.filter(|_| have == want) {
                let mut packet = std::mem::take(&mut self.incoming);
                let lost_fds = std::mem::take(&mut self.lost_fds);
                if packet.fds.len() < header.fds && !lost_fds {
                    return Err(broken("announced descriptors that it did not pass"));
                }
                packet.bytes.drain(..HEADER_BYTES);
                return Ok(Some(Frame { kind: header.kind, packet, lost_fds }));
            }
            bytes.resize(want, 0);
            let outcome = sys::receive(&self.socket, &mut bytes[have..], fds);
            bytes.truncate(have + outcome.map_or(0, |(len, _)| len));
            match outcome {
                Ok((0, _)) | Err(Errno::ECONNRESET | Errno::EPIPE) => {
                    let cause = "the peer went away without closing the connection";
                    return Err(Error::new(Status::ConnectionReset, cause));
                }
                Ok((_, lost_fds)) => self.lost_fds |= lost_fds,
                Err(Errno::EAGAIN) => return Ok(None),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(lost(errno)),
            }
        }
    }
}

/// The error for a connection that worked and has now failed with `errno`.
pub(super) fn lost(errno: Errno) -> Error {
    match errno {
        Errno::ETIMEDOUT | Errno::EHOSTUNREACH | Errno::ENETUNREACH | Errno::EHOSTDOWN => {
            Error::os("reach the peer's host, which has stopped answering", errno)
                .with_status(Status::EndpointTimeout)
        }
        _ => Error::os("talk to the peer", errno).with_status(Status::ConnectionReset),
    }
}

fn write(socket: &OwnedFd, bytes: &[u8], fds: &[OwnedFd]) -> Result<usize> {
    let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[] } else { &rights[..] };
    let vector = [IoSlice::new(bytes)];
    match sendmsg::<()>(socket.as_raw_fd(), &vector, control, MsgFlags::MSG_NOSIGNAL, None) {
        Ok(sent) => Ok(sent),
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        // Reading reports this, after whatever the peer said last.
        Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(bytes.len()),
        Err(errno @ (Errno::ETOOMANYREFS | Errno::ENOMEM | Errno::ENOBUFS)) => {
            Err(Error::os("send a control message", errno))
        }
        Err(errno) => Err(lost(errno)),
    }
}

#[derive(Clone, Copy)]
struct Header {
    kind: Kind,
    fds: usize,
    body_bytes: usize,
}

impl Header {
    /// `None` if `bytes` is a good start but too short.
    fn parse(bytes: &[u8], limit: usize) -> Result<Option<Self>> {
        if bytes.iter().zip(MAGIC).any(|(found, wanted)| found != wanted) {
            return Err(broken("does not speak rucx's protocol"));
        }
        if let Some(version) = bytes.get(MAGIC.len()).filter(|&&version| version != VERSION) {
            let cause = format!(
                "the other end speaks version {version} of rucx's protocol and this one version \
                 {VERSION}; run the same release on both"
            );
            return Err(Error::new(Status::Unsupported, cause));
        }
        let Some(&[.., kind, fds, low, high]) = bytes.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let (fds, body_bytes) = (usize::from(fds), usize::from(u16::from_le_bytes([low, high])));
        match Kind::from_code(kind) {
            Some(kind) if fds <= MAX_PACKET_FDS && body_bytes <= limit => {
                Ok(Some(Self { kind, fds, body_bytes }))
            }
            _ => Err(broken("sent a malformed frame")),
        }
    }
}
