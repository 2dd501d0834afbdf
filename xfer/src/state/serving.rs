//! Messages between engines, and the serving side: callers, their notifications, and the list of memory.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use rucx_ucp::raw::{
    ActiveHeader, ConnectionRequest, Data, MessageId, Posted, RequestId, SendMode,
};
use rucx_ucp::{Access, EndpointId, Error, MemoryKind, RemoteKey, Result, Status};
use rucx_ucs::table::Id;

use super::State;
use super::connections::Link;
use super::notifications::Arrival;
use crate::Notification;
use crate::remote::Published;
use crate::wire::{self, ListVersion, MAX_MEMORIES, Message};

pub(super) struct Caller {
    name: Arc<str>,
}

/// This engine's registrations.
#[derive(Default)]
pub(super) struct Catalogue {
    entries: BTreeMap<u64, (Option<String>, RemoteKey)>,
    names: HashSet<String>,
    last_id: u64,
    /// How many changes callers have been told of.
    version: u64,
}

impl Catalogue {
    /// The message that lists an entry, unless it is private.
    fn announcement(&self, id: u64) -> Option<Vec<u8>> {
        let (name, key) =
            self.entries.get(&id).filter(|entry| entry.1.access().intersects(Access::ALL))?;
        Some(Message::Published { id, name: name.as_deref(), key: key.clone() }.to_bytes())
    }
}

impl State {
    pub(crate) fn publish(&mut self, name: Option<String>, key: RemoteKey) -> Result<u64> {
        let catalogue = &mut self.catalogue;
        if catalogue.entries.len() == MAX_MEMORIES {
            return Err(Error::new(
                Status::ExceedsLimit,
                format!("an engine has at most {MAX_MEMORIES} registrations"),
            ));
        }
        if let Some(name) = name.as_ref().filter(|&name| !catalogue.names.insert(name.clone())) {
            return Err(Error::new(
                Status::AlreadyExists,
                format!("memory named {name:?} is registered already"),
            ));
        }
        catalogue.last_id += 1;
        let id = catalogue.last_id;
        catalogue.entries.insert(id, (name, key));
        if let Some(announcement) = catalogue.announcement(id) {
            catalogue.version += 1;
            self.tell_callers(&announcement);
        }
        Ok(id)
    }

    pub(crate) fn withdraw(&mut self, id: u64) {
        if self.catalogue.announcement(id).is_some() {
            self.catalogue.version += 1;
            self.tell_callers(&Message::Withdrawn { id }.to_bytes());
        }
        if let Some((Some(name), _)) = self.catalogue.entries.remove(&id) {
            self.catalogue.names.remove(&name);
        }
    }

    pub(super) fn list_version(&self) -> ListVersion {
        ListVersion { engine: self.id, version: self.catalogue.version }
    }

    pub(super) fn on_call(&mut self, request: ConnectionRequest) {
        let name: Arc<str> = match wire::read_greeting(request.private_data()) {
            Ok(name) => name.into(),
            Err(error) => return request.reject(error.cause()),
        };
        let endpoint = match self.core.accept(request) {
            Ok(endpoint) => endpoint,
            Err(error) => return rucx_ucs::log!(debug, %name, %error, "cannot accept a caller"),
        };
        self.callers.insert(endpoint, Caller { name });
        let mut list: Vec<_> = self
            .catalogue
            .entries
            .keys()
            .filter_map(|&id| self.catalogue.announcement(id))
            .collect();
        list.push(Message::Ready(self.list_version()).to_bytes());
        list.iter().for_each(|message| self.tell(endpoint, message));
    }

    pub(super) fn on_message(&mut self, id: MessageId) {
        let Ok(info) = self.core.message(id) else { return };
        // SAFETY: the header is the worker's own copy, which stays until the message is released.
        let bytes =
            unsafe { std::slice::from_raw_parts(info.header.as_ptr(), info.header_len) }.to_vec();
        self.core.release_message(id);
        let handled = Message::parse(&bytes).and_then(|message| {
            match self.outbound.get(&info.endpoint).cloned() {
                Some(name) => self.on_answer(&name, info.endpoint, message),
                None => self.on_request(info.endpoint, message),
            }
        });
        if let Err(error) = handled {
            rucx_ucs::log!(debug, %error, "dropping a connection");
            self.on_disconnected(info.endpoint, &error);
        }
    }

    /// A message from an engine that this one has called.
    fn on_answer(
        &mut self,
        peer: &Arc<str>,
        connection: EndpointId,
        message: Message<'_>,
    ) -> Result<()> {
        self.note_news();
        let Some(Link::Dialling(_, directory) | Link::Up(_, directory)) =
            self.peers.get_mut(peer).map(|peer| &mut peer.link)
        else {
            return Ok(());
        };
        match (message, directory.list) {
            (Message::Published { id, name, key }, _) => {
                let (name, peer, is_withdrawn) = (name.map(Into::into), peer.clone(), false.into());
                let has_ipc =
                    key.kind() != MemoryKind::Host && self.core.allows_device_ipc(connection);
                let engine = self.id;
                directory.insert(
                    id,
                    Published { key, name, peer, engine, connection, is_withdrawn, has_ipc },
                )?;
            }
            (Message::Withdrawn { id }, _) => directory.remove(id),
            (Message::Ready(list), None) => {
                directory.list = Some(list);
                self.notifications.update_copy(connection, list);
                // Until now the peer's notifications were not held, and may have overtaken changes.
                self.sync(peer);
                return Ok(());
            }
            (Message::Synced { number }, Some(_)) => {
                (directory.synced, directory.is_syncing) = (number, false);
                if directory.wants_sync {
                    self.sync(peer);
                }
                self.on_ready(peer);
                return Ok(());
            }
            (Message::Notified { job, queued }, _) => {
                self.on_notified(Id::from_bits(job), connection, queued);
                return Ok(());
            }
            _ => return Err(out_of_turn()),
        }
        // The list has changed.
        if let Some(list) = &mut directory.list {
            list.version = list.version.saturating_add(1);
            let list = *list;
            self.notifications.update_copy(connection, list);
            self.release_notifications(list.engine);
        }
        Ok(())
    }

    /// Asks a peer to confirm its list. The copy has every change made before this call once its
    /// `synced` has reached the number that this returns.
    pub(crate) fn sync(&mut self, peer: &str) -> u64 {
        let number = self.syncs + 1;
        if let Some(Link::Dialling(endpoint, directory) | Link::Up(endpoint, directory)) =
            self.peers.get_mut(peer).map(|peer| &mut peer.link)
        {
            directory.wants_sync = std::mem::replace(&mut directory.is_syncing, true);
            if !directory.wants_sync {
                let endpoint = *endpoint;
                self.syncs = number;
                self.tell(endpoint, &Message::Sync { number }.to_bytes());
                // A sleeping thread may have to see the message on its way.
                self.core.wake_sleepers();
            }
        }
        number
    }

    /// A message from a caller.
    fn on_request(&mut self, endpoint: EndpointId, message: Message<'_>) -> Result<()> {
        let caller = self.callers.get(&endpoint).ok_or_else(out_of_turn)?;
        match message {
            Message::Sync { number } => self.tell(endpoint, &Message::Synced { number }.to_bytes()),
            Message::Notify { job, bytes, .. } if !self.notifications.has_room_for(bytes.len()) => {
                self.tell(endpoint, &Message::Notified { job, queued: false }.to_bytes());
            }
            Message::Notify { job, list, bytes } => {
                let notification =
                    Notification { from: caller.name.to_string(), bytes: bytes.to_vec() };
                let arrival = Arrival { notification, list, caller: endpoint, job };
                if let Some(arrival) = self.notifications.admit(arrival) {
                    self.queue_notification(arrival);
                }
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Queues those of an engine's notifications that no longer wait for news of its memory.
    pub(super) fn release_notifications(&mut self, engine: u64) {
        while let Some(arrival) = self.notifications.release(engine) {
            self.queue_notification(arrival);
        }
    }

    fn queue_notification(&mut self, Arrival { notification, caller, job, .. }: Arrival) {
        if let Some(peer) = self.peers.get_mut(notification.from.as_str()) {
            peer.statistics.notifications_received += 1;
        }
        self.notifications.queued.push_back(notification);
        self.note_news();
        self.tell(caller, &Message::Notified { job, queued: true }.to_bytes());
    }

    /// Sends a message, and returns its request if it has not left yet.
    pub(super) fn send(
        &mut self,
        endpoint: EndpointId,
        message: &[u8],
    ) -> Result<Option<RequestId>> {
        let header = ActiveHeader::new(0, 0, message);
        // SAFETY: the header is copied, and there is no data.
        match unsafe { self.core.am_send(endpoint, header, Data::empty(), SendMode::Auto) }? {
            Posted::Done(outcome) => outcome.into_result().map(|_| None),
            Posted::Pending(request) => Ok(Some(request)),
        }
    }

    /// Sends any bytes to the engines that this one has called, or to its callers.
    #[cfg(fuzzing)]
    pub(crate) fn send_forged(&mut self, message: &[u8], as_caller: bool) {
        match self.outbound.keys().next() {
            Some(&endpoint) if as_caller => self.tell(endpoint, message),
            _ => self.tell_callers(message),
        }
    }

    /// Says whether `request` was a message that belongs to no job.
    pub(super) fn note_sent(&mut self, request: RequestId) -> bool {
        self.unsent.remove(&request)
    }

    fn tell_callers(&mut self, message: &[u8]) {
        let endpoints: Vec<_> = self.callers.keys().copied().collect();
        endpoints.into_iter().for_each(|endpoint| self.tell(endpoint, message));
    }

    /// Sends a message that belongs to no job. A peer whose queue is full loses its connection, since it would otherwise miss news.
    fn tell(&mut self, endpoint: EndpointId, message: &[u8]) {
        match self.send(endpoint, message) {
            Ok(Some(request)) => {
                self.core.watch(request, 0);
                self.unsent.insert(request);
            }
            Err(error) if error.is_no_resource() => {
                let name = self.callers.get(&endpoint).map(|caller| &caller.name);
                rucx_ucs::log!(warn, ?name, "dropping a caller that reads none of its messages");
                self.on_disconnected(endpoint, &error);
            }
            // After any other failure, the end of the connection is reported next.
            _ => {}
        }
    }
}

fn out_of_turn() -> Error {
    Error::new(
        Status::IoError,
        "the peer sent a message that only the other side of a connection sends",
    )
}
