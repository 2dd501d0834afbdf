//! The engine's public API: memory, connections, transfers and events.
#![allow(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rucx_ucp::{Buffer, Deadline, EndpointId, Error, Failed, MemoryKind, Region, Result, Status};
use rucx_ucs::config::{clean, resolve};

use crate::driver::{Driver, Running};
use crate::identity::ConnectionId;
use crate::inbox::{Inbox, Queues};
use crate::memory::Publication;
use crate::plan::{Direction, Plan};
use crate::registration::{BorrowCount, Registration, Source};
use crate::state::{Command, Route, State, Work};
use crate::wire::check_name;
use crate::{
    Caller, Completion, ConnectionState, EngineId, EngineOptions, Event, Memory, MemoryOptions,
    Next, Notification, Piece, Request, Statistics, Storage, Transfer,
};

/// One end of transfers. A thread of its own serves its peers, and sleeps when idle.
///
/// Clones refer to the same engine, and any thread may use them. Dropping the last one cancels
/// what is in progress, and closes the port and every connection.
#[derive(Clone)]
pub struct Engine {
    pub(crate) driver: Arc<Driver>,
    _running: Arc<Running>,
}

impl Engine {
    /// An engine that listens on `name`, such as `node7:16000`, with the default options.
    pub fn new(name: &str) -> Result<Self> {
        Self::with_options(name, &EngineOptions::new())
    }

    /// An engine that listens on `name`, and on no other address. Port 0 picks a free one.
    ///
    /// On `0.0.0.0` or `[::]` it listens on every address, and is named by this host's best one,
    /// unless it [advertises](EngineOptions::advertise) another name.
    pub fn with_options(name: &str, options: &EngineOptions) -> Result<Self> {
        let name = clean(name);
        check_name("an engine", name)?;
        let address = resolve(name).map_err(|error| {
            error.context("an engine is named host:port").with_status(Status::InvalidAddr)
        })?;
        let driver = Driver::new(State::new(name, address, options)?, options.timeout);
        Ok(Self { _running: Arc::new(Running::start(driver.clone())?), driver })
    }

    /// The name by which peers connect to it, with the port that it got.
    pub fn name(&self) -> &str {
        &self.driver.name
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.driver.local_addr
    }

    /// Its id, by which peers tell it from an earlier engine of the same name.
    pub fn id(&self) -> EngineId {
        self.driver.id
    }

    /// Allocates zeroed memory to [register](Self::register). A peer on this host maps it, so a
    /// transfer is one copy that needs nothing of this engine.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        self.driver.context.uct().allocate(len)
    }

    /// Registers a `Vec<u8>`, an allocation or a device buffer, at any time. Connected peers
    /// hear of it at once. A failure hands it back.
    ///
    /// Host memory [gets huge pages](Buffer::prefer_huge_pages) where the kernel offers them, so it is
    /// best registered before it is filled.
    pub fn register(
        &self,
        storage: impl Into<Storage>,
        options: MemoryOptions,
    ) -> Result<Memory, Failed<Storage>> {
        let mut storage = storage.into();
        if let Storage::Host(buffer) = &mut storage {
            buffer.prefer_huge_pages();
        }
        match storage {
            Storage::Host(buffer) => match self.driver.context.expose(buffer, options.access) {
                Ok(region) => self.publish(region, Source::Host, options),
                Err(failed) => {
                    let (error, buffer) = failed.into_parts();
                    Err(Failed::new(error, buffer.into()))
                }
            },
            Storage::Device(mut buffer) => {
                if let Ok(device) = self.driver.context.device()
                    && let Err(error) = rucx_ucp::device::check_owner(&**device, buffer.span())
                {
                    return Err(Failed::new(error, buffer.into()));
                }
                let memory = buffer.span_mut();
                let (start, len, kind) = (memory.as_mut_ptr(), memory.len(), memory.kind());
                // SAFETY: the registration owns the buffer, frees it after the region, and lends no slice of it.
                match unsafe { self.driver.context.expose_raw(start, len, kind, options.access) } {
                    Ok(region) => self.publish(region, Source::Device(buffer), options),
                    Err(error) => Err(Failed::new(error, buffer.into())),
                }
            }
            Storage::Foreign => {
                let cause = "foreign memory is registered with `register_raw`";
                Err(Failed::new(Error::new(Status::InvalidParam, cause), Storage::Foreign))
            }
        }
    }

    /// Registers memory that something else owns, such as a tensor. It checks `kind`.
    ///
    /// # Safety
    ///
    /// The range must be writable memory of that kind, with no Rust reference to it, until
    /// [`Memory::deregister`] succeeds, or the `Memory` is dropped and its transfers, started or
    /// not, are over.
    pub unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
        options: MemoryOptions,
    ) -> Result<Memory> {
        // A wrong kind would be a segmentation fault, or a failed copy, at some later transfer.
        if let Ok(device) = self.driver.context.device()
            && let actual = device.kind_of(start)
            && actual != kind
            && len > 0
            && !(kind == MemoryKind::Host && device.is_managed(start))
        {
            let cause = format!("the memory at {start:p} is of the kind {actual:?}, not {kind:?}");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        // SAFETY: the caller's promise covers the life of the region.
        let region = unsafe { self.driver.context.expose_raw(start, len, kind, options.access) }?;
        Ok(self.publish(region, Source::Foreign, options)?)
    }

    /// Connects to the engine with this name, which need not be up yet. It does nothing if connected.
    ///
    /// A connection carries this engine's transfers, and notifications both ways. For transfers of its
    /// own, the peer connects too, before, after or at the same moment.
    ///
    /// Names that lead to the same engine share one connection.
    pub fn connect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.start_connect(peer, deadline)?.wait(Deadline::NEVER)
    }

    /// Like [`connect`](Self::connect), without waiting.
    pub fn start_connect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<Request> {
        self.start_connection_job(peer, |name| Work::Connect { name }, deadline.into())
    }

    /// Lets the transfers with a peer finish, and disconnects. At the deadline, or when the request
    /// is cancelled, it does so by force.
    pub fn disconnect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.start_disconnect(peer, deadline)?.wait(Deadline::NEVER)
    }

    /// Like [`disconnect`](Self::disconnect), without waiting.
    pub fn start_disconnect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<Request> {
        self.start_connection_job(peer, |name| Work::Disconnect { name }, deadline.into())
    }

    /// The state of the connection to a peer.
    pub fn connection(&self, peer: &str) -> ConnectionState {
        self.driver.inspect(|state| state.connection(peer))
    }

    /// Every peer that this engine has been asked to connect to, with its state. Of those with no
    /// connection, all but the latest 1,024 may have been forgotten, along with their statistics.
    pub fn connections(&self) -> Vec<(String, ConnectionState)> {
        self.driver.inspect(|state| state.connections())
    }

    /// What this engine has done with a peer that it has been asked to connect to.
    pub fn statistics(&self, peer: &str) -> Option<Statistics> {
        self.driver.inspect(|state| state.statistics(peer))
    }

    /// The id of a connected peer. It differs from the last connection's if the peer has restarted.
    pub fn peer_id(&self, peer: &str) -> Result<EngineId> {
        self.driver.inspect(|state| state.peer_id(peer))
    }

    /// The engines that are connected to this one, oldest first. [Events](Event) report each change.
    pub fn callers(&self) -> Vec<Caller> {
        self.driver.inspect(|state| state.callers())
    }

    /// Reads each piece from the peer into local memory.
    pub fn read<'a, 'b>(
        &'a self,
        peer: &'a str,
        pieces: impl IntoIterator<Item = Piece<'b>>,
    ) -> Transfer<'a> {
        self.transfer(peer, Direction::Read, pieces.into_iter())
    }

    /// Writes each piece from local memory to the peer.
    pub fn write<'a, 'b>(
        &'a self,
        peer: &'a str,
        pieces: impl IntoIterator<Item = Piece<'b>>,
    ) -> Transfer<'a> {
        self.transfer(peer, Direction::Write, pieces.into_iter())
    }

    /// A notification alone. Those on one connection arrive in the order in which they were started. It
    /// completes once the peer has queued it, and fails with [`Status::ExceedsLimit`] if that queue is full.
    pub fn notify<'a>(&'a self, peer: &'a str, bytes: impl Into<Vec<u8>>) -> Transfer<'a> {
        Transfer::new(&self.driver, self.driver.names.resolve(peer), None).notify(bytes)
    }

    /// Like [`notify`](Self::notify), to a caller, over the connection that it made. It fails if that
    /// has ended, and so never reaches a restarted engine of the same name.
    pub fn notify_caller<'a>(&'a self, caller: &Caller, bytes: impl Into<Vec<u8>>) -> Transfer<'a> {
        self.notify_over(caller.name(), Route::Caller, caller.connection()).notify(bytes)
    }

    /// Like [`notify`](Self::notify), back over the connection on which `to` arrived, whichever side made it.
    pub fn reply<'a>(&'a self, to: &Notification, bytes: impl Into<Vec<u8>>) -> Transfer<'a> {
        let route = if to.caller.is_some() { Route::Caller } else { Route::Outbound };
        self.notify_over(&to.from, route, to.connection).notify(bytes)
    }

    /// Completes once every earlier transfer on this connection is over, and no write of a cancelled
    /// or timed-out one can still land. Its [notification](Transfer::notify) tells the peer so.
    pub fn fence<'a>(&'a self, peer: &'a str) -> Transfer<'a> {
        let mut fence = Transfer::new(&self.driver, self.driver.names.resolve(peer), None);
        fence.is_fence = true;
        fence
    }

    /// The notifications that have arrived, oldest first.
    pub fn take_notifications(&self) -> Vec<Notification> {
        let mut queues = self.driver.inbox.lock();
        std::iter::from_fn(|| queues.pop_notification()).collect()
    }

    /// The oldest notification, as soon as there is one. All that its sender registered or
    /// deregistered before sending it is known here by then, if this engine is connected to it.
    ///
    /// # Cancel safety
    ///
    /// A notification leaves the queue only by being returned. After a timeout, one that was
    /// arriving is first in line for the next call.
    pub fn wait_notification(&self, deadline: impl Into<Deadline>) -> Result<Notification> {
        self.wait_for(deadline.into(), "no notification arrived", Queues::pop_notification)
    }

    /// Like [`wait_notification`](Self::wait_notification), to await.
    pub fn next_notification(&self) -> Next<Notification> {
        Next::new(&self.driver.inbox, |_, queues| queues.pop_notification())
    }

    /// The events that have happened, oldest first. They include the notifications that no other call has taken.
    ///
    /// Once a caller's first event has been taken, its last is never lost. Of the ended connections
    /// that the program has taken no event of, the latest 4,096 are kept.
    pub fn take_events(&self) -> Vec<Event> {
        let mut queues = self.driver.inbox.lock();
        std::iter::from_fn(|| queues.pop_event()).collect()
    }

    /// The oldest [event](Self::take_events), as soon as there is one. A timeout loses none.
    pub fn wait_event(&self, deadline: impl Into<Deadline>) -> Result<Event> {
        self.wait_for(deadline.into(), "no event arrived", Queues::pop_event)
    }

    /// Like [`wait_event`](Self::wait_event), to await.
    pub fn next_event(&self) -> Next<Event> {
        Next::new(&self.driver.inbox, |_, queues| queues.pop_event())
    }

    /// The [tagged](Transfer::tag) transfers that have ended. Until it is taken, each counts as outstanding.
    pub fn take_completions(&self) -> Vec<Completion> {
        // Under the engine's lock, so that a request which shows its result has its completion here.
        let take = |state: &mut State| state.inbox.take_completions(&mut state.inbox.lock());
        self.driver.inspect(take).unwrap_or_default()
    }

    /// Like [`take_completions`](Self::take_completions), as soon as there is one. A timeout loses none.
    pub fn wait_completions(&self, deadline: impl Into<Deadline>) -> Result<Vec<Completion>> {
        let take = |queues: &mut Queues| self.driver.inbox.take_completions(queues);
        self.wait_for(deadline.into(), "no tagged transfer ended", take)
    }

    /// Like [`wait_completions`](Self::wait_completions), to await.
    pub fn next_completions(&self) -> Next<Vec<Completion>> {
        Next::new(&self.driver.inbox, Inbox::take_completions)
    }

    fn wait_for<T>(
        &self,
        deadline: Deadline,
        otherwise: &'static str,
        take: impl Fn(&mut Queues) -> Option<T>,
    ) -> Result<T> {
        let found = self.driver.wait(deadline, |state| take(&mut state.inbox.lock()));
        found.ok_or_else(|| Error::new(Status::TimedOut, otherwise))
    }

    fn notify_over(
        &self,
        name: &str,
        route: fn(EndpointId) -> Route,
        connection: ConnectionId,
    ) -> Transfer<'_> {
        let refusal = (connection.owner != self.id()).then(|| {
            let cause = format!("the connection with {name} is another engine's");
            Err(Error::new(Status::InvalidParam, cause))
        });
        let mut transfer = Transfer::new(&self.driver, name.into(), refusal);
        transfer.route = route(connection.endpoint);
        transfer
    }

    fn transfer<'a, 'b>(
        &'a self,
        peer: &'a str,
        direction: Direction,
        pieces: impl Iterator<Item = Piece<'b>>,
    ) -> Transfer<'a> {
        let peer = self.driver.names.resolve(peer);
        let plan = Plan::new(self.driver.id, &peer, direction, pieces);
        Transfer::new(&self.driver, peer, Some(plan))
    }

    fn start_connection_job(
        &self,
        peer: &str,
        work: fn(Arc<str>) -> Work,
        deadline: Deadline,
    ) -> Result<Request> {
        let name = Arc::<str>::from(clean(peer));
        check_name("a peer", &name)?;
        let command = Command::new(name.clone(), work(name), deadline, None);
        let request = Request::submit(&self.driver, command)?;
        // Taking the lock accepts the command, so `connection` shows it from now on.
        self.driver.update(|_| ());
        Ok(request)
    }

    fn publish(
        &self,
        region: Region,
        source: Source,
        options: MemoryOptions,
    ) -> Result<Memory, Failed<Storage>> {
        let borrows = BorrowCount::default();
        let registration = Registration { region, source, engine: self.driver.id, borrows };
        match self.driver.update(|state| state.publish(options, registration.region.key())) {
            Ok(id) => Ok(Memory::new(
                registration,
                Publication { driver: Arc::downgrade(&self.driver), id },
            )),
            Err(error) => {
                Err(Failed::new(error, registration.revoke().expect("nothing has used it")))
            }
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver.fmt(f)
    }
}
