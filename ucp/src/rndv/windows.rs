//! The windows through which a receiver reads a send's buffer with its adapter.
//!
//! The buffer's registration outlives the send, and may cover more than it. So its own key is never
//! sent: a window opens just the message, to just this peer, and the send completes once that is closed.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{
    Capabilities, Core as Uct, EndpointId as LaneId, MemoryDomain, Posted, RemoteKey, Span,
};
use smallvec::SmallVec;

use crate::endpoint::lane::STRIPE_FROM;
use crate::endpoint::route::Route;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Purpose, UctOp};
use crate::rma::registration::CACHED_FROM;
use crate::worker::state::State;

type Rails = SmallVec<[(LaneId, MemoryDomain); 4]>;

impl State {
    /// The key of a send's windows, if it can have any. Fails with `NoResource` until the windows
    /// are open, and the RTS may leave.
    pub(super) fn window_key(
        &mut self,
        uct: &mut Uct,
        (endpoint, route): (EndpointId, Route),
        id: RequestId,
        span: Span<'_>,
    ) -> Result<Option<RemoteKey>> {
        let may_cache =
            span.len() >= CACHED_FROM.min(self.transports[route.transport].rendezvous_from);
        if !may_cache && !span.is_attached() {
            return Ok(None);
        }
        let has_extra = self.requests.live(id).ok_or_else(blocked)?.extra.is_some();
        let spare = (!has_extra).then(|| self.requests.new_extra());
        let request = self.requests.live(id).ok_or_else(blocked)?;
        request.extra = request.extra.take().or(spare);
        if request.extra().key.is_none() && request.extra().registration.is_none() {
            let rails = self.rails_for_windows((endpoint, route), span.len());
            let adapters = SmallVec::<[_; 4]>::from_iter(rails.iter().map(|(_, domain)| domain));
            if may_cache && !adapters.iter().all(|it| it.is_attached(span)) {
                // The limit on locked memory may leave room for only the main connection's adapter.
                let _ = self.use_cache(&adapters, id, span.len())
                    || adapters.len() > 1 && self.use_cache(&adapters[..1], id, span.len());
            }
            self.open_windows(uct, route, &rails, id)?;
        }
        let request = self.requests.live(id).ok_or_else(blocked)?;
        // Each window is one hold. Any other is a flush that the RTS must wait for.
        if request.holds > request.extra().plan.windows {
            return Err(blocked());
        }
        Ok(request.extra().key.clone())
    }

    fn open_windows(
        &mut self,
        uct: &mut Uct,
        route: Route,
        rails: &Rails,
        id: RequestId,
    ) -> Result<()> {
        for (lane, domain) in rails {
            match self.open_window(uct, (*lane, domain), id) {
                Ok(true) if *lane == route.lane => {}
                // The RTS takes another connection, and so could overtake the window's opening.
                Ok(true) => {
                    let uct_op = UctOp { request: id, lane: *lane, purpose: Purpose::Flush(0) };
                    let _ = self.post_uct_op(uct_op, |_, token| uct.flush(*lane, token))?;
                }
                Err(error) if *lane == route.lane && error.is_no_resource() => return Err(error),
                _ if *lane == route.lane => break,
                _ => {}
            }
        }
        Ok(())
    }

    /// The main connection, and for a long message one more on each other adapter.
    fn rails_for_windows(&self, (endpoint, route): (EndpointId, Route), len: usize) -> Rails {
        let owner = self.endpoints.get(endpoint.0).filter(|_| len >= STRIPE_FROM);
        let stripes = owner.into_iter().flat_map(|owner| &*owner.stripes);
        let mut rails = Rails::new();
        for lane in [&route.lane].into_iter().chain(stripes).filter_map(|&it| self.lanes.get(it)) {
            let transport = &self.transports[lane.transport];
            let is_new = rails.iter().all(|(_, domain)| domain.name() != transport.domain.name());
            if is_new && transport.has(Capabilities::WINDOWS) {
                rails.push((lane.id, transport.domain.clone()));
            }
        }
        rails
    }

    /// Says whether the buffer is registered with the adapter, without which there is no window.
    fn open_window(
        &mut self,
        uct: &mut Uct,
        (lane, domain): (LaneId, &MemoryDomain),
        id: RequestId,
    ) -> Result<bool> {
        let span = self.requests.live(id).and_then(|it| it.data.as_contiguous());
        let Some(span) = span.filter(|&span| domain.is_attached(span)) else { return Ok(false) };
        let uct_op = UctOp { request: id, lane, purpose: Purpose::Window };
        let opened = self.post_uct_op(uct_op, |state, token| {
            let extra = state.requests.live(id).ok_or_else(blocked)?.extra();
            // SAFETY: the uct operation holds the request, and ending that early cancels the token.
            extra.key = Some(unsafe { uct.open_window(lane, span, extra.key.as_ref(), token) }?);
            extra.plan.windows += 1;
            Ok(Posted::InProgress)
        });
        opened.map(|_| true)
    }

    pub(super) fn close_windows(&mut self, uct: &mut Uct, id: RequestId) {
        let is_its = |it: &UctOp| it.request == id && it.purpose == Purpose::Window;
        let its_own = |index| self.uct_ops.at(index).filter(|(_, uct_op)| is_its(uct_op));
        for (token, uct_op) in self.uct_ops_by_request.collect(id.index(), its_own) {
            uct.close_window(uct_op.lane, token.to_bits());
        }
    }
}
