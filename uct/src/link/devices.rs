//! The network devices of the calling thread's namespace.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use rucx_ucs::{Error, Result};

use super::socket::internet_address;

/// A device that is up and has an IP address.
#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) is_loopback: bool,
    /// Whether it has a carrier.
    pub(crate) is_running: bool,
    pub(super) addresses: Vec<Subnet>,
}

/// One address of a device, and the network that it lies in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Subnet {
    pub(super) ip: IpAddr,
    pub(super) mask: IpAddr,
    /// The device's index if the address is IPv6 link-local, else zero.
    pub(super) scope: u32,
}

impl Subnet {
    pub(super) fn contains(&self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(ip), IpAddr::V4(mask), IpAddr::V4(other)) => ip & mask == other & mask,
            (IpAddr::V6(ip), IpAddr::V6(mask), IpAddr::V6(other)) => ip & mask == other & mask,
            _ => false,
        }
    }
}

/// The devices that are up and have an address: those with a carrier first, loopback last.
pub(crate) fn network_devices() -> Result<Vec<Device>> {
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
