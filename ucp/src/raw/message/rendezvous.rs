//! Rendezvous: a large message is offered, and moves once a receive has matched it.
//!
//! The receiver first reads what it can straight from the sender's memory, and then pulls the rest.
//! The sender answers every pull, with data or with a reply. So a receive never succeeds without
//! the sender's word that it had not taken its buffer back in the meantime.

use rucx_ucs::{Result, Status};
use rucx_uct::{Access, Capabilities, Envelope, MemoryKind, Posted, RemoteKey, Span};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::data::{unbound, writable};
use super::held::Presence;
use super::pump::{Control, Step, blocked};
use super::request::{Loan, Purpose, Role, Stage};
use super::{EndpointId, Extent, LaneId, MessageId, Net, RequestId, State, wire};
use crate::matcher::Pattern;

/// The most data in one streamed message. Giving a send up may have to copy what is left of one.
const ZCOPY_FRAGMENT: usize = 1 << 20;
/// Below this, a copy costs less than waiting for a completion.
const ZCOPY_FROM: usize = 16 << 10;
const ZCOPIES_IN_FLIGHT: u32 = 4;

impl State {
    /// The key and offset with which the receiver could read a send's data itself.
    pub(super) fn direct_source(
        &mut self,
        transport: usize,
        id: RequestId,
    ) -> Option<(RemoteKey, u64)> {
        let transport = &self.transports[transport];
        let span = self
            .requests
            .live(id)?
            .data
            .as_host()
            .filter(|span| span.len() >= transport.direct_from)?;
        if transport.has(Capabilities::RMA_NEEDS_MAPPING) {
            let (_, key, offset) = self.context.uct().find_allocation(span.as_ptr(), span.len())?;
            return Some((key, offset as u64));
        }
        let domain = transport.domain.clone();
        Some((self.register_buffer(&domain, id, Access::READ)?.key(), 0))
    }

    /// Starts to get the data of an offer that a receive has matched.
    pub(super) fn begin_rendezvous(
        &mut self,
        net: &mut Net,
        id: RequestId,
        sender: u64,
        source: Option<(RemoteKey, u64)>,
    ) {
        let extra = source.is_some().then(|| self.requests.new_extra());
        let Some(request) = self.requests.live(id) else { return };
        (request.peer, request.end) = (sender, request.len.min(request.data.len()));
        let (endpoint, len) = (request.endpoint, request.end);
        if let (Some((key, offset)), Some(mut extra), Some(owner)) =
            (source, extra, self.endpoints.get_mut(endpoint.0))
            && key.check(offset, len, Access::READ).is_ok()
        {
            extra.extents.list.push(Extent { offset, len });
            extra.key = Some(key);
            (request.extra, request.stage) = (Some(extra), Stage::Fetching);
            owner.bulk.push_back(id);
            return self.pump(net, endpoint);
        }
        self.consider_striping(net, endpoint, len);
        self.pull_rest(net, id);
    }

    /// Asks the sender for all that the receive has not read itself.
    pub(super) fn pull_rest(&mut self, net: &mut Net, id: RequestId) {
        let Some(request) = self.requests.live(id) else { return };
        let (from, to, is_complete) = (request.moved, request.end, request.moved == request.end);
        let receiver = if to == 0 { 0 } else { id.to_bits() };
        let pull = wire::Pull { receiver, from, to, in_place: request.data.is_in_place().into() };
        request.awaited = (is_complete && to > 0).into();
        request.stage = if is_complete { Stage::Finishing } else { Stage::Receiving };
        let (endpoint, sender) = (request.endpoint, request.peer);
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.counters.direct_received += u64::from(from > 0);
        }
        let holder = if to == 0 { id } else { RequestId::NONE };
        self.tell(net, endpoint, Control::new(wire::PULL, sender, &pull).holding(holder));
    }

    pub(super) fn on_pull(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        word: u64,
        pull: wire::Pull,
    ) -> Result<()> {
        let Some((id, request)) = self.requests.named_by(endpoint, word) else {
            if pull.receiver != 0 {
                self.tell(net, endpoint, Control::reply(pull.receiver, Status::Canceled, 0));
            }
            return Ok(());
        };
        if request.stage != Stage::Offered || pull.from > pull.to || pull.to > request.data.len() {
            return Err(wire::violation("a pull of what was not offered"));
        }
        (request.peer, request.moved, request.end) = (pull.receiver, pull.from, pull.to);
        if pull.from < pull.to {
            (request.stage, request.may_stream) =
                (Stage::Pushing, pull.in_place != 0 && request.data.is_in_place());
            self.endpoints.get_mut(endpoint.0).ok_or(Status::NotConnected)?.bulk.push_back(id);
            self.schedule(endpoint);
            return Ok(());
        }
        // From here on, a receiver that has read the buffer is promised its bytes.
        request.stage = Stage::Waiting;
        if pull.receiver != 0 {
            self.tell(net, endpoint, Control::reply(pull.receiver, Status::Ok, 0).holding(id));
        }
        self.finish(id);
        Ok(())
    }

    pub(super) fn on_withdraw(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        sender: u64,
        tag: u64,
    ) {
        let pattern = Pattern { tag, mask: u64::MAX, source: endpoint.to_bits() };
        let is_it = |id| {
            self.store
                .messages
                .get(id)
                .is_some_and(|held| held.sender == sender && held.presence != Presence::Arriving)
        };
        if let Some(id) = self.unexpected.find_where(pattern, is_it).filter(|_| sender != 0) {
            self.unexpected.remove(id);
            self.free_message(MessageId(id));
            self.tell(net, endpoint, Control::reply(sender, Status::Canceled, 0));
        }
    }

    #[inline]
    pub(super) fn step_bulk(&mut self, net: &mut Net, endpoint: EndpointId) -> Option<Step> {
        let id = *self.endpoints.get(endpoint.0)?.bulk.front()?;
        let request = self.requests.live(id)?;
        let stepped = match request.stage {
            Stage::Fetching => self.step_fetch(net, endpoint, id),
            _ => self.step_push(net, endpoint, id),
        };
        Some((id, stepped))
    }

    fn step_fetch(&mut self, net: &mut Net, endpoint: EndpointId, id: RequestId) -> Result<()> {
        let result = match self.native_way(net, endpoint, id) {
            Some(way) => self.move_natively(net, endpoint, id, way),
            None => Err(Status::Unsupported.into()),
        };
        let (Some(request), Some(owner)) =
            (self.requests.live(id), self.endpoints.get_mut(endpoint.0))
        else {
            return Ok(());
        };
        match result {
            Ok(false) => return Ok(()),
            Ok(true) => request.moved = request.end,
            Err(error) if error.is_no_resource() => return Err(error),
            // The sender can still push it, or say why not.
            Err(error) => rucx_ucs::log!(debug, %error, "cannot read the sender's memory"),
        }
        owner.bulk.pop_front();
        request.stage = Stage::Fetched;
        if request.holds == 0 {
            self.pull_rest(net, id);
        }
        Ok(())
    }

    /// Sends the next fragment of a message that has been pulled, or of the answer to a get.
    fn step_push(&mut self, net: &mut Net, endpoint: EndpointId, id: RequestId) -> Result<()> {
        let Some((role, len)) = self.requests.live(id).map(|request| (request.role, request.end))
        else {
            return Ok(());
        };
        let sent = self.send_bulk(endpoint, len, |state, lane| match role {
            Role::Serve => state.serve_fragment(net, lane, id),
            _ => state.push_fragment(net, lane, id),
        })?;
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

    fn push_fragment(&mut self, net: &mut Net, lane: LaneId, id: RequestId) -> Result<usize> {
        let (Some(request), Some(state)) = (self.requests.live(id), self.lanes.get(lane)) else {
            return Err(blocked());
        };
        let (transport, rest, receiver) =
            (&self.transports[state.transport], request.moved..request.end, request.peer);
        let (offset, limits, spans) = (rest.start, transport.attributes.am, &mut self.mover.spans);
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
                let posted = self.lend(
                    Loan { request: id, lane, purpose: Purpose::Send },
                    |state, token| {
                        // SAFETY: the loan holds the request, and ending that early cancels the token.
                        unsafe {
                            net.am_zcopy(
                                lane,
                                wire::DATA,
                                receiver,
                                offset.as_bytes(),
                                &state.mover.spans,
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
        let len = request.data.read(&mut self.mover, id.to_bits(), rest, transport.fragment)?;
        self.transmit(net, lane, (wire::DATA, receiver), 0, id).map(|()| len)
    }

    /// Data for a receive or a get. If that has been given up, the transport discards it.
    pub(super) fn on_data(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        envelope: Envelope,
        payload: Span<'_>,
    ) -> Result<()> {
        let (offset, resident) = wire::split::<usize>(payload)?;
        let len = envelope.len - size_of::<usize>();
        let Some((id, request)) = self.requests.named_by(endpoint, envelope.header) else {
            return Ok(());
        };
        let is_expected = matches!(
            (request.role, request.stage),
            (Role::Recv | Role::Get, Stage::Receiving) | (Role::Get, Stage::Accessing)
        );
        let is_streamed = resident.len() < len;
        if !is_expected
            || offset > request.end
            || len > request.end - offset
            || is_streamed && !request.data.is_in_place()
        {
            return Err(wire::violation("data that was not asked for"));
        }
        request.moved += len;
        if is_streamed {
            let mut pieces = SmallVec::<[_; 4]>::new();
            request.data.walk(offset..offset + len, |piece| {
                debug_assert_eq!(piece.kind(), MemoryKind::Host);
                // SAFETY: the poster lent the memory for writing.
                pieces.push(unsafe { writable(piece) });
                Ok(true)
            })?;
            let purpose = Purpose::Receive { end: offset + len };
            let loan = Loan { request: id, lane: envelope.endpoint, purpose };
            // SAFETY: the loan holds the request, and ending that early cancels the token.
            let _ = self.lend(loan, |_, token| unsafe {
                net.receive_payload(size_of::<usize>(), &mut pieces, token)
            })?;
        } else {
            // SAFETY: the request is a receive or a get, as checked above.
            unsafe { self.land(net, id, offset, resident) };
        }
        let Some(request) = self.requests.live(id) else { return Ok(()) };
        match request.stage {
            Stage::Receiving if request.moved >= request.end => self.finish(id),
            Stage::Accessing => self.schedule(endpoint),
            _ => {}
        }
        Ok(())
    }
}
