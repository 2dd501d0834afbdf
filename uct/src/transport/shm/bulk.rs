//! The budget for bulk rings: a worker keeps a few resident, and gives back those that idle longest.

use std::time::{Duration, Instant};

use super::connection::Connection;
use super::layout::BULK_BYTES;
use crate::EndpointId;
use crate::transport::PerEndpoint;

const RESIDENT_RINGS: usize = 8;
/// Faulting a ring in again costs more than sending through it, so one in regular use is spared.
const IDLE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct BulkRings(Vec<Holder>);

struct Holder {
    endpoint: EndpointId,
    sent: u64,
    unchanged_since: Instant,
}

impl BulkRings {
    #[cold]
    pub(super) fn add(&mut self, endpoint: EndpointId, connections: &mut PerEndpoint<Connection>) {
        self.0.push(Holder { endpoint, sent: 0, unchanged_since: Instant::now() });
        self.reclaim(connections);
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId) {
        self.0.retain(|holder| holder.endpoint != endpoint);
    }

    pub(super) fn reclaim(&mut self, connections: &mut PerEndpoint<Connection>) {
        let mut excess = self.0.len().saturating_sub(RESIDENT_RINGS);
        if excess == 0 {
            return;
        }
        let now = Instant::now();
        self.0.sort_unstable_by_key(|holder| holder.unchanged_since);
        self.0.retain_mut(|holder| {
            let Some(connection) = connections.get_mut(holder.endpoint) else { return false };
            if holder.sent != connection.sender.bulk_sent() {
                (holder.sent, holder.unchanged_since) = (connection.sender.bulk_sent(), now);
            }
            if excess > 0
                && now - holder.unchanged_since >= IDLE
                && let Some(offset) = connection.sender.drained_bulk(&connection.segment)
            {
                connection.segment.discard(offset, BULK_BYTES);
                connection.holds_bulk = false;
                excess -= 1;
            }
            connection.holds_bulk
        });
    }
}
