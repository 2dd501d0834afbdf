//! Which connections send through their own bulk ring, and when its pages are freed.
//!
//! A ring is the fastest way to stream, and needs no trust, but costs memory for each peer. So the
//! first few connections get theirs, and the others share the [pool](super::pool). A peer of another
//! user may not see the pool, and always gets its ring. So does any peer while the pool is stalled.

use std::time::{Duration, Instant};

use super::connection::{BulkPath, Connection};
use super::layout::BULK_BYTES;
use crate::EndpointId;
use crate::transport::PerEndpoint;

pub(super) const RESIDENT_RINGS: usize = 2;
/// Faulting a ring in again costs more than sending through it, so a ring is freed only after
/// idling this long.
const IDLE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct BulkRings {
    /// The connections whose rings have pages.
    holders: Vec<Holder>,
    /// How many of them use their ring as their bulk path. The others used it only during a stall.
    claimed: usize,
    /// Whether a connection that was refused its ring has sent since the last `reclaim`.
    is_wanted: bool,
}

struct Holder {
    endpoint: EndpointId,
    sent: u64,
    unchanged_since: Instant,
}

impl BulkRings {
    /// Chooses the path of a connection that has a long payload and no ring.
    pub(super) fn choose(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        if self.claimed < RESIDENT_RINGS || connection.peer_pool.is_none() {
            connection.bulk_path = BulkPath::Ring;
            self.claimed += 1;
            self.add(endpoint, connection);
        } else {
            (connection.bulk_path, self.is_wanted) = (BulkPath::Pool, true);
        }
    }

    /// Notes that a connection's ring is about to have pages.
    pub(super) fn add(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        if !std::mem::replace(&mut connection.holds_bulk, true) {
            self.holders.push(Holder { endpoint, sent: 0, unchanged_since: Instant::now() });
        }
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId, connection: &Connection) {
        if connection.holds_bulk {
            self.holders.retain(|holder| holder.endpoint != endpoint);
            self.claimed -= usize::from(connection.bulk_path == BulkPath::Ring);
        }
    }

    /// Whether any ring has pages from a stall.
    pub(super) fn has_overflow(&self) -> bool {
        self.holders.len() > self.claimed
    }

    /// Frees the drained rings of a stall that has ended, and the idle rings that are over the
    /// budget or that another connection is waiting for.
    pub(super) fn reclaim(&mut self, connections: &mut PerEndpoint<Connection>, is_stalled: bool) {
        let keep = if std::mem::take(&mut self.is_wanted) { 0 } else { RESIDENT_RINGS };
        if self.claimed <= keep && !self.has_overflow() {
            return;
        }
        let now = Instant::now();
        self.holders.sort_unstable_by_key(|holder| holder.unchanged_since);
        self.holders.retain_mut(|holder| {
            let Some(connection) = connections.get_mut(holder.endpoint) else { return false };
            if holder.sent != connection.sender.bulk_sent() {
                (holder.sent, holder.unchanged_since) = (connection.sender.bulk_sent(), now);
            }
            let is_idle = now - holder.unchanged_since >= IDLE;
            let is_claimed = connection.bulk_path == BulkPath::Ring;
            let is_spare =
                if is_claimed { is_idle && self.claimed > keep } else { is_idle || !is_stalled };
            if is_spare && let Some(offset) = connection.sender.drained_bulk(&connection.segment) {
                connection.segment.discard(offset, BULK_BYTES);
                (connection.holds_bulk, connection.bulk_path) = (false, BulkPath::Undecided);
                self.claimed -= usize::from(is_claimed);
            }
            connection.holds_bulk
        });
    }
}
