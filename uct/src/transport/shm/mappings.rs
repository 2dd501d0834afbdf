//! A peer's allocations, mapped on first use.

use rucx_ucs::{Error, Status};
use rustc_hash::FxHashMap;

use super::wake_page::{SLEEP, WakePage};
use super::wireup::{MapRequest, Mapped, Wireup};
use crate::link::Link;
use crate::{Mapping, RegionId, RemoteKey};

/// The most requests that wait for the peer's answer.
const MAX_PENDING: usize = 16;

#[derive(Default)]
pub(super) struct Mappings {
    ready: FxHashMap<RegionId, Mapping>,
    pending: Vec<MapRequest>,
    refused: FxHashMap<RegionId, Error>,
    /// The number of entries at which the dead ones are next swept out.
    sweep_at: usize,
}

impl Mappings {
    #[inline(always)]
    pub(super) fn get(&self, id: RegionId) -> Option<&Mapping> {
        let mapping = self.ready.get(&id)?;
        if mapping.is_revoked() { None } else { Some(mapping) }
    }

    /// The error for a key that `get` did not find. The first call asks the peer for the mapping,
    /// and returns `NoResource`.
    #[cold]
    pub(super) fn miss(&mut self, key: &RemoteKey, link: &Link, wireup: &Wireup) -> Error {
        let id = key.id();
        if !key.is_mappable() {
            let cause = "shm reaches only memory that rucx allocated and exposed with every right";
            return Error::new(Status::Unsupported, cause);
        }
        if self.ready.remove(&id).is_some() {
            self.refused.insert(id, revoked());
        }
        match self.refused.get(&id) {
            Some(error) if error.status() == Status::InvalidAddr => return error.clone(),
            // Any other error, such as the descriptor limit, is reported once and then retried.
            Some(_) => return self.refused.remove(&id).unwrap_or_else(revoked),
            None => {}
        }
        if self.pending.len() < MAX_PENDING && self.pending.iter().all(|pending| pending.id != id) {
            let (request, packet) = wireup.request_mapping(id);
            // If the link has failed, the worker gets its `Down` event next.
            match link.send(packet) {
                Ok(()) => self.pending.push(request),
                Err(_) => _ = wireup.forget_request(request),
            }
        }
        Status::NoResource.into()
    }

    pub(super) fn answered(&mut self, Mapped(id, outcome): Mapped, peer_wake_page: &WakePage) {
        self.pending.retain(|pending| pending.id != id);
        if self.ready.len() + self.refused.len() >= self.sweep_at {
            self.ready.retain(|_, mapping| !mapping.is_revoked());
            self.refused.clear();
            self.sweep_at = 2 * self.ready.len() + 4 * MAX_PENDING;
        }
        match outcome {
            Ok(memory) => drop(
                self.ready.insert(id, Mapping::new(memory, Some((peer_wake_page.share(), SLEEP)))),
            ),
            Err(error) => drop(self.refused.insert(id, error)),
        }
    }

    pub(super) fn abandon(&mut self, wireup: &Wireup) {
        self.pending.drain(..).for_each(|request| _ = wireup.forget_request(request));
    }
}

#[cold]
pub(super) fn revoked() -> Error {
    Error::new(Status::InvalidAddr, "the peer has revoked the key")
}
