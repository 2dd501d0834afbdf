//! The receiver's side of a rendezvous: reading the sender's memory, the RTR, and the data.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_ucs::{Result, Status};
use rucx_uct::{Access, Core as Uct, EndpointId as LaneId, MemoryKind, Span};
use smallvec::SmallVec;

use super::source::Source;
use crate::buffer::data::writable;
use crate::buffer::pieces::Extent;
use crate::descriptor::record::DataState;
use crate::endpoint::control::Control;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::request::record::{Purpose, Role, Stage, UctOp};
use crate::tag::matcher::Pattern;
use crate::wire;
use crate::worker::state::State;

impl State {
    /// Drops the unmatched RTSs of a peer that can no longer send their data.
    pub(crate) fn drop_unmatched_rts(&mut self, id: EndpointId) {
        for message in
            self.store.awaiting_match(id, |descriptor| descriptor.data_state == DataState::AtSender)
        {
            if self.unexpected.remove(message.0) {
                self.free_message(message);
            }
        }
    }

    /// Starts to get the data of an RTS that a receive has matched.
    pub(crate) fn begin_rendezvous(
        &mut self,
        uct: &mut Uct,
        id: RequestId,
        sender: u64,
        source: Option<Source>,
    ) {
        let extra = source.is_some().then(|| self.requests.new_extra());
        let Some(request) = self.requests.live(id) else { return };
        (request.peer, request.end) = (sender, request.len.min(request.data.len()));
        let (endpoint, len) = (request.endpoint, request.end);
        self.traces.begin_rendezvous(id, "receiver", len);
        let source = source.filter(|source| match source {
            Source::Region(key, offset) => key.check(*offset, len, Access::READ).is_ok(),
            Source::Device(export, address) => export.contains(*address, len),
        });
        if let (Some(source), Some(mut extra), Some(owner)) =
            (source, extra, self.endpoints.get_mut(endpoint.0))
        {
            let (Source::Region(_, offset) | Source::Device(_, offset)) = source;
            extra.extents.list.push(Extent { offset, len });
            match source {
                Source::Region(key, _) => extra.key = Some(key),
                Source::Device(export, _) => extra.export = Some(Box::new(export)),
            }
            (request.extra, request.stage) = (Some(extra), Stage::Fetching);
            owner.bulk.push_back(id);
            self.consider_striping(uct, endpoint, len);
            return self.send_pending(uct, endpoint);
        }
        self.consider_striping(uct, endpoint, len);
        self.send_rtr(uct, id);
    }

    /// Asks the sender for all that the receive has not read itself.
    pub(crate) fn send_rtr(&mut self, uct: &mut Uct, id: RequestId) {
        let Some(request) = self.requests.live(id) else { return };
        if let Some(extra) = request.extra.as_mut().filter(|it| it.plan.has_failed_read) {
            (request.moved, extra.plan.is_confirmed) = (0, false);
        }
        let (from, to, is_complete) = (request.moved, request.end, request.moved == request.end);
        let is_over = to == 0 || request.extra.as_ref().is_some_and(|it| it.plan.is_confirmed);
        let receiver = if is_over { 0 } else { id.to_bits() };
        let rtr = wire::Rtr { receiver, from, to, in_place: request.data.is_in_place().into() };
        request.awaited = (is_complete && !is_over).into();
        request.stage = if is_complete { Stage::Finishing } else { Stage::Receiving };
        let (endpoint, sender) = (request.endpoint, request.peer);
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.counters.direct_received += u64::from(from > 0);
        }
        self.traces.step(id, "RTR sent");
        let holder = if is_over { id } else { RequestId::NONE };
        self.send_control(uct, endpoint, Control::new(wire::RTR, sender, &rtr).holding(holder));
    }

    pub(crate) fn on_withdraw(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        sender: u64,
        tag: u64,
    ) {
        let pattern = Pattern { tag, mask: u64::MAX, source: endpoint.to_bits() };
        let is_it = |id| {
            self.store.messages.get(id).is_some_and(|descriptor| {
                descriptor.sender == sender && descriptor.data_state != DataState::Arriving
            })
        };
        if let Some(id) = self.unexpected.find_where(pattern, is_it).filter(|_| sender != 0) {
            self.unexpected.remove(id);
            self.free_message(MessageId(id));
            self.send_control(uct, endpoint, Control::reply(sender, Status::Canceled, 0));
        }
    }

    pub(crate) fn step_fetch(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let export = self.requests.live(id).and_then(|it| it.extra().export.as_deref().copied());
        let result = match (export, self.native_method(uct, endpoint, id)) {
            (Some(export), _) => self.fetch_by_ipc(uct, endpoint, id, &export).map(|()| true),
            (None, Some(method)) => self.move_natively(uct, endpoint, id, method),
            (None, None) => Err(Status::Unsupported.into()),
        };
        let (Some(request), Some(owner)) =
            (self.requests.live(id), self.endpoints.get_mut(endpoint.0))
        else {
            return Ok(());
        };
        match result {
            Ok(false) => return Ok(()),
            Ok(true) => {
                request.moved = request.end;
                let has_adapter = owner.transport.is_some_and(|it| self.transports[it].has_adapter);
                request.extra().plan.is_confirmed = has_adapter && export.is_none();
                owner.counters.by_device_ipc += u64::from(export.is_some());
            }
            Err(error) if error.is_no_resource() => return Err(error),
            // The sender can still push it, or say why not.
            Err(error) => rucx_ucs::log!(debug, %error, "cannot read the sender's memory"),
        }
        owner.bulk.pop_front();
        request.stage = Stage::Fetched;
        if request.holds == 0 {
            self.send_rtr(uct, id);
        }
        Ok(())
    }

    /// Data for a receive or a get. If that has been given up, the transport discards it.
    pub(crate) fn on_data(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        len: usize,
        payload: Span<'_>,
    ) -> Result<()> {
        let (offset, resident) = wire::split::<usize>(payload)?;
        let len = len - size_of::<usize>();
        let Some((id, request)) = self.requests.named_by(endpoint, word) else {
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
            || is_streamed && (!request.data.is_in_place() || request.is_batch())
        {
            return Err(wire::violation("data that was not asked for"));
        }
        request.moved += len;
        let is_last = request.stage == Stage::Receiving && request.moved >= request.end;
        let is_issuing = request.stage == Stage::Accessing;
        if is_streamed {
            self.stream_data(uct, lane, id, offset..offset + len)?;
        } else if request.is_batch() {
            self.unpack_batch(id, offset, resident.as_host().unwrap_or_default());
        } else {
            // SAFETY: the request is a receive or a get, as checked above.
            if let Err(error) = unsafe { request.data.write(&mut self.scratch, offset, resident) } {
                self.terminate(uct, id, error);
            }
        }
        if is_last {
            self.finish(id);
        } else if is_issuing {
            self.schedule(endpoint);
        }
        Ok(())
    }

    /// Has the transport store the data that is arriving in this range of a request's buffer.
    #[inline(never)]
    fn stream_data(
        &mut self,
        uct: &mut Uct,
        lane: LaneId,
        id: RequestId,
        range: Range<usize>,
    ) -> Result<()> {
        let Some(request) = self.requests.live(id) else { return Ok(()) };
        let (mut pieces, purpose) =
            (SmallVec::<[_; 4]>::new(), Purpose::Receive { end: range.end });
        request.data.walk(range, |piece| {
            debug_assert_eq!(piece.kind(), MemoryKind::Host);
            // SAFETY: the poster lent the memory for writing.
            pieces.push(unsafe { writable(piece) });
            Ok(true)
        })?;
        // SAFETY: the uct operation holds the request, and ending that early cancels the token.
        let posted = self.post_uct_op(UctOp { request: id, lane, purpose }, |_, token| unsafe {
            uct.receive_payload(size_of::<usize>(), &mut pieces, token)
        });
        posted.map(drop)
    }
}
