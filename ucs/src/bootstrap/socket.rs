//! The bootstrap's sockets: non-blocking, closed on exec, and kept alive where they are TCP.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, ppoll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, UnixAddr, setsockopt,
    sockopt,
};

use crate::{Deadline, Error, Result};

/// Where a root listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Tcp(SocketAddr),
    /// An abstract Unix socket, which needs no free port and leaves nothing behind.
    Local(String),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Local(_) => f.write_str("its socket on this host"),
        }
    }
}

impl Place {
    fn socket(&self) -> nix::Result<OwnedFd> {
        let family = match self {
            Self::Tcp(SocketAddr::V4(_)) => AddressFamily::Inet,
            Self::Tcp(SocketAddr::V6(_)) => AddressFamily::Inet6,
            Self::Local(_) => AddressFamily::Unix,
        };
        crate::stdio::occupy_closed_streams();
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        socket::socket(family, SockType::Stream, flags, None)
    }

    /// Starts to connect. The socket turns readable when the root greets or the attempt fails.
    pub(super) fn connect(&self, failure_timeout: Duration) -> Result<OwnedFd> {
        let socket = self.socket().map_err(|errno| Error::os("open a socket", errno))?;
        let started = match self {
            Self::Tcp(address) => tune(&socket, failure_timeout).and_then(|()| {
                socket::connect(socket.as_raw_fd(), &SockaddrStorage::from(*address))
            }),
            Self::Local(name) => UnixAddr::new_abstract(name.as_bytes())
                .and_then(|address| socket::connect(socket.as_raw_fd(), &address)),
        };
        match started {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket),
            Err(errno) => Err(Error::os("reach it", errno)),
        }
    }

    fn listen(&self) -> nix::Result<Listener> {
        let socket = self.socket()?;
        match self {
            Self::Tcp(address) => {
                setsockopt(&socket, sockopt::ReuseAddr, &true)?;
                if address.is_ipv6() {
                    setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
                }
                socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(*address))?;
            }
            Self::Local(name) => {
                socket::bind(socket.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
            }
        }
        socket::listen(&socket, Backlog::MAXCONN)?;
        Ok(match self {
            Self::Tcp(_) => Listener::Tcp(socket.into()),
            Self::Local(_) => Listener::Local(socket.into()),
        })
    }
}

pub(super) enum Listener {
    Tcp(TcpListener),
    Local(UnixListener),
}

impl Listener {
    pub(super) fn at(place: &Place) -> Result<Self> {
        place.listen().map_err(|errno| Error::os(format_args!("listen at {place}"), errno))
    }

    /// Listens on `port` (0 for any) of every interface. Also returns its address on loopback.
    pub(super) fn everywhere(port: u16) -> Result<(Self, SocketAddr)> {
        let failed = |errno| Error::os(format_args!("listen on port {port}"), errno);
        let listener = match Place::Tcp((Ipv6Addr::UNSPECIFIED, port).into()).listen() {
            Err(Errno::EAFNOSUPPORT) => Place::Tcp((Ipv4Addr::UNSPECIFIED, port).into()).listen(),
            outcome => outcome,
        };
        let listener = listener.map_err(failed)?;
        let bound: SockaddrStorage =
            socket::getsockname(listener.as_fd().as_raw_fd()).map_err(failed)?;
        let port = bound.as_sockaddr_in6().map(|address| address.port());
        let port = port.or(bound.as_sockaddr_in().map(|address| address.port())).unwrap_or(0);
        Ok((listener, loopback(port)))
    }

    pub(super) fn accept(&self, failure_timeout: Duration) -> std::io::Result<OwnedFd> {
        match self {
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept()?;
                tune(&stream, failure_timeout)?;
                stream.set_nonblocking(true).map(|()| stream.into())
            }
            Self::Local(listener) => {
                let (stream, _) = listener.accept()?;
                stream.set_nonblocking(true).map(|()| stream.into())
            }
        }
    }
}

// SAFETY: either kind of listener owns its descriptor.
#[allow(unsafe_code)]
unsafe impl crate::fork::OwnsDescriptor for Listener {}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            Self::Local(listener) => listener.as_fd(),
        }
    }
}

/// `port` on loopback: that of IPv4, unless this host has no route even to that.
pub(super) fn loopback(port: u16) -> SocketAddr {
    let ipv4 = (Ipv4Addr::LOCALHOST, port).into();
    // Connecting a datagram socket only looks up the route.
    let route = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|probe| probe.connect(ipv4));
    match route.map_err(|error| error.raw_os_error().map(Errno::from_raw)) {
        Err(Some(Errno::ENETUNREACH | Errno::EAFNOSUPPORT)) => (Ipv6Addr::LOCALHOST, port).into(),
        _ => ipv4,
    }
}

/// Sends small frames at once, and has the kernel notice a host that falls silent.
fn tune(socket: &impl AsFd, failure_timeout: Duration) -> nix::Result<()> {
    const PROBES: u32 = 3;
    let interval = (failure_timeout / (PROBES + 1)).as_secs().clamp(1, 3600) as u32;
    setsockopt(socket, sockopt::TcpNoDelay, &true)?;
    setsockopt(socket, sockopt::KeepAlive, &true)?;
    setsockopt(socket, sockopt::TcpKeepIdle, &interval)?;
    setsockopt(socket, sockopt::TcpKeepInterval, &interval)?;
    setsockopt(socket, sockopt::TcpKeepCount, &PROBES)?;
    // Keepalive rests while data is unacknowledged, and this covers that time.
    setsockopt(socket, sockopt::TcpUserTimeout, &((interval * (PROBES + 1)) * 1000))
}

/// Takes back the limit on unacknowledged data, which would also fail a peer that is only slow to
/// read once its window is full. A Unix socket has no such limit, and refuses.
pub(super) fn tolerate_slow_reader(socket: &impl AsFd) {
    let _ = setsockopt(socket, sockopt::TcpUserTimeout, &0);
}

/// Sleeps until one of `sockets` is ready, a signal comes or the deadline passes, and says which
/// are ready.
pub(super) fn wait(sockets: &mut [PollFd<'_>], deadline: Deadline) -> Result<Vec<bool>> {
    match ppoll(sockets, deadline.remaining().map(Into::into), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(sockets.iter().map(|s| s.any() != Some(false)).collect()),
        Err(errno) => Err(Error::os("wait for the bootstrap's sockets", errno)),
    }
}
