//! Coalescing the short gets that wait behind many others.
//!
//! One message each would fill the rings with a few dozen, and have the target store a request for
//! each of the rest. So gets from one region that follow each other become the extents of one internal
//! get, a batch, which takes its turn in the endpoint's queue. The batch has no buffer: its bytes go to
//! its members, each of which is a request that can be abandoned by itself.
#![allow(unsafe_code)]

use rucx_ucs::Error;
use rucx_uct::{Access, Core as Uct, MemoryKind, RemoteKey, Span};

use super::state::{Method, Phase};
use crate::buffer::data::Data;
use crate::buffer::pieces::{Extent, Piece};
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{CompletionTarget, Request, Role, Stage};
use crate::worker::state::{Core, State};

/// With this many accesses unanswered, a get loses nothing by waiting for the next few.
const COALESCE_FROM: usize = 16;
/// A batch leaves at this many members or with a fragment of bytes, so the target works meanwhile.
const MAX_MEMBERS: usize = 128;
/// A get is short if this many fit in a fragment.
const MIN_PER_FRAGMENT: usize = 8;

impl Core {
    /// Makes an emulated get a member of a batch, if it is short and others are ahead of it. A batch
    /// leaves when it is full, or with the endpoint's next other access or progress.
    #[inline(always)]
    pub(super) fn coalesce_get(
        &mut self,
        id: EndpointId,
        buffer: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let rma = &self.state.endpoints.get(id.0)?.rma;
        if rma.in_flight.len() < COALESCE_FROM && rma.queue.is_empty() {
            return None;
        }
        self.join_batch(id, buffer, key, offset)
    }

    #[inline(never)]
    fn join_batch(
        &mut self,
        id: EndpointId,
        buffer: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let (state, uct, len) = (&mut self.state, &mut self.uct, buffer.len());
        let route = *state.endpoints.get(id.0)?.open_route()?;
        let transport = &state.transports[route.transport];
        let fragment = transport.fragment;
        if !(1..=fragment / MIN_PER_FRAGMENT).contains(&len)
            || state.refuses_to_queue
            || key.kind() != MemoryKind::Host
            || transport.method_for(uct, route.lane, key) != Method::Emulated
        {
            return None;
        }
        key.check(offset, len, Access::READ).ok()?;
        let batch = match state.open_batch(id) {
            Some((batch, request)) => {
                let (bytes, extra) = (request.end, request.extra());
                let is_alike = extra.key.as_ref().is_some_and(|it| it.id() == key.id());
                if is_alike && bytes + len <= fragment && extra.members.len() < MAX_MEMBERS {
                    batch
                } else {
                    state.send_pending(uct, id);
                    // Gets that alternate between regions would each pay for a batch.
                    is_alike.then_some(())?;
                    state.begin_batch(id, key)?
                }
            }
            None => state.begin_batch(id, key)?,
        };
        let member = state.add_request_with(id, || {
            Request::new(id, Role::Get, Stage::Receiving, Data::contiguous(buffer))
        });
        let request = state.requests.live(batch).expect("it is in the queue");
        request.end += len;
        let extra = request.extra();
        extra.extents.list.push(Extent { offset, len });
        extra.members.push(member);
        // The batch counts as one emulated access when it leaves.
        let is_further = extra.members.len() > 1;
        let counters = &mut state.endpoints.get_mut(id.0).expect("it was just used").counters;
        counters.bytes_got += len as u64;
        counters.emulated += u64::from(is_further);
        Some(member)
    }
}

impl State {
    /// The last access in the endpoint's queue, if it is a batch that has not begun.
    #[inline]
    pub(super) fn open_batch(&mut self, id: EndpointId) -> Option<(RequestId, &mut Request)> {
        let last = (*self.endpoints.get(id.0)?.rma.queue.back()?)?;
        let request = self.requests.live(last).filter(|it| it.is_batch())?;
        (request.extra().plan.phase == Phase::Begin).then_some((last, request))
    }

    fn begin_batch(&mut self, id: EndpointId, key: &RemoteKey) -> Option<RequestId> {
        self.endpoint_with_room(id).ok()?;
        let mut extra = self.requests.new_extra();
        (extra.key, extra.plan.must_emulate) = (Some(key.clone()), true);
        let batch = self.add_request(Request {
            target: CompletionTarget::Detached,
            is_internal: true,
            extra: Some(extra),
            ..Request::new(id, Role::Get, Stage::Accessing, Data::empty())
        });
        self.endpoints.get_mut(id.0)?.rma.queue.push_back(Some(batch));
        self.schedule(id);
        Some(batch)
    }

    /// Stores the bytes from `offset` of a batch in the buffers of those members that still wait.
    pub(crate) fn unpack_batch(
        &mut self,
        uct: &mut Uct,
        id: RequestId,
        offset: usize,
        bytes: Span<'_>,
    ) {
        let Some(extra) = self.requests.live(id).and_then(|it| it.extra.take()) else { return };
        let mut end = 0;
        for (&member, extent) in extra.members.iter().zip(&extra.extents.list) {
            let start = end;
            end += extent.len;
            let (from, to) = (start.max(offset), end.min(offset + bytes.len()));
            if from < to {
                // SAFETY: a member is a get.
                unsafe {
                    self.unpack(uct, member, from - start, bytes.part(from - offset, to - from))
                };
            }
        }
        self.requests.live(id).expect("only members can have ended").extra = Some(extra);
    }

    /// Ends the members of a batch as it has ended.
    pub(crate) fn end_members(&mut self, members: &[RequestId], error: Option<&Error>) {
        for &member in members {
            if let Some(error) = error {
                self.note_refused_get(member, error);
                self.requests
                    .live(member)
                    .into_iter()
                    .for_each(|it| it.error = Some(error.clone()));
            }
            self.complete(member);
        }
    }
}
