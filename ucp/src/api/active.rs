//! Active messages: a header and data of any size, which go to a handler on the other side.
#![allow(unsafe_code)]

use std::{fmt, slice};

use rucx_ucs::Result;
use rucx_ucs::mode::{Local, Mode, Storable, Stored};
use rucx_uct::{RecvBuffer, SendBuffer};

use super::condition::{Condition, ConditionArguments};
use super::endpoint::Endpoint;
use super::operation::{Operation, kind};
use super::worker::{Handler, Worker};
use crate::raw::{ActiveHeader, MessageId, MessageInfo, SendMode};

impl<M: Mode> Worker<M> {
    /// Has `handler` called, within [`progress`](Self::progress), with each active message for `id`.
    ///
    /// Handlers run one at a time, in the order of arrival, and may use the worker freely. One that
    /// captures this worker or its endpoints keeps them alive until it is [removed]; the message
    /// leads to both.
    ///
    /// [removed]: Self::remove_handler
    pub fn set_handler(&self, id: u16, mut handler: impl FnMut(Message<M>) + Storable<M>) {
        let call =
            move |worker: &Self, id, info: &MessageInfo| handler(Message::new(worker, id, *info));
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
            Some(state.core.message(message).map(|info| Message::new(worker, message, info)))
        })
    }
}

kind! {
    /// See [`Endpoint::send_message`].
    MessageSend<'a> { endpoint: &'a Endpoint<M>, header: ActiveHeader<'a>, mode: SendMode }
        on endpoint.worker;
    post(this, core, data) => core.am_send(this.endpoint.id, this.header, data, this.mode)
}

kind! {
    /// See [`Message::recv`].
    MessageRecv<'a> { message: &'a Message<M> } on message.endpoint.worker;
    post(this, core, data) => core.copy_message(this.message.id, data);
    output (_, len) -> usize => len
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

/// An active message that has arrived. It counts against the worker's budget until it is dropped.
pub struct Message<M: Mode = Local> {
    endpoint: Endpoint<M>,
    id: MessageId,
    info: MessageInfo,
}

impl<M: Mode> Message<M> {
    #[inline(always)]
    fn new(worker: &Worker<M>, id: MessageId, info: MessageInfo) -> Self {
        Self { endpoint: Endpoint::lent(worker, info.endpoint), id, info }
    }

    /// The header.
    pub fn header(&self) -> &[u8] {
        // SAFETY: the core keeps these bytes unchanged until `drop` releases the message.
        unsafe { slice::from_raw_parts(self.info.header.as_ptr(), self.info.header_len) }
    }

    /// The data, unless it is still with the sender, where [`recv`](Self::recv) gets it.
    pub fn data(&self) -> Option<&[u8]> {
        // SAFETY: as for the header.
        self.info.data.map(|data| unsafe { slice::from_raw_parts(data.as_ptr(), self.info.len) })
    }

    /// The length of the data, wherever it is.
    pub fn data_len(&self) -> usize {
        self.info.len
    }

    /// The endpoint that the message arrived on, for replies. It does not keep the connection open.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// Gets the data into `buffer`, and yields its length. Data that was still with the sender lands
    /// there directly, and can be got once. A receive that is dropped or times out does not count.
    pub fn recv<B: RecvBuffer>(&self, buffer: B) -> Operation<MessageRecv<'_, M>, B> {
        Operation::writing(MessageRecv { message: self }, buffer)
    }
}

impl<M: Mode> Drop for Message<M> {
    fn drop(&mut self) {
        if self.endpoint.worker.is_inherited() {
            return;
        }
        self.endpoint.worker.change(|state| state.core.release_message(self.id));
    }
}

impl<M: Mode> fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Message").field("header", &self.header()))
            .field("data_len", &self.info.len)
            .finish_non_exhaustive()
    }
}
