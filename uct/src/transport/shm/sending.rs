//! Finding room for a record of any length, and waiting where there is none.

use rucx_ucs::{Result, Timer};

use super::bulk::BulkRings;
use super::connection::{BulkPath, Closed, Connection, corrupt};
use super::layout::MAX_INLINE;
use super::pool::Pool;
use super::ring::{Corrupt, Record};
use crate::memory::Segment;
use crate::transport::{Events, PerEndpoint};
use crate::{EndpointId, Event, Span};

/// What an interface's connections share for sending.
pub(super) struct SendSpace {
    bulk_rings: BulkRings,
    pool: Pool,
    /// The endpoints that wait for room, oldest first.
    blocked: Vec<EndpointId>,
    /// Wakes a sleeping worker when the pool becomes stalled.
    alarm: Timer,
}

impl SendSpace {
    pub(super) fn new(pool: Segment, alarm: Timer) -> Self {
        Self { bulk_rings: BulkRings::default(), pool: Pool::new(pool), blocked: Vec::new(), alarm }
    }

    /// Sends a long record on a connection that has no bulk ring of its own yet. False means that
    /// there is no room.
    #[inline(never)]
    pub(super) fn send_long(
        &mut self,
        endpoint: EndpointId,
        connections: &mut PerEndpoint<Connection>,
        record: Record,
        payload: &[Span<'_>],
    ) -> Result<bool> {
        let mut connection = connections.require(endpoint)?;
        self.bulk_rings.choose(endpoint, connection);
        if connection.bulk_path == BulkPath::Pool && record.len > MAX_INLINE {
            let block = self.pool.reserve(endpoint, connections, record.len);
            connection = connections.require(endpoint)?;
            match block {
                Some(block) => {
                    let Ok(Some(slot)) = connection.reserve_pooled() else { return Ok(false) };
                    let room = self.pool.segment.bytes().slice(block.offset(), record.len)?;
                    connection.fill(room, payload)?;
                    self.pool.lease(endpoint, connection, block);
                    connection.publish_pooled(slot, record, block.offset());
                    return Ok(true);
                }
                None if connection.leases.is_empty() && self.pool.is_stalled() => {
                    self.bulk_rings.add(endpoint, connection);
                }
                None => return Ok(false),
            }
        }
        let Ok(Some(slot)) = connection.reserve(record.len) else { return Ok(false) };
        connection.write(slot, record, payload).map(|()| true)
    }

    /// Remembers a send that found no room, and says whether its endpoint had not been waiting.
    /// If corrupt credits are why, `unblock` finds them again.
    pub(super) fn block(
        &mut self,
        endpoint: EndpointId,
        connection: &mut Connection,
        len: usize,
    ) -> bool {
        let is_new = connection.blocked_len.replace(len).is_none();
        self.blocked.extend(is_new.then_some(endpoint));
        is_new
    }

    pub(super) fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// Reports the endpoints that have room again. Of those that wait for the pool it reports only
    /// as many as fit, so that the others keep their place in the queue.
    pub(super) fn unblock(
        &mut self,
        connections: &mut PerEndpoint<Connection>,
        events: &mut Events,
    ) {
        let Self { pool, blocked, .. } = self;
        let (mut trial, mut has_waiters) = (None, false);
        blocked.retain(|&endpoint| {
            let Some(connection) = connections.get_mut(endpoint) else { return false };
            let len = connection.blocked_len.unwrap_or(0);
            let mut room = connection.reserve(len).map(|slot| slot.is_some());
            if room == Ok(true) && connection.bulk_path == BulkPath::Pool && len > MAX_INLINE {
                let free = trial.get_or_insert_with(|| {
                    pool.collect(connections);
                    pool.free_pages()
                });
                let Some(Connection { leases, .. }) = connections.get_mut(endpoint) else {
                    return false;
                };
                has_waiters |= leases.is_empty();
                let block = pool.find(free, leases, len).inspect(|&block| free.remove(block));
                if block.is_none() && leases.is_empty() {
                    pool.note_shortage(len);
                }
                room = Ok(block.is_some() || leases.is_empty() && pool.is_stalled());
            }
            match room {
                Ok(false) => return true,
                Ok(true) => events.push(Event::Writable { endpoint }),
                Err(Corrupt) => events.down(endpoint, corrupt()),
            }
            if let Some(connection) = connections.get_mut(endpoint) {
                connection.sender.want_space(&connection.segment, false);
                connection.blocked_len = None;
            }
            false
        });
        pool.is_contended = has_waiters;
    }

    /// Asks the peers to ring the doorbell when a blocked endpoint may have room. The caller must
    /// then fence, and call `unblock` and `set_alarm`.
    pub(super) fn want_space(&mut self, connections: &mut PerEndpoint<Connection>) {
        let mut waits_for_pool = false;
        for &endpoint in &self.blocked {
            if let Some(connection) = connections.get_mut(endpoint) {
                connection.sender.want_space(&connection.segment, true);
                waits_for_pool |= connection.bulk_path == BulkPath::Pool;
            }
        }
        if waits_for_pool {
            self.pool.want_space(connections);
        }
    }

    pub(super) fn set_alarm(&self) {
        if let Some(time) = self.pool.stalls_at().filter(|_| self.pool.is_contended) {
            self.alarm.fire_at(time);
        }
    }

    /// Whether `reclaim` has pages to free as soon as their peers have read them.
    pub(super) fn has_overflow(&self) -> bool {
        self.bulk_rings.has_overflow()
    }

    /// Frees the memory that is no longer needed.
    pub(super) fn reclaim(&mut self, connections: &mut PerEndpoint<Connection>) {
        if self.pool.stalls_at().is_some() {
            self.pool.collect(connections);
        } else {
            self.pool.collect_lingering();
        }
        self.bulk_rings.reclaim(connections, self.pool.is_stalled());
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId, connection: &Connection) {
        self.bulk_rings.remove(endpoint, connection);
        self.pool.remove(endpoint, connection);
    }

    /// As [`Pool::linger`].
    pub(super) fn linger(&mut self, closed: Closed) {
        self.pool.linger(closed);
    }
}
