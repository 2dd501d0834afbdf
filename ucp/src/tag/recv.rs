//! Posting tagged receives, and matching a message that has arrived whole.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, Span};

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
            None => self.add_receive(selector, data, CompletionTarget::Kept).map(Posted::Pending),
        }
    }

    /// The first half of [`tag_recv`](Self::tag_recv): the message that it would get now.
    #[inline(always)]
    pub fn find_message(&self, selector: Selector) -> Option<MessageId> {
        self.state.unexpected.find(selector.pattern()).map(MessageId)
    }

    /// The second half of [`tag_recv`](Self::tag_recv), for a selector for which
    /// [`find_message`](Self::find_message) has found none. The outcome goes into `record`, as with
    /// [`complete_into`](Self::complete_into).
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety), and `complete_into`.
    #[inline(always)]
    pub unsafe fn post_recv_into(
        &mut self,
        selector: Selector,
        data: Data,
        record: NonNull<Completion>,
    ) -> Result<RequestId> {
        // SAFETY: passed on to the caller. A request completes once.
        let record = unsafe { CompletionPtr::new(record) };
        self.add_receive(selector, data, CompletionTarget::Recorded(record))
    }

    #[inline(always)]
    fn add_receive(
        &mut self,
        selector: Selector,
        data: Data,
        target: CompletionTarget,
    ) -> Result<RequestId> {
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
            move || Request {
                target,
                ..Request::new(source, Role::Recv, Stage::Posted, ManuallyDrop::into_inner(data))
            },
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
    #[inline(always)]
    pub(crate) fn on_tag(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        tag: u64,
        payload: Span<'_>,
    ) {
        let len = payload.len();
        let Some(receipt) = self.charge(uct, endpoint, (len, len), |it, arrivals| {
            Receipt::tagged(endpoint, it.pairing.is_dialled(), arrivals)
        }) else {
            return;
        };
        let Some(id) = self.expected.take(tag, endpoint.to_bits()).map(RequestId) else {
            return self.keep_tag(uct, endpoint, tag, receipt);
        };
        self.pause_if_none_posted(uct);
        let Some(request) = self.requests.get_mut(id) else { return };
        (request.word, request.len, request.receipt) = (tag, len, receipt);
        // SAFETY: the matcher holds only receives that have not completed.
        if !unsafe { request.data.try_write(0, payload) } {
            return self.unpack_tag(uct, id);
        }
        request.stage = Stage::Done;
        let (tied_to, target) = (request.endpoint, request.target);
        self.report(id, tied_to, target, Some((tag, len)));
    }

    /// Gives the message that is being delivered to a receive that needs more than one copy.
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
    fn keep_tag(&mut self, uct: &mut Uct, endpoint: EndpointId, tag: u64, receipt: Receipt) {
        let payload = uct.payload();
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
