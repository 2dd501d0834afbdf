//! Issuing an access within the call that posts it.
//!
//! An access to one range of host memory needs no place in the endpoint's queue if that is empty.
//! Each function here returns `None` if it has changed nothing, and the access must queue.
//! Otherwise it gives the access's request, which is `NONE` if the access is over.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{
    Access, Capabilities, Core as Uct, Handoff, HostSpan, Mapping, RemoteKey, Span, SpanMut,
};
use zerocopy::IntoBytes;

use super::arguments::Atomic;
use super::coalescing::is_backlogged;
use super::state::{GET_WINDOW, Method, Paths, ZCOPY_FROM, weight_of};
use crate::buffer::data::{Data, writable};
use crate::endpoint::lane::Lane;
use crate::endpoint::state::Endpoint;
use crate::ids::{EndpointId, RequestId};
use crate::info::Counters;
use crate::request::record::{Request, Role, Stage};
use crate::wire;
use crate::worker::state::Core;

/// Beyond this many unanswered accesses, an endpoint's further ones queue.
const MAX_UNANSWERED: usize = GET_WINDOW / weight_of(1);
impl Core {
    /// Runs `access` on a peer's allocation, if its key is bound and no queued access or fence
    /// precedes it.
    #[inline(always)]
    fn access_mapped(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        is_write: bool,
        access: impl FnOnce(&Mapping) -> Option<()>,
    ) -> Option<&mut Counters> {
        let mapping = self.state.bound_keys.get(id, key)?;
        let endpoint = self.state.endpoints.get_mut(id.0)?;
        if endpoint.open_route().is_none() || !endpoint.rma.is_clear_for_native() {
            return None;
        }
        // If the region was revoked meanwhile, the access is queued, and fails there with the cause.
        if access(mapping).is_none() || mapping.is_revoked() {
            return None;
        }
        endpoint.rma.note_native(is_write);
        Some(&mut endpoint.counters)
    }

    /// The first step of a plain [`put`](Self::put): issues it within the call, unless it must queue.
    /// After `None` nothing has changed. The request is `NONE` if the put is over.
    #[inline(always)]
    pub fn put_inline(
        &mut self,
        id: EndpointId,
        data: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let stored = self.access_mapped(
            id,
            key,
            true,
            #[inline(always)]
            |mapping| {
                mapping.span().get(offset as usize, data.len())?.try_copy_from(data).then_some(())
            },
        );
        match stored {
            Some(counters) => counters.bytes_put += data.len() as u64,
            None => return self.post_put(id, data.as_host()?, key, offset),
        }
        Some(RequestId::NONE)
    }

    #[inline(never)]
    fn post_put(
        &mut self,
        id: EndpointId,
        data: HostSpan<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let (Self { uct, state }, data) = (&mut *self, data.span());
        let (endpoint, len) = (state.endpoints.get_mut(id.0)?, data.len());
        let (route, path) = (*endpoint.open_route()?, Paths::of_put(key));
        let method = route.method_for(uct, key);
        if method != Method::Emulated {
            let is_worth_copying =
                len < ZCOPY_FROM || !state.transports[route.transport].has_adapter;
            let put = |uct: &mut Uct| uct.put_bcopy(route.lane, &[data], key, offset);
            self.access_natively(id, key, (method, true), is_worth_copying.then_some(put)?)?
                .bytes_put += len as u64;
            return Some(RequestId::NONE);
        }
        key.check(offset, len, Access::WRITE).ok()?;
        (route.fits(len) && endpoint.is_clear_for(path)).then_some(())?;
        let (lane, range) = (state.lanes.get_mut(route.lane)?, wire::Range::new(key, offset, len));
        let handoff = send_one_way(uct, lane, wire::PUT, &[range.as_bytes().into(), data])?;
        lane.bulk_bytes += len as u64;
        endpoint.note_emulated(path).bytes_put += len as u64;
        Some(state.await_handoff(id, route.lane, handoff))
    }

    /// Has the transport do an `access` that is over when it returns. If that is through a mapping,
    /// this binds the key.
    #[inline(always)]
    fn access_natively(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        (method, is_write): (Method, bool),
        access: impl FnOnce(&mut Uct) -> Result<()>,
    ) -> Option<&mut Counters> {
        let endpoint =
            self.state.endpoints.get_mut(id.0).filter(|it| it.rma.is_clear_for_native())?;
        if method == Method::Mapped {
            self.state.bound_keys.set(id, key, self.uct.mapped(endpoint.route?.lane, key));
        }
        access(&mut self.uct).ok()?;
        endpoint.rma.note_native(is_write);
        Some(&mut endpoint.counters)
    }

    /// The same for [`get`](Self::get).
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn get_inline(
        &mut self,
        id: EndpointId,
        mut buffer: SpanMut<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let len = buffer.len();
        let loaded = self.access_mapped(
            id,
            key,
            false,
            #[inline(always)]
            |mapping| {
                buffer
                    .try_copy_from(mapping.span().get(offset as usize, len)?.as_span())
                    .then_some(())
            },
        );
        match loaded {
            Some(counters) => counters.bytes_got += len as u64,
            None => return self.post_get(id, buffer.as_span().as_host()?, key, offset),
        }
        Some(RequestId::NONE)
    }

    #[inline(never)]
    fn post_get(
        &mut self,
        id: EndpointId,
        buffer: HostSpan<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let (buffer, endpoint) = (buffer.span(), self.state.endpoints.get_mut(id.0)?);
        let (route, len) = (*endpoint.open_route()?, buffer.len());
        let method = route.method_for(&mut self.uct, key);
        if method != Method::Emulated {
            self.state.transports[route.transport].has(Capabilities::GET_SHORT).then_some(())?;
            // SAFETY: `get_inline` made the buffer from the destination that its caller lends.
            let get =
                |uct: &mut Uct| uct.get_short(route.lane, unsafe { writable(buffer) }, key, offset);
            self.access_natively(id, key, (method, false), get)?.bytes_got += len as u64;
            return Some(RequestId::NONE);
        }
        if is_backlogged(&endpoint.rma)
            && let Some(member) = self.join_batch((id, route), buffer, key, offset)
        {
            return Some(member);
        }
        key.check(offset, len, Access::READ).ok().filter(|()| route.fits(len))?;
        let get = wire::Get { range: wire::Range::new(key, offset, len), position: 0 };
        self.send_request(
            (id, Paths::UNORDERED),
            (wire::GET, get.as_bytes()),
            #[inline(always)]
            |counters| {
                counters.bytes_got += len as u64;
                Request::new(id, Role::Get, Stage::Receiving, Data::contiguous(buffer))
            },
        )
    }

    /// The first step of [`atomic`](Self::atomic): applies it through a mapping if its key is bound to
    /// one, and gives the word's old value. After `None` nothing has changed.
    #[inline(always)]
    pub fn atomic_mapped(&mut self, id: EndpointId, atomic: Atomic<'_>) -> Option<u64> {
        let (Atomic { key, offset, op, width }, mut old, mut is_asleep) = (atomic, 0, false);
        let counters = self.access_mapped(
            id,
            key,
            true,
            #[inline(always)]
            |mapping| {
                old = mapping.span().get(offset as usize, width.bytes())?.apply(op, width).ok()?;
                is_asleep = mapping.is_peer_asleep();
                Some(())
            },
        )?;
        counters.atomics += 1;
        if is_asleep {
            // The update has been made, whatever has become of the peer.
            let _ = self.wake_peer(id);
        }
        Some(old)
    }

    /// Sends an atomic to the target's worker.
    #[inline(never)]
    pub(super) fn post_atomic(
        &mut self,
        id: EndpointId,
        Atomic { key, offset, op, width }: Atomic<'_>,
        fetch: bool,
    ) -> Option<RequestId> {
        let Self { uct, state } = &mut *self;
        let endpoint = state.endpoints.get_mut(id.0)?;
        let route = *endpoint.open_route()?;
        let method = route.method_for(uct, key);
        if method == Method::Mapped && endpoint.rma.is_clear_for_native() {
            state.bound_keys.set(id, key, uct.mapped(route.lane, key));
        }
        let lane = state.lanes.get_mut(route.lane).filter(|_| method == Method::Emulated)?;
        key.check_atomic(offset, width).ok()?;
        if lane.unconfirmed.as_ref().is_some_and(|it| it.diverts()) {
            return None;
        }
        let flags = wire::flag(wire::ANSWERED | wire::FETCH, fetch);
        let atomic = wire::Atomic::new(key, offset, op, width, flags);
        let request = if fetch {
            self.send_request(
                (id, Paths::ORDERED),
                (wire::ATOMIC, atomic.as_bytes()),
                |counters| {
                    counters.atomics += 1;
                    let request = Request::new(id, Role::Atomic, Stage::Finishing, Data::empty());
                    Request { awaited: 1, ..request }
                },
            )?
        } else {
            endpoint.is_clear_for(Paths::ORDERED).then_some(())?;
            let handoff = send_one_way(uct, lane, wire::ATOMIC, &[atomic.as_bytes().into()])?;
            endpoint.note_emulated(Paths::ORDERED).atomics += 1;
            state.await_handoff(id, route.lane, handoff)
        };
        self.state.note_atomic(route.lane, request, atomic);
        Some(request)
    }

    /// Sends a message that the target answers. `request` then counts the access, and makes the
    /// request that waits for the answer.
    #[inline(always)]
    fn send_request(
        &mut self,
        (id, path): (EndpointId, Paths),
        (kind, body): (u8, &[u8]),
        request: impl FnOnce(&mut Counters) -> Request,
    ) -> Option<RequestId> {
        let Self { uct, state } = self;
        let endpoint = state.endpoints.get_mut(id.0).filter(|it| it.is_clear_for(path))?;
        if state.refuses_to_queue || endpoint.rma.in_flight.len() >= MAX_UNANSWERED {
            return None;
        }
        let (lane, next) = (endpoint.route?.lane, state.requests.next_id());
        let handoff = uct.try_am_bcopy(lane, kind, next.to_bits(), body.into())?;
        endpoint.rma.in_flight.push_back(next);
        endpoint.requests += 1;
        let counters = endpoint.note_emulated(path);
        state.requests.insert_with(
            #[inline(always)]
            || request(counters),
        );
        state.requests.list_under(id, next);
        state.activity = true;
        state.note_handoff(lane, handoff, RequestId::NONE);
        Some(next)
    }
}

impl Endpoint {
    /// Whether an emulated access may take `path` now.
    #[inline(always)]
    fn is_clear_for(&self, path: Paths) -> bool {
        self.control.is_empty() && self.rma.is_clear_for(path)
    }

    /// Accounts for an access that has left as a message, and returns the counters.
    #[inline(always)]
    fn note_emulated(&mut self, path: Paths) -> &mut Counters {
        self.rma.used.add(path);
        self.counters.emulated += 1;
        &mut self.counters
    }
}

/// Sends a write that only a flush confirms.
#[inline(always)]
fn send_one_way(uct: &mut Uct, lane: &mut Lane, kind: u8, body: &[Span<'_>]) -> Option<Handoff> {
    // The target echoes this id when it refuses the write. It is not zero, and is no request's id.
    let name = lane.written % (1 << 31) + 1;
    let handoff = uct.am_bcopy(lane.id, kind, name, body).ok()?;
    lane.written += 1;
    Some(handoff)
}
