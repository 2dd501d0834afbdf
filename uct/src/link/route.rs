//! Where a switchboard listens, as bytes for its address, and which ways lead there from here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rucx_ucs::wire::{Reader, random};
use rucx_ucs::{Config, Error, Result, Status};
use sha2::{Digest, Sha256};

use super::devices::{Device, Subnet, network_devices};
use super::socket::{self, Target};

const UNIX: u8 = b'U';
const TCP: u8 = b'T';
const VERSION: u8 = 1;
const MAX_ADDRESSES: usize = 24;
const MAX_TARGETS: usize = 48;
/// A route ends with a checksum, so that a damaged one never sends packets to a stranger.
const CHECKSUM_BYTES: usize = 4;

/// A running kernel and a network namespace in it. Either is zero where `/proc` does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place {
    boot: u64,
    namespace: u64,
}

impl Place {
    fn here() -> Self {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
            .map_or(0, |id| u64::from_le_bytes(digest(&id)));
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        Self { boot, namespace }
    }

    /// How `other` is known to differ.
    fn difference(self, other: Self) -> Option<&'static str> {
        let differ = |ours, theirs| ours != 0 && theirs != 0 && ours != theirs;
        if differ(self.boot, other.boot) {
            Some("on another host")
        } else {
            differ(self.namespace, other.namespace).then_some("in another network namespace")
        }
    }

    fn is_surely(self, other: Self) -> bool {
        self == other && self.boot != 0 && self.namespace != 0
    }
}

fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|index| digest[index])
}

#[derive(Debug)]
struct Route {
    place: Place,
    door: Door,
}

#[derive(Debug)]
enum Door {
    Unix(u64),
    /// Each address comes with a number that stands for its device.
    Tcp {
        port: u16,
        addresses: Vec<(u8, IpAddr)>,
    },
}

impl Route {
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![if matches!(self.door, Door::Unix(_)) { UNIX } else { TCP }, VERSION];
        bytes.extend(self.place.boot.to_le_bytes());
        bytes.extend(self.place.namespace.to_le_bytes());
        match &self.door {
            Door::Unix(name) => bytes.extend(name.to_le_bytes()),
            Door::Tcp { port, addresses } => {
                bytes.extend(port.to_le_bytes());
                bytes.push(addresses.len() as u8);
                for &(device, ip) in addresses {
                    bytes.extend([device, ip.is_ipv6().into()]);
                    match ip {
                        IpAddr::V4(ip) => bytes.extend(ip.octets()),
                        IpAddr::V6(ip) => bytes.extend(ip.octets()),
                    }
                }
            }
        }
        bytes.extend(digest::<CHECKSUM_BYTES>(&bytes));
        bytes
    }

    fn parse(bytes: &[u8], mark: u8) -> Result<Self> {
        let mut reader = Reader::new(bytes, "address");
        reader.expect_format(mark, VERSION)?;
        let place = Place { boot: reader.u64()?, namespace: reader.u64()? };
        let door = if mark == UNIX {
            Door::Unix(reader.u64()?)
        } else {
            let (port, count) = (reader.u16()?, reader.u8()?);
            let addresses = (0..count).map(|_| match reader.array()? {
                [device, 0] => Ok((device, reader.array::<4>()?.into())),
                [device, _] => Ok((device, reader.array::<16>()?.into())),
            });
            Door::Tcp { port, addresses: addresses.collect::<Result<_>>()? }
        };
        let (contents, checksum) = bytes.split_at(bytes.len() - reader.rest().len());
        if checksum != digest::<CHECKSUM_BYTES>(contents) {
            return Err(reader.malformed("is truncated or damaged"));
        }
        Ok(Self { place, door })
    }
}

/// The ways to a peer.
#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Best first, and never empty.
    pub(super) targets: Vec<Target>,
    /// The peer's addresses that this side has too, like a container bridge's. They lead nowhere.
    pub(super) shadowed: Vec<Target>,
    /// Ways that share no device, at either end.
    pub(super) paths: Vec<Target>,
}

/// A switchboard's own position, from which it judges the routes of others.
#[derive(Debug)]
pub(super) struct Vantage {
    place: Place,
    mark: u8,
    /// The devices that may be used.
    devices: Vec<Device>,
    /// The addresses of all devices.
    own: Vec<IpAddr>,
    route: Vec<u8>,
}

impl Vantage {
    pub(super) fn listen_unix() -> Result<(Self, OwnedFd)> {
        let (place, name) = (Place::here(), u64::from_le_bytes(random()?));
        let route = Route { place, door: Door::Unix(name) }.to_bytes();
        let vantage = Self { place, mark: UNIX, devices: Vec::new(), own: Vec::new(), route };
        Ok((vantage, socket::listen_unix(name)?))
    }

    pub(super) fn listen_tcp(
        config: &Config,
        device: Option<&str>,
        carries_data: bool,
    ) -> Result<(Self, OwnedFd)> {
        let all = network_devices()?;
        if let Some(name) = device.filter(|&name| all.iter().all(|device| device.name != name)) {
            let names: Vec<_> = all.iter().map(|device| &*device.name).collect();
            let cause = format!("no network device {name} is up; there are: {}", names.join(", "));
            return Err(Error::new(Status::NoDevice, cause));
        }
        // Settings that name only an RDMA adapter must not cut off its control connections.
        let any = !carries_data && !all.iter().any(|device| config.allows_device(&device.name));
        let allowed =
            |name: &str| device.map_or_else(|| any || config.allows_device(name), |it| it == name);
        let mut vantage = Self::among(Place::here(), all, allowed);
        let mut addresses = vantage.advertised();
        let (listener, bound) = match addresses[..] {
            [] => {
                let cause = "no allowed network device is up and has an address, not even loopback";
                return Err(Error::new(Status::NoDevice, cause));
            }
            // Nobody else can call, so nobody else needs to see the port.
            [(_, only)] if only.is_loopback() => socket::listen_tcp((only, 0).into())?,
            _ if addresses.iter().all(|(_, ip)| ip.is_ipv4()) => {
                socket::listen_tcp((Ipv4Addr::UNSPECIFIED, 0).into())?
            }
            _ => socket::listen_tcp((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| {
                addresses.retain(|(_, ip)| ip.is_ipv4());
                socket::listen_tcp((Ipv4Addr::UNSPECIFIED, 0).into())
            })?,
        };
        let door = Door::Tcp { port: bound.port(), addresses };
        vantage.route = Route { place: vantage.place, door }.to_bytes();
        Ok((vantage, listener))
    }

    fn among(place: Place, mut devices: Vec<Device>, allowed: impl Fn(&str) -> bool) -> Self {
        let own = devices.iter().flat_map(|device| &device.addresses).map(|it| it.ip).collect();
        devices.retain(|device| allowed(&device.name));
        Self { place, mark: TCP, devices, own, route: Vec::new() }
    }

    /// One loopback address, then those of the allowed devices. A link-local one is a last resort.
    fn advertised(&self) -> Vec<(u8, IpAddr)> {
        let loopback = self.own.iter().filter(|ip| ip.is_loopback()).min();
        let others = self.devices.iter().zip(1..=u8::MAX).flat_map(|(device, number)| {
            let has_better = device.addresses.iter().any(|subnet| subnet.scope == 0);
            let worthwhile =
                move |it: &&Subnet| !it.ip.is_loopback() && (it.scope == 0 || !has_better);
            device.addresses.iter().filter(worthwhile).map(move |subnet| (number, subnet.ip))
        });
        let mut addresses: Vec<_> = loopback.map(|&ip| (0, ip)).into_iter().chain(others).collect();
        addresses.sort_by_key(|&(_, ip)| is_link_local(ip));
        addresses.truncate(MAX_ADDRESSES);
        addresses
    }

    pub(super) fn route(&self) -> &[u8] {
        &self.route
    }

    pub(super) fn plan(&self, route: &[u8]) -> Result<Plan> {
        let Route { place, door } = Route::parse(route, self.mark)?;
        let difference = self.place.difference(place);
        let plan = match door {
            Door::Unix(_) if difference.is_some() => Plan::default(),
            Door::Unix(name) => Plan { targets: vec![Target::Unix(name)], ..Plan::default() },
            Door::Tcp { port, addresses } => self.plan_tcp(place, port, &addresses),
        };
        if plan.targets.is_empty() {
            let mut cause = format!("the peer is {}", difference.unwrap_or("on this host"));
            if self.mark == TCP {
                cause += ", and has no IP address that leads there";
            }
            for target in &plan.shadowed {
                cause += &format!("; {target} is an address of this side too");
            }
            return Err(Error::new(Status::Unreachable, cause));
        }
        Ok(plan)
    }

    fn plan_tcp(&self, place: Place, port: u16, addresses: &[(u8, IpAddr)]) -> Plan {
        let mut plan = Plan::default();
        let mut ranked = Vec::new();
        let (mut used_here, mut used_there) = (Vec::new(), Vec::new());
        for &(their_device, ip) in addresses {
            let remote = SocketAddr::new(ip, port);
            if ip.is_loopback() {
                if self.place.difference(place).is_none() {
                    ranked.push((Rank::Loopback, remote));
                }
            } else if self.place.is_surely(place) {
                // Loopback will do.
            } else if self.own.contains(&ip) {
                plan.shadowed.push(remote.into());
            } else if let (IpAddr::V6(ip), true) = (ip, is_link_local(ip)) {
                let scopes = self.subnets().map(|(_, it)| it.scope).filter(|&scope| scope != 0);
                let scoped = |scope| SocketAddrV6::new(ip, port, 0, scope).into();
                ranked.extend(scopes.map(|scope| (Rank::LinkLocal, scoped(scope))));
            } else {
                let nearby = || self.subnets().filter(|(_, subnet)| subnet.contains(ip));
                ranked.push((nearby().next().map_or(Rank::Routed, |_| Rank::Nearby), remote));
                let unused =
                    nearby().find(|(it, _)| it.is_running && !used_here.contains(&&it.name));
                if let Some((device, subnet)) =
                    unused.filter(|_| !used_there.contains(&their_device))
                {
                    used_here.push(&device.name);
                    used_there.push(their_device);
                    plan.paths.push(Target::Tcp { remote, source: Some((subnet.ip, 0).into()) });
                }
            }
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        plan.targets = ranked.into_iter().take(MAX_TARGETS).map(|(_, to)| to.into()).collect();
        plan
    }

    fn subnets(&self) -> impl Iterator<Item = (&Device, &Subnet)> {
        self.devices.iter().flat_map(|device| device.addresses.iter().map(move |it| (device, it)))
    }
}

/// Only the order of attempts. The handshake decides who is the peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Loopback,
    /// In the subnet of an allowed device.
    Nearby,
    Routed,
    LinkLocal,
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: Place = Place { boot: 1, namespace: 1 };

    /// A host with one address on each device. Nothing here touches a socket.
    fn host(place: Place, addresses: &[&str]) -> Vantage {
        let devices = addresses.iter().zip(1..).map(|(ip, index)| {
            let ip: IpAddr = ip.parse().unwrap();
            let mask = if ip.is_ipv4() { "255.255.255.0" } else { "ffff:ffff::" }.parse().unwrap();
            let scope = if is_link_local(ip) { index } else { 0 };
            let (name, addresses) = (format!("dev{index}"), vec![Subnet { ip, mask, scope }]);
            Device { name, is_loopback: ip.is_loopback(), is_running: true, addresses }
        });
        let mut host = Vantage::among(place, devices.collect(), |_| true);
        let door = Door::Tcp { port: 7, addresses: host.advertised() };
        host.route = Route { place, door }.to_bytes();
        host
    }

    fn names(targets: &[Target]) -> Vec<String> {
        targets.iter().map(Target::to_string).collect()
    }

    #[test]
    fn the_same_namespace_uses_loopback_alone() {
        let host = host(HERE, &["10.0.0.1", "::1", "127.0.0.1"]);
        assert_eq!(names(&host.plan(host.route()).unwrap().targets), ["127.0.0.1:7"]);
    }

    #[test]
    fn another_host_is_tried_nearest_first_and_never_at_a_shared_address() {
        let ours = host(HERE, &["172.17.0.1", "10.0.0.1", "10.0.1.1", "fe80::1", "127.0.0.1"]);
        let theirs = host(
            Place { boot: 2, ..HERE },
            &["fe80::2", "172.17.0.1", "10.9.9.9", "10.0.0.2", "10.0.0.3", "10.0.1.2", "127.0.0.1"],
        );
        let plan = ours.plan(theirs.route()).unwrap();
        let expected = ["10.0.0.2:7", "10.0.0.3:7", "10.0.1.2:7", "10.9.9.9:7", "[fe80::2%4]:7"];
        assert_eq!(names(&plan.targets), expected);
        assert_eq!(names(&plan.shadowed), ["172.17.0.1:7"]);
        assert_eq!(names(&plan.paths), ["10.0.0.2:7", "10.0.1.2:7"]);
    }

    #[test]
    fn loopback_does_not_lead_into_another_namespace() {
        let theirs = host(Place { namespace: 2, ..HERE }, &["127.0.0.1"]);
        let error = host(HERE, &["127.0.0.1"]).plan(theirs.route()).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.cause().contains("another network namespace"), "{error}");
    }

    #[test]
    fn every_truncation_and_every_damaged_byte_is_caught() {
        let host = host(HERE, &["10.0.0.1", "fd00::1", "127.0.0.1"]);
        for index in 0..host.route().len() {
            let mut damaged = host.route().to_vec();
            damaged[index] ^= 1;
            for route in [&damaged[..], &host.route()[..index]] {
                assert_eq!(host.plan(route).unwrap_err().status(), Status::InvalidAddr);
            }
        }
    }
}
