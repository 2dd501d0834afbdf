//! One peer: its two rings, its doorbell and its mapped allocations.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use rucx_ucs::Error;

use super::board::Visitor;
use super::layout::Lane;
use super::mappings::Mappings;
use super::ring::{Receiver, Record, Sender, Slot};
use super::wireup::Session;
use crate::link::Link;
use crate::memory::Segment;

pub(super) struct Connection {
    pub(super) segment: Segment,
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
    pub(super) mappings: Mappings,
    pub(super) bell: OwnedFd,
    pub(super) link: Link,
    peer_board: Segment,
    visitor: Visitor,
}

impl Connection {
    pub(super) fn new(session: Session, link: Link) -> Self {
        let Session { segment, peer_board, bell, dialled, may_drop_fence } = session;
        Self {
            segment,
            receiver: Receiver::new(Lane::new(!dialled)),
            sender: Sender::new::<Segment>(Lane::new(dialled), may_drop_fence),
            ending: None,
            is_polled: false,
            was_used: false,
            blocked_len: None,
            holds_bulk: false,
            mappings: Mappings::default(),
            bell,
            link,
            peer_board,
            visitor: Visitor::default(),
        }
    }

    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.receiver.has_news(&self.segment) || self.ending.is_some()
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, slot: Slot, record: Record) {
        if let Some(bit) = self.sender.publish(&self.segment, slot, record) {
            self.hint(bit);
        }
    }

    #[cold]
    fn hint(&mut self, bit: u64) {
        self.visitor.hint(&self.peer_board, bit);
        self.wake_peer();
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
