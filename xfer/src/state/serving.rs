//! Messages between engines, and the serving side: callers, their notifications, and the list of memory.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use rucx_ucp::raw::{
    ActiveHeader, ConnectionRequest, Data, MessageId, Posted, RequestId, SendMode,
};
use rucx_ucp::{Access, EndpointId, Error, RemoteKey, Result, Status};
use rucx_ucs::table::Id;

use super::State;
use super::connections::Link;
use crate::Notification;
use crate::remote::Published;
use crate::wire::{self, MAX_MEMORIES, Message};

pub(super) struct Caller {
    name: Arc<str>,
}

/// This engine's registrations.
#[derive(Default)]
pub(super) struct Catalogue {
    entries: BTreeMap<u64, (Option<String>, RemoteKey)>,
    names: HashSet<String>,
    last_id: u64,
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
            self.tell_callers(&announcement);
        }
        Ok(id)
    }

    pub(crate) fn withdraw(&mut self, id: u64) {
        if self.catalogue.announcement(id).is_some() {
            self.tell_callers(&Message::Withdrawn { id }.to_bytes());
        }
        if let Some((Some(name), _)) = self.catalogue.entries.remove(&id) {
            self.catalogue.names.remove(&name);
        }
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
        list.push(Message::Ready.to_bytes());
        list.iter().for_each(|message| self.tell_caller(endpoint, message));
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
        match message {
            Message::Published { id, name, key } => {
                let (name, peer, is_withdrawn) = (name.map(Into::into), peer.clone(), false.into());
                directory.insert(
                    id,
                    Published { key, name, peer, engine: self.id, connection, is_withdrawn },
                )?;
            }
            Message::Withdrawn { id } => directory.remove(id),
            Message::Ready => self.on_ready(peer),
            Message::Notified { job, queued } => {
                self.on_notified(Id::from_bits(job), connection, queued)
            }
            Message::Notify { .. } => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// A message from a caller.
    fn on_request(&mut self, endpoint: EndpointId, message: Message<'_>) -> Result<()> {
        let (Some(caller), Message::Notify { job, bytes }) = (self.callers.get(&endpoint), message)
        else {
            return Err(out_of_turn());
        };
        let queued = self.notifications.len() < self.max_notifications;
        if queued {
            self.notifications
                .push_back(Notification { from: caller.name.to_string(), bytes: bytes.to_vec() });
            if let Some(peer) = self.peers.get_mut(&caller.name) {
                peer.statistics.notifications_received += 1;
            }
            self.note_news();
        }
        self.tell_caller(endpoint, &Message::Notified { job, queued }.to_bytes());
        Ok(())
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
            Some(&endpoint) if as_caller => self.tell_caller(endpoint, message),
            _ => self.tell_callers(message),
        }
    }

    /// Says whether `request` was a message to a caller.
    pub(super) fn note_sent(&mut self, request: RequestId) -> bool {
        self.unsent.remove(&request)
    }

    fn tell_callers(&mut self, message: &[u8]) {
        let endpoints: Vec<_> = self.callers.keys().copied().collect();
        endpoints.into_iter().for_each(|endpoint| self.tell_caller(endpoint, message));
    }

    /// A caller whose queue is full loses its connection, since it would otherwise miss news.
    fn tell_caller(&mut self, endpoint: EndpointId, message: &[u8]) {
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
