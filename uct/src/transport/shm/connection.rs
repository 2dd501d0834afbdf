//! One peer: its two rings, its doorbell and its mapped allocations.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rucx_ucs::{Error, Result, Status};

use super::layout::{Lane, MAX_MESSAGE, RECORD_HEADER, Rings};
use super::mappings::Mappings;
use super::pool::Leases;
use super::ring::{Corrupt, Kind, LOOKAHEAD, Receiver, Record, Sender, Slot};
use super::stores::{CHOOSE_FROM, StoreChoice};
use super::wake_page::{PeerSide, WakePage};
use super::wipe::Wiper;
use super::wireup::Session;
use super::words::Words;
use crate::link::Link;
use crate::memory::{Cpu, Segment};
use crate::{Handoff, Span, SpanMut};

/// While nothing comes back, payloads from this length on take the bulk ring, which is deeper.
const STREAM_IN_BULK_FROM: usize = 512;

/// The payload of a pooled record: a word with the message's offset and, above that, its length.
const POOLED_BYTES: usize = 8;

/// Where a connection puts the payloads that are too long for a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BulkPath {
    Undecided,
    Ring,
    Pool,
}

/// What outlives a connection while either side may still read a payload.
pub(super) struct Closed {
    pub(super) rings: Rings,
    #[expect(dead_code, reason = "it stays mapped for a payload that is held")]
    pub(super) peer_pool: Option<Segment>,
    pub(super) bell: OwnedFd,
    pub(super) leases: Leases,
}

pub(super) struct Connection {
    pub(super) segment: Rings,
    pub(super) receiver: Receiver,
    pub(super) sender: Sender,
    /// Why nothing will arrive after what is in the ring.
    pub(super) ending: Option<Error>,
    pub(super) is_polled: bool,
    /// Whether a record has come since the last look for idle rings.
    pub(super) was_used: bool,
    /// The length of the message that last found no room.
    pub(super) blocked_len: Option<usize>,
    pub(super) bulk_path: BulkPath,
    /// Whether the bulk ring has pages.
    pub(super) holds_bulk: bool,
    pub(super) leases: Leases,
    /// Only two processes of one user have each other's pools.
    pub(super) peer_pool: Option<Segment>,
    stores: StoreChoice,
    pub(super) mappings: Mappings,
    pub(super) bell: OwnedFd,
    pub(super) link: Link,
    /// Whether a message has been sent since the last one came.
    has_sent: bool,
    wiper: Wiper,
    pub(super) peer_wake_page: WakePage,
    peer_side: PeerSide,
}

impl Connection {
    pub(super) fn new(session: Session, link: Link) -> Self {
        let Session { segment, peer_wake_page, peer_pool, bell, dialled, may_drop_fence } = session;
        Self {
            segment: Rings::new(segment),
            receiver: Receiver::new::<Rings>(Lane::new(!dialled)),
            sender: Sender::new::<Rings>(Lane::new(dialled), may_drop_fence),
            ending: None,
            is_polled: false,
            was_used: false,
            blocked_len: None,
            bulk_path: BulkPath::Undecided,
            holds_bulk: false,
            leases: Leases::new(Lane::new(dialled)),
            peer_pool: peer_pool.filter(|_| link.is_same_user()),
            stores: StoreChoice::default(),
            mappings: Mappings::default(),
            bell,
            link,
            peer_wake_page: WakePage::new(peer_wake_page),
            has_sent: false,
            wiper: Wiper::new(Cpu::here()),
            peer_side: PeerSide::default(),
        }
    }

    /// Ends the link.
    pub(super) fn close(self) -> Closed {
        let Self { segment: rings, peer_pool, bell, leases, .. } = self;
        Closed { rings, peer_pool, bell, leases }
    }

    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.receiver.has_news(&self.segment) || self.ending.is_some()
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

    /// The message that a pooled record names, unless no sender would have written that record.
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
        }
        // The next record is probably as long. Its first line is the one that the peer polls.
        let first = if std::mem::replace(&mut self.has_sent, true) { LOOKAHEAD } else { 1 };
        let ahead = first..first + lines - u64::from(first == 1 && lines == 1);
        for line in self.sender.free_lines::<Rings>(ahead) {
            self.segment.prefetch_for_write(line);
        }
    }

    /// Writes a record that fills one line, at the offset that `reserve_line` gave.
    #[inline(always)]
    pub(super) fn send_line(
        &mut self,
        at: usize,
        record: Record,
        payload: &[Span<'_>],
    ) -> Option<Handoff> {
        // A store waits for its line, and holds up all later ones; a prefetch waits alongside. In
        // an exchange of requests and replies it would only take away a line that the peer polls next.
        if std::mem::replace(&mut self.has_sent, true) {
            self.segment.prefetch_for_write(self.sender.line_ahead::<Rings>());
        }
        self.segment.fill_line(at, RECORD_HEADER, payload);
        if self.sender.publish_line(&self.segment, record) {
            return self.hint();
        }
        Some(Handoff::Done)
    }

    /// Notes that a record has been taken.
    #[inline(always)]
    pub(super) fn note_arrival(&mut self) {
        self.was_used = true;
        // In an exchange of requests and replies, this fetches the reply's line while the handler runs.
        if self.has_sent {
            self.has_sent = false;
            self.wiper.count_answer();
            self.segment.prefetch_for_write(self.sender.next_line::<Rings>());
        }
    }

    /// It returns what a send does, so that one can end with this call.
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
        self.wiper.wipe(&self.receiver, &self.segment);
        if self.receiver.return_credits(&self.segment) {
            self.wake_peer();
        }
    }

    #[inline]
    pub(super) fn wake_peer(&mut self) {
        if self.peer_side.must_ring(&self.peer_wake_page) {
            // A full socket has rung already, and a dead peer is the link's to report.
            let _ =
                send(self.bell.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        }
    }
}

#[inline(always)]
fn copy(stores: &mut StoreChoice, mut room: SpanMut<'_>, payload: &[Span<'_>]) -> Result<()> {
    if room.len() < CHOOSE_FROM { room.gather(payload) } else { stores.copy(room, payload) }
}

/// Silences a doorbell, and says whether it can ring again.
pub(super) fn silence_bell(bell: &OwnedFd) -> bool {
    matches!(
        recv(bell.as_raw_fd(), &mut [0; 64], MsgFlags::MSG_DONTWAIT),
        Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR)
    )
}

#[cold]
pub(super) fn corrupt() -> Error {
    Error::new(
        Status::IoError,
        "the shared ring is corrupt: the peer has written something that rucx never would",
    )
}
