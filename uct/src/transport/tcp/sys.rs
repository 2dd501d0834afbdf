//! Socket I/O on spans, which may cover memory that must never become a Rust slice.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use smallvec::SmallVec;

use crate::memory::copy;
use crate::{Span, SpanMut};

const MAX_VECTORS: usize = 32;
/// One write takes no more pieces beyond this size, which bounds the time that it holds the caller.
const ENOUGH_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Vectors {
    list: SmallVec<[libc::iovec; MAX_VECTORS]>,
    bytes: usize,
}

impl Vectors {
    #[inline]
    fn push(&mut self, span: Span<'_>) {
        if !span.is_empty() {
            self.list.push(libc::iovec {
                iov_base: span.as_ptr().cast_mut().cast(),
                iov_len: span.len(),
            });
            self.bytes += span.len();
        }
    }

    fn message(&mut self) -> libc::msghdr {
        // SAFETY: a plain C struct, for which all zeros is a valid value.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.list.as_mut_ptr();
        message.msg_iovlen = self.list.len() as _;
        message
    }
}

/// The pieces of one write.
#[derive(Default)]
pub(super) struct Gather<'a>(Vectors, PhantomData<Span<'a>>);

/// How much of a write the kernel took.
pub(super) struct Written {
    pub(super) bytes: usize,
    /// Whether that was less than it was offered.
    pub(super) is_short: bool,
}

impl<'a> Gather<'a> {
    /// Adds a piece, unless this is full.
    #[inline]
    pub(super) fn push(&mut self, span: Span<'a>) {
        if !self.is_full() {
            self.0.push(span);
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.list.len() == MAX_VECTORS || self.0.bytes >= ENOUGH_BYTES
    }

    pub(super) fn write(&mut self, socket: &TcpStream) -> nix::Result<Written> {
        let (fd, flags) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL);
        // SAFETY: every vector came from a span that is readable for `'a`.
        let outcome = unsafe {
            match self.0.list[..] {
                [only] => libc::send(fd, only.iov_base, only.iov_len, flags),
                _ => libc::sendmsg(fd, &self.0.message(), flags),
            }
        };
        let bytes = transferred(outcome)?.unwrap_or(0);
        Ok(Written { bytes, is_short: bytes < self.0.bytes })
    }
}

/// The pieces of one read.
#[derive(Default)]
pub(super) struct Scatter<'a>(Vectors, PhantomData<SpanMut<'a>>);

impl<'a> Scatter<'a> {
    pub(super) fn push(&mut self, span: SpanMut<'a>) {
        self.0.push(span.as_span());
    }

    pub(super) fn len(&self) -> usize {
        self.0.bytes
    }

    /// Fills the pieces from `bytes`, and says how many fitted.
    pub(super) fn copy_from(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        for vector in &self.0.list {
            let part;
            (part, rest) = rest.split_at(vector.iov_len.min(rest.len()));
            // SAFETY: the vector came from a span that is writable for `'a`, and `part` is no longer.
            unsafe { copy::racy(part.as_ptr(), vector.iov_base.cast(), part.len()) };
        }
        bytes.len() - rest.len()
    }

    /// As [`read`].
    pub(super) fn read(&mut self, socket: &TcpStream) -> nix::Result<Option<usize>> {
        // SAFETY: every vector came from a span that is writable for `'a`.
        transferred(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut self.0.message(), 0) })
    }
}

/// `None` if there is nothing yet, and zero at the end of the stream.
#[inline]
pub(super) fn read(socket: &TcpStream, buffer: &mut [u8]) -> nix::Result<Option<usize>> {
    // SAFETY: the pointer and the length are those of a slice that is borrowed exclusively.
    transferred(unsafe {
        libc::recv(socket.as_raw_fd(), buffer.as_mut_ptr().cast(), buffer.len(), 0)
    })
}

/// Drops received bytes, which would turn a close into a reset. Returns whether the peer's end is
/// still open.
pub(super) fn discard_input(socket: &TcpStream) -> bool {
    /// Bounds the time spent on a peer that keeps sending.
    const MAX_READS: usize = 256;

    let mut scratch = [0; 16 << 10];
    for _ in 0..MAX_READS {
        match read(socket, &mut scratch) {
            Ok(Some(0)) | Err(_) => return false,
            Ok(Some(_)) => {}
            Ok(None) => break,
        }
    }
    true
}

#[inline]
fn transferred(outcome: isize) -> nix::Result<Option<usize>> {
    match Errno::result(outcome) {
        Ok(bytes) => Ok(Some(bytes.cast_unsigned())),
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
        Err(errno) => Err(errno),
    }
}

fn is_loopback(socket: &TcpStream) -> bool {
    socket.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback())
}

/// Loopback has no congestion, so it uses Reno, the cheapest algorithm, which needs no privilege.
/// Other sockets keep the administrator's choice.
pub(super) fn tune(socket: &TcpStream) {
    if is_loopback(socket)
        && let Err(errno) = setsockopt(socket, sockopt::TcpCongestion, &"reno".into())
    {
        rucx_ucs::log!(debug, %errno, "a loopback socket keeps the default congestion control");
    }
}

/// The bytes that were written, and that the peer's host has not acknowledged.
pub(super) fn unacknowledged_bytes(socket: &TcpStream) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.try_into().unwrap_or(0)
}

/// The bytes that the kernel has received, and that nobody has read.
pub(super) fn unread_bytes(socket: &TcpStream) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &raw mut bytes) };
    bytes.try_into().unwrap_or(0)
}

/// Sends an acknowledgement that the kernel has delayed. If this fails, it leaves within 200 ms.
pub(super) fn acknowledge_now(socket: &TcpStream) {
    let (fd, on): (_, libc::c_int) = (socket.as_raw_fd(), 1);
    let len = size_of_val(&on) as libc::socklen_t;
    // SAFETY: the option reads one `int`.
    unsafe { libc::setsockopt(fd, libc::SOL_TCP, libc::TCP_QUICKACK, (&raw const on).cast(), len) };
}

/// Makes keepalive, which must be on, probe after one second of silence.
pub(super) fn probe_every_second(socket: &TcpStream) {
    if let Err(errno) = setsockopt(socket, sockopt::TcpKeepIdle, &1) {
        rucx_ucs::log!(debug, %errno, "a closing tcp connection is probed late");
    }
}

/// The kernel's view of a connection.
pub(super) struct Info(libc::tcp_info);

impl Info {
    pub(super) fn of(socket: &TcpStream) -> Self {
        // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes of it.
        unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
            let to = (&raw mut info).cast();
            libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, to, &raw mut len);
            Self(info)
        }
    }

    /// Whether neither side has closed or reset it.
    pub(super) fn is_open(&self) -> bool {
        const ESTABLISHED: u8 = 1;
        self.0.tcpi_state == ESTABLISHED
    }

    /// How long the peer's host has been silent.
    pub(super) fn silence(&self) -> Duration {
        Duration::from_millis(self.0.tcpi_last_ack_recv.min(self.0.tcpi_last_data_recv).into())
    }

    /// A counter that grows with new data and with ACKs. It leaves out retransmissions, which a
    /// peer sends because it receives nothing from this side.
    pub(super) fn signs_of_life(&self) -> u64 {
        let answers = self.0.tcpi_segs_in.wrapping_sub(self.0.tcpi_data_segs_in);
        self.0.tcpi_bytes_received + u64::from(answers)
    }
}

/// Appends a copy of `span`, without first filling the room with zeros.
#[inline(always)]
pub(super) fn append(bytes: &mut Vec<u8>, span: Span<'_>) {
    assert!(span.require_host().is_ok(), "callers check the kind of memory");
    bytes.reserve(span.len());
    // SAFETY: the span is readable host memory, the room was just reserved, and the copy fills it.
    unsafe {
        copy::racy(span.as_ptr(), bytes.as_mut_ptr().add(bytes.len()), span.len());
        bytes.set_len(bytes.len() + span.len());
    }
}
