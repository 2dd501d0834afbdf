//! The state that all connections of an interface share.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::outbox::Queues;
use super::pool::Pool;
use super::socket::TAKEOVER_DELAY;
use crate::memory::Registry;
use crate::transport::Pieces;

/// What the connections of an interface have in common.
pub(super) struct Common {
    pub(super) regions: Arc<Registry>,
    pub(super) buffers: Pool<Box<[u8]>>,
    pub(super) queues: Pool<Queues>,
    pub(super) requests: Pool<VecDeque<Request>>,
    /// Counts the calls of `progress`.
    pub(super) round: u64,
    /// Whether the worker may be asleep, so that no `progress` is coming.
    pub(super) is_armed: bool,
    /// The deadline that the send timers were last set to.
    pub(super) tick: Instant,
}

impl Common {
    /// When a send timer is due. Connections use the same deadline, so that they share a wake-up.
    pub(super) fn next_tick(&mut self) -> Instant {
        let now = Instant::now();
        if self.tick < now + TAKEOVER_DELAY / 2 {
            self.tick = now + TAKEOVER_DELAY;
        }
        self.tick
    }
}

/// A get, a fetching atomic or a flush that awaits its reply.
pub(super) struct Request {
    /// `None` once it is cancelled, and for a flush.
    pub(super) token: Option<u64>,
    pub(super) awaits: Awaits,
}

pub(super) enum Awaits {
    Bytes { len: usize, destination: Pieces },
    Value,
    Acknowledgement,
}
