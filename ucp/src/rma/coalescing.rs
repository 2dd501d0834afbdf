//! Coalescing the short gets that wait behind many others.
//!
//! One message each would fill the rings with a few dozen, and have the target store a request for
//! each of the rest. So gets from one region that follow each other become the extents of one internal
//! get, a batch, which takes its turn in the endpoint's queue. The batch has no buffer: its bytes go to
//! its members, each of which is a request that can be abandoned by itself. Only the batch belongs to
//! the endpoint, and its end is that of its members.
#![allow(unsafe_code)]

use rucx_ucs::Error;
use rucx_uct::{Access, Core as Uct, HostSpan, MemoryKind, RemoteKey, Span};

use super::state::{Accesses, Phase};
use crate::buffer::data::Data;
use crate::buffer::pieces::{Extent, Piece};
use crate::endpoint::route::Route;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{CompletionTarget, Extra, Request, Role, Stage};
use crate::request::table::Requests;
use crate::worker::state::{Core, State};

/// With this many accesses unanswered, a get loses nothing by waiting for the next few.
const COALESCE_FROM: usize = 4;
/// A batch leaves at this many members or with a fragment of bytes, so the target works meanwhile.
const MAX_MEMBERS: usize = 128;
/// A get is short if this many fit in a fragment.
const MIN_PER_FRAGMENT: usize = 8;

/// Whether an emulated get should try to [join a batch](Core::join_batch).
#[inline(always)]
pub(super) fn is_backlogged(rma: &Accesses) -> bool {
    rma.in_flight.len() >= COALESCE_FROM || !rma.queue.is_empty()
}

impl Core {
    /// Makes an emulated get a member of a batch, if it is short. A batch leaves when it is full, or
    /// with the endpoint's next other access or progress.
    #[inline(always)]
    pub(super) fn join_batch(
        &mut self,
        (id, route): (EndpointId, Route),
        buffer: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let (state, uct, len) = (&mut self.state, &mut self.uct, buffer.len());
        let fragment = route.fragment as usize;
        if !(1..=fragment / MIN_PER_FRAGMENT).contains(&len)
            || state.refuses_to_queue
            || key.kind() != MemoryKind::Host
        {
            return None;
        }
        key.check(offset, len, Access::READ).ok()?;
        if let Some(member) = state.add_member(id, fragment, buffer, key, offset) {
            return Some(member);
        }
        state.begin_batch(uct, id, key)?;
        state.add_member(id, fragment, buffer, key, offset)
    }
}

/// The length and the members of the last access in the queue, if it is a batch that has not begun.
#[inline(always)]
fn open_batch<'a>(
    rma: &Accesses,
    requests: &'a mut Requests,
) -> Option<(&'a mut usize, &'a mut Extra)> {
    let request = requests.live((*rma.queue.back()?)?).filter(|it| it.is_batch())?;
    let extra = request.extra.as_deref_mut().filter(|extra| extra.plan.phase == Phase::Begin)?;
    Some((&mut request.end, extra))
}

#[inline(always)]
fn is_for(batch: &Extra, key: &RemoteKey) -> bool {
    batch.key.as_ref().is_some_and(|it| it.id() == key.id())
}

impl State {
    /// Whether the last access in the endpoint's queue is a batch that has not begun.
    pub(super) fn has_open_batch(&mut self, id: EndpointId) -> bool {
        let endpoint = self.endpoints.get(id.0);
        endpoint.is_some_and(|endpoint| open_batch(&endpoint.rma, &mut self.requests).is_some())
    }

    /// Adds a get to the endpoint's open batch, if that is for its region and has room.
    #[inline(always)]
    fn add_member(
        &mut self,
        id: EndpointId,
        fragment: usize,
        buffer: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Option<RequestId> {
        let (endpoint, member) = (self.endpoints.get_mut(id.0)?, self.requests.next_id());
        let ((end, extra), len) = (open_batch(&endpoint.rma, &mut self.requests)?, buffer.len());
        if !is_for(extra, key) || *end + len > fragment || extra.members.len() == MAX_MEMBERS {
            return None;
        }
        // The batch counts as one emulated access when it leaves.
        endpoint.counters.emulated += u64::from(!extra.members.is_empty());
        endpoint.counters.bytes_got += len as u64;
        *end += len;
        extra.extents.list.push(Extent { offset, len });
        extra.members.push(member);
        self.requests.insert_with(
            #[inline(always)]
            || {
                Request::new(
                    EndpointId::NONE,
                    Role::Get,
                    Stage::Receiving,
                    Data::contiguous(buffer),
                )
            },
        );
        Some(member)
    }

    /// Sends the open batch, if any, and begins another.
    #[inline(never)]
    fn begin_batch(&mut self, uct: &mut Uct, id: EndpointId, key: &RemoteKey) -> Option<()> {
        if let Some((_, extra)) = open_batch(&self.endpoints.get(id.0)?.rma, &mut self.requests) {
            let is_alike = is_for(extra, key);
            self.send_pending(uct, id);
            // Gets that alternate between regions would each pay for a batch.
            is_alike.then_some(())?;
        }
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
        Some(())
    }

    /// Stores the bytes from `offset` of a batch in the buffers of those members that still wait,
    /// and completes those that they fill.
    #[inline(never)]
    pub(crate) fn unpack_batch(&mut self, id: RequestId, mut offset: usize, bytes: HostSpan<'_>) {
        let Some(mut extra) = self.requests.live(id).and_then(|it| it.extra.take()) else { return };
        let (mut rest, mut filled) = (bytes.span(), 0);
        for (&member, &Extent { len, .. }) in extra.members.iter().zip(&extra.extents.list) {
            if offset >= len {
                offset -= len;
                continue;
            }
            let (start, missing) = (offset, len - std::mem::take(&mut offset));
            let part = rest.get(0, missing).unwrap_or(rest);
            rest = rest.part(part.len(), rest.len() - part.len());
            let mut request = self.requests.live(member);
            // SAFETY: a member is a get that has not completed.
            let is_written =
                request.as_mut().is_none_or(|it| unsafe { it.data.try_write(start, part) });
            debug_assert!(is_written, "a member's buffer is one short range of host memory");
            if part.len() < missing {
                break;
            }
            filled += 1;
            if let Some(request) = request {
                request.stage = Stage::Done;
                let target = request.target;
                self.report(member, EndpointId::NONE, target, Some((0, 0)));
            }
        }
        if filled == extra.members.len() {
            extra.members.clear();
        }
        self.requests.live(id).expect("only members can have ended").extra = Some(extra);
    }

    /// Ends the remaining members of a batch on `endpoint` as it has ended.
    pub(crate) fn end_members(
        &mut self,
        endpoint: EndpointId,
        members: &[RequestId],
        error: Option<&Error>,
    ) {
        for &member in members {
            error.into_iter().for_each(|error| self.note_refused_get(member, endpoint, error));
            let Some(request) = self.requests.live(member) else { continue };
            (request.stage, request.error) = (Stage::Done, error.cloned());
            let target = request.target;
            self.report(member, EndpointId::NONE, target, error.is_none().then_some((0, 0)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Context, WorkerOptions};

    #[test]
    fn an_answer_in_two_fragments_completes_each_member_when_it_is_full() {
        let context = Context::new(Config::default().with("TLS", "self").unwrap()).unwrap();
        let (lens, answer) = ([3, 1, 5, 2], *b"abcdefghijk");
        for cut in 0..=answer.len() {
            let mut core = Core::new(&context, &WorkerOptions::new()).unwrap();
            let (mut buffers, mut extra) =
                (lens.map(|len| vec![0_u8; len]), Box::<Extra>::default());
            for buffer in &mut buffers {
                // SAFETY: the buffer is not used until its request has completed.
                let data = unsafe { Data::host(buffer.as_mut_ptr(), buffer.len()) };
                extra.extents.list.push(Extent { offset: 0, len: data.len() });
                let member = Request::new(EndpointId::NONE, Role::Get, Stage::Receiving, data);
                extra.members.push(core.state.add_request(member));
            }
            let members = extra.members.clone();
            let batch = Request::new(EndpointId::NONE, Role::Get, Stage::Receiving, Data::empty());
            let batch = core.state.add_request(Request { extra: Some(extra), ..batch });
            for (start, end) in [(0, cut), (cut, answer.len())] {
                core.state.unpack_batch(
                    batch,
                    start,
                    Span::from(&answer[start..end]).as_host().unwrap(),
                );
                let are_done = members.iter().map(|&member| core.is_done(member));
                assert!(are_done.eq([3, 4, 9, 11].map(|last| last <= end)), "cut at {cut}");
            }
            assert_eq!(buffers.concat(), answer);
        }
    }
}
