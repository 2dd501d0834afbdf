//! A port of a device: its state, its speed and its addresses.

#![allow(unsafe_code)]

use std::net::Ipv6Addr;

use rucx_sys as sys;
use rucx_ucs::{Config, Error, Result, Status};

use super::device::{Device, text};
use super::error::check;
use super::path::{FULL_MEMBER, Fabric, Gid, GidKind, LocalPort, PortAddress, PortService};

/// What the user has chosen for every port. `None` leaves a choice to the port.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortSettings {
    gid_index: Option<u32>,
    partition: Option<u16>,
    service_level: Option<u8>,
    traffic_class: Option<u8>,
}

impl From<&Config> for PortSettings {
    fn from(config: &Config) -> Self {
        Self {
            gid_index: config.ib_gid_index(),
            partition: config.ib_partition(),
            service_level: config.ib_service_level(),
            traffic_class: config.ib_traffic_class(),
        }
    }
}

/// What an active port was like when it was queried.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub(crate) number: u8,
    /// Such as `mlx5_0:1`.
    pub(crate) name: String,
    pub(crate) address: PortAddress,
    pub(crate) max_message_bytes: usize,
    pub(crate) bytes_per_second: f64,
}

impl Port {
    /// Fails unless the port is active, and has the GID and the partition that are asked for.
    pub(crate) fn query(device: &Device, number: u8, settings: PortSettings) -> Result<Self> {
        let name = format!("{}:{number}", device.name());
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and the function fills the beginning of this struct.
        let code = unsafe { sys::ibv_query_port(device.context(), number, (&raw mut port).cast()) };
        check(code, format_args!("query {name}"))?;
        if port.state != sys::IBV_PORT_ACTIVE {
            // SAFETY: the function returns a C string for any value.
            let state = unsafe { text(sys::ibv_port_state_str(port.state)) };
            let cause = format!("{name} is {state}; check the cable and the subnet manager");
            return Err(Error::new(Status::NoDevice, cause));
        }

        let fabric = if device.is_efa() {
            Fabric::Efa
        } else if u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET {
            Fabric::Ethernet
        } else {
            let needs_grh = u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0;
            Fabric::InfiniBand { lid: port.lid, needs_grh }
        };
        let mut gids = gids(device, number, port.gid_tbl_len as usize)?;
        if let Some(index) = settings.gid_index {
            let valid: Vec<_> = gids.iter().map(|gid| gid.index).collect();
            gids.retain(|gid| u32::from(gid.index) == index);
            if gids.is_empty() {
                let cause = format!("IB_GID_INDEX is {index}, but {name} has GIDs {valid:?}");
                return Err(Error::new(Status::InvalidParam, cause));
            }
        }
        if gids.is_empty() {
            let cause = format!("{name} has no GID; give its network interface an IP address");
            return Err(Error::new(Status::NoDevice, cause));
        }
        let mut address = PortAddress::new(fabric, port.active_mtu as u8, gids);
        let PortService { partition_key, partition_index, level, traffic_class } =
            &mut address.service;
        (*level, *traffic_class) = (settings.service_level.unwrap_or(0), settings.traffic_class);
        match fabric {
            Fabric::InfiniBand { .. } => {
                let table = (0..port.pkey_tbl_len).map(|index| query_key(device, number, index));
                (*partition_index, *partition_key) = choose_partition(table, settings.partition)
                    .map_err(|error| error.context(&name))?;
            }
            Fabric::Ethernet => {
                *traffic_class = traffic_class.or_else(|| global_traffic_class(device, number));
            }
            Fabric::Efa => {}
        }
        Ok(Self {
            number,
            name,
            address,
            max_message_bytes: port.max_msg_sz as usize,
            bytes_per_second: bytes_per_second(port.active_width, port.active_speed),
        })
    }

    pub(crate) fn local(&self) -> LocalPort {
        LocalPort { number: self.number, partition_index: self.address.service.partition_index }
    }
}

/// An entry of the port's partition table. One that cannot be read counts as empty.
fn query_key(device: &Device, port: u8, index: u16) -> u16 {
    let mut key = 0;
    // SAFETY: the context is open.
    let code = unsafe { sys::ibv_query_pkey(device.context(), port, index.into(), &mut key) };
    if code == 0 { u16::from_be(key) } else { 0 }
}

/// The index and the key of the first full membership, or else of the first limited one.
fn choose_partition(table: impl Iterator<Item = u16>, wanted: Option<u16>) -> Result<(u16, u16)> {
    let (mut limited, mut others) = (None, Vec::new());
    for (index, key) in (0..=u16::MAX).zip(table).filter(|(_, key)| key & !FULL_MEMBER != 0) {
        if wanted.is_some_and(|wanted| wanted != key & !FULL_MEMBER) {
            others.push(format!("{key:#06x}"));
        } else if key & FULL_MEMBER != 0 {
            return Ok((index, key));
        } else {
            limited.get_or_insert((index, key));
        }
    }
    limited.ok_or_else(|| match wanted {
        Some(wanted) => Error::new(
            Status::InvalidParam,
            format!("IB_PKEY is {wanted:#x}, but the port has the keys [{}]", others.join(", ")),
        ),
        None => {
            Error::new(Status::NoDevice, "the port is in no partition; check the subnet manager")
        }
    })
}

/// The class that an administrator has given to all of a port's traffic, with NVIDIA's driver.
fn global_traffic_class(device: &Device, port: u8) -> Option<u8> {
    let path = format!("/sys/class/infiniband/{}/tc/{port}/traffic_class", device.name());
    let rules = std::fs::read_to_string(path).ok()?;
    rules.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok()
}

fn gids(device: &Device, port: u8, table_len: usize) -> Result<Vec<Gid>> {
    // The call lists the GIDs of all ports, and the kernel takes at most 64 KiB of room for them.
    let room = (table_len * usize::from(device.limits().phys_port_cnt)).clamp(1, 2047);
    let mut entries = vec![sys::ibv_gid_entry::default(); room];
    let size = size_of::<sys::ibv_gid_entry>();
    // SAFETY: the context is open, and `entries` has room for as many as are asked for.
    let count =
        unsafe { sys::_ibv_query_gid_table(device.context(), entries.as_mut_ptr(), room, 0, size) };
    check(count.min(0) as i32, format_args!("read the GIDs of {}", device.name()))?;
    entries.truncate(count as usize);
    let gids = entries.iter().filter(|entry| entry.port_num == port.into()).filter_map(|entry| {
        let kind = match entry.gid_type {
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            _ => GidKind::InfiniBand,
        };
        // SAFETY: every member of the union is plain bytes.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        Some(Gid { index: entry.gid_index.try_into().ok()?, kind, address })
    });
    Ok(gids.collect())
}

/// The data rate for the codes of `ibv_port_attr`, after line encoding.
fn bytes_per_second(width: u8, speed: u8) -> f64 {
    let lanes = match width {
        2 => 4.0,
        4 => 8.0,
        8 => 12.0,
        16 => 2.0,
        _ => 1.0,
    };
    let gigabits = match speed {
        1 => 2.0,
        2 => 4.0,
        4 => 8.0,
        8 => 10.0,
        16 => 13.64,
        32 => 25.0,
        64 => 50.0,
        // Faster lanes also report this code here.
        _ => 100.0,
    };
    lanes * gigabits * 1e9 / 8.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_membership_is_preferred_within_the_partition_that_is_asked_for() {
        let choose = |table: &[u16], wanted| choose_partition(table.iter().copied(), wanted);
        let table = [0x7fff, 0, 0x8000, 0x0002, 0x8001, 0x8002];
        assert_eq!(choose(&table, None).unwrap(), (4, 0x8001));
        assert_eq!(choose(&table, Some(2)).unwrap(), (5, 0x8002));
        assert_eq!(choose(&table, Some(0x7fff)).unwrap(), (0, 0x7fff));
        assert_eq!(choose(&table[..4], None).unwrap(), (0, 0x7fff));
        assert!(choose(&table, Some(3)).unwrap_err().cause().contains("[0x7fff, 0x0002, 0x8001"));
        assert_eq!(choose(&[0, 0x8000], None).unwrap_err().status(), Status::NoDevice);
    }
}
