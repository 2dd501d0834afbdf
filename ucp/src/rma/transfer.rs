//! Moving the bytes of an access: through a mapping, by the transport's own put and get, or in
//! messages that pack as many extents as fit.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::{
    Access, Capabilities, Core as Uct, EndpointId as LaneId, Mapping, MemoryKind, Posted, Span,
};
use zerocopy::IntoBytes;

use super::state::{GET_WINDOW, Method, Paths, ZCOPY_FROM, weight_of};
use crate::buffer::data::{STREAMING_STORES_FROM, store, unbound, writable};
use crate::buffer::pieces::{Extent, Piece};
use crate::endpoint::control::Control;
use crate::endpoint::lane::STRIPE_FROM;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Purpose, Role, UctOp};
use crate::wire::{self, flag};
use crate::worker::state::State;

/// The most operations that one step hands to a transport.
const BATCH: usize = 64;
const MAX_EXTENTS_PER_GET: usize = 2048;
impl State {
    /// How the transport itself can reach a request's key, if it can.
    pub(crate) fn native_method(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Option<Method> {
        let (route, request) = (self.endpoints.get(endpoint.0)?.route?, self.requests.live(id)?);
        let (transport, extra) = (&self.transports[route.transport], request.extra.as_ref()?);
        match route.method_for(uct, extra.key.as_ref()?) {
            _ if extra.plan.must_emulate => return None,
            Method::Mapped => return Some(Method::Mapped),
            Method::Native => {}
            _ => return None,
        }
        if request.role == Role::Put || request.data.is_in_place() {
            return Some(Method::Native);
        }
        // An adapter can read into device memory only where that is registered.
        if transport.has_adapter && !extra.plan.must_copy && !request.data.is_attached() {
            self.prepare_for_adapter(&transport.domain.clone(), id).ok()?;
        }
        let is_attached = self.requests.live(id)?.data.is_attached();
        (self.transports[route.transport].has_adapter && is_attached).then_some(Method::Native)
    }

    /// Chooses the method of a put or a get, and waits until the last fence allows it.
    pub(super) fn choose_method(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<Method> {
        let method = match self.native_method(uct, endpoint, id) {
            Some(method) => method,
            None if self.goes_by_ipc(uct, endpoint, id)? => Method::Ipc,
            None => Method::Emulated,
        };
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (role, len, extra) = (request.role, request.end, request.extra());
        let mut path = extra.key.as_ref().map_or(Paths::ORDERED, Paths::of_put);
        match method {
            Method::Mapped => path = Paths::NATIVE,
            Method::Native => path = self.native_paths(uct, endpoint, len),
            Method::Ipc => {
                // The source of a put is lent until its target has read it.
                let is_forced = role == Role::Put && !extra.plan.wants_answer;
                extra.plan.is_answer_forced |= is_forced;
                extra.plan.wants_answer |= is_forced;
                path = Paths::UNORDERED;
            }
            Method::Emulated => {
                self.consider_striping(uct, endpoint, len);
                // Stripes that are still connecting may start to carry data in the middle of the transfer.
                let owner = self.endpoint(endpoint)?;
                let may_stripe =
                    len >= STRIPE_FROM && owner.lanes.len() > self.spare_lanes(owner) + 1;
                if role == Role::Get || may_stripe {
                    path = Paths::UNORDERED;
                }
            }
        }
        self.pass_fence(uct, endpoint, id, path)?;
        let counters = &mut self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.counters;
        counters.emulated += u64::from(matches!(method, Method::Emulated | Method::Ipc));
        counters.by_device_ipc += u64::from(method == Method::Ipc);
        Ok(method)
    }

    /// Moves some of the data, and says whether all of it has been issued.
    pub(super) fn move_data(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        method: Method,
    ) -> Result<bool> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (role, end, is_ordered) =
            (request.role, request.end, !request.extra().plan.paths.has(Paths::UNORDERED));
        let issued = match (method, role) {
            (Method::Emulated, Role::Put) => {
                self.send_bulk(endpoint, if is_ordered { 0 } else { end }, |state, lane| {
                    state.put_fragment(uct, lane, id)
                })?
            }
            (Method::Ipc, Role::Put) => self.put_by_ipc(uct, endpoint, id)?,
            (Method::Ipc, _) => return self.get_by_ipc(uct, endpoint, id).map(|()| true),
            (Method::Emulated, _) => self.ask_for_extents(uct, endpoint, id)?,
            _ => {
                self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.native_writes +=
                    u64::from(role == Role::Put);
                let is_issued = self.move_natively(uct, endpoint, id, method)?;
                let request = self.requests.live(id).ok_or_else(blocked)?;
                request.moved = request.extra().plan.issued;
                return Ok(is_issued);
            }
        };
        let plan = &mut self.requests.live(id).ok_or_else(blocked)?.extra().plan;
        plan.issued += issued;
        Ok(plan.issued == end)
    }

    /// As [`move_data`](Self::move_data), without the target's worker. Any request but a put reads.
    pub(crate) fn move_natively(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        method: Method,
    ) -> Result<bool> {
        let route = self.endpoint(endpoint)?.route.ok_or_else(blocked)?;
        if method == Method::Mapped {
            let key = self
                .requests
                .live(id)
                .and_then(|request| request.extra().key.as_ref())
                .ok_or_else(blocked)?;
            let mapping = uct.map(route.lane, key)?;
            let is_on_device =
                self.requests.live(id).is_some_and(|it| it.data.kind() != MemoryKind::Host);
            if !(is_on_device && self.copy_pinned(uct, endpoint, id, &mapping)?) {
                self.copy_mapped(id, &mapping)?;
            }
            let revoked = || wire::refusal(Status::InvalidAddr.code().into());
            return if mapping.is_revoked() { Err(revoked()) } else { Ok(true) };
        }
        let rails = self.choose_rails(uct, (endpoint, route), id)?;
        rails.iter().try_for_each(|rail| uct.begin_batch(rail.0))?;
        let mut issued = Ok(false);
        for _ in 0..BATCH {
            issued = self.issue_on_rail(uct, (route.lane, &rails), id);
            if !matches!(issued, Ok(false)) {
                break;
            }
        }
        rails.iter().fold(issued, |issued, rail| uct.end_batch(rail.0).and(issued))
    }

    fn copy_mapped(&mut self, id: RequestId, mapping: &Mapping) -> Result<()> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (data, end, extra) =
            (&mut request.data, request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let (scratch, position) = (&mut self.scratch, &mut extra.plan.issued);
        let locate =
            |extent: &Extent| mapping.span().as_span().slice(extent.offset as usize, extent.len);
        for (index, extent) in extra.extents.list.iter().enumerate() {
            // A receive may want less than the sender has.
            let extent = extent.part(0, extent.len.min(end - *position));
            let remote = locate(&extent)?;
            if request.role != Role::Put {
                if let Some(later) = extra.extents.list.get(index + Span::PREFETCH_AHEAD) {
                    locate(later)?.prefetch();
                }
                // SAFETY: the request is a get or a receive that has not completed.
                unsafe { data.write(scratch, *position, remote) }?;
                *position += extent.len;
                continue;
            }
            let mut done = 0;
            while done < extent.len {
                scratch.spans.clear();
                data.read(scratch, id.to_bits(), *position + done..end, extent.len - done)?;
                for index in 0..scratch.spans.len() {
                    let piece = scratch.spans[index];
                    // SAFETY: a mapping is writable host memory with no reference to it.
                    unsafe {
                        store(
                            scratch,
                            writable(remote.part(done, piece.len())),
                            piece,
                            end >= *STREAMING_STORES_FROM,
                        )
                    }?;
                    done += piece.len();
                }
            }
            *position += extent.len;
        }
        Ok(())
    }

    /// Hands the transport the next run of bytes that is contiguous on both sides, up to `until`.
    pub(super) fn issue_piece(
        &mut self,
        uct: &mut Uct,
        (lane, transport): (LaneId, usize),
        id: RequestId,
        until: usize,
    ) -> Result<bool> {
        let (request, transport) =
            (self.requests.live(id).ok_or_else(blocked)?, &self.transports[transport]);
        let (is_put, end, extra) =
            (request.role == Role::Put, request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let position = extra.plan.issued;
        let Some(extent) = extra.extents.walk(position..until).next() else { return Ok(true) };
        let (key, limits) = (
            extra.key.clone().ok_or_else(blocked)?,
            if is_put { transport.attributes.put } else { transport.attributes.get },
        );
        let mut piece = Span::from(&[]);
        request.data.walk(position..position + extent.len, |first| {
            piece = first;
            Ok(false)
        })?;
        let uct_op = UctOp { request: id, lane, purpose: Purpose::Move };
        // Staging even a short piece of device memory costs more than waiting for a zcopy
        // completion.
        let zcopy_from = if piece.kind() == MemoryKind::Host { ZCOPY_FROM } else { 1 };
        let len = if transport.has_adapter
            && !extra.plan.must_copy
            && piece.len() >= zcopy_from.max(limits.min_zcopy)
        {
            let (piece, domain) =
                (piece.part(0, piece.len().min(limits.max_zcopy)), transport.domain.clone());
            // SAFETY: the uct operation holds the request, whose poster lent the memory, for
            // writing if it is a get.
            let posted = self.post_uct_op(uct_op, |_, token| unsafe {
                match is_put {
                    true => uct.put_zcopy(lane, &[piece], &key, extent.offset, None, Some(token)),
                    false => {
                        uct.get_zcopy(lane, &mut [writable(piece)], &key, extent.offset, token)
                    }
                }
            });
            match posted {
                Err(error) if !error.is_no_resource() => {
                    return self.prepare_for_adapter(&domain, id).map(|()| false);
                }
                posted => posted.map(|_| piece.len())?,
            }
        } else if is_put {
            self.scratch.spans.clear();
            let len = request.data.read(
                &mut self.scratch,
                id.to_bits(),
                position..end,
                extent.len.min(limits.max_bcopy),
            )?;
            uct.put_bcopy(lane, &self.scratch.spans, &key, extent.offset).map(|()| len)?
        } else {
            let piece = piece.part(0, piece.len().min(limits.max_bcopy));
            // SAFETY: as above.
            let posted = self.post_uct_op(uct_op, |_, token| unsafe {
                uct.get_bcopy(lane, &mut [writable(piece)], &key, extent.offset, token)
            });
            posted.map(|_| piece.len())?
        };
        self.requests.live(id).ok_or_else(blocked)?.extra().plan.issued += len;
        Ok(position + len == end)
    }

    pub(crate) fn put_fragment(
        &mut self,
        uct: &mut Uct,
        lane: LaneId,
        id: RequestId,
    ) -> Result<usize> {
        let (request, state) = (
            self.requests.live(id).ok_or_else(blocked)?,
            self.lanes.get(lane).ok_or_else(blocked)?,
        );
        let (end, extra) = (request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let (position, region) =
            (extra.plan.issued, extra.key.as_ref().ok_or_else(blocked)?.id().to_bytes());
        // The first extent fits in the room that a fragment has for prefixes.
        let mut room =
            self.transports[state.transport].access_fragment_of(end) + size_of::<Extent>();
        self.extents.clear();
        self.extents.extend(extra.extents.walk(position..end).map_while(|extent| {
            let len =
                extent.len.min(room.checked_sub(size_of::<Extent>()).filter(|&room| room > 0)?);
            room -= size_of::<Extent>() + len;
            Some(Extent { len, ..extent })
        }));
        let wanted = self.extents.iter().map(Piece::size).sum();
        self.scratch.spans.clear();
        self.scratch.spans.extend([Span::from(&[]); 2]);
        let len = request.data.read(&mut self.scratch, id.to_bits(), position..end, wanted)?;
        if len < wanted {
            self.extents.clear();
            self.extents.extend(extra.extents.walk(position..position + len));
        }
        let flags = flag(wire::ANSWERED, extra.plan.wants_answer)
            | flag(wire::SIGNALLED, extra.atomic.is_some())
            | flag(wire::CONTINUED, position > 0)
            | flag(wire::HUGE, end >= *STREAMING_STORES_FROM);
        let vector = wire::Vector { region, count: self.extents.len() as u32, flags };
        let prefixes = [vector.as_bytes(), Extent::bytes(&self.extents)];
        // SAFETY: both stay unchanged until `transmit` below has copied them.
        self.scratch.spans[..2].copy_from_slice(&prefixes.map(|it| unsafe { unbound(it.into()) }));
        self.transports[state.transport].fetch_ahead(&self.scratch.spans);
        self.transmit(uct, lane, (wire::PUT, id.to_bits()), 0, id)?;
        self.lanes.get_mut(lane).ok_or_else(blocked)?.written += 1;
        Ok(len)
    }

    /// Asks the target for the next extents of a get, and returns their length.
    fn ask_for_extents(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<usize> {
        let (request, owner) = (
            self.requests.live(id).ok_or_else(blocked)?,
            self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?,
        );
        let (route, extra) =
            (owner.route.ok_or_else(blocked)?, request.extra.as_mut().ok_or_else(blocked)?);
        let (position, region) =
            (extra.plan.issued, extra.key.as_ref().ok_or_else(blocked)?.id().to_bytes());
        if request.moved >= position {
            owner.rma.asked -= std::mem::take(&mut extra.plan.weight);
        }
        if owner.rma.asked >= GET_WINDOW {
            return Err(blocked());
        }
        let most = MAX_EXTENTS_PER_GET
            .min(self.transports[route.transport].fragment / size_of::<Extent>());
        self.extents.clear();
        extra.extents.append(position..request.end, most, &mut self.extents, |extent| extent);
        let vector = wire::Vector { region, count: self.extents.len() as u32, flags: 0 };
        let handoff = uct.am_bcopy(
            route.lane,
            wire::GET,
            id.to_bits(),
            &[vector.as_bytes(), Extent::bytes(&self.extents), position.as_bytes()].map(Span::from),
        )?;
        owner.rma.asked += weight_of(self.extents.len());
        extra.plan.weight += weight_of(self.extents.len());
        self.note_handoff(route.lane, handoff, RequestId::NONE);
        Ok(self.extents.iter().map(Piece::size).sum())
    }

    /// Issues an atomic, or the signal of a put once its data can no longer be overtaken.
    pub(super) fn issue_atomic(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        let route = self.endpoint(endpoint)?.route.ok_or_else(blocked)?;
        let (request, transport) =
            (self.requests.live(id).ok_or_else(blocked)?, &self.transports[route.transport]);
        let (is_signal, extra) = (request.role == Role::Put, request.extra());
        let (key, offset, op, width) = extra.atomic.clone().ok_or_else(blocked)?;
        let (data_paths, wants_answer, has_adapter) =
            (extra.plan.paths, extra.plan.wants_answer, transport.has_adapter);
        // An adapter's atomics are not atomic against the CPU's, unless it or the key says so.
        let is_coherent = transport.has(Capabilities::ATOMIC_CPU)
            || transport.has(Capabilities::ATOMIC_DEVICE)
                && key.access().contains(Access::ADAPTER_ATOMICS);
        let is_native = is_coherent
            && !extra.plan.must_emulate
            && transport.attributes.atomics(width).contains(op.kind())
            && route.method_for(uct, &key) != Method::Emulated;
        // A signal follows its emulated data on the same connection.
        let is_diverted = !is_native
            && data_paths != Paths::ORDERED
            && self.should_divert(route.lane, key.kind())?;
        let path = match (is_native, is_diverted) {
            (true, _) => Paths::NATIVE,
            (false, true) => Paths::UNORDERED,
            (false, false) => Paths::ORDERED,
        };
        if data_paths != Paths::default() && (data_paths != Paths::ORDERED || is_native) {
            self.await_confirmation(uct, endpoint, id, data_paths)?;
        }
        self.pass_fence(uct, endpoint, id, path)?;

        let fetch = wants_answer && !is_signal;
        if !is_native {
            let flags = flag(wire::ANSWERED, wants_answer) | flag(wire::FETCH, fetch);
            let atomic = wire::Atomic::new(&key, offset, op, width, flags);
            if is_diverted {
                return self.divert_atomic(uct, (endpoint, route.lane), id, atomic);
            }
            let handoff =
                uct.am_bcopy(route.lane, wire::ATOMIC, id.to_bits(), &[atomic.as_bytes().into()])?;
            self.note_handoff(route.lane, handoff, id);
            self.requests.live(id).ok_or_else(blocked)?.awaited += u32::from(fetch);
            self.lanes.get_mut(route.lane).ok_or_else(blocked)?.written += u64::from(!fetch);
            self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.counters.emulated += 1;
            self.note_atomic(route.lane, id, atomic);
            return Ok(());
        }
        let uct_op = UctOp { request: id, lane: route.lane, purpose: Purpose::Fetch };
        let posted = match fetch {
            true => self.post_uct_op(uct_op, |_, token| {
                uct.atomic(route.lane, op, width, &key, offset, Some(token))
            }),
            false => uct.atomic(route.lane, op, width, &key, offset, None),
        };
        if let (Posted::Done(value), true) = (posted?, fetch) {
            self.requests.live(id).ok_or_else(blocked)?.word = value;
        }
        self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.native_writes +=
            u64::from(!fetch);
        if is_signal && has_adapter {
            self.send_control(uct, endpoint, Control::new(wire::WAKE, 0, &()).holding(id));
        }
        Ok(())
    }
}
