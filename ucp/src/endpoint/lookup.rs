//! Finding an endpoint by its id, and describing it.

use rucx_ucs::{Error, Result, Status};

use super::lane::Lane;
use super::state::{Endpoint, closed};
use crate::ids::EndpointId;
use crate::info::{EndpointInfo, PathInfo};
use crate::worker::state::{Core, State};

/// The most operations that wait on one endpoint for their turn.
const MAX_QUEUED: usize = 1 << 18;
impl Core {
    /// Whether the connection is up yet, or why it has ended.
    pub fn is_connected(&self, endpoint: EndpointId) -> Result<bool> {
        let endpoint = self.state.endpoint(endpoint)?;
        // An endpoint that is ending still has messages to deliver.
        if endpoint.error.is_some() && !endpoint.has_ended {
            return Ok(true);
        }
        endpoint.check_open().map(|()| endpoint.route.is_some())
    }

    /// The endpoint's transport, why each better one is not in use, and its counters.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Result<EndpointInfo> {
        let (state, endpoint) = (&self.state, self.state.endpoint(endpoint)?);
        let lanes = endpoint
            .main
            .iter()
            .chain(&*endpoint.stripes)
            .filter_map(|&lane| state.lanes.get(lane));
        let path = |lane: &Lane| PathInfo {
            resource: state.transports[lane.transport].resource.clone(),
            bulk_bytes: lane.bulk_bytes,
        };
        let main = endpoint.transport.map(|transport| &state.transports[transport]);
        let mut paths = Vec::from_iter(lanes.map(path));
        // An endpoint that has not been dialled yet shows the transport that it will try first.
        if let Some(main) = main.filter(|_| endpoint.main.is_none() && endpoint.error.is_none()) {
            paths.push(PathInfo { resource: main.resource.clone(), bulk_bytes: 0 });
        }
        let mut ruled_out = match endpoint.is_idle.then(|| endpoint.peer_address()).flatten() {
            Some(address) => state.transports.candidates(&self.uct, &address, true).1,
            None => endpoint.ruled_out.clone(),
        };
        ruled_out.extend_from_slice(state.transports.unavailable());
        Ok(EndpointInfo {
            transport: main.map(|main| main.resource.transport),
            paths,
            ruled_out,
            peer_worker: endpoint.peer_worker,
            is_same_user: (endpoint.main.and_then(|lane| self.uct.peer(lane)))
                .is_some_and(|peer| peer.is_same_user),
            sockets: endpoint.sockets.as_deref().copied(),
            rendezvous_threshold: main.map_or(usize::MAX, |main| main.rendezvous_from),
            counters: state.counters(&self.uct, endpoint),
            latency_ns: main
                .map_or(0.0, |main| main.attributes.latency_ns + main.attributes.overhead_ns),
            bandwidth: main.map_or(0.0, |main| main.attributes.bandwidth),
        })
    }
}

impl State {
    #[inline]
    pub(crate) fn endpoint(&self, id: EndpointId) -> Result<&Endpoint> {
        self.endpoints.get(id.0).ok_or_else(closed)
    }

    /// As [`open_endpoint`](Self::open_endpoint), for an operation that may have to queue.
    pub(crate) fn endpoint_with_room(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let most = if self.is_unbounded { usize::MAX } else { MAX_QUEUED };
        let endpoint = self.open_endpoint(id)?;
        if endpoint.messages.waiting() + endpoint.rma.queue.waiting() >= most {
            let cause =
                format!("{most} operations are waiting on this endpoint; let some complete first");
            return Err(Error::new(Status::NoResource, cause));
        }
        Ok(endpoint)
    }

    /// An endpoint that the user may post on.
    #[inline]
    pub(crate) fn open_endpoint(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(id.0).ok_or_else(closed)?;
        endpoint.check_open().map(|()| endpoint)
    }
}
