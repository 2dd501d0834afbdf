//! Tests that packets pass between two ports, and caches the result for a while.
//!
//! The test has a datagram queue pair of its own, since every adapter has those and the worker may
//! not be polling. Its packets fill the path's MTU, so a switch with a smaller one fails it too.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rucx_ucs::wire::{Reader, random};
use rucx_ucs::{Error, Result, Status};

use super::address_handle::AddressHandle;
use super::chain::{Chain, SendFlags, Work};
use super::device::Device;
use super::path::Path;
use super::pool::{BufferPool, PoolShape, Slot};
use super::queue_pair::{QueuePair, SendLimits};
use super::queues::Queues;
use super::receive::{GRH_BYTES, Receiver};
use crate::link::{Packet, probe};
use crate::sync::lock;

/// How long a result is cached. That covers the start of a job, and lets a repaired path be used
/// again.
const OUTCOME_LIFETIME: Duration = Duration::from_secs(60);
/// The kernel waits a second for a neighbour's answer, which can be late when a whole job starts.
const LOOKUPS: usize = 3;
const RECEIVE_BUFFERS: usize = 8;

/// What is known about the paths from one device.
#[derive(Default)]
pub(crate) struct PathCache(Mutex<Vec<(Path, Instant, Result<()>)>>);

impl PathCache {
    /// Runs `connect` unless the path has failed recently, and caches an `Unreachable` result. It
    /// retries during the first quarter of `timeout`, which leaves the peer as long for its own
    /// look-ups.
    pub(crate) fn unless_failed<T>(
        &self,
        path: &Path,
        timeout: Duration,
        mut connect: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        self.get(path).transpose()?;
        let start = Instant::now();
        for _ in 1..LOOKUPS {
            match connect() {
                Err(error)
                    if error.status() == Status::Unreachable && start.elapsed() < timeout / 4 => {}
                outcome => return self.note_failure(path, outcome),
            }
        }
        self.note_failure(path, connect())
    }

    fn note_failure<T>(&self, path: &Path, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            if error.status() == Status::Unreachable {
                self.set(path, Err(error.clone()));
            }
        })
    }

    /// A test of `path`, unless the path is known to work and the peer has not asked for one.
    pub(crate) fn probe(
        self: &Arc<Self>,
        device: &Arc<Device>,
        path: &Path,
        is_asked: bool,
    ) -> Result<Option<Box<dyn probe::Probe>>> {
        if !is_asked && self.get(path).transpose()?.is_some() {
            return Ok(None);
        }
        let shape = |buffer_bytes, count| PoolShape { buffer_bytes, step: count, limit: count };
        // The sends are never polled: the queues have room for all that there can be.
        let depth = probe::ROUNDS;
        let (queues, _, mut receiver) =
            Queues::datagram(device, depth, shape(GRH_BYTES + path.mtu(), RECEIVE_BUFFERS), &[])?;
        let limits = SendLimits { depth, pieces: 1, inline_bytes: 0 };
        let mut buffers = BufferPool::new(device, shape(path.mtu(), 1))?;
        Ok(Some(Box::new(Probe {
            queue_pair: QueuePair::datagram(&queues, &mut receiver, path.port, limits)?,
            destination: AddressHandle::new(device, path)?,
            receiver,
            slot: buffers.take().ok_or(Status::NoMemory)?,
            buffers,
            nonce: random()?,
            has_heard: false,
            was_heard: false,
            path: *path,
            cache: self.clone(),
        })))
    }

    fn get(&self, path: &Path) -> Option<Result<()>> {
        let known = lock(&self.0);
        let (_, when, outcome) = known.iter().find(|(other, ..)| other == path)?;
        (when.elapsed() < OUTCOME_LIFETIME).then(|| outcome.clone())
    }

    fn set(&self, path: &Path, outcome: Result<()>) {
        let (mut known, now) = (lock(&self.0), Instant::now());
        known.retain(|(other, when, _)| other != path && now - *when < OUTCOME_LIFETIME);
        known.push((*path, now, outcome));
    }
}

struct Probe {
    // First, so that it is dropped before everything that its requests point to.
    queue_pair: QueuePair,
    destination: AddressHandle,
    receiver: Receiver,
    buffers: BufferPool,
    slot: Slot,
    /// The peer's packets begin with this, which no packet for an earlier queue pair does.
    nonce: [u8; 8],
    has_heard: bool,
    was_heard: bool,
    path: Path,
    cache: Arc<PathCache>,
}

impl Probe {
    fn listen(&mut self) -> Result<()> {
        for _ in 0..RECEIVE_BUFFERS {
            let Some(arrival) = self.receiver.next()? else { break };
            let payload = self.receiver.bytes(&arrival).get(GRH_BYTES..).unwrap_or_default();
            self.has_heard |= payload.starts_with(&self.nonce);
            self.receiver.recycle(arrival);
        }
        Ok(())
    }
}

impl probe::Probe for Probe {
    fn report(&mut self) -> Result<Packet> {
        self.listen()?;
        let number = self.queue_pair.number().to_le_bytes();
        Ok([&number[..], &self.nonce, &[self.has_heard.into()]].concat().into())
    }

    fn handle_report(&mut self, report: Packet) -> Result<bool> {
        let mut reader = Reader::new(&report.bytes, "report of a path's test");
        let (queue_pair, nonce) = (reader.u32()? & 0xff_ffff, reader.array::<8>()?);
        self.was_heard = reader.u8()? != 0;
        if !self.was_heard {
            self.buffers.bytes_mut(&self.slot)[..nonce.len()].copy_from_slice(&nonce);
            let mut chain = Chain::default();
            let work = Work::SendTo { port: &self.destination, queue_pair };
            let piece = self.buffers.piece(&self.slot, self.path.mtu());
            chain.push(0, work, SendFlags::empty(), &[piece]);
            // SAFETY: a send writes nothing, and the address handle outlives the queue pair.
            unsafe { self.queue_pair.post(&mut chain) }?;
        }
        self.listen()?;
        let has_passed = self.has_heard && self.was_heard;
        if has_passed {
            self.cache.set(&self.path, Ok(()));
        }
        Ok(has_passed)
    }

    fn give_up(&mut self) -> Error {
        let direction = match (self.was_heard, self.has_heard) {
            (false, false) => "to or from",
            (false, true) => "to",
            (true, _) => "from",
        };
        let cause = format!(
            "the peer answers over TCP, but no RDMA packet of {} bytes passes {direction} its {}; \
             check that both ports are on one fabric, and the switches' MTU and filters",
            self.path.mtu(),
            self.path
        );
        let error = Error::new(Status::Unreachable, cause);
        self.cache.set(&self.path, Err(error.clone()));
        error
    }
}

#[cfg(test)]
mod tests {
    use super::super::path::{Fabric, Gid, GidKind, PortAddress};
    use super::*;

    #[test]
    fn a_path_counts_as_failed_only_after_several_lookups() {
        let gid = Gid { index: 0, kind: GidKind::RoceV2, address: std::net::Ipv6Addr::LOCALHOST };
        let port = PortAddress::new(Fabric::Ethernet, 5, vec![gid]);
        let path = port.path_to(1, &port).unwrap();
        let connect = |cache: &PathCache, timeout, failures| {
            let mut tries = 0;
            let outcome = cache.unless_failed(&path, timeout, || {
                tries += 1;
                if tries > failures { Ok(()) } else { Err(Status::Unreachable.into()) }
            });
            (outcome.is_ok(), tries)
        };
        let cache = PathCache::default();
        assert_eq!(connect(&cache, Duration::MAX, 2), (true, 3));
        assert_eq!(connect(&cache, Duration::MAX, 3), (false, 3));
        assert_eq!(connect(&cache, Duration::MAX, 0), (false, 0));
        assert_eq!(connect(&PathCache::default(), Duration::ZERO, 1), (false, 1));
    }
}
