//! The target's side of emulated puts, gets and atomics.
//!
//! Every access is checked against the region table before memory is touched. One that is refused
//! fails for its initiator, and leaves the connection as it was.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::{
    Access, AtomicOp, Core as Uct, EndpointId as LaneId, MemoryKind, RegionBound, RegionId, Span,
    SpanMut, Target, Width,
};
use zerocopy::IntoBytes;

use super::state::{ExtentSummary, GET_WINDOW, weight_of};
use crate::buffer::data::{Data, unbound};
use crate::buffer::pieces::{Extent, Piece};
use crate::endpoint::control::Control;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{CompletionTarget, Request, Role, Stage};
use crate::wire;
use crate::worker::device_work::CopyWaiter;
use crate::worker::state::State;

/// Gets that were given up no longer count at the initiator, so the target allows for more than the window.
const MAX_SERVING: usize = 64 * GET_WINDOW;
impl State {
    /// Copies a message's extents into `self.extents`, and returns their sum and the rest.
    #[inline(always)]
    pub(crate) fn read_extents<'a>(
        &mut self,
        payload: Span<'a>,
    ) -> Result<(ExtentSummary, Span<'a>)> {
        let (wire::Range { vector, offset, len }, mut rest) = wire::split(payload)?;
        let (mut end, mut len) = (offset.saturating_add(len as u64), len);
        self.extents.clear();
        self.extents.push(Extent { offset, len });
        if vector.count != 1 {
            let later = (vector.count as usize).wrapping_sub(1);
            (end, len) = self.read_later_extents(later, rest)?;
            rest = rest.part(later * size_of::<Extent>(), rest.len() - later * size_of::<Extent>());
        }
        let bound = RegionBound { region: RegionId::from_bytes(vector.region), end };
        Ok((ExtentSummary { bound, len, flags: vector.flags }, rest))
    }

    /// Adds `count` extents to the first. Returns where they all end, and their total length.
    #[inline(never)]
    fn read_later_extents(&mut self, count: usize, bytes: Span<'_>) -> Result<(u64, usize)> {
        if count > bytes.len() / size_of::<Extent>() {
            return Err(wire::violation("a truncated list of extents"));
        }
        self.extents.resize(1 + count, Extent::default());
        wire::split_into(bytes, Extent::bytes_mut(&mut self.extents[1..]))?;
        Ok(self.extents.iter().fold((0, 0), |(end, sum), &Extent { offset, len }| {
            (end.max(offset.saturating_add(len as u64)), len.saturating_add(sum))
        }))
    }

    /// Checks an access that outlasts one copy, or that needs the worker's state meanwhile.
    pub(crate) fn resolve(&self, bound: RegionBound, rights: Access) -> Result<Target> {
        self.context.uct().resolve(bound.region, 0, bound.end as usize, rights)
    }

    pub(crate) fn on_put(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        payload: Span<'_>,
    ) -> Result<()> {
        let (ExtentSummary { bound, len, flags }, bytes) = self.read_extents(payload)?;
        if len != bytes.len() {
            return Err(wire::violation("a put whose extents and bytes differ in length"));
        }
        if self.continues_refused_put(lane, word, flags) {
            return Ok(());
        }
        let copy = |mut destination: SpanMut<'_>, source: Span<'_>| match flags & wire::HUGE != 0
            && source.len() >= 4096
        {
            true => destination.stream_from(source),
            false => destination.copy_from(source),
        };
        let is_written = self.accessor.write(
            bound,
            Access::WRITE,
            #[inline(always)]
            |region| match region.kind() {
                MemoryKind::Host => scatter(&self.extents, region, bytes, copy).map(|()| true),
                _ => Ok(false),
            },
        );
        let stage =
            |is_written| if is_written { Ok(()) } else { self.stage_put(lane, bound, bytes) };
        match is_written.and_then(stage) {
            Ok(()) => self.count(endpoint, |counters| counters.peer_bytes_put += len as u64),
            Err(error) => self.refuse(uct, endpoint, lane, word, flags, error.status()),
        }
        Ok(())
    }

    /// Whether this is a later fragment of a put that was refused. Its initiator may have the error
    /// already, so it must not land, even if a stable key works again by now.
    #[inline]
    pub(crate) fn continues_refused_put(&self, lane: LaneId, word: u64, flags: u32) -> bool {
        flags & wire::CONTINUED != 0
            && self.lanes.get(lane).is_some_and(|lane| lane.refused == word)
    }

    /// Does not wait for the device, so that a put's fragments overlap and go to it in batches.
    #[inline(never)]
    fn stage_put(&mut self, lane: LaneId, bound: RegionBound, bytes: Span<'_>) -> Result<()> {
        self.resolve(bound, Access::WRITE)?.write(|region| {
            let MemoryKind::Device(ordinal) = region.kind() else {
                unreachable!("an id names one kind of memory")
            };
            self.watch_revocations();
            let extents = std::mem::take(&mut self.extents);
            let staged = self.write_behind(lane, |batcher| {
                // SAFETY: revoking the region waits for the batcher.
                scatter(&extents, region, bytes, |to, from| unsafe {
                    batcher.write(ordinal, to, from)
                })
            });
            self.extents = extents;
            staged
        })
    }

    /// Reports a refusal once: to the operation's request if that waits, and otherwise to the next flush.
    pub(crate) fn refuse(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: LaneId,
        word: u64,
        flags: u32,
        status: Status,
    ) {
        self.spread_device_failure();
        let Some(lane) = self.lanes.get_mut(id).filter(|lane| lane.refused != word) else { return };
        lane.refused = word;
        if flags & wire::ANSWERED != 0 {
            self.send_control(uct, endpoint, Control::reply(word, status, 0).on(id));
        } else if !std::mem::replace(&mut lane.has_reported_fault, true)
            || flags & wire::SIGNALLED != 0
        {
            self.send_control(
                uct,
                endpoint,
                Control::new(wire::FAULT, word, &i64::from(status.code())).on(id),
            );
        }
    }

    pub(crate) fn on_sync(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        written: u64,
    ) {
        let Some(state) = self.lanes.get_mut(lane) else { return };
        state.has_reported_fault = false;
        if !state.device_writes.is_empty() {
            let tickets = state.device_writes.clone();
            return self.await_copies(tickets, CopyWaiter::Sync(endpoint, lane, word, written));
        }
        self.send_control(uct, endpoint, Control::new(wire::SYNCED, word, &written).on(lane));
    }

    /// Answers a `SYNC` that has waited for a device's copies, up to the ticket `end`.
    pub(crate) fn on_writes_ended(
        &mut self,
        uct: &mut Uct,
        (endpoint, lane): (EndpointId, LaneId),
        end: u64,
        (word, written): (u64, u64),
        result: Result<()>,
    ) {
        let Some(state) = self.lanes.get_mut(lane) else { return };
        state.device_writes.start = state.device_writes.start.max(end);
        if let Err(error) = result {
            rucx_ucs::log!(warn, %error, "a peer's put has not reached device memory");
            // The `REPLY` fails a put that waits for one, and the `FAULT` those that only a flush
            // confirms.
            let fault = Control::new(wire::FAULT, word, &i64::from(error.status().code()));
            self.send_control(uct, endpoint, Control::reply(word, error.status(), 0).on(lane));
            self.send_control(uct, endpoint, fault.on(lane));
        }
        self.send_control(uct, endpoint, Control::new(wire::SYNCED, word, &written).on(lane));
    }

    pub(crate) fn on_atomic(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        atomic: wire::Atomic,
    ) -> Result<()> {
        let responder = self.lanes.get_mut(lane).and_then(|lane| lane.responder.take());
        let responder = responder.or_else(|| uct.responder(lane));
        let mut apply = || self.apply_atomic(uct, endpoint, lane, word, atomic);
        let outcome = match &responder {
            Some(responder) => responder.on_message(apply),
            None => apply().map(|_| None),
        };
        if let Some(lane) = self.lanes.get_mut(lane) {
            lane.responder = responder;
        }
        if let Some((number, status)) = outcome? {
            let code = i64::from(status.code());
            let refusal = match atomic.flags & wire::ANSWERED {
                0 => Control::new(wire::FAULT, word, &[code, number as i64]),
                _ => Control::reply(word, status, 0),
            };
            self.send_control(uct, endpoint, refusal.on(lane));
        }
        Ok(())
    }

    /// Says whether the atomic took effect.
    fn apply_atomic(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        lane: LaneId,
        word: u64,
        atomic: wire::Atomic,
    ) -> Result<bool> {
        let (op, width) = atomic.operation()?;
        // The signal of a put whose data was refused.
        if self.lanes.get(lane).is_some_and(|lane| lane.refused == word) {
            return Ok(false);
        }
        let end = atomic.offset.saturating_add(width.bytes() as u64);
        let bound = RegionBound { region: RegionId::from_bytes(atomic.region), end };
        let offset = atomic.offset as usize;
        let on_host = self.accessor.write(bound, Access::ATOMIC, |region| match region.kind() {
            MemoryKind::Host => region.slice(offset, width.bytes())?.apply(op, width).map(Some),
            _ => Ok(None),
        });
        uct.prepare_reply();
        let applied = on_host.transpose().unwrap_or_else(|| {
            let target = self.resolve(bound, Access::ATOMIC)?;
            target.write(|it| self.apply_on_device(it.slice(offset, width.bytes())?, op, width))
        });
        let has_effect = applied.is_ok();
        self.count(endpoint, |counters| counters.peer_atomics += u64::from(has_effect));
        match applied {
            Ok(old) if atomic.flags & wire::FETCH != 0 => {
                self.send_control(uct, endpoint, Control::reply(word, Status::Ok, old))
            }
            Ok(_) => {}
            Err(error) => self.refuse(uct, endpoint, lane, word, atomic.flags, error.status()),
        }
        // Whoever waits for this word should see it before the next message changes it again.
        uct.pause();
        Ok(has_effect)
    }

    /// Atomic against every other peer, though not against the device's own kernels.
    #[inline(never)]
    fn apply_on_device(&mut self, memory: SpanMut<'_>, op: AtomicOp, width: Width) -> Result<u64> {
        let _turn = self.context.lock_device_atomics();
        let (stagers, source, mut word) = (&mut self.scratch.stagers, memory.as_span(), 0_u64);
        stagers.settle()?;
        let mut copy = SpanMut::from(word.as_mut_bytes());
        // SAFETY: nothing is read ahead.
        copy.copy_from(unsafe {
            stagers
                .read(source.kind(), 0, 0..width.bytes(), false, &mut |_, _, visit| visit(source))
        }?)?;
        let old = copy.apply(op, width)?;
        // SAFETY: the stagers are settled next, while the region is still there.
        let written = unsafe { stagers.write(memory, copy.as_span().part(0, width.bytes())) };
        stagers.settle().and(written).map(|()| old)
    }

    pub(crate) fn on_get(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        word: u64,
        payload: Span<'_>,
    ) -> Result<()> {
        let (ExtentSummary { bound, len, .. }, rest) = self.read_extents(payload)?;
        let (position, _) = wire::split::<usize>(rest)?;
        uct.prepare_reply();
        let owner = self.endpoints.get_mut(endpoint.0).ok_or(Status::NotConnected)?;
        if len == 0
            || position.checked_add(len).is_none_or(|end| end > isize::MAX as usize)
            || owner.rma.serving > MAX_SERVING
        {
            return Err(wire::violation("more gets than can be answered"));
        }
        // A get of one fragment of host memory is answered at once, if nothing is ahead of it.
        if let (Some(route), &[extent]) = (&owner.route, &self.extents[..])
            && owner.control.is_empty()
            && owner.bulk.is_empty()
            && route.fits(len)
            && let lane = route.lane
            && let Ok(handoff) = self.accessor.read(
                bound,
                #[inline(always)]
                |region| {
                    let bytes =
                        region.part(extent.offset as usize, len).as_host().ok_or_else(blocked)?;
                    uct.am_bcopy(
                        lane,
                        wire::DATA,
                        word,
                        &[position.as_bytes().into(), bytes.span()],
                    )
                },
            )
        {
            owner.counters.peer_bytes_got = owner.counters.peer_bytes_got.wrapping_add(len as u64);
            self.lanes.get_mut(lane).into_iter().for_each(|lane| lane.bulk_bytes += len as u64);
            self.note_handoff(lane, handoff, RequestId::NONE);
            return Ok(());
        }
        self.queue_answer(uct, endpoint, word, bound, (position, len))
    }

    /// Has a get answered from the bulk queue, or refuses it.
    #[inline(never)]
    fn queue_answer(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        word: u64,
        bound: RegionBound,
        (position, len): (usize, usize),
    ) -> Result<()> {
        let target = match self.resolve(bound, Access::READ) {
            Ok(target) => target,
            Err(error) => {
                self.send_control(uct, endpoint, Control::reply(word, error.status(), 0));
                return Ok(());
            }
        };
        self.count(endpoint, |it| it.peer_bytes_got = it.peer_bytes_got.wrapping_add(len as u64));
        let weight = weight_of(self.extents.len());
        let mut extra = self.requests.new_extra();
        extra.extents.list.extend_from_slice(&self.extents);
        (extra.target, extra.plan.weight, extra.plan.issued) = (Some(target), weight, position);
        let request = Request::new(endpoint, Role::Serve, Stage::Pushing, Data::empty());
        let id = self.add_request(Request {
            target: CompletionTarget::Detached,
            peer: word,
            end: len,
            extra: Some(extra),
            ..request
        });
        let owner = self.endpoints.get_mut(endpoint.0).ok_or(Status::NotConnected)?;
        owner.rma.serving += weight;
        owner.bulk.push_back(id);
        self.schedule(endpoint);
        Ok(())
    }

    /// Sends the next fragment of the answer to a get, whose `issued` is where that belongs.
    pub(crate) fn serve_fragment(
        &mut self,
        uct: &mut Uct,
        lane: LaneId,
        id: RequestId,
    ) -> Result<usize> {
        let (request, state) = (
            self.requests.live(id).ok_or_else(blocked)?,
            self.lanes.get(lane).ok_or_else(blocked)?,
        );
        let (rest, receiver, extra) =
            (request.moved..request.end, request.peer, request.extra.as_mut().ok_or_else(blocked)?);
        let transport = &self.transports[state.transport];
        let most = rest.len().min(transport.access_fragment_of(rest.end));
        let (offset, extents, scratch) =
            (extra.plan.issued + rest.start, &mut extra.extents, &mut self.scratch);
        let (len, handoff) = extra.target.as_ref().ok_or_else(blocked)?.read(|region| {
            // SAFETY: the pieces are sent before the region's lock is released.
            let region = unsafe { unbound(region) };
            let piece = |extent: Extent| region.part(extent.offset as usize, extent.len);
            scratch.spans.clear();
            // SAFETY: `offset` outlives the send below.
            scratch.spans.push(unsafe { unbound(offset.as_bytes().into()) });
            let mut len = most;
            if region.kind() == MemoryKind::Host {
                extents.append(
                    rest.start..rest.start + most,
                    usize::MAX,
                    &mut scratch.spans,
                    piece,
                );
                transport.fetch_ahead(&scratch.spans);
            } else {
                // SAFETY: nothing is read ahead, since the region may go once this closure returns.
                let staged = unsafe {
                    scratch.stagers.read(
                        region.kind(),
                        id.to_bits(),
                        rest,
                        false,
                        &mut |start, len, visit| {
                            extents
                                .walk(start..start + len)
                                .try_for_each(|extent| visit(piece(extent)))
                        },
                    )
                }?;
                len = most.min(staged.len());
                // SAFETY: the stagers are not used again before the send below.
                scratch.spans.push(unsafe { unbound(staged.part(0, len)) });
            }
            Ok((len, uct.am_bcopy(lane, wire::DATA, receiver, &scratch.spans)?))
        })?;
        self.note_handoff(lane, handoff, RequestId::NONE);
        Ok(len)
    }
}

/// Has `copy` store `bytes` in the `extents` of `region`, one after the other.
#[inline(always)]
fn scatter(
    extents: &[Extent],
    mut region: SpanMut<'_>,
    bytes: Span<'_>,
    mut copy: impl FnMut(SpanMut<'_>, Span<'_>) -> Result<()>,
) -> Result<()> {
    let mut position = 0;
    extents.iter().try_for_each(|&Extent { offset, len }| {
        position += len;
        copy(region.reborrow().slice(offset as usize, len)?, bytes.part(position - len, len))
    })
}
