//! The unique id: 128 bytes that tell a rank where its job's root listens.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::root;
use crate::net::{self, Credentials, DeviceChoice, DialTarget, HostId, ListenSocket, Service};
use crate::wire::{Reader, random};
use crate::{Config, Error, Result, Status};

const MARK: u8 = b'J';
const VERSION: u8 = 2;

/// Names one job. Whoever has it can join, so hand it only to the ranks.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId {
    token: [u8; 16],
    /// The root's host and network namespace. Ranks in the same one use loopback.
    host: HostId,
    port: u16,
    addresses: Vec<IpAddr>,
}

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes), which is that of NCCL's id.
    pub const LEN: usize = 128;
    /// Mark, version, token, host and port.
    const FIXED_LEN: usize = 2 + 16 + 16 + 2;

    /// Starts a root in this process, which need not be one of the ranks, and returns its id.
    ///
    /// The id holds the addresses of the devices that `NET_DEVICES` allows, as many as fit: 18
    /// of IPv4, or 5 of IPv6. It serves one job, which must start within a day.
    pub fn create(config: &Config) -> Result<Self> {
        let devices = DeviceChoice::for_control(config)?;
        let global = devices.advertised().into_iter().filter(|(_, subnet)| subnet.scope == 0);
        let mut addresses = Vec::from_iter(global.map(|(_, subnet)| subnet.ip));
        let mut room = Self::LEN - Self::FIXED_LEN;
        addresses.retain(|address| {
            let left = room.checked_sub(if address.is_ipv4() { 1 + 4 } else { 1 + 16 });
            left.inspect(|&left| room = left).is_some()
        });
        let mut id = Self { token: random()?, host: HostId::current(), port: 0, addresses };
        let socket = ListenSocket::everywhere(0, &id.credentials(config), config)?;
        id.port = socket.local_addr().map_or(0, |address| address.port());
        root::start(socket, id.credentials(config), config)?;
        Ok(id)
    }

    /// The id as bytes, to hand to the ranks.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes =
            [&[MARK, VERSION][..], &self.token, &self.host.to_bytes(), &self.port.to_le_bytes()]
                .concat();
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
        let (token, host) = (reader.array()?, HostId::from_bytes(reader.array()?));
        let port = reader.u16()?;
        let mut addresses = Vec::new();
        while reader.rest().iter().any(|&byte| byte != 0) {
            addresses.push(match reader.u8()? {
                4 => reader.array::<4>()?.into(),
                6 => reader.array::<16>()?.into(),
                _ => return Err(reader.malformed("holds an unknown kind of address")),
            });
        }
        Ok(Self { token, host, port, addresses })
    }

    pub(super) fn credentials(&self, config: &Config) -> Credentials {
        Credentials::token(Service::Bootstrap, self.token).and_secret(config)
    }

    pub(super) fn targets(&self, config: &Config) -> Result<Vec<DialTarget>> {
        let loopback = || DialTarget::from(net::loopback(self.port));
        let devices = DeviceChoice::for_control(config).unwrap_or_default();
        // An address that this host has too, such as a container bridge's, would connect locally. A
        // process listening there could relay the connection to the root and read it.
        let is_foreign = |&&ip: &&IpAddr| devices.own_addresses().all(|own| own != ip);
        let advertised = (self.addresses.iter().filter(is_foreign))
            .map(|&ip| devices.target(SocketAddr::new(ip, self.port)));
        let advertised = Vec::from_iter(advertised);
        let here = HostId::current();
        match here.difference(self.host) {
            None if here.is_same(self.host) => Ok(vec![loopback()]),
            // Without /proc the host is unknown, so try every address and let the handshake decide.
            None => Ok([loopback()].into_iter().chain(advertised).collect()),
            Some(place) if advertised.is_empty() => {
                let cause = format!(
                    "the job's root is {place}, and has no address of its own on a device that \
                     its RUCX_NET_DEVICES allows"
                );
                Err(Error::new(Status::Unreachable, cause))
            }
            Some(_) => Ok(advertised),
        }
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId(port {} of {:?})", self.port, self.addresses)
    }
}
