//! A worker behind its lock: one connection to each other worker, and the clients that use them.
//!
//! A connection outlives the communicators on it, so their ends are messages. A client that fails or
//! leaves tells every peer that it has used or been used by, and answers those that come later.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use rucx_ucp::raw::{Core, Event, MessageId};
use rucx_ucp::{Address, EndpointId, Selector};
use rucx_ucs::{Error, Result, Status, WaitStep, Waiter};

use super::client::ClientState;
use super::{
    CommunicatorId, Control, Envelope, Kind, Outbox, PeerReports, Route, Tag, TaggedEvent,
};

/// How long a worker that is ending waits for room to send its last notices.
const NOTICE_TIMEOUT: Duration = Duration::from_millis(100);

pub(crate) struct State {
    // Dropped first, which ends every operation on the outbox's buffers.
    pub(crate) core: Core,
    outbox: Outbox,
    /// By the peer's worker id. A connection stays until either worker ends, or it fails.
    connections: HashMap<u64, EndpointId>,
    clients: BTreeMap<CommunicatorId, ClientState>,
    /// By client that has left: the reply to a shrink message that is sent to it.
    pub(super) answers: BTreeMap<CommunicatorId, Arc<[u8]>>,
    last_id: u64,
    /// The clients that have not left.
    open: usize,
    /// Counts the changes to any client's reports or events.
    generation: u64,
    /// Counts the times that a communicator has locked the worker.
    pub(super) uses: u64,
}

impl State {
    pub(super) fn new(core: Core) -> Self {
        Self {
            core,
            outbox: Outbox::default(),
            connections: HashMap::new(),
            clients: BTreeMap::new(),
            answers: BTreeMap::new(),
            last_id: 0,
            open: 0,
            generation: 0,
            uses: 0,
        }
    }

    pub(super) fn add_client(&mut self) -> CommunicatorId {
        (self.last_id, self.open) = (self.last_id + 1, self.open + 1);
        self.clients.insert(CommunicatorId(self.last_id), ClientState::default());
        CommunicatorId(self.last_id)
    }

    pub(crate) fn set_size(&mut self, id: CommunicatorId, size: usize) {
        self.client(id).size = size;
    }

    /// Whether the worker is still in use, and has control messages to send or must answer on behalf of
    /// clients that have left.
    pub(super) fn needs_background_progress(&self) -> bool {
        let has_departed = self.open as u64 != self.last_id;
        (self.open > 0 || !self.answers.is_empty()) && (has_departed || !self.outbox.is_empty())
    }

    /// The connection on which the client that `route` comes from reaches its peer, at `address`.
    /// Call it once for each peer.
    pub(crate) fn connect(&mut self, route: Route, address: &Address) -> Result<EndpointId> {
        // A connection that has just been lost must not be given to a new client.
        self.read_events();
        let endpoint = match self.connections.get(&address.worker_id()) {
            Some(&endpoint) => endpoint,
            None => self.core.connect(address, &Default::default())?,
        };
        self.connections.insert(address.worker_id(), endpoint);
        self.client(route.from.0).peer(route).outbound = Some(endpoint);
        self.outbox.send(&mut self.core, endpoint, (Kind::Hello, route), None);
        Ok(endpoint)
    }

    /// Why the connection from client `id` to `rank` has ended, if it has.
    pub(crate) fn connection_error(&mut self, id: CommunicatorId, rank: usize) -> Option<Error> {
        self.client(id).peers.get(&rank)?.error.clone()
    }

    /// Drives the worker, and says whether anything happened.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        let work = self.core.progress();
        self.read_events();
        self.outbox.reap(&mut self.core);
        work > 0
    }

    /// Brings `reports`, a copy of that of client `id`, up to date, and appends its `events`.
    #[inline]
    pub(crate) fn update(
        &mut self,
        id: CommunicatorId,
        reports: &mut PeerReports,
        events: &mut Vec<TaggedEvent>,
    ) {
        if reports.generation != self.generation {
            let client = self.client(id);
            if client.reports.generation > reports.generation {
                *reports = client.reports.clone();
            }
            events.append(&mut client.events);
            reports.generation = self.generation;
        }
    }

    /// Hands over a tagged message to client `id`. `None` if its sender has failed and taken it back.
    pub(crate) fn take_message(
        &mut self,
        id: CommunicatorId,
        envelope: &Envelope,
    ) -> Option<MessageId> {
        self.client(id).unreceived.remove(&(envelope.sender, envelope.serial))
    }

    /// Tells `rank` that client `id` has received `total` bytes of its messages.
    pub(crate) fn send_credit(&mut self, id: CommunicatorId, kind: Kind, rank: usize, total: u64) {
        let peer = self.client(id).peers.get(&rank).filter(|peer| !peer.is_done);
        if let Some((Some(endpoint), route)) = peer.map(|peer| (peer.endpoint(), peer.route)) {
            let body = Some(total.to_le_bytes().into());
            self.outbox.send(&mut self.core, endpoint, (kind, route), body);
        }
    }

    /// Tells the peers of client `id`, present and future, why it has failed.
    pub(crate) fn send_notice(&mut self, id: CommunicatorId, notice: Vec<u8>) {
        let notice = self.client(id).notice.insert(notice.into()).clone();
        self.send_to_peers(id, Kind::Notice, Some(notice));
    }

    /// The messages of shrinks that have come for client `id`.
    pub(crate) fn take_shrink_messages(&mut self, id: CommunicatorId) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.client(id).shrink_messages).into()
    }

    pub(super) fn leave(&mut self, id: CommunicatorId) {
        self.open -= 1;
        let client = self.client(id);
        (client.has_left, client.shrink_messages) = (true, Default::default());
        for caller in std::mem::take(&mut client.shrink_callers) {
            self.answer_shrink(caller, id);
        }
        self.send_to_peers(id, Kind::Leave, None);
        self.forget_if_finished(id);
    }

    /// Fails every client, for a fault of the worker itself.
    #[cold]
    pub(super) fn fail_clients(&mut self, error: &Error) {
        self.generation += 1;
        for client in self.clients.values_mut() {
            client.reports.loss.get_or_insert_with(|| error.clone());
            client.reports.generation = self.generation;
        }
        self.core.wake_sleepers();
    }

    #[inline]
    pub(crate) fn read_events(&mut self) {
        while let Some(event) = self.core.next_event() {
            self.handle_event(event);
        }
    }

    #[inline(never)]
    fn handle_event(&mut self, event: Event) {
        let generation = self.generation;
        match event {
            Event::Message { id, message } if id == Kind::Tagged as u16 => {
                self.handle_tagged(message)
            }
            Event::Completed { request, token } => {
                self.add_event(CommunicatorId(token), TaggedEvent::Completed(request));
            }
            Event::Message { id, message } => {
                if let Some(control) = Control::take(&mut self.core, id, message) {
                    self.handle_control(control);
                }
            }
            Event::Disconnected { endpoint, error } => self.handle_disconnect(endpoint, &error),
            _ => {}
        }
        if self.generation != generation {
            self.core.wake_sleepers();
        }
    }

    fn handle_tagged(&mut self, message: MessageId) {
        let addressed = Envelope::read(&self.core, message).and_then(|(route, envelope)| {
            let client = self.clients.get_mut(&route.to.0)?;
            (envelope.sender < client.size).then_some((route.to.0, client, envelope))
        });
        let Some((id, client, mut envelope)) = addressed else {
            return self.core.refuse_message(message, Status::NotConnected);
        };
        client.arrivals += 1;
        envelope.serial = client.arrivals;
        client.unreceived.insert((envelope.sender, envelope.serial), message);
        self.add_event(id, TaggedEvent::Arrived(envelope));
    }

    fn add_event(&mut self, id: CommunicatorId, event: TaggedEvent) {
        if let Some(client) = self.clients.get_mut(&id).filter(|client| !client.has_ended()) {
            client.events.push(event);
            self.generation += 1;
        }
    }

    fn handle_disconnect(&mut self, endpoint: EndpointId, error: &Error) {
        self.connections.retain(|_, other| *other != endpoint);
        // The messages that came over it stay.
        self.core.abort(endpoint);
        let mut affected = Vec::new();
        for (&id, client) in &mut self.clients {
            if client.handle_disconnect(endpoint, error) {
                self.generation += 1;
                client.reports.generation = self.generation;
                affected.push(id);
            }
        }
        affected.into_iter().for_each(|id| self.forget_if_finished(id));
    }

    fn handle_control(&mut self, Control { endpoint, kind, route, body }: Control) {
        let ((id, _), (_, rank), back) = (route.to, route.from, route.reversed());
        let mut answer =
            |kind, body| self.outbox.send(&mut self.core, endpoint, (kind, back), body);
        if kind == Kind::Shrink {
            match self.clients.get_mut(&id).filter(|client| !client.has_left) {
                Some(client) => {
                    client.shrink_callers.insert(endpoint);
                    client.shrink_messages.extend(Some(body).filter(|body| !body.is_empty()));
                }
                None => self.answer_shrink(endpoint, id),
            }
            return;
        }
        if kind == Kind::Leave {
            answer(Kind::LeaveAck, None);
        }
        let Some(client) = self.clients.get_mut(&id) else {
            match kind {
                Kind::Hello => answer(Kind::Leave, None),
                _ => self.discard(Tag::any_from(id, rank)),
            }
            return;
        };
        let peer = client.peer(back);
        match kind {
            Kind::Hello => {
                peer.inbound = Some(endpoint);
                // What was sent on another connection may have been lost with it.
                let was_told = peer.outbound == Some(endpoint);
                if let Some(notice) = client.notice.clone().filter(|_| !was_told) {
                    answer(Kind::Notice, Some(notice));
                }
                if client.has_left && !was_told {
                    answer(Kind::Leave, None);
                }
                return;
            }
            Kind::Tagged => return,
            Kind::Credit | Kind::TaggedCredit => {
                client
                    .reports
                    .credits
                    .insert((kind, rank), body.try_into().map_or(0, u64::from_le_bytes));
            }
            Kind::Notice => {
                peer.is_done = true;
                client.reports.notice.get_or_insert((rank, body.into()));
            }
            Kind::Leave | Kind::LeaveAck | Kind::Shrink => {
                peer.is_done = true;
                client.reports.left.insert(rank);
            }
        }
        self.generation += 1;
        client.reports.generation = self.generation;
        if matches!(kind, Kind::Credit | Kind::TaggedCredit) {
            return;
        }
        // A peer that has failed takes its buffers back, so data that is still there cannot be fetched.
        let has_ended = client.has_ended();
        if has_ended || kind == Kind::Notice {
            let is_here =
                |core: &Core, message| core.message(message).is_ok_and(|it| it.data.is_some());
            let is_lost =
                |_: &_, message: &mut MessageId| has_ended || !is_here(&self.core, *message);
            let lost = client.unreceived.extract_if((rank, 0)..=(rank, u64::MAX), is_lost);
            for (_, message) in Vec::from_iter(lost) {
                self.core.refuse_message(message, Status::NotConnected);
            }
        }
        // The peer has had this client's `Notice` or `Leave` by now, so the refusal cannot hide the cause.
        if has_ended {
            self.discard(Tag::any_from(id, rank));
            self.forget_if_finished(id);
        }
    }

    fn answer_shrink(&mut self, caller: EndpointId, id: CommunicatorId) {
        let answer = self.answers.get(&id).cloned();
        self.outbox.send(&mut self.core, caller, (Kind::Shrink, Route::default()), answer);
    }

    fn send_to_peers(&mut self, id: CommunicatorId, kind: Kind, body: Option<Arc<[u8]>>) {
        // A peer that has failed or left itself need not be told.
        for peer in self.clients[&id].peers.values().filter(|peer| !peer.is_done) {
            if let Some(endpoint) = peer.endpoint() {
                self.outbox.send(&mut self.core, endpoint, (kind, peer.route), body.clone());
            }
        }
    }

    fn forget_if_finished(&mut self, id: CommunicatorId) {
        if self.clients.get(&id).is_some_and(ClientState::is_finished) {
            let unreceived = self.clients.remove(&id).into_iter().flat_map(|it| it.unreceived);
            unreceived
                .for_each(|(_, message)| self.core.refuse_message(message, Status::NotConnected));
            self.discard(Tag::any_to(id));
        }
    }

    /// Frees the messages that nobody will receive, and fails the sends that wait for that.
    fn discard(&mut self, selector: Selector) {
        while let Ok(Some((message, _))) = self.core.claim(selector) {
            self.core.refuse_message(message, Status::NotConnected);
        }
    }

    fn client(&mut self, id: CommunicatorId) -> &mut ClientState {
        self.clients.get_mut(&id).expect("a client's record stays until it has left")
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.outbox.withdraw_needless(&mut self.core);
        let mut waiter = Waiter::new(NOTICE_TIMEOUT);
        while !self.outbox.is_empty() {
            match waiter.step(self.core.progress() > 0) {
                WaitStep::Poll => {}
                WaitStep::Sleep => std::thread::sleep(NOTICE_TIMEOUT / 100),
                WaitStep::TimedOut => return self.outbox.abort(&mut self.core),
            }
            self.outbox.reap(&mut self.core);
        }
    }
}
