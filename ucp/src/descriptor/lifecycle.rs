//! Adding and freeing receive descriptors, each counted against the budget.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rucx_ucs::{Result, Status};
use rucx_uct::{Core as Uct, Span};

use super::record::{Arrival, Body, Class, DataState, INLINE, MessageInfo, RecvDescriptor, gone};
use crate::buffer::data::Data;
use crate::buffer::pool::Block;
use crate::credit::balance::DESCRIPTOR_COST;
use crate::endpoint::close_state::Unmatched;
use crate::endpoint::control::Control;
use crate::endpoint::state::Claim;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::wire;
use crate::worker::state::{Core, State};

impl Core {
    /// Describes a message that the worker holds.
    #[inline(always)]
    pub fn message(&self, id: MessageId) -> Result<MessageInfo> {
        let descriptor = self.state.store.messages.get(id.0).ok_or_else(gone)?;
        let (header, headroom_end) = match &descriptor.body {
            Body::Block(block, offset) => (block.as_ptr(), block.as_ptr().wrapping_add(*offset)),
            Body::Inline(_) | Body::Unfilled(_) => Default::default(),
        };
        let header = NonNull::new(header).unwrap_or(NonNull::dangling());
        let headroom_end = NonNull::new(headroom_end).unwrap_or(NonNull::dangling());
        let word: wire::ActiveWord = zerocopy::transmute!(descriptor.word);
        Ok(MessageInfo {
            endpoint: descriptor.endpoint,
            flags: if descriptor.class == Class::Active { word.flags } else { 0 },
            header,
            header_len: descriptor.header_len as usize,
            data: (descriptor.data_state == DataState::Complete
                && descriptor.class != Class::Tagged)
                .then_some(headroom_end),
            len: descriptor.len + descriptor.truncated_len,
            headroom_end,
        })
    }

    /// Frees a message. If its send waits for a receive, that fails with `status`.
    pub fn refuse_message(&mut self, id: MessageId, status: Status) {
        self.state.refuse_message(&mut self.uct, id, status);
    }

    /// Frees a message. If its data has not been received, it is dropped and its send succeeds.
    #[inline]
    pub fn release_message(&mut self, id: MessageId) {
        match self.state.store.messages.get(id.0) {
            Some(RecvDescriptor {
                class: Class::Active,
                sender: 0,
                receiver: RequestId::NONE,
                ..
            }) => self.state.free_message(id),
            _ => self.release_awaited(id),
        }
    }

    /// Releases a message that a sender, a receive or the unexpected queue may still refer to.
    #[inline(never)]
    fn release_awaited(&mut self, id: MessageId) {
        let Some(descriptor) = self
            .state
            .store
            .messages
            .get(id.0)
            .filter(|descriptor| descriptor.receiver == RequestId::NONE)
        else {
            return;
        };
        let answer = match descriptor.data_state {
            _ if descriptor.sender == 0 => None,
            DataState::AtSender => {
                Some(Control::new(wire::RTR, descriptor.sender, &wire::Rtr::default()))
            }
            _ => Some(Control::reply(descriptor.sender, Status::Ok, 0)),
        };
        if let Some(answer) = answer {
            self.state.send_control(&mut self.uct, descriptor.endpoint, answer);
        }
        self.state.unexpected.remove(id.0);
        self.state.free_message(id);
    }
}

impl State {
    /// Makes room for a message's bytes, and counts it against the budget.
    #[inline(always)]
    pub(crate) fn add_descriptor(
        &mut self,
        envelope: Arrival,
    ) -> Result<(MessageId, &mut RecvDescriptor)> {
        let Arrival { endpoint: owner, class, word, header_len, len, data_state, sender } =
            envelope;
        let (awaits_match, data_len) =
            (sender != 0, if data_state == DataState::AtSender { 0 } else { len });
        if self.store.messages.is_full() {
            self.store.admit_slot()?;
        }
        let block = match class != Class::Tagged || data_len > INLINE {
            true => Some(self.store.make_room(class, header_len, data_len)?),
            false => None,
        };
        let cost = DESCRIPTOR_COST + block.as_ref().map_or(0, |(block, _)| block.capacity());
        let endpoint = self.endpoints.get_mut(owner.0).ok_or(Status::NotConnected)?;
        self.store.budget.hold(Some(&mut endpoint.rx_credits), cost);
        if awaits_match && class == Class::Tagged && endpoint.deadlock.note_rts()
            || endpoint.unmatched != Unmatched::Keep
        {
            self.schedule(owner);
        }
        let (id, descriptor) = self.store.messages.insert_with(
            #[inline(always)]
            || RecvDescriptor {
                header_len,
                data_state,
                sender,
                ..RecvDescriptor::new(owner, class, word, len)
            },
        );
        if let Some((block, offset)) = block {
            std::mem::forget(std::mem::replace(&mut descriptor.body, Body::Block(block, offset)));
        }
        if awaits_match {
            self.store.awaiting_by_endpoint.assign(id.index(), owner.index());
        }
        Ok((MessageId(id), descriptor))
    }

    /// Keeps a copy of a whole message, whose endpoint may be gone.
    pub(crate) fn add_copy(
        &mut self,
        endpoint: EndpointId,
        class: Class,
        word: u64,
        header: Span<'_>,
        data: Span<'_>,
    ) -> Result<MessageId> {
        if self.store.messages.is_full() {
            self.store.admit_slot()?;
        }
        let header_len = header.len() as u32;
        let (block, offset) = self.store.make_room(class, header_len, data.len())?;
        let mut descriptor = RecvDescriptor::new(endpoint, class, word, data.len());
        (descriptor.header_len, descriptor.body) = (header_len, Body::Block(block, offset));
        descriptor.fill(0, header)?;
        descriptor.data().copy_from(data)?;
        Ok(self.add_restored(descriptor, None))
    }

    /// Keeps a message whose endpoint may be gone, such as one that a cancelled receive has put back.
    pub(super) fn add_restored(
        &mut self,
        mut descriptor: RecvDescriptor,
        block: Option<Block>,
    ) -> MessageId {
        if let Some(block) = block {
            descriptor.body = Body::Block(block, 0);
        }
        let rx_credits = self.endpoints.get_mut(descriptor.endpoint.0).map(|it| &mut it.rx_credits);
        self.store.budget.hold(rx_credits, descriptor.cost());
        MessageId(self.store.messages.insert_with(|| descriptor).0)
    }

    /// Keeps a message whose data `filler` takes in, and returns the buffer for that request.
    pub(super) fn add_unfilled(
        &mut self,
        mut descriptor: RecvDescriptor,
        filler: RequestId,
        block: Block,
    ) -> (MessageId, Data) {
        assert!(descriptor.len <= block.capacity(), "the block was taken for this message");
        // SAFETY: the range is within the block, which stays in `filling` until the filler has ended.
        let room = unsafe { Data::host(block.as_ptr(), descriptor.len) };
        (descriptor.data_state, descriptor.body) =
            (DataState::Arriving, Body::Unfilled(block.capacity()));
        self.store.filling.insert(filler, block);
        (self.add_restored(descriptor, None), room)
    }

    /// Frees a message that no receive has. A send that waits for the match fails with `status`.
    pub(crate) fn refuse_message(&mut self, uct: &mut Uct, id: MessageId, status: Status) {
        let descriptor = self
            .store
            .messages
            .get(id.0)
            .filter(|descriptor| descriptor.receiver == RequestId::NONE);
        let Some(&RecvDescriptor { endpoint, sender, .. }) = descriptor else { return };
        if sender != 0 {
            self.send_control(uct, endpoint, Control::reply(sender, status, 0));
        }
        self.unexpected.remove(id.0);
        self.free_message(id);
    }

    /// Frees a message that has been received, unless the receive still waits for its data.
    #[inline(always)]
    pub(crate) fn free_unless_awaited(&mut self, id: MessageId) {
        if self
            .store
            .messages
            .get(id.0)
            .is_some_and(|descriptor| descriptor.receiver == RequestId::NONE)
        {
            self.free_message(id);
        }
    }

    #[inline(always)]
    pub(crate) fn free_message(&mut self, id: MessageId) {
        let Some(descriptor) = self.store.messages.free(id.0) else { return };
        let (owner, cost) = (descriptor.endpoint, descriptor.cost());
        let is_plain = descriptor.source.is_none() && descriptor.copy == MessageId::NONE;
        if let Body::Block(block, _) = std::mem::replace(&mut descriptor.body, Body::Unfilled(0)) {
            self.store.pool.give(block);
        }
        let copy = if is_plain {
            MessageId::NONE
        } else {
            descriptor.source = None;
            descriptor.copy
        };
        match self.endpoints.get_mut(owner.0) {
            Some(endpoint)
                if !endpoint.rx_credits.has_departed() && endpoint.claim != Claim::Closing =>
            {
                self.store.budget.release(Some(&mut endpoint.rx_credits), cost);
                if is_plain && self.throttled.is_empty() {
                    return;
                }
            }
            endpoint => self.store.budget.release(endpoint.map(|it| &mut it.rx_credits), cost),
        }
        self.after_free(owner, copy);
    }

    /// Resumes the credit grants and the close that waited for a message of `owner` to be freed.
    #[inline(never)]
    fn after_free(&mut self, owner: EndpointId, copy: MessageId) {
        if self.endpoints.get(owner.0).is_some_and(|it| {
            it.rx_credits.has_departed()
                && it.claim == Claim::Unclaimed
                && !it.rx_credits.holds_messages()
                || it.claim == Claim::Closing
        }) {
            self.schedule(owner);
        }
        if !self.throttled.is_empty() || self.refuses_peers {
            self.throttled.relieve(owner);
            (self.has_room, self.has_deferred_work, self.activity) = (true, true, true);
        }
        self.free_message(copy);
    }
}
