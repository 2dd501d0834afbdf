//! The pool: one segment that holds a sender's long payloads for all the peers of its own user.
//!
//! A payload takes a run of pages, which a record in the connection's ring names. The pages are
//! free again once the receiver has freed that record's line. Only the sender tracks the free pages, so
//! no peer can corrupt them, and one that dies leaves nothing locked.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{Shutdown, shutdown};
use rucx_ucs::fork::Origin;

use super::connection::{Closed, Connection, drain_doorbell};
use super::layout::MAX_MESSAGE;
use super::pages::{Block, FreePages, Leases, PAGE, WORDS};
use crate::EndpointId;
use crate::memory::Segment;
use crate::transport::PerEndpoint;

/// The pages after these bitmap words serve only connections that hold none, so that streams cannot
/// fill the pool.
const STREAM_WORDS: usize = WORDS * 3 / 4;
/// The most pages that one connection holds.
const QUOTA: usize = (384 << 10) / PAGE;
/// A pool that has been full for this long is stalled: its pages are held by peers that do not
/// read.
const STALL_AFTER: Duration = Duration::from_millis(10);

const _: () = assert!(MAX_MESSAGE.div_ceil(PAGE) < 64 && MAX_MESSAGE <= QUOTA * PAGE);

/// Since when a connection that holds no pages has found no room, and for how many pages.
#[derive(Clone, Copy)]
struct Shortage {
    since: Instant,
    pages: usize,
}

pub(super) struct Pool {
    pub(super) segment: Segment,
    free: FreePages,
    holders: Vec<EndpointId>,
    /// Closed connections whose peers may still read the payloads that were sent.
    lingering: Vec<Closed>,
    origin: Origin,
    shortage: Option<Shortage>,
    /// Whether connections that hold no pages are waiting. Others get no block meanwhile.
    pub(super) is_contended: bool,
}

impl Pool {
    pub(super) fn new(segment: Segment) -> Self {
        Self {
            segment,
            free: FreePages::ALL,
            holders: Vec::new(),
            lingering: Vec::new(),
            origin: Origin::here(),
            shortage: None,
            is_contended: false,
        }
    }

    pub(super) fn free_pages(&self) -> FreePages {
        self.free
    }

    /// The room among `free` that the holder of `leases` may have for `len` bytes.
    pub(super) fn find(&self, free: &FreePages, leases: &Leases, len: usize) -> Option<Block> {
        let pages = len.div_ceil(PAGE);
        if leases.is_empty() {
            return free.find_anywhere(pages);
        }
        let may_grow = !self.is_contended && leases.pages + pages <= QUOTA;
        may_grow.then(|| free.find(0..STREAM_WORDS, pages))?
    }

    /// Finds room for a payload of `len` bytes to `endpoint`. Only [`lease`](Self::lease) takes it.
    pub(super) fn reserve(
        &mut self,
        endpoint: EndpointId,
        connections: &mut PerEndpoint<Connection>,
        len: usize,
    ) -> Option<Block> {
        let Connection { leases, segment, .. } = connections.get_mut(endpoint)?;
        leases.collect(segment, &mut self.free);
        self.review_shortage();
        if let Some(block) = self.find(&self.free, leases, len) {
            return Some(block);
        }
        // Under contention, freed pages are left to the waiters, except that a stall is confirmed
        // by collecting them.
        if !self.is_contended || self.is_stalled() {
            self.collect(connections);
        }
        let leases = &connections.get_mut(endpoint)?.leases;
        let block = self.find(&self.free, leases, len);
        if block.is_none() && leases.is_empty() {
            self.note_shortage(len);
        }
        block
    }

    /// Gives `block` to the record that `connection` publishes next.
    pub(super) fn lease(
        &mut self,
        endpoint: EndpointId,
        connection: &mut Connection,
        block: Block,
    ) {
        let leases = &mut connection.leases;
        self.free.remove(block);
        leases.blocks.push_back((connection.sender.lines_sent(), block));
        leases.pages += block.pages;
        if !std::mem::replace(&mut leases.is_listed, true) {
            self.holders.push(endpoint);
        }
    }

    /// Collects the pages that receivers have freed.
    pub(super) fn collect(&mut self, connections: &mut PerEndpoint<Connection>) {
        self.holders.retain(|&endpoint| {
            let Some(connection) = connections.get_mut(endpoint) else { return false };
            connection.leases.collect(&connection.segment, &mut self.free);
            connection.leases.is_listed = !connection.leases.is_empty();
            if !connection.leases.is_listed && connection.blocked_len.is_none() {
                connection.sender.want_space(&connection.segment, false);
            }
            connection.leases.is_listed
        });
        self.collect_lingering();
    }

    pub(super) fn collect_lingering(&mut self) {
        self.lingering.retain_mut(|Closed { rings, doorbell, leases, .. }| {
            leases.collect(rings, &mut self.free);
            if !leases.is_empty() && !drain_doorbell(doorbell) {
                leases.release_before(u64::MAX, &mut self.free);
            }
            !leases.is_empty()
        });
        self.review_shortage();
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId, connection: &Connection) {
        if connection.leases.is_listed {
            self.holders.retain(|&holder| holder != endpoint);
        }
    }

    /// Keeps the payloads of a closed connection until the peer has read them or has closed its
    /// doorbell socket, by closing too or by dying.
    pub(super) fn linger(&mut self, closed: Closed) {
        if !closed.leases.is_empty() && !self.origin.is_inherited() {
            // The peer may be waiting in the same way. This fails only if it has gone.
            _ = shutdown(closed.doorbell.as_raw_fd(), Shutdown::Write);
            self.lingering.push(Closed { peer_pool: None, ..closed });
            self.collect_lingering();
        }
    }

    /// Asks every holder to ring the doorbell when it frees pages.
    pub(super) fn want_space(&self, connections: &mut PerEndpoint<Connection>) {
        for &endpoint in &self.holders {
            if let Some(connection) = connections.get_mut(endpoint) {
                connection.sender.want_space(&connection.segment, true);
            }
        }
    }

    /// Notes that a connection that holds no pages has found no room for `len` bytes.
    pub(super) fn note_shortage(&mut self, len: usize) {
        let shortage =
            self.shortage.get_or_insert_with(|| Shortage { since: Instant::now(), pages: 0 });
        shortage.pages = shortage.pages.max(len.div_ceil(PAGE));
        self.is_contended = true;
    }

    fn review_shortage(&mut self) {
        self.shortage.take_if(|shortage| self.free.find_anywhere(shortage.pages).is_some());
    }

    /// When the present shortage, if it lasts, becomes a stall.
    pub(super) fn stalls_at(&self) -> Option<Instant> {
        self.shortage.map(|shortage| shortage.since + STALL_AFTER)
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.stalls_at().is_some_and(|time| time <= Instant::now())
    }
}
