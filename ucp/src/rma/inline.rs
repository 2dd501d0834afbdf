//! Issuing an access within the call that posts it.
//!
//! An access to one range of host memory needs no place in the endpoint's queue if that is empty.
//! Each function here returns `None` if it has changed nothing, and the access must queue.
//! Otherwise it gives the access's request, which is `NONE` if the access is over.
#![allow(unsafe_code)]

use rucx_uct::{
    Access, Capabilities, EndpointId as LaneId, HostSpan, Mapping, RemoteKey, Span, SpanMut,
};
use zerocopy::IntoBytes;

use super::arguments::Atomic;
use super::state::{GET_WINDOW, Method, Paths, ZCOPY_FROM, weight_of};
use crate::buffer::data::{Data, writable};
use crate::endpoint::route::Route;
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

    /// How an access can leave now, if at all. If that is through a mapping, this binds its key.
    #[inline(always)]
    fn inline_method(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        path: Paths,
    ) -> Option<(Route, Method)> {
        let endpoint = self.state.endpoints.get(id.0)?;
        let route = *endpoint.open_route()?;
        let method =
            self.state.transports[route.transport].method_for(&mut self.uct, route.lane, key);
        let is_clear = match method {
            Method::Mapped | Method::Native => endpoint.rma.is_clear_for_native(),
            _ => endpoint.control.is_empty() && endpoint.rma.is_clear_for(path),
        };
        if is_clear && method == Method::Mapped {
            self.state.bound_keys.set(id, key, self.uct.mapped(route.lane, key));
        }
        is_clear.then_some((route, method))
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
        let (data, path) = (data.span(), Paths::of_put(key));
        let (len, (Route { lane, transport, .. }, method)) =
            (data.len(), self.inline_method(id, key, path)?);
        let transport = &self.state.transports[transport];
        if method != Method::Emulated {
            let is_worth_copying = !transport.has_adapter || len < ZCOPY_FROM;
            is_worth_copying.then(|| self.uct.put_bcopy(lane, &[data], key, offset))?.ok()?;
            self.state.note_immediate(id, true).bytes_put += len as u64;
            return Some(RequestId::NONE);
        }
        key.check(offset, len, Access::WRITE).ok().filter(|()| transport.fits(len))?;
        let range = wire::Range::new(key, offset, len);
        let request = self.send_one_way(id, lane, wire::PUT, &[range.as_bytes().into(), data])?;
        self.state.lanes.get_mut(lane)?.bulk_bytes += len as u64;
        self.state.note_emulated(id, path).bytes_put += len as u64;
        Some(request)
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
        if let Some(member) = self.coalesce_get(id, buffer.span(), key, offset) {
            return Some(member);
        }
        // SAFETY: `get_inline` made it from the destination that its caller lends.
        let mut buffer = unsafe { writable(buffer.span()) };
        let (len, (Route { lane, transport, .. }, method)) =
            (buffer.len(), self.inline_method(id, key, Paths::UNORDERED)?);
        let transport = &self.state.transports[transport];
        if method != Method::Emulated {
            let is_synchronous = transport.has(Capabilities::GET_SHORT);
            is_synchronous
                .then(|| self.uct.get_short(lane, buffer.reborrow(), key, offset))?
                .ok()?;
            self.state.note_immediate(id, false).bytes_got += len as u64;
            return Some(RequestId::NONE);
        }
        key.check(offset, len, Access::READ).ok().filter(|()| transport.fits(len))?;
        let range = wire::Range::new(key, offset, len);
        let request = self.send_request(id, lane, wire::GET, range.as_bytes(), || {
            Request::new(id, Role::Get, Stage::Receiving, Data::contiguous(buffer.as_span()))
        })?;
        self.state.note_emulated(id, Paths::UNORDERED).bytes_got += len as u64;
        Some(request)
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
        let (Route { lane, .. }, Method::Emulated) = self.inline_method(id, key, Paths::ORDERED)?
        else {
            return None;
        };
        key.check_atomic(offset, width).ok()?;
        if self.state.lanes.get(lane)?.unconfirmed.as_ref().is_some_and(|it| it.diverts()) {
            return None;
        }
        let flags = if fetch { wire::ANSWERED | wire::FETCH } else { 0 };
        let atomic = wire::Atomic::new(key, offset, op, width, flags);
        let request = if fetch {
            self.send_request(id, lane, wire::ATOMIC, atomic.as_bytes(), || Request {
                awaited: 1,
                ..Request::new(id, Role::Atomic, Stage::Finishing, Data::empty())
            })
        } else {
            self.send_one_way(id, lane, wire::ATOMIC, &[atomic.as_bytes().into()])
        }?;
        self.state.note_atomic(lane, request, atomic);
        self.state.note_emulated(id, Paths::ORDERED).atomics += 1;
        Some(request)
    }

    /// Sends a write that only a flush confirms.
    #[inline(always)]
    fn send_one_way(
        &mut self,
        id: EndpointId,
        lane: LaneId,
        kind: u8,
        body: &[Span<'_>],
    ) -> Option<RequestId> {
        let written = &mut self.state.lanes.get_mut(lane)?.written;
        // The target echoes this id when it refuses the write. It is not zero, and is no request's id.
        let name = *written % u64::from(u32::MAX) + 1;
        let handoff = self.uct.am_bcopy(lane, kind, name, body).ok()?;
        *written += 1;
        Some(self.state.await_handoff(id, lane, handoff))
    }

    /// Sends a message that the target answers, and makes the request that waits for the answer.
    #[inline(always)]
    fn send_request(
        &mut self,
        endpoint: EndpointId,
        lane: LaneId,
        kind: u8,
        body: &[u8],
        request: impl FnOnce() -> Request,
    ) -> Option<RequestId> {
        let state = &mut self.state;
        let in_flight = &mut state.endpoints.get_mut(endpoint.0)?.rma.in_flight;
        if state.refuses_to_queue || in_flight.len() >= MAX_UNANSWERED {
            return None;
        }
        let id = state.requests.next_id();
        let handoff = self.uct.try_am_bcopy(lane, kind, id.to_bits(), body.into())?;
        in_flight.push_back(id);
        state.add_request_with(endpoint, request);
        state.activity = true;
        state.note_handoff(lane, handoff, RequestId::NONE);
        Some(id)
    }
}
