//! Moving the bytes of an access: through a mapping, by the transport's own put and get, or in
//! messages that pack as many extents as fit.

use rucx_ucs::{Result, Status};
use rucx_uct::{Access, Capabilities, MemoryDomain, MemoryKind, Posted, Region, RegionSlice, Span};
use zerocopy::IntoBytes;

use super::connect::STRIPE_FROM;
use super::data::{STREAMING_STORES_FROM, store, unbound, writable};
use super::pieces::Piece;
use super::plan::{Paths, Way};
use super::pump::{Control, blocked};
use super::request::{Loan, Purpose, Role};
use super::transport::REGISTER_FROM;
use super::{Data, EndpointId, Extent, LaneId, Net, RequestId, State, wire};

/// The most operations that one step hands to a transport.
const BATCH: usize = 64;
/// Below this, an adapter's own buffers are quicker than a completion for the user's.
const ZCOPY_FROM: usize = 512;
/// The most weight that an endpoint's gets may have at the target: see [`weight_of`].
pub(super) const GET_WINDOW: usize = 64 << 10;
const MAX_EXTENTS_PER_GET: usize = 2048;

/// What a target spends on one request for `count` extents, in units of an extent.
pub(super) const fn weight_of(count: usize) -> usize {
    count + 64
}

fn flag(bit: u32, is_set: bool) -> u32 {
    if is_set { bit } else { 0 }
}

impl State {
    /// How the transport itself can reach a request's key, if it can.
    pub(super) fn native_way(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Option<Way> {
        let (route, request) = (self.endpoints.get(endpoint.0)?.route?, self.requests.live(id)?);
        let (transport, extra) = (&self.transports[route.transport], request.extra.as_ref()?);
        if !transport.has_rma
            || extra.plan.must_emulate
            || !net.reaches(route.lane, extra.key.as_ref()?)
        {
            return None;
        }
        if transport.has(Capabilities::RMA_NEEDS_MAPPING) {
            return Some(Way::Mapped);
        }
        let is_direct =
            || request.role == Role::Get && transport.has_adapter && request.data.is_attached();
        (request.role == Role::Put || request.data.is_in_place() || is_direct())
            .then_some(Way::Native)
    }

    /// Chooses the way of a put or a get, and waits until the last fence lets it be taken.
    pub(super) fn choose_way(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<Way> {
        let way = self.native_way(net, endpoint, id).unwrap_or(Way::Emulated);
        let (role, len) = self
            .requests
            .live(id)
            .map(|request| (request.role, request.end))
            .ok_or_else(blocked)?;
        let mut path = Paths::NATIVE;
        if way == Way::Emulated {
            self.consider_striping(net, endpoint, len);
            // Stripes that are still connecting may join in halfway.
            let may_stripe = len >= STRIPE_FROM && self.endpoint(endpoint)?.lanes.len() > 2;
            path = if role == Role::Get || may_stripe { Paths::UNORDERED } else { Paths::ORDERED };
        }
        self.pass_fence(net, endpoint, id, path)?;
        self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.counters.emulated +=
            u64::from(way == Way::Emulated);
        Ok(way)
    }

    /// Moves some of the data, and says whether all of it has been issued.
    pub(super) fn move_data(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
        way: Way,
    ) -> Result<bool> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (role, end, is_ordered) =
            (request.role, request.end, !request.extra().plan.paths.has(Paths::UNORDERED));
        let issued = match (way, role) {
            (Way::Emulated, Role::Put) => {
                self.send_bulk(endpoint, if is_ordered { 0 } else { end }, |state, lane| {
                    state.put_fragment(net, lane, id)
                })?
            }
            (Way::Emulated, _) => self.ask_for_extents(net, endpoint, id)?,
            _ => {
                self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.native_writes +=
                    u64::from(role == Role::Put);
                let is_issued = self.move_natively(net, endpoint, id, way)?;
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
    pub(super) fn move_natively(
        &mut self,
        net: &mut Net,
        endpoint: EndpointId,
        id: RequestId,
        way: Way,
    ) -> Result<bool> {
        let route = self.endpoint(endpoint)?.route.ok_or_else(blocked)?;
        if way == Way::Mapped {
            let key = self
                .requests
                .live(id)
                .and_then(|request| request.extra().key.as_ref())
                .ok_or_else(blocked)?;
            let mapping = net.map(route.lane, key)?;
            return self.copy_mapped(id, &mapping).map(|()| true);
        }
        net.begin_batch(route.lane)?;
        let mut issued = Ok(false);
        for _ in 0..BATCH {
            issued = self.issue_piece(net, route.lane, route.transport, id);
            if !matches!(issued, Ok(false)) {
                break;
            }
        }
        net.end_batch(route.lane).and(issued)
    }

    fn copy_mapped(&mut self, id: RequestId, mapping: &RegionSlice) -> Result<()> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (data, end, extra) =
            (&mut request.data, request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let (mover, position) = (&mut self.mover, &mut extra.plan.issued);
        let locate = |extent: &Extent| mapping.span().slice(extent.offset as usize, extent.len);
        for (index, extent) in extra.extents.list.iter().enumerate() {
            // A receive may want less than the sender offers.
            let extent = extent.part(0, extent.len.min(end - *position));
            let remote = locate(&extent)?;
            if request.role != Role::Put {
                if let Some(later) = extra.extents.list.get(index + Span::PREFETCH_AHEAD) {
                    locate(later)?.prefetch();
                }
                // SAFETY: the request is a get or a receive that has not completed.
                unsafe { data.write(mover, *position, remote) }?;
                *position += extent.len;
                continue;
            }
            let mut done = 0;
            while done < extent.len {
                mover.spans.clear();
                data.read(mover, id.to_bits(), *position + done..end, extent.len - done)?;
                for index in 0..mover.spans.len() {
                    let piece = mover.spans[index];
                    // SAFETY: a mapping is writable host memory with no reference to it.
                    unsafe {
                        store(
                            mover,
                            writable(remote.part(done, piece.len())),
                            piece,
                            end >= STREAMING_STORES_FROM,
                        )
                    }?;
                    done += piece.len();
                }
            }
            *position += extent.len;
        }
        if mapping.is_revoked() {
            Err(wire::refusal(Status::InvalidAddr.code().into()))
        } else {
            Ok(())
        }
    }

    /// Hands the transport the next run of bytes that is contiguous on both sides.
    fn issue_piece(
        &mut self,
        net: &mut Net,
        lane: LaneId,
        transport: usize,
        id: RequestId,
    ) -> Result<bool> {
        let (request, transport) =
            (self.requests.live(id).ok_or_else(blocked)?, &self.transports[transport]);
        let (is_put, end, extra) =
            (request.role == Role::Put, request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let position = extra.plan.issued;
        let Some(extent) = extra.extents.walk(position..end).next() else { return Ok(true) };
        let (key, limits) = (
            extra.key.clone().ok_or_else(blocked)?,
            if is_put { transport.attributes.put } else { transport.attributes.get },
        );
        let mut piece = Span::from(&[]);
        request.data.walk(position..position + extent.len, |first| {
            piece = first;
            Ok(false)
        })?;
        let loan = Loan { request: id, lane, purpose: Purpose::Move };
        // Copying even a short piece of device memory costs more than a completion.
        let zcopy_from = if piece.kind() == MemoryKind::Host { ZCOPY_FROM } else { 1 };
        let len = if transport.has_adapter
            && !extra.plan.must_copy
            && piece.len() >= zcopy_from.max(limits.min_zcopy)
        {
            let (piece, domain) =
                (piece.part(0, piece.len().min(limits.max_zcopy)), transport.domain.clone());
            // SAFETY: the loan holds the request, whose poster lent the memory, for writing if it is a get.
            let posted = self.lend(loan, |_, token| unsafe {
                match is_put {
                    true => net.put_zcopy(lane, &[piece], &key, extent.offset, None, Some(token)),
                    false => {
                        net.get_zcopy(lane, &mut [writable(piece)], &key, extent.offset, token)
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
            self.mover.spans.clear();
            let len = request.data.read(
                &mut self.mover,
                id.to_bits(),
                position..end,
                extent.len.min(limits.max_bcopy),
            )?;
            net.put_bcopy(lane, &self.mover.spans, &key, extent.offset).map(|()| len)?
        } else {
            let piece = piece.part(0, piece.len().min(limits.max_bcopy));
            // SAFETY: as above.
            let posted = self.lend(loan, |_, token| unsafe {
                net.get_bcopy(lane, &mut [writable(piece)], &key, extent.offset, token)
            });
            posted.map(|_| piece.len())?
        };
        self.requests.live(id).ok_or_else(blocked)?.extra().plan.issued += len;
        Ok(position + len == end)
    }

    /// The adapter does not know the buffer: registers it if that pays, and otherwise turns to copying.
    fn prepare_for_adapter(&mut self, domain: &MemoryDomain, id: RequestId) -> Result<()> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let is_worth_it = request.end >= REGISTER_FROM && request.extra().registration.is_none();
        let span = is_worth_it.then(|| {
            let region = self.register_buffer(domain, id, Access::empty())?;
            // SAFETY: the request keeps the registration for as long as it keeps the span.
            Some(unsafe { unbound(region.span()) })
        });
        let request = self.requests.live(id).ok_or_else(blocked)?;
        match span.flatten() {
            Some(span) => request.data = Data::contiguous(span),
            None => request.extra().plan.must_copy = true,
        }
        Ok(())
    }

    /// Registers a request's contiguous buffer until the request completes. Nothing is cached.
    pub(super) fn register_buffer(
        &mut self,
        domain: &MemoryDomain,
        id: RequestId,
        access: Access,
    ) -> Option<&Region> {
        let request = self.requests.live(id)?;
        let (span, slot) = (request.data.as_host()?, &mut request.extra().registration);
        if slot.is_none() {
            // SAFETY: the poster lent the memory until completion, which drops the region first.
            // Peers get no right to write, and the adapter writes only to a get's destination.
            let region = unsafe {
                self.context.uct().expose_raw(
                    span.as_ptr().cast_mut(),
                    span.len(),
                    MemoryKind::Host,
                    access,
                )
            };
            let attached = region.and_then(|region| domain.attach(&region).map(|()| region));
            *slot = attached
                .inspect_err(|error| rucx_ucs::log!(debug, %error, "a large buffer will be copied"))
                .ok();
        }
        slot.as_ref()
    }

    fn put_fragment(&mut self, net: &mut Net, lane: LaneId, id: RequestId) -> Result<usize> {
        let (request, state) = (
            self.requests.live(id).ok_or_else(blocked)?,
            self.lanes.get(lane).ok_or_else(blocked)?,
        );
        let (end, extra) = (request.end, request.extra.as_mut().ok_or_else(blocked)?);
        let (position, region) =
            (extra.plan.issued, extra.key.as_ref().ok_or_else(blocked)?.id().to_bytes());
        // The first extent fits in the room that a fragment has for prefixes.
        let mut room = self.transports[state.transport].fragment + size_of::<Extent>();
        self.extents.clear();
        self.extents.extend(extra.extents.walk(position..end).map_while(|extent| {
            let len =
                extent.len.min(room.checked_sub(size_of::<Extent>()).filter(|&room| room > 0)?);
            room -= size_of::<Extent>() + len;
            Some(Extent { len, ..extent })
        }));
        let wanted = self.extents.iter().map(Piece::size).sum();
        self.mover.spans.clear();
        self.mover.spans.extend([Span::from(&[]); 2]);
        let len = request.data.read(&mut self.mover, id.to_bits(), position..end, wanted)?;
        if len < wanted {
            self.extents.clear();
            self.extents.extend(extra.extents.walk(position..position + len));
        }
        let flags = flag(wire::ANSWERED, extra.plan.wants_answer)
            | flag(wire::SIGNALLED, extra.atomic.is_some())
            | flag(wire::HUGE, end >= STREAMING_STORES_FROM);
        let vector = wire::Vector { region, position, count: self.extents.len() as u32, flags };
        let prefixes = [vector.as_bytes(), Extent::bytes(&self.extents)];
        // SAFETY: both stay unchanged until `transmit` below has copied them.
        self.mover.spans[..2].copy_from_slice(&prefixes.map(|it| unsafe { unbound(it.into()) }));
        self.transports[state.transport].fetch_ahead(&self.mover.spans);
        self.transmit(net, lane, (wire::PUT, id.to_bits()), 0, id)?;
        self.lanes.get_mut(lane).ok_or_else(blocked)?.written += 1;
        Ok(len)
    }

    /// Asks the target for the next extents of a get, and returns their length.
    fn ask_for_extents(
        &mut self,
        net: &mut Net,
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
        self.extents.extend(extra.extents.walk(position..request.end).take(most));
        let vector = wire::Vector { region, position, count: self.extents.len() as u32, flags: 0 };
        let handoff = net.am_bcopy(
            route.lane,
            wire::GET,
            id.to_bits(),
            &[vector.as_bytes().into(), Extent::bytes(&self.extents).into()],
        )?;
        owner.rma.asked += weight_of(self.extents.len());
        extra.plan.weight += weight_of(self.extents.len());
        self.note_handoff(route.lane, handoff, RequestId::NONE);
        Ok(self.extents.iter().map(Piece::size).sum())
    }

    /// Issues an atomic, or the signal of a put once its data can no longer be overtaken.
    pub(super) fn issue_atomic(
        &mut self,
        net: &mut Net,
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
        let is_native = transport.has_rma
            && is_coherent
            && !extra.plan.must_emulate
            && transport.attributes.atomics(width).contains(op.kind())
            && net.reaches(route.lane, &key);
        let path = if is_native { Paths::NATIVE } else { Paths::ORDERED };
        if data_paths != Paths::default() && (data_paths != Paths::ORDERED || is_native) {
            self.await_confirmation(net, endpoint, id, data_paths)?;
        }
        self.pass_fence(net, endpoint, id, path)?;

        let fetch = wants_answer && !is_signal;
        if !is_native {
            let flags = flag(wire::ANSWERED, wants_answer) | flag(wire::FETCH, fetch);
            let atomic = wire::Atomic::new(&key, offset, op, width, flags);
            let handoff =
                net.am_bcopy(route.lane, wire::ATOMIC, id.to_bits(), &[atomic.as_bytes().into()])?;
            self.note_handoff(route.lane, handoff, id);
            self.requests.live(id).ok_or_else(blocked)?.awaited += u32::from(fetch);
            self.lanes.get_mut(route.lane).ok_or_else(blocked)?.written += u64::from(!fetch);
            self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.counters.emulated += 1;
            return Ok(());
        }
        let loan = Loan { request: id, lane: route.lane, purpose: Purpose::Fetch };
        let posted = match fetch {
            true => self.lend(loan, |_, token| {
                net.atomic(route.lane, op, width, &key, offset, Some(token))
            }),
            false => net.atomic(route.lane, op, width, &key, offset, None),
        };
        if let (Posted::Done(value), true) = (posted?, fetch) {
            self.requests.live(id).ok_or_else(blocked)?.word = value;
        }
        self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.native_writes +=
            u64::from(!fetch);
        if is_signal && has_adapter {
            self.tell(net, endpoint, Control::new(wire::WAKE, 0, &()).holding(id));
        }
        Ok(())
    }
}
