//! Bounds a worker's dials in flight.
//!
//! A dial holds several descriptors, and a place in its listener's backlog. One that waits for its
//! turn holds neither, and its timeout has not begun.

use std::time::{Duration, Instant};

use rucx_uct::Core as Uct;

use crate::endpoint::state::Endpoint;
use crate::ids::EndpointId;
use crate::worker::state::State;

/// Half of the handshakes that a listener takes at once, since a dial over tcp makes two connections.
const MAX_IN_FLIGHT: usize = rucx_ucs::net::MAX_UNAUTHENTICATED / 2;
/// A dial that takes longer goes on, but no longer counts. Otherwise stopped or silent peers would
/// hold up the dials to all others.
const SLOW_AFTER: Duration = Duration::from_secs(1);

impl State {
    /// Starts the dials that an endpoint has planned, now or once others are over.
    pub(super) fn dial_in_turn(&mut self, uct: &mut Uct, id: EndpointId) {
        // After a listener's introduction, the peer may be waiting for this dial under its timeout.
        let is_exempt = |it: &Endpoint| it.pairing.is_dialled() || it.peer_worker == uct.id();
        if self.endpoints.get(id.0).is_some_and(is_exempt) {
            return self.dial_next(uct, id);
        }
        self.dial_queue.waiting.push_back(id);
        self.start_waiting_dials(uct);
    }

    /// An endpoint has connected or ended, which may have made room.
    pub(crate) fn note_dial_end(&mut self) {
        self.has_deferred_work |= self.dial_queue.has_waiting();
    }

    #[cold]
    pub(crate) fn start_waiting_dials(&mut self, uct: &mut Uct) {
        loop {
            let (queue, now) = (&mut self.dial_queue, Instant::now());
            let is_dialling =
                |id: EndpointId| self.endpoints.get(id.0).is_some_and(|it| it.dialling.is_some());
            queue.in_flight.retain(|&(id, start)| is_dialling(id) && now < start + SLOW_AFTER);
            if queue.has_waiting() && queue.in_flight.len() >= MAX_IN_FLIGHT {
                let new_timer = || self.sockets.timer(&self.context, EndpointId::NONE);
                let due = queue.in_flight[0].1 + SLOW_AFTER;
                return queue.timer.get_or_insert_with(new_timer).fire_at(due);
            }
            let Some(id) = queue.waiting.pop_front() else {
                queue.timer = None;
                return;
            };
            if is_dialling(id) {
                queue.in_flight.push((id, now));
                self.dial_next(uct, id);
            }
        }
    }
}
