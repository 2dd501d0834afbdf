//! Where every control and data socket is opened and bound. All are non-blocking and
//! close-on-exec.
//!
//! TCP cannot identify a local peer, since the process that owns a socket may be a proxy for
//! anyone. So a TCP listener that admits its own user has an *alias*: an abstract Unix socket named
//! after its address. A dialler on the listener's host reconnects there, where the kernel supplies
//! credentials.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    self as os, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, getsockopt,
    setsockopt, sockopt,
};
use nix::unistd::geteuid;

use super::address::{DialTarget, internet_address, unix_address};
use super::devices::has_device_down;
use super::task::{Io, after};
use super::{Credentials, digest};
use crate::wire::random;
use crate::{Config, Error, Interest, Result, Status, descriptors};

/// How long to wait for room in a Unix listener's backlog, for which there is no event.
const BACKLOG_PAUSE: Duration = Duration::from_millis(5);
/// How long one socket waits for the answer to its SYN before a new socket replaces it. TCP's own
/// exponential back-off would miss the end of an outage.
const SYN_TIME: Duration = Duration::from_millis(1900);
/// How many milliseconds to wait for the last listener on a port to release its alias.
const ALIAS_TRIES: usize = 500;

fn open(family: AddressFamily) -> nix::Result<OwnedFd> {
    descriptors::occupy_closed_streams();
    os::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)
        .map(descriptors::move_high)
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

/// A socket that listens, for an [`Acceptor`](super::Acceptor) to serve.
#[derive(Debug)]
pub struct ListenSocket {
    /// The socket, and its alias if it has one.
    pub(super) sockets: Vec<OwnedFd>,
    target: DialTarget,
}

impl ListenSocket {
    /// Listens on the abstract Unix socket named after `name`, which leaves nothing behind.
    pub fn unix(name: u64) -> Result<Self> {
        let socket =
            listen_unix(name).map_err(|errno| Error::os("listen on a Unix socket", errno))?;
        Ok(Self { sockets: vec![socket], target: DialTarget::Unix(name) })
    }

    /// Listens on `address` for clients with `credentials`.
    ///
    /// Port 0 picks a free one from `RUCX_TCP_PORT_RANGE`, and `[::]` takes IPv4 too. A port in use
    /// gives `Busy`.
    pub fn tcp(
        mut address: SocketAddr,
        credentials: &Credentials,
        config: &Config,
    ) -> Result<Self> {
        let Some(range) = config.tcp_port_range().filter(|_| address.port() == 0) else {
            return Self::bind(address, credentials);
        };
        // A random start keeps the ranks of a host from all trying the same ports.
        let start = usize::from(u16::from_ne_bytes(random()?)) % range.len();
        for port in range.clone().cycle().skip(start).take(range.len()) {
            address.set_port(port);
            match Self::bind(address, credentials) {
                Err(error) if error.status() == Status::Busy => {}
                outcome => return outcome,
            }
        }
        let cause = format!(
            "every port from {} to {} is in use; widen UCX_TCP_PORT_RANGE or RUCX_TCP_PORT_RANGE",
            range.start(),
            range.end()
        );
        Err(Error::new(Status::ExceedsLimit, cause))
    }

    fn bind(address: SocketAddr, credentials: &Credentials) -> Result<Self> {
        let failed = |errno| Error::os(format_args!("listen on {address}"), errno);
        let socket = bind_tcp(address).map_err(failed)?;
        let bound = local_address(&socket).map_err(failed)?;
        // Bound before `listen`, so that any client that reaches the port finds the alias too.
        let alias = credentials.admits_same_user().then(|| listen_on_alias(bound)).transpose();
        let alias = alias.map_err(failed)?.flatten();
        os::listen(&socket, Backlog::MAXALLOWABLE).map_err(failed)?;
        Ok(Self { sockets: [socket].into_iter().chain(alias).collect(), target: bound.into() })
    }

    /// Listens on `port` of every address, of IPv6 too if this host has it.
    pub fn everywhere(port: u16, credentials: &Credentials, config: &Config) -> Result<Self> {
        match Self::tcp((Ipv6Addr::UNSPECIFIED, port).into(), credentials, config) {
            Err(error) if error.status() == Status::Unsupported => {
                Self::tcp((Ipv4Addr::UNSPECIFIED, port).into(), credentials, config)
            }
            outcome => outcome,
        }
    }

    /// Its TCP address, with the port filled in.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        match self.target {
            DialTarget::Tcp { remote, .. } => Some(remote),
            DialTarget::Unix(_) => None,
        }
    }

    /// Where a dialler on this host finds it.
    pub fn target(&self) -> DialTarget {
        match self.local_addr() {
            Some(address) if address.ip().is_unspecified() => loopback(address.port()).into(),
            _ => self.target,
        }
    }
}

fn listen_unix(name: u64) -> nix::Result<OwnedFd> {
    let socket = open(AddressFamily::Unix)?;
    os::bind(socket.as_raw_fd(), &unix_address(name)?)?;
    os::listen(&socket, Backlog::MAXALLOWABLE).map(|()| socket)
}

/// Every port that rucx listens on is taken here.
fn bind_tcp(address: SocketAddr) -> nix::Result<OwnedFd> {
    let socket = open_tcp(address)?;
    setsockopt(&socket, sockopt::ReuseAddr, &(address.port() != 0))?;
    os::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    // Accepted sockets inherit this, so that a successor can take the port while they linger.
    setsockopt(&socket, sockopt::ReuseAddr, &true).map(|()| socket)
}

fn alias_name(address: SocketAddr) -> u64 {
    let host = Some(address.ip()).filter(|ip| !ip.is_unspecified());
    digest(format!("alias {} {}", host.map_or("*".into(), |ip| ip.to_string()), address.port()))
}

/// `None` if the alias cannot be bound. Clients of the same user must then prove the secret too.
fn listen_on_alias(address: SocketAddr) -> nix::Result<Option<OwnedFd>> {
    let mut tries = 1..ALIAS_TRIES;
    loop {
        match listen_unix(alias_name(address)) {
            Ok(socket) => return Ok(Some(socket)),
            Err(Errno::EADDRINUSE) if tries.next().is_some() => {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(errno @ (Errno::EMFILE | Errno::ENFILE)) => return Err(errno),
            Err(errno) => {
                crate::log!(
                    warn,
                    "cannot open the Unix socket that goes with {address} ({errno}), so even this \
                     user's processes on this host must prove RUCX_SECRET or the key file"
                );
                return Ok(None);
            }
        }
    }
}

/// A connection to the alias of the listener that `socket` has reached, if that is this user's.
pub(super) async fn connect_to_alias(io: &Io, socket: &OwnedFd) -> Result<Option<Arc<OwnedFd>>> {
    let (Ok(local), Ok(remote)) = (local_address(socket), peer_address(socket)) else {
        return Ok(None);
    };
    if local.ip() != remote.ip() && !remote.ip().is_loopback() {
        return Ok(None);
    }
    for listener in [remote, (Ipv4Addr::UNSPECIFIED, remote.port()).into()] {
        match connect(io, DialTarget::Unix(alias_name(listener))).await {
            Ok(alias) if peer_is_same_user(&alias) => return Ok(Some(alias)),
            Err(error) if error.status() == Status::ExceedsLimit => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

/// Whether the kernel names this process's user as the peer of a Unix socket.
pub(super) fn peer_is_same_user(socket: &OwnedFd) -> bool {
    let Ok(peer) = getsockopt(socket, sockopt::PeerCredentials) else { return false };
    let is_this_process = peer.pid().cast_unsigned() == std::process::id();
    peer.uid() == geteuid().as_raw() && (is_this_process || !is_overflow_user(peer.uid()))
}

/// Whether `user` is the overflow uid, as which a user namespace shows every unmapped user.
fn is_overflow_user(user: u32) -> bool {
    static OVERFLOW_USER: OnceLock<u32> = OnceLock::new();
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = || read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65_534);
    user == *OVERFLOW_USER.get_or_init(overflow)
        && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

/// `port` on loopback: that of IPv4, unless this host has no route even to that.
pub(crate) fn loopback(port: u16) -> SocketAddr {
    let ipv4 = (Ipv4Addr::LOCALHOST, port).into();
    match probe_route(ipv4).map_err(|error| error.raw_os_error().map(Errno::from_raw)) {
        Err(Some(Errno::ENETUNREACH | Errno::EAFNOSUPPORT)) => (Ipv6Addr::LOCALHOST, port).into(),
        _ => ipv4,
    }
}

pub(super) async fn connect(io: &Io, target: DialTarget) -> Result<Arc<OwnedFd>> {
    let failed = |errno| Error::os("connect", errno);
    match target {
        DialTarget::Unix(name) => {
            let socket = open(AddressFamily::Unix).map_err(failed)?;
            loop {
                match os::connect(socket.as_raw_fd(), &unix_address(name).map_err(failed)?) {
                    Err(Errno::EAGAIN) => io.sleep(BACKLOG_PAUSE).await,
                    outcome => return outcome.map(|()| Arc::new(socket)).map_err(failed),
                }
            }
        }
        DialTarget::Tcp { remote, source } => loop {
            let socket = Arc::new(start_connecting(remote, source).map_err(failed)?);
            let answer = async {
                while !is_connected(&socket).map_err(failed)? {
                    io.ready(&socket, Interest::Write).await?;
                }
                Ok::<_, Error>(())
            };
            if let Some(outcome) = io.within(after(SYN_TIME), answer).await {
                return outcome.map(|()| socket);
            }
        },
    }
}

/// Whether `connect` failed in a way that an outage explains: nobody answered for the address, a
/// router has lost its route, or a device is down. Any other missing route is permanent.
pub(super) fn is_outage(error: &Error, target: DialTarget) -> bool {
    let DialTarget::Tcp { remote, .. } = target else { return false };
    let source =
        std::error::Error::source(error).and_then(|it| it.downcast_ref::<std::io::Error>());
    let errno = source.and_then(std::io::Error::raw_os_error).map(Errno::from_raw);
    match errno {
        Some(Errno::ENETUNREACH) => probe_route(remote).is_ok() || has_device_down(remote.ip()),
        _ => matches!(errno, Some(Errno::EHOSTUNREACH | Errno::EHOSTDOWN | Errno::ETIMEDOUT)),
    }
}

/// Connecting a datagram socket only looks up the route.
fn probe_route(remote: SocketAddr) -> std::io::Result<()> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0))?.connect(remote)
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
            // It connected and was closed. Reading will show what the listener sent first.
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

/// Has closing `socket` reset its connection, and drop what is unacknowledged.
pub fn reset_on_close(socket: &impl std::os::fd::AsFd) {
    // If this fails, the socket closes in the ordinary way.
    _ = setsockopt(socket, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 });
}
