//! Endpoints that are dialled at their first use, so that a job pays only for the pairs that talk.
//!
//! An idle endpoint has its number in the pairing and the peer's address, and nothing else. It has
//! no route, so every operation on it takes the queued path, which dials.

use std::time::{Duration, Instant};

use rucx_ucs::{Deadline, Result, WaitStep, Waiter};
use rucx_uct::Core as Uct;

use super::pairing::Series;
use crate::address::Address;
use crate::endpoint::state::Claim;
use crate::ids::EndpointId;
use crate::options::ConnectOptions;
use crate::worker::state::{Core, State};

/// How long the first send or access waits for its connection. A handshake takes milliseconds, so
/// this runs out only for a peer that is stopped, overloaded or silent.
const FIRST_USE_WAIT: Duration = Duration::from_millis(250);
/// The pause between polls in that wait. Arming instead would swallow a signal that is for the user.
const PAUSE: Duration = Duration::from_micros(100);

impl Core {
    /// As [`connect`](Self::connect), but the endpoint stays idle until either side uses it. Till then
    /// it holds no descriptor, and does not notice the end of its peer.
    ///
    /// A send, an access, a read from its stream, its own flush and [`dial_now`](Self::dial_now) use it.
    /// A tagged receive, a fence, a flush of the worker and its close do not. An endpoint to this
    /// worker, or with a timeout of its own, is never idle.
    ///
    /// The first send or access makes progress until the connection is up, for at most 250 ms, so that
    /// it leaves with no further call. After that it is queued.
    pub fn connect_lazily(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<EndpointId> {
        let (state, peer_worker) = (&mut self.state, address.worker_id());
        if peer_worker == self.uct.id() || options.timeout.is_some() {
            return self.connect(address, options);
        }
        let pairing = state.pairings.next(Series::Worker(peer_worker));
        let (candidates, _) = state.transports.candidates(&self.uct, address, true);
        // The peer has dialled already, or the caller must hear now that it cannot be reached.
        let Some(best) = candidates.first().filter(|_| !state.has_pairing(pairing)) else {
            return self.connect_as(pairing, address, options);
        };
        let id = state.add_endpoint(pairing, Claim::Claimed);
        let endpoint = state.open_endpoint(id)?;
        (endpoint.is_idle, endpoint.peer_worker) = (true, peer_worker);
        endpoint.transport = Some(best.transport);
        endpoint.outlasts_outages = options.outlasts_outages;
        endpoint.address = Some(address.to_body().into());
        Ok(id)
    }

    /// Starts to connect an endpoint that is [idle](Self::connect_lazily), and leaves any other alone.
    pub fn dial_now(&mut self, endpoint: EndpointId) {
        self.state.dial_if_idle(&mut self.uct, endpoint);
    }

    /// The first step of queueing a send or an access. Fails if the caller allows no queueing.
    #[inline(always)]
    pub(crate) fn prepare_to_queue(&mut self, id: EndpointId) -> Result<()> {
        if self.state.endpoints.get(id.0).is_some_and(|endpoint| endpoint.is_idle) {
            self.connect_for_first_use(id);
        }
        self.state.check_queueing()
    }

    #[cold]
    fn connect_for_first_use(&mut self, id: EndpointId) {
        self.dial_now(id);
        if self.state.check_queueing().is_err() {
            return;
        }
        let (mut waiter, end) = (Waiter::new(Deadline::NEVER), Instant::now() + FIRST_USE_WAIT);
        while self.state.endpoint(id).is_ok_and(|it| it.dialling.is_some()) && Instant::now() < end
        {
            let is_active = self.progress() > 0;
            if waiter.step(is_active) == WaitStep::Sleep {
                std::thread::sleep(PAUSE);
            }
        }
    }
}

impl State {
    #[cold]
    pub(crate) fn dial_if_idle(&mut self, uct: &mut Uct, id: EndpointId) {
        if let Some(address) = self.take_idle_address(id) {
            self.activity = true;
            self.reach(uct, id, &address, None);
        }
    }

    /// The peer has dialled. If the endpoint was idle, it still lacks the reasons for its transport.
    pub(super) fn on_lazy_dialled_by_peer(&mut self, uct: &Uct, id: EndpointId) {
        if let Some(address) = self.take_idle_address(id)
            && let Some(endpoint) = self.endpoints.get_mut(id.0)
        {
            *endpoint.ruled_out = self.transports.candidates(uct, &address, true).1;
        }
    }

    /// If the endpoint is idle, ends that and says where its peer is.
    fn take_idle_address(&mut self, id: EndpointId) -> Option<Address> {
        let endpoint = self.endpoints.get_mut(id.0)?;
        std::mem::take(&mut endpoint.is_idle).then(|| endpoint.peer_address())?
    }
}
