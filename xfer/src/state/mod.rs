//! An engine's state machine, driven through `&mut self`. Nothing here blocks or runs users' code.

mod admission;
mod callers;
mod connections;
mod local_memories;
mod lookups;
mod messages;
mod notifications;
mod peer_memories;
mod sent_list;
mod transfers;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Instant;

use rucx_ucp::raw::{self, Core, RequestId, Sleep};
use rucx_ucp::{EndpointId, Error, Result, Status, WorkerOptions, device};
use rucx_ucs::Deadline;
use rucx_ucs::net::{Credentials, Service};
use rucx_ucs::table::{Id, Table};
use rustc_hash::FxHashMap;

use self::callers::Inbound;
use self::connections::Peer;
use self::local_memories::LocalMemories;
use self::notifications::Notifications;
pub(crate) use self::peer_memories::Query;
use crate::inbox::{Inbox, Queues};
use crate::names::{self, PeerNames};
use crate::outcome::Outcome;
use crate::plan::{Direction, Plan};
use crate::{Completion, EngineId, EngineOptions, Event};

pub(crate) struct State {
    // Declared first, so that it is dropped, and stops using buffers, before the jobs free them.
    pub(crate) core: Core,
    pub(crate) id: EngineId,
    pub(crate) name: String,
    pub(crate) local_addr: SocketAddr,
    /// What this engine proves to its peers and demands of them, whichever side dials.
    credentials: Credentials,
    jobs: Table<Job>,
    deadlines: BTreeSet<(Instant, Id)>,
    /// The transfers that can issue more now.
    runnable: VecDeque<Id>,
    lookups: BTreeSet<Id>,
    /// A list of memory or a connection has changed since the look-ups were last checked.
    lookups_are_due: bool,
    /// The engines that this one calls, by their keys in `names`.
    peers: HashMap<Arc<str>, Peer>,
    pub(crate) names: Arc<PeerNames>,
    connection_requests: usize,
    /// The keys of the peers that have a connection, by its endpoint and by their ids.
    outbound: FxHashMap<EndpointId, Arc<str>>,
    connected_engines: FxHashMap<EngineId, Arc<str>>,
    /// The engines that call this one.
    inbound: FxHashMap<EndpointId, Inbound>,
    callers_reported: u64,
    /// The control messages that have not left yet, each with its connection.
    unsent: FxHashMap<RequestId, EndpointId>,
    local_memories: LocalMemories,
    /// How many `Sync` messages this engine has sent.
    syncs: u64,
    notifications: Notifications,
    pub(crate) inbox: Arc<Inbox>,
    /// The futures to wake. It is present if anything has happened that a thread may be waiting for.
    wakers: Option<Vec<Waker>>,
}

/// What the program asks for.
pub(crate) struct Command {
    /// The peer's key. A look-up keeps the name that it was given, and so does a notification to a caller.
    peer: Arc<str>,
    work: Work,
    deadline: Option<Instant>,
    tag: Option<u64>,
    pub(crate) outcome: Arc<Outcome>,
}

pub(crate) enum Work {
    /// `name` is the one that the program gave, which may come to lead to another peer.
    Connect {
        name: Arc<str>,
    },
    Disconnect {
        name: Arc<str>,
    },
    /// `sync` is the connection on which the peer has been asked, and the number of that `Sync`.
    Find {
        query: Query,
        sync: Option<(EndpointId, u64)>,
    },
    Transfer {
        route: Route,
        plan: Option<Plan>,
        is_fence: bool,
        notification: Option<Vec<u8>>,
        after: Option<device::ContainedEvent>,
    },
}

/// The connection that a transfer takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    /// This engine's current one to the peer.
    Peer,
    /// The same, only if it is still this one.
    Outbound(EndpointId),
    /// A caller's.
    Caller(EndpointId),
}

/// A command that has been accepted.
struct Job {
    command: Command,
    /// Its operations in ucp, each with its bytes.
    requests: Vec<(RequestId, usize)>,
    /// The connection that a transfer runs on, and its number among that one's transfers.
    place: Option<(EndpointId, u64)>,
    awaits_ack: bool,
}

impl Command {
    pub(crate) fn new(peer: Arc<str>, work: Work, deadline: Deadline, tag: Option<u64>) -> Self {
        Self {
            peer,
            work,
            deadline: deadline.remaining().and_then(|left| Instant::now().checked_add(left)),
            tag,
            outcome: Arc::default(),
        }
    }
}

impl State {
    pub(crate) fn new(listen: &str, address: SocketAddr, options: &EngineOptions) -> Result<Self> {
        let mut core = Core::new(&options.context()?, &WorkerOptions::new())?;
        let credentials = Credentials::user(Service::Engine, core.context().config());
        let (_, local_addr) = core.listen_with(address, credentials.clone())?;
        let advertise = options.advertise.as_deref();
        let name =
            names::advertised(listen, advertise, local_addr.port(), core.context().config())?;
        Ok(Self {
            core,
            id: EngineId::random()?,
            name,
            local_addr,
            credentials,
            jobs: Table::default(),
            deadlines: BTreeSet::new(),
            runnable: VecDeque::new(),
            lookups: BTreeSet::new(),
            lookups_are_due: false,
            peers: HashMap::new(),
            names: Arc::default(),
            connection_requests: 0,
            outbound: FxHashMap::default(),
            connected_engines: FxHashMap::default(),
            inbound: FxHashMap::default(),
            callers_reported: 0,
            unsent: FxHashMap::default(),
            local_memories: LocalMemories::default(),
            syncs: 0,
            notifications: Notifications::new(options.max_notifications),
            inbox: Arc::default(),
            wakers: None,
        })
    }

    pub(crate) fn accept(&mut self, command: Command) {
        let (deadline, outcome) = (command.deadline, command.outcome.clone());
        let admit = match command.work {
            Work::Connect { .. } | Work::Disconnect { .. } => Self::admit_connection_job,
            Work::Find { .. } => Self::admit_lookup,
            Work::Transfer { .. } => Self::admit_transfer,
        };
        let id =
            self.jobs.insert(Job { command, requests: Vec::new(), place: None, awaits_ack: false });
        outcome.job.get_or_init(|| id);
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        // A sleeping thread must pick up the new deadline.
        self.core.wake_sleepers();
        admit(self, id);
    }

    /// Does a round of work, and says whether there was any.
    pub(crate) fn work(&mut self) -> bool {
        let mut is_active = self.core.progress() > 0;
        is_active |= self.handle_events();
        is_active |= self.advance_lookups();
        if let Some(id) = self.runnable.pop_front() {
            self.advance_transfer(id);
            is_active = true;
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|first| first.0 <= Instant::now())
        {
            self.time_out(id);
        }
        is_active
    }

    pub(crate) fn has_work_left(&self) -> bool {
        !self.jobs.is_empty() || !self.unsent.is_empty() || self.core.has_events()
    }

    /// Arms the worker's descriptor, and gives the next deadline. `None` if there is work to do.
    pub(crate) fn prepare_sleep(&mut self) -> Result<Option<(Sleep, Deadline)>> {
        if !self.runnable.is_empty() || self.lookups_are_due && !self.lookups.is_empty() {
            return Ok(None);
        }
        let deadline = self.deadlines.first().map(|first| first.0).into();
        Ok(self.core.prepare_sleep()?.map(|sleep| (sleep, deadline)))
    }

    pub(crate) fn cancel(&mut self, id: Id) {
        self.end_early(id, Status::Canceled, "was cancelled");
    }

    pub(crate) fn time_out(&mut self, id: Id) {
        if self.lookups.contains(&id) {
            return self.time_out_lookup(id);
        }
        self.end_early(id, Status::TimedOut, "timed out");
    }

    pub(crate) fn shut_down(&mut self) {
        let ids: Vec<_> = self.jobs.iter().map(|(id, _)| id).collect();
        ids.into_iter()
            .for_each(|id| self.end_early(id, Status::Canceled, "ended with its engine"));
        self.inbound.values().for_each(|inbound| inbound.caller.mark_disconnected());
        self.update_inbox(Queues::close);
    }

    /// Whether something has happened that a thread or a task may be waiting for.
    pub(crate) fn has_news(&self) -> bool {
        self.wakers.is_some()
    }

    /// If there is [news](Self::has_news), the futures to wake.
    pub(crate) fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        self.wakers.take()
    }

    fn push_event(&mut self, event: Event) {
        self.update_inbox(|queues| queues.push_event(event));
    }

    fn update_inbox(&mut self, update: impl FnOnce(&mut Queues)) {
        let mut queues = self.inbox.lock();
        update(&mut queues);
        self.wakers.get_or_insert_default().extend(queues.drain_wakers());
    }

    fn handle_events(&mut self) -> bool {
        let had_events = self.core.has_events();
        while let Some(event) = self.core.next_event() {
            match event {
                raw::Event::Completed { request, token } => {
                    let Some(outcome) = self.core.take(request) else { continue };
                    if let Some(endpoint) = self.unsent.remove(&request) {
                        self.on_control_sent(endpoint);
                    } else {
                        self.on_completed(
                            Id::from_bits(token),
                            request,
                            outcome.into_result().map(drop),
                        );
                    }
                }
                raw::Event::Message { message, .. } => self.on_message(message),
                raw::Event::ConnectionRequest(request) => self.on_connection_request(request),
                raw::Event::Disconnected { endpoint, error } => {
                    self.on_disconnected(endpoint, &error)
                }
                _ => {}
            }
        }
        had_events
    }

    fn on_completed(&mut self, id: Id, request: RequestId, result: Result<()>) {
        let Some(job) = self.jobs.get_mut(id) else { return };
        job.requests.retain(|other| other.0 != request);
        match (&job.command.work, result) {
            (Work::Transfer { .. }, Ok(())) => self.runnable.push_back(id),
            (Work::Transfer { .. }, failure) => self.finish(id, failure),
            // A close that fails has still disconnected.
            _ => self.finish(id, Ok(())),
        }
    }

    fn on_disconnected(&mut self, endpoint: EndpointId, error: &Error) {
        if let Some(inbound) = self.inbound.remove(&endpoint) {
            self.remove_caller(inbound, error);
        } else if let Some(name) = self.outbound.get(&endpoint).cloned() {
            self.lose_connection(&name, error);
        }
    }

    fn end_early(&mut self, id: Id, status: Status, how: &str) {
        let Some(Job { command, .. }) = self.jobs.get(id) else { return };
        let what = match &command.work {
            Work::Connect { .. } => "connecting to",
            Work::Disconnect { .. } => "disconnecting from",
            Work::Find { .. } => "a look-up at",
            Work::Transfer { plan: Some(_), .. } => "a transfer with",
            Work::Transfer { is_fence: true, .. } => "a fence with",
            Work::Transfer { .. } => "a notification to",
        };
        self.finish(id, Err(Error::new(status, format!("{what} {} {how}", command.peer))));
    }

    /// Ends a job. Its ucp requests are abandoned first, so nothing touches its memory afterwards.
    fn finish(&mut self, id: Id, result: Result<()>) {
        let Some(Job { command, requests, place, .. }) = self.jobs.remove(id) else { return };
        let Command { peer, work, deadline, tag, outcome } = command;
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, id));
        }
        for (request, _) in requests {
            self.core.abandon(request, Status::Canceled.into());
        }
        // The part of a failed write that was already sent must not overwrite a later write.
        if let (Err(_), Some((endpoint, _)), Work::Transfer { plan: Some(plan), .. }) =
            (&result, place, &work)
            && matches!(plan.direction, Direction::Write)
        {
            // A fence fails only if the connection has, which is reported separately.
            let _ = self.core.fence(endpoint);
        }
        // The plan is dropped before the result is set, so that the memory can be deregistered at once.
        match work {
            Work::Transfer { route: Route::Caller(endpoint), .. } => {
                if let Some((inbound, (_, number))) = self.inbound.get_mut(&endpoint).zip(place) {
                    inbound.transfers.remove(number);
                    self.update_caller(endpoint);
                }
            }
            Work::Find { .. } => _ = self.lookups.remove(&id),
            Work::Transfer { plan, .. } => self.retire_transfer(&peer, place, plan, result.is_ok()),
            work => self.retire_connection_job(&peer, id, &work, &result),
        }
        // The request shows its result by the time its completion can be taken.
        let completion = tag.map(|tag| Completion { tag, result: result.clone() });
        if completion.is_none() {
            self.inbox.outstanding.fetch_sub(1, Relaxed);
        }
        self.wakers.get_or_insert_default().extend(outcome.set(result));
        if let Some(completion) = completion {
            self.update_inbox(|queues| queues.push_completion(completion));
        }
    }
}
