//! What an endpoint has carried: its counters, and their line in the log.

use rucx_uct::Core as Uct;

use super::state::Endpoint;
use crate::ids::EndpointId;
use crate::info::Counters;
use crate::worker::state::State;

impl State {
    /// Updates the counters of an endpoint, if it is still there.
    #[inline]
    pub(crate) fn count(&mut self, id: EndpointId, update: impl FnOnce(&mut Counters)) {
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            update(&mut endpoint.counters);
        }
    }

    /// The endpoint's counters, with the atomics that the async thread has applied on its lanes.
    pub(super) fn counters(&self, uct: &Uct, endpoint: &Endpoint) -> Counters {
        let responder = |&id| self.lanes.get(id)?.responder.clone().or_else(|| uct.responder(id));
        let responders = endpoint.lanes.iter().filter_map(responder);
        let out_of_band: u64 = responders.map(|it| it.applied_out_of_band()).sum();
        Counters { peer_atomics: endpoint.counters.peer_atomics + out_of_band, ..endpoint.counters }
    }

    pub(crate) fn log_traffic(&self, uct: &Uct, endpoint: &Endpoint) {
        let Some(transport) = endpoint.transport.filter(|_| self.logs_traffic) else { return };
        let counters = self.counters(uct, endpoint);
        rucx_ucs::log!(
            info,
            sent = counters.messages_sent,
            received = counters.messages_received,
            bytes_put = counters.bytes_put,
            bytes_got = counters.bytes_got,
            atomics = counters.atomics,
            peer_bytes_put = counters.peer_bytes_put,
            peer_bytes_got = counters.peer_bytes_got,
            peer_atomics = counters.peer_atomics,
            "traffic over {}:",
            self.transports[transport].resource.transport
        );
    }
}
