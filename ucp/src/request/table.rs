//! The table of requests.

use super::outcome::Outcome;
use super::record::{Extra, Request, Role, Stage};
use crate::collections::owner_index::OwnerIndex;
use crate::collections::slots::Slots;
use crate::ids::{EndpointId, RequestId};
use crate::rma::state::Plan;

/// How many idle `Extra`s are kept for reuse.
const SPARE_EXTRAS: usize = 256;

#[derive(Default)]
pub(crate) struct Requests {
    slots: Slots<Request>,
    by_endpoint: OwnerIndex,
    #[allow(clippy::vec_box, reason = "the boxes are what is being recycled")]
    spare: Vec<Box<Extra>>,
}

impl Requests {
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    /// The id that the next request will get.
    #[inline(always)]
    pub(crate) fn next_id(&self) -> RequestId {
        RequestId(self.slots.next_id())
    }

    #[inline(always)]
    pub(crate) fn insert_with(&mut self, make: impl FnOnce() -> Request) -> RequestId {
        RequestId(self.slots.insert_with(make).0)
    }

    /// The request, whether or not it has completed.
    #[inline(always)]
    pub(crate) fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.get(id.0)
    }

    /// The request, whether or not it has completed.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.get_mut(id.0)
    }

    /// The request, unless it has completed.
    #[inline(always)]
    pub(crate) fn live(&mut self, id: RequestId) -> Option<&mut Request> {
        self.get_mut(id).filter(|request| request.stage != Stage::Done)
    }

    /// Removes a request that has completed.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: RequestId) -> Option<Outcome> {
        self.get(id).filter(|request| request.stage == Stage::Done)?;
        let request = self.slots.free(id.0)?;
        let error = if request.error.is_some() { request.error.take() } else { None };
        Some(Outcome { word: request.word, len: request.len, receipt: request.receipt, error })
    }

    /// Removes a request that has completed with no error.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: RequestId) {
        self.slots.free(id.0);
    }

    /// The live request that a peer names, if it belongs to that peer's endpoint.
    #[inline]
    pub(crate) fn named_by(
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
    pub(crate) fn refusable_by(
        &mut self,
        endpoint: EndpointId,
        word: u64,
    ) -> Option<(RequestId, &mut Request)> {
        self.named_by(endpoint, word)
            .filter(|(_, it)| !matches!(it.role, Role::Flush | Role::Parent))
    }

    /// Lists a request under the endpoint that it has just been given.
    #[inline]
    pub(crate) fn list_under(&mut self, endpoint: EndpointId, id: RequestId) {
        self.by_endpoint.assign(id.index(), endpoint.index());
    }

    /// The live requests of an endpoint that `wanted` accepts.
    pub(crate) fn of(
        &mut self,
        endpoint: EndpointId,
        wanted: impl Fn(&Request) -> bool,
    ) -> Vec<RequestId> {
        let live = self.by_endpoint.collect(endpoint.index(), |index| {
            self.slots
                .at(index)
                .filter(|(_, it)| it.endpoint == endpoint && it.stage != Stage::Done)
        });
        live.into_iter()
            .filter(|(_, request)| wanted(request))
            .map(|(id, _)| RequestId(id))
            .collect()
    }

    /// Every request that has not completed.
    pub(crate) fn all_live(&mut self) -> impl Iterator<Item = &mut Request> {
        self.slots.values_mut().filter(|request| request.stage != Stage::Done)
    }

    pub(crate) fn new_extra(&mut self) -> Box<Extra> {
        self.spare.pop().unwrap_or_default()
    }

    pub(crate) fn recycle(&mut self, mut extra: Box<Extra>) {
        if self.spare.len() < SPARE_EXTRAS {
            extra.header.clear();
            extra.header.shrink_to(1024);
            extra.cached.clear();
            extra.members.clear();
            extra.extents.clear();
            extra.extents.list.shrink_to(4096);
            (extra.registration, extra.key, extra.atomic, extra.target) = (None, None, None, None);
            (extra.export, extra.plan) = (None, Plan::default());
            self.spare.push(extra);
        }
    }
}
