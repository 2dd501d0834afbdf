//! A worker's dials: those in flight, and those that wait for their turn.

use std::collections::VecDeque;
use std::time::Instant;

use rucx_ucs::Timer;

use crate::ids::EndpointId;

#[derive(Default)]
pub(crate) struct DialQueue {
    /// With the time at which each started, oldest first. Some may be over.
    pub(super) in_flight: Vec<(EndpointId, Instant)>,
    /// Some may have ended, or been dialled by their peers.
    pub(super) waiting: VecDeque<EndpointId>,
    /// While any wait: fires when the oldest in flight becomes slow.
    pub(super) timer: Option<Timer>,
}

impl DialQueue {
    #[inline(always)]
    pub(crate) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}
