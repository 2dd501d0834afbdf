//! What an endpoint records while either side closes it.

use bitflags::bitflags;
use rucx_ucs::Timer;

use crate::ids::MessageId;

/// What a receiver does with an endpoint's messages that no receive has matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unmatched {
    Keep,
    /// Their data is fetched too, so that their sends complete.
    Fetch,
    Discard,
}

/// A sender's record that it has asked for [`Unmatched::Fetch`].
#[derive(Default)]
pub(crate) struct FetchRequest {
    /// A timer that starts once the peer has closed too, and the bulk bytes that had been sent by then.
    pub(super) expiry: Option<(Timer, u64)>,
}

bitflags! {
    /// One side's state, for deadlock detection.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub(super) struct CloseFlags: u8 {
        /// Its user waits for a close that has operations to finish.
        const CLOSING = 1;
        /// It holds a message of the other side's whose send waits for the match.
        const HOLDS_RTS = 2;
        /// It has sends that get no credit, because the other side's budget is full.
        const STALLED = 4;
        /// It has found the deadlock. Its withdrawals will hide that from the other side.
        const WITHDRAWS = 8;
    }
}

#[derive(Default)]
pub(crate) struct DeadlockDetector {
    /// The flags that were last sent to the peer.
    pub(super) ours: CloseFlags,
    pub(super) theirs: CloseFlags,
    pub(super) is_closing: bool,
    /// Whether an unmatched RTS may be queued, and the newest one that the last search found.
    pub(super) may_hold_rts: bool,
    pub(super) rts: Option<MessageId>,
}

impl DeadlockDetector {
    /// Notes the arrival of an RTS that no receive has matched, and says whether that matters.
    pub(crate) fn note_rts(&mut self) -> bool {
        self.may_hold_rts = true;
        self.is_closing
    }

    pub(super) fn is_deadlock(&self) -> bool {
        let is_stuck = |side: CloseFlags, other: CloseFlags| {
            side.contains(CloseFlags::CLOSING)
                && (side.contains(CloseFlags::STALLED) || other.contains(CloseFlags::HOLDS_RTS))
        };
        self.theirs.contains(CloseFlags::WITHDRAWS)
            || is_stuck(self.ours, self.theirs) && is_stuck(self.theirs, self.ours)
    }
}
