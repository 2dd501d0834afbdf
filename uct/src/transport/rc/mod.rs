//! `rc`: a reliable queue pair for each connection, and one shared receive queue for them all
//! where the adapter has those.
//!
//! The adapter carries out put, get and atomics with no help from the target. Messages and
//! immediates take a receive buffer there, and so need a credit.

mod connection;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod handshake;
mod linger;
mod outstanding;
mod receive;
mod teardown;
mod transport;
mod two_sided;
mod tx_pools;
mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rucx_ucs::{Config, Error, Result};
use rustc_hash::FxHashMap;

use self::connection::Connection;
use self::handshake::Handshake;
use self::teardown::Retired;
use self::tx_pools::TxPools;
use self::wire::{BUFFER_BYTES, HEADER_BYTES, MAX_PAYLOAD};
use super::ib::{self, Atomics, Completions, IbDomain, Inbox, PoolShape, Port, Queues, Receiver};
use super::{Opened, PerEndpoint, Setup};
use crate::link::Medium;
use crate::{AtomicOps, Capabilities, EndpointId, InterfaceAttributes, Limits};

const DEFAULT_QUEUE_DEPTH: usize = 256;
/// Slots of the send queue that operations cannot take: two for credits and signals, and one for
/// the request that drains the queue.
const RESERVED_SLOTS: usize = 3;
/// The least number of entries in the completion queue of sends.
const SEND_ENTRIES: usize = (16 << 10) - 1;
/// What a queue pair is asked to take inline, and in one request's list of pieces.
const INLINE_BYTES: usize = ib::MAX_INLINE;
const PIECES: usize = ib::MAX_PIECES;
/// Adapters differ in how they encode the 2 GiB that the protocol allows.
const MAX_TRANSFER: usize = 1 << 30;
/// The first step, of half a MiB, covers one peer's credits.
const RECEIVE_BUFFERS: PoolShape = PoolShape { buffer_bytes: BUFFER_BYTES, step: 64, limit: 4032 };

/// One interface.
pub(crate) struct Rc {
    connections: PerEndpoint<Connection>,
    /// The endpoints whose queue pairs are running, by the numbers of those.
    by_number: FxHashMap<u32, EndpointId>,
    lingering: Vec<Connection>,
    retired: Vec<Retired>,
    pools: TxPools,
    sent: Completions,
    receiver: Receiver,
    /// What waits to be delivered, oldest first.
    backlog: VecDeque<(EndpointId, ib::Arrival)>,
    /// What is being delivered.
    current: Option<ib::Arrival>,
    /// What came on queue pairs that the async thread has not handed over yet.
    early: Vec<ib::Arrival>,
    inbox: Arc<Inbox>,
    handshake: Arc<Handshake>,
    queues: Queues,
    domain: u64,
    completes_sends: bool,
    /// Why the device or the queues are unusable.
    broken: Option<Error>,
    /// When a close or a cancel last timed out waiting for its messages to be acknowledged.
    last_linger_timeout: Option<Instant>,
}

pub(super) fn open(domain: &IbDomain, port: &Port, setup: Setup<'_>) -> Result<Opened> {
    let (device, options, config) = (&domain.device, setup.options, &setup.services.config);
    let depth = options.queue_depth.map_or(DEFAULT_QUEUE_DEPTH, |depth| depth as usize);
    let entries = SEND_ENTRIES.max(depth.saturating_mul(2));
    let (queues, sent, receiver) =
        Queues::reliable(device, entries, RECEIVE_BUFFERS, &options.cpus)?;
    let pools = TxPools::new(device, queues.send_entries())?;
    let handshake = Arc::new(Handshake::new(domain, port.number, &queues, depth, config)?);
    let transport = Rc {
        connections: PerEndpoint::default(),
        by_number: FxHashMap::default(),
        lingering: Vec::new(),
        retired: Vec::new(),
        pools,
        sent,
        receiver,
        backlog: VecDeque::new(),
        current: None,
        early: Vec::new(),
        inbox: domain.subscribe(&queues, port.number, setup.worker),
        handshake: handshake.clone(),
        queues,
        domain: domain.id,
        completes_sends: true,
        broken: None,
        last_linger_timeout: None,
    };
    Ok(Opened {
        backend: Box::new(transport),
        attributes: attributes(device, port, config),
        wireup: Some((Medium::Tcp { device: None, data_socket: false }, handshake)),
    })
}

pub(super) fn attributes(device: &ib::Device, port: &Port, config: &Config) -> InterfaceAttributes {
    let atomics = if config.ib_atomics() { device.atomics() } else { Atomics::None };
    let pieces = PIECES.min(device.limits().max_sge as usize);
    let put = Limits {
        max_short: INLINE_BYTES,
        max_bcopy: BUFFER_BYTES,
        min_zcopy: 0,
        max_zcopy: port.max_message_bytes.min(MAX_TRANSFER),
        alignment: 64,
        mtu: port.address.mtu(),
        max_header: 0,
        max_iov: pieces,
    };
    let (atomics64, coherence) = match atomics {
        Atomics::None => (AtomicOps::empty(), Capabilities::empty()),
        Atomics::Device => (AtomicOps::ADD | AtomicOps::COMPARE_SWAP, Capabilities::ATOMIC_DEVICE),
        Atomics::Global => (
            AtomicOps::ADD | AtomicOps::COMPARE_SWAP,
            Capabilities::ATOMIC_DEVICE | Capabilities::ATOMIC_CPU,
        ),
    };
    let lacking = Capabilities::GET_SHORT | Capabilities::ATOMIC_CPU;
    InterfaceAttributes {
        capabilities: (Capabilities::COPYING - lacking)
            | Capabilities::INTER_NODE
            | Capabilities::BATCH
            | Capabilities::WINDOWS
            | coherence,
        am: Limits {
            max_short: INLINE_BYTES - HEADER_BYTES,
            max_bcopy: MAX_PAYLOAD,
            max_zcopy: MAX_PAYLOAD,
            max_header: 1024,
            // The header takes one piece.
            max_iov: pieces - 1,
            ..put
        },
        put,
        get: Limits {
            max_short: 0,
            max_iov: pieces.min(device.limits().max_sge_rd.max(1) as usize),
            ..put
        },
        atomics64,
        overhead_ns: 75.0,
        latency_ns: 800.0,
        // Each queue pair competes for the adapter's cache.
        latency_growth_ns: 1.0,
        bandwidth: port.bytes_per_second,
        priority: 1,
        ..InterfaceAttributes::default()
    }
}
