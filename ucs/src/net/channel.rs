//! Frames on a non-blocking stream socket.
//!
//! Memory grows with the bytes that came, never with a length that the peer claims. On a channel
//! that is not encrypted nothing past a frame's end is read, so its socket can be handed to another
//! owner.

use std::collections::VecDeque;
use std::fmt;
use std::io::{IoSlice, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use super::cipher::{Cipher, MAX_PLAINTEXT_BYTES};
use super::frame::{Encoded, Frame, HEADER_BYTES, Header, Kind, Packet, protocol_error};
use super::task::{Io, after};
use super::{MAX_PACKET_FDS, Watchdog, socket, sys};
use crate::descriptors::duplicate;
use crate::fork::CloseOnFork;
use crate::{Error, Interest, Result, Status};

/// How much buffer is allocated beyond the bytes that have arrived.
const READ_AHEAD_BYTES: usize = 64 << 10;
const FRAMES_PER_WRITE: usize = 64;
/// What a queued frame costs beyond its bytes.
const FRAME_OVERHEAD_BYTES: usize = 64;

/// Back-off for `SCM_RIGHTS`. The kernel limits a user's in-flight descriptors to `RLIMIT_NOFILE`.
/// Receivers free them by reading, but no event reports that, so the sender retries on a timer.
#[derive(Default)]
struct Throttle {
    since: Option<Instant>,
}

impl Throttle {
    const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
    const LONGEST_PAUSE: Duration = Duration::from_millis(100);
    const WARN_AFTER: Duration = Duration::from_secs(10);

    fn note_refusal(&mut self) {
        static WARNED: Once = Once::new();
        if self.since.get_or_insert_with(Instant::now).elapsed() >= Self::WARN_AFTER {
            WARNED.call_once(|| {
                crate::log!(
                    warn,
                    "still waiting to pass a descriptor to a peer: this user has more of them \
                     unread on Unix sockets than RLIMIT_NOFILE allows; resume the processes that \
                     are stopped, or raise the limit (`ulimit -n`)"
                );
            });
        }
    }

    fn pause(&self) -> Option<Duration> {
        self.since.map(|since| since.elapsed().clamp(Self::SHORTEST_PAUSE, Self::LONGEST_PAUSE))
    }
}

/// Frames that wait for a socket, which need not exist yet.
#[derive(Default)]
pub(crate) struct Outbox {
    frames: VecDeque<(Encoded, Vec<OwnedFd>)>,
    /// How much of the first frame has been written.
    written: usize,
    cost: usize,
}

impl Outbox {
    pub(crate) fn push(&mut self, frame: Encoded) {
        self.push_with_fds(frame, Vec::new());
    }

    /// Adds the frames of an outbox that has written nothing.
    pub(crate) fn append(&mut self, other: Self) {
        other.frames.into_iter().for_each(|(frame, fds)| self.push_with_fds(frame, fds));
    }

    /// The memory that the frames take.
    pub(crate) fn cost(&self) -> usize {
        self.cost
    }

    fn push_with_fds(&mut self, frame: Encoded, fds: Vec<OwnedFd>) {
        self.cost += frame.len() + FRAME_OVERHEAD_BYTES;
        self.frames.push_back((frame, fds));
    }

    /// The bytes for one write. Descriptors must leave with the first byte of their frame.
    fn next_write(&self) -> Option<(Vec<IoSlice<'_>>, &[OwnedFd])> {
        let (first, fds) = self.frames.front()?;
        let followers = if fds.is_empty() { FRAMES_PER_WRITE - 1 } else { 0 };
        let rest = self.frames.iter().skip(1).take(followers).take_while(|it| it.1.is_empty());
        let slices = [&first[self.written..]].into_iter().chain(rest.map(|(frame, _)| &**frame));
        Some((slices.map(IoSlice::new).collect(), if self.written == 0 { fds } else { &[] }))
    }

    fn advance(&mut self, bytes: usize) {
        self.written += bytes;
        while let Some((frame, _)) = self.frames.pop_front_if(|it| it.0.len() <= self.written) {
            self.written -= frame.len();
            self.cost -= frame.len() + FRAME_OVERHEAD_BYTES;
        }
    }

    /// Removes up to `limit` bytes.
    fn take(&mut self, limit: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Some((frame, _)) = self.frames.front().filter(|_| bytes.len() < limit) {
            let len = (frame.len() - self.written).min(limit - bytes.len());
            bytes.extend_from_slice(&frame[self.written..][..len]);
            self.advance(len);
        }
        bytes
    }
}

/// The frame being read.
#[derive(Default)]
struct Incoming {
    header: [u8; HEADER_BYTES],
    /// The bytes that have come, the header's included.
    received: usize,
    packet: Packet,
    lost_fds: bool,
}

struct Encryption {
    sending: Cipher,
    /// The unwritten rest of the last encrypted record.
    unsent: Vec<u8>,
    receiving: Cipher,
    /// The record being read.
    record: Vec<u8>,
    /// The decrypted bytes that no frame has consumed yet.
    plaintext: VecDeque<u8>,
}

/// One end of a control connection. No call blocks, and a forked child does not keep it open.
pub struct Channel {
    socket: CloseOnFork<Arc<OwnedFd>>,
    incoming: Incoming,
    pub(crate) outbox: Outbox,
    throttle: Throttle,
    encryption: Option<Box<Encryption>>,
}

impl Channel {
    /// Frames on a connected, non-blocking stream socket.
    pub fn new(socket: Arc<OwnedFd>) -> Self {
        let (socket, (incoming, outbox, throttle, encryption)) =
            (CloseOnFork::new(socket), <_>::default());
        Self { socket, incoming, outbox, throttle, encryption }
    }

    /// The socket, to watch it.
    pub fn socket(&self) -> &Arc<OwnedFd> {
        &self.socket
    }

    /// The socket, which nothing may be watching.
    pub(super) fn into_socket(self) -> Result<OwnedFd> {
        Arc::try_unwrap(self.socket.into_inner())
            .or_else(duplicate)
            .map_err(|error| Error::os("take over a socket", error))
    }

    /// The local and the peer address, if this is a TCP connection that has not been reset.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        socket::local_address(&self.socket).ok().zip(socket::peer_address(&self.socket).ok())
    }

    /// Whether the kernel says that the peer is this process's user, on this host.
    ///
    /// Only a Unix socket can tell. The owner of a TCP socket may be forwarding for anyone.
    pub fn peer_is_same_user(&self) -> bool {
        socket::peer_is_same_user(&self.socket)
    }

    /// A descriptor that turns readable when the peer's process ends, if the kernel can name it.
    pub fn peer_process(&self) -> Result<Option<OwnedFd>> {
        sys::peer_process(&self.socket)
            .map_err(|errno| Error::os("watch the peer's process", errno))
    }

    /// How long the peer's host has been silent on a TCP connection. Zero for any other.
    pub fn silence(&self) -> Duration {
        sys::TcpInfo::of(self.socket.as_fd()).silence()
    }

    /// Starts to watch for the failure of the peer's host. A Unix socket needs no watchdog.
    pub fn watchdog(&self, timeout: Duration) -> Result<Option<Watchdog>> {
        let is_tcp = socket::local_address(&self.socket).is_ok();
        is_tcp.then(|| Watchdog::start(self.socket(), timeout)).transpose()
    }

    /// Makes closing send a TCP reset. Otherwise retransmissions could keep a peer that still
    /// receives from noticing the failure.
    pub fn reset_on_close(&self) {
        socket::reset_on_close(self.socket());
    }

    /// Encrypts the frames that are sent or read from now on.
    pub(super) fn encrypt(&mut self, sending: Cipher, receiving: Cipher) {
        let (unsent, (record, plaintext)) = (self.outbox.take(usize::MAX), <_>::default());
        self.encryption =
            Some(Box::new(Encryption { sending, unsent, receiving, record, plaintext }));
    }

    /// How many frames, or parts of one, the socket has had no room for.
    pub fn unsent_frames(&self) -> usize {
        let has_record = self.encryption.as_ref().is_some_and(|it| !it.unsent.is_empty());
        self.outbox.frames.len() + usize::from(has_record)
    }

    /// Writes a frame whose body is `parts` joined, and queues what does not fit.
    ///
    /// # Panics
    ///
    /// If there are more than [`MAX_PACKET_FDS`] descriptors, or any on an encrypted channel.
    pub fn send(&mut self, kind: Kind, parts: &[&[u8]], fds: &[OwnedFd]) -> Result<()> {
        let frame = Frame::encode(kind, parts, fds.len());
        if self.encryption.is_some() {
            assert!(fds.is_empty(), "an encrypted channel carries no descriptors");
            self.outbox.push(frame);
            return self.flush().map(drop);
        }
        // Try to write first: queuing duplicates the descriptors, which can fail at the limit.
        let is_idle = self.outbox.frames.is_empty();
        let sent = if is_idle {
            write(&self.socket, &[IoSlice::new(&frame)], fds, &mut self.throttle)?
        } else {
            0
        };
        if sent < frame.len() {
            let unsent = if sent == 0 { fds } else { &[] };
            let fds = unsent.iter().map(duplicate).collect::<Result<_, _>>();
            let fds = fds.map_err(|error| Error::os("queue a descriptor", error))?;
            self.outbox.push_with_fds(frame, fds);
            self.outbox.advance(sent);
        }
        Ok(())
    }

    /// Sends a last frame, on a best-effort basis. If it does not fit, the peer sees the socket
    /// close.
    pub fn send_last(&mut self, kind: Kind, parts: &[&[u8]]) {
        self.send_last_encoded(Frame::encode(kind, parts, 0));
    }

    /// Sends a refusal, which fails the peer with `error`'s status and cause. Nothing should follow
    /// it.
    pub fn refuse(&mut self, error: &Error) {
        self.send_last_encoded(Frame::encode_refusal(error));
    }

    fn send_last_encoded(&mut self, frame: Encoded) {
        self.outbox.push(frame);
        if let Err(error) = self.flush() {
            crate::log!(debug, "a connection's last frame was not sent: {error}");
        }
    }

    /// Writes as much of the queue as fits, and counts the bytes.
    pub fn flush(&mut self) -> Result<usize> {
        let mut total = 0;
        loop {
            match self.write_some()? {
                0 => return Ok(total),
                sent => total += sent,
            }
        }
    }

    fn write_some(&mut self) -> Result<usize> {
        let Some(Encryption { sending, unsent, .. }) = self.encryption.as_deref_mut() else {
            let Some((slices, fds)) = self.outbox.next_write() else { return Ok(0) };
            return write(&self.socket, &slices, fds, &mut self.throttle)
                .inspect(|&sent| self.outbox.advance(sent));
        };
        if unsent.is_empty() {
            if self.outbox.frames.is_empty() {
                return Ok(0);
            }
            *unsent = sending.encrypt(self.outbox.take(MAX_PLAINTEXT_BYTES));
        }
        let sent = write(&self.socket, &[IoSlice::new(unsent)], &[], &mut self.throttle)?;
        *unsent = unsent.split_off(sent);
        Ok(sent)
    }

    /// What to wait for once `flush` has run and `try_receive` has found nothing.
    pub fn interest(&self) -> Interest {
        let waits_for_room = self.unsent_frames() > 0 && self.throttle.since.is_none();
        if waits_for_room { Interest::ReadOrWrite } else { Interest::Read }
    }

    /// When to call `flush` again, while the kernel refuses further in-flight descriptors.
    pub fn retry_at(&self) -> Option<Instant> {
        self.throttle.pause().map(after)
    }

    /// The next frame, whose body may have `limit` bytes. Abandoning the wait loses nothing.
    pub async fn receive(&mut self, io: &Io, limit: usize) -> Result<Frame> {
        loop {
            self.flush()?;
            if let Some(frame) = self.try_receive(limit)? {
                return Ok(frame);
            }
            let ready = io.ready(&self.socket, self.interest());
            match self.retry_at() {
                Some(time) => io.within(time, ready).await.unwrap_or(Ok(()))?,
                None => ready.await?,
            }
        }
    }

    /// The next frame, whose body may have `limit` bytes, if all of it has come.
    pub fn try_receive(&mut self, limit: usize) -> Result<Option<Frame>> {
        loop {
            let Incoming { header: start, received, packet, lost_fds } = &mut self.incoming;
            let header = Header::parse(&start[..HEADER_BYTES.min(*received)], limit)?;
            if packet.fds.len() > header.map_or(MAX_PACKET_FDS, |header| header.fds) {
                return Err(protocol_error("passed descriptors that it did not announce"));
            }
            let room = match header {
                None => &mut start[*received..],
                Some(header) if *received == HEADER_BYTES + header.body_bytes => {
                    let Incoming { packet, lost_fds, .. } = std::mem::take(&mut self.incoming);
                    if packet.fds.len() < header.fds && !lost_fds {
                        return Err(protocol_error("announced descriptors that it did not pass"));
                    }
                    return Ok(Some(Frame { kind: header.kind, packet, lost_fds }));
                }
                Some(header) => {
                    let filled = *received - HEADER_BYTES;
                    if filled == packet.bytes.len() {
                        let more = (header.body_bytes - filled).min(READ_AHEAD_BYTES);
                        (packet.bytes.try_reserve(more))
                            .map_err(|_| crate::heap::out_of_memory(header.body_bytes))?;
                        packet.bytes.resize(filled + more, 0);
                    }
                    &mut packet.bytes[filled..]
                }
            };
            let len = match &mut self.encryption {
                None => read(&self.socket, room, &mut packet.fds, lost_fds)?,
                Some(encryption) => encryption.read(&self.socket, room)?,
            };
            if len == 0 {
                return Ok(None);
            }
            *received += len;
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.socket.as_raw_fd()).finish()
    }
}

impl Encryption {
    /// Reads plaintext into `room`. Zero means that no whole record has come.
    fn read(&mut self, socket: &OwnedFd, room: &mut [u8]) -> Result<usize> {
        while self.plaintext.is_empty() {
            let (have, missing) = (self.record.len(), Cipher::missing(&self.record));
            if missing == 0 {
                self.plaintext = self.receiving.decrypt(&std::mem::take(&mut self.record))?.into();
                break;
            }
            self.record.resize(have + missing, 0);
            let outcome = read(socket, &mut self.record[have..], &mut Vec::new(), &mut false);
            self.record.truncate(have + outcome.as_ref().unwrap_or(&0));
            if outcome? == 0 {
                return Ok(0);
            }
        }
        Ok(self.plaintext.read(room).expect("reading memory cannot fail"))
    }
}

/// The error for a connection that worked and has now failed with `errno`.
fn lost(errno: Errno) -> Error {
    match errno {
        Errno::ETIMEDOUT | Errno::EHOSTUNREACH | Errno::ENETUNREACH | Errno::EHOSTDOWN => {
            Error::os("reach the peer's host, which has stopped answering", errno)
                .with_status(Status::EndpointTimeout)
        }
        _ => Error::os("talk to the peer", errno).with_status(Status::ConnectionReset),
    }
}

/// Zero means that nothing has come. The end of the stream is an error.
fn read(
    socket: &OwnedFd,
    room: &mut [u8],
    fds: &mut Vec<OwnedFd>,
    lost_fds: &mut bool,
) -> Result<usize> {
    loop {
        match sys::receive(socket, room, fds) {
            Ok((0, _)) | Err(Errno::ECONNRESET | Errno::EPIPE) => {
                let cause = "the peer went away without closing the connection";
                return Err(Error::new(Status::ConnectionReset, cause));
            }
            Ok((len, is_truncated)) => {
                *lost_fds |= is_truncated;
                return Ok(len);
            }
            Err(Errno::EAGAIN) => return Ok(0),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(lost(errno)),
        }
    }
}

fn write(
    socket: &OwnedFd,
    slices: &[IoSlice<'_>],
    fds: &[OwnedFd],
    throttle: &mut Throttle,
) -> Result<usize> {
    let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[] } else { &rights[..] };
    let outcome = sendmsg::<()>(socket.as_raw_fd(), slices, control, MsgFlags::MSG_NOSIGNAL, None);
    match outcome {
        Err(Errno::ETOOMANYREFS) => throttle.note_refusal(),
        _ => throttle.since = None,
    }
    match outcome {
        Ok(sent) => Ok(sent),
        Err(Errno::EAGAIN | Errno::EINTR | Errno::ETOOMANYREFS) => Ok(0),
        // The next read reports this, after any last frames from the peer.
        Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(slices.iter().map(|it| it.len()).sum()),
        Err(errno @ (Errno::ENOMEM | Errno::ENOBUFS)) => {
            Err(Error::os("send a control message", errno))
        }
        Err(errno) => Err(lost(errno)),
    }
}
