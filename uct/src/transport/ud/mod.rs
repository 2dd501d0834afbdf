//! `ud`: reliable, ordered active messages to any number of peers, over one datagram queue pair.
//!
//! A message is one datagram. [`reliable`] keeps a copy until it is acknowledged, and decides what
//! to transmit and when; the rest of this module moves datagrams between it and the adapter.

mod connection;
mod control;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod receive;
mod reliable;
mod send_queue;
mod transport;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Config, Error, Result, Timer};
use rustc_hash::FxHashMap;

use self::connection::Connection;
use self::control::Handshake;
use self::receive::Item;
use self::reliable::{HEADER_LEN, Pool, WINDOW};
use self::send_queue::SendQueue;
use super::ib::{Device, GRH_BYTES, IbDomain, Inbox, PoolShape, Port, Queues, Receiver};
use super::{Opened, PerEndpoint, Setup};
use crate::link::Medium;
use crate::{Capabilities, Directions, EndpointId, InterfaceAttributes, Limits};

/// A message begins with its id and its 64-bit header.
const PREAMBLE_LEN: usize = 1 + size_of::<u64>();
/// How many messages that came out of order all connections together may keep.
const EARLY_BUDGET: usize = 16 * WINDOW;

/// One interface.
pub(crate) struct Ud {
    // First, so that the queue pair goes before the address handles and buffers that it uses.
    send_queue: SendQueue,
    receiver: Receiver,
    connections: PerEndpoint<Connection>,
    /// The endpoints that may still receive, by the label that their datagrams carry.
    by_label: FxHashMap<u64, EndpointId>,
    pool: Pool,
    /// What waits to be delivered, oldest first.
    backlog: VecDeque<(EndpointId, Item)>,
    /// What is being delivered.
    current: Option<Item>,
    /// The latest messages with unknown labels. Some have only arrived before their connection was
    /// attached.
    unmatched: VecDeque<Vec<u8>>,
    should_retry_unmatched: bool,
    /// The connections that have something to transmit or to report.
    due: Vec<EndpointId>,
    /// The connections whose peers have asked whether we are polling.
    status_requests: Vec<EndpointId>,
    /// No deadline, of a connection or of the port, is earlier.
    deadline: Option<Instant>,
    /// Wakes a sleeping worker at the deadline, and the time that it was last set to.
    alarm: (Timer, Option<Instant>),
    /// While the port is down, when to give up on every connection.
    port_deadline: Option<Instant>,
    handshake: Arc<Handshake>,
    directions: Directions,
    failure_timeout: Duration,
    inbox: Arc<Inbox>,
    queues: Queues,
    /// Why the device or the queues are unusable.
    broken: Option<Error>,
}

pub(super) fn open(domain: &IbDomain, port: &Port, setup: Setup<'_>) -> Result<Opened> {
    let (config, mtu) = (&setup.services.config, port.address.mtu());
    let buffers = PoolShape { buffer_bytes: GRH_BYTES + mtu, step: 2 * WINDOW, limit: 16 * WINDOW };
    let (queues, sent, mut receiver) =
        Queues::datagram(&domain.device, send_queue::DEPTH, buffers, &setup.options.cpus)?;
    let send_queue = SendQueue::new(&domain.device, &queues, &mut receiver, port, sent)?;
    let handshake = Arc::new(Handshake::new(domain, port, send_queue.queue_pair(), config));
    let attributes = attributes(&domain.device, port, config);
    let worker = setup.worker.clone();
    let transport = Ud {
        send_queue,
        receiver,
        connections: PerEndpoint::default(),
        by_label: FxHashMap::default(),
        pool: Pool::new(mtu, EARLY_BUDGET),
        backlog: VecDeque::new(),
        current: None,
        unmatched: VecDeque::new(),
        should_retry_unmatched: false,
        due: Vec::new(),
        status_requests: Vec::new(),
        deadline: None,
        alarm: (setup.services.async_context.timer(move || worker.signal()), None),
        port_deadline: None,
        handshake: handshake.clone(),
        directions: Directions::all(),
        failure_timeout: config.failure_timeout(),
        inbox: domain.subscribe(&queues, port.number, setup.worker),
        queues,
        broken: None,
    };
    Ok(Opened {
        backend: Box::new(transport),
        attributes,
        wireup: Some((Medium::Tcp { device: None, data_socket: false }, handshake)),
    })
}

pub(super) fn attributes(_: &Device, port: &Port, _: &Config) -> InterfaceAttributes {
    const OVERHEAD: usize = HEADER_LEN + PREAMBLE_LEN;
    let mtu = port.address.mtu();
    InterfaceAttributes {
        capabilities: Capabilities::AM_SHORT
            | Capabilities::AM_BCOPY
            | Capabilities::BATCH
            | Capabilities::INTER_NODE,
        am: Limits {
            max_short: send_queue::INLINE_BYTES - OVERHEAD,
            max_bcopy: mtu - OVERHEAD,
            mtu,
            ..Limits::default()
        },
        overhead_ns: 150.0,
        latency_ns: 1000.0,
        bandwidth: port.bytes_per_second * (mtu - OVERHEAD) as f64 / mtu as f64,
        ..InterfaceAttributes::default()
    }
}
