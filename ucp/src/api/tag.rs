//! Tagged messages: a receive takes the oldest message whose tag it selects.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use rucx_ucs::mode::{Local, Mode};
use rucx_ucs::{Error, Result};
use rucx_uct::{RecvBuffer, SendBuffer};

use super::condition::{Condition, ConditionArguments};
use super::endpoint::Endpoint;
use super::operation::{Operation, kind};
use super::worker::Worker;
use crate::raw::{MessageId, SendMode};
use crate::{Selector, TagInfo};

kind! {
    /// See [`Endpoint::send`].
    TagSend<'a> { endpoint: &'a Endpoint<M>, tag: u64, mode: SendMode } on endpoint.worker;
    post(this, core, data) => core.tag_send(this.endpoint.id, this.tag, data, this.mode)
}

kind! {
    /// See [`Worker::recv`].
    TagRecv<'a> { worker: &'a Worker<M>, selector: Selector } on worker;
    post(this, core, data) => core.tag_recv(this.selector, data);
    output (tag, len) -> TagInfo => TagInfo { tag, len }
}

impl<M: Mode> TagRecv<'_, M> {
    pub(super) fn selector(&self) -> Selector {
        self.selector
    }
}

kind! {
    /// See [`Matched::recv`].
    MatchedRecv<'a> { message: &'a Matched<M> } on message.worker;
    post(this, core, data) => core.recv_message(this.message.take_id(), data);
    output (tag, len) -> TagInfo => TagInfo { tag, len }
}

impl<M: Mode> Endpoint<M> {
    /// Sends `buffer` under `tag`. Once this has completed, the message arrives with no further call.
    ///
    /// A small message does not wait for a receive to match it; a large one does.
    #[inline(always)]
    pub fn send<B: SendBuffer>(&self, tag: u64, buffer: B) -> Operation<TagSend<'_, M>, B> {
        Operation::reading(TagSend { endpoint: self, tag, mode: SendMode::Auto }, buffer)
    }

    /// As [`send`](Self::send), but completes only after a receive has matched the message.
    pub fn send_sync<B: SendBuffer>(&self, tag: u64, buffer: B) -> Operation<TagSend<'_, M>, B> {
        Operation::reading(TagSend { endpoint: self, tag, mode: SendMode::Synchronous }, buffer)
    }

    /// As [`Worker::recv`], from this peer only. It fails if the peer closes or dies first.
    #[inline(always)]
    pub fn recv<B: RecvBuffer>(
        &self,
        selector: impl Into<Selector>,
        buffer: B,
    ) -> Operation<TagRecv<'_, M>, B> {
        self.worker.recv(selector.into().tied_to(self.id), buffer)
    }

    /// As [`Worker::probe`], from this peer only. It fails if the peer closes or dies first.
    pub fn probe(&self, selector: impl Into<Selector>) -> Condition<'_, TagInfo, M> {
        self.worker.probe(selector.into().tied_to(self.id))
    }

    /// As [`Worker::claim`], from this peer only. It fails if the peer closes or dies first.
    pub fn claim(&self, selector: impl Into<Selector>) -> Condition<'_, Matched<M>, M> {
        self.worker.claim(selector.into().tied_to(self.id))
    }
}

impl<M: Mode> Worker<M> {
    /// Receives a message from any peer. `selector` is a tag, or a [`Selector`] with a mask.
    ///
    /// A message that is longer than `buffer` fills it, and the receive fails with [`Truncated`].
    /// The receive is [cancel-safe](Operation#cancel-safety).
    ///
    /// [`Truncated`]: crate::Truncated
    ///
    /// The buffer must be writable:
    ///
    /// ```compile_fail,E0277
    /// # let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
    /// worker.recv(7, &[0_u8; 8]).wait(rucx_ucp::Deadline::NEVER);
    /// ```
    #[inline(always)]
    pub fn recv<B: RecvBuffer>(
        &self,
        selector: impl Into<Selector>,
        buffer: B,
    ) -> Operation<TagRecv<'_, M>, B> {
        Operation::writing(TagRecv { worker: self, selector: selector.into() }, buffer)
    }

    /// The tag and length of the message that a receive would get. The message stays where it is.
    pub fn probe(&self, selector: impl Into<Selector>) -> Condition<'_, TagInfo, M> {
        let subject =
            ConditionArguments { selector: selector.into(), ..ConditionArguments::default() };
        Condition::new(self, subject, |_, state, subject| {
            Some(state.core.probe(subject.selector).transpose()?.map(|(_, info)| info))
        })
    }

    /// A matched probe: takes the message that a receive would get, so that no other receive can.
    pub fn claim(&self, selector: impl Into<Selector>) -> Condition<'_, Matched<M>, M> {
        let subject =
            ConditionArguments { selector: selector.into(), ..ConditionArguments::default() };
        Condition::new(self, subject, |worker, state, subject| {
            let found = state.core.claim(subject.selector).transpose()?;
            Some(found.map(|(id, info)| Matched {
                worker: worker.clone(),
                id,
                info,
                is_taken: false.into(),
            }))
        })
    }
}

/// A tagged message that has been [claimed](Worker::claim). Dropping it discards the message.
#[derive(Debug)]
pub struct Matched<M: Mode = Local> {
    worker: Worker<M>,
    id: MessageId,
    info: TagInfo,
    /// Whether `recv` has consumed the handle. A cancelled receive requeues the message under the
    /// same id, which this handle must then leave alone.
    is_taken: AtomicBool,
}

impl<M: Mode> Matched<M> {
    /// The message's tag and length.
    pub fn info(&self) -> TagInfo {
        self.info
    }

    /// The endpoint that the message arrived on.
    pub fn endpoint(&self) -> Result<Endpoint<M>, Error> {
        let id = self.worker.lock().core.message(self.id)?.endpoint;
        Ok(Endpoint::lent(&self.worker, id))
    }

    /// Receives the message. That can be done once. If the receive is dropped or times out, the
    /// message is no longer claimed, and is first in line again.
    pub fn recv<B: RecvBuffer>(&self, buffer: B) -> Operation<MatchedRecv<'_, M>, B> {
        Operation::writing(MatchedRecv { message: self }, buffer)
    }

    fn take_id(&self) -> MessageId {
        if self.is_taken.swap(true, Ordering::Relaxed) { MessageId::NONE } else { self.id }
    }
}

impl<M: Mode> Drop for Matched<M> {
    fn drop(&mut self) {
        if self.worker.is_inherited() || *self.is_taken.get_mut() {
            return;
        }
        self.worker.change(|state| state.core.release_message(self.id));
    }
}
