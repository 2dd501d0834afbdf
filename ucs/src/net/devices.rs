//! The network devices of the calling thread's namespace.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use super::socket::internet_address;
use crate::{Error, Result};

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
