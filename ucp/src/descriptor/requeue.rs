//! Cancel safety: a message that a receive has matched goes back to its place in the queue.
//!
//! Every message gets a [`Receipt`] when it arrives, which records that place. If its receive is
//! given up, the bytes are copied from the receive's buffer into the store. What is still on its way
//! is taken in by a *filler*: a receive of the worker's own, into a block of the store.
#![allow(unsafe_code)]

use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Core as Uct, MemoryKind, SpanMut};

use super::record::{Class, DataState, RecvDescriptor};
use crate::buffer::data::Data;
use crate::buffer::pool::Block;
use crate::endpoint::close_state::Unmatched;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::request::outcome::Outcome;
use crate::request::receipt::{ACTIVE, DIALLED, KIND_BITS, Receipt, STREAM, TAGGED};
use crate::request::record::{CompletionTarget, Purpose, Request, Role, Stage};
use crate::rndv::source::Source;
use crate::worker::event::Event;
use crate::worker::state::{Core, State};

/// The most bytes that a packer is asked for at once.
const READ_BACK_FRAGMENT: usize = 64 << 10;
/// How long a requeued receive waits for a device's copy. Abandoning that loses nothing.
const DEVICE_DRAIN_LIMIT: Duration = Duration::from_millis(250);

/// What [`Core::requeue`] has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Requeued {
    /// Nothing: the request is not a receive in the middle of a message.
    No,
    /// The message is back in the unexpected queue. The buffer is free, and the id must not be used
    /// again.
    Now,
    /// The message is back in the unexpected queue, but an adapter is still writing to the buffer.
    /// The request completes with [`Canceled`](Status::Canceled) once that is over, which needs no
    /// call of the peer.
    Draining,
}

impl RecvDescriptor {
    /// A record of `len` bytes that a receive had, with `truncated_len` more that it had no room for.
    fn restored(
        endpoint: EndpointId,
        receipt: Receipt,
        tag: u64,
        len: usize,
        truncated_len: usize,
    ) -> Self {
        let class = if receipt.kind() == ACTIVE { Class::Active } else { Class::Tagged };
        let mut descriptor = Self::new(endpoint, class, tag, len);
        (descriptor.receipt, descriptor.truncated_len) = (receipt, truncated_len);
        descriptor
    }
}

impl Core {
    /// Gives up a receive that has matched a message, and keeps the message for the next receive.
    pub fn requeue(&mut self, id: RequestId) -> Requeued {
        let (state, uct) = (&mut self.state, &mut self.uct);
        let Some(request) = state.requests.live(id) else { return Requeued::No };
        let awaited = MessageId::from_bits(request.peer);
        match (request.role, request.stage, request.target) {
            (_, _, CompletionTarget::Fills(_)) => Requeued::Now,
            (Role::Recv, Stage::Finishing, _) if !request.receipt.is_some() => Requeued::Draining,
            (Role::Recv, Stage::Posted, _) => Requeued::No,
            (Role::Recv, Stage::Fetching | Stage::Fetched, _) => state.restart_fetch(uct, id),
            (Role::Recv, Stage::Assembling, _) if state.detach_receiver(awaited, id) => {
                state.terminate(uct, id, Status::Canceled.into());
                state.requests.take(id);
                state.reinsert(uct, awaited);
                Requeued::Now
            }
            (Role::Recv, ..) => state.redirect_to_descriptor(uct, id),
            _ => Requeued::No,
        }
    }

    /// How long to wait for a [draining](Requeued::Draining) request. Taking the buffer back from
    /// an adapter ends the connection, which an outage below the failure timeout must not do.
    pub(crate) fn drain_limit(&self, id: RequestId) -> Duration {
        if self.state.uct_ops.iter().any(|(_, uct_op)| uct_op.request == id) {
            // The adapter's retries take up to twice the timeout.
            self.context().config().failure_timeout().saturating_mul(2)
        } else {
            DEVICE_DRAIN_LIMIT
        }
    }

    /// Undoes a receive or a read that has completed, as if it had never been posted. An outcome
    /// with no [receipt](Outcome::receipt) is ignored.
    ///
    /// # Safety
    ///
    /// `data` must be valid for this call. It is the operation's buffer, which is only read.
    pub unsafe fn put_back(&mut self, outcome: &Outcome, mut data: Data) {
        let &Outcome { word, len, receipt, .. } = outcome;
        let (state, uct) = (&mut self.state, &mut self.uct);
        if receipt.kind() == STREAM {
            let endpoint = EndpointId::from_bits(receipt.source);
            state.rewind_reader(endpoint);
            state.unread(endpoint, receipt, &mut data, len);
            return state.feed_readers(endpoint);
        }
        let Some(endpoint) = state.owner_of(receipt) else { return };
        let kept = len.min(data.len());
        let copy = state.read_back(&mut data, kept, kept).inspect_err(log_loss).ok();
        let kept = if copy.is_some() { kept } else { 0 };
        let descriptor = RecvDescriptor::restored(endpoint, receipt, word, kept, len - kept);
        let message = state.add_restored(descriptor, copy);
        state.reinsert(uct, message);
    }
}

impl State {
    /// The endpoint of a message, unless nobody may receive the message any more.
    fn owner_of(&self, receipt: Receipt) -> Option<EndpointId> {
        let id = EndpointId::from_bits(receipt.source);
        match receipt.kind() {
            ACTIVE => Some(self.store.messages.get(id.0)?.endpoint),
            TAGGED if receipt.place & DIALLED == 0 => Some(id),
            TAGGED => (self.endpoints.get(id.0)?.unmatched != Unmatched::Discard).then_some(id),
            _ => None,
        }
    }

    /// A block of `len` bytes that starts with the first `filled` bytes of a receive's buffer.
    fn read_back(&mut self, data: &mut Data, len: usize, filled: usize) -> Result<Block> {
        let block = self.store.pool.take(len)?;
        // SAFETY: the block is new, and has room for `len` bytes.
        let mut room = unsafe { SpanMut::from_raw_parts(block.as_ptr(), len, MemoryKind::Host) };
        self.read_back_into(data, 0, room.reborrow().slice(0, filled)?)?;
        Ok(block)
    }

    /// Fills `room` from a receive's buffer, from `start` on.
    pub(crate) fn read_back_into(
        &mut self,
        data: &mut Data,
        start: usize,
        mut room: SpanMut<'_>,
    ) -> Result<()> {
        let (scratch, is_on_device) = (&mut self.scratch, data.kind() != MemoryKind::Host);
        if is_on_device {
            scratch.stagers.settle()?;
        }
        // A new owner id keeps the stagers from reusing what they fetched for an earlier buffer.
        self.arrivals += 1 << KIND_BITS;
        let (owner, end, mut done) = (!self.arrivals, room.len(), 0);
        let most = if data.is_packed() { READ_BACK_FRAGMENT } else { usize::MAX };
        let mut copy = || {
            while done < end {
                scratch.spans.clear();
                data.read(scratch, owner, start + done..start + end, most)?;
                for &piece in &scratch.spans {
                    room.reborrow().slice(done, piece.len())?.copy_from(piece)?;
                    done += piece.len();
                }
            }
            Ok(())
        };
        let copied = copy();
        if is_on_device { self.scratch.stagers.settle().and(copied) } else { copied }
    }

    /// Unbinds a receive from a kept message that is still arriving, if it waits for that one.
    fn detach_receiver(&mut self, message: MessageId, id: RequestId) -> bool {
        let descriptor =
            self.store.messages.get_mut(message.0).filter(|descriptor| descriptor.receiver == id);
        descriptor.map(|descriptor| descriptor.receiver = RequestId::NONE).is_some()
    }

    /// Turns a receive into the filler of its own message. It keeps its id, which the sender knows.
    fn redirect_to_descriptor(&mut self, uct: &mut Uct, id: RequestId) -> Requeued {
        let Some(request) = self.requests.live(id) else { return Requeued::No };
        let (receipt, word, len, endpoint) =
            (request.receipt, request.word, request.len, request.endpoint);
        let kept = len.min(request.data.len());
        let filled = match (request.stage, self.endpoints.get(endpoint.0)) {
            (Stage::Assembling, Some(owner)) => owner.assembly.map_or(kept, |it| it.filled),
            // Over several connections, the fragments come in any order.
            (Stage::Receiving, Some(owner)) if owner.lanes.len() == 1 => request.moved,
            _ => kept,
        };
        if self.owner_of(receipt).is_none() {
            return self.drop_message_of(uct, id);
        }
        let Some(request) = self.requests.live(id) else { return Requeued::No };
        let mut data = std::mem::replace(&mut request.data, Data::empty());
        let block = match self.read_back(&mut data, kept, filled.min(kept)) {
            Ok(block) => block,
            Err(error) => return self.requeue_as_truncated(uct, id, &error),
        };
        self.redirect_uct_ops(uct, id, &block);
        let descriptor = RecvDescriptor::restored(endpoint, receipt, word, kept, len - kept);
        let (message, room) = self.add_unfilled(descriptor, id, block);
        let Some(request) = self.requests.live(id) else { return Requeued::No };
        // The buffer's registration goes back with the buffer.
        (request.data, request.extra) = (room, None);
        if let CompletionTarget::Watched(token) =
            std::mem::replace(&mut request.target, CompletionTarget::Fills(message))
        {
            self.events.push_back(Event::Completed { request: id, token });
        }
        self.reinsert(uct, message);
        Requeued::Now
    }

    /// Has the transports store the rest of the fragments that they are streaming in `block`.
    fn redirect_uct_ops(&mut self, uct: &mut Uct, id: RequestId, block: &Block) {
        let its_own = |index| self.uct_ops.at(index).filter(|(_, uct_op)| uct_op.request == id);
        for (token, uct_op) in self.uct_ops_by_request.collect(id.index(), its_own) {
            if let Purpose::Receive { end } = uct_op.purpose {
                // SAFETY: `on_data` checked that the fragment ends within the request's buffer,
                // which is as long as the block. The block stays until the request, and its uct
                // operation, has ended.
                unsafe {
                    let room = SpanMut::from_raw_parts(block.as_ptr(), end, MemoryKind::Host);
                    uct.redirect_payload(uct_op.lane, token.to_bits(), room);
                }
            }
        }
    }

    /// Hands a read of the sender's memory to a new filler. Reads that an adapter has begun cannot be
    /// redirected, so the old request lets them finish, or recalls those that wait for the sender.
    fn restart_fetch(&mut self, uct: &mut Uct, id: RequestId) -> Requeued {
        let Some(request) = self.requests.live(id) else { return Requeued::No };
        let (receipt, word, len) = (request.receipt, request.word, request.len);
        let (endpoint, sender, stage) = (request.endpoint, request.peer, request.stage);
        let extra = request.extra();
        let offset = extra.extents.list.first().map(|extent| extent.offset);
        // An export of device memory is dropped, since no device could copy into the store.
        let source = extra.key.clone().zip(offset).map(|(key, offset)| Source::Region(key, offset));
        let block = match self.store.pool.take(len) {
            Ok(block) => block,
            Err(error) => return self.requeue_as_truncated(uct, id, &error),
        };
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.dequeue(id, stage, Role::Recv);
        }
        if let Some(request) = self.requests.live(id) {
            (request.receipt, request.error) = (Receipt::NONE, Some(Status::Canceled.into()));
        }
        let descriptor = RecvDescriptor::restored(endpoint, receipt, word, len, 0);
        let (message, filler) = self.add_filler(descriptor, block);
        let its_own = |index| self.uct_ops.at(index).filter(|(_, uct_op)| uct_op.request == id);
        for (token, uct_op) in self.uct_ops_by_request.collect(id.index(), its_own) {
            uct.recall(uct_op.lane, token.to_bits());
        }
        self.finish(id);
        self.reinsert(uct, message);
        self.begin_rendezvous(uct, filler, sender, source);
        if self.requests.take(id).is_some() { Requeued::Now } else { Requeued::Draining }
    }

    fn add_filler(&mut self, descriptor: RecvDescriptor, block: Block) -> (MessageId, RequestId) {
        let (endpoint, word, len) =
            (descriptor.endpoint, descriptor.word, descriptor.len + descriptor.truncated_len);
        let request = Request::new(endpoint, Role::Recv, Stage::Assembling, Data::empty());
        let filler = self.add_request(Request { word, len, ..request });
        let (message, room) = self.add_unfilled(descriptor, filler, block);
        if let Some(request) = self.requests.live(filler) {
            (request.data, request.target) = (room, CompletionTarget::Fills(message));
        }
        (message, filler)
    }

    /// Takes the data of an RTS that no receive has matched into the store.
    pub(crate) fn fetch_unmatched_rndv(
        &mut self,
        uct: &mut Uct,
        rts: MessageId,
        block: Block,
        (sender, source): (u64, Option<Source>),
    ) {
        let Some(descriptor) = self.store.messages.get_mut(rts.0) else { return };
        let is_active = descriptor.class == Class::Active;
        let receipt = if is_active { Receipt::active(rts) } else { descriptor.receipt };
        let copy = RecvDescriptor::restored(
            descriptor.endpoint,
            receipt,
            descriptor.tag(),
            descriptor.len,
            0,
        );
        descriptor.data_state = DataState::Requested;
        let (message, filler) = self.add_filler(copy, block);
        if !is_active {
            self.unexpected.remove(rts.0);
            self.free_message(rts);
        }
        self.reinsert(uct, message);
        self.begin_rendezvous(uct, filler, sender, source);
    }

    fn drop_message_of(&mut self, uct: &mut Uct, id: RequestId) -> Requeued {
        self.terminate(uct, id, Status::Canceled.into());
        self.requests.take(id);
        Requeued::Now
    }

    /// Leaves a record with no bytes, so that the next receive fails instead of missing the message.
    #[cold]
    fn requeue_as_truncated(&mut self, uct: &mut Uct, id: RequestId, error: &Error) -> Requeued {
        log_loss(error);
        let Some(&Request { endpoint, receipt, word, len, .. }) = self.requests.get(id) else {
            return Requeued::No;
        };
        let message =
            self.add_restored(RecvDescriptor::restored(endpoint, receipt, word, 0, len), None);
        self.drop_message_of(uct, id);
        self.reinsert(uct, message);
        Requeued::Now
    }

    /// Gives a message to the oldest receive that accepts it, or else its old place in the queue.
    fn reinsert(&mut self, uct: &mut Uct, message: MessageId) {
        self.spread_device_failure();
        let Some(descriptor) = self.store.messages.get(message.0) else { return };
        let (endpoint, receipt, tag) = (descriptor.endpoint, descriptor.receipt, descriptor.word);
        self.activity = true;
        if self.owner_of(receipt).is_none() {
            return self.free_message(message);
        }
        if receipt.kind() == ACTIVE {
            let parent = self.store.messages.get_mut(MessageId::from_bits(receipt.source).0);
            return parent.into_iter().for_each(|parent| parent.copy = message);
        }
        match self.take_receive(tag, endpoint) {
            Some(id) => {
                self.bind_to_descriptor(uct, id, message);
                self.free_unless_awaited(message);
            }
            None => self.unexpected.insert(message.0, tag, endpoint.to_bits(), receipt.order()),
        }
    }

    /// A filler has ended: its message is whole, or will never be.
    pub(crate) fn on_filled(
        &mut self,
        filler: RequestId,
        message: MessageId,
        error: Option<Error>,
    ) {
        let error = error.filter(|error| error.status() != Status::MessageTruncated);
        let Some(descriptor) = self.store.take_filled(filler, message) else { return };
        let receiver = descriptor.receiver;
        match error {
            None if receiver == RequestId::NONE => return,
            None => self.complete_from_descriptor(message),
            Some(error) => self.fail_receiver(receiver, error),
        }
        self.unexpected.remove(message.0);
        self.free_message(message);
    }
}

/// The next receive reports the loss, as a truncation. This says why.
fn log_loss(error: &Error) {
    rucx_ucs::log!(warn, %error, "cannot keep the message of a cancelled receive");
}
