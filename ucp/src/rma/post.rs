//! Puts, gets and atomics: checking them, and taking each through its steps.
//!
//! An access goes natively where the transport reaches the key, and as messages to the target's
//! worker where not. Accesses are started in the order of posting, and complete in any.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Access, Core as Uct, RegionSlice, RemoteKey};

use super::arguments::{Atomic, Place, PutOptions};
use super::state::{Method, Phase};
use crate::buffer::data::{Data, writable};
use crate::buffer::pieces::Extent;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::outcome::{Outcome, Posted};
use crate::request::record::{Request, Role, Stage};
use crate::worker::state::{Core, State};

impl Core {
    /// Writes `data` to a peer's region. Unless it is acknowledged, completion means only that the
    /// buffer may be reused; a flush says when the bytes are there, and whether the target refused.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        endpoint: EndpointId,
        data: Data,
        key: &RemoteKey,
        place: Place<'_>,
        options: PutOptions<'_>,
    ) -> Result<Posted> {
        let data = match data.into_host() {
            Ok(span) => {
                if let (Place::At(offset), false, None) =
                    (place, options.acknowledged, &options.signal)
                    && let Some(id) = self.put_inline(endpoint, span, key, offset)
                {
                    return Ok(Posted::of(id));
                }
                Data::contiguous(span)
            }
            Err(data) => data,
        };
        let id = self.access(endpoint, Role::Put, data, Some((key, place)), options)?;
        Ok(self.posted(id))
    }

    /// Reads from a peer's region into `data`.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        endpoint: EndpointId,
        data: Data,
        key: &RemoteKey,
        place: Place<'_>,
    ) -> Result<Posted> {
        let data = match data.into_host() {
            Ok(span) => {
                if let Place::At(offset) = place
                    // SAFETY: the caller lends the memory for writing.
                    && let Some(id) = unsafe { self.get_inline(endpoint, writable(span), key, offset) }
                {
                    return Ok(Posted::of(id));
                }
                Data::contiguous(span)
            }
            Err(data) => data,
        };
        let id =
            self.access(endpoint, Role::Get, data, Some((key, place)), PutOptions::default())?;
        Ok(self.posted(id))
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
        if let Some(old) = self.atomic_mapped(endpoint, atomic) {
            return Ok(Posted::Done(Outcome {
                word: if fetch { old } else { 0 },
                ..Outcome::default()
            }));
        }
        let options = PutOptions { acknowledged: fetch, signal: Some(atomic) };
        let id = match self.post_atomic(endpoint, atomic, fetch) {
            Some(id) => id,
            None => self.access(endpoint, Role::Atomic, Data::empty(), None, options)?,
        };
        Ok(self.posted(id))
    }

    /// Maps a peer's [allocation](crate::Context::allocate) into this process. `None` means not yet:
    /// ask again after some progress. The peer need not make any.
    pub fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<Option<RegionSlice>> {
        let Some(route) = self.state.open_endpoint(endpoint)?.route else {
            self.dial_now(endpoint);
            return Ok(None);
        };
        match self.uct.map(route.lane, key) {
            Err(error) if error.is_no_resource() => Ok(None),
            mapped => mapped.map(|mapping| Some(mapping.into())),
        }
    }

    /// Wakes the peer's worker if it sleeps, so that it sees earlier stores through a mapping.
    #[inline]
    pub fn wake_peer(&mut self, endpoint: EndpointId) -> Result<()> {
        self.state
            .open_endpoint(endpoint)?
            .route
            .map_or(Ok(()), |route| self.uct.wake_peer(route.lane))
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
        let len = data.len();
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
        self.prepare_to_queue(endpoint)?;
        let state = &mut self.state;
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
        // Unlike other accesses in the queue, a batch may only be waiting for members.
        let follows_batch = state.has_open_batch(endpoint);
        let queue = &mut state.open_endpoint(endpoint)?.rma.queue;
        queue.push_back(Some(id));
        if queue.len() == 1 || follows_batch {
            state.send_pending(&mut self.uct, endpoint);
        }
        Ok(id)
    }
}

impl State {
    /// Takes an access through its phases, as far as one fragment of data allows.
    pub(crate) fn advance_access(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
    ) -> Result<()> {
        while let Some(request) = self.requests.live(id) {
            let (role, len, extra) = (request.role, request.end, request.extra());
            let after_data = if extra.atomic.is_some() { Phase::Atomic } else { Phase::End };
            let next = match extra.plan.phase {
                Phase::Begin if len == 0 => after_data,
                Phase::Begin => Phase::Data(self.choose_method(uct, endpoint, id)?),
                Phase::Data(method) => match self.move_data(uct, endpoint, id, method) {
                    Ok(true) => after_data,
                    Ok(false) => return Ok(()),
                    Err(error)
                        if method != Method::Emulated
                            && !error.is_no_resource()
                            && self.can_emulate(id, &error) =>
                    {
                        Phase::Begin
                    }
                    Err(error) => return Err(error),
                },
                Phase::Atomic => self.issue_atomic(uct, endpoint, id).map(|()| Phase::End)?,
                Phase::End => {
                    if role == Role::Put && extra.plan.wants_answer {
                        let paths = extra.plan.paths;
                        self.confirm(uct, endpoint, id, paths)?;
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
