//! Puts, gets and atomics: checking them, and taking each through its steps.
//!
//! An access goes natively where the transport reaches the key, and as messages to the target's
//! worker where not. Accesses are started in the order of posting, and complete in any.

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Access, Capabilities, RegionSlice, RemoteKey, Span, SpanMut};

use super::data::writable;
use super::plan::{Phase, Way};
use super::pump::{Step, blocked};
use super::request::{Request, Role, Stage};
use super::transport::Transport;
use super::types::rebuilt;
use super::{
    Atomic, Core, Data, EndpointId, Extent, LaneId, Net, Outcome, Place, Posted, PutOptions,
    RequestId, State,
};

impl Core {
    /// Writes `data` to a peer's region. Unless it is acknowledged, completion means only that the
    /// buffer may be reused; a flush says when the bytes are there, and whether the target refused.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        endpoint: EndpointId,
        data: Data,
        key: &RemoteKey,
        place: Place<'_>,
        options: PutOptions<'_>,
    ) -> Result<Posted> {
        let data = match (data.into_host(), place, options.acknowledged, options.signal) {
            (Ok(span), Place::At(offset), false, None) => {
                let posted = match self.try_put(endpoint, span, key, offset) {
                    true => Some(RequestId::NONE),
                    false => self.put_at_once(endpoint, span, key, offset),
                };
                match posted {
                    Some(id) => return Ok(Posted::of(id)),
                    None => Data::contiguous(span),
                }
            }
            (data, ..) => data.map_or_else(|data| data, Data::contiguous),
        };
        let id = self.access(endpoint, Role::Put, data, Some((key, place)), options)?;
        Ok(self.posted(id))
    }

    /// Issues a plain put within the call, if nothing is in the way.
    #[inline(never)]
    fn put_at_once(
        &mut self,
        endpoint: EndpointId,
        data: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        if let Some((lane, _)) = self.immediate_lane(endpoint, key)
            && self.net.put_bcopy(lane, &[data], key, offset).is_ok()
        {
            self.state.note_immediate(endpoint, true).bytes_put += data.len() as u64;
            return Some(RequestId::NONE);
        }
        self.put_whole(endpoint, data, key, offset)
    }

    /// Reads from a peer's region into `data`.
    ///
    /// # Safety
    ///
    /// See the [module](super).
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        endpoint: EndpointId,
        data: Data,
        key: &RemoteKey,
        place: Place<'_>,
    ) -> Result<Posted> {
        let data = match (data.into_host(), place) {
            (Ok(span), Place::At(offset)) => {
                // SAFETY: the caller lends the memory for writing.
                let posted = match self.try_get(endpoint, unsafe { writable(span) }, key, offset) {
                    true => Some(RequestId::NONE),
                    // SAFETY: as above.
                    false => self.get_at_once(endpoint, unsafe { writable(span) }, key, offset),
                };
                match posted {
                    Some(id) => return Ok(Posted::of(id)),
                    None => Data::contiguous(span),
                }
            }
            (data, _) => data.map_or_else(|data| data, Data::contiguous),
        };
        let id =
            self.access(endpoint, Role::Get, data, Some((key, place)), PutOptions::default())?;
        Ok(self.posted(id))
    }

    /// The same for a get, which keeps `buffer` until its request completes.
    #[inline(never)]
    fn get_at_once(
        &mut self,
        endpoint: EndpointId,
        mut buffer: SpanMut<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        if let Some((lane, _)) = self.immediate_lane(endpoint, key)
            && self.net.get_short(lane, buffer.reborrow(), key, offset).is_ok()
        {
            self.state.note_immediate(endpoint, false).bytes_got += buffer.len() as u64;
            return Some(RequestId::NONE);
        }
        self.get_whole(endpoint, buffer.as_span(), key, offset)
    }

    /// Updates a word of a peer's region. With `fetch`, the outcome has its old value; without, it
    /// completes like a put. It is atomic against the target's CPU and every peer, over any transport.
    #[inline(always)]
    pub fn atomic(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic<'_>,
        fetch: bool,
    ) -> Result<Posted> {
        match self.try_atomic(endpoint, &atomic) {
            Some(old) => Ok(Posted::Done(Outcome {
                word: if fetch { old } else { 0 },
                ..Outcome::default()
            })),
            None => rebuilt(self.post_atomic(endpoint, atomic, fetch)),
        }
    }

    #[inline(never)]
    fn post_atomic(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic<'_>,
        fetch: bool,
    ) -> Result<Posted> {
        let Atomic { key, offset, op, width } = atomic;
        if let Some((lane, transport)) = self.immediate_lane(endpoint, key)
            && transport.has(Capabilities::ATOMIC_CPU)
            && let Ok(rucx_uct::Posted::Done(word)) =
                self.net.atomic(lane, op, width, key, offset, Some(0))
        {
            self.state.note_immediate(endpoint, true).atomics += 1;
            return Ok(Posted::Done(Outcome {
                word: if fetch { word } else { 0 },
                ..Outcome::default()
            }));
        }
        if let Some(id) = self.atomic_whole(endpoint, atomic, fetch) {
            return Ok(self.posted(id));
        }
        self.access(
            endpoint,
            Role::Atomic,
            Data::empty(),
            None,
            PutOptions { acknowledged: fetch, signal: Some(atomic) },
        )
        .map(|id| self.posted(id))
    }

    /// Maps a peer's [allocation](crate::Context::allocate) into this process. `None` means not yet:
    /// ask again after some progress. The peer need not make any.
    pub fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<Option<RegionSlice>> {
        let Some(route) = self.state.open_endpoint(endpoint)?.route else { return Ok(None) };
        match self.net.map(route.lane, key) {
            Err(error) if error.is_no_resource() => Ok(None),
            mapped => mapped.map(Some),
        }
    }

    /// Wakes the peer's worker if it sleeps, so that it sees earlier stores through a mapping.
    #[inline]
    pub fn wake_peer(&mut self, endpoint: EndpointId) -> Result<()> {
        self.state
            .open_endpoint(endpoint)?
            .route
            .map_or(Ok(()), |route| self.net.wake_peer(route.lane))
    }

    /// The lane on which an access to `key` is loads and stores, if nothing must come before it.
    #[inline(always)]
    fn immediate_lane(&self, id: EndpointId, key: &RemoteKey) -> Option<(LaneId, &Transport)> {
        let endpoint =
            self.state.endpoints.get(id.0).filter(|endpoint| endpoint.rma.is_clear_for_native())?;
        let route = endpoint.open_route()?;
        let transport = &self.state.transports[route.transport];
        let reaches = if transport.has(Capabilities::RMA_NEEDS_MAPPING) {
            key.is_mappable()
        } else {
            key.kind() == rucx_uct::MemoryKind::Host
        };
        (transport.has_rma && transport.has(Capabilities::GET_SHORT) && reaches)
            .then_some((route.lane, transport))
    }

    #[inline(never)]
    fn access(
        &mut self,
        endpoint: EndpointId,
        role: Role,
        data: Data,
        target: Option<(&RemoteKey, Place<'_>)>,
        options: PutOptions<'_>,
    ) -> Result<RequestId> {
        let (state, len) = (&mut self.state, data.len());
        if let Some((key, place)) = target {
            check_place(
                key,
                place,
                len,
                if role == Role::Put { Access::WRITE } else { Access::READ },
            )?;
        }
        options
            .signal
            .map_or(Ok(()), |atomic| atomic.key.check_atomic(atomic.offset, atomic.width))?;
        state.check_queueing()?;
        let counters = &mut state.endpoint_with_room(endpoint)?.counters;
        *(if role == Role::Put { &mut counters.bytes_put } else { &mut counters.bytes_got }) +=
            len as u64;
        counters.atomics += u64::from(options.signal.is_some());

        let mut extra = state.requests.new_extra();
        match target.map(|(_, place)| place) {
            Some(Place::At(offset)) => extra.extents.list.push(Extent { offset, len }),
            Some(Place::Extents(extents)) => extra.extents.list.extend_from_slice(extents),
            None => {}
        }
        extra.key = target.map(|(key, _)| key.clone());
        extra.atomic = options
            .signal
            .map(|Atomic { key, offset, op, width }| (key.clone(), offset, op, width));
        extra.plan.wants_answer = options.acknowledged;
        let id = state.add_request(Request {
            extra: Some(extra),
            ..Request::new(endpoint, role, Stage::Accessing, data)
        });
        let queue = &mut state.open_endpoint(endpoint)?.rma.queue;
        queue.push_back(Some(id));
        if queue.len() == 1 {
            state.pump(&mut self.net, endpoint);
        }
        Ok(id)
    }
}

/// Checks every range before a byte moves.
fn check_place(key: &RemoteKey, place: Place<'_>, len: usize, rights: Access) -> Result<()> {
    let extents = match place {
        Place::At(offset) => return key.check(offset, len, rights),
        Place::Extents(extents) => extents,
    };
    let mut total = 0_usize;
    for (index, extent) in extents.iter().enumerate() {
        key.check(extent.offset, extent.len, rights)
            .map_err(|error| error.context(format_args!("extent {index}")))?;
        total = total.saturating_add(extent.len);
    }
    if total != len {
        return Err(Error::new(
            Status::InvalidParam,
            format!("the extents have {total} bytes, and the buffer has {len}"),
        ));
    }
    Ok(())
}

impl State {
    #[inline]
    pub(super) fn step_access(&mut self, net: &mut Net, endpoint: EndpointId) -> Option<Step> {
        let Some(id) = *self.endpoints.get(endpoint.0)?.rma.queue.front()? else {
            self.apply_fence(net, endpoint);
            return Some((RequestId::NONE, Ok(())));
        };
        let advanced = match self.requests.live(id)?.role {
            Role::Flush => self.start_flush(net, endpoint, id),
            _ => self.advance_access(net, endpoint, id),
        };
        Some((id, advanced))
    }

    /// Takes an access through its phases, as far as one fragment of data allows.
    fn advance_access(&mut self, net: &mut Net, endpoint: EndpointId, id: RequestId) -> Result<()> {
        while let Some(request) = self.requests.live(id) {
            let (role, len, extra) = (request.role, request.end, request.extra());
            let after_data = if extra.atomic.is_some() { Phase::Atomic } else { Phase::End };
            let next = match extra.plan.phase {
                Phase::Begin if len == 0 => after_data,
                Phase::Begin => Phase::Data(self.choose_way(net, endpoint, id)?),
                Phase::Data(way) => match self.move_data(net, endpoint, id, way) {
                    Ok(true) => after_data,
                    Ok(false) => return Ok(()),
                    Err(error)
                        if way != Way::Emulated
                            && !error.is_no_resource()
                            && self.can_emulate(id, &error) =>
                    {
                        Phase::Begin
                    }
                    Err(error) => return Err(error),
                },
                Phase::Atomic => self.issue_atomic(net, endpoint, id).map(|()| Phase::End)?,
                Phase::End => {
                    if role == Role::Put && extra.plan.wants_answer {
                        let paths = extra.plan.paths;
                        self.confirm(net, endpoint, id, paths)?;
                    }
                    self.leave_queue(endpoint, id);
                    return Ok(());
                }
            };
            self.requests.live(id).ok_or_else(blocked)?.extra().plan.phase = next;
        }
        Ok(())
    }

    /// Whether the target's worker might do what the transport could not, such as when there is no
    /// descriptor left for a mapping. If so, the access will not try natively again.
    fn can_emulate(&mut self, id: RequestId, error: &Error) -> bool {
        let Some(plan) = self.requests.live(id).map(|request| &mut request.extra().plan) else {
            return false;
        };
        plan.must_emulate =
            plan.issued == 0 && !matches!(error.status(), Status::InvalidAddr | Status::OutOfRange);
        plan.must_emulate
    }
}
