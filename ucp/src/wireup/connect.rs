//! Connecting by address, transport after transport. No step needs the other side's progress.

use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Core as Uct, EndpointId as LaneId};

use super::pairing::{Pairing, Series};
use crate::address::Address;
use crate::endpoint::control::Control;
use crate::endpoint::lane::STRIPE_FROM;
use crate::endpoint::state::closed;
use crate::endpoint::state::{Claim, Dialling, Endpoint};
use crate::ids::EndpointId;
use crate::options::ConnectOptions;
use crate::wire;
use crate::worker::event::Event;
use crate::worker::state::{Core, State};
use crate::worker::transports::{Candidate, explain};

const MAX_STRIPES: usize = 8;
impl Core {
    /// Starts to connect to a worker, and claims the endpoint until it is closed or aborted.
    /// Fails at once if no transport can reach the address.
    ///
    /// Only so many dials are in flight at once. Progress starts the others, and the timeout of each
    /// runs from its start.
    pub fn connect(&mut self, address: &Address, options: &ConnectOptions) -> Result<EndpointId> {
        let is_twin = options.no_loopback && address.worker_id() == self.uct.id();
        let series = if is_twin { Series::SelfPairs } else { Series::Worker(address.worker_id()) };
        let pairing = self.state.pairings.next(series);
        self.connect_as(pairing, address, options)
    }

    pub(super) fn connect_as(
        &mut self,
        pairing: Pairing,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<EndpointId> {
        let (state, uct) = (&mut self.state, &mut self.uct);
        let existing = state.pairings.endpoints.get(&pairing).copied();
        let id = existing.unwrap_or_else(|| state.add_endpoint(pairing, Claim::Claimed));
        if let Some(endpoint) = state.endpoints.get_mut(id.0) {
            endpoint.outlasts_outages = options.outlasts_outages;
        }
        state.reach(uct, id, address, options.timeout);
        match state.endpoint(id)?.error.clone() {
            Some(error) if existing.is_none() => {
                self.release_silently(id);
                Err(error)
            }
            _ => Ok(id),
        }
    }

    /// Drops an endpoint that failed before it was returned to the user.
    pub(super) fn release_silently(&mut self, id: EndpointId) {
        self.state.events.pop_back_if(
            |event| matches!(event, Event::Disconnected { endpoint, .. } if *endpoint == id),
        );
        self.abort(id);
    }
}

impl State {
    pub(super) fn add_endpoint(&mut self, pairing: Pairing, claim: Claim) -> EndpointId {
        let id = EndpointId(self.endpoints.insert_large(Endpoint::new(pairing, claim)));
        self.pairings.endpoints.insert(pairing, id);
        if claim == Claim::Unclaimed {
            self.pairings.add_unclaimed(pairing);
        }
        id
    }

    pub(super) fn has_pairing(&self, pairing: Pairing) -> bool {
        self.pairings.endpoints.contains_key(&pairing)
    }

    /// Tells an endpoint of the user's where its peer is, and dials unless the peer already has.
    pub(super) fn reach(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        address: &Address,
        timeout: Option<Duration>,
    ) {
        if self.plan_dials(uct, id, address, timeout) {
            self.dial_in_turn(uct, id);
        }
    }

    /// The first half of [`reach`](Self::reach). True if a transport is there to be dialled;
    /// with none, the endpoint fails or waits for the peer's dial.
    pub(super) fn plan_dials(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        address: &Address,
        timeout: Option<Duration>,
    ) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
        let allows_echo = matches!(endpoint.pairing.series, Series::Worker(_));
        let (candidates, ruled_out) = self.transports.candidates(uct, address, allows_echo);
        (*endpoint.ruled_out, endpoint.peer_worker) = (ruled_out, address.worker_id());
        endpoint.address = Some(address.to_body().into());
        if endpoint.claim == Claim::Unclaimed {
            endpoint.claim = Claim::Claimed;
        }
        let is_remote = (endpoint.sockets.as_deref())
            .is_some_and(|(own, peer)| own.ip() != peer.ip() && !peer.ip().is_loopback());
        if endpoint.main.is_some() || endpoint.error.is_some() {
            return false;
        }
        let has_candidates = !candidates.is_empty();
        endpoint.transport = candidates.first().map(|candidate| candidate.transport);
        endpoint.dialling = Some(Box::new(Dialling {
            candidates: candidates.into(),
            timeout,
            last_failure: None,
            first_failure: None,
            is_introduced_across_hosts: is_remote && self.transports.shares_a_network(address),
            expiry: None,
        }));
        if !has_candidates {
            self.dial_next(uct, id);
        }
        has_candidates
    }

    pub(super) fn dial_next(&mut self, uct: &mut Uct, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let Some(dialling) = endpoint.dialling.as_mut() else { return };
        self.traces.begin_wireup(id, endpoint.peer_worker);
        endpoint.transport = None;
        let pairing = endpoint.pairing;
        let mut options = rucx_uct::ConnectOptions::new()
            .outlast_outages(endpoint.outlasts_outages)
            .private_data(pairing.greeting(false))
            .pairing_key(pairing.key(endpoint.peer_worker == uct.id()));
        if let Some(timeout) = dialling.timeout {
            options = options.timeout(timeout);
        }
        while let Some(Candidate { transport, address }) = dialling.candidates.pop_front() {
            match uct.connect(self.transports[transport].id, &address, &options) {
                Ok(lane) => {
                    endpoint.main = Some(lane);
                    return self.add_lane(uct, id, lane, transport, false);
                }
                Err(error) => {
                    dialling.note_failure(transport, &error);
                    endpoint
                        .ruled_out
                        .push((self.transports[transport].resource.to_string(), error));
                }
            }
        }
        // The peer's own dial may have got through where none from here did.
        let is_usable = |lane: &&LaneId| {
            self.lanes.get(**lane).is_some_and(|lane| lane.is_up && !lane.is_stripe)
        };
        if let Some(&lane) = endpoint.lanes.iter().find(is_usable) {
            endpoint.main = Some(lane);
            return self.on_connected(uct, lane);
        }
        // The peer dials too, and may yet get through: from behind NAT, or if it is a client that
        // could not take this side's dial.
        let may_be_dialled = dialling.is_introduced_across_hosts
            || pairing.is_accepted()
                && dialling.last_failure.is_some_and(|status| status != Status::Unreachable);
        if may_be_dialled && dialling.expiry.is_none() {
            dialling.expiry = Some(self.sockets.expiry(&self.context, id, dialling.timeout));
            return;
        }
        // An exhausted limit is the status to report, whichever transport met it, since the user
        // can raise it.
        let mut statuses = endpoint.ruled_out.iter().map(|(_, error)| error.status());
        let status = statuses.find(|&status| status == Status::ExceedsLimit);
        let reasons = endpoint.ruled_out.iter().chain(self.transports.unavailable());
        let error = explain(
            status.unwrap_or(Status::Unreachable),
            "no transport reaches the peer",
            reasons,
        );
        self.pairings.take_back(pairing);
        self.end_endpoint(uct, id, error);
    }

    /// Gives up on a peer that has not connected in time.
    pub(super) fn on_expiry(&mut self, uct: &mut Uct, id: EndpointId) {
        if self.endpoint(id).is_ok_and(|endpoint| endpoint.main.is_none()) {
            self.dial_next(uct, id);
        }
        self.on_fetch_request_expiry(uct, id);
    }

    fn add_lane(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        lane: LaneId,
        transport: usize,
        is_stripe: bool,
    ) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        if endpoint.main == Some(lane) {
            endpoint.transport = Some(transport);
        }
        if !endpoint.lanes.contains(&lane) {
            endpoint.lanes.push(lane);
            self.lanes.insert(lane, id, transport, is_stripe);
        }
        if uct.check_connected(lane).is_ok() {
            self.on_connected(uct, lane);
        }
    }

    pub(crate) fn on_accepted(&mut self, uct: &mut Uct, lane: LaneId) {
        if self.lanes.get(lane).is_none()
            && let Err(error) = self.adopt(uct, lane)
        {
            rucx_ucs::log!(debug, %error, "an incoming connection was refused");
            return uct.close(lane);
        }
        self.on_connected(uct, lane);
    }

    /// Gives a peer's connection to the endpoint that its greeting names.
    fn adopt(&mut self, uct: &mut Uct, lane: LaneId) -> Result<()> {
        let peer = uct.peer(lane).ok_or(Status::NotConnected)?;
        let (peer_worker, (pairing, is_stripe)) =
            (peer.worker_id, Pairing::from_greeting(peer.worker_id, &peer.private_data)?);
        let transport =
            self.transports.position(uct.interface_of(lane)?).ok_or(Status::NoDevice)?;
        let known = self.pairings.endpoints.get(&pairing).copied();
        let id = match known
            .filter(|&id| self.endpoint(id).is_ok_and(|endpoint| endpoint.error.is_none()))
        {
            Some(id) => id,
            None if is_stripe || pairing.series == Series::Socket => {
                return Err(closed());
            }
            None if self.pairings.was_closed_idle(pairing) => {
                let id = self.add_endpoint(pairing, Claim::Released);
                self.send_control(uct, id, Control::new(wire::RELEASE, 0, &()));
                id
            }
            None => self.add_endpoint(pairing, Claim::Unclaimed),
        };
        self.on_lazy_dialled_by_peer(uct, id);
        let endpoint = self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?;
        endpoint.peer_worker = peer_worker;
        endpoint.has_tried_stripes |= is_stripe;
        if !is_stripe {
            endpoint.main.get_or_insert(lane);
        }
        self.note_sockets(id);
        self.add_lane(uct, id, lane, transport, is_stripe);
        Ok(())
    }

    pub(crate) fn on_connected(&mut self, uct: &mut Uct, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
        let (owner, was_up) = (lane.endpoint, std::mem::replace(&mut lane.is_up, true));
        let Some(endpoint) =
            self.endpoints.get_mut(owner.0).filter(|endpoint| endpoint.error.is_none())
        else {
            return;
        };
        if lane.is_stripe && !was_up {
            endpoint.stripes.push(id);
        }
        if endpoint.main == Some(id) && endpoint.route.is_none() {
            let transport = &self.transports[lane.transport];
            endpoint.route = Some(transport.route(lane.transport, id));
            endpoint.transport = Some(lane.transport);
            let (peer, transport) = (endpoint.peer_worker, &transport.resource);
            rucx_ucs::log!(debug, peer, %transport, "connected");
            self.traces.end_wireup(owner, transport);
            if let Some((failed, error)) = endpoint.dialling.take().and_then(|it| it.first_failure)
            {
                self.transports.warn_of_fallback(failed, &error, lane.transport);
            }
            self.note_dial_end();
            self.progress_endpoint(uct, owner);
        }
    }

    /// A dial has failed: the endpoint goes on to the next transport, or does without a stripe.
    pub(crate) fn on_dial_failed(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        lane: LaneId,
        transport: usize,
        error: Error,
    ) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let name = self.transports[transport].resource.to_string();
        match endpoint.dialling.as_mut().filter(|_| endpoint.main == Some(lane)) {
            Some(dialling) => {
                dialling.note_failure(transport, &error);
                endpoint.ruled_out.push((name, error));
                (endpoint.main, endpoint.transport) = (None, None);
                self.dial_next(uct, id);
            }
            None => {
                self.transports.warn_of_lost_rail(transport, &error);
                endpoint.ruled_out.push((format!("a stripe on {name}"), error));
            }
        }
    }

    /// Before the first large transfer, dials a connection over each pair of devices, if there are several.
    pub(crate) fn consider_striping(&mut self, uct: &mut Uct, id: EndpointId, len: usize) {
        let Some(endpoint) = self.endpoints.get_mut(id.0).filter(|_| len >= STRIPE_FROM) else {
            return;
        };
        let (Some(route), false) = (endpoint.route, endpoint.has_tried_stripes) else { return };
        let Some(address) = endpoint.peer_address() else { return };
        endpoint.has_tried_stripes = true;
        let stripes = self.transports.stripes(uct, route, &address);
        let has_adapter = self.transports[route.transport].has_adapter;
        if stripes.len() + usize::from(has_adapter) < 2 || endpoint.peer_worker == uct.id() {
            return;
        }
        let options = rucx_uct::ConnectOptions::new()
            .outlast_outages(endpoint.outlasts_outages)
            .private_data(endpoint.pairing.greeting(true));
        for (Candidate { transport, address }, path) in stripes.into_iter().take(MAX_STRIPES) {
            let options = path.map_or_else(|| options.clone(), |path| options.clone().path(path));
            match uct.connect(self.transports[transport].id, &address, &options) {
                Ok(lane) => self.add_lane(uct, id, lane, transport, true),
                Err(error) => self.transports.warn_of_lost_rail(transport, &error),
            }
        }
    }
}
