//! Making connections, and pairing the endpoints at their two ends.
//!
//! The n-th endpoint that A makes to B and the n-th that B makes to A are a pair, and share one
//! connection. Whichever side is second finds its endpoint there already, unclaimed, with whatever
//! has arrived on it. No step needs the other side's progress.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status, Timer};
use rustc_hash::FxHashMap;

use super::endpoint::{Claim, Endpoint, Route};
use super::transport::{Candidate, explain};
use super::{Core, EndpointId, LaneId, Net, State};
use crate::{Address, ConnectOptions};

const GREETING: u8 = b'P';
const PROTOCOL_VERSION: u8 = 1;
/// Shorter transfers stay on the main connection.
pub(super) const STRIPE_FROM: usize = 1 << 20;
const MAX_STRIPES: usize = 8;
/// A peer that has no endpoint may be alive and come back, so its count is kept until this many new
/// peers have come. If it returns later, only which endpoints make a pair can differ.
const REMEMBERED_PEERS: usize = 4096;

/// The series that an endpoint is numbered in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Series {
    /// Those to the worker with this id.
    Worker(u64),
    /// Those of a worker to itself that pair up with each other: 0 with 1, 2 with 3.
    Twins,
    /// Those that a listener introduced, under a random number and its twin.
    Socket,
}

/// What an endpoint is to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pairing {
    pub(super) series: Series,
    pub(super) ordinal: u64,
}

impl Pairing {
    /// The private data of a connection, which names the endpoint that it is for at the other end.
    fn greeting(self, is_stripe: bool) -> Vec<u8> {
        let (series, ordinal) = match self.series {
            Series::Worker(_) => (0, self.ordinal),
            Series::Twins => (1, self.ordinal ^ 1),
            Series::Socket => (2, self.ordinal ^ 1),
        };
        [&[GREETING, PROTOCOL_VERSION, series, is_stripe.into()][..], &ordinal.to_le_bytes()]
            .concat()
    }

    fn from_greeting(peer_worker: u64, greeting: &[u8]) -> Result<(Self, bool)> {
        let mut reader = Reader::new(greeting, "peer's greeting");
        reader.expect_format(GREETING, PROTOCOL_VERSION)?;
        let all = [Series::Worker(peer_worker), Series::Twins, Series::Socket];
        let series = *all
            .get(usize::from(reader.u8()?))
            .ok_or_else(|| reader.malformed("names no endpoint"))?;
        let is_stripe = reader.u8()? != 0;
        Ok((Self { series, ordinal: reader.u64()? }, is_stripe))
    }

    /// Whether this is the listener's side of a call.
    fn is_accepted(self) -> bool {
        self.series == Series::Socket && self.ordinal % 2 == 1
    }

    /// The key under which the two sides' dials become one connection.
    fn key(self, is_same_worker: bool) -> u128 {
        let (series, ordinal) = match self.series {
            Series::Worker(_) => (0, self.ordinal),
            Series::Twins => (1, self.ordinal),
            Series::Socket => (2, if is_same_worker { self.ordinal } else { self.ordinal & !1 }),
        };
        series << 64 | u128::from(ordinal)
    }
}

#[derive(Default)]
pub(super) struct Pairings {
    endpoints: FxHashMap<Pairing, EndpointId>,
    counts: FxHashMap<Series, Count>,
    /// How many series there have been, which is the clock by which idle counts age.
    series_seen: usize,
}

#[derive(Default)]
struct Count {
    next: u64,
    unclaimed: BTreeSet<u64>,
    /// `series_seen` when it was last used.
    used_at: usize,
}

impl Pairings {
    fn count(&mut self, series: Series) -> &mut Count {
        if !self.counts.contains_key(&series) {
            self.series_seen += 1;
            if self.series_seen.is_multiple_of(REMEMBERED_PEERS) {
                self.forget_idle_peers();
            }
        }
        let count = self.counts.entry(series).or_default();
        count.used_at = self.series_seen;
        count
    }

    fn forget_idle_peers(&mut self) {
        for pairing in self.endpoints.keys() {
            self.counts.entry(pairing.series).and_modify(|count| count.used_at = self.series_seen);
        }
        self.counts.retain(|_, count| self.series_seen - count.used_at < REMEMBERED_PEERS);
    }
    /// The pairing of the next endpoint that the user makes in a series.
    fn next(&mut self, series: Series) -> Pairing {
        let count = self.count(series);
        let ordinal = count.unclaimed.first().map_or(count.next, |&oldest| oldest.min(count.next));
        count.unclaimed.remove(&ordinal);
        count.next = count.next.max(ordinal.saturating_add(1));
        Pairing { series, ordinal }
    }

    /// Undoes `next` for an endpoint that its peer never saw, so that the two counts stay level.
    fn take_back(&mut self, pairing: Pairing) {
        if let Some(count) =
            self.counts.get_mut(&pairing.series).filter(|count| count.next - 1 == pairing.ordinal)
        {
            count.next = pairing.ordinal;
        }
    }

    /// Forgets an endpoint. One that was never claimed uses up its number all the same.
    pub(super) fn remove(&mut self, pairing: Pairing, id: EndpointId) {
        if self.endpoints.get(&pairing) != Some(&id) {
            return;
        }
        self.endpoints.remove(&pairing);
        let Some(count) = self.counts.get_mut(&pairing.series) else { return };
        count.used_at = self.series_seen;
        if count.unclaimed.remove(&pairing.ordinal) {
            count.next = count.next.max(pairing.ordinal.saturating_add(1));
            // The count outlives the peer, and an emptied set would keep its node.
            if count.unclaimed.is_empty() {
                count.unclaimed = BTreeSet::new();
            }
        }
    }
}

/// The transports that are left to try.
pub(super) struct Dialling {
    candidates: VecDeque<Candidate>,
    timeout: Option<Duration>,
    last_failure: Option<Status>,
    /// Whether a listener has introduced another host, which may reach this one though not the reverse.
    is_introduced_from_afar: bool,
    /// Set once no transport is left, to end the wait for the peer's own dial.
    expiry: Option<Timer>,
}

impl Core {
    /// Starts to connect to a worker, and claims the endpoint until it is closed or aborted.
    /// Fails at once if no transport can reach the address.
    pub fn connect(&mut self, address: &Address, options: &ConnectOptions) -> Result<EndpointId> {
        let (state, net) = (&mut self.state, &mut self.net);
        let is_twin = options.no_loopback && address.worker_id() == net.id();
        let pairing = state.pairings.next(if is_twin {
            Series::Twins
        } else {
            Series::Worker(address.worker_id())
        });
        let existing = state.pairings.endpoints.get(&pairing).copied();
        let id = existing.unwrap_or_else(|| state.add_endpoint(pairing, Claim::Claimed));
        state.reach(net, id, address, options.timeout);
        match state.endpoint(id)?.error.clone() {
            Some(error) if existing.is_none() => {
                self.release_silently(id);
                Err(error)
            }
            _ => Ok(id),
        }
    }

    /// Drops an endpoint that failed before its user heard of it.
    pub(super) fn release_silently(&mut self, id: EndpointId) {
        self.state.events.pop_back_if(
            |event| matches!(event, super::Event::Disconnected { endpoint, .. } if *endpoint == id),
        );
        self.abort(id);
    }
}

impl State {
    pub(super) fn add_endpoint(&mut self, pairing: Pairing, claim: Claim) -> EndpointId {
        let id = EndpointId(self.endpoints.insert(Endpoint::new(pairing, claim)));
        self.pairings.endpoints.insert(pairing, id);
        if claim == Claim::Unclaimed {
            self.pairings.count(pairing.series).unclaimed.insert(pairing.ordinal);
        }
        id
    }

    pub(super) fn has_pairing(&self, pairing: Pairing) -> bool {
        self.pairings.endpoints.contains_key(&pairing)
    }

    /// Tells an endpoint of the user's where its peer is, and dials unless the peer already has.
    pub(super) fn reach(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        address: &Address,
        timeout: Option<Duration>,
    ) {
        if self.plan_dials(net, id, address, timeout) {
            self.dial_next(net, id);
        }
    }

    /// The first half of [`reach`](Self::reach). True if a transport is there to be dialled;
    /// with none, the endpoint fails or waits for the peer's dial.
    pub(super) fn plan_dials(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        address: &Address,
        timeout: Option<Duration>,
    ) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return false };
        let allows_echo = matches!(endpoint.pairing.series, Series::Worker(_));
        let (candidates, ruled_out) = self.transports.candidates(net, address, allows_echo);
        (endpoint.ruled_out, endpoint.peer_worker) = (ruled_out, address.worker_id());
        endpoint.address = Some(address.clone());
        if endpoint.claim == Claim::Unclaimed {
            endpoint.claim = Claim::Claimed;
        }
        let is_remote = (endpoint.sockets.as_deref())
            .is_some_and(|(own, peer)| own.ip() != peer.ip() && !peer.ip().is_loopback());
        if endpoint.main.is_some() || endpoint.error.is_some() {
            return false;
        }
        let has_candidates = !candidates.is_empty();
        endpoint.dialling = Some(Box::new(Dialling {
            candidates: candidates.into(),
            timeout,
            last_failure: None,
            is_introduced_from_afar: is_remote && self.transports.shares_a_network(address),
            expiry: None,
        }));
        if !has_candidates {
            self.dial_next(net, id);
        }
        has_candidates
    }

    pub(super) fn dial_next(&mut self, net: &mut Net, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let Some(dialling) = endpoint.dialling.as_mut() else { return };
        let pairing = endpoint.pairing;
        let mut options = rucx_uct::ConnectOptions::new()
            .private_data(pairing.greeting(false))
            .pairing_key(pairing.key(endpoint.peer_worker == net.id()));
        if let Some(timeout) = dialling.timeout {
            options = options.timeout(timeout);
        }
        while let Some(Candidate { transport, address }) = dialling.candidates.pop_front() {
            match net.connect(self.transports[transport].id, &address, &options) {
                Ok(lane) => {
                    endpoint.main = Some(lane);
                    return self.add_lane(net, id, lane, transport, false);
                }
                Err(error) => {
                    dialling.last_failure = Some(error.status());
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
            return self.on_connected(net, lane);
        }
        // The peer dials too, and may yet get through: from behind NAT, or if it is a caller that
        // could not take this side's dial.
        let may_be_dialled = dialling.is_introduced_from_afar
            || pairing.is_accepted()
                && dialling.last_failure.is_some_and(|status| status != Status::Unreachable);
        if may_be_dialled && dialling.expiry.is_none() {
            dialling.expiry = Some(self.sockets.expiry(&self.context, id, dialling.timeout));
            return;
        }
        // A spent limit is what the user can mend, whichever transport met it.
        let mut statuses = endpoint.ruled_out.iter().map(|(_, error)| error.status());
        let status = statuses.find(|&status| status == Status::ExceedsLimit);
        let reasons = endpoint.ruled_out.iter().chain(self.transports.unavailable());
        let error = explain(
            status.unwrap_or(Status::Unreachable),
            "no transport reaches the peer",
            reasons,
        );
        self.pairings.take_back(pairing);
        self.end(net, id, error);
    }

    /// Gives up on a peer that has not connected in time.
    pub(super) fn on_expiry(&mut self, net: &mut Net, id: EndpointId) {
        if self.endpoint(id).is_ok_and(|endpoint| endpoint.main.is_none()) {
            self.dial_next(net, id);
        }
        self.on_handover_expiry(net, id);
    }

    fn add_lane(
        &mut self,
        net: &mut Net,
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
        if net.check_connected(lane).is_ok() {
            self.on_connected(net, lane);
        }
    }

    pub(super) fn on_accepted(&mut self, net: &mut Net, lane: LaneId) {
        if self.lanes.get(lane).is_none()
            && let Err(error) = self.adopt(net, lane)
        {
            rucx_ucs::log!(debug, %error, "a connection was turned away");
            return net.close(lane);
        }
        self.on_connected(net, lane);
    }

    /// Gives a peer's connection to the endpoint that its greeting names.
    fn adopt(&mut self, net: &mut Net, lane: LaneId) -> Result<()> {
        let peer = net.peer(lane).ok_or(Status::NotConnected)?;
        let (peer_worker, (pairing, is_stripe)) =
            (peer.worker_id, Pairing::from_greeting(peer.worker_id, &peer.private_data)?);
        let transport =
            self.transports.position(net.interface_of(lane)?).ok_or(Status::NoDevice)?;
        let known = self.pairings.endpoints.get(&pairing).copied();
        let id = match known
            .filter(|&id| self.endpoint(id).is_ok_and(|endpoint| endpoint.error.is_none()))
        {
            Some(id) => id,
            None if is_stripe || pairing.series == Series::Socket => {
                return Err(super::endpoint::closed());
            }
            None => self.add_endpoint(pairing, Claim::Unclaimed),
        };
        let endpoint = self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?;
        endpoint.peer_worker = peer_worker;
        endpoint.has_tried_stripes |= is_stripe;
        if !is_stripe {
            endpoint.main.get_or_insert(lane);
        }
        self.note_sockets(id);
        self.add_lane(net, id, lane, transport, is_stripe);
        Ok(())
    }

    pub(super) fn on_connected(&mut self, net: &mut Net, id: LaneId) {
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
            let whole_below =
                (transport.fragment + 1).min(transport.rendezvous_from).min(transport.direct_from);
            endpoint.route = Some(Route { lane: id, transport: lane.transport, whole_below });
            (endpoint.dialling, endpoint.transport) = (None, Some(lane.transport));
            let (peer, transport) = (endpoint.peer_worker, &transport.resource);
            rucx_ucs::log!(debug, peer, %transport, "connected");
            self.service(net, owner);
        }
    }

    /// A dial has failed: the endpoint goes on to the next transport, or does without a stripe.
    pub(super) fn on_dial_failed(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        lane: LaneId,
        transport: usize,
        error: Error,
    ) {
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let name = self.transports[transport].resource.to_string();
        match endpoint.dialling.as_mut().filter(|_| endpoint.main == Some(lane)) {
            Some(dialling) => {
                dialling.last_failure = Some(error.status());
                endpoint.ruled_out.push((name, error));
                (endpoint.main, endpoint.transport) = (None, None);
                self.dial_next(net, id);
            }
            None => endpoint.ruled_out.push((format!("a stripe on {name}"), error)),
        }
    }

    /// Before the first large transfer, dials a connection over each pair of devices, if there are several.
    pub(super) fn consider_striping(&mut self, net: &mut Net, id: EndpointId, len: usize) {
        let Some(endpoint) = self.endpoints.get_mut(id.0).filter(|_| len >= STRIPE_FROM) else {
            return;
        };
        let (Some(route), Some(address), false) =
            (&endpoint.route, &endpoint.address, endpoint.has_tried_stripes)
        else {
            return;
        };
        endpoint.has_tried_stripes = true;
        let stripes = self.transports.stripes(net, route.transport, address);
        if stripes.len() < 2 || endpoint.peer_worker == net.id() {
            return;
        }
        let greeting = endpoint.pairing.greeting(true);
        for (Candidate { transport, address }, path) in stripes.into_iter().take(MAX_STRIPES) {
            let options = rucx_uct::ConnectOptions::new().private_data(greeting.clone()).path(path);
            match net.connect(self.transports[transport].id, &address, &options) {
                Ok(lane) => self.add_lane(net, id, lane, transport, true),
                Err(error) => rucx_ucs::log!(debug, %error, "cannot stripe"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_peers_that_have_long_had_no_endpoint_are_forgotten() {
        let (mut pairings, [connected, regular]) =
            (Pairings::default(), [0, 1].map(Series::Worker));
        let pairing = pairings.next(connected);
        pairings.endpoints.insert(pairing, EndpointId::NONE);
        for visit in 0..25 {
            assert_eq!(pairings.next(regular).ordinal, visit);
            for stranger in 0..REMEMBERED_PEERS as u64 - 1 {
                pairings.next(Series::Worker((visit + 1) << 32 | stranger));
            }
            assert!(pairings.counts.len() <= 2 * REMEMBERED_PEERS + 2);
        }
        assert_eq!(pairings.next(connected).ordinal, 1);
    }
}
