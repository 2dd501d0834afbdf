//! What a peer has registered, as its messages tell.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucp::{Error, Result, Status};

use crate::RemoteMemory;
use crate::remote::Published;
use crate::wire::{ListVersion, MAX_MEMORIES};

#[derive(Default)]
pub(crate) struct Directory {
    memories: BTreeMap<u64, RemoteMemory>,
    names: HashMap<String, u64>,
    /// Known once the peer has listed all that it had at the time of connecting.
    pub(super) list: Option<ListVersion>,
    /// The number of the latest `Sync` that the peer has answered.
    pub(crate) synced: u64,
    /// One `Sync` is in flight at a time, so that look-ups cannot pile them up at a stopped peer.
    pub(super) is_syncing: bool,
    /// A look-up has begun since that one was sent.
    pub(super) wants_sync: bool,
}

impl Directory {
    pub(crate) fn all(&self) -> impl Iterator<Item = &RemoteMemory> {
        self.memories.values()
    }

    pub(crate) fn named(&self, name: &str) -> Option<&RemoteMemory> {
        self.memories.get(self.names.get(name)?)
    }

    pub(super) fn insert(&mut self, id: u64, published: Published) -> Result<()> {
        if self.memories.len() == MAX_MEMORIES || self.memories.contains_key(&id) {
            return Err(Error::new(
                Status::IoError,
                "the peer lists the same memory twice, or more than an engine can have",
            ));
        }
        self.names.extend(published.name.clone().map(|name| (name, id)));
        self.memories.insert(id, RemoteMemory(Arc::new(published)));
        Ok(())
    }

    pub(super) fn remove(&mut self, id: u64) {
        let Some(memory) = self.memories.remove(&id) else { return };
        memory.0.is_withdrawn.store(true, Relaxed);
        if let Some(name) = memory.name() {
            self.names.remove(name);
        }
    }
}
