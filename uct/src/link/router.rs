//! Which IP addresses an interface advertises, and which of a peer's addresses it dials.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use rucx_ucs::net::{Credentials, DeviceChoice, DialTarget, HostId, ListenSocket, network_devices};
use rucx_ucs::wire::random;
use rucx_ucs::{Config, Error, Result, Status};

use super::route::{IpList, Listening, MAX_DEVICE_NUMBER, Route};

/// Not counting loopback.
const MAX_ADDRESSES: usize = 32;
const MAX_TARGETS: usize = 48;

/// The targets to try for a peer.
#[derive(Debug, Default)]
pub(super) struct DialPlan {
    /// Best first.
    pub(super) targets: Vec<DialTarget>,
    /// Targets whose traffic may leave by a device that the settings exclude. They are tried last.
    pub(super) fallbacks: Vec<DialTarget>,
    /// The peer's addresses that this host has too, such as a container bridge's. They are not
    /// dialled.
    pub(super) shadowed: Vec<DialTarget>,
    /// Targets that share no device at either end, for striping.
    pub(super) paths: Vec<DialTarget>,
}

/// An interface's own host and devices, from which it plans its dials.
#[derive(Debug)]
pub(super) struct Router {
    host_id: HostId,
    /// `None` for a Unix socket.
    devices: Option<DeviceChoice>,
    route: Vec<u8>,
}

impl Router {
    pub(super) fn listen_unix() -> Result<(Self, ListenSocket)> {
        let (host_id, name) = (HostId::current(), u64::from_le_bytes(random()?));
        let route = Route { host_id, listening: Listening::Unix(name) }.to_bytes();
        Ok((Self { host_id, devices: None, route }, ListenSocket::unix(name)?))
    }

    pub(super) fn listen_tcp(
        config: &Config,
        device: Option<&str>,
        carries_data: bool,
        credentials: &Credentials,
    ) -> Result<(Self, ListenSocket)> {
        let devices = match device {
            Some(only) => {
                let all = network_devices()?;
                if all.iter().all(|device| device.name != only) {
                    let names = Vec::from_iter(all.iter().map(|device| &*device.name)).join(", ");
                    let cause = format!("no network device {only} is up; there are: {names}");
                    return Err(Error::new(Status::NoDevice, cause));
                }
                DeviceChoice::among(all, config, |name| name == only)
            }
            None if carries_data => {
                DeviceChoice::among(network_devices()?, config, |name| config.allows_device(name))
            }
            None => DeviceChoice::for_control(config)?,
        };
        let mut addresses = advertised(&devices);
        let listen = |address| ListenSocket::tcp(address, credentials, config);
        let listener = match addresses[..] {
            [] => {
                let cause = "no allowed network device is up and has an address, not even loopback";
                return Err(Error::new(Status::NoDevice, cause));
            }
            // Only this host can connect, so listen on loopback alone.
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
        let (host_id, listening) = (HostId::current(), Listening::Tcp { port, addresses });
        let route = Route { host_id, listening }.to_bytes();
        Ok((Self { host_id, devices: Some(devices), route }, listener))
    }

    pub(super) fn route(&self) -> &[u8] {
        &self.route
    }

    pub(super) fn plan(&self, route: &[u8]) -> Result<DialPlan> {
        let Route { host_id, listening } = Route::parse(route)?;
        let difference = self.host_id.difference(host_id);
        let plan = match (listening, &self.devices) {
            (Listening::Unix(_), None) if difference.is_some() => DialPlan::default(),
            (Listening::Unix(name), None) => {
                DialPlan { targets: vec![DialTarget::Unix(name)], ..DialPlan::default() }
            }
            (Listening::Tcp { port, addresses }, Some(devices)) => {
                self.plan_tcp(devices, host_id, port, &addresses)
            }
            _ => {
                return Err(Error::new(Status::InvalidAddr, "the address is of another transport"));
            }
        };
        if plan.targets.is_empty() && plan.fallbacks.is_empty() {
            let mut cause = format!("the peer is {}", difference.unwrap_or("on this host"));
            if self.devices.is_some() {
                cause += ", and has no IP address that can be reached from here";
            }
            for target in &plan.shadowed {
                cause += &format!("; {target} is an address of this side too");
            }
            return Err(Error::new(Status::Unreachable, cause));
        }
        Ok(plan)
    }

    fn plan_tcp(
        &self,
        devices: &DeviceChoice,
        host_id: HostId,
        port: u16,
        ips: &IpList,
    ) -> DialPlan {
        let mut plan = DialPlan::default();
        let mut ranked: Vec<(Rank, DialTarget)> = Vec::new();
        let (mut used_here, mut used_there) = (Vec::new(), Vec::new());
        for &(their_device, ip) in ips {
            let remote = SocketAddr::new(ip, port);
            let from =
                |source: IpAddr| DialTarget::Tcp { remote, source: Some((source, 0).into()) };
            let nearby = || devices.subnets().filter(|(_, subnet)| subnet.contains(ip));
            if ip.is_loopback() {
                if self.host_id.difference(host_id).is_none() {
                    ranked.push((Rank::Loopback, remote.into()));
                }
            } else if self.host_id.is_same(host_id) {
                // The peer is on this host, and loopback is used instead.
            } else if devices.own_addresses().any(|own| own == ip) {
                plan.shadowed.push(remote.into());
            } else if let (IpAddr::V6(ip), true) = (ip, is_link_local(ip)) {
                let scopes = devices.subnets().map(|(_, it)| it.scope).filter(|&scope| scope != 0);
                let scoped = |scope| SocketAddr::from(SocketAddrV6::new(ip, port, 0, scope)).into();
                ranked.extend(scopes.map(|scope| (Rank::LinkLocal, scoped(scope))));
            } else if nearby().next().is_some() {
                ranked.push((Rank::Nearby, devices.target(remote)));
                let unused =
                    nearby().find(|(it, _)| it.is_running && !used_here.contains(&it.link_name()));
                if let Some((device, subnet)) =
                    unused.filter(|_| !used_there.contains(&their_device))
                {
                    used_here.push(device.link_name());
                    used_there.push(their_device);
                    plan.paths.push(from(subnet.ip));
                }
            } else if devices.is_restricted() {
                // Source-based routing needs an explicit source address.
                let sources = devices.advertised().into_iter().map(|(_, subnet)| subnet.ip);
                let sources =
                    sources.filter(|&it| it.is_ipv4() == ip.is_ipv4() && !is_link_local(it));
                ranked.extend(sources.map(|source| (Rank::Routed, from(source))));
                plan.fallbacks.push(remote.into());
            } else {
                ranked.push((Rank::Routed, remote.into()));
            }
        }
        // If an allowed device shares a subnet with the peer, routed targets could only use other
        // devices.
        if devices.is_restricted() && ranked.iter().any(|&(rank, _)| rank == Rank::Nearby) {
            ranked.retain(|&(rank, _)| rank != Rank::Routed);
            plan.fallbacks.clear();
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        plan.targets = ranked.into_iter().take(MAX_TARGETS).map(|(_, target)| target).collect();
        plan.fallbacks.truncate(MAX_TARGETS);
        plan
    }
}

/// One loopback address, then those of the allowed devices. An alias has its device's number.
fn advertised(devices: &DeviceChoice) -> IpList {
    const { assert!(MAX_ADDRESSES <= MAX_DEVICE_NUMBER as usize) };
    let mut others = devices.advertised();
    others.truncate(MAX_ADDRESSES);
    let numbered = others.iter().map(|(device, subnet)| {
        let earlier = others.iter().take_while(|(it, _)| it.link_name() != device.link_name());
        (earlier.count() as u8 + 1, subnet.ip)
    });
    let loopback = devices.own_addresses().filter(IpAddr::is_loopback).min();
    loopback.map(|ip| (0, ip)).into_iter().chain(numbered).collect()
}

/// The order in which targets are tried. It grants no trust: the handshake authenticates the peer.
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
    use rucx_ucs::net::{Device, Subnet};

    use super::*;

    fn id(boot: u64, namespace: u64) -> HostId {
        HostId::from_bytes([boot, namespace].map(u64::to_le_bytes).concat().try_into().unwrap())
    }

    fn host(host_id: HostId, addresses: &[&str]) -> Router {
        host_with(host_id, addresses, &Config::default())
    }

    /// A host with one address on each device, which `name=` may name. Nothing here touches a socket.
    fn host_with(host_id: HostId, addresses: &[&str], config: &Config) -> Router {
        let devices = addresses.iter().zip(1..).map(|(text, index)| {
            let (name, ip) = text.split_once('=').unwrap_or(("", text));
            let ip: IpAddr = ip.parse().unwrap();
            let mask = if ip.is_ipv4() { "255.255.255.0" } else { "ffff:ffff::" }.parse().unwrap();
            let scope = if is_link_local(ip) { index } else { 0 };
            let is_loopback = ip.is_loopback() || name == "lo";
            let name = if name.is_empty() { format!("dev{index}") } else { name.into() };
            Device {
                name,
                is_loopback,
                is_running: true,
                addresses: vec![Subnet { ip, mask, scope }],
            }
        });
        let devices = DeviceChoice::among(devices.collect(), config, |it| config.allows_device(it));
        let listening = Listening::Tcp { port: 7, addresses: advertised(&devices) };
        Router { host_id, devices: Some(devices), route: Route { host_id, listening }.to_bytes() }
    }

    fn only(devices: &str) -> Config {
        Config::default().with("NET_DEVICES", devices).unwrap()
    }

    fn offered(host: &Router) -> Vec<String> {
        let addresses = advertised(host.devices.as_ref().unwrap());
        addresses.iter().map(|(_, ip)| ip.to_string()).collect()
    }

    fn between(source: &str, remote: &str) -> DialTarget {
        let [source, remote] = [source, remote].map(|ip| ip.parse::<IpAddr>().unwrap());
        DialTarget::Tcp { remote: (remote, 7).into(), source: Some((source, 0).into()) }
    }

    #[test]
    fn a_named_device_is_the_source_and_no_route_leads_off_it() {
        let ours = host_with(id(1, 1), &["10.0.0.1", "10.0.0.11", "10.0.1.1"], &only("dev2"));
        let plan = ours.plan(host(id(2, 1), &["10.0.1.2", "10.0.0.2"]).route()).unwrap();
        assert_eq!(
            (plan.targets, plan.fallbacks),
            (vec![between("10.0.0.11", "10.0.0.2")], vec![])
        );

        let plan = ours.plan(host(id(2, 1), &["10.9.9.9"]).route()).unwrap();
        assert_eq!(plan.targets, [between("10.0.0.11", "10.9.9.9")]);
        assert_eq!(names(&plan.fallbacks), ["10.9.9.9:7"]);
    }

    #[test]
    fn the_links_of_a_routed_fabric_stand_for_the_hosts_address() {
        let devices = ["admin=10.0.0.1", "up0=fe80::1", "lo=10.5.0.1"];
        let ours = host_with(id(1, 1), &devices, &only("up0"));
        assert_eq!(offered(&ours), ["10.5.0.1"]);
        let plan = ours.plan(host(id(2, 1), &["lo=10.6.0.1"]).route()).unwrap();
        assert_eq!(plan.targets, [between("10.5.0.1", "10.6.0.1")]);
    }

    #[test]
    fn container_devices_and_aliases_crowd_out_no_real_device() {
        let bridges = (0..50).map(|n| format!("br-{n}=172.18.{n}.1"));
        let aliases = (0..50).map(|n| format!("bond0:{n}=10.0.0.{}", n + 1));
        let devices = Vec::from_iter(bridges.chain(aliases).chain(["ib0=10.1.0.1".into()]));
        let ours = host(id(1, 1), &Vec::from_iter(devices.iter().map(String::as_str)));
        assert_eq!(offered(&ours)[..3], ["10.0.0.1", "10.1.0.1", "10.0.0.2"]);
        let theirs = host(id(2, 1), &["eth0=10.0.0.200", "eth1=10.0.0.201"]);
        assert_eq!(ours.plan(theirs.route()).unwrap().paths.len(), 1, "aliases share a cable");

        let ours = host(id(1, 1), &["docker0=172.17.0.1", "veth1=fe80::9", "eth0=fe80::1"]);
        assert_eq!(offered(&ours)[..2], ["fe80::1", "172.17.0.1"]);
    }

    #[test]
    fn the_order_of_families_is_the_settings() {
        for (families, expected) in
            [("inet6,inet", &["fd00::1", "10.0.0.1"][..]), ("inet", &["10.0.0.1"])]
        {
            let config = Config::default().with("TCP_AF_PRIO", families).unwrap();
            assert_eq!(offered(&host_with(id(1, 1), &["10.0.0.1", "fd00::1"], &config)), expected);
        }
    }

    fn names(targets: &[DialTarget]) -> Vec<String> {
        targets.iter().map(DialTarget::to_string).collect()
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
        let expected = ["10.0.0.2:7", "10.0.0.3:7", "10.0.1.2:7", "10.9.9.9:7"];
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
