//! The network devices of the calling thread's namespace, and which of their addresses are used.

use std::net::{IpAddr, SocketAddr};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use super::address::{DialTarget, internet_address};
use crate::config::Families;
use crate::{Config, Error, Result};

/// Name prefixes of the devices that container engines and hypervisors make for their guests.
#[rustfmt::skip]
const CONTAINER_PREFIXES: [&str; 15] = [
    "docker", "br-", "veth", "cni", "cali", "flannel", "cilium", "lxc", "lxd", "podman", "virbr",
    "vnet", "kube-", "nodelocaldns", "tunl",
];
/// Addresses of such devices are advertised only while the list is shorter than this.
const MAX_WITH_CONTAINER_DEVICES: usize = 4;

/// A device that is up and has an IP address.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its name, such as `eth0`.
    pub name: String,
    /// Whether it is the loopback device.
    pub is_loopback: bool,
    /// Whether it has a carrier.
    pub is_running: bool,
    /// Its IP addresses.
    pub addresses: Vec<Subnet>,
}

impl Device {
    /// Its name without an alias's label: `eth0` for `eth0:1`.
    pub fn link_name(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |(link, _label)| link)
    }

    /// Whether other hosts may reach it. On a routed fabric, a host's address is on loopback.
    pub fn is_external(&self) -> bool {
        self.addresses.iter().any(|subnet| !subnet.ip.is_loopback())
    }

    fn is_container_device(&self) -> bool {
        CONTAINER_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
    }
}

/// One address of a device, and the network that it lies in.
#[derive(Clone, Copy, Debug)]
pub struct Subnet {
    /// The address.
    pub ip: IpAddr,
    /// The network's mask.
    pub mask: IpAddr,
    /// The device's index if the address is IPv6 link-local, else zero.
    pub scope: u32,
}

impl Subnet {
    /// Whether `other` lies in this network.
    pub fn contains(&self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(ip), IpAddr::V4(mask), IpAddr::V4(other)) => ip & mask == other & mask,
            (IpAddr::V6(ip), IpAddr::V6(mask), IpAddr::V6(other)) => ip & mask == other & mask,
            _ => false,
        }
    }
}

/// The devices that are up and have an address: those with a carrier first, loopback last.
pub fn network_devices() -> Result<Vec<Device>> {
    let mut devices: Vec<Device> = Vec::new();
    for entry in getifaddrs().map_err(|errno| Error::os("list the network devices", errno))? {
        let [Some(address), Some(mask)] =
            [entry.address, entry.netmask].map(|it| it.as_ref().and_then(internet_address))
        else {
            continue;
        };
        if !entry.flags.contains(InterfaceFlags::IFF_UP) {
            continue;
        }
        let scope = entry.address.and_then(|it| Some(it.as_sockaddr_in6()?.scope_id()));
        let subnet = Subnet { ip: address.ip(), mask: mask.ip(), scope: scope.unwrap_or(0) };
        match devices.iter_mut().find(|device| device.name == entry.interface_name) {
            Some(device) => device.addresses.push(subnet),
            None => devices.push(Device {
                name: entry.interface_name,
                is_loopback: entry.flags.contains(InterfaceFlags::IFF_LOOPBACK),
                is_running: entry.flags.contains(InterfaceFlags::IFF_RUNNING),
                addresses: vec![subnet],
            }),
        }
    }
    devices.sort_by_key(|device| (device.is_loopback, !device.is_running));
    Ok(devices)
}

/// Whether a device with an address of `remote`'s family has been set down, which removes its routes.
pub(super) fn has_device_down(remote: IpAddr) -> bool {
    getifaddrs().into_iter().flatten().any(|entry| {
        let address = entry.address.as_ref().and_then(internet_address);
        !entry.flags.intersects(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOOPBACK)
            && address.is_some_and(|it| it.is_ipv4() == remote.is_ipv4())
    })
}

/// A host's devices, and those of them that may be used.
#[derive(Clone, Debug, Default)]
pub struct DeviceChoice {
    allowed: Vec<Device>,
    others: Vec<Device>,
    families: Families,
}

impl DeviceChoice {
    /// Those of `devices` whose name `is_allowed`.
    pub fn among(devices: Vec<Device>, config: &Config, is_allowed: impl Fn(&str) -> bool) -> Self {
        let (mut allowed, mut others): (Vec<_>, Vec<_>) =
            devices.into_iter().partition(|device| is_allowed(&device.name));
        // On a routed fabric the devices have only link-local addresses, and the host's address is
        // on loopback.
        let outward = allowed.iter().filter(|device| device.is_external());
        let scopes = Vec::from_iter(outward.flat_map(|it| &it.addresses).map(|it| it.scope));
        if !scopes.is_empty() && !scopes.contains(&0) {
            allowed.extend(others.extract_if(.., |it| it.is_loopback && it.is_external()));
        }
        Self { allowed, others, families: config.tcp_families() }
    }

    /// The devices for connections that carry no bulk data: those that `NET_DEVICES` allows, or all
    /// of them if it names only RDMA adapters.
    pub fn for_control(config: &Config) -> Result<Self> {
        let devices = network_devices()?;
        let any = !devices.iter().any(|device| config.allows_device(&device.name));
        Ok(Self::among(devices, config, |name| any || config.allows_device(name)))
    }

    /// Whether a device that leads to other hosts is left out.
    pub fn is_restricted(&self) -> bool {
        self.others.iter().any(Device::is_external)
    }

    /// Each address of an allowed device.
    pub fn subnets(&self) -> impl Iterator<Item = (&Device, &Subnet)> {
        self.allowed.iter().flat_map(|device| device.addresses.iter().map(move |it| (device, it)))
    }

    /// The addresses of all devices, allowed or not.
    pub fn own_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.allowed.iter().chain(&self.others).flat_map(|it| &it.addresses).map(|it| it.ip)
    }

    /// The addresses to offer to other hosts, best first, so that a list may be cut anywhere.
    ///
    /// Each device's first address comes before any second one. A link-local address is a last resort.
    pub fn advertised(&self) -> Vec<(&Device, &Subnet)> {
        let mut ranked = Vec::new();
        for (device, subnet) in self.subnets().filter(|(_, subnet)| !subnet.ip.is_loopback()) {
            let Some(family) = self.families.rank(subnet.ip) else { continue };
            let is_sibling = |(_, other, its): &&(_, &Device, &Subnet)| {
                other.link_name() == device.link_name() && its.ip.is_ipv4() == subnet.ip.is_ipv4()
            };
            let is_link_local = subnet.scope != 0;
            let earlier = ranked.iter().filter(is_sibling).count();
            ranked.push((
                (device.is_container_device(), is_link_local, earlier, family),
                device,
                subnet,
            ));
        }
        ranked.sort_by_key(|&(rank, ..)| rank);
        let has_global = ranked.first().is_some_and(|(_, _, subnet)| subnet.scope == 0);
        let mut chosen = Vec::new();
        for ((is_container_device, is_link_local, ..), device, subnet) in ranked {
            let is_spare = is_link_local && has_global
                || is_container_device && chosen.len() >= MAX_WITH_CONTAINER_DEVICES;
            chosen.extend((!is_spare).then_some((device, subnet)));
        }
        chosen
    }

    /// The target for `remote`. If devices were excluded, its source is an allowed device's address
    /// in the same subnet, so that source-based routing sends the traffic through that device.
    pub fn target(&self, remote: SocketAddr) -> DialTarget {
        let is_near = |(device, subnet): &(&Device, &Subnet)| {
            !device.is_loopback && subnet.scope == 0 && subnet.contains(remote.ip())
        };
        let near = self.subnets().find(is_near).filter(|_| self.is_restricted());
        DialTarget::Tcp { remote, source: near.map(|(_, subnet)| (subnet.ip, 0).into()) }
    }
}
