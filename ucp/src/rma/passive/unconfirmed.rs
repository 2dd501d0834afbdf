//! The initiator's record of the atomics that may still be waiting.

use std::collections::VecDeque;

use rucx_ucs::Timer;
use rucx_uct::EndpointId as LaneId;

use super::Item;
use crate::ids::RequestId;
use crate::request::table::Requests;
use crate::wire;

/// A worker's lanes that have unconfirmed atomics, and the timer that runs while there are any.
#[derive(Default)]
pub(crate) struct AtomicRepeats {
    pub(super) lanes: Vec<LaneId>,
    pub(super) timer: Option<Timer>,
}

/// A lane's emulated atomics.
///
/// They take effect in the order of issue, so they are never in flight both in band and out of
/// band: one goes out of band alone only while `sent` is empty, and as a message only while
/// `diverted` is zero. `sent` has consecutive numbers up to `last_number`. One of them is repeated,
/// or confirmed by an answer out of band, only once its `last_put` is confirmed.
#[derive(Default)]
pub(crate) struct Unconfirmed {
    /// Those that were sent as messages, oldest first.
    pub(super) sent: VecDeque<Sent>,
    pub(super) last_number: u64,
    /// The lane's count of writes after the last atomic, and after the last put before that.
    pub(super) written: u64,
    pub(super) last_put: u64,
    pub(super) is_watched: bool,
    /// The oldest one's number at the last tick, and at the last repetition.
    pub(super) oldest_seen: u64,
    pub(super) oldest_repeated: u64,
    /// The number of the newest one that the target's async thread is known to have refused.
    pub(super) last_refused: u64,
    /// The `SYNC`s that have no answer yet, and those whose answer is to be ignored.
    pub(super) syncs: Vec<(u64, u64)>,
    pub(super) settled_syncs: Vec<(u64, u64)>,
    /// Whether the target's worker was behind its async thread in the last answer.
    pub(super) is_passive: bool,
    pub(super) diverted: usize,
}

pub(super) struct Sent {
    pub(super) item: Item,
    /// The lane's count of writes with this atomic, and with the last put that it must not overtake.
    pub(super) written: u64,
    pub(super) last_put: u64,
}

impl Unconfirmed {
    /// Whether the next atomic cannot simply be sent as a message.
    #[inline]
    pub(crate) fn diverts(&self) -> bool {
        self.is_passive || self.diverted > 0
    }

    pub(crate) fn note_sync(&mut self, word: u64, written: u64) {
        self.syncs.push((word, written));
    }

    /// Forgets the oldest atomics that have been answered, or confirmed by a `SYNC`.
    pub(super) fn trim(&mut self, requests: &Requests, confirmed: u64) {
        let is_over = |sent: &mut Sent| match sent.item.atomic.flags & wire::FETCH {
            0 => sent.written <= confirmed,
            _ => {
                requests.get(RequestId::from_bits(sent.item.word)).is_none_or(|it| it.awaited == 0)
            }
        };
        while self.sent.pop_front_if(is_over).is_some() {}
    }
}
