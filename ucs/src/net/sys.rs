//! The system calls that have no safe wrapper. The descriptors that they make are close-on-exec.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{SockFlag, accept4, getsockopt, sockopt};

use super::MAX_PACKET_FDS;
use crate::descriptors::move_high;

/// Since Linux 6.5, with this number on x86-64 and aarch64.
const SO_PEERPIDFD: libc::c_int = 77;
/// Since Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// Takes a waiting connection, as a non-blocking socket.
pub(super) fn accept(listener: &OwnedFd) -> nix::Result<OwnedFd> {
    let fd = accept4(listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?;
    // SAFETY: the kernel just made this descriptor, so nothing else owns it.
    Ok(move_high(unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// Reads into `bytes` and adds passed descriptors to `fds`. Also says whether any were lost.
///
/// nix's `recvmsg` would leak those that did arrive when others are lost.
pub(super) fn receive(
    socket: &OwnedFd,
    bytes: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> nix::Result<(usize, bool)> {
    #[repr(C)]
    struct Rights {
        header: libc::cmsghdr,
        fds: [RawFd; MAX_PACKET_FDS],
    }

    // SAFETY: both are plain C structs, for which all zeros is a valid value.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    message.msg_iov = &raw mut vector;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    // SAFETY: `message` describes `bytes` and `rights`, which are writable and outlive the call.
    let len =
        unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut message, libc::MSG_CMSG_CLOEXEC) };
    let len = Errno::result(len)?.cast_unsigned();
    if (rights.header.cmsg_level, rights.header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
        #[allow(clippy::unnecessary_cast, reason = "musl has a narrower field")]
        let count =
            (rights.header.cmsg_len as usize - size_of::<libc::cmsghdr>()) / size_of::<RawFd>();
        // SAFETY: the kernel just installed these descriptors, so nothing else owns them.
        fds.extend(
            rights.fds[..count]
                .iter()
                .map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) })
                .map(move_high),
        );
    }
    Ok((len, message.msg_flags & libc::MSG_CTRUNC != 0))
}

/// A pidfd for the peer of a Unix socket, taken from the kernel and never from the peer.
///
/// There is none for this same process, or where the kernel cannot give one. The peer's death is
/// then detected only by the socket closing.
pub(super) fn peer_process(socket: &OwnedFd) -> nix::Result<Option<OwnedFd>> {
    let pid = getsockopt(socket, sockopt::PeerCredentials)?.pid();
    if pid.cast_unsigned() == std::process::id() {
        return Ok(None);
    }
    let (mut fd, mut len): (RawFd, _) = (-1, size_of::<RawFd>() as libc::socklen_t);
    // SAFETY: `fd` is writable and `len` is its size.
    let outcome = Errno::result(unsafe {
        let value = (&raw mut fd).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_PEERPIDFD, value, &raw mut len)
    });
    let outcome = match outcome {
        // The id is zero for a process outside this PID namespace.
        Err(Errno::ENOPROTOOPT) if pid > 0 => {
            // SAFETY: the call takes no pointer.
            Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).map(|fd| fd as _)
        }
        other => other.map(|_| fd),
    };
    match outcome {
        // SAFETY: the kernel just made this descriptor, so nothing else owns it.
        Ok(fd) => Ok(Some(move_high(unsafe { OwnedFd::from_raw_fd(fd) }))),
        Err(errno @ (Errno::EMFILE | Errno::ENFILE)) => Err(errno),
        Err(_) => Ok(None),
    }
}

/// Sets TCP's maximum retransmission timeout, from a second to two minutes.
pub(super) fn limit_backoff(socket: BorrowedFd<'_>, backoff: Duration) -> nix::Result<()> {
    let (fd, millis) = (socket.as_raw_fd(), backoff.as_millis() as libc::c_int);
    let (value, len) = ((&raw const millis).cast(), size_of_val(&millis) as libc::socklen_t);
    // SAFETY: the option reads one `int`.
    Errno::result(unsafe { libc::setsockopt(fd, libc::SOL_TCP, TCP_RTO_MAX_MS, value, len) })
        .map(drop)
}

/// Whether bytes were written that the peer's host has not acknowledged.
pub(super) fn has_unacknowledged(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes > 0
}

/// The kernel's view of a TCP connection. It is all zeros for any other socket.
pub(super) struct TcpInfo(libc::tcp_info);

impl TcpInfo {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Self {
        // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes of it.
        unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
            let to = (&raw mut info).cast();
            libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, to, &raw mut len);
            Self(info)
        }
    }

    /// The time since the peer's host last acknowledged anything, or sent new bytes.
    pub(super) fn silence(&self) -> Duration {
        Duration::from_millis(self.0.tcpi_last_ack_recv.min(self.0.tcpi_last_data_recv).into())
    }

    /// The time since bytes were last sent or repeated.
    pub(super) fn since_last_send(&self) -> Duration {
        Duration::from_millis(self.0.tcpi_last_data_sent.into())
    }

    pub(super) fn is_awaiting_acknowledgement(&self) -> bool {
        self.0.tcpi_unacked > 0
    }

    /// The time between two retransmissions, as far as it has grown.
    pub(super) fn retransmission_timeout(&self) -> Duration {
        Duration::from_micros(self.0.tcpi_rto.into())
    }

    /// The time between two window probes, before the kernel's bound.
    pub(super) fn probe_backoff(&self) -> Duration {
        self.retransmission_timeout() * (1 << self.0.tcpi_backoff.min(16))
    }

    pub(super) fn unanswered_probes(&self) -> u8 {
        self.0.tcpi_probes
    }
}
