//! Makes and connects the two queue pairs of a connection, whether or not the workers make progress.
//!
//! Each side sends the other a `Greeting`. The only later packet is a close notice, in which a side
//! that closes says how much it received, in case its adapter's last acknowledgements are lost.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rucx_ucs::wire::{Reader, random};
use rucx_ucs::{Config, Error, Result, Status};
use rustc_hash::FxHashSet;

use super::tx_pools::TxPools;
use super::{INLINE_BYTES, PIECES, RESERVED_SLOTS};
use crate::ConnectOptions;
use crate::link::probe::Probe;
use crate::link::{Negotiator, Opaque, Packet, Reaction};
use crate::sync::lock;
use crate::transport::ib::{
    Atomics, Chunk, Device, IbDomain, LOW_24_BITS, Path, PathCache, Permissions, Port, PortAddress,
    PortSettings, QueuePair, Queues, RETRIES, RcParams, Remote, SendLimits,
};

const MARK: u8 = b'R';
const VERSION: u8 = 3;
const MAX_READS_IN_FLIGHT: i32 = 16;

pub(super) struct Handshake {
    device: Arc<Device>,
    domain: u64,
    port: u8,
    settings: PortSettings,
    paths: Arc<PathCache>,
    connect_timeout: Duration,
    queues: Queues,
    depth: usize,
    timeout_exponent: u8,
    /// A word that peers read to learn that their earlier writes have reached our memory.
    flush_word: Chunk,
    unattached: Arc<Mutex<FxHashSet<u32>>>,
}

/// One side's wire-up data.
pub(super) struct Greeting {
    port: PortAddress,
    pub(super) queue_pair: u32,
    first_sequence: u32,
    /// The queue depth that the dialler chose for this connection, or zero.
    depth: u32,
    reads_in_flight: u8,
    pub(super) has_atomics: bool,
    pub(super) domain: u64,
    pub(super) flush_word: Remote,
}

/// A queue pair on its way to the worker.
pub(super) struct Session {
    pub(super) queue_pair: QueuePair,
    /// Our own greeting until the queue pair is connected, and then the peer's.
    pub(super) greeting: Greeting,
    /// Known once the queue pair is connected.
    path: Option<Path>,
    _guard: UnattachedGuard,
}

/// Keeps a queue pair's number in the set of unattached ones, until it is dropped.
struct UnattachedGuard(u32, Arc<Mutex<FxHashSet<u32>>>);

/// How many sends and immediates a peer that closed had received.
pub(super) struct CloseNotice(pub(super) u64);

impl Handshake {
    pub(super) fn new(
        domain: &IbDomain,
        port: u8,
        queues: &Queues,
        depth: usize,
        config: &Config,
    ) -> Result<Self> {
        let handshake = Self {
            device: domain.device.clone(),
            domain: domain.id,
            port,
            settings: config.into(),
            paths: domain.paths.clone(),
            connect_timeout: config.connect_timeout(),
            queues: queues.clone(),
            depth,
            timeout_exponent: timeout_exponent(config.failure_timeout()),
            flush_word: Chunk::new(&domain.device, size_of::<u64>(), Permissions::REMOTE_READ)?,
            unattached: Arc::default(),
        };
        handshake.check_depth(depth).map(|()| handshake)
    }

    /// Whether the queue pair with this number may yet be handed to the worker.
    pub(super) fn is_unattached(&self, number: u32) -> bool {
        lock(&self.unattached).contains(&number)
    }

    fn max_depth(&self) -> usize {
        let device = (self.device.limits().max_qp_wr as usize).saturating_sub(RESERVED_SLOTS);
        device.min(TxPools::share_of_operations(self.queues.send_entries()))
    }

    fn check_depth(&self, depth: usize) -> Result<()> {
        let most = self.max_depth();
        if (1..=most).contains(&depth) {
            return Ok(());
        }
        let cause =
            format!("a queue depth of {depth} is not between 1 and {most}, this interface's limit");
        Err(Error::new(Status::InvalidParam, cause))
    }

    fn begin(&self, chosen_depth: Option<u32>) -> Result<(Session, Packet)> {
        let depth = chosen_depth.map_or(self.depth, |depth| depth as usize);
        self.check_depth(depth)?;
        // The port's state and addresses may have changed since the interface was opened.
        let port = Port::query(&self.device, self.port, self.settings)
            .map_err(|error| error.with_status(Status::Unreachable))?;
        let wanted = SendLimits {
            depth: depth + RESERVED_SLOTS,
            pieces: PIECES,
            inline_bytes: INLINE_BYTES,
        };
        let queue_pair = QueuePair::reliable(&self.queues, port.local(), wanted)?;
        let limits = self.device.limits();
        let greeting = Greeting {
            port: port.address,
            queue_pair: queue_pair.number(),
            // Random, so that a late packet for an earlier user of the number is out of sequence.
            first_sequence: u32::from_ne_bytes(random()?) & LOW_24_BITS,
            depth: chosen_depth.unwrap_or(0),
            reads_in_flight: limits
                .max_qp_rd_atom
                .min(limits.max_qp_init_rd_atom)
                .min(MAX_READS_IN_FLIGHT) as u8,
            has_atomics: self.device.atomics() != Atomics::None,
            domain: self.domain,
            flush_word: Remote {
                address: self.flush_word.start().addr() as u64,
                key: self.flush_word.region().remote_key(),
            },
        };
        lock(&self.unattached).insert(queue_pair.number());
        let claim = UnattachedGuard(queue_pair.number(), self.unattached.clone());
        let packet = greeting.pack().into();
        Ok((Session { queue_pair, greeting, path: None, _guard: claim }, packet))
    }

    fn connect(&self, mut session: Session, peer: Greeting) -> Result<Opaque> {
        let own = &session.greeting;
        let path = own.port.path_to(self.port, &peer.port)?;
        let params = RcParams {
            path,
            peer_number: peer.queue_pair,
            send_sequence: own.first_sequence,
            receive_sequence: peer.first_sequence,
            reads_in_flight: own.reads_in_flight.min(peer.reads_in_flight),
            timeout_exponent: self.timeout_exponent,
        };
        self.paths
            .unless_failed(&path, self.connect_timeout, || session.queue_pair.connect(&params))?;
        (session.greeting, session.path) = (peer, Some(path));
        Ok(Box::new(session))
    }
}

impl Negotiator for Handshake {
    fn offer(&self, options: &ConnectOptions) -> Result<(Opaque, Packet)> {
        let (session, packet) = self.begin(options.queue_depth)?;
        Ok((Box::new(session), packet))
    }

    fn answer(&self, offer: Packet) -> Result<(Opaque, Packet)> {
        let peer = Greeting::unpack(&offer.bytes)?;
        // When both sides dial, only one dial survives, so its depth has to serve both.
        let depth = (peer.depth > 0).then(|| peer.depth.min(self.max_depth() as u32));
        let (session, packet) = self.begin(depth)?;
        Ok((self.connect(session, peer)?, packet))
    }

    fn finish(&self, state: Opaque, answer: Packet) -> Result<Opaque> {
        let session = state.downcast().expect("`offer` made a session");
        self.connect(*session, Greeting::unpack(&answer.bytes)?)
    }

    fn needs_confirmation(&self) -> bool {
        true
    }

    fn probe(&self, session: &Opaque, is_asked: bool) -> Result<Option<Box<dyn Probe>>> {
        let Session { path, .. } = session.downcast_ref().expect("the handshake made a session");
        path.map_or(Ok(None), |path| self.paths.probe(&self.device, &path, is_asked))
    }

    fn control(&self, packet: Packet) -> Result<Reaction> {
        let received = Reader::new(&packet.bytes, "peer's close notice").u64()?;
        Ok(Reaction { reply: None, notice: Some(Box::new(CloseNotice(received))) })
    }
}

impl CloseNotice {
    pub(super) fn pack(self) -> Packet {
        self.0.to_le_bytes().to_vec().into()
    }
}

impl Greeting {
    fn pack(&self) -> Vec<u8> {
        let mut bytes = vec![MARK, VERSION];
        self.port.write(&mut bytes);
        bytes.extend(
            [self.queue_pair, self.first_sequence, self.depth].map(u32::to_le_bytes).concat(),
        );
        bytes.extend([self.reads_in_flight, self.has_atomics.into()]);
        bytes.extend([self.domain, self.flush_word.address].map(u64::to_le_bytes).concat());
        bytes.extend(self.flush_word.key.to_le_bytes());
        bytes
    }

    pub(super) fn unpack(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "rc greeting");
        reader.expect_format(MARK, VERSION)?;
        Ok(Self {
            port: PortAddress::read(&mut reader)?,
            queue_pair: reader.u32()? & LOW_24_BITS,
            first_sequence: reader.u32()? & LOW_24_BITS,
            depth: reader.u32()?,
            reads_in_flight: reader.u8()?.max(1),
            has_atomics: reader.u8()? != 0,
            domain: reader.u64()?,
            flush_word: Remote { address: reader.u64()?, key: reader.u32()? },
        })
    }
}

impl Drop for UnattachedGuard {
    fn drop(&mut self) {
        lock(&self.1).remove(&self.0);
    }
}

/// The shortest retransmission timeout, from 17 ms to 4.3 s, whose last try comes after
/// `failure_timeout`. The control connection reports a lost host before the adapter gives up.
fn timeout_exponent(failure_timeout: Duration) -> u8 {
    let units = failure_timeout.as_nanos() / u128::from(RETRIES) / 4096;
    (units.max(1).ilog2() + 1).clamp(12, 20) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tries_outlast_the_failure_timeout() {
        for millis in [200, 1000, 2500, 10_000, 20_000, 25_000] {
            let timeout = Duration::from_millis(millis);
            let each = Duration::from_nanos(4096 << timeout_exponent(timeout));
            assert!((timeout..2 * timeout).contains(&(each * u32::from(RETRIES))), "{timeout:?}");
        }
        // Zero would turn retransmission off.
        assert_eq!(timeout_exponent(Duration::ZERO), 12);
        assert_eq!(timeout_exponent(Duration::MAX), 20);
    }
}
