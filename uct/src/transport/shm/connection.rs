//! One peer: its two rings, its doorbell and its mapped allocations.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rucx_ucs::Error;

use super::board::{Board, Visitor};
use super::layout::{Lane, RECORD_HEADER, Rings};
use super::mappings::Mappings;
use super::ring::{Corrupt, LOOKAHEAD, Receiver, Record, Sender, Slot};
use super::stores::StoreChoice;
use super::wipe::Wiper;
use super::wireup::Session;
use crate::link::Link;
use crate::memory::Cpu;
use crate::{Handoff, Span};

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
    pub(super) peer_board: Board,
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
            self.visitor.hint(&self.peer_board, bit);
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
