//! Where an interface listens, as bytes for its address, and which ways lead there from here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use rucx_ucs::net::{Credentials, Device, HostId, ListenSocket, Subnet, Target, network_devices};
use rucx_ucs::wire::{Reader, random};
use rucx_ucs::{Config, Error, Result, Status};
use sha2::{Digest, Sha256};

const UNIX: u8 = b'U';
const TCP: u8 = b'T';
const VERSION: u8 = 1;
const MAX_ADDRESSES: usize = 24;
const MAX_TARGETS: usize = 48;
/// A route ends with a checksum, so that a damaged one never sends packets to a stranger.
const CHECKSUM_BYTES: usize = 4;

fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|index| digest[index])
}

#[derive(Debug)]
struct Route {
    host_id: HostId,
    listening: Listening,
}

#[derive(Debug)]
enum Listening {
    Unix(u64),
    /// Each address comes with a number that stands for its device.
    Tcp {
        port: u16,
        addresses: Vec<(u8, IpAddr)>,
    },
}

impl Route {
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            vec![if matches!(self.listening, Listening::Unix(_)) { UNIX } else { TCP }, VERSION];
        bytes.extend(self.host_id.to_bytes());
        match &self.listening {
            Listening::Unix(name) => bytes.extend(name.to_le_bytes()),
            Listening::Tcp { port, addresses } => {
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
        let host_id = HostId::from_bytes(reader.array()?);
        let listening = if mark == UNIX {
            Listening::Unix(reader.u64()?)
        } else {
            let (port, count) = (reader.u16()?, reader.u8()?);
            let addresses = (0..count).map(|_| match reader.array()? {
                [device, 0] => Ok((device, reader.array::<4>()?.into())),
                [device, _] => Ok((device, reader.array::<16>()?.into())),
            });
            Listening::Tcp { port, addresses: addresses.collect::<Result<_>>()? }
        };
        let (contents, checksum) = bytes.split_at(bytes.len() - reader.rest().len());
        if checksum != digest::<CHECKSUM_BYTES>(contents) {
            return Err(reader.malformed("is truncated or damaged"));
        }
        Ok(Self { host_id, listening })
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

/// An interface's own host and devices, from which it plans the ways to its peers.
#[derive(Debug)]
pub(super) struct Router {
    host_id: HostId,
    mark: u8,
    /// The devices that may be used.
    devices: Vec<Device>,
    /// The addresses of all devices.
    own: Vec<IpAddr>,
    route: Vec<u8>,
}

impl Router {
    pub(super) fn listen_unix() -> Result<(Self, ListenSocket)> {
        let (host_id, name) = (HostId::current(), u64::from_le_bytes(random()?));
        let route = Route { host_id, listening: Listening::Unix(name) }.to_bytes();
        let router = Self { host_id, mark: UNIX, devices: Vec::new(), own: Vec::new(), route };
        Ok((router, ListenSocket::unix(name)?))
    }

    pub(super) fn listen_tcp(
        config: &Config,
        device: Option<&str>,
        carries_data: bool,
        credentials: &Credentials,
    ) -> Result<(Self, ListenSocket)> {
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
        let mut router = Self::among(HostId::current(), all, allowed);
        let mut addresses = router.advertised();
        let listen = |address| ListenSocket::tcp(address, credentials);
        let listener = match addresses[..] {
            [] => {
                let cause = "no allowed network device is up and has an address, not even loopback";
                return Err(Error::new(Status::NoDevice, cause));
            }
            // Nobody else can call, so nobody else needs to see the port.
            [(_, only)] if only.is_loopback() => listen((only, 0).into())?,
            _ if addresses.iter().all(|(_, ip)| ip.is_ipv4()) => {
                listen((Ipv4Addr::UNSPECIFIED, 0).into())?
            }
            _ => listen((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| {
                addresses.retain(|(_, ip)| ip.is_ipv4());
                listen((Ipv4Addr::UNSPECIFIED, 0).into())
            })?,
        };
        let port = listener.local_addr().map_or(0, |address| address.port());
        let listening = Listening::Tcp { port, addresses };
        router.route = Route { host_id: router.host_id, listening }.to_bytes();
        Ok((router, listener))
    }

    fn among(host_id: HostId, mut devices: Vec<Device>, allowed: impl Fn(&str) -> bool) -> Self {
        let own = devices.iter().flat_map(|device| &device.addresses).map(|it| it.ip).collect();
        devices.retain(|device| allowed(&device.name));
        Self { host_id, mark: TCP, devices, own, route: Vec::new() }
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
        let Route { host_id, listening } = Route::parse(route, self.mark)?;
        let difference = self.host_id.difference(host_id);
        let plan = match listening {
            Listening::Unix(_) if difference.is_some() => Plan::default(),
            Listening::Unix(name) => Plan { targets: vec![Target::Unix(name)], ..Plan::default() },
            Listening::Tcp { port, addresses } => self.plan_tcp(host_id, port, &addresses),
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

    fn plan_tcp(&self, host_id: HostId, port: u16, addresses: &[(u8, IpAddr)]) -> Plan {
        let mut plan = Plan::default();
        let mut ranked = Vec::new();
        let (mut used_here, mut used_there) = (Vec::new(), Vec::new());
        for &(their_device, ip) in addresses {
            let remote = SocketAddr::new(ip, port);
            if ip.is_loopback() {
                if self.host_id.difference(host_id).is_none() {
                    ranked.push((Rank::Loopback, remote));
                }
            } else if self.host_id.is_same(host_id) {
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

    fn id(boot: u64, namespace: u64) -> HostId {
        HostId::from_bytes([boot, namespace].map(u64::to_le_bytes).concat().try_into().unwrap())
    }

    /// A host with one address on each device. Nothing here touches a socket.
    fn host(host_id: HostId, addresses: &[&str]) -> Router {
        let devices = addresses.iter().zip(1..).map(|(ip, index)| {
            let ip: IpAddr = ip.parse().unwrap();
            let mask = if ip.is_ipv4() { "255.255.255.0" } else { "ffff:ffff::" }.parse().unwrap();
            let scope = if is_link_local(ip) { index } else { 0 };
            let (name, addresses) = (format!("dev{index}"), vec![Subnet { ip, mask, scope }]);
            Device { name, is_loopback: ip.is_loopback(), is_running: true, addresses }
        });
        let mut host = Router::among(host_id, devices.collect(), |_| true);
        let listening = Listening::Tcp { port: 7, addresses: host.advertised() };
        host.route = Route { host_id, listening }.to_bytes();
        host
    }

    fn names(targets: &[Target]) -> Vec<String> {
        targets.iter().map(Target::to_string).collect()
    }

    #[test]
    fn the_same_namespace_uses_loopback_alone() {
        let host = host(id(1, 1), &["10.0.0.1", "::1", "127.0.0.1"]);
        assert_eq!(names(&host.plan(host.route()).unwrap().targets), ["127.0.0.1:7"]);
    }

    #[test]
    fn another_host_is_tried_nearest_first_and_never_at_a_shared_address() {
        let ours = host(id(1, 1), &["172.17.0.1", "10.0.0.1", "10.0.1.1", "fe80::1", "127.0.0.1"]);
        let theirs = host(
            id(2, 1),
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
        let theirs = host(id(1, 2), &["127.0.0.1"]);
        let error = host(id(1, 1), &["127.0.0.1"]).plan(theirs.route()).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.cause().contains("another network namespace"), "{error}");
    }

    #[test]
    fn every_truncation_and_every_damaged_byte_is_caught() {
        let host = host(id(1, 1), &["10.0.0.1", "fd00::1", "127.0.0.1"]);
        for index in 0..host.route().len() {
            let mut damaged = host.route().to_vec();
            damaged[index] ^= 1;
            for route in [&damaged[..], &host.route()[..index]] {
                assert_eq!(host.plan(route).unwrap_err().status(), Status::InvalidAddr);
            }
        }
    }
}
