//! This engine's registrations, and the messages that keep its callers' copies of that list current.

use std::collections::{BTreeMap, HashMap};

use rucx_ucp::{Access, Error, RemoteKey, Result, Status};

use super::State;
use crate::MemoryOptions;
use crate::wire::{ListVersion, MAX_MEMORIES, Message, check_name};

#[derive(Default)]
pub(super) struct Catalogue {
    entries: BTreeMap<u64, Entry>,
    names: HashMap<String, u64>,
    last_id: u64,
    /// How many changes callers have been told of.
    version: u64,
}

struct Entry {
    name: Option<String>,
    key: RemoteKey,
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
        let (catalogue, entry) = (&mut self.catalogue, Entry { name: options.name, key });
        if catalogue.entries.len() == MAX_MEMORIES {
            let cause = format!("an engine has at most {MAX_MEMORIES} registrations");
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        if options.replaces && (entry.name.is_none() || !entry.is_public()) {
            let cause = "only named memory that peers have a right to can replace other memory";
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let id = catalogue.last_id + 1;
        if let Some(name) = &entry.name {
            check_name("memory", name)?;
            if !options.replaces && catalogue.names.contains_key(name) {
                let cause = format!(
                    "memory named {name:?} is registered already; `MemoryOptions::replace` takes its name over"
                );
                return Err(Error::new(Status::AlreadyExists, cause));
            }
            let replaced = catalogue.names.insert(name.clone(), id);
            if let Some(replaced) = replaced.and_then(|old| catalogue.entries.get_mut(&old)) {
                replaced.name = None;
            }
        }
        let announcement = entry.is_public().then(|| entry.announcement(id));
        catalogue.last_id = id;
        catalogue.entries.insert(id, entry);
        announcement.into_iter().for_each(|message| self.announce(&message));
        Ok(id)
    }

    pub(crate) fn withdraw(&mut self, id: u64) {
        let Some(entry) = self.catalogue.entries.remove(&id) else { return };
        if let Some(name) = &entry.name {
            self.catalogue.names.remove(name);
        }
        if entry.is_public() {
            self.announce(&Message::Withdrawn { id }.to_bytes());
        }
    }

    pub(super) fn list_version(&self) -> ListVersion {
        ListVersion { engine: self.id, version: self.catalogue.version }
    }

    /// The messages that give a new caller the whole list.
    pub(super) fn full_list(&self) -> Vec<Vec<u8>> {
        let public = self.catalogue.entries.iter().filter(|(_, entry)| entry.is_public());
        let ready = Message::Ready(self.list_version()).to_bytes();
        public.map(|(&id, entry)| entry.announcement(id)).chain([ready]).collect()
    }

    fn announce(&mut self, change: &[u8]) {
        self.catalogue.version += 1;
        self.send_to_callers(change);
    }
}
