//! What travels over the control connection: a greeting each way, and later [`Control`] packets.
//!
//! It is handled on the async thread, so it works while the worker does not poll.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rucx_ucs::wire::{Reader, random};
use rucx_ucs::{Config, Error, Result, Status};
use rustc_hash::FxHashMap;

use super::reliable::ChannelParams;
use super::send_queue::Destination;
use crate::ConnectOptions;
use crate::link::probe::Probe;
use crate::link::{Negotiator, Opaque, Packet, Reaction};
use crate::transport::ib::{
    AddressHandle, Device, IbDomain, Path, PathCache, Port, PortAddress, PortSettings,
};

const MARK: u8 = b'U';
const VERSION: u8 = 2;

/// A packet on an established connection.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// From a stalled sender to the channel with this label. The async thread answers with an
    /// `Ack`, and the worker with `Polling` when it next receives.
    StatusRequest(u64),
    /// A cumulative acknowledgement: every message before this one has arrived.
    Ack(u32),
    Polling,
    /// An unacknowledged message of a side that is closing, and its sequence number.
    Unacked(u32, Vec<u8>),
}

impl Control {
    pub(super) fn pack(&self) -> Packet {
        Packet::from(match self {
            Self::StatusRequest(label) => [&b"Q"[..], &label.to_le_bytes()].concat(),
            Self::Ack(next) => [&b"R"[..], &next.to_le_bytes()].concat(),
            Self::Polling => b"P".to_vec(),
            Self::Unacked(sequence, message) => {
                [&b"L"[..], &sequence.to_le_bytes(), message].concat()
            }
        })
    }

    pub(super) fn unpack(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "ud control packet");
        Ok(match reader.u8()? {
            b'Q' => Self::StatusRequest(reader.u64()?),
            b'R' => Self::Ack(reader.u32()?),
            b'P' => Self::Polling,
            b'L' => Self::Unacked(reader.u32()?, reader.rest().to_vec()),
            _ => return Err(reader.malformed("is of an unknown kind")),
        })
    }
}

/// A connection on its way to the worker.
pub(super) struct Session {
    pub(super) ours: ChannelParams,
    pub(super) theirs: ChannelParams,
    pub(super) destination: Destination,
    /// The channel's cumulative acknowledgement, which the worker stores for the async thread to
    /// read.
    pub(super) cumulative_ack: Arc<AtomicU32>,
    path: Path,
}

/// One side's wire-up data.
pub(super) struct Greeting {
    port: PortAddress,
    queue_pair: u32,
    origin: ChannelParams,
}

pub(super) struct Handshake {
    device: Arc<Device>,
    paths: Arc<PathCache>,
    connect_timeout: Duration,
    port: u8,
    settings: PortSettings,
    /// The MTU that the interface's buffers and attributes were made for.
    mtu: usize,
    queue_pair: u32,
    cumulative_acks: Mutex<FxHashMap<u64, Weak<AtomicU32>>>,
}

impl Handshake {
    pub(super) fn new(domain: &IbDomain, port: &Port, queue_pair: u32, config: &Config) -> Self {
        let (device, paths) = (domain.device.clone(), domain.paths.clone());
        let (settings, mtu) = (config.into(), port.address.mtu());
        Self {
            device,
            paths,
            connect_timeout: config.connect_timeout(),
            port: port.number,
            settings,
            mtu,
            queue_pair,
            cumulative_acks: Mutex::default(),
        }
    }

    /// The port as it is now, unless it is down.
    pub(super) fn port(&self) -> Result<Port> {
        Port::query(&self.device, self.port, self.settings)
    }

    fn greeting(&self) -> Result<Greeting> {
        let port = self.port().map_err(|error| error.with_status(Status::Unreachable))?;
        let origin = ChannelParams {
            label: u64::from_ne_bytes(random()?),
            first: u32::from_ne_bytes(random()?),
        };
        Ok(Greeting { port: port.address, queue_pair: self.queue_pair, origin })
    }

    fn session(&self, own: &Greeting, peer: &[u8]) -> Result<Opaque> {
        let peer = Greeting::unpack(peer)?;
        let path = own.port.path_to(self.port, &peer.port)?;
        if path.mtu() < self.mtu {
            let (here, there) = (self.mtu, path.mtu());
            let cause =
                format!("ud needs one MTU on both ports, and they have {here} and {there}; use rc");
            return Err(Error::new(Status::Unreachable, cause));
        }
        let handle = self.paths.unless_failed(&path, self.connect_timeout, || {
            AddressHandle::new(&self.device, &path)
        })?;
        let destination = Destination::new(handle, peer.queue_pair);
        let cumulative_ack = Arc::new(AtomicU32::new(peer.origin.first));
        let mut cumulative_acks = self.cumulative_acks();
        if cumulative_acks.len() == cumulative_acks.capacity() {
            cumulative_acks.retain(|_, cumulative_ack| cumulative_ack.strong_count() > 0);
        }
        cumulative_acks.insert(own.origin.label, Arc::downgrade(&cumulative_ack));
        Ok(Box::new(Session {
            ours: own.origin,
            theirs: peer.origin,
            destination,
            cumulative_ack,
            path,
        }))
    }

    fn cumulative_acks(&self) -> MutexGuard<'_, FxHashMap<u64, Weak<AtomicU32>>> {
        self.cumulative_acks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Negotiator for Handshake {
    fn offer(&self, _: &ConnectOptions) -> Result<(Opaque, Packet)> {
        let own = self.greeting()?;
        let packet = own.pack();
        Ok((Box::new(own), packet))
    }

    fn answer(&self, offer: Packet) -> Result<(Opaque, Packet)> {
        let own = self.greeting()?;
        Ok((self.session(&own, &offer.bytes)?, own.pack()))
    }

    fn finish(&self, state: Opaque, answer: Packet) -> Result<Opaque> {
        self.session(state.downcast_ref().expect("`offer` made a greeting"), &answer.bytes)
    }

    fn needs_confirmation(&self) -> bool {
        true
    }

    fn probe(&self, session: &Opaque, is_asked: bool) -> Result<Option<Box<dyn Probe>>> {
        let Session { path, .. } = session.downcast_ref().expect("the handshake made a session");
        self.paths.probe(&self.device, path, is_asked)
    }

    fn control(&self, packet: Packet) -> Result<Reaction> {
        let control = Control::unpack(&packet.bytes)?;
        let cumulative_ack = match control {
            Control::StatusRequest(label) => {
                self.cumulative_acks().get(&label).and_then(Weak::upgrade)
            }
            _ => None,
        };
        let reply =
            cumulative_ack.map(|cumulative_ack| Control::Ack(cumulative_ack.load(Relaxed)).pack());
        Ok(Reaction { reply, notice: Some(Box::new(control)) })
    }
}

impl Greeting {
    fn pack(&self) -> Packet {
        let mut bytes = vec![MARK, VERSION];
        self.port.write(&mut bytes);
        bytes.extend(self.queue_pair.to_le_bytes());
        bytes.extend(self.origin.label.to_le_bytes());
        bytes.extend(self.origin.first.to_le_bytes());
        bytes.into()
    }

    pub(super) fn unpack(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "ud greeting");
        reader.expect_format(MARK, VERSION)?;
        let (port, queue_pair) = (PortAddress::read(&mut reader)?, reader.u32()? & 0xff_ffff);
        Ok(Self {
            port,
            queue_pair,
            origin: ChannelParams { label: reader.u64()?, first: reader.u32()? },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_packets_survive_packing_and_no_truncation_does() {
        for control in [
            Control::StatusRequest(1),
            Control::Ack(2),
            Control::Polling,
            Control::Unacked(3, Vec::new()),
        ] {
            let bytes = control.pack().bytes;
            assert_eq!(Control::unpack(&bytes).unwrap(), control);
            assert!((0..bytes.len()).all(|len| Control::unpack(&bytes[..len]).is_err()));
        }
    }
}
