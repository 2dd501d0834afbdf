//! Posting tagged receives, and matching a message that has arrived whole.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, HostSpan, Span};

use super::selector::Selector;
use crate::buffer::data::Data;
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
        let State { requests, expected, refuses_to_queue, .. } = &self.state;
        !requests.is_full() && !expected.is_full() && !refuses_to_queue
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
        buffer: Span<'_>,
        record: NonNull<Completion>,
    ) -> RequestId {
        // SAFETY: passed on to the caller. A request completes once.
        let target = CompletionTarget::Recorded(unsafe { CompletionPtr::new(record) });
        let id = self.state.requests.insert_within_capacity(
            #[inline(always)]
            || Request { target, ..posted_receive(EndpointId::NONE, Data::contiguous(buffer)) },
        );
        self.state.expected.post_within_capacity(id.0, Selector::masked(tag, mask).pattern());
        id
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
            move || posted_receive(source, ManuallyDrop::into_inner(data)),
        );
        self.state.expected.post(id.0, selector.pattern());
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

#[inline(always)]
fn posted_receive(source: EndpointId, data: Data) -> Request {
    Request::new(source, Role::Recv, Stage::Posted, data)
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

    /// A whole tagged message.
    #[inline(never)]
    pub(crate) fn on_tag(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        tag: u64,
        payload: HostSpan<'_>,
    ) {
        let (payload, len) = (payload.span(), payload.span().len());
        let Some(is_dialled) = self.charge(uct, endpoint, (len, len), |it| it.pairing.is_dialled())
        else {
            return;
        };
        let Some(id) = self.expected.take(tag, endpoint.to_bits()).map(RequestId) else {
            return self.keep_tag(uct, endpoint, tag, is_dialled);
        };
        self.pause_if_none_posted(uct);
        let Some(request) = self.requests.get_mut(id) else { return };
        // SAFETY: the matcher holds only receives that have not completed.
        let is_written = unsafe { request.data.try_write(0, payload) };
        let (tied_to, target) = (request.endpoint, request.target);
        // A record takes the outcome at once, and has no receipt.
        if !(is_written && matches!(target, CompletionTarget::Recorded(_))) {
            let receipt = Receipt::tagged(endpoint, is_dialled, &mut self.arrivals);
            (request.word, request.len, request.receipt) = (tag, len, receipt);
        }
        if !is_written {
            return self.unpack_tag(uct, id);
        }
        request.stage = Stage::Done;
        self.report(id, tied_to, target, Some((tag, len)));
    }

    /// Gives the message that is being delivered to a receive that needs more than one copy.
    #[cold]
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
    fn keep_tag(&mut self, uct: &mut Uct, endpoint: EndpointId, tag: u64, is_dialled: bool) {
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
