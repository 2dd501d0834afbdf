//! Sending and dispatching the messages between engines.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{ActiveHeader, Data, MessageId, Posted, RequestId, SendMode};
use rucx_ucp::{EndpointId, Error, MemoryKind, Result, Status};

use super::State;
use crate::remote::Published;
use crate::wire::Message;

impl State {
    pub(super) fn on_message(&mut self, id: MessageId) {
        let Ok(info) = self.core.message(id) else { return };
        // SAFETY: the header is the worker's own copy, which stays until the message is released.
        let bytes =
            unsafe { std::slice::from_raw_parts(info.header.as_ptr(), info.header_len) }.to_vec();
        self.core.release_message(id);
        let handled = Message::parse(&bytes).and_then(|message| {
            match self.outbound.get(&info.endpoint).cloned() {
                Some(peer) => self.on_target_message(&peer, info.endpoint, message),
                None => self.on_caller_message(info.endpoint, message),
            }
        });
        if let Err(error) = handled {
            rucx_ucs::log!(debug, %error, "dropping a connection");
            self.on_disconnected(info.endpoint, &error);
        }
    }

    /// A message from an engine that this one has called.
    fn on_target_message(
        &mut self,
        peer: &Arc<str>,
        connection: EndpointId,
        message: Message<'_>,
    ) -> Result<()> {
        let Some((_, memories)) =
            self.peers.get_mut(peer).and_then(|peer| peer.connection.live_mut())
        else {
            return Ok(());
        };
        self.lookups_are_due = true;
        match (message, memories.list) {
            (Message::Published { id, name, key }, _) => {
                let published = Published {
                    has_ipc: key.kind() != MemoryKind::Host
                        && self.core.allows_device_ipc(connection),
                    key,
                    name: name.map(Into::into),
                    peer: peer.clone(),
                    engine: self.id,
                    connection,
                    is_replaced: false.into(),
                    is_withdrawn: false.into(),
                };
                memories.insert(id, published)?;
            }
            (Message::Replaced { id }, _) => memories.remove_name(id),
            (Message::Withdrawn { id }, _) => memories.remove(id),
            (Message::Listed(list), None) => self.on_list_complete(peer, list),
            (Message::Listed(list), Some(old)) if list.engine == old.engine => {
                memories.list = Some(list);
                self.notifications.set_known_version(list);
                self.release_held(list.engine);
            }
            (Message::Synced { number }, Some(_)) => {
                (memories.synced, memories.is_syncing) = (number, false);
                if memories.wants_sync {
                    self.sync(peer);
                }
                self.on_established(peer);
            }
            (Message::Notify(fragment), Some(list)) => {
                self.on_fragment(connection, fragment, (peer.to_string(), list.engine), None);
            }
            (Message::Notified { job, queued }, _) => self.on_notified(job, connection, queued),
            _ => return Err(unexpected_message()),
        }
        Ok(())
    }

    /// Asks a peer to confirm its list. The copy has every change made before this call once its
    /// `synced` has reached the number that this returns.
    pub(super) fn sync(&mut self, peer: &str) -> u64 {
        let number = self.syncs + 1;
        if let Some((endpoint, memories)) =
            self.peers.get_mut(peer).and_then(|peer| peer.connection.live_mut())
        {
            memories.wants_sync = std::mem::replace(&mut memories.is_syncing, true);
            if !memories.wants_sync {
                self.syncs = number;
                self.send_control(endpoint, &Message::Sync { number }.to_bytes());
            }
        }
        number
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

    /// Sends a message that belongs to no job. Transfers and changes of memory cannot fill the send
    /// queue. A peer that fills it with acknowledgements, by sending and never reading, is no engine.
    pub(super) fn send_control(&mut self, endpoint: EndpointId, message: &[u8]) {
        match self.send(endpoint, message) {
            Ok(Some(request)) => {
                self.core.watch(request, 0);
                self.unsent.insert(request, endpoint);
                self.inbound.entry(endpoint).and_modify(|inbound| inbound.unsent += 1);
            }
            Err(error) if error.is_no_resource() => {
                let caller = self.inbound.get(&endpoint).map(|inbound| inbound.caller.name());
                let name = caller.or(self.outbound.get(&endpoint).map(|peer| &**peer));
                rucx_ucs::log!(warn, ?name, "dropping a peer that reads none of its messages");
                self.on_disconnected(endpoint, &error);
            }
            // After any other failure, the end of the connection is reported next.
            _ => {}
        }
    }

    /// Sends any bytes to the engines that this one has called, or to its callers.
    #[cfg(fuzzing)]
    pub(crate) fn send_forged(&mut self, message: &[u8], as_caller: bool) {
        match self.outbound.keys().next() {
            Some(&endpoint) if as_caller => self.send_control(endpoint, message),
            _ => {
                let callers = Vec::from_iter(self.inbound.keys().copied());
                callers.into_iter().for_each(|endpoint| self.send_control(endpoint, message));
            }
        }
    }
}

pub(super) fn unexpected_message() -> Error {
    let cause = "the peer sent a message that its side of the connection may not send now";
    Error::new(Status::IoError, cause)
}
