//! The connections that this engine makes. The requests for one peer run in order.
//!
//! One engine can have several names. A dial that reaches an engine which has a connection already is
//! dropped, and its name becomes an alias of that peer until the peer is dialled again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucp::raw::Posted;
use rucx_ucp::{ConnectOptions, EndpointId, Error, Result, Status};
use rucx_ucs::table::Id;

use super::admission::Admission;
use super::peer_memories::PeerMemories;
use super::{State, Work};
use crate::wire::{self, ListVersion};
use crate::{ConnectionState, EngineId, Event, Statistics};

/// The dial gives up this much before its job does, so that its more specific error is reported.
const DIAL_MARGIN: Duration = Duration::from_millis(20);

/// The most requests to connect and disconnect that may wait for one peer.
const MAX_QUEUED: usize = 256;

/// At least this many peers with no connection keep their state and statistics.
const IDLE_PEERS_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Peer {
    /// The value of `connection_requests` at this peer's last request, by which idle peers are aged.
    last_request: usize,
    pub(super) connection: Connection,
    /// The other names that have been found to lead to this engine.
    aliases: Vec<Arc<str>>,
    /// The requests to connect and disconnect. Only the first may have begun.
    queue: VecDeque<Id>,
    pub(super) transfers: Admission,
    pub(super) statistics: Statistics,
}

#[derive(Default)]
pub(super) enum Connection {
    #[default]
    None,
    Failed(Error),
    Dialling(EndpointId, PeerMemories),
    Up(EndpointId, PeerMemories),
    Closing,
}

impl Connection {
    /// The connection, from the start of its dial until it is closed.
    pub(super) fn live_mut(&mut self) -> Option<(EndpointId, &mut PeerMemories)> {
        match self {
            Self::Dialling(endpoint, memories) | Self::Up(endpoint, memories) => {
                Some((*endpoint, memories))
            }
            _ => None,
        }
    }
}

impl Peer {
    /// The endpoint on which a transfer may start.
    pub(super) fn open_connection(&self, name: &str) -> Result<(EndpointId, &PeerMemories)> {
        match &self.connection {
            Connection::Up(endpoint, memories) => Ok((*endpoint, memories)),
            Connection::Failed(error) => Err(error.clone()),
            _ => Err(not_connected(name)),
        }
    }
}

pub(super) fn not_connected(name: &str) -> Error {
    Error::new(Status::NotConnected, format!("the engine is not connected to {name}"))
}

impl State {
    pub(crate) fn connection(&self, name: &str) -> ConnectionState {
        let Some(peer) = self.peers.get(&self.names.resolve(name)) else {
            return ConnectionState::NotConnected;
        };
        let latest =
            peer.queue.back().and_then(|&id| self.jobs.get(id)).map(|job| &job.command.work);
        match (latest, &peer.connection) {
            (Some(Work::Connect { .. }), _) if peer.queue.len() > 1 => {
                ConnectionState::ConnectPending
            }
            (Some(Work::Connect { .. }), _) => ConnectionState::Connecting,
            (Some(_), Connection::Closing) if peer.queue.len() == 1 => {
                ConnectionState::Disconnecting
            }
            (Some(_), _) => ConnectionState::DisconnectPending,
            (None, Connection::Up(..)) => ConnectionState::Connected,
            (None, Connection::Failed(error)) => ConnectionState::Failed(error.clone()),
            (None, _) => ConnectionState::NotConnected,
        }
    }

    pub(crate) fn connections(&self) -> Vec<(String, ConnectionState)> {
        self.peers.keys().map(|name| (name.to_string(), self.connection(name))).collect()
    }

    pub(crate) fn statistics(&self, name: &str) -> Option<Statistics> {
        self.peers.get(&self.names.resolve(name)).map(|peer| peer.statistics)
    }

    pub(crate) fn peer_id(&self, name: &str) -> Result<EngineId> {
        self.peer_memories(name)?.list.map(|list| list.engine).ok_or_else(|| not_connected(name))
    }

    pub(crate) fn peer_memories(&self, name: &str) -> Result<&PeerMemories> {
        Ok(self.open_connection(&self.names.resolve(name))?.1)
    }

    pub(super) fn open_connection(&self, key: &str) -> Result<(EndpointId, &PeerMemories)> {
        self.peers.get(key).ok_or_else(|| not_connected(key))?.open_connection(key)
    }

    pub(super) fn admit_connection_job(&mut self, id: Id) {
        // Handles pending failures first, or a connect to a peer that has just died would succeed.
        self.core.progress();
        self.handle_events();
        self.connection_requests += 1;
        if self.connection_requests.is_multiple_of(IDLE_PEERS_KEPT) {
            self.forget_idle_peers();
        }
        self.enqueue_connection_job(id);
    }

    /// Queues a request at the peer that its name leads to now.
    fn enqueue_connection_job(&mut self, id: Id) {
        let Some(command) = self.jobs.get_mut(id).map(|job| &mut job.command) else { return };
        let (Work::Connect { name } | Work::Disconnect { name }) = &command.work else { return };
        let name = self.names.resolve(name);
        command.peer = name.clone();
        let Peer { queue, last_request, .. } =
            self.peers.entry(name.clone()).or_insert_with(|| {
                self.names.insert(&name, &name);
                Peer::default()
            });
        *last_request = self.connection_requests;
        if queue.len() == MAX_QUEUED {
            let cause = format!(
                "{MAX_QUEUED} requests to connect to or disconnect from {name} are waiting already"
            );
            return self.finish(id, Err(Error::new(Status::ExceedsLimit, cause)));
        }
        queue.push_back(id);
        self.advance_connection(&name);
    }

    /// Bounds the table of peers, since a long-lived engine keeps meeting new names.
    fn forget_idle_peers(&mut self) {
        let is_idle = |peer: &Peer| {
            matches!(peer.connection, Connection::None | Connection::Failed(_))
                && peer.queue.is_empty()
                && peer.transfers.is_empty()
        };
        let mut ages: Vec<_> = self
            .peers
            .values()
            .filter(|peer| is_idle(peer))
            .map(|peer| peer.last_request)
            .collect();
        if let Some(excess) = ages.len().checked_sub(IDLE_PEERS_KEPT) {
            let oldest_kept = *ages.select_nth_unstable(excess).1;
            let old =
                self.peers.extract_if(|_, peer| is_idle(peer) && peer.last_request < oldest_kept);
            for (key, peer) in old {
                peer.aliases.iter().chain([&key]).for_each(|name| self.names.remove(name));
            }
        }
    }

    /// Whether a request to disconnect has been made, after which no transfer starts.
    pub(super) fn is_disconnecting(&self, peer: &Peer) -> bool {
        peer.queue
            .iter()
            .filter_map(|&id| self.jobs.get(id))
            .any(|job| matches!(job.command.work, Work::Disconnect { .. }))
    }

    /// Takes the peer's first request as far as it can go now.
    pub(super) fn advance_connection(&mut self, name: &Arc<str>) {
        let Some(peer) = self.peers.get_mut(name) else { return };
        let Some((id, job)) = peer.queue.front().and_then(|&id| Some((id, self.jobs.get_mut(id)?)))
        else {
            return;
        };
        match (&job.command.work, &peer.connection) {
            // Another engine may have any of the names by now.
            (Work::Connect { .. }, Connection::None | Connection::Failed(_))
                if !peer.aliases.is_empty() =>
            {
                peer.aliases.drain(..).for_each(|alias| self.names.remove(&alias));
                let queue = std::mem::take(&mut peer.queue);
                queue.into_iter().for_each(|id| self.enqueue_connection_job(id));
            }
            (Work::Connect { name: destination }, Connection::None | Connection::Failed(_)) => {
                let left = job.command.deadline.map_or(Duration::MAX, |deadline| {
                    deadline.saturating_duration_since(Instant::now())
                });
                let timeout = left.saturating_sub(DIAL_MARGIN).max(left / 2);
                let options = ConnectOptions::new()
                    .credentials(self.credentials.clone())
                    .retry(true)
                    .timeout(timeout)
                    .private_data(wire::hello(self.id, &self.name));
                match self.core.dial(destination, &options) {
                    Ok(endpoint) => {
                        peer.connection = Connection::Dialling(endpoint, PeerMemories::default());
                        self.outbound.insert(endpoint, name.clone());
                    }
                    Err(error) => {
                        self.finish(id, Err(error.context(format_args!("connecting to {name}"))))
                    }
                }
            }
            (Work::Connect { .. }, Connection::Up(..))
            | (Work::Disconnect { .. }, Connection::None | Connection::Failed(_)) => {
                self.finish(id, Ok(()))
            }
            (Work::Disconnect { .. }, &Connection::Up(endpoint, _))
                if peer.transfers.is_empty() =>
            {
                let connection = std::mem::replace(&mut peer.connection, Connection::Closing);
                match self.core.close(endpoint) {
                    Ok(Posted::Pending(request)) => {
                        job.requests.push((request, 0));
                        self.core.watch(request, id.to_bits());
                    }
                    _ => self.finish(id, Ok(())),
                }
                self.forget_connection(connection);
            }
            _ => {}
        }
    }

    /// The peer has said who it is, and listed its memory.
    pub(super) fn on_list_complete(&mut self, name: &Arc<str>, list: ListVersion) {
        if let Some(key) = self.connected_engines.get(&list.engine).cloned() {
            return self.merge_peer(name, &key);
        }
        let connection = self.peers.get_mut(name).and_then(|peer| peer.connection.live_mut());
        let Some((_, memories)) = connection else { return };
        memories.list = Some(list);
        self.connected_engines.insert(list.engine, name.clone());
        self.notifications.set_known_version(list);
        // Until now the peer's notifications were not held, and may have overtaken changes.
        self.sync(name);
    }

    /// Drops the dial to `alias`, which has reached the peer `key`, and moves its requests there.
    fn merge_peer(&mut self, alias: &Arc<str>, key: &Arc<str>) {
        let Some(Peer { connection, queue, .. }) = self.peers.remove(alias) else { return };
        if let Some(endpoint) = self.forget_connection(connection) {
            self.core.abort(endpoint);
        }
        self.names.insert(alias, key);
        self.peers.get_mut(key).into_iter().for_each(|peer| peer.aliases.push(alias.clone()));
        queue.into_iter().for_each(|id| self.enqueue_connection_job(id));
    }

    /// The peer has confirmed the list of its memory.
    pub(super) fn on_established(&mut self, name: &Arc<str>) {
        let Some(peer) = self.peers.get_mut(name) else { return };
        peer.connection = match std::mem::take(&mut peer.connection) {
            Connection::Dialling(endpoint, memories) => {
                peer.statistics.connections += 1;
                peer.statistics.transport =
                    self.core.endpoint_info(endpoint).ok().and_then(|info| info.transport);
                Connection::Up(endpoint, memories)
            }
            other => other,
        };
        self.advance_connection(name);
    }

    /// The connection has failed, or the peer has closed it.
    pub(super) fn lose_connection(&mut self, name: &Arc<str>, error: &Error) {
        let Some(peer) = self.peers.get(name) else { return };
        if let (Connection::Dialling(..), Some(&id)) = (&peer.connection, peer.queue.front()) {
            return self
                .finish(id, Err(error.clone().context(format_args!("connecting to {name}"))));
        }
        let error = error.clone().context(format_args!("the connection to {name} has ended"));
        self.abort_connection(name, Connection::Failed(error.clone()));
        self.push_event(Event::ConnectionLost { peer: name.to_string(), error });
    }

    pub(super) fn retire_connection_job(
        &mut self,
        name: &Arc<str>,
        id: Id,
        work: &Work,
        result: &Result<()>,
    ) {
        let Some(peer) = self.peers.get_mut(name) else { return };
        self.lookups_are_due = true;
        let had_begun = peer.queue.front() == Some(&id);
        peer.queue.retain(|&other| other != id);
        match (work, result) {
            _ if !had_begun => {}
            (Work::Connect { .. }, Ok(())) => self.advance_connection(name),
            (Work::Connect { .. }, Err(error)) => {
                self.abort_connection(name, Connection::Failed(error.clone()))
            }
            _ => self.abort_connection(name, Connection::None),
        }
    }

    /// No more changes of memory will come over this connection, so no notification waits for them. Returns its endpoint.
    fn forget_connection(&mut self, connection: Connection) -> Option<EndpointId> {
        let (Connection::Dialling(endpoint, memories) | Connection::Up(endpoint, memories)) =
            connection
        else {
            return None;
        };
        self.outbound.remove(&endpoint);
        self.notifications.discard_partial(endpoint);
        self.lookups_are_due = true;
        if let Some(list) = memories.list {
            self.connected_engines.remove(&list.engine);
            self.notifications.forget_version(list.engine);
            self.release_held(list.engine);
        }
        Some(endpoint)
    }

    /// Drops the connection by force, fails its transfers, and goes on to the next request.
    fn abort_connection(&mut self, name: &Arc<str>, after: Connection) {
        let Some(peer) = self.peers.get_mut(name) else { return };
        let error = match &after {
            Connection::Failed(error) => error.clone(),
            _ => Error::new(Status::Canceled, format!("the engine disconnected from {name}")),
        };
        let (connection, transfers) =
            (std::mem::replace(&mut peer.connection, after), peer.transfers.take_all());
        if let Some(endpoint) = self.forget_connection(connection) {
            self.core.abort(endpoint);
        }
        for id in transfers {
            self.finish(id, Err(error.clone()));
        }
        self.advance_connection(name);
    }
}
