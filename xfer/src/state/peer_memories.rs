//! What a peer has registered, as learnt from its messages.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rucx_ucp::{Error, Result, Status};

use crate::RemoteMemory;
use crate::remote::Published;
use crate::wire::{ListVersion, MAX_MEMORIES};

/// What a look-up asks for.
#[derive(Debug)]
pub(crate) enum Query {
    Name(String),
    Range { address: u64, len: u64 },
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "named {name:?}"),
            Self::Range { address, len } => write!(f, "that holds the {len} bytes at {address:#x}"),
        }
    }
}

#[derive(Default)]
pub(crate) struct PeerMemories {
    memories: BTreeMap<u64, RemoteMemory>,
    names: HashMap<String, u64>,
    /// The start address and the id of each memory.
    addresses: BTreeSet<(u64, u64)>,
    /// Known once the peer has listed all that it had at the time of connecting.
    pub(super) list: Option<ListVersion>,
    /// The number of the latest `Sync` that the peer has answered.
    pub(super) synced: u64,
    /// One `Sync` is in flight at a time, so that look-ups cannot pile them up at a stopped peer.
    pub(super) is_syncing: bool,
    /// A look-up has begun since that one was sent.
    pub(super) wants_sync: bool,
}

impl PeerMemories {
    pub(crate) fn all(&self) -> impl Iterator<Item = &RemoteMemory> {
        self.memories.values()
    }

    pub(super) fn find(&self, query: &Query) -> Option<&RemoteMemory> {
        match *query {
            Query::Name(ref name) => self.memories.get(self.names.get(name)?),
            Query::Range { address, len } => {
                let earlier = self.addresses.range(..=(address, u64::MAX)).rev();
                earlier.filter_map(|(_, id)| self.memories.get(id)).find(|memory| {
                    let end = (address - memory.address()).checked_add(len);
                    end.is_some_and(|end| end <= memory.len())
                })
            }
        }
    }

    pub(super) fn insert(&mut self, id: u64, published: Published) -> Result<()> {
        // An update lists the new memory before it withdraws the old.
        if self.memories.len() == 2 * MAX_MEMORIES || self.memories.contains_key(&id) {
            return Err(Error::new(
                Status::IoError,
                "the peer lists the same memory twice, or more than an engine can have",
            ));
        }
        let replaced = published.name.clone().and_then(|name| self.names.insert(name, id));
        if let Some(replaced) = replaced.and_then(|old| self.memories.get(&old)) {
            replaced.0.is_replaced.store(true, Relaxed);
        }
        self.addresses.insert((published.key.address(), id));
        self.memories.insert(id, RemoteMemory(Arc::new(published)));
        Ok(())
    }

    pub(super) fn remove_name(&mut self, id: u64) {
        let Some(memory) = self.memories.get(&id) else { return };
        if let Some(name) = memory.name() {
            self.names.remove(name);
        }
        memory.0.is_replaced.store(true, Relaxed);
    }

    pub(super) fn remove(&mut self, id: u64) {
        let Some(memory) = self.memories.remove(&id) else { return };
        memory.0.is_withdrawn.store(true, Relaxed);
        self.addresses.remove(&(memory.address(), id));
        if let Some(name) = memory.name() {
            self.names.remove(name);
        }
    }
}
