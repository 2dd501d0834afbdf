//! Posting tagged receives, and matching a message that has arrived whole.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rucx_ucs::{Result, Status};
use rucx_uct::{Core as Uct, HostSpan, Span};

use super::posted::{PostedReceive, identify};
use super::selector::Selector;
use crate::buffer::data::{Data, room_in, writable};
use crate::descriptor::record::{Arrival, Class};
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::info::TagInfo;
use crate::request::completion::{Completion, CompletionPtr};
use crate::request::outcome::Posted;
use crate::request::receipt::Receipt;
use crate::request::record::{CompletionTarget, Request, Role, Stage};
use crate::worker::state::{Core, State};

impl Core {
    /// Receives the oldest tagged message that `selector` accepts. The outcome has its tag and length.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn tag_recv(&mut self, selector: Selector, data: Data) -> Result<Posted> {
        match self.find_message(selector) {
            // SAFETY: passed on to the caller.
            Some(message) => unsafe { self.recv_message(message, data) },
            None => self.add_receive(selector, data).map(Posted::Pending),
        }
    }

    /// The first half of [`tag_recv`](Self::tag_recv): the message that it would get now.
    #[inline(always)]
    pub fn find_message(&self, selector: Selector) -> Option<MessageId> {
        self.state.unexpected.find(selector.pattern()).map(MessageId)
    }

    /// Whether any tagged message waits for its receive.
    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        !self.state.unexpected.is_empty()
    }

    /// Whether [`post_recv_into`](Self::post_recv_into) may be called. If not, use
    /// [`tag_recv`](Self::tag_recv), which makes room.
    #[inline(always)]
    pub fn has_room_for_recv(&self) -> bool {
        !self.state.expected.is_full() && !self.state.refuses_to_queue
    }

    /// The second half of [`tag_recv`](Self::tag_recv), for a receive from anyone for which
    /// [`find_message`](Self::find_message) has found none. It allocates nothing. The outcome goes
    /// into `record`, as with [`complete_into`](Self::complete_into).
    ///
    /// # Panics
    ///
    /// Unless the core [has room](Self::has_room_for_recv).
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety), and `complete_into`.
    #[inline(always)]
    pub unsafe fn post_recv_into(
        &mut self,
        (tag, mask): (u64, u64),
        buffer: HostSpan<'static>,
        record: NonNull<Completion>,
    ) {
        // SAFETY: passed on to the caller. A receive completes once.
        let record = unsafe { CompletionPtr::new(record) };
        let (receive, pattern) =
            (PostedReceive::Record(record, buffer), Selector::masked(tag, mask).pattern());
        self.state.expected.post_within_capacity(receive, pattern);
        record.set_request(RequestId::NONE);
    }

    /// As [`cancel_receive`](Self::cancel_receive), for the operation whose outcome goes into `record`.
    ///
    /// # Safety
    ///
    /// The record must have been lent to this core, and must not have come out yet.
    pub unsafe fn cancel_recorded_receive(&mut self, record: NonNull<Completion>) {
        // SAFETY: passed on to the caller. Both ways of lending a record set its request.
        let (record, id) = unsafe {
            let record = CompletionPtr::new(record);
            (record, record.request())
        };
        if id == RequestId::NONE {
            let State { expected, requests, .. } = &mut self.state;
            let wanted = PostedReceive::Record(record, HostSpan::default());
            if expected.remove(wanted, identify(requests)).is_some() {
                self.state.completed.push(record, 0, 0, Some(Status::Canceled.into()));
                self.state.activity = true;
            }
            return;
        }
        self.cancel_receive(id);
    }

    #[inline(always)]
    fn add_receive(&mut self, selector: Selector, data: Data) -> Result<RequestId> {
        // Only the error path drops `data`, and it drops a copy, so `data` can stay in registers.
        let (source, data) = (selector.source, ManuallyDrop::new(data));
        if let Err(error) =
            self.state.check_source(selector).and_then(|()| self.state.check_queueing())
        {
            drop(ManuallyDrop::into_inner(data));
            return Err(error);
        }
        let id = self.state.add_request_with(
            source,
            #[inline(always)]
            move || Request::new(source, Role::Recv, Stage::Posted, ManuallyDrop::into_inner(data)),
        );
        self.state.expected.post(id.0.into(), selector.pattern());
        Ok(id)
    }

    /// The message that a receive would get now. Fails if the selector is tied to a peer that has gone.
    pub fn probe(&self, selector: Selector) -> Result<Option<(MessageId, TagInfo)>> {
        let found = self.state.unexpected.find(selector.pattern());
        match found.and_then(|id| Some((id, self.state.store.messages.get(id)?))) {
            Some((id, descriptor)) => Ok(Some((
                MessageId(id),
                TagInfo { tag: descriptor.word, len: descriptor.len + descriptor.truncated_len },
            ))),
            None => self.state.check_source(selector).map(|()| None),
        }
    }

    /// As [`probe`](Self::probe), and sets the message aside to be received or released by its id.
    pub fn claim(&mut self, selector: Selector) -> Result<Option<(MessageId, TagInfo)>> {
        Ok(self.probe(selector)?.inspect(|(id, _)| _ = self.state.unexpected.remove(id.0)))
    }
}

/// # Safety
///
/// `room` must be host memory for all of `payload`, and lent for writing.
#[inline(always)]
unsafe fn copy(payload: Span<'_>, room: Span<'_>) {
    // SAFETY: passed on to the caller.
    let is_copied = unsafe { writable(room) }.try_copy_from(payload);
    debug_assert!(is_copied);
}

impl State {
    #[inline(always)]
    pub(super) fn check_source(&self, selector: Selector) -> Result<()> {
        if selector.source == EndpointId::NONE {
            Ok(())
        } else {
            self.endpoint(selector.source)?.check_receiving()
        }
    }

    /// Handles the tagged message that is being delivered, which is whole and has been charged.
    /// Every call on its way is a tail call, so that it saves no registers.
    #[inline(never)]
    pub(crate) fn on_tag(&mut self, uct: &mut Uct, endpoint: EndpointId, is_dialled: bool) {
        match self.expected.take_oldest(uct.envelope().header, endpoint.to_bits()) {
            Some(receive) => self.fill_receive(uct, endpoint, is_dialled, receive),
            None if self.expected.is_empty() => self.keep_tag(uct, endpoint, is_dialled),
            None => self.match_later(uct, endpoint, is_dialled),
        }
    }

    #[inline(never)]
    fn match_later(&mut self, uct: &mut Uct, endpoint: EndpointId, is_dialled: bool) {
        match self.expected.take(
            uct.envelope().header,
            endpoint.to_bits(),
            identify(&mut self.requests),
        ) {
            Some(receive) => self.fill_receive(uct, endpoint, is_dialled, receive),
            None => self.keep_tag(uct, endpoint, is_dialled),
        }
    }

    /// Removes the oldest receive that accepts a message.
    pub(crate) fn take_receive(&mut self, tag: u64, source: EndpointId) -> Option<RequestId> {
        let receive = self.expected.take(tag, source.to_bits(), identify(&mut self.requests))?;
        Some(receive.into_request(&mut self.requests))
    }

    /// Gives the message that is being delivered to the receive that it has matched.
    #[inline(always)]
    fn fill_receive(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        is_dialled: bool,
        receive: PostedReceive,
    ) {
        self.pause_if_none_posted(uct);
        match receive {
            PostedReceive::Request(id) => self.fill_request(uct, endpoint, is_dialled, id),
            PostedReceive::Record(record, buffer) => {
                let (tag, payload) = (uct.envelope().header, uct.payload());
                let Some(room) = room_in(buffer.span(), 0, payload.len()) else {
                    return self.unpack_into_record(uct, record, buffer);
                };
                self.completed.push(record, tag, payload.len(), None);
                // SAFETY: it is a receive's buffer, and the caller has yet to learn of its end.
                unsafe { copy(payload, room) };
            }
        }
    }

    #[inline(never)]
    fn fill_request(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        is_dialled: bool,
        id: RequestId,
    ) {
        let Some(request) = self.requests.get_mut(id) else { return };
        let (tag, payload) = (uct.envelope().header, uct.payload());
        let receipt = Receipt::tagged(endpoint, is_dialled, &mut self.arrivals);
        (request.word, request.len, request.receipt) = (tag, payload.len(), receipt);
        let room = request.data.room_for(0, payload.len());
        let (Some(room), CompletionTarget::Kept, EndpointId::NONE) =
            (room, request.target, request.endpoint)
        else {
            return self.unpack_tag(uct, id);
        };
        request.stage = Stage::Done;
        // SAFETY: as in `fill_receive`.
        unsafe { copy(payload, room) };
    }

    #[cold]
    #[inline(never)]
    fn unpack_into_record(
        &mut self,
        uct: &mut Uct,
        record: CompletionPtr,
        buffer: HostSpan<'static>,
    ) {
        let id = PostedReceive::Record(record, buffer).into_request(&mut self.requests);
        // A record has no receipt, so it does not matter where the message came from.
        self.fill_request(uct, EndpointId::NONE, false, id);
    }

    /// Fills a receive that needs more than one copy, or whose completion has more to do.
    #[inline(never)]
    fn unpack_tag(&mut self, uct: &Uct, id: RequestId) {
        let Some(request) = self.requests.live(id) else { return };
        // SAFETY: `on_tag` took the request from the matcher, which holds only receives.
        match unsafe { request.data.write(&mut self.scratch, 0, uct.payload()) } {
            Ok(()) => self.complete(id),
            Err(error) => self.fail_receiver(id, error),
        }
    }

    /// Once no receive is posted, further messages stay in their ring, which saves a copy into the store.
    #[inline(always)]
    pub(crate) fn pause_if_none_posted(&self, uct: &mut Uct) {
        if self.expected.is_empty() {
            uct.pause();
        }
    }

    /// Stores the tagged message that is being delivered.
    #[inline(never)]
    fn keep_tag(&mut self, uct: &mut Uct, endpoint: EndpointId, is_dialled: bool) {
        let tag = uct.envelope().header;
        let (payload, receipt) =
            (uct.payload(), Receipt::tagged(endpoint, is_dialled, &mut self.arrivals));
        match self.add_descriptor(Arrival::whole(endpoint, Class::Tagged, tag, payload.len())) {
            Ok((id, descriptor)) => {
                descriptor.receipt = receipt;
                assert!(descriptor.data().try_copy_from(payload), "the room was made for it");
                self.unexpected.push(id.0, tag, endpoint.to_bits(), receipt.order());
            }
            Err(error) => self.end_endpoint(uct, endpoint, error),
        }
    }
}
