//! One peer: its two rings, its doorbell and its mapped allocations.

use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rucx_ucs::{Error, Result, Status};

use super::bulk_prefetch::BulkPrefetch;
use super::layout::{LINE, MAX_MESSAGE, RECORD_HEADER, RingLayout, Rings};
use super::line_clear::LineClearer;
use super::mappings::Mappings;
use super::pages::Leases;
use super::ring::{Corrupt, Kind, LOOKAHEAD, Receiver, Record, Sender, Slot};
use super::stores::{CHOOSE_FROM, StoreChoice};
use super::wake_page::{PeerSide, WakePage};
use super::wireup::Session;
use super::words::Words;
use crate::link::Link;
use crate::memory::copy::{prefetch, prefetch_for_write};
use crate::memory::{Cpu, Segment};
use crate::transport::Events;
use crate::{Handoff, Span, SpanMut};

/// While the peer sends nothing back, payloads from this length on use the bulk ring, which is
/// deeper.
const STREAM_IN_BULK_FROM: usize = 256;

/// How much of a payload a receiver prefetches. The copy's own prefetches take over from there.
const PAYLOAD_PREFETCH: usize = 512;

/// Sending more lines than this between two arrivals is a burst.
const MAX_PING_PONG_LINES: u64 = 4;

/// The payload of a pooled record: a word with the message's offset and, above that, its length.
const POOLED_BYTES: usize = 8;

/// Where a connection puts the payloads that are too long for a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BulkPath {
    Undecided,
    Ring,
    Pool,
}

/// The resources of a closed connection, kept while either side may still read a payload.
pub(super) struct Closed {
    pub(super) rings: Rings,
    #[expect(dead_code, reason = "it stays mapped for a payload that is held")]
    pub(super) peer_pool: Option<Segment>,
    pub(super) doorbell: OwnedFd,
    pub(super) leases: Leases,
}

pub(super) struct Connection {
    pub(super) segment: Rings,
    pub(super) receiver: Receiver,
    pub(super) sender: Sender,
    /// The error to report once the ring is empty, if the peer has gone.
    pub(super) ending: Option<Error>,
    pub(super) is_polled: bool,
    /// The lines that had been taken at the last check for idle rings.
    checked_lines: u64,
    /// The length of the message that last found no room.
    pub(super) blocked_len: Option<usize>,
    pub(super) bulk_path: BulkPath,
    /// Whether the bulk ring has pages.
    pub(super) holds_bulk: bool,
    pub(super) leases: Leases,
    /// Only two processes of one user have each other's pools.
    pub(super) peer_pool: Option<Segment>,
    stores: StoreChoice,
    pub(super) bulk_prefetch: BulkPrefetch,
    pub(super) mappings: Mappings,
    pub(super) doorbell: OwnedFd,
    pub(super) link: Link,
    /// Whether a message has been sent since the last one came.
    pub(super) has_sent: bool,
    /// Whether a message of more than one line has been sent since the last one came.
    has_sent_long: bool,
    /// The lines that had been sent when the last message came.
    burst_start: u64,
    line_clearer: LineClearer,
    pub(super) peer_wake_page: WakePage,
    peer_side: PeerSide,
}

impl Connection {
    pub(super) fn new(session: Session, link: Link) -> Self {
        let Session { segment, peer_wake_page, peer_pool, doorbell, dialled, may_drop_fence } =
            session;
        Self {
            segment: Rings::new(segment),
            receiver: Receiver::new::<Rings>(RingLayout::new(!dialled)),
            sender: Sender::new::<Rings>(RingLayout::new(dialled), may_drop_fence),
            ending: None,
            is_polled: false,
            checked_lines: 0,
            blocked_len: None,
            bulk_path: BulkPath::Undecided,
            holds_bulk: false,
            leases: Leases::new(RingLayout::new(dialled)),
            peer_pool: peer_pool.filter(|_| link.is_same_user()),
            stores: StoreChoice::default(),
            bulk_prefetch: BulkPrefetch::new(Cpu::here()),
            mappings: Mappings::default(),
            doorbell,
            link,
            peer_wake_page: WakePage::new(peer_wake_page),
            has_sent: false,
            has_sent_long: false,
            burst_start: 0,
            line_clearer: LineClearer::new(Cpu::here()),
            peer_side: PeerSide::default(),
        }
    }

    /// Ends the link.
    pub(super) fn close(self) -> Closed {
        let Self { segment: rings, peer_pool, doorbell, leases, .. } = self;
        Closed { rings, peer_pool, doorbell, leases }
    }

    #[inline(always)]
    pub(super) fn has_data(&self) -> bool {
        self.receiver.has_data(&self.segment) || self.ending.is_some()
    }

    /// Finds room for a payload of `len` bytes.
    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize) -> Result<Option<Slot>, Corrupt> {
        let prefers_bulk =
            len >= STREAM_IN_BULK_FROM && self.has_sent && self.bulk_path != BulkPath::Pool;
        self.sender.reserve(&self.segment, len, prefers_bulk)
    }

    /// Copies a payload to the room that `reserve` gave, and publishes its record.
    #[inline(always)]
    pub(super) fn write(&mut self, slot: Slot, record: Record, payload: &[Span<'_>]) -> Result<()> {
        copy(&mut self.stores, self.segment.bytes().slice(slot.payload, record.len)?, payload)?;
        self.publish(slot, record);
        Ok(())
    }

    /// Prefetches some of the bulk ring for the next payloads, and says whether there is more to do.
    pub(super) fn prefetch_bulk(&mut self) -> bool {
        if self.stores.prefers_streaming() {
            return false;
        }
        let step = self.bulk_prefetch.next_step(self.sender.bulk_sent());
        let (start, mut has_prefetched) = (self.segment.bytes().as_mut_ptr(), false);
        for line in self.sender.free_bulk_lines(&self.segment, step) {
            prefetch_for_write(start.wrapping_add(line));
            has_prefetched = true;
        }
        has_prefetched
    }

    /// Starts to load the beginning of a payload, while its message is matched.
    #[inline(always)]
    pub(super) fn prefetch_payload(&self, (record, offset): (Record, usize)) {
        let (start, end) =
            (self.segment.bytes().as_mut_ptr(), offset + record.len.min(PAYLOAD_PREFETCH));
        let mut line = offset.next_multiple_of(LINE);
        while line < end {
            prefetch(start.wrapping_add(line));
            line += LINE;
        }
    }

    /// Finds room for the record of a pooled message.
    pub(super) fn reserve_pooled(&mut self) -> Result<Option<Slot>, Corrupt> {
        self.reserve(POOLED_BYTES)
    }

    /// Copies a payload to its room in the pool.
    pub(super) fn fill(&mut self, room: SpanMut<'_>, payload: &[Span<'_>]) -> Result<()> {
        copy(&mut self.stores, room, payload)
    }

    /// Publishes a message whose payload lies at `offset` of this side's pool.
    pub(super) fn publish_pooled(&mut self, slot: Slot, record: Record, offset: usize) {
        self.segment.store(slot.payload, (record.len as u64) << 32 | offset as u64, Relaxed);
        self.publish(slot, Record { kind: Kind::Pooled, len: POOLED_BYTES, ..record });
    }

    /// The payload that a pooled record points to. `None` if the record is invalid.
    pub(super) fn pooled_payload(&self, record: Record, at: usize) -> Option<Span<'_>> {
        let word = (record.len == POOLED_BYTES).then(|| self.segment.load(at, Relaxed))?;
        let (offset, len) = (word as u32 as usize, (word >> 32) as usize);
        let pool = self.peer_pool.as_ref().filter(|_| len <= MAX_MESSAGE)?;
        pool.bytes().as_span().slice(offset, len).ok()
    }

    #[inline(always)]
    fn publish(&mut self, slot: Slot, record: Record) {
        let lines = self.sender.lines_of(slot);
        if self.sender.publish(&self.segment, slot, record) {
            self.hint();
        }
        if lines == 1 && !slot.is_in_bulk() {
            self.sender.look_ahead(&self.segment);
        } else {
            self.has_sent_long = true;
        }
        // Prefetch for the next record, which is probably as long. Skip its first line, which the
        // peer polls.
        let is_stream = std::mem::replace(&mut self.has_sent, true);
        if lines > 1 {
            let first = if is_stream { LOOKAHEAD } else { 1 };
            for line in self.sender.free_lines::<Rings>(first..first + lines) {
                self.segment.prefetch_for_write(line);
            }
        } else if is_stream {
            self.segment.prefetch_for_write(self.sender.line_ahead::<Rings>());
        }
    }

    /// Writes a record that fills one line, which must be [clean](Sender::has_clean_line).
    #[inline(always)]
    pub(super) fn send_line(&mut self, record: Record, payload: &[Span<'_>]) -> Option<Handoff> {
        // A store that misses the cache blocks later stores, and a prefetch does not. In a
        // ping-pong, skip the prefetch: it would only take away the line that the peer polls next.
        if std::mem::replace(&mut self.has_sent, true) {
            self.segment.prefetch_for_write(self.sender.line_ahead::<Rings>());
        }
        let line = self.sender.claim_line::<Rings>(record);
        self.segment.fill_line(line.offset, RECORD_HEADER, payload);
        if self.sender.announce(&self.segment, line) {
            return self.hint();
        }
        Some(Handoff::Done)
    }

    /// Whether nothing has arrived since this was last asked.
    pub(super) fn has_idled(&mut self) -> bool {
        let taken = self.receiver.lines_taken();
        std::mem::replace(&mut self.checked_lines, taken) == taken
    }

    /// Tells the core where the reply to a message will go. If the message answers a burst, it
    /// prefetches for the start of another, whose sends would otherwise miss the cache one after the
    /// other. It returns true, so that `progress` can tail-call it.
    #[inline(never)]
    pub(super) fn expect_reply(&mut self, events: &mut Events) -> bool {
        self.has_sent = false;
        self.line_clearer.count_reply();
        // The peer polls the first line, and would take it back while a longer record is written.
        // So for such a reply the second line is prefetched.
        let skipped = if std::mem::take(&mut self.has_sent_long) { LINE } else { 0 };
        let line = self.segment.line(self.sender.next_line::<Rings>() + skipped).as_mut_ptr();
        events.reply_line = NonZeroUsize::new(line.expose_provenance());
        let sent = self.sender.lines_sent();
        let burst = sent - std::mem::replace(&mut self.burst_start, sent);
        if burst > MAX_PING_PONG_LINES {
            for line in self.sender.free_lines::<Rings>(1..burst.min(LOOKAHEAD + 1)) {
                self.segment.prefetch_for_write(line);
            }
        }
        true
    }

    /// Sets the peer's hint bit and wakes it, if it has asked for that. It returns a send's result,
    /// so that a send can tail-call it.
    #[cold]
    #[inline(never)]
    fn hint(&mut self) -> Option<Handoff> {
        if let Some(bit) = self.sender.hint_request(&self.segment) {
            self.peer_side.hint(&self.peer_wake_page, bit);
            self.wake_peer();
        }
        Some(Handoff::Done)
    }

    #[cold]
    pub(super) fn return_credits(&mut self) {
        self.line_clearer.clear(&self.receiver, &self.segment);
        if self.receiver.return_credits(&self.segment) {
            self.wake_peer();
        }
    }

    #[inline]
    pub(super) fn wake_peer(&mut self) {
        if self.peer_side.must_ring(&self.peer_wake_page) {
            // Errors are ignored: a full socket is already readable, and the link reports a dead
            // peer.
            let _ = send(
                self.doorbell.as_raw_fd(),
                &[0],
                MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
            );
        }
    }
}

#[inline(always)]
fn copy(stores: &mut StoreChoice, mut room: SpanMut<'_>, payload: &[Span<'_>]) -> Result<()> {
    if room.len() < CHOOSE_FROM { room.gather(payload) } else { stores.copy(room, payload) }
}

/// Drains a doorbell socket, and returns whether its other end is still open.
pub(super) fn drain_doorbell(doorbell: &OwnedFd) -> bool {
    matches!(
        recv(doorbell.as_raw_fd(), &mut [0; 64], MsgFlags::MSG_DONTWAIT),
        Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR)
    )
}

#[cold]
pub(super) fn corrupt() -> Error {
    Error::new(
        Status::IoError,
        "the shared ring is corrupt: the peer has written an invalid record or credit count",
    )
}
