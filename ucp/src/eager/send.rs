//! Sending tagged and active messages.
//!
//! A small message leaves within the call, with no request. Any other joins the endpoint's queue and
//! leaves in order: whole, in fragments, or as the RTS of a rendezvous.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId, Handoff, HostSpan, Span};
use zerocopy::IntoBytes;

use super::mode::SendMode;
use crate::buffer::data::{Data, unbound};
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::Posted;
use crate::request::record::{Request, Role, Stage};
use crate::trace::Envelope;
use crate::wire;
use crate::worker::state::{Core, State};

impl Core {
    /// Sends a message inline, or queues it. The calls that are not inlined return scalars, so the
    /// outcome stays in registers.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        endpoint: EndpointId,
        role: Role,
        (kind, word): (u8, u64),
        header: &[u8],
        data: Data,
    ) -> Result<Posted> {
        let data = match data.into_host() {
            Ok(bytes) => {
                match may_go_whole(role)
                    .then(
                        #[inline(always)]
                        || self.send_inline(endpoint, kind, word, header, bytes),
                    )
                    .flatten()
                {
                    Some(id) => return Ok(Posted::of(id)),
                    None => Data::contiguous(bytes),
                }
            }
            Err(data) => data,
        };
        let id = self.enqueue(endpoint, role, (kind, word), header, data)?;
        Ok(self.posted(id))
    }

    /// Sends a message as one fragment, unless it must queue. The request is `NONE` if the message has
    /// been handed off.
    #[inline(always)]
    pub(crate) fn send_inline(
        &mut self,
        id: EndpointId,
        kind: u8,
        word: u64,
        header: &[u8],
        data: Span<'_>,
    ) -> Option<RequestId> {
        let (endpoint, len) = (self.state.endpoints.get_mut(id.0)?, header.len() + data.len());
        let lane = endpoint.route.as_ref().filter(|route| len < route.inline_below)?.lane;
        debug_assert!(len < endpoint.inline_limit());
        let handoff = match header {
            [] => self.uct.try_am_bcopy(lane, kind, word, data),
            _ => send_with_header(&mut self.uct, lane, kind, word, header, data.as_host()?),
        }?;
        endpoint.count_sent(len, data.len());
        Some(self.state.await_handoff(id, lane, handoff))
    }

    /// [`send_inline`](Self::send_inline) on a traced endpoint, which has no inline limit otherwise.
    #[cold]
    fn send_inline_traced(
        &mut self,
        id: EndpointId,
        (kind, word): (u8, u64),
        header: &[u8],
        data: Span<'_>,
    ) -> Option<RequestId> {
        let endpoint = self.state.endpoints.get_mut(id.0)?;
        endpoint.route.as_mut()?.inline_below = endpoint.inline_limit();
        let request = self.send_inline(id, kind, word, header, data);
        let endpoint = self.state.endpoints.get_mut(id.0)?;
        endpoint.review_route();
        if kind != wire::STREAM {
            let (is_tagged, len) = (kind == wire::TAG, data.len());
            let envelope = Envelope { is_tagged, word, len, is_rndv: false };
            self.state.traces.sent(endpoint, request?, envelope);
        }
        request
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        endpoint: EndpointId,
        role: Role,
        (kind, word): (u8, u64),
        header: &[u8],
        data: Data,
    ) -> Result<RequestId> {
        let is_traced = self.state.endpoint(endpoint).is_ok_and(|it| it.is_traced);
        if is_traced
            && let Some(bytes) = data.as_host().filter(|_| may_go_whole(role))
            && let Some(id) = self.send_inline_traced(endpoint, (kind, word), header, bytes)
        {
            return Ok(id);
        }
        self.prepare_to_queue(endpoint)?;
        let (state, len) = (&mut self.state, data.len());
        state.endpoint_with_room(endpoint)?;
        let mut request = Request { word, ..Request::new(endpoint, role, Stage::Queued, data) };
        if !header.is_empty() {
            request.extra.insert(state.requests.new_extra()).header.extend_from_slice(header);
        }
        let id = state.add_request(request);
        if is_traced && kind != wire::STREAM {
            let is_tagged = kind == wire::TAG;
            state.traces.queued(id, Envelope { is_tagged, word, len, is_rndv: false });
        }
        let owner = state.open_endpoint(endpoint)?;
        owner.enqueue_message(id);
        if owner.messages.len() == 1 {
            state.send_pending(&mut self.uct, endpoint);
        }
        Ok(id)
    }
}

impl State {
    /// Sends the next fragment of a message. Its bytes are its header and then, unless it is an
    /// RTS, its data; `moved` and `end` count both.
    pub(crate) fn send_fragment(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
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
        if is_first && !owner.tx_credits.can_send() {
            return Err(blocked());
        }
        let (mut start, mut key) = (wire::Start { len, ..Default::default() }, Vec::new());
        if is_first {
            let is_large = len >= self.transports[route.transport].rendezvous_from
                || len >= owner.tx_credits.eager_below();
            let source = if mode == SendMode::Eager {
                None
            } else {
                self.direct_source(uct, (endpoint, route), id)?
            };
            let is_rndv = mode == SendMode::Rendezvous
                || mode != SendMode::Eager && (is_large || source.is_some());
            start.sender = if is_rndv || mode == SendMode::Synchronous { id.to_bits() } else { 0 };
            start.is_rndv = is_rndv.into();
            if let Some(source) = source {
                key = source.pack(&mut start);
            }
        }

        let Some(request) = self.requests.live(id) else { return Ok(()) };
        let header = request.extra.as_ref().map_or(&[][..], |extra| &extra.header);
        if is_first {
            request.end = header.len() + if start.is_rndv == 0 { len } else { 0 };
        }
        let room = self.transports[route.transport].fragment_of(len).saturating_sub(key.len());
        let header_part =
            &header[header.len().min(request.moved)..header.len().min(request.moved + room)];
        let rest = request.moved.saturating_sub(header.len())..request.end - header.len();
        self.scratch.spans.clear();
        let prefixes = [start.as_bytes(), &key, header_part];
        // SAFETY: all three stay unchanged until `transmit` below has copied them.
        self.scratch.spans.extend(prefixes.map(|bytes| unsafe { unbound(bytes.into()) }));
        let sent = header_part.len()
            + request.data.read(&mut self.scratch, id.to_bits(), rest, room - header_part.len())?;
        let (word, end, is_last) = (request.word, request.end, request.moved + sent == request.end);
        match (is_first, is_last && start.sender == 0) {
            (true, false) => self.transmit(uct, route.lane, (started, word), 0, id),
            (true, true) => self.transmit(uct, route.lane, (whole, word), 2, id),
            (false, _) => self.transmit(uct, route.lane, (wire::MORE, 0), 2, id),
        }?;

        let (Some(owner), Some(request)) =
            (self.endpoints.get_mut(endpoint.0), self.requests.live(id))
        else {
            return Ok(());
        };
        if is_first {
            owner.count_sent(end, len);
            owner.counters.rendezvous_sent += u64::from(start.is_rndv);
            request.is_rndv = start.is_rndv != 0;
            request.awaited = (start.sender != 0 && !request.is_rndv).into();
            if owner.is_traced {
                let (is_tagged, is_rndv) = (whole == wire::TAG, request.is_rndv);
                self.traces.sent(owner, id, Envelope { is_tagged, word, len, is_rndv });
            }
            if request.is_rndv {
                self.traces.begin_rendezvous(id, "sender", len);
            }
        }
        (request.stage, request.moved) = (Stage::Sending, request.moved + sent);
        if is_last {
            owner.messages.pop_front();
            if request.is_rndv {
                request.stage = Stage::AwaitingRtr;
                self.consider_striping(uct, endpoint, len);
            } else {
                self.finish(id);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn may_go_whole(role: Role) -> bool {
    match role {
        Role::TagSend(mode) | Role::ActiveSend(mode) => {
            matches!(mode, SendMode::Auto | SendMode::Eager)
        }
        _ => true,
    }
}

#[inline(never)]
fn send_with_header(
    uct: &mut Uct,
    lane: LaneId,
    kind: u8,
    word: u64,
    header: &[u8],
    data: HostSpan<'_>,
) -> Option<Handoff> {
    uct.am_bcopy(lane, kind, word, &[header.into(), data.span()]).ok()
}
