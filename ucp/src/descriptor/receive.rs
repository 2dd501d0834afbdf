//! Receiving a message from its descriptor.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Core as Uct, MemoryKind};

use super::record::{Class, DataState, gone};
use crate::buffer::data::Data;
use crate::endpoint::control::Control;
use crate::endpoint::state::closed;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::info::Truncated;
use crate::request::outcome::{Outcome, Posted};
use crate::request::receipt::Receipt;
use crate::request::record::{Request, Role, Stage};
use crate::trace::Traces;
use crate::worker::state::{Core, State};

impl Core {
    /// Receives the data of a claimed or active message, and releases the message.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn recv_message(&mut self, id: MessageId, mut data: Data) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        if let Some(outcome) = unsafe { self.recv_message_inline(id, &mut data) } {
            return Ok(Posted::Done(outcome));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.receive(id, data, true) }
    }

    /// The first step of [`recv_message`](Self::recv_message): copies the message and releases it, if it
    /// is all here and fits in one range of host memory. After `None` nothing has changed.
    ///
    /// # Safety
    ///
    /// `data` must be writable for this call.
    #[inline(always)]
    pub unsafe fn recv_message_inline(
        &mut self,
        id: MessageId,
        data: &mut Data,
    ) -> Option<Outcome> {
        let descriptor = self.state.store.messages.get_mut(id.0)?;
        // A traced message needs a request. One combined test for the three conditions keeps this
        // path short.
        let is_whole = descriptor.data_state == DataState::Complete
            && descriptor.sender
                | (descriptor.truncated_len | self.state.traces.kept_bound()) as u64
                == 0;
        // SAFETY: passed on to the caller.
        if !(is_whole && unsafe { data.try_write(0, descriptor.data().as_span()) }) {
            return None;
        }
        let outcome = Outcome {
            word: descriptor.tag(),
            len: descriptor.len,
            receipt: descriptor.receipt,
            error: None,
        };
        self.state.unexpected.remove(id.0);
        self.state.free_message(id);
        Some(outcome)
    }

    /// Receives the data of an active message, which stays until it is released.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    pub unsafe fn copy_message(&mut self, id: MessageId, data: Data) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { self.receive(id, data, false) }
    }

    #[inline(never)]
    unsafe fn receive(&mut self, id: MessageId, mut data: Data, frees: bool) -> Result<Posted> {
        let state = &mut self.state;
        let descriptor = state.store.messages.get_mut(id.0).ok_or_else(gone)?;
        if descriptor.data_state != DataState::Complete
            || descriptor.sender != 0
            || data.kind() != MemoryKind::Host
        {
            if frees {
                state.check_queueing().or_else(|error| {
                    let descriptor = state.store.messages.get(id.0);
                    descriptor
                        .filter(|it| it.data_state == DataState::Complete && it.sender == 0)
                        .map(drop)
                        .ok_or(error)
                })?;
                state.unexpected.remove(id.0);
            }
            let request = state.receive_later(&mut self.uct, id, data);
            if frees {
                state.free_unless_awaited(id);
            }
            return Ok(self.posted(request?));
        }
        let (tag, len, capacity) = (
            descriptor.tag(),
            descriptor.len + descriptor.truncated_len,
            data.len().min(descriptor.len),
        );
        // SAFETY: this is the destination that the caller has just lent.
        let mut error =
            unsafe { data.write(&mut state.scratch, 0, descriptor.data().as_span()) }.err();
        let receipt = if error.is_none() { descriptor.receipt } else { Receipt::NONE };
        if len > capacity {
            error = error.or(Some(Truncated { tag, len, capacity }.into()));
        }
        if let Some(name) = state.traces.name_of(id) {
            Traces::received(name, error.as_ref());
        }
        if frees {
            state.unexpected.remove(id.0);
            state.free_message(id);
        }
        Ok(Posted::Done(Outcome { word: tag, len, receipt, error }))
    }
}

impl State {
    /// Makes a request for a kept message that needs more than a copy.
    #[inline(never)]
    fn receive_later(
        &mut self,
        uct: &mut Uct,
        message: MessageId,
        data: Data,
    ) -> Result<RequestId> {
        let descriptor = self.store.messages.get_mut(message.0).ok_or_else(gone)?;
        if descriptor.copy != MessageId::NONE {
            let copy = std::mem::take(&mut descriptor.copy);
            let id = self.receive_later(uct, copy, data);
            self.free_unless_awaited(copy);
            return id;
        }
        if descriptor.data_state == DataState::Requested || descriptor.receiver != RequestId::NONE {
            return Err(gone());
        }
        let endpoint = descriptor.endpoint;
        if descriptor.data_state == DataState::AtSender
            && let Err(error) = self
                .endpoints
                .get(endpoint.0)
                .map_or_else(|| Err(closed()), |owner| owner.error.clone().map_or(Ok(()), Err))
        {
            (descriptor.data_state, descriptor.sender) = (DataState::Requested, 0);
            return Err(error);
        }
        let id = self.add_request(Request::new(endpoint, Role::Recv, Stage::Assembling, data));
        self.bind_to_descriptor(uct, id, message);
        Ok(id)
    }

    /// Starts a receive on a kept message that it has matched.
    pub(crate) fn bind_to_descriptor(&mut self, uct: &mut Uct, id: RequestId, message: MessageId) {
        self.traces.name_of(message).into_iter().for_each(|name| self.traces.matched(id, name));
        let Some(descriptor) = self.store.messages.get_mut(message.0) else { return };
        let (endpoint, tag, len, data_state) = (
            descriptor.endpoint,
            descriptor.tag(),
            descriptor.len + descriptor.truncated_len,
            descriptor.data_state,
        );
        let (sender, source) = (std::mem::take(&mut descriptor.sender), descriptor.source.take());
        if data_state == DataState::AtSender {
            let is_active = descriptor.class == Class::Active;
            let receipt = if is_active { Receipt::active(message) } else { descriptor.receipt };
            descriptor.data_state = DataState::Requested;
            self.attach(id, endpoint, tag, len, receipt);
            return self.begin_rendezvous(uct, id, sender, source.map(|source| *source));
        }
        let receipt = descriptor.receipt;
        descriptor.receiver = id;
        self.attach(id, endpoint, tag, len, receipt);
        self.requests.live(id).into_iter().for_each(|request| request.peer = message.to_bits());
        self.acknowledge(uct, endpoint, sender, id);
        if data_state == DataState::Complete {
            self.complete_from_descriptor(message);
        }
    }

    /// Tells a synchronous sender that its message has matched.
    pub(crate) fn acknowledge(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        sender: u64,
        receiver: RequestId,
    ) {
        if sender != 0 {
            self.send_control(
                uct,
                endpoint,
                Control::reply(sender, Status::Ok, 0).holding(receiver),
            );
        }
    }

    /// Copies a kept message to the receive that waits for it.
    pub(crate) fn complete_from_descriptor(&mut self, message: MessageId) {
        let Some(descriptor) = self.store.messages.get_mut(message.0) else { return };
        let id = std::mem::take(&mut descriptor.receiver);
        let Some(request) = self.requests.live(id) else { return };
        // SAFETY: a kept message's receiver is a receive, and this one has not completed.
        let written =
            unsafe { request.data.write(&mut self.scratch, 0, descriptor.data().as_span()) };
        if let Err(error) = written {
            return self.fail_receiver(id, error);
        }
        if descriptor.truncated_len > 0 {
            let capacity = descriptor.len.min(request.data.len());
            request.error =
                Some(Truncated { tag: request.word, len: request.len, capacity }.into());
        }
        self.finish(id);
    }

    /// Fails a receive that waits for a kept message, and so is in no queue and has no uct operation.
    pub(crate) fn fail_receiver(&mut self, id: RequestId, error: Error) {
        if let Some(request) = self.requests.live(id) {
            (request.error, request.receipt) = (Some(error), Receipt::NONE);
            self.complete(id);
        }
    }
}
