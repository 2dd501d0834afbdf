//! The sender's side of a rendezvous: what the RTS lets the receiver read, and answering the RTR.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::{Access, Capabilities, Core as Uct, EndpointId as LaneId, MemoryKind, Posted, Span};
use zerocopy::IntoBytes;

use super::source::Source;
use crate::buffer::data::unbound;
use crate::endpoint::control::Control;
use crate::endpoint::route::Route;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Purpose, Stage, UctOp};
use crate::rma::registration::ONE_SHOT_REGISTER_FROM;
use crate::wire;
use crate::worker::state::State;

/// The most data in one streamed message. Abandoning a send may have to copy the rest of one such
/// message.
const ZCOPY_FRAGMENT: usize = 1 << 20;
/// Below this, a copy costs less than waiting for a completion.
const ZCOPY_FROM: usize = 16 << 10;
const ZCOPIES_IN_FLIGHT: u32 = 4;
impl State {
    /// How the receiver could read a send's data itself.
    pub(crate) fn direct_source(
        &mut self,
        uct: &mut Uct,
        (endpoint, route): (EndpointId, Route),
        id: RequestId,
    ) -> Result<Option<Source>> {
        let transport = &self.transports[route.transport];
        let has_windows = transport.has(Capabilities::WINDOWS);
        let span = self.requests.live(id).and_then(|request| request.data.as_contiguous());
        let Some(span) = span.filter(|span| span.len() >= transport.direct_from) else {
            return Ok(None);
        };
        if span.kind() != MemoryKind::Host
            && self.allows_ipc(uct, endpoint)
            && let Ok(export) = self.export(span)
        {
            return Ok(Some(Source::Device(export, span.as_ptr().addr() as u64)));
        }
        if has_windows && let Some(key) = self.window_key(uct, (endpoint, route), id, span)? {
            return Ok(Some(Source::Region(key, 0)));
        }
        Ok(self.region_source(uct, route, id, span))
    }

    /// The region of an allocation that the receiver may map, or else one for this send alone.
    fn region_source(
        &mut self,
        uct: &Uct,
        route: Route,
        id: RequestId,
        span: Span<'_>,
    ) -> Option<Source> {
        let transport = &self.transports[route.transport];
        if transport.has(Capabilities::RMA_NEEDS_MAPPING) {
            // The key opens the whole allocation, for writing too, so another user must not get it.
            uct.peer(route.lane).filter(|peer| peer.is_same_user)?;
            let (_, key, offset) = self.context.uct().find_allocation(span.as_ptr(), span.len())?;
            return Some(Source::Region(key, offset as u64));
        }
        match transport.has_adapter {
            true => span.len() >= ONE_SHOT_REGISTER_FROM,
            false => span.kind() == MemoryKind::Host,
        }
        .then_some(())?;
        let domain = transport.domain.clone();
        Some(Source::Region(self.register_buffer(&domain, id, Access::READ)?.key(), 0))
    }

    pub(crate) fn on_rtr(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        word: u64,
        rtr: wire::Rtr,
    ) -> Result<()> {
        let Some((id, request)) = self.requests.named_by(endpoint, word) else {
            if rtr.receiver != 0 {
                self.send_control(uct, endpoint, Control::reply(rtr.receiver, Status::Canceled, 0));
            }
            return Ok(());
        };
        if request.stage != Stage::AwaitingRtr || rtr.from > rtr.to || rtr.to > request.data.len() {
            return Err(wire::violation("an RTR that matches no RTS"));
        }
        self.traces.step(id, "RTR arrived");
        if request.holds > 0 {
            self.close_windows(uct, id);
        }
        let Some(request) = self.requests.live(id) else { return Ok(()) };
        (request.peer, request.moved, request.end) = (rtr.receiver, rtr.from, rtr.to);
        if rtr.from < rtr.to {
            (request.stage, request.may_stream) =
                (Stage::Pushing, rtr.in_place != 0 && request.data.is_in_place());
            self.endpoints.get_mut(endpoint.0).ok_or(Status::NotConnected)?.bulk.push_back(id);
            self.schedule(endpoint);
            return Ok(());
        }
        // From here on the send cannot be withdrawn, so the bytes that the receiver has read are valid.
        request.stage = Stage::Waiting;
        if rtr.receiver != 0 {
            self.send_control(
                uct,
                endpoint,
                Control::reply(rtr.receiver, Status::Ok, 0).holding(id),
            );
        }
        self.finish(id);
        Ok(())
    }

    /// Has `send` send the next fragment of the transfer at the head of the bulk queue.
    pub(crate) fn step_push(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        send: impl Fn(&mut Self, &mut Uct, LaneId, RequestId) -> Result<usize>,
    ) -> Result<()> {
        let Some(len) = self.requests.live(id).map(|request| request.end) else { return Ok(()) };
        let sent = self.send_bulk(endpoint, len, |state, lane| send(state, uct, lane, id))?;
        let (Some(request), Some(owner)) =
            (self.requests.live(id), self.endpoints.get_mut(endpoint.0))
        else {
            return Ok(());
        };
        request.moved += sent;
        if request.moved == request.end {
            owner.bulk.pop_front();
            self.finish(id);
        }
        Ok(())
    }

    pub(crate) fn push_fragment(
        &mut self,
        uct: &mut Uct,
        lane: LaneId,
        id: RequestId,
    ) -> Result<usize> {
        let (Some(request), Some(state)) = (self.requests.live(id), self.lanes.get(lane)) else {
            return Err(blocked());
        };
        let (transport, rest, receiver) =
            (&self.transports[state.transport], request.moved..request.end, request.peer);
        let (offset, limits, spans) =
            (rest.start, transport.attributes.am, &mut self.scratch.spans);
        spans.clear();
        if request.may_stream && transport.has(Capabilities::AM_STREAMED) {
            let most = rest.len().min(ZCOPY_FRAGMENT).min(limits.max_zcopy - size_of::<usize>());
            request.data.walk(offset..offset + most, |piece| {
                spans.push(piece);
                Ok(spans.len() < limits.max_iov)
            })?;
            let len = spans.iter().map(Span::len).sum();
            if len >= ZCOPY_FROM.max(limits.min_zcopy) {
                if state.zcopies >= ZCOPIES_IN_FLIGHT {
                    return Err(blocked());
                }
                transport.fetch_ahead(spans);
                let posted = self.post_uct_op(
                    UctOp { request: id, lane, purpose: Purpose::Send },
                    |state, token| {
                        // SAFETY: the uct operation holds the request, and ending that early
                        // cancels the token.
                        unsafe {
                            uct.am_zcopy(
                                lane,
                                wire::DATA,
                                receiver,
                                offset.as_bytes(),
                                &state.scratch.spans,
                                token,
                            )
                        }
                    },
                )?;
                self.lanes
                    .get_mut(lane)
                    .into_iter()
                    .for_each(|lane| lane.zcopies += u32::from(posted == Posted::InProgress));
                return Ok(len);
            }
            spans.clear();
        }
        // SAFETY: `offset` outlives `transmit` below, which copies it.
        spans.push(unsafe { unbound(offset.as_bytes().into()) });
        let most = transport.fragment_of(rest.end);
        let len = request.data.read(&mut self.scratch, id.to_bits(), rest, most)?;
        self.transmit(uct, lane, (wire::DATA, receiver), 0, id).map(|()| len)
    }
}
