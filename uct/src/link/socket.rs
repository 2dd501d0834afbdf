//! Listening and connecting sockets, all non-blocking and close-on-exec.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    self as os, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, UnixAddr, getsockopt,
    setsockopt, sockopt,
};
use rucx_ucs::{Error, Interest, Result};

use super::task::Io;

/// How long to wait for room in a Unix listener's backlog, for which there is no event.
const BACKLOG_PAUSE: Duration = Duration::from_millis(5);

/// Somewhere to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    /// The abstract Unix socket named after this number.
    Unix(u64),
    Tcp {
        remote: SocketAddr,
        source: Option<SocketAddr>,
    },
}

impl From<SocketAddr> for Target {
    fn from(remote: SocketAddr) -> Self {
        Self::Tcp { remote, source: None }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Unix(name) => write!(f, "@{}", unix_name(name)),
            Self::Tcp { remote, .. } => remote.fmt(f),
        }
    }
}

fn unix_name(name: u64) -> String {
    format!("rucx-{name:016x}")
}

fn unix_address(name: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(unix_name(name).as_bytes())
}

fn open(family: AddressFamily) -> nix::Result<OwnedFd> {
    os::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)
}

/// Accepted sockets inherit these options.
fn open_tcp(address: SocketAddr) -> nix::Result<OwnedFd> {
    let socket = open(if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 })?;
    setsockopt(&socket, sockopt::TcpNoDelay, &true)?;
    if address.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    }
    Ok(socket)
}

pub(super) fn listen_unix(name: u64) -> Result<OwnedFd> {
    let listen = || {
        let socket = open(AddressFamily::Unix)?;
        os::bind(socket.as_raw_fd(), &unix_address(name)?)?;
        os::listen(&socket, Backlog::MAXALLOWABLE).map(|()| socket)
    };
    listen().map_err(|errno| Error::os("listen on a Unix socket", errno))
}

/// Also gives the address with its port filled in. `[::]` takes IPv4 connections too.
pub(super) fn listen_tcp(address: SocketAddr) -> Result<(OwnedFd, SocketAddr)> {
    let listen = || {
        let socket = open_tcp(address)?;
        setsockopt(&socket, sockopt::ReuseAddr, &(address.port() != 0))?;
        os::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
        // Accepted sockets inherit this, so that a successor can take the port while they linger.
        setsockopt(&socket, sockopt::ReuseAddr, &true)?;
        os::listen(&socket, Backlog::MAXALLOWABLE)?;
        local_address(&socket).map(|bound| (socket, bound))
    };
    listen().map_err(|errno| Error::os(format_args!("listen on {address}"), errno))
}

pub(super) async fn connect(io: &Io, target: Target) -> Result<Arc<OwnedFd>> {
    let failed = |errno| Error::os("connect", errno);
    match target {
        Target::Unix(name) => {
            let socket = open(AddressFamily::Unix).map_err(failed)?;
            loop {
                match os::connect(socket.as_raw_fd(), &unix_address(name).map_err(failed)?) {
                    Err(Errno::EAGAIN) => io.sleep(BACKLOG_PAUSE).await,
                    outcome => return outcome.map(|()| Arc::new(socket)).map_err(failed),
                }
            }
        }
        Target::Tcp { remote, source } => {
            let socket = Arc::new(start_connecting(remote, source).map_err(failed)?);
            while !is_connected(&socket).map_err(failed)? {
                io.ready(&socket, Interest::Write).await?;
            }
            Ok(socket)
        }
    }
}

fn start_connecting(remote: SocketAddr, source: Option<SocketAddr>) -> nix::Result<OwnedFd> {
    let socket = open_tcp(remote)?;
    if let Some(source) = source {
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        os::bind(socket.as_raw_fd(), &SockaddrStorage::from(source))?;
    }
    match os::connect(socket.as_raw_fd(), &SockaddrStorage::from(remote)) {
        Ok(()) | Err(Errno::EINPROGRESS | Errno::EINTR) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

fn is_connected(socket: &OwnedFd) -> nix::Result<bool> {
    match peer_address(socket) {
        // With nobody listening, TCP may pick the wanted port as its own and connect to itself.
        Ok(peer) if peer == local_address(socket)? => Err(Errno::ECONNREFUSED),
        Ok(_) => Ok(true),
        Err(_) => match getsockopt(socket, sockopt::SocketError)? {
            0 => Ok(false),
            // It did connect. Reading will show what the listener said before it hung up.
            code if matches!(Errno::from_raw(code), Errno::EPIPE | Errno::ECONNRESET) => Ok(true),
            code => Err(Errno::from_raw(code)),
        },
    }
}

pub(super) fn local_address(socket: &OwnedFd) -> nix::Result<SocketAddr> {
    internet_address(&os::getsockname(socket.as_raw_fd())?).ok_or(Errno::EAFNOSUPPORT)
}

pub(super) fn peer_address(socket: &OwnedFd) -> nix::Result<SocketAddr> {
    internet_address(&os::getpeername(socket.as_raw_fd())?).ok_or(Errno::EAFNOSUPPORT)
}

/// An IPv4 address that was mapped into IPv6 comes back as IPv4.
pub(super) fn internet_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
    let mut address = v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// Has the kernel fail `socket` once the peer's host has been silent for `timeout`.
///
/// The kernel counts in whole seconds and needs two: one of silence and one for a probe.
pub(crate) fn keep_alive(socket: &impl AsFd, timeout: Duration) -> Result<()> {
    const LONGEST_SECONDS: u64 = 24 * 24 * 3600;
    const LONGEST_IDLE_SECONDS: u32 = 32_767;
    let seconds = timeout.as_secs().clamp(2, LONGEST_SECONDS) as u32;
    let set = || {
        setsockopt(socket, sockopt::TcpKeepIdle, &(seconds / 2).min(LONGEST_IDLE_SECONDS))?;
        setsockopt(socket, sockopt::TcpKeepInterval, &1)?;
        // This takes the place of a count of probes. It is checked at each, so it ends just before one.
        setsockopt(socket, sockopt::TcpUserTimeout, &(seconds * 1000 - 100))?;
        setsockopt(socket, sockopt::KeepAlive, &true)
    };
    set().map_err(|errno| Error::os("turn on TCP keepalive", errno))
}
