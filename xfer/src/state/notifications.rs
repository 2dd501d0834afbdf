//! The notifications that have arrived, in step with the news of their senders' memory.
//!
//! A notification comes over its sender's connection, and that sender's registrations over this
//! engine's, so either can overtake the other. Each notification therefore carries the version of
//! its sender's list of memory, and is held until this engine's copy of that list is as new.

use std::collections::{BTreeMap, VecDeque};

use rucx_ucp::EndpointId;
use rucx_ucs::heap::MemoryReserve;
use rustc_hash::FxHashMap;

use crate::Notification;
use crate::wire::ListVersion;

/// A notification whose sender has not been told yet that it is queued.
pub(super) struct Arrival {
    pub(super) notification: Notification,
    pub(super) list: ListVersion,
    pub(super) caller: EndpointId,
    pub(super) job: u64,
}

pub(crate) struct Notifications {
    /// What the user can take.
    pub(crate) queued: VecDeque<Notification>,
    /// By the sending engine, oldest first. They count against the capacity.
    held: FxHashMap<u64, VecDeque<Arrival>>,
    held_count: usize,
    capacity: usize,
    reserve: MemoryReserve,
    /// The version of each copy of a list, by the engine and the connection to it. An engine can be
    /// connected to under several names.
    copies: BTreeMap<(u64, u64), u64>,
}

impl Notifications {
    pub(super) fn new(capacity: usize) -> Self {
        let (queued, held, copies) = Default::default();
        Self { queued, held, held_count: 0, capacity, reserve: MemoryReserve::default(), copies }
    }

    /// Whether the queue, and the process's memory, have room for a notification of `len` bytes.
    pub(super) fn has_room_for(&mut self, len: usize) -> bool {
        self.queued.len() + self.held_count < self.capacity && self.reserve.spend(len).is_ok()
    }

    /// Returns the arrival if it can be queued at once.
    pub(super) fn admit(&mut self, arrival: Arrival) -> Option<Arrival> {
        let engine = arrival.list.engine;
        if !self.held.contains_key(&engine) && self.has_caught_up(arrival.list) {
            return Some(arrival);
        }
        self.held.entry(engine).or_default().push_back(arrival);
        self.held_count += 1;
        None
    }

    /// The copy that comes over `connection` now has this version.
    pub(super) fn update_copy(&mut self, connection: EndpointId, list: ListVersion) {
        self.copies.insert((list.engine, connection.to_bits()), list.version);
    }

    pub(super) fn forget_copy(&mut self, connection: EndpointId, engine: u64) {
        self.copies.remove(&(engine, connection.to_bits()));
    }

    /// The oldest arrival from `engine`, if it need not be held any longer.
    pub(super) fn release(&mut self, engine: u64) -> Option<Arrival> {
        let oldest = self.held.get(&engine)?.front()?;
        if !self.has_caught_up(oldest.list) {
            return None;
        }
        let mut held = self.held.remove(&engine)?;
        let arrival = held.pop_front();
        self.held_count -= 1;
        self.held.extend((!held.is_empty()).then_some((engine, held)));
        arrival
    }

    fn has_caught_up(&self, ListVersion { engine, version }: ListVersion) -> bool {
        self.copies.range((engine, 0)..=(engine, u64::MAX)).all(|(_, &copy)| copy >= version)
    }
}
