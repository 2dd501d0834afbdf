//! The pool: one segment that holds a sender's long payloads for all the peers of its own user.
//!
//! A payload takes a run of pages, which a record in the connection's ring names. The pages are
//! free again once the receiver has freed that record's line. Only the sender tracks the free pages, so
//! no peer can corrupt them, and one that dies leaves nothing locked.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use nix::sys::socket::{Shutdown, shutdown};
use rucx_ucs::fork::Origin;

use super::connection::{Closed, Connection, silence_bell};
use super::layout::{Lane, MAX_MESSAGE, POOL_BYTES, Rings};
use super::words::Words;
use crate::EndpointId;
use crate::memory::Segment;
use crate::transport::PerEndpoint;

/// The unit of allocation, whatever the size of the kernel's pages.
const PAGE: usize = 4096;
const WORDS: usize = POOL_BYTES / PAGE / 64;
/// The words after these serve only connections that hold nothing, so streams cannot fill the pool.
const STREAM_WORDS: usize = WORDS * 3 / 4;
/// The most pages that one connection holds.
const QUOTA: usize = (384 << 10) / PAGE;
/// A pool that has had no room for this long is held by peers that do not read.
const STALL_AFTER: Duration = Duration::from_millis(10);

const _: () = assert!(MAX_MESSAGE.div_ceil(PAGE) < 64 && MAX_MESSAGE <= QUOTA * PAGE);

/// A run of pages within one word of a [`FreePages`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block {
    first: usize,
    pages: usize,
}

impl Block {
    pub(super) fn offset(self) -> usize {
        self.first * PAGE
    }

    fn mask(self) -> u64 {
        ((1 << self.pages) - 1) << (self.first % 64)
    }
}

/// A bit for each free page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FreePages([u64; WORDS]);

impl FreePages {
    const ALL: Self = Self([u64::MAX; WORDS]);

    /// The first fit in the first of `words` that has one, so that few pages are ever touched.
    fn find(&self, mut words: impl Iterator<Item = usize>, pages: usize) -> Option<Block> {
        words.find_map(|word| {
            let free = self.0[word];
            let starts = (1..pages).fold(free, |starts, shift| starts & free >> shift);
            let first = 64 * word + starts.trailing_zeros() as usize;
            (starts != 0).then_some(Block { first, pages })
        })
    }

    fn find_anywhere(&self, pages: usize) -> Option<Block> {
        self.find((0..WORDS).rev(), pages)
    }

    pub(super) fn remove(&mut self, block: Block) {
        self.0[block.first / 64] &= !block.mask();
    }

    fn insert(&mut self, block: Block) {
        self.0[block.first / 64] |= block.mask();
    }
}

/// The blocks that one receiver has yet to free, each with the line of its record.
pub(super) struct Leases {
    lane: Lane,
    blocks: VecDeque<(u64, Block)>,
    pages: usize,
    /// Whether the connection is among the pool's holders.
    is_listed: bool,
}

impl Leases {
    pub(super) fn new(lane: Lane) -> Self {
        Self { lane, blocks: VecDeque::new(), pages: 0, is_listed: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// A receiver that overstates its credits spoils only its own messages.
    fn collect(&mut self, rings: &Rings, free: &mut FreePages) {
        if !self.is_empty() {
            self.release_before(rings.load(self.lane.lines_freed(), Acquire), free);
        }
    }

    fn release_before(&mut self, end: u64, free: &mut FreePages) {
        while let Some((_, block)) = self.blocks.pop_front_if(|(line, _)| *line < end) {
            self.pages -= block.pages;
            free.insert(block);
        }
    }
}

/// A connection that holds nothing has found no room for this many pages, ever since this time.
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
    /// Whether connections that hold nothing are waiting. No other gets a block meanwhile.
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
        // What the others have freed is for those that wait, but a stall must be certain.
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

    /// Takes back all that receivers have freed.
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
        self.lingering.retain_mut(|Closed { rings, bell, leases, .. }| {
            leases.collect(rings, &mut self.free);
            if !leases.is_empty() && !silence_bell(bell) {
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

    /// Keeps the payloads of a connection that this side is done with, until the peer has read them
    /// or its doorbell ends, which says that it has closed too, or died.
    pub(super) fn linger(&mut self, closed: Closed) {
        if !closed.leases.is_empty() && !self.origin.is_inherited() {
            // The peer may be waiting in the same way. This fails only if it has gone.
            _ = shutdown(closed.bell.as_raw_fd(), Shutdown::Write);
            self.lingering.push(Closed { peer_pool: None, ..closed });
            self.collect_lingering();
        }
    }

    /// Has every holder ring when it frees something.
    pub(super) fn want_space(&self, connections: &mut PerEndpoint<Connection>) {
        for &endpoint in &self.holders {
            if let Some(connection) = connections.get_mut(endpoint) {
                connection.sender.want_space(&connection.segment, true);
            }
        }
    }

    /// Notes that a connection that holds nothing has found no room for `len` bytes.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_come_back() {
        rucx_testkit::for_seeds(4, |rng| {
            let (mut free, mut taken) = (FreePages::ALL, Vec::<Block>::new());
            for _ in 0..2000 {
                match free.find_anywhere(rng.usize(1..=MAX_MESSAGE.div_ceil(PAGE))) {
                    Some(block) => {
                        let end = |block: &Block| block.first + block.pages;
                        assert!(end(&block) * PAGE <= POOL_BYTES);
                        assert!(
                            taken
                                .iter()
                                .all(|it| end(it) <= block.first || end(&block) <= it.first)
                        );
                        free.remove(block);
                        taken.push(block);
                    }
                    None => free.insert(taken.swap_remove(rng.usize(..taken.len()))),
                }
            }
            taken.into_iter().for_each(|block| free.insert(block));
            assert_eq!(free, FreePages::ALL);
        });
    }
}
