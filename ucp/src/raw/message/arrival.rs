//! Receiving tagged and active messages: where a message meets its receive, whichever comes first.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryKind, RemoteKey, Span, Uptake};
use zerocopy::transmute;

use super::data::writable;
use super::endpoint::{Endpoint, closed};
use super::held::{Class, Held, Presence, gone};
use super::pump::Control;
use super::request::{Request, Role, Stage};
use super::types::rebuilt;
use super::unmatched::Unmatched;
use super::{
    Core, Data, EndpointId, Event, MAX_HEADER, MessageId, Net, Outcome, Posted, Receipt, RequestId,
    State, wire,
};
use crate::{Selector, TagInfo, Truncated};

/// An active message this long ends the round, so that its handler finds it in the cache and the
/// next one takes the same memory.
const HANDLE_AT_ONCE_FROM: usize = 4096;
const MAX_KEY: usize = 1024;
/// No buffer is longer, and sums of such lengths cannot overflow.
const MAX_LEN: usize = 1 << 56;

/// A message whose fragments are arriving. A peer sends them one message at a time.
#[derive(Clone, Copy)]
pub(super) struct Assembly {
    destination: Destination,
    pub(super) filled: usize,
    len: usize,
}

impl Assembly {
    /// The held message that it goes to, if no receive has matched it.
    pub(super) fn held(&self) -> Option<MessageId> {
        match self.destination {
            Destination::Held(id) => Some(id),
            Destination::Receive(_) => None,
        }
    }
}

#[derive(Clone, Copy)]
enum Destination {
    Receive(RequestId),
    Held(MessageId),
}

impl Core {
    /// Receives the oldest tagged message that `selector` accepts. The outcome has its tag and length.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn tag_recv(&mut self, selector: Selector, data: Data) -> Result<Posted> {
        let data = match data.into_host() {
            Ok(buffer) => {
                // SAFETY: this is the destination that the caller has just lent.
                let room = unsafe { writable(buffer) };
                if let Some(TagInfo { tag: word, len }) = self.try_tag_recv(selector, room) {
                    let receipt = self.last_receipt();
                    return Ok(Posted::Done(Outcome { word, len, receipt, error: None }));
                }
                match self.state.try_post(selector, buffer) {
                    RequestId::NONE => Data::contiguous(buffer),
                    id => return Ok(Posted::Pending(id)),
                }
            }
            Err(data) => data,
        };
        // SAFETY: passed on to the caller.
        rebuilt(unsafe { self.match_or_post(selector, data) })
    }

    #[inline(never)]
    unsafe fn match_or_post(&mut self, selector: Selector, data: Data) -> Result<Posted> {
        if let Some(message) = self.state.unexpected.find(selector.pattern()) {
            // SAFETY: passed on to the caller.
            return unsafe { self.recv_message(MessageId(message), data) };
        }
        self.state.check_source(selector)?;
        self.state.check_queueing()?;
        let id =
            self.state.add_request(Request::new(selector.source, Role::Recv, Stage::Posted, data));
        self.state.expected.post(id.0, selector.pattern());
        Ok(Posted::Pending(id))
    }

    /// The message that a receive would get now. Fails if the selector is tied to a peer that has gone.
    pub fn probe(&self, selector: Selector) -> Result<Option<(MessageId, TagInfo)>> {
        let found = self.state.unexpected.find(selector.pattern());
        match found.and_then(|id| Some((id, self.state.store.messages.get(id)?))) {
            Some((id, held)) => {
                Ok(Some((MessageId(id), TagInfo { tag: held.word, len: held.len + held.cut })))
            }
            None => self.state.check_source(selector).map(|()| None),
        }
    }

    /// As [`probe`](Self::probe), and sets the message aside to be received or released by its id.
    pub fn claim(&mut self, selector: Selector) -> Result<Option<(MessageId, TagInfo)>> {
        Ok(self.probe(selector)?.inspect(|(id, _)| _ = self.state.unexpected.remove(id.0)))
    }

    /// Receives the data of a claimed or active message, and releases the message.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    pub unsafe fn recv_message(&mut self, id: MessageId, data: Data) -> Result<Posted> {
        if self.state.refuses_to_queue
            && self
                .state
                .store
                .messages
                .get(id.0)
                .is_some_and(|it| it.presence != Presence::Here || it.sender != 0)
        {
            return Err(Status::NoResource.into());
        }
        self.state.unexpected.remove(id.0);
        // SAFETY: passed on to the caller.
        let posted = unsafe { self.receive(id, data) };
        self.state.free_unless_awaited(id);
        posted
    }

    /// Receives the data of an active message, which stays until it is released.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    pub unsafe fn copy_message(&mut self, id: MessageId, data: Data) -> Result<Posted> {
        // SAFETY: passed on to the caller.
        unsafe { self.receive(id, data) }
    }

    #[inline(always)]
    unsafe fn receive(&mut self, id: MessageId, mut data: Data) -> Result<Posted> {
        let state = &mut self.state;
        let held = state.store.messages.get_mut(id.0).ok_or_else(gone)?;
        if held.presence != Presence::Here || held.sender != 0 || data.kind() != MemoryKind::Host {
            let request = state.receive_later(&mut self.net, id, data)?;
            return Ok(self.posted(request));
        }
        let (tag, len, capacity) = (held.tag(), held.len + held.cut, data.len().min(held.len));
        // SAFETY: this is the destination that the caller has just lent.
        let mut error = unsafe { data.write(&mut state.mover, 0, held.data().as_span()) }.err();
        let receipt = if error.is_none() { held.receipt } else { Receipt::NONE };
        if len > capacity {
            error = error.or(Some(Truncated { tag, len, capacity }.into()));
        }
        Ok(Posted::Done(Outcome { word: tag, len, receipt, error }))
    }
}

impl Endpoint {
    /// As [`State::charge`], unless that takes more than counting.
    #[inline(always)]
    pub(super) fn try_admit(&mut self, cost: usize, len: usize) -> bool {
        let is_admitted = self.assembly.is_none() && self.account.try_charge(cost);
        if is_admitted {
            self.counters.messages_received += 1;
            self.counters.bytes_received = self.counters.bytes_received.wrapping_add(len as u64);
        }
        is_admitted
    }
}

impl Held {
    #[inline(always)]
    pub(super) fn tag(&self) -> u64 {
        if self.class == Class::Tagged { self.word } else { 0 }
    }
}

impl State {
    #[inline(always)]
    fn check_source(&self, selector: Selector) -> Result<()> {
        if selector.source == EndpointId::NONE {
            Ok(())
        } else {
            self.endpoint(selector.source)?.check_receiving()
        }
    }

    /// Posts a receive into host memory, if no message is waiting. `NONE` if it has not.
    #[inline(always)]
    fn try_post(&mut self, selector: Selector, buffer: Span<'_>) -> RequestId {
        if !self.unexpected.is_empty()
            || self.refuses_to_queue
            || selector.source != EndpointId::NONE && !self.count_tied_receive(selector.source)
        {
            return RequestId::NONE;
        }
        let id = self.requests.insert_receive(selector.source, buffer);
        self.expected.post(id.0, selector.pattern());
        id
    }

    /// Counts a receive against its endpoint, if more messages can come on that.
    #[inline]
    fn count_tied_receive(&mut self, id: EndpointId) -> bool {
        let open =
            self.endpoints.get_mut(id.0).filter(|endpoint| endpoint.check_receiving().is_ok());
        open.map(|endpoint| endpoint.requests += 1).is_some()
    }

    /// Makes a request for a held message that needs more than a copy.
    #[inline(never)]
    fn receive_later(
        &mut self,
        net: &mut Net,
        message: MessageId,
        data: Data,
    ) -> Result<RequestId> {
        let held = self.store.messages.get_mut(message.0).ok_or_else(gone)?;
        if held.copy != MessageId::NONE {
            let copy = std::mem::take(&mut held.copy);
            let id = self.receive_later(net, copy, data);
            self.free_unless_awaited(copy);
            return id;
        }
        if held.presence == Presence::Pulled || held.receiver != RequestId::NONE {
            return Err(gone());
        }
        let endpoint = held.endpoint;
        if held.presence == Presence::Offered
            && let Err(error) = self
                .endpoints
                .get(endpoint.0)
                .map_or_else(|| Err(closed()), |owner| owner.error.clone().map_or(Ok(()), Err))
        {
            (held.presence, held.sender) = (Presence::Pulled, 0);
            return Err(error);
        }
        let id = self.add_request(Request::new(endpoint, Role::Recv, Stage::Assembling, data));
        self.bind_to_held(net, id, message);
        Ok(id)
    }

    /// Starts a receive on a held message that it has matched.
    pub(super) fn bind_to_held(&mut self, net: &mut Net, id: RequestId, message: MessageId) {
        let Some(held) = self.store.messages.get_mut(message.0) else { return };
        let (endpoint, tag, len, presence) =
            (held.endpoint, held.tag(), held.len + held.cut, held.presence);
        let (sender, source) = (std::mem::take(&mut held.sender), held.source.take());
        if presence == Presence::Offered {
            let is_active = held.class == Class::Active;
            let receipt = if is_active { Receipt::active(message) } else { held.receipt };
            held.presence = Presence::Pulled;
            self.attach(id, endpoint, tag, len, receipt);
            return self.begin_rendezvous(net, id, sender, source.map(|source| *source));
        }
        let receipt = held.receipt;
        held.receiver = id;
        self.attach(id, endpoint, tag, len, receipt);
        self.requests.live(id).into_iter().for_each(|request| request.peer = message.to_bits());
        self.acknowledge(net, endpoint, sender, id);
        if presence == Presence::Here {
            self.hand_over(message);
        }
    }

    /// Tells a synchronous sender that its message has matched.
    fn acknowledge(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        sender: u64,
        receiver: RequestId,
    ) {
        if sender != 0 {
            self.tell(net, endpoint, Control::reply(sender, Status::Ok, 0).holding(receiver));
        }
    }

    /// Copies a held message to the receive that waits for it.
    pub(super) fn hand_over(&mut self, message: MessageId) {
        let Some(held) = self.store.messages.get_mut(message.0) else { return };
        let id = std::mem::take(&mut held.receiver);
        let Some(request) = self.requests.live(id) else { return };
        // SAFETY: a held message's receiver is a receive, and this one has not completed.
        let written = unsafe { request.data.write(&mut self.mover, 0, held.data().as_span()) };
        if let Err(error) = written {
            return self.fail_receiver(id, error);
        }
        if held.cut > 0 {
            let capacity = held.len.min(request.data.len());
            request.error =
                Some(Truncated { tag: request.word, len: request.len, capacity }.into());
        }
        self.finish(id);
    }

    /// Fails a receive that waits for a held message, and so is in no queue and has no loan.
    pub(super) fn fail_receiver(&mut self, id: RequestId, error: Error) {
        if let Some(request) = self.requests.live(id) {
            (request.error, request.receipt) = (Some(error), Receipt::NONE);
            self.complete(id);
        }
    }

    /// Stores bytes in a request's buffer, unless it has been given up.
    ///
    /// # Safety
    ///
    /// The request must be a receive, a read or a get, whose buffer was lent for writing.
    #[inline(always)]
    pub(super) unsafe fn land(
        &mut self,
        net: &mut Net,
        id: RequestId,
        offset: usize,
        bytes: Span<'_>,
    ) {
        // SAFETY: the caller vouches for the role, and a live request has not completed.
        let written = self
            .requests
            .live(id)
            .map(|request| unsafe { request.data.write(&mut self.mover, offset, bytes) });
        if let Some(Err(error)) = written {
            self.terminate(net, id, error);
        }
    }

    /// Takes the common case in one go: the oldest receive wants the message, and has room for it.
    #[inline(always)]
    pub(super) fn on_expected_tag(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        payload: Span<'_>,
    ) -> Uptake {
        let len = payload.len();
        if let Some(id) = self.expected.oldest_accepting(tag, endpoint.to_bits()).map(RequestId)
            && let Some(request) = self.requests.get_mut(id)
            && let Some(buffer) = request.data.as_host()
            && len <= buffer.len()
            && let Some(owner) = self.endpoints.get_mut(endpoint.0)
            && owner.try_admit(len, len)
        {
            // SAFETY: the matcher holds only receives that have not completed.
            let copied = unsafe { writable(buffer) }.try_copy_from(payload);
            debug_assert!(copied);
            (request.stage, request.word, request.len) = (Stage::Done, tag, len);
            request.receipt = Receipt::tagged(endpoint, owner, &mut self.arrivals);
            let (tied_to, fate) = (request.endpoint, request.fate);
            self.expected.pop_oldest();
            self.report(id, tied_to, fate);
            return if self.expected.is_empty() { Uptake::Last } else { Uptake::Taken };
        }
        Uptake::Declined
    }

    /// Takes a whole active message in one go, unless anything is amiss with it.
    #[inline(never)]
    pub(super) fn on_whole_active(
        &mut self,
        endpoint: EndpointId,
        word: u64,
        payload: Span<'_>,
    ) -> Uptake {
        let wire::ActiveWord { id, header_len, .. } = transmute!(word);
        if header_len as usize <= MAX_HEADER
            && let Some(message) = self.try_hold_active(endpoint, word, header_len, payload)
        {
            self.events.push_back(Event::Message { id, message });
            return if payload.len() < HANDLE_AT_ONCE_FROM { Uptake::Taken } else { Uptake::Last };
        }
        Uptake::Declined
    }

    pub(super) fn on_tag(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        tag: u64,
        payload: Span<'_>,
    ) -> Result<()> {
        self.charge(net, endpoint, payload.len(), payload.len())?;
        let receipt = self.issue_receipt(endpoint);
        let Some(id) = self.expected.take(tag, endpoint.to_bits()).map(RequestId) else {
            return self.keep_tag(endpoint, tag, payload, receipt);
        };
        if let Some(request) = self.requests.live(id) {
            (request.stage, request.word, request.len) = (Stage::Assembling, tag, payload.len());
            request.receipt = receipt;
        }
        // SAFETY: the matcher holds only receives.
        unsafe { self.land(net, id, 0, payload) };
        self.complete(id);
        self.pause_if_sated(net);
        Ok(())
    }

    #[inline(always)]
    fn issue_receipt(&mut self, id: EndpointId) -> Receipt {
        let endpoint = self.endpoints.get(id.0);
        endpoint.map_or(Receipt::NONE, |endpoint| Receipt::tagged(id, endpoint, &mut self.arrivals))
    }

    /// Once no receive is left, further messages are better off in their ring than in the store.
    #[inline(always)]
    fn pause_if_sated(&self, net: &mut Net) {
        if self.expected.is_empty() {
            net.pause();
        }
    }

    #[inline]
    fn keep_tag(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        payload: Span<'_>,
        receipt: Receipt,
    ) -> Result<()> {
        let (id, held) = self.hold(Held::new(endpoint, Class::Tagged, tag, payload.len()))?;
        held.data().copy_from(payload)?;
        held.receipt = receipt;
        self.unexpected.push(id.0, tag, endpoint.to_bits(), receipt.order());
        Ok(())
    }

    pub(super) fn on_start(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        kind: u8,
        word: u64,
        payload: Span<'_>,
    ) -> Result<()> {
        let active: wire::ActiveWord = transmute!(word);
        let (class, header_len) = match kind {
            wire::TAG_START => (Class::Tagged, 0),
            _ => (Class::Active, active.header_len as usize),
        };
        let (start, mut bytes) = match kind {
            wire::ACTIVE => (
                wire::Start { len: payload.len().wrapping_sub(header_len), ..Default::default() },
                payload,
            ),
            _ => wire::split::<wire::Start>(payload)?,
        };
        let (is_offer, key_len) = (start.is_offer != 0, start.key_len as usize);
        if header_len > MAX_HEADER
            || start.len > MAX_LEN
            || key_len > MAX_KEY
            || is_offer && start.sender == 0
        {
            return Err(wire::violation("an impossible envelope"));
        }
        let mut source = None;
        if key_len > 0 {
            let key = &mut [0; MAX_KEY][..key_len];
            bytes = wire::split_into(bytes, key)?;
            source = Some((RemoteKey::from_bytes(key)?, start.offset));
        }
        let len = header_len + if is_offer { 0 } else { start.len };
        self.charge(net, endpoint, len, start.len)?;

        let (receipt, matched) = match class {
            Class::Tagged => {
                (self.issue_receipt(endpoint), self.expected.take(word, endpoint.to_bits()))
            }
            _ => (Receipt::NONE, None),
        };
        let destination = if let Some(id) = matched.map(RequestId) {
            self.attach(id, endpoint, word, start.len, receipt);
            if is_offer {
                self.begin_rendezvous(net, id, start.sender, source);
                return Ok(());
            }
            self.acknowledge(net, endpoint, start.sender, id);
            Destination::Receive(id)
        } else {
            let mut held = Held::new(endpoint, class, word, start.len);
            (held.header_len, held.sender, held.source) =
                (header_len as u32, start.sender, source.map(Box::new));
            held.receipt = receipt;
            held.presence = if is_offer { Presence::Offered } else { Presence::Arriving };
            let (id, _) = self.hold(held)?;
            if class == Class::Tagged {
                self.unexpected.push(id.0, word, endpoint.to_bits(), receipt.order());
            }
            Destination::Held(id)
        };
        self.assemble(net, endpoint, Assembly { destination, filled: 0, len }, bytes)
    }

    /// Binds a posted receive to the message that it has matched.
    fn attach(
        &mut self,
        id: RequestId,
        endpoint: EndpointId,
        tag: u64,
        len: usize,
        receipt: Receipt,
    ) {
        let Some(request) = self.requests.live(id) else { return };
        (request.stage, request.word, request.len) = (Stage::Assembling, tag, len);
        request.receipt = receipt;
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.requests += usize::from(request.endpoint == EndpointId::NONE);
            request.endpoint = endpoint;
            self.requests.list_under(endpoint, id);
        }
    }

    pub(super) fn on_more(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        bytes: Span<'_>,
    ) -> Result<()> {
        let assembly = self.endpoints.get(endpoint.0).and_then(|endpoint| endpoint.assembly);
        self.assemble(
            net,
            endpoint,
            assembly.ok_or_else(|| wire::violation("a fragment of no message"))?,
            bytes,
        )
    }

    fn assemble(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        assembly: Assembly,
        bytes: Span<'_>,
    ) -> Result<()> {
        let Assembly { destination, filled, len } = assembly;
        let slot = &mut self.endpoints.get_mut(endpoint.0).ok_or(Status::NotConnected)?.assembly;
        if bytes.len() > len - filled {
            *slot = Some(assembly);
            return Err(wire::violation("more bytes than it announced"));
        }
        let is_last = filled + bytes.len() == len;
        *slot = (!is_last).then_some(Assembly { filled: filled + bytes.len(), ..assembly });
        match destination {
            Destination::Receive(id) => {
                // SAFETY: `on_start` took the request from the matcher, which holds only receives.
                unsafe { self.land(net, id, filled, bytes) };
                if is_last {
                    self.finish(id);
                    self.pause_if_sated(net);
                }
            }
            Destination::Held(id) => {
                let Some(held) = self.store.messages.get_mut(id.0) else { return Ok(()) };
                held.fill(filled, bytes)?;
                if is_last && held.presence == Presence::Arriving {
                    held.presence = Presence::Here;
                }
                if is_last && held.class == Class::Active {
                    let word: wire::ActiveWord = transmute!(held.word);
                    self.events.push_back(Event::Message { id: word.id, message: id });
                    if len >= HANDLE_AT_ONCE_FROM {
                        net.pause();
                    }
                } else if is_last && held.receiver != RequestId::NONE {
                    self.hand_over(id);
                    self.free_message(id);
                }
                let owner = self.endpoints.get(endpoint.0);
                if is_last && owner.is_some_and(|owner| owner.unmatched != Unmatched::Keep) {
                    self.schedule(endpoint);
                }
            }
        }
        Ok(())
    }

    /// Drops the message that is arriving in fragments, and fails the receive that has matched it.
    pub(super) fn abort_assembly(&mut self, net: &mut Net, endpoint: EndpointId, error: &Error) {
        let Some(assembly) =
            self.endpoints.get_mut(endpoint.0).and_then(|endpoint| endpoint.assembly.take())
        else {
            return;
        };
        let receiver = match assembly.destination {
            Destination::Receive(id) => id,
            Destination::Held(id) => {
                let receiver =
                    self.store.messages.get(id.0).map_or(RequestId::NONE, |held| held.receiver);
                self.unexpected.remove(id.0);
                self.free_message(id);
                receiver
            }
        };
        self.terminate(net, receiver, error.clone());
    }
}
