//! All that an engine knows, driven through `&mut self`. Nothing here blocks or runs users' code.

mod connections;
mod directory;
mod notifications;
mod serving;
mod transfers;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Instant;

use rucx_ucp::raw::{Core, Event, RequestId, Sleep};
use rucx_ucp::{EndpointId, Error, Result, Status, WorkerOptions, device};
use rucx_ucs::Deadline;
use rucx_ucs::net::{Credentials, Service};
use rucx_ucs::table::{Id, Table};
use rustc_hash::{FxHashMap, FxHashSet};

use self::connections::Peer;
use self::notifications::Notifications;
use self::serving::{Caller, Catalogue};
use crate::outcome::Outcome;
use crate::plan::{Direction, Plan};
use crate::{Completion, EngineOptions};

pub(crate) struct State {
    // Declared first: it lets go of every buffer before the jobs free them.
    pub(crate) core: Core,
    pub(crate) id: u64,
    pub(crate) name: String,
    /// What this engine proves to its peers and demands of them, whichever side dials.
    credentials: Credentials,
    jobs: Table<Job>,
    deadlines: BTreeSet<(Instant, Id)>,
    /// The transfers that can issue more now.
    runnable: VecDeque<Id>,
    /// The engines that this one calls, by name, and their names by endpoint.
    peers: HashMap<Arc<str>, Peer>,
    connection_requests: usize,
    outbound: FxHashMap<EndpointId, Arc<str>>,
    /// The engines that call this one.
    callers: FxHashMap<EndpointId, Caller>,
    /// The messages that have not left yet.
    unsent: FxHashSet<RequestId>,
    catalogue: Catalogue,
    /// How many `Sync` messages this engine has sent.
    syncs: u64,
    pub(crate) notifications: Notifications,
    completions: Vec<Completion>,
    pub(crate) outstanding: Arc<AtomicUsize>,
    /// Present if something has happened that a caller may be waiting for.
    news: Option<Vec<Waker>>,
}

/// What a caller asks for.
pub(crate) struct Order {
    peer: String,
    work: Work,
    deadline: Option<Instant>,
    tag: Option<u64>,
    pub(crate) outcome: Arc<Outcome>,
}

pub(crate) enum Work {
    Connect,
    Disconnect,
    Transfer {
        plan: Option<Plan>,
        is_fence: bool,
        notification: Option<Vec<u8>>,
        after: Option<Arc<dyn device::Event>>,
    },
}

/// An order that has been taken on.
struct Job {
    order: Order,
    /// Its operations in the layer below, each with its bytes.
    requests: Vec<(RequestId, usize)>,
    /// The connection that a transfer runs on, and its place among that one's transfers.
    place: Option<(EndpointId, u64)>,
    awaits_answer: bool,
}

impl Order {
    pub(crate) fn new(peer: &str, work: Work, deadline: Deadline, tag: Option<u64>) -> Self {
        Self {
            peer: peer.into(),
            work,
            deadline: deadline.remaining().and_then(|left| Instant::now().checked_add(left)),
            tag,
            outcome: Arc::default(),
        }
    }
}

impl State {
    pub(crate) fn new(host: &str, address: SocketAddr, options: &EngineOptions) -> Result<Self> {
        let mut core = Core::new(&options.context()?, &WorkerOptions::new())?;
        let credentials = Credentials::user(Service::Engine, core.context().config());
        let (_, address) = core.listen_with(address, credentials.clone())?;
        Ok(Self {
            core,
            id: u64::from_ne_bytes(rucx_ucs::wire::random()?),
            name: format!("{host}:{}", address.port()),
            credentials,
            jobs: Table::default(),
            deadlines: BTreeSet::new(),
            runnable: VecDeque::new(),
            peers: HashMap::new(),
            connection_requests: 0,
            outbound: FxHashMap::default(),
            callers: FxHashMap::default(),
            unsent: FxHashSet::default(),
            catalogue: Catalogue::default(),
            syncs: 0,
            notifications: Notifications::new(options.max_notifications),
            completions: Vec::new(),
            outstanding: Arc::default(),
            news: None,
        })
    }

    pub(crate) fn accept(&mut self, order: Order) {
        let (deadline, outcome) = (order.deadline, order.outcome.clone());
        let is_transfer = matches!(order.work, Work::Transfer { .. });
        let id = self.jobs.insert(Job {
            order,
            requests: Vec::new(),
            place: None,
            awaits_answer: false,
        });
        outcome.job.get_or_init(|| id);
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        // A thread that sleeps has the old first deadline.
        self.core.wake_sleepers();
        if is_transfer { self.admit_transfer(id) } else { self.queue_connection_job(id) }
    }

    /// Does a round of work, and says whether there was any.
    pub(crate) fn work(&mut self) -> bool {
        let mut is_active = self.core.progress() > 0;
        is_active |= self.handle_events();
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

    /// Permission to sleep, and until when.
    pub(crate) fn prepare_sleep(&mut self) -> Option<(Sleep, Option<Instant>)> {
        if !self.runnable.is_empty() {
            return None;
        }
        let sleep = self
            .core
            .prepare_sleep()
            .inspect_err(|error| rucx_ucs::log!(warn, %error, "cannot arm the engine"))
            .ok()??;
        Some((sleep, self.deadlines.first().map(|first| first.0)))
    }

    pub(crate) fn cancel(&mut self, id: Id) {
        self.end_early(id, Status::Canceled, "was cancelled");
    }

    pub(crate) fn time_out(&mut self, id: Id) {
        self.end_early(id, Status::TimedOut, "timed out");
    }

    pub(crate) fn cancel_all(&mut self) {
        let ids: Vec<_> = self.jobs.iter().map(|(id, _)| id).collect();
        ids.into_iter()
            .for_each(|id| self.end_early(id, Status::Canceled, "ended with its engine"));
    }

    pub(crate) fn take_completions(&mut self) -> Vec<Completion> {
        self.outstanding.fetch_sub(self.completions.len(), Relaxed);
        std::mem::take(&mut self.completions)
    }

    /// If something has happened since the last call, the futures to wake.
    pub(crate) fn take_news(&mut self) -> Option<Vec<Waker>> {
        self.news.take()
    }

    fn note_news(&mut self) -> &mut Vec<Waker> {
        self.news.get_or_insert_default()
    }

    fn handle_events(&mut self) -> bool {
        let had_events = self.core.has_events();
        while let Some(event) = self.core.next_event() {
            match event {
                Event::Completed { request, token } => {
                    let Some(outcome) = self.core.take(request) else { continue };
                    if !self.note_sent(request) {
                        self.on_completed(
                            Id::from_bits(token),
                            request,
                            outcome.into_result().map(drop),
                        );
                    }
                }
                Event::Message { message, .. } => self.on_message(message),
                Event::ConnectionRequest(request) => self.on_call(request),
                Event::Disconnected { endpoint, error } => self.on_disconnected(endpoint, &error),
                _ => {}
            }
        }
        had_events
    }

    fn on_completed(&mut self, id: Id, request: RequestId, result: Result<()>) {
        let Some(job) = self.jobs.get_mut(id) else { return };
        job.requests.retain(|other| other.0 != request);
        match (&job.order.work, result) {
            (Work::Transfer { .. }, Ok(())) => self.runnable.push_back(id),
            (Work::Transfer { .. }, failure) => self.finish(id, failure),
            // The goodbye is over, one way or the other.
            _ => self.finish(id, Ok(())),
        }
    }

    fn on_disconnected(&mut self, endpoint: EndpointId, error: &Error) {
        if self.callers.remove(&endpoint).is_some() {
            self.core.abort(endpoint);
        } else if let Some(name) = self.outbound.get(&endpoint).cloned() {
            self.lose_connection(&name, error);
        }
    }

    fn end_early(&mut self, id: Id, status: Status, how: &str) {
        let Some(Job { order, .. }) = self.jobs.get(id) else { return };
        let what = match &order.work {
            Work::Connect => "connecting to",
            Work::Disconnect => "disconnecting from",
            Work::Transfer { plan: Some(_), .. } => "a transfer with",
            Work::Transfer { is_fence: true, .. } => "a fence with",
            Work::Transfer { .. } => "a notification to",
        };
        self.finish(id, Err(Error::new(status, format!("{what} {} {how}", order.peer))));
    }

    /// Ends a job. The layer below lets go of its memory first.
    fn finish(&mut self, id: Id, result: Result<()>) {
        let Some(Job { order, requests, place, .. }) = self.jobs.remove(id) else { return };
        let Order { peer, work, deadline, tag, outcome } = order;
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, id));
        }
        for (request, _) in requests {
            self.core.abandon(request, Status::Canceled.into());
        }
        // What has left of a write that ends early must not land on top of a later one.
        if let (Err(_), Some((endpoint, _)), Work::Transfer { plan: Some(plan), .. }) =
            (&result, place, &work)
            && matches!(plan.direction, Direction::Write)
        {
            // It fails only with its connection.
            let _ = self.core.fence(endpoint);
        }
        // Its plan goes before the outcome shows, so that the memory can be deregistered at once.
        match work {
            Work::Transfer { plan, .. } => self.retire_transfer(&peer, place, plan, result.is_ok()),
            work => self.retire_connection_job(&peer, id, &work, &result),
        }
        match tag {
            Some(tag) => self.completions.push(Completion { tag, result: result.clone() }),
            None => _ = self.outstanding.fetch_sub(1, Relaxed),
        }
        let waker = outcome.set(result);
        self.note_news().extend(waker);
    }
}
