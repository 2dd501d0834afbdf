//! A port of a device: its state, its speed and its addresses.

#![allow(unsafe_code)]

use std::net::Ipv6Addr;

use rucx_sys as sys;
use rucx_ucs::{Error, Result, Status};

use super::device::{Device, text};
use super::error::check;
use super::path::{Fabric, Gid, GidKind, PortAddress};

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
    /// Fails unless the port is active. `gid_index` names the only GID to use.
    pub(crate) fn query(device: &Device, number: u8, gid_index: Option<u32>) -> Result<Self> {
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

        let fabric = if u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET {
            Fabric::Ethernet
        } else {
            let needs_grh = u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0;
            Fabric::InfiniBand { lid: port.lid, needs_grh }
        };
        let mut gids = gids(device, number, port.gid_tbl_len as usize)?;
        if let Some(index) = gid_index {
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
        Ok(Self {
            number,
            name,
            address: PortAddress::new(fabric, port.active_mtu as u8, gids),
            max_message_bytes: port.max_msg_sz as usize,
            bytes_per_second: bytes_per_second(port.active_width, port.active_speed),
        })
    }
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
        // Also what lanes faster than these report here.
        _ => 100.0,
    };
    lanes * gigabits * 1e9 / 8.0
}
