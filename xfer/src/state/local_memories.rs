//! This engine's registrations, and the messages that keep its callers' copies of that list current.

use std::collections::{BTreeMap, HashMap};

use rucx_ucp::{Access, Error, RemoteKey, Result, Status};

use super::State;
use super::callers::Inbound;
use super::sent_list::SentList;
use crate::wire::{ListVersion, MAX_MEMORIES, Message, check_name};
use crate::{EngineId, MemoryOptions};

#[derive(Default)]
pub(super) struct LocalMemories {
    entries: BTreeMap<u64, Entry>,
    names: HashMap<String, u64>,
    last_id: u64,
    /// How many changes that callers can see there have been.
    version: u64,
}

struct Entry {
    name: Option<String>,
    key: RemoteKey,
}

impl LocalMemories {
    /// The messages that bring `sent` up to date. New memory comes first, so that a name which
    /// has passed to it is never missing.
    pub(super) fn changes_since(&self, sent: &mut SentList, engine: EngineId) -> Vec<Vec<u8>> {
        let version = self.version;
        if sent.version == Some(version) {
            return Vec::new();
        }
        let now =
            SentList { version: Some(version), last_id: self.last_id, changes: BTreeMap::new() };
        let SentList { last_id, changes, .. } = std::mem::replace(sent, now);
        let new = self.entries.range(last_id + 1..).filter(|(_, entry)| entry.is_public());
        let rest = changes.into_values().chain([Message::Listed(ListVersion { engine, version })]);
        new.map(|(&id, entry)| entry.announcement(id)).chain(rest.map(|it| it.to_bytes())).collect()
    }
}

impl Entry {
    fn is_public(&self) -> bool {
        self.key.access().intersects(Access::ALL)
    }

    fn announcement(&self, id: u64) -> Vec<u8> {
        Message::Published { id, name: self.name.as_deref(), key: self.key.clone() }.to_bytes()
    }
}

impl State {
    pub(crate) fn publish(&mut self, options: MemoryOptions, key: RemoteKey) -> Result<u64> {
        let (local_memories, entry) = (&mut self.local_memories, Entry { name: options.name, key });
        if local_memories.entries.len() == MAX_MEMORIES {
            let cause = format!("an engine has at most {MAX_MEMORIES} registrations");
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        if options.replaces && (entry.name.is_none() || !entry.is_public()) {
            let cause = "only named memory that peers have a right to can replace other memory";
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let (id, mut unnamed) = (local_memories.last_id + 1, None);
        if let Some(name) = &entry.name {
            check_name("memory", name)?;
            if !options.replaces && local_memories.names.contains_key(name) {
                let cause = format!(
                    "memory named {name:?} is registered already; `MemoryOptions::replace` takes its name over"
                );
                return Err(Error::new(Status::AlreadyExists, cause));
            }
            let replaced = local_memories.names.insert(name.clone(), id);
            if let Some(old) = replaced
                && let Some(replaced) = local_memories.entries.get_mut(&old)
            {
                replaced.name = None;
                unnamed = replaced.is_public().then_some(old);
            }
        }
        let is_public = entry.is_public();
        local_memories.last_id = id;
        local_memories.entries.insert(id, entry);
        if let Some(id) = unnamed {
            self.note_change(id, &Message::Replaced { id });
        }
        if is_public {
            self.announce();
        }
        Ok(id)
    }

    pub(crate) fn withdraw(&mut self, id: u64) {
        let Some(entry) = self.local_memories.entries.remove(&id) else { return };
        if let Some(name) = &entry.name {
            self.local_memories.names.remove(name);
        }
        if entry.is_public() {
            self.note_change(id, &Message::Withdrawn { id });
            self.announce();
        }
    }

    pub(super) fn list_version(&self) -> ListVersion {
        ListVersion { engine: self.id, version: self.local_memories.version }
    }

    /// Notes a change of an entry for the callers that have been sent that entry.
    fn note_change(&mut self, id: u64, change: &Message<'static>) {
        for Inbound { list, .. } in self.inbound.values_mut().filter(|it| id <= it.list.last_id) {
            list.changes.insert(id, change.clone());
        }
    }

    fn announce(&mut self) {
        self.local_memories.version += 1;
        self.update_callers();
    }
}
