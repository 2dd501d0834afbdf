//! Fences.
//!
//! A fence costs nothing while accesses keep to one path that is ordered by itself. Where the path
//! changes, the later access waits until all before it are confirmed. Messages have a queue of their
//! own, in which a fence puts a barrier if they could overtake an access.

use rucx_ucs::Result;
use rucx_uct::Core as Uct;

use super::state::Paths;
use crate::buffer::data::Data;
use crate::endpoint::state::{Endpoint, blocked};
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{CompletionTarget, Request, Role, Stage};
use crate::worker::state::{Core, State};

impl Core {
    /// Makes the endpoint's earlier puts, gets and atomics take effect before its later ones, and
    /// before its later messages arrive.
    pub fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        let (state, uct) = (&mut self.state, &mut self.uct);
        let owner = state.open_endpoint(endpoint)?;
        if owner.is_idle || owner.rma.queue.back() == Some(&None) {
            return Ok(());
        }
        if state.could_message_overtake(endpoint) {
            state.raise_barrier(uct, endpoint);
        }
        let rma = &mut state.open_endpoint(endpoint)?.rma;
        rma.queue.push_back(None);
        if rma.queue.len() == 1 {
            state.apply_fence(uct, endpoint);
        }
        Ok(())
    }

    /// A [fence](Self::fence) on every endpoint.
    pub fn fence_all(&mut self) {
        let is_in_use = |endpoint: &Endpoint| {
            endpoint.rma.used != Paths::default() || !endpoint.rma.queue.is_empty()
        };
        for id in self
            .state
            .endpoints_where(|endpoint| is_in_use(endpoint) && endpoint.check_open().is_ok())
        {
            // An endpoint that has failed in the meantime has nothing left to order.
            let _ = self.fence(id);
        }
    }
}

impl State {
    /// Whether an access has not been issued, or is not a write that later messages follow.
    fn could_message_overtake(&self, id: EndpointId) -> bool {
        let Some(Endpoint { rma, .. }) = self.endpoints.get(id.0) else { return false };
        let is_get = |&id: &RequestId| self.requests.get(id).is_some_and(|it| it.role == Role::Get);
        !rma.queue.is_empty() || rma.used.has(Paths::UNORDERED) || rma.in_flight.iter().any(is_get)
    }

    /// Holds the endpoint's later messages back until a flush is over.
    fn raise_barrier(&mut self, uct: &mut Uct, id: EndpointId) {
        let barrier = Request::new(id, Role::Parent, Stage::Queued, Data::empty());
        let barrier = self.add_request(Request { target: CompletionTarget::Detached, ..barrier });
        let flush = self.enqueue_flush(id, CompletionTarget::Child(barrier));
        self.requests.live(flush).into_iter().for_each(|flush| flush.is_internal = true);
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.enqueue_message(barrier);
        }
        self.send_pending(uct, id);
    }

    /// Lets the messages behind the barrier at the head of their queue go, once its flush is over.
    #[cold]
    pub(crate) fn lower_barrier(&mut self, endpoint: EndpointId, id: RequestId) -> Result<()> {
        let barrier = self.requests.live(id).filter(|it| it.holds == 0).ok_or_else(blocked)?;
        let owner = self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?;
        // If the barrier's flush has failed, the user's next flush reports that.
        owner.rma.fault = owner.rma.fault.take().or(barrier.error.take());
        owner.messages.pop_front();
        self.finish(id);
        Ok(())
    }

    /// Applies the fence at the head of the queue, and says whether there was one.
    #[inline]
    pub(crate) fn apply_fence(&mut self, uct: &mut Uct, id: EndpointId) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
        if endpoint.rma.queue.pop_front_if(|head| head.is_none()).is_none() {
            return false;
        }
        let used = std::mem::take(&mut endpoint.rma.used);
        endpoint.rma.fenced.add(used);
        if used.has(Paths::NATIVE)
            && endpoint.route.is_some_and(|route| uct.fence(route.lane).is_err())
        {
            endpoint.rma.fenced.add(Paths::UNORDERED);
        }
        true
    }

    /// Lets the access at the head of the queue take `path`, unless it could overtake one that is fenced.
    pub(super) fn pass_fence(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        id: RequestId,
        path: Paths,
    ) -> Result<()> {
        let fenced = self.endpoint(endpoint)?.rma.fenced;
        if fenced != Paths::default() && (fenced != path || path.has(Paths::UNORDERED)) {
            self.retire_accesses(uct, endpoint);
            self.await_confirmation(uct, endpoint, id, Paths::ALL)?;
            let owner = self
                .endpoints
                .get_mut(endpoint.0)
                .filter(|owner| owner.is_quiescent(&self.lanes))
                .ok_or_else(blocked)?;
            (owner.rma.fenced, owner.rma.used) = Default::default();
        }
        self.endpoints.get_mut(endpoint.0).ok_or_else(blocked)?.rma.used.add(path);
        self.requests.live(id).ok_or_else(blocked)?.extra().plan.paths.add(path);
        Ok(())
    }
}
