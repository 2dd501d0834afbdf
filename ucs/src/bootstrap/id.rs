//! The 128 bytes that lead a rank to its job's root.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;

use super::greeting::{Credentials, digest};
use super::root;
use super::socket::{Listener, Place};
use crate::wire::{Reader, random};
use crate::{Config, Error, Result, Status};

const MARK: u8 = b'J';
const VERSION: u8 = 1;

/// Names one job. Whoever has it can join, so hand it only to the ranks.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId {
    token: [u8; 16],
    /// The root's host and network namespace. Ranks in the same one use loopback.
    namespace: [u8; 8],
    port: u16,
    addresses: Vec<IpAddr>,
}

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes), which is that of NCCL's id.
    pub const LEN: usize = 128;
    /// Mark, version, token, namespace and port.
    const FIXED_LEN: usize = 2 + 16 + 8 + 2;

    /// Starts a root in this process, which need not be one of the ranks, and returns its id.
    ///
    /// The id holds the addresses of the devices that `NET_DEVICES` allows, as many as fit: 20
    /// of IPv4, or 5 of IPv6. It serves one job, which must start within a day.
    pub fn create(config: &Config) -> Result<Self> {
        let mut addresses = advertised_addresses(config)?;
        let mut room = Self::LEN - Self::FIXED_LEN;
        addresses.retain(|address| {
            let left = room.checked_sub(if address.is_ipv4() { 1 + 4 } else { 1 + 16 });
            left.inspect(|&left| room = left).is_some()
        });
        let (token, (listener, loopback)) = (random()?, Listener::everywhere(0)?);
        root::start(listener, Credentials::new(token, config), config)?;
        Ok(Self {
            token,
            namespace: namespace().unwrap_or([0; 8]),
            port: loopback.port(),
            addresses,
        })
    }

    /// The id as bytes, to hand to the ranks.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes =
            [&[MARK, VERSION][..], &self.token, &self.namespace, &self.port.to_le_bytes()].concat();
        for address in &self.addresses {
            match address {
                IpAddr::V4(address) => bytes.extend([4].into_iter().chain(address.octets())),
                IpAddr::V6(address) => bytes.extend([6].into_iter().chain(address.octets())),
            }
        }
        std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
    }

    /// The id that [`to_bytes`](Self::to_bytes) made `bytes` from.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "unique id");
        reader.expect_format(MARK, VERSION)?;
        if bytes.len() != Self::LEN {
            return Err(reader.malformed(&format!("has {} bytes, not {}", bytes.len(), Self::LEN)));
        }
        let (token, namespace, port) = (reader.array()?, reader.array()?, reader.u16()?);
        let mut addresses = Vec::new();
        while reader.rest().iter().any(|&byte| byte != 0) {
            addresses.push(match reader.u8()? {
                4 => reader.array::<4>()?.into(),
                6 => reader.array::<16>()?.into(),
                _ => return Err(reader.malformed("holds an unknown kind of address")),
            });
        }
        Ok(Self { token, namespace, port, addresses })
    }

    pub(super) fn token(&self) -> [u8; 16] {
        self.token
    }

    pub(super) fn places(&self) -> Result<Vec<Place>> {
        let place = |address: IpAddr| Place::Tcp(SocketAddr::new(address, self.port));
        let loopback = Place::Tcp(super::socket::loopback(self.port));
        let advertised = self.addresses.iter().copied().map(place);
        match namespace().filter(|_| self.namespace != [0; 8]) {
            Some(ours) if ours == self.namespace => Ok(vec![loopback]),
            // Without /proc there is no telling, and the greeting has to.
            None => Ok([loopback].into_iter().chain(advertised).collect()),
            Some(_) if self.addresses.is_empty() => {
                let cause = "the job's root is on another host, and has no address on a device \
                             that its RUCX_NET_DEVICES allows";
                Err(Error::new(Status::Unreachable, cause))
            }
            Some(_) => Ok(advertised.collect()),
        }
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId(port {} of {:?})", self.port, self.addresses)
    }
}

fn namespace() -> Option<[u8; 8]> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let network = std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
    digest("namespace", &format!("{boot} {network}")).first_chunk().copied()
}

/// The addresses by which another host may reach this one, IPv4 first.
fn advertised_addresses(config: &Config) -> Result<Vec<IpAddr>> {
    let interfaces =
        nix::ifaddrs::getifaddrs().map_err(|errno| Error::os("list network devices", errno))?;
    let usable = interfaces.filter(|interface| {
        interface.flags.contains(InterfaceFlags::IFF_UP)
            && !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK)
    });
    let (allowed, others): (Vec<_>, Vec<_>) =
        usable.partition(|interface| config.allows_device(&interface.interface_name));
    // A list of RDMA ports alone says nothing about which IP devices to use.
    let requested = config.net_devices().requested();
    let only_ports = !requested.is_empty() && requested.iter().all(|name| name.contains(':'));
    let chosen = if only_ports { others } else { allowed };
    let addresses = chosen.into_iter().filter_map(|interface| {
        let address = interface.address?;
        let v6 = address.as_sockaddr_in6().map(|address| address.ip());
        let v6 = v6.filter(|address| !address.is_unicast_link_local()).map(IpAddr::from);
        v6.or(address.as_sockaddr_in().map(|address| address.ip().into()))
    });
    let mut addresses: Vec<_> = addresses.collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}
