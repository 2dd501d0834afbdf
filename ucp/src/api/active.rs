//! Active messages: a header and data of any size, which go to a handler on the other side.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_ucs::mode::{Mode, Storable, Stored};
use rucx_uct::SendBuffer;

use super::condition::{Condition, ConditionArguments};
use super::endpoint::Endpoint;
use super::held::Arrived;
use super::message::Message;
use super::operation::{Operation, kind};
use super::worker::{Handler, Worker};
use crate::raw::{ActiveHeader, SendMode};

impl<M: Mode> Worker<M> {
    /// Has `handler` called, within [`progress`](Self::progress), with each active message for `id`.
    ///
    /// Handlers run one at a time, in the order of arrival, and may use the worker freely. One that
    /// captures this worker or its endpoints keeps them alive until it is [removed]; the message
    /// leads to both.
    ///
    /// [removed]: Self::remove_handler
    pub fn set_handler(&self, id: u16, mut handler: impl FnMut(Message<M>) + Storable<M>) {
        // With two calls, a message that is in place is built where the handler reads it.
        let call = move |worker: &Self, arrived: Arrived<'_>| match arrived {
            Arrived::InPlace(cell) => handler(Message::in_place(worker, cell)),
            Arrived::Stored(stored) => handler(Message::stored(worker, *stored)),
        };
        // SAFETY: the closure holds only `handler`, which is `Storable<M>`, and the box is only
        // called and dropped.
        let handler: Handler<M> = unsafe { Stored::new(Box::new(call) as _) };
        let mut state = self.lock();
        let _previous = state.inbox.replace(id, Some(handler));
        if state.inbox.is_due() {
            state.core.signaller().signal();
        }
        drop(state);
    }

    /// Undoes [`set_handler`](Self::set_handler).
    pub fn remove_handler(&self, id: u16) {
        let mut state = self.lock();
        let _previous = state.inbox.replace(id, None);
        drop(state);
    }

    /// The next active message for an `id` that has no handler. Such messages wait to be taken.
    pub fn next_message(&self, id: u16) -> Condition<'_, Message<M>, M> {
        let subject = ConditionArguments { message_id: id, ..ConditionArguments::default() };
        Condition::new(self, subject, |worker, state, subject| {
            let message = state.inbox.take_unhandled(subject.message_id)?;
            Some(state.core.message(message).map(|info| Message::stored(worker, (message, info))))
        })
    }
}

kind! {
    /// See [`Endpoint::send_message`].
    MessageSend<'a> { endpoint: &'a Endpoint<M>, header: ActiveHeader<'a>, mode: SendMode }
        on endpoint.worker;
    post(this, core, data) => core.am_send(this.endpoint.id, this.header, data, this.mode)
}

impl<M: Mode> Endpoint<M> {
    /// Sends an active message to the peer's [handler](Worker::set_handler) for `id`.
    ///
    /// The header, of at most [`MAX_HEADER`](crate::MAX_HEADER) bytes, is copied when this starts.
    #[inline(always)]
    pub fn send_message<'a, B: SendBuffer>(
        &'a self,
        id: u16,
        header: &'a [u8],
        data: B,
    ) -> Operation<MessageSend<'a, M>, B> {
        let header = ActiveHeader { id, flags: 0, bytes: header };
        Operation::reading(MessageSend { endpoint: self, header, mode: SendMode::Auto }, data)
    }
}

impl<M: Mode, B> Operation<MessageSend<'_, M>, B> {
    /// Sends the data with the header, however large, so that [`Message::data`] has it.
    pub fn eager(mut self) -> Self {
        self.kind.mode = SendMode::Eager;
        self
    }

    /// Keeps the data, however small, until the receiver says where it goes.
    pub fn rendezvous(mut self) -> Self {
        self.kind.mode = SendMode::Rendezvous;
        self
    }
}
