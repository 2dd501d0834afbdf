//! Receiving notifications: reassembly, the limit on unread ones, and their order with changes of memory.
//!
//! A caller's notification comes over its connection, and its registrations over this engine's
//! connection to it, so either can overtake the other. Each notification therefore carries the version
//! of its sender's list of memory, and is held until this engine's copy of that list is as new.

use std::collections::VecDeque;

use rucx_ucp::EndpointId;
use rucx_ucs::heap::MemoryReserve;
use rustc_hash::FxHashMap;

use super::State;
use crate::identity::ConnectionId;
use crate::wire::{Fragment, ListVersion, Message};
use crate::{Caller, EngineId, Event, Notification};

/// Unread notifications may take this much, or `BYTES_PER_SLOT` for each that is allowed, if that is more.
const MIN_UNREAD_BYTES: usize = 256 << 20;
const BYTES_PER_SLOT: usize = 64 << 10;

pub(super) struct Notifications {
    /// The notification of which each connection has sent a part, with its sender's job.
    partial: FxHashMap<EndpointId, (u64, Vec<u8>)>,
    /// By the sending engine, oldest first.
    held: FxHashMap<EngineId, VecDeque<Held>>,
    /// The notifications among those, and their bytes. They count as unread.
    held_count: usize,
    held_bytes: usize,
    max_count: usize,
    max_bytes: usize,
    reserve: MemoryReserve,
    /// The version of the copy of each connected engine's list.
    known_versions: FxHashMap<EngineId, u64>,
}

/// An event that waits until its engine's list has reached `version`.
struct Held {
    event: Event,
    version: u64,
    /// The sender's job, for the acknowledgement of a notification.
    job: u64,
}

impl Notifications {
    pub(super) fn new(max_count: usize) -> Self {
        Self {
            partial: FxHashMap::default(),
            held: FxHashMap::default(),
            held_count: 0,
            held_bytes: 0,
            max_count,
            max_bytes: max_count.saturating_mul(BYTES_PER_SLOT).max(MIN_UNREAD_BYTES),
            reserve: MemoryReserve::default(),
            known_versions: FxHashMap::default(),
        }
    }

    pub(super) fn set_known_version(&mut self, list: ListVersion) {
        self.known_versions.insert(list.engine, list.version);
    }

    pub(super) fn forget_version(&mut self, engine: EngineId) {
        self.known_versions.remove(&engine);
    }

    pub(super) fn discard_partial(&mut self, endpoint: EndpointId) {
        self.partial.remove(&endpoint);
    }

    fn has_caught_up(&self, engine: EngineId, version: u64) -> bool {
        self.known_versions.get(&engine).is_none_or(|&known| known >= version)
    }

    /// The oldest held event from `engine`, if it need not wait any longer.
    fn pop_ready(&mut self, engine: EngineId) -> Option<Held> {
        if !self.has_caught_up(engine, self.held.get(&engine)?.front()?.version) {
            return None;
        }
        let queue = self.held.get_mut(&engine)?;
        let held = queue.pop_front()?;
        if queue.is_empty() {
            self.held.remove(&engine);
        }
        if let Event::Notification(notification) = &held.event {
            self.held_count -= 1;
            self.held_bytes -= notification.bytes.len();
        }
        Some(held)
    }
}

impl State {
    pub(super) fn on_fragment(
        &mut self,
        endpoint: EndpointId,
        fragment: Fragment<'_>,
        (from, engine_id): (String, EngineId),
        caller: Option<Caller>,
    ) {
        let Some(bytes) = self.reassemble(endpoint, &fragment) else { return };
        let (connection, is_from_caller) =
            (ConnectionId { owner: self.id, endpoint }, caller.is_some());
        let event =
            Event::Notification(Notification { from, bytes, engine_id, caller, connection });
        let held = Held { event, version: fragment.version, job: fragment.job };
        // A target's notification follows the changes of its list on the same connection.
        if is_from_caller { self.deliver_in_order(engine_id, held) } else { self.deliver(held) }
    }

    /// Returns the whole notification at its last fragment, and refuses one that there is no room for.
    ///
    /// A sender posts all fragments together, but may cancel those that have not left. So a fragment
    /// that does not continue the last one belongs to a notification that was cancelled or refused.
    fn reassemble(&mut self, endpoint: EndpointId, fragment: &Fragment<'_>) -> Option<Vec<u8>> {
        let &Fragment { job, len, offset, .. } = fragment;
        let partial = self.notifications.partial.remove(&endpoint);
        let is_last = offset + fragment.bytes.len() == len;
        let bytes = match offset {
            0 => None,
            _ => Some(partial.filter(|(its, bytes)| (*its, bytes.len()) == (job, offset))?.1),
        };
        if (bytes.is_none() || is_last) && !self.has_room_for(len)
            || bytes.is_none() && self.notifications.reserve.spend(len).is_err()
        {
            self.send_control(endpoint, &Message::Notified { job, queued: false }.to_bytes());
            return None;
        }
        let mut bytes = bytes.unwrap_or_else(|| Vec::with_capacity(len));
        bytes.extend_from_slice(fragment.bytes);
        if is_last {
            return Some(bytes);
        }
        self.notifications.partial.insert(endpoint, (job, bytes));
        None
    }

    fn has_room_for(&self, len: usize) -> bool {
        let ((count, bytes), limits) = (self.inbox.lock().unread(), &self.notifications);
        count + limits.held_count < limits.max_count
            && bytes + limits.held_bytes + len <= limits.max_bytes
    }

    /// Reports an event behind all of `engine`'s notifications that are held.
    pub(super) fn deliver_last(&mut self, engine: EngineId, event: Event) {
        self.deliver_in_order(engine, Held { event, version: 0, job: 0 });
    }

    fn deliver_in_order(&mut self, engine: EngineId, held: Held) {
        let notifications = &mut self.notifications;
        if !notifications.held.contains_key(&engine)
            && notifications.has_caught_up(engine, held.version)
        {
            return self.deliver(held);
        }
        if let Event::Notification(notification) = &held.event {
            notifications.held_count += 1;
            notifications.held_bytes += notification.bytes.len();
        }
        notifications.held.entry(engine).or_default().push_back(held);
    }

    /// Reports those of an engine's events that no longer wait for a change of its list.
    pub(super) fn release_held(&mut self, engine: EngineId) {
        while let Some(held) = self.notifications.pop_ready(engine) {
            self.deliver(held);
        }
    }

    fn deliver(&mut self, Held { event, job, .. }: Held) {
        let Event::Notification(notification) = &event else { return self.push_event(event) };
        let key = self.connected_engines.get(&notification.engine_id).cloned();
        let key = key.unwrap_or_else(|| self.names.resolve(&notification.from));
        if let Some(peer) = self.peers.get_mut(&key) {
            peer.statistics.notifications_received += 1;
        }
        let endpoint = notification.connection.endpoint;
        self.push_event(event);
        self.send_control(endpoint, &Message::Notified { job, queued: true }.to_bytes());
    }
}
