//! `tcp`: frames on one non-blocking socket per peer, beside its control connection.
//!
//! Put, get and atomics are carried out by the target's `progress`, which checks each against its
//! own table of regions. An idle connection holds no buffer.

mod bulk;
mod coalescing;
mod common;
mod connection;
mod control;
mod data_socket;
mod exit;
mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod inbox;
mod interface;
mod linger;
mod outbox;
mod poller;
mod pool;
mod receive;
mod receiver;
mod sender;
mod socket;
mod spill;
mod sys;
#[cfg(test)]
mod tests;

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{AsyncContext, Error, Result, Status};

use self::data_socket::DataSocket;
use self::frame::{MAX_INLINE, MAX_PREFIX};
pub(crate) use self::interface::Tcp;
use self::spill::Budget;
use super::{Domain, Opened, Setup};
use crate::link::{
    Device, LinkHandler, Medium, Negotiator, Opaque, Packet, WeakLink, network_devices,
};
use crate::services::Services;
use crate::{
    AtomicOps, Capabilities, ConnectOptions, DomainAttributes, DomainFlags, InterfaceAttributes,
    Limits, Resource,
};

/// The device that stands for every one that the settings allow.
const ALL_DEVICES: &str = "all";
/// Bytes a second, for a device that does not report its speed.
const ASSUMED_BANDWIDTH: f64 = 1.25e9;
/// Bytes a second, about what one core moves through one socket.
const SOCKET_BANDWIDTH: f64 = 4e9;

struct TcpDomain {
    devices: Vec<Device>,
}

pub(super) fn discover(_: &Services) -> Result<Vec<Arc<dyn Domain>>> {
    let devices = network_devices()?;
    if devices.is_empty() {
        let cause = "no network device is up and has an IP address, not even loopback";
        return Err(Error::new(Status::NoDevice, cause));
    }
    Ok(vec![Arc::new(TcpDomain { devices })])
}

impl Domain for TcpDomain {
    fn name(&self) -> &str {
        "tcp"
    }

    fn attributes(&self) -> DomainAttributes {
        let flags = DomainFlags::ALLOC | DomainFlags::REG | DomainFlags::NEED_RKEY;
        DomainAttributes::of_host("tcp", flags | DomainFlags::SOCKADDR)
    }

    fn resources(&self) -> Vec<Resource> {
        let names =
            [ALL_DEVICES].into_iter().chain(self.devices.iter().map(|device| &*device.name));
        names.map(|name| Resource { transport: "tcp", device: name.into() }).collect()
    }

    fn open(&self, setup: Setup<'_>) -> Result<Opened> {
        let device = Some(setup.resource.device.clone()).filter(|name| name != ALL_DEVICES);
        let is_used = |name: &str| match &device {
            Some(only) => only == name,
            None => setup.services.config.allows_device(name),
        };
        let outward = self.devices.iter().filter(|it| it.is_external() && is_used(&it.name));
        let attributes = attributes(outward.map(bandwidth).reduce(f64::max));
        let backend = Box::new(Tcp::new(setup.services)?);
        let medium = Medium::Tcp { device, data_socket: true };
        let negotiator = TcpNegotiator {
            events: setup.services.async_context.clone(),
            budget: Budget::default(),
        };
        Ok(Opened { backend, attributes, wireup: Some((medium, Arc::new(negotiator))) })
    }
}

fn bandwidth(device: &Device) -> f64 {
    let speed = std::fs::read_to_string(format!("/sys/class/net/{}/speed", device.link_name()));
    let megabits = speed.ok().and_then(|text| text.trim().parse::<u32>().ok()).filter(|&it| it > 0);
    megabits.map_or(ASSUMED_BANDWIDTH, |megabits| f64::from(megabits) * 1e6 / 8.0)
}

/// `outward_bandwidth` is that of the fastest device that leads to other hosts, if there is one.
fn attributes(outward_bandwidth: Option<f64>) -> InterfaceAttributes {
    let mut capabilities = (Capabilities::COPYING - Capabilities::GET_SHORT)
        | Capabilities::RMA_NEEDS_PROGRESS
        | Capabilities::BATCH
        | Capabilities::AM_STREAMED
        | Capabilities::AM_HELD_IN_PLACE;
    capabilities.set(Capabilities::INTER_NODE, outward_bandwidth.is_some());
    let copied = Limits::of_copy(MAX_INLINE, MAX_INLINE);
    let put = Limits { max_zcopy: isize::MAX as usize, max_header: 0, ..copied };
    InterfaceAttributes {
        capabilities,
        am: Limits { max_header: MAX_PREFIX, ..put },
        put,
        get: Limits { max_short: 0, ..put },
        atomics32: AtomicOps::all(),
        atomics64: AtomicOps::all(),
        overhead_ns: 2000.0,
        latency_ns: if outward_bandwidth.is_some() { 10_000.0 } else { 4000.0 },
        bandwidth: outward_bandwidth.unwrap_or(SOCKET_BANDWIDTH).min(SOCKET_BANDWIDTH),
        ..InterfaceAttributes::default()
    }
}

/// The data socket is all that a connection needs, so there is nothing to negotiate.
struct TcpNegotiator {
    events: AsyncContext,
    budget: Budget,
}

impl Negotiator for TcpNegotiator {
    fn offer(&self, _: &ConnectOptions) -> Result<(Opaque, Packet)> {
        Ok((Box::new(()), Packet::default()))
    }

    fn answer(&self, _: Packet) -> Result<(Opaque, Packet)> {
        Ok((Box::new(()), Packet::default()))
    }

    fn finish(&self, state: Opaque, _: Packet) -> Result<Opaque> {
        Ok(state)
    }

    fn handler(
        &self,
        link: WeakLink,
        failure_timeout: Duration,
        data_socket: &mut Option<CloseOnFork<TcpStream>>,
    ) -> Option<Arc<dyn LinkHandler>> {
        let (stream, budget) = (data_socket.take()?, self.budget.clone());
        Some(DataSocket::new(&self.events, stream, link, failure_timeout, budget))
    }
}
