//! One peer: its two rings, its doorbell and its mapped allocations.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rucx_ucs::Error;

use super::board::{Board, Visitor};
use super::layout::{Lane, MAX_ONE_LINE, RECORD_HEADER, Rings};
use super::mappings::Mappings;
use super::ring::{Corrupt, Kind, Receiver, Record, Sender, Slot};
use super::stores::{CHOOSE_FROM, StoreChoice};
use super::wipe::Wiper;
use super::wireup::Session;
use crate::link::Link;
use crate::memory::Cpu;
use crate::transport::{Arrival, Next};
use crate::{EndpointId, MemoryKind, Span, SpanMut};

/// How far ahead of itself a sender fetches lines, while nothing comes back.
const PREFETCH_LINES: u64 = 6;
/// While nothing comes back, payloads from this length on take the bulk ring, which is deeper.
const STREAM_IN_BULK_FROM: usize = 512;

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
    pub(super) holds_bulk: bool,
    pub(super) stores: StoreChoice,
    pub(super) mappings: Mappings,
    pub(super) bell: OwnedFd,
    pub(super) link: Link,
    /// Whether a message has been sent since the last one came.
    has_sent: bool,
    wiper: Wiper,
    peer_board: Board,
    visitor: Visitor,
}

/// Copies a payload that has been checked to its place in a ring.
#[inline(always)]
fn fill(memory: SpanMut<'_>, offset: usize, payload: Span<'_>) {
    let Some(mut room) = memory.get(offset, payload.len()) else {
        unreachable!("the payload fits")
    };
    assert!(room.try_copy_from(payload), "both are host memory");
}

/// In an exchange of requests and replies, fetches the reply's line while the handler runs. The peer
/// polls that line and soon takes it back, so this is best done late.
#[inline(always)]
fn expect_reply(has_sent: &mut bool, wiper: &mut Wiper, sender: &Sender, segment: &Rings) {
    if *has_sent {
        *has_sent = false;
        wiper.count_answer();
        segment.prefetch_for_write(sender.next_line::<Rings>());
    }
}

impl Connection {
    pub(super) fn new(session: Session, link: Link) -> Self {
        let Session { segment, peer_board, bell, dialled, may_drop_fence } = session;
        Self {
            segment: Rings::new(segment),
            receiver: Receiver::new::<Rings>(Lane::new(!dialled)),
            sender: Sender::new::<Rings>(Lane::new(dialled), may_drop_fence),
            ending: None,
            is_polled: false,
            was_used: false,
            blocked_len: None,
            holds_bulk: false,
            stores: StoreChoice::default(),
            mappings: Mappings::default(),
            bell,
            link,
            peer_board: Board::new(peer_board),
            has_sent: false,
            wiper: Wiper::new(Cpu::here()),
            visitor: Visitor::default(),
        }
    }

    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.receiver.has_news(&self.segment) || self.ending.is_some()
    }

    /// Finds room for a payload of `len` bytes.
    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize) -> Result<Option<Slot>, Corrupt> {
        self.sender.reserve(&self.segment, len, self.has_sent && len >= STREAM_IN_BULK_FROM)
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, slot: Slot, record: Record) {
        let lines = self.sender.lines_of(slot);
        if self.sender.publish(&self.segment, slot, record) {
            self.hint();
        }
        // The next record is probably as long. Its first line is the one that the peer polls.
        let first = if std::mem::replace(&mut self.has_sent, true) { PREFETCH_LINES } else { 1 };
        let ahead = first..first + lines - u64::from(first == 1 && lines == 1);
        for line in self.sender.free_lines::<Rings>(ahead) {
            self.segment.prefetch_for_write(line);
        }
    }

    /// Sends a message whose stores need no choosing, unless anything at all is in the way.
    #[inline(always)]
    pub(super) fn try_send(&mut self, id: u8, header: u64, payload: Span<'_>) -> bool {
        if payload.kind() != MemoryKind::Host || self.ending.is_some() {
            return false;
        }
        let record = Record { kind: Kind::Message, id, header, len: payload.len() };
        let at = match self.sender.reserve_line::<Rings>() {
            Some(at) if record.len <= MAX_ONE_LINE => at,
            _ => return self.try_send_lines(id, header, payload),
        };
        // A store waits for its line, and holds up all later ones; a prefetch waits alongside. In
        // an exchange of requests and replies it would only take away a line that the peer polls next.
        if self.has_sent
            && let Some(ahead) = self.sender.free_line::<Rings>(PREFETCH_LINES)
        {
            self.segment.prefetch_for_write(ahead);
        }
        self.has_sent = true;
        fill(self.segment.line(at), RECORD_HEADER, payload);
        if self.sender.publish_line(&self.segment, record) {
            self.hint();
        }
        true
    }

    #[inline(never)]
    fn try_send_lines(&mut self, id: u8, header: u64, payload: Span<'_>) -> bool {
        let len = payload.len();
        if len < CHOOSE_FROM
            && let Ok(Some(slot)) = self.reserve(len)
            && (self.holds_bulk || !slot.is_in_bulk())
        {
            fill(self.segment.bytes(), slot.payload, payload);
            self.publish(slot, Record { kind: Kind::Message, id, header, len });
            return true;
        }
        false
    }

    /// Takes the next message if `accept` says so. Its payload stays in place until the next call.
    #[inline(always)]
    pub(super) fn take_next(
        &mut self,
        endpoint: EndpointId,
        accept: impl FnOnce(Arrival<'_>) -> bool,
    ) -> Next<'_> {
        self.settle_credits();
        let (Record { id, header, len, .. }, slot) = self.receiver.peek(&self.segment)?;
        let resident = self.segment.bytes().as_span().get(slot.payload, len)?;
        let arrival = Arrival { endpoint, id, header, len, resident };
        if !accept(arrival) {
            return None;
        }
        expect_reply(&mut self.has_sent, &mut self.wiper, &self.sender, &self.segment);
        self.receiver.pass(slot);
        self.was_used = true;
        Some((arrival, self.has_news()))
    }

    #[inline(always)]
    pub(super) fn expect_reply(&mut self) {
        expect_reply(&mut self.has_sent, &mut self.wiper, &self.sender, &self.segment);
    }

    #[cold]
    fn hint(&mut self) {
        if let Some(bit) = self.sender.hint_request(&self.segment) {
            self.visitor.hint(&self.peer_board, bit);
            self.wake_peer();
        }
    }

    /// Returns credits if enough are owed to be worth it.
    #[inline(always)]
    pub(super) fn settle_credits(&mut self) {
        if self.receiver.owes_credits() {
            self.return_credits();
        }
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
        if self.visitor.must_ring(&self.peer_board) {
            // A full socket has rung already, and a dead peer is the link's to report.
            let _ =
                send(self.bell.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// Silences the doorbell, and says whether it can ring again.
    pub(super) fn silence_bell(&self) -> bool {
        matches!(
            recv(self.bell.as_raw_fd(), &mut [0; 64], MsgFlags::MSG_DONTWAIT),
            Ok(1..) | Err(Errno::EAGAIN | Errno::EINTR)
        )
    }
}
