//! The table of requests.
//!
//! Unlike a slab, it leaves a vacant slot's request in place. Posting a receive and taking its
//! outcome then touch a few fields, where moving whole requests would cost more than all the rest.

use rucx_uct::Span;

use super::plan::Plan;
use super::request::{Extra, Fate, Request, Role, Stage};
use super::roster::Roster;
use super::{Data, EndpointId, Outcome, Receipt, RequestId};

/// How many idle `Extra`s are kept for reuse.
const SPARE_EXTRAS: usize = 256;
const GENERATION: u64 = 1 << 32;

/// A vacant slot has an id that nobody has been given, and a request that is `Done`, has no error
/// and owns nothing.
struct Slot {
    id: u64,
    request: Request,
}

#[derive(Default)]
pub(super) struct Requests {
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    by_endpoint: Roster,
    #[allow(clippy::vec_box, reason = "the boxes are what is being recycled")]
    spare: Vec<Box<Extra>>,
}

impl Requests {
    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    #[inline(always)]
    fn occupy(&mut self, endpoint: EndpointId) -> (RequestId, &mut Request) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        if endpoint != EndpointId::NONE {
            self.by_endpoint.assign(index as usize, endpoint.index());
        }
        let slot = &mut self.slots[index as usize];
        (RequestId::from_bits(slot.id), &mut slot.request)
    }

    /// The id that the next request will get.
    #[inline(always)]
    pub(super) fn next_id(&self) -> RequestId {
        let reused = self.vacant.last().map(|&index| self.slots[index as usize].id);
        RequestId::from_bits(reused.unwrap_or(GENERATION | self.slots.len() as u64))
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = self.slots.len() as u32;
        let request = Request::new(EndpointId::NONE, Role::Parent, Stage::Done, Data::empty());
        self.slots.push(Slot { id: GENERATION | u64::from(index), request });
        index
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, request: Request) -> RequestId {
        let (id, slot) = self.occupy(request.endpoint);
        std::mem::forget(std::mem::replace(slot, request));
        id
    }

    /// Adds a receive into contiguous memory.
    #[inline(always)]
    pub(super) fn insert_receive(&mut self, endpoint: EndpointId, buffer: Span<'_>) -> RequestId {
        let (id, request) = self.occupy(endpoint);
        std::mem::forget(std::mem::replace(&mut request.data, Data::contiguous(buffer)));
        (request.endpoint, request.role, request.stage, request.fate) =
            (endpoint, Role::Recv, Stage::Posted, Fate::Kept);
        (request.is_offer, request.may_stream, request.holds, request.awaited) =
            (false, false, 0, 0);
        (request.word, request.len, request.moved) = (0, 0, 0);
        (request.is_unmatched, request.receipt) = (false, Receipt::NONE);
        id
    }

    /// The request, whether or not it has completed.
    #[inline(always)]
    pub(super) fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.get(id.index()).filter(|slot| slot.id == id.to_bits()).map(|slot| &slot.request)
    }

    /// The request, whether or not it has completed.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots
            .get_mut(id.index())
            .filter(|slot| slot.id == id.to_bits())
            .map(|slot| &mut slot.request)
    }

    /// The request, unless it has completed.
    #[inline(always)]
    pub(super) fn live(&mut self, id: RequestId) -> Option<&mut Request> {
        self.get_mut(id).filter(|request| request.stage != Stage::Done)
    }

    /// Removes a request that has completed.
    #[inline(always)]
    pub(super) fn take(&mut self, id: RequestId) -> Option<Outcome> {
        let slot = self
            .slots
            .get_mut(id.index())
            .filter(|slot| slot.id == id.to_bits() && slot.request.stage == Stage::Done)?;
        slot.id = slot.id.checked_add(GENERATION).unwrap_or(GENERATION | id.index() as u64);
        self.vacant.push(id.index() as u32);
        let request = &mut slot.request;
        let error = if request.error.is_some() { request.error.take() } else { None };
        Some(Outcome { word: request.word, len: request.len, receipt: request.receipt, error })
    }

    /// The live request that a peer names, if it is that peer's business.
    #[inline]
    pub(super) fn named_by(
        &mut self,
        endpoint: EndpointId,
        word: u64,
    ) -> Option<(RequestId, &mut Request)> {
        let id = RequestId::from_bits(word);
        Some((id, self.live(id).filter(|request| request.endpoint == endpoint)?))
    }

    /// As [`named_by`](Self::named_by), if a peer may refuse it. A flush that ended early would give
    /// back the buffers of the operations that it stands for.
    #[inline]
    pub(super) fn refusable_by(
        &mut self,
        endpoint: EndpointId,
        word: u64,
    ) -> Option<(RequestId, &mut Request)> {
        self.named_by(endpoint, word)
            .filter(|(_, it)| !matches!(it.role, Role::Flush | Role::Parent))
    }

    /// Lists a request under the endpoint that it has just been given.
    pub(super) fn list_under(&mut self, endpoint: EndpointId, id: RequestId) {
        self.by_endpoint.assign(id.index(), endpoint.index());
    }

    /// The live requests of an endpoint that `wanted` accepts.
    pub(super) fn of(
        &mut self,
        endpoint: EndpointId,
        wanted: impl Fn(&Request) -> bool,
    ) -> Vec<RequestId> {
        let live = self.by_endpoint.collect(endpoint.index(), |index| {
            let slot = &self.slots[index];
            (slot.request.endpoint == endpoint && slot.request.stage != Stage::Done).then_some(slot)
        });
        let chosen = live.into_iter().filter(|slot| wanted(&slot.request));
        chosen.map(|slot| RequestId::from_bits(slot.id)).collect()
    }

    pub(super) fn new_extra(&mut self) -> Box<Extra> {
        self.spare.pop().unwrap_or_default()
    }

    pub(super) fn recycle(&mut self, mut extra: Box<Extra>) {
        if self.spare.len() < SPARE_EXTRAS {
            extra.header.clear();
            extra.header.shrink_to(1024);
            extra.extents.clear();
            extra.extents.list.shrink_to(4096);
            (extra.registration, extra.key, extra.atomic, extra.target) = (None, None, None, None);
            extra.plan = Plan::default();
            self.spare.push(extra);
        }
    }
}
