//! One peer: its two rings, its doorbell and its mapped allocations.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rucx_ucs::Error;

use super::board::{Board, Visitor};
use super::layout::{Lane, MAX_ONE_LINE, RECORD_HEADER, Rings};
use super::mappings::Mappings;
use super::ring::{Kind, Receiver, Record, Sender, Slot};
use super::stores::StoreChoice;
use super::wireup::Session;
use crate::link::Link;
use crate::{MemoryKind, Span};

/// How far ahead of itself a sender fetches lines.
const PREFETCH_LINES: u64 = 8;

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
    /// Whether a short message has been sent since the last one came.
    has_sent: bool,
    peer_board: Board,
    visitor: Visitor,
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
            visitor: Visitor::default(),
        }
    }

    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.receiver.has_news(&self.segment) || self.ending.is_some()
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, slot: Slot, record: Record) {
        if self.sender.publish(&self.segment, slot, record) {
            self.hint();
        }
    }

    /// Sends a message of one line, unless anything at all is in the way.
    #[inline(always)]
    pub(super) fn try_send_line(&mut self, id: u8, header: u64, payload: Span<'_>) -> bool {
        if payload.len() > MAX_ONE_LINE
            || payload.kind() != MemoryKind::Host
            || self.ending.is_some()
        {
            return false;
        }
        let Some(at) = self.sender.reserve_line::<Rings>() else { return false };
        // A store waits for its line, and holds up all later ones; a prefetch waits alongside.
        if let Some(ahead) = self.sender.free_line::<Rings>(PREFETCH_LINES) {
            self.segment.prefetch_for_write(ahead);
        }
        let room = self.segment.line(at).slice(RECORD_HEADER, payload.len());
        // Combinators here are not always inlined, and then cost a call and a spilled span.
        let Ok(mut room) = room else { unreachable!("the payload fits the line") };
        let copied = room.copy_from(payload);
        assert!(copied.is_ok(), "both are host memory of one length");
        self.has_sent = true;
        if self.sender.publish_line(
            &self.segment,
            Record { kind: Kind::Message, id, header, len: payload.len() },
        ) {
            self.hint();
        }
        true
    }

    /// In an exchange of requests and replies, fetches the reply's line while the handler runs.
    #[inline(always)]
    pub(super) fn expect_reply(&mut self) {
        if self.has_sent {
            self.has_sent = false;
            self.sender
                .free_line::<Rings>(0)
                .into_iter()
                .for_each(|line| self.segment.prefetch_for_write(line));
        }
    }

    #[inline(never)]
    fn hint(&mut self) {
        if let Some(bit) = self.sender.hint_request(&self.segment) {
            self.visitor.hint(&self.peer_board, bit);
            self.wake_peer();
        }
    }

    pub(super) fn return_credits(&mut self) {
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
