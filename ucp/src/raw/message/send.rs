//! Sending tagged and active messages.
//!
//! A small message leaves within the call, with no request. Anything else joins the endpoint's queue
//! and leaves in order: whole, as fragments, or as an offer that the receiver pulls.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Handoff, Span};
use zerocopy::{IntoBytes, transmute};

use super::data::unbound;
use super::endpoint::Route;
use super::pump::{Step, blocked};
use super::request::{Request, Role, Stage};
use super::{
    ActiveHeader, Core, Data, EndpointId, LaneId, MAX_HEADER, Net, Posted, RequestId, SendMode,
    State, wire,
};

impl Core {
    /// Sends a tagged message. Once it has completed, the message arrives with no further call.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn tag_send(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        data: Data,
        mode: SendMode,
    ) -> Result<Posted> {
        self.send(endpoint, Role::TagSend(mode), (wire::TAG, tag), &[], data)
    }

    /// Sends an active message, which the peer gets as an [`Event::Message`](super::Event::Message).
    ///
    /// # Safety
    ///
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn am_send(
        &mut self,
        endpoint: EndpointId,
        header: ActiveHeader<'_>,
        data: Data,
        mode: SendMode,
    ) -> Result<Posted> {
        let len = header.bytes.len();
        if len > MAX_HEADER {
            return Err(header_too_long(len));
        }
        let word = transmute!(wire::ActiveWord {
            id: header.id,
            flags: header.flags,
            header_len: len as u32
        });
        let mode = if mode == SendMode::Synchronous { SendMode::Rendezvous } else { mode };
        self.send(endpoint, Role::ActiveSend(mode), (wire::ACTIVE, word), header.bytes, data)
    }

    /// What is not inlined here returns a scalar, so that the outcome stays in registers.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        endpoint: EndpointId,
        role: Role,
        (kind, word): (u8, u64),
        header: &[u8],
        data: Data,
    ) -> Result<Posted> {
        let may_go_whole = match role {
            Role::TagSend(mode) | Role::ActiveSend(mode) => {
                matches!(mode, SendMode::Auto | SendMode::Eager)
            }
            _ => true,
        };
        let data = match data.into_host() {
            Ok(bytes) => {
                let sent = match header {
                    _ if !may_go_whole => None,
                    [] if self.try_send(endpoint, kind, word, bytes) => Some(RequestId::NONE),
                    _ => self.send_whole(endpoint, kind, word, header, bytes),
                };
                match sent {
                    Some(id) => return Ok(Posted::of(id)),
                    None => Data::contiguous(bytes),
                }
            }
            Err(data) => data,
        };
        let id = self.enqueue(endpoint, role, word, header, data)?;
        Ok(self.posted(id))
    }

    /// Sends a message as one fragment, unless anything at all is in the way. The request is `NONE`
    /// if the message has been handed off.
    #[inline(never)]
    fn send_whole(
        &mut self,
        id: EndpointId,
        kind: u8,
        word: u64,
        header: &[u8],
        data: Span<'_>,
    ) -> Option<RequestId> {
        let (endpoint, len) = (self.state.endpoints.get_mut(id.0)?, header.len() + data.len());
        let Route { lane, .. } =
            *endpoint.clear_route(len).filter(|route| len < route.whole_below)?;
        let pieces = [header.into(), data];
        let handoff =
            self.net.am_bcopy(lane, kind, word, &pieces[usize::from(header.is_empty())..]).ok()?;
        endpoint.count_sent(len, data.len());
        Some(self.state.await_handoff(id, lane, handoff))
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        endpoint: EndpointId,
        role: Role,
        word: u64,
        header: &[u8],
        data: Data,
    ) -> Result<RequestId> {
        let state = &mut self.state;
        state.check_queueing()?;
        state.endpoint_with_room(endpoint)?;
        let mut request = Request { word, ..Request::new(endpoint, role, Stage::Queued, data) };
        if !header.is_empty() {
            request.extra.insert(state.requests.new_extra()).header.extend_from_slice(header);
        }
        let id = state.add_request(request);
        let owner = state.open_endpoint(endpoint)?;
        owner.last_serial += 1;
        owner.messages.push_back((owner.last_serial, id));
        if owner.messages.len() == 1 {
            state.pump(&mut self.net, endpoint);
        }
        Ok(id)
    }
}

#[cold]
fn header_too_long(len: usize) -> Error {
    Error::new(
        Status::InvalidParam,
        format!("a header of {len} bytes is too long: the limit is {MAX_HEADER}"),
    )
}

impl State {
    /// The request for a message that a transport has copied: `NONE`, unless it is still queued there.
    pub(super) fn await_handoff(
        &mut self,
        endpoint: EndpointId,
        lane: LaneId,
        handoff: Handoff,
    ) -> RequestId {
        if handoff == Handoff::Done {
            return RequestId::NONE;
        }
        let id = self.add_request(Request::new(
            endpoint,
            Role::StreamSend,
            Stage::Finishing,
            Data::empty(),
        ));
        self.note_handoff(lane, Handoff::Queued, id);
        id
    }

    #[inline]
    pub(super) fn step_message(&mut self, net: &mut Net, endpoint: EndpointId) -> Option<Step> {
        let (_, id) = *self.endpoints.get(endpoint.0)?.messages.front()?;
        let sent = match self.requests.live(id)?.role {
            Role::StreamSend => self.send_stream_fragment(net, endpoint, id),
            Role::Parent => self.lower_barrier(endpoint, id),
            _ => self.send_fragment(net, endpoint, id),
        };
        Some((id, sent))
    }

    /// Sends the next fragment of a message. Its bytes are its header and then, unless it is an
    /// offer, its data; `moved` and `end` count both.
    fn send_fragment(&mut self, net: &mut Net, endpoint: EndpointId, id: RequestId) -> Result<()> {
        let (Some(owner), Some(request)) = (self.endpoints.get(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        let (route, len, is_first) =
            (owner.route.ok_or_else(blocked)?, request.data.len(), request.stage == Stage::Queued);
        let (mode, whole, started) = match request.role {
            Role::ActiveSend(mode) => (mode, wire::ACTIVE, wire::ACTIVE_START),
            Role::TagSend(mode) => (mode, wire::TAG, wire::TAG_START),
            role => unreachable!("{role:?} is no message"),
        };
        if is_first && !owner.allowance.can_send() {
            return Err(blocked());
        }
        let (mut start, mut key) = (wire::Start { len, ..Default::default() }, Vec::new());
        if is_first {
            let is_large = len >= self.transports[route.transport].rendezvous_from
                || !owner.allowance.allows_eager(len);
            let source = if mode == SendMode::Eager {
                None
            } else {
                self.direct_source(route.transport, id)
            };
            let is_offer = mode == SendMode::Rendezvous
                || mode != SendMode::Eager && (is_large || source.is_some());
            start.sender = if is_offer || mode == SendMode::Synchronous { id.to_bits() } else { 0 };
            start.is_offer = is_offer.into();
            if let Some((source, offset)) = source {
                key = source.to_bytes();
                (start.offset, start.key_len) = (offset, key.len() as u32);
            }
        }

        let Some(request) = self.requests.live(id) else { return Ok(()) };
        let header = request.extra.as_ref().map_or(&[][..], |extra| &extra.header);
        if is_first {
            request.end = header.len() + if start.is_offer == 0 { len } else { 0 };
        }
        let room = self.transports[route.transport].fragment.saturating_sub(key.len());
        let header_part =
            &header[header.len().min(request.moved)..header.len().min(request.moved + room)];
        let rest = request.moved.saturating_sub(header.len())..request.end - header.len();
        self.mover.spans.clear();
        let prefixes = [start.as_bytes(), &key, header_part];
        // SAFETY: all three stay unchanged until `transmit` below has copied them.
        self.mover.spans.extend(prefixes.map(|bytes| unsafe { unbound(bytes.into()) }));
        let sent = header_part.len()
            + request.data.read(&mut self.mover, id.to_bits(), rest, room - header_part.len())?;
        let (word, end, is_last) = (request.word, request.end, request.moved + sent == request.end);
        match (is_first, is_last && start.sender == 0) {
            (true, false) => self.transmit(net, route.lane, (started, word), 0, id),
            (true, true) => self.transmit(net, route.lane, (whole, word), 2, id),
            (false, _) => self.transmit(net, route.lane, (wire::MORE, 0), 2, id),
        }?;

        let (Some(owner), Some(request)) =
            (self.endpoints.get_mut(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        if is_first {
            owner.count_sent(end, len);
            owner.counters.rendezvous_sent += u64::from(start.is_offer);
            request.is_offer = start.is_offer != 0;
            request.awaited = (start.sender != 0 && !request.is_offer).into();
        }
        (request.stage, request.moved) = (Stage::Sending, request.moved + sent);
        if is_last {
            owner.messages.pop_front();
            if request.is_offer {
                request.stage = Stage::Offered;
                self.consider_striping(net, endpoint, len);
            } else {
                self.finish(id);
            }
        }
        Ok(())
    }
}
