//! Active messages: a header and data of any size, which go to a handler on the other side.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{fmt, slice};

use rucx_ucs::mode::{Local, Mode, Storable, Stored};
use rucx_ucs::{Result, Status};
use rucx_uct::{RecvBuffer, SendBuffer};
use rustc_hash::FxHashMap;

use super::condition::{Condition, ConditionArguments};
use super::endpoint::Endpoint;
use super::operation::{Operation, kind};
use super::worker::{State, Worker};
use crate::raw::{ActiveHeader, Core, EndpointId, MessageId, MessageInfo, SendMode};

type Handler<M> = Stored<M, dyn FnMut(Message<M>)>;

enum Slot<M: Mode> {
    Unset,
    /// The handler is out of its slot while it runs.
    Running,
    Set(Handler<M>),
}

/// Active messages that have arrived, and their handlers.
pub(super) struct Inbox<M: Mode> {
    /// By id.
    handlers: Vec<Slot<M>>,
    due: VecDeque<(u16, MessageId)>,
    unhandled: FxHashMap<u16, VecDeque<MessageId>>,
    running: bool,
}

impl<M: Mode> Default for Inbox<M> {
    fn default() -> Self {
        let (handlers, due, unhandled) = Default::default();
        Self { handlers, due, unhandled, running: false }
    }
}

impl<M: Mode> Inbox<M> {
    /// Whether a handler should be run. One runs at a time.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.due.is_empty() && !self.running
    }

    #[inline(always)]
    pub(super) fn push(&mut self, id: u16, message: MessageId) {
        match self.handlers.get(usize::from(id)) {
            None | Some(Slot::Unset) => self.keep(id, message),
            Some(_) => self.due.push_back((id, message)),
        }
    }

    #[inline(never)]
    fn keep(&mut self, id: u16, message: MessageId) {
        self.unhandled.entry(id).or_default().push_back(message);
    }

    /// Refuses the messages from an endpoint that nobody has taken yet.
    pub(super) fn discard(&mut self, core: &mut Core, endpoint: EndpointId) {
        let mut stays = |message: MessageId| {
            let is_its = core.message(message).is_ok_and(|info| info.endpoint == endpoint);
            if is_its {
                core.refuse_message(message, Status::NotConnected);
            }
            !is_its
        };
        self.due.retain(|&(_, message)| stays(message));
        self.unhandled.values_mut().for_each(|queue| queue.retain(|&message| stays(message)));
    }

    /// Puts `slot` in the place of `id`, and returns what was there.
    #[inline(always)]
    fn replace(&mut self, id: u16, slot: Slot<M>) -> Slot<M> {
        if self.handlers.len() <= usize::from(id) {
            self.handlers.resize_with(usize::from(id) + 1, || Slot::Unset);
        }
        std::mem::replace(&mut self.handlers[usize::from(id)], slot)
    }
}

/// A handler at work. Dropping this puts it back, also if it panicked.
struct Running<'a, M: Mode> {
    worker: &'a Worker<M>,
    id: u16,
    handler: Slot<M>,
}

impl<M: Mode> Drop for Running<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        let state = &mut *self.worker.lock();
        if M::IS_SHARED {
            // A thread may sleep until the handler has changed something.
            state.core.wake_sleepers();
        }
        let inbox = &mut state.inbox;
        inbox.running = false;
        if let Some(slot @ Slot::Running) = inbox.handlers.get_mut(usize::from(self.id)) {
            std::mem::swap(slot, &mut self.handler);
        }
    }
}

impl<M: Mode> Worker<M> {
    /// Has `handler` called, within [`progress`](Self::progress), with each active message for `id`.
    ///
    /// Handlers run one at a time, in the order of arrival, and may use the worker freely. One that
    /// captures this worker or its endpoints keeps them alive until it is [removed]; the message
    /// leads to both.
    ///
    /// [removed]: Self::remove_handler
    pub fn set_handler(&self, id: u16, handler: impl FnMut(Message<M>) + Storable<M>) {
        // SAFETY: the closure is `Storable<M>`, and the box is only called and dropped.
        let handler = unsafe { Stored::new(Box::new(handler) as Box<dyn FnMut(Message<M>)>) };
        let mut state = self.lock();
        let waiting = state.inbox.unhandled.remove(&id).unwrap_or_default();
        if !waiting.is_empty() {
            state.inbox.due.extend(waiting.into_iter().map(|message| (id, message)));
            state.core.signaller().signal();
        }
        let _previous = state.inbox.replace(id, Slot::Set(handler));
        drop(state);
    }

    /// Undoes [`set_handler`](Self::set_handler).
    pub fn remove_handler(&self, id: u16) {
        let mut state = self.lock();
        let _previous = state.inbox.replace(id, Slot::Unset);
        for (id, message) in std::mem::take(&mut state.inbox.due) {
            state.inbox.push(id, message);
        }
        drop(state);
    }

    /// The next active message for an `id` that has no handler. Such messages wait to be taken.
    pub fn next_message(&self, id: u16) -> Condition<'_, Message<M>, M> {
        let subject = ConditionArguments { message_id: id, ..ConditionArguments::default() };
        Condition::new(self, subject, |worker, state, subject| {
            let message = state.inbox.unhandled.get_mut(&subject.message_id)?.pop_front()?;
            Some(Message::new(worker, state, message))
        })
    }

    #[inline(always)]
    pub(super) fn run_handlers(&self) {
        loop {
            let mut state = self.lock();
            if state.inbox.running {
                return;
            }
            let Some((id, message)) = state.inbox.due.pop_front() else { return };
            let Ok(message) = Message::new(self, &state, message) else { continue };
            let handler = state.inbox.replace(id, Slot::Running);
            state.inbox.running = true;
            drop(state);
            let mut running = Running { worker: self, id, handler };
            if let Slot::Set(handler) = &mut running.handler {
                handler(message);
            }
        }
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
    fn new(worker: &Worker<M>, state: &State<M>, id: MessageId) -> Result<Self> {
        let info = state.core.message(id)?;
        Ok(Self { endpoint: Endpoint::lent(worker, info.endpoint), id, info })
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
