//! The connections that other engines make to this one.

use rucx_ucp::raw::ConnectionRequest;
use rucx_ucp::{EndpointId, Error, Result, Status};

use super::State;
use super::admission::Admission;
use super::messages::unexpected_message;
use super::sent_list::SentList;
use crate::identity::ConnectionId;
use crate::wire::{self, Message};
use crate::{Caller, Event};

/// A caller is behind while this many control messages to it have not left. The changes of memory
/// are then coalesced, and sent when it has caught up.
const MAX_UNSENT: usize = 1024;

pub(super) struct Inbound {
    pub(super) caller: Caller,
    /// Its place among the callers that the program has been told of. That waits for its first `Sync`,
    /// which shows that the transport is up and that the caller is keeping this connection.
    ordinal: Option<u64>,
    /// The notifications to it that are in progress.
    pub(super) transfers: Admission,
    pub(super) list: SentList,
    /// The number of a `Sync` that has not been answered yet.
    sync: Option<u64>,
    /// The control messages to it that have not left yet.
    pub(super) unsent: usize,
}

impl State {
    /// The connected callers, oldest first.
    pub(crate) fn callers(&self) -> Vec<Caller> {
        let reported = self.inbound.values().filter_map(|it| Some((it.ordinal?, &it.caller)));
        let mut callers = Vec::from_iter(reported);
        callers.sort_unstable_by_key(|&(ordinal, _)| ordinal);
        callers.into_iter().map(|(_, caller)| caller.clone()).collect()
    }

    pub(super) fn on_connection_request(&mut self, request: ConnectionRequest) {
        let (engine_id, name) = match wire::read_hello(request.private_data()) {
            Ok((engine_id, name)) => (engine_id, name.into()),
            Err(error) => return request.reject(error.cause()),
        };
        let address = request.peer_addr();
        let endpoint = match self.core.accept(request) {
            Ok(endpoint) => endpoint,
            Err(error) => return rucx_ucs::log!(debug, %name, %error, "cannot accept a caller"),
        };
        let caller =
            Caller::new(ConnectionId { owner: self.id, endpoint }, name, engine_id, address);
        let (transfers, list) = Default::default();
        let inbound = Inbound { caller, ordinal: None, transfers, list, sync: None, unsent: 0 };
        self.inbound.insert(endpoint, inbound);
        self.update_caller(endpoint);
    }

    pub(super) fn on_caller_message(
        &mut self,
        endpoint: EndpointId,
        message: Message<'_>,
    ) -> Result<()> {
        let inbound = self.inbound.get_mut(&endpoint).ok_or_else(unexpected_message)?;
        let caller = inbound.caller.clone();
        match (message, inbound.ordinal) {
            (Message::Sync { number }, ordinal) => {
                inbound.sync = Some(number);
                if ordinal.is_none() {
                    self.callers_reported += 1;
                    inbound.ordinal = Some(self.callers_reported);
                    self.push_event(Event::CallerConnected(caller));
                }
                self.update_caller(endpoint);
            }
            (Message::Notify(fragment), Some(_)) => {
                let sender = (caller.name().into(), caller.engine_id());
                self.on_fragment(endpoint, fragment, sender, Some(caller));
            }
            (Message::Notified { job, queued }, _) => self.on_notified(job, endpoint, queued),
            _ => return Err(unexpected_message()),
        }
        Ok(())
    }

    /// Ends a caller's connection. Its event comes last, when the transport has let go of all memory.
    pub(super) fn remove_caller(
        &mut self,
        Inbound { caller, ordinal, mut transfers, .. }: Inbound,
        error: &Error,
    ) {
        let endpoint = caller.connection().endpoint;
        self.core.abort(endpoint);
        self.notifications.discard_partial(endpoint);
        caller.mark_disconnected();
        let failure = error.clone().context(format_args!("the caller {caller} has gone"));
        transfers.take_all().for_each(|id| self.finish(id, Err(failure.clone())));
        if ordinal.is_some() {
            let error = Some(failure).filter(|error| error.status() != Status::NotConnected);
            self.deliver_last(caller.engine_id(), Event::CallerDisconnected { caller, error });
        }
    }

    pub(super) fn on_control_sent(&mut self, endpoint: EndpointId) {
        let Some(inbound) = self.inbound.get_mut(&endpoint) else { return };
        inbound.unsent -= 1;
        self.update_caller(endpoint);
    }

    pub(super) fn update_callers(&mut self) {
        let endpoints = Vec::from_iter(self.inbound.keys().copied());
        endpoints.into_iter().for_each(|endpoint| self.update_caller(endpoint));
    }

    /// Unless a caller is behind, sends it the changes of memory, and then what must follow them: the
    /// answer to its `Sync`, and notifications.
    pub(super) fn update_caller(&mut self, endpoint: EndpointId) {
        let inbound = self.inbound.get_mut(&endpoint);
        let Some(inbound) = inbound.filter(|inbound| inbound.unsent < MAX_UNSENT) else { return };
        let mut messages = self.local_memories.changes_since(&mut inbound.list, self.id);
        messages.extend(inbound.sync.take().map(|number| Message::Synced { number }.to_bytes()));
        self.runnable.extend(inbound.transfers.admit());
        messages.iter().for_each(|message| self.send_control(endpoint, message));
    }
}
