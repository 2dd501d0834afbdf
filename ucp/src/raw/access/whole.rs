//! Emulated accesses that leave within the call, each as one message.
//!
//! Each says `None` if anything at all is in the way, and has then changed nothing. Otherwise it gives
//! its request, which is `NONE` if the message has been handed off and no answer is awaited.

use rucx_ucs::Result;
use rucx_uct::{Access, Capabilities, Handoff, RemoteKey, Span};
use zerocopy::IntoBytes;

use super::plan::Paths;
use super::pump::send_short;
use super::request::{Request, Role, Stage};
use super::transfer::{GET_WINDOW, weight_of};
use super::{Atomic, Core, Data, EndpointId, LaneId, Net, RequestId, wire};

/// Beyond this many unanswered accesses, an endpoint's further ones queue.
const MAX_UNANSWERED: usize = GET_WINDOW / weight_of(1);

impl Core {
    pub(super) fn put_whole(
        &mut self,
        id: EndpointId,
        data: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let len = data.len();
        key.check(offset, len, Access::WRITE).ok()?;
        let lane = self.emulating_lane(id, key, len, Paths::ORDERED)?;
        let range = wire::Range::new(key, offset, len);
        let pieces = [range.as_bytes().into(), data];
        let request =
            self.write(id, lane, |net, name| net.am_bcopy(lane, wire::PUT, name, &pieces))?;
        self.state.lanes.get_mut(lane)?.bulk_bytes += len as u64;
        self.state.note_emulated(id, Paths::ORDERED).bytes_put += len as u64;
        Some(request)
    }

    pub(super) fn get_whole(
        &mut self,
        id: EndpointId,
        buffer: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let len = buffer.len();
        key.check(offset, len, Access::READ).ok()?;
        let lane = self.emulating_lane(id, key, len, Paths::UNORDERED)?;
        let request = Request::new(id, Role::Get, Stage::Receiving, Data::contiguous(buffer));
        let range = wire::Range::new(key, offset, len);
        let request = self.ask(request, lane, wire::GET, range.as_bytes())?;
        self.state.note_emulated(id, Paths::UNORDERED).bytes_got += len as u64;
        Some(request)
    }

    pub(super) fn atomic_whole(
        &mut self,
        id: EndpointId,
        Atomic { key, offset, op, width }: Atomic<'_>,
        fetch: bool,
    ) -> Option<RequestId> {
        key.check_atomic(offset, width).ok()?;
        let lane = self.emulating_lane(id, key, width.bytes(), Paths::ORDERED)?;
        let flags = if fetch { wire::ANSWERED | wire::FETCH } else { 0 };
        let atomic = wire::Atomic::new(key, offset, op, width, flags);
        let request = if fetch {
            let request = Request::new(id, Role::Atomic, Stage::Finishing, Data::empty());
            self.ask(Request { awaited: 1, ..request }, lane, wire::ATOMIC, atomic.as_bytes())
        } else {
            self.write(id, lane, |net, name| {
                send_short(net, lane, wire::ATOMIC, name, atomic.as_bytes())
            })
        }?;
        self.state.note_emulated(id, Paths::ORDERED).atomics += 1;
        Some(request)
    }

    /// The main connection, if it cannot reach `key` itself, and `len` bytes may take `path` now.
    #[inline(always)]
    fn emulating_lane(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        len: usize,
        path: Paths,
    ) -> Option<LaneId> {
        let endpoint = self.state.endpoints.get(id.0)?;
        let route = endpoint.open_route()?;
        let transport = &self.state.transports[route.transport];
        let is_clear = endpoint.control.is_empty() && endpoint.rma.is_clear_for(path);
        let is_native = match transport.has(Capabilities::RMA_NEEDS_MAPPING) {
            true => key.is_mappable(),
            false => transport.has_rma && self.net.reaches(route.lane, key),
        };
        (is_clear && !is_native && (1..=transport.fragment).contains(&len)).then_some(route.lane)
    }

    /// Sends a write that only a flush confirms.
    #[inline(always)]
    fn write(
        &mut self,
        id: EndpointId,
        lane: LaneId,
        send: impl FnOnce(&mut Net, u64) -> Result<Handoff>,
    ) -> Option<RequestId> {
        let written = &mut self.state.lanes.get_mut(lane)?.written;
        // A name for the target to refuse it by, which is not zero and which no request has.
        let handoff = send(&mut self.net, *written % u64::from(u32::MAX) + 1).ok()?;
        *written += 1;
        Some(self.state.await_handoff(id, lane, handoff))
    }

    /// Sends a question, and has `request` wait for its answer.
    #[inline(always)]
    fn ask(&mut self, request: Request, lane: LaneId, kind: u8, body: &[u8]) -> Option<RequestId> {
        let state = &mut self.state;
        let in_flight = &mut state.endpoints.get_mut(request.endpoint.0)?.rma.in_flight;
        if state.refuses_to_queue || in_flight.len() >= MAX_UNANSWERED {
            return None;
        }
        let id = state.requests.next_id();
        let handoff = send_short(&mut self.net, lane, kind, id.to_bits(), body).ok()?;
        in_flight.push_back(id);
        state.add_request(request);
        state.activity = true;
        state.note_handoff(lane, handoff, RequestId::NONE);
        Some(id)
    }
}
