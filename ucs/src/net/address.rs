//! The addresses that control connections are made to.

use std::fmt;
use std::net::SocketAddr;

use nix::sys::socket::{SockaddrStorage, UnixAddr};

/// Somewhere to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DialTarget {
    /// The abstract Unix socket named after this number.
    Unix(u64),
    /// A TCP port.
    Tcp {
        /// The address to connect to.
        remote: SocketAddr,
        /// The address to connect from, if the kernel is not to choose.
        source: Option<SocketAddr>,
    },
}

impl From<SocketAddr> for DialTarget {
    fn from(remote: SocketAddr) -> Self {
        Self::Tcp { remote, source: None }
    }
}

impl fmt::Display for DialTarget {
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

pub(super) fn unix_address(name: u64) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(unix_name(name).as_bytes())
}

/// An IPv4 address that was mapped into IPv6 comes back as IPv4.
pub(super) fn internet_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
    let mut address = v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}
