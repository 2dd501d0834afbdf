//! The engine's public face.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use rucx_ucp::{Buffer, Deadline, Error, Failed, MemoryKind, Region, Result, Status};
use rucx_ucs::config::{clean, resolve};

use crate::hub::{Hub, ProgressThread};
use crate::memory::Listing;
use crate::plan::{Direction, Plan};
use crate::registration::{Registration, Source};
use crate::state::{Order, State, Work};
use crate::wire::check_name;
use crate::{
    Completion, ConnectionState, EngineOptions, Memory, MemoryOptions, Notification, Piece,
    RemoteMemory, Request, Statistics, Storage, Transfer,
};

/// One end of transfers. A thread of its own serves its peers, and sleeps when idle.
///
/// Clones refer to the same engine, and any thread may use them. Dropping the last one cancels
/// what is in progress, and closes the port and every connection.
#[derive(Clone)]
pub struct Engine {
    pub(crate) hub: Arc<Hub>,
    _thread: Arc<ProgressThread>,
}

impl Engine {
    /// An engine that listens on `name`, such as `node7:16000`, with the default options.
    pub fn new(name: &str) -> Result<Self> {
        Self::with_options(name, &EngineOptions::new())
    }

    /// An engine that listens on `name`, and on no other address. Port 0 picks a free one.
    pub fn with_options(name: &str, options: &EngineOptions) -> Result<Self> {
        let name = clean(name);
        check_name("an engine", name)?;
        let address = resolve(name).map_err(|error| {
            error.context("an engine is named host:port").with_status(Status::InvalidAddr)
        })?;
        let host = name.rsplit_once(':').map_or(name, |(host, _)| host.trim_end());
        let hub = Hub::new(State::new(host, address, options)?, options.timeout);
        Ok(Self { _thread: Arc::new(ProgressThread::start(hub.clone())?), hub })
    }

    /// The name by which peers connect to it, with the port that it got.
    pub fn name(&self) -> &str {
        &self.hub.name
    }

    /// Allocates zeroed memory to [register](Self::register). A peer on this host maps it, so a
    /// transfer is one copy that needs nothing of this engine.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        self.hub.context.uct().allocate(len)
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
            Storage::Host(buffer) => match self.hub.context.expose(buffer, options.access) {
                Ok(region) => self.list(region, Source::Host, options),
                Err(failed) => {
                    let (error, buffer) = failed.into_parts();
                    Err(Failed::new(error, buffer.into()))
                }
            },
            Storage::Device(mut buffer) => {
                if let Ok(device) = self.hub.context.device()
                    && let Err(error) = rucx_ucp::device::check_owner(&**device, buffer.span())
                {
                    return Err(Failed::new(error, buffer.into()));
                }
                let memory = buffer.span_mut();
                let (start, len, kind) = (memory.as_mut_ptr(), memory.len(), memory.kind());
                // SAFETY: the registration owns the buffer, frees it after the region, and lends no slice.
                match unsafe { self.hub.context.expose_raw(start, len, kind, options.access) } {
                    Ok(region) => self.list(region, Source::Device(buffer), options),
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
        if let Ok(device) = self.hub.context.device()
            && let actual = device.kind_of(start)
            && actual != kind
            && len > 0
            && !(kind == MemoryKind::Host && device.is_managed(start))
        {
            let cause = format!("the memory at {start:p} is of the kind {actual:?}, not {kind:?}");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        // SAFETY: the caller's promise covers the life of the region.
        let region = unsafe { self.hub.context.expose_raw(start, len, kind, options.access) }?;
        Ok(self.list(region, Source::Foreign, options)?)
    }

    /// Connects to the engine with this name, which need not be up yet. It does nothing if connected.
    ///
    /// A connection carries this engine's transfers and notifications. For the peer's own, the peer
    /// connects too, before, after or at the same moment.
    pub fn connect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.start_connect(peer, deadline)?.wait(Deadline::NEVER)
    }

    /// Like [`connect`](Self::connect), without waiting.
    pub fn start_connect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<Request> {
        self.order(peer, Work::Connect, deadline.into())
    }

    /// Lets the transfers with a peer finish, and disconnects. At the deadline, or when the request
    /// is cancelled, it does so by force.
    pub fn disconnect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<()> {
        self.start_disconnect(peer, deadline)?.wait(Deadline::NEVER)
    }

    /// Like [`disconnect`](Self::disconnect), without waiting.
    pub fn start_disconnect(&self, peer: &str, deadline: impl Into<Deadline>) -> Result<Request> {
        self.order(peer, Work::Disconnect, deadline.into())
    }

    /// The state of the connection to a peer.
    pub fn connection(&self, peer: &str) -> ConnectionState {
        self.hub.look(|state| state.connection(clean(peer)))
    }

    /// Every peer that this engine has been asked to connect to, with its state. Of those with no
    /// connection, all but the latest 1,024 may have been forgotten, along with their statistics.
    pub fn connections(&self) -> Vec<(String, ConnectionState)> {
        self.hub.look(|state| state.connections())
    }

    /// What this engine has done with a peer that it has been asked to connect to.
    pub fn statistics(&self, peer: &str) -> Option<Statistics> {
        self.hub.look(|state| state.statistics(clean(peer)))
    }

    /// All that a connected peer has registered with any right, in the order of registration.
    ///
    /// It does not wait. It shows every change that the peer made before it sent a notification
    /// that has arrived, and before the latest [`find_memory`](Self::find_memory) was called.
    pub fn remote_memories(&self, peer: &str) -> Result<Vec<RemoteMemory>> {
        self.hub.look(|state| Ok(state.directory(clean(peer))?.all().cloned().collect()))
    }

    /// A connected peer's memory with this name. Waits until the peer has registered it, and for
    /// a connection that is still being made.
    ///
    /// It asks the peer, so it never gives memory that was deregistered before this call, however
    /// the caller has learnt of that. If the peer has not answered by the deadline, it gives what
    /// was last heard, which is as new as the peer's latest notification.
    pub fn find_memory(
        &self,
        peer: &str,
        name: &str,
        deadline: impl Into<Deadline>,
    ) -> Result<RemoteMemory> {
        let peer = clean(peer);
        let (mut sync, mut last_heard) = (None, None);
        let found = self.hub.wait(deadline.into(), |state| {
            if let ConnectionState::ConnectPending | ConnectionState::Connecting =
                state.connection(peer)
            {
                last_heard = None;
                return None;
            }
            let sync = *sync.get_or_insert_with(|| state.sync(peer));
            let found = state.directory(peer).map(|directory| {
                last_heard = directory.named(name).cloned();
                last_heard.take_if(|_| directory.synced >= sync)
            });
            found.transpose()
        });
        found.or(last_heard.map(Ok)).unwrap_or_else(|| {
            let cause = match self.connection(peer) {
                ConnectionState::Connected => {
                    format!("{peer} has registered no memory named {name:?}")
                }
                _ => format!("the connection to {peer} is not up yet"),
            };
            Err(Error::new(Status::TimedOut, cause))
        })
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

    /// A notification alone. Such ones arrive in the order in which they were started. It completes
    /// once the peer has queued it, and fails with [`Status::ExceedsLimit`] if that queue is full.
    pub fn notify<'a>(&'a self, peer: &'a str, bytes: impl Into<Vec<u8>>) -> Transfer<'a> {
        Transfer::new(&self.hub, peer, None).notify(bytes)
    }

    /// Completes once every earlier transfer on this connection is over, and no write of a cancelled
    /// or timed-out one can still land. Its [notification](Transfer::notify) tells the peer so.
    pub fn fence<'a>(&'a self, peer: &'a str) -> Transfer<'a> {
        let mut fence = Transfer::new(&self.hub, peer, None);
        fence.is_fence = true;
        fence
    }

    /// The notifications that have arrived, oldest first.
    pub fn take_notifications(&self) -> Vec<Notification> {
        self.hub.look(|state| state.notifications.queued.drain(..).collect())
    }

    /// The oldest notification, as soon as there is one. All that its sender registered or
    /// deregistered before sending it is known here by then, if this engine is connected to it.
    ///
    /// # Cancel safety
    ///
    /// A notification leaves the queue only by being returned. After a timeout, one that was
    /// arriving is first in line for the next call.
    pub fn wait_notification(&self, deadline: impl Into<Deadline>) -> Result<Notification> {
        let found = self.hub.wait(deadline.into(), |state| state.notifications.queued.pop_front());
        found.ok_or_else(|| Error::new(Status::TimedOut, "no notification arrived"))
    }

    /// The [tagged](Transfer::tag) transfers that have ended. Until it is taken, each counts as outstanding.
    pub fn take_completions(&self) -> Vec<Completion> {
        self.hub.look(State::take_completions)
    }

    /// Like [`take_completions`](Self::take_completions), as soon as there is one. A timeout loses none.
    pub fn wait_completions(&self, deadline: impl Into<Deadline>) -> Result<Vec<Completion>> {
        let found = self.hub.wait(deadline.into(), |state| {
            Some(state.take_completions()).filter(|ended| !ended.is_empty())
        });
        found.ok_or_else(|| Error::new(Status::TimedOut, "no tagged transfer ended"))
    }

    fn transfer<'a, 'b>(
        &'a self,
        peer: &'a str,
        direction: Direction,
        pieces: impl Iterator<Item = Piece<'b>>,
    ) -> Transfer<'a> {
        Transfer::new(&self.hub, peer, Some(Plan::new(self.hub.id, clean(peer), direction, pieces)))
    }

    fn order(&self, peer: &str, work: Work, deadline: Deadline) -> Result<Request> {
        let peer = clean(peer);
        check_name("a peer", peer)?;
        let request = Request::submit(&self.hub, Order::new(peer, work, deadline, None))?;
        // Takes the order on now, so that `connection` shows it.
        self.hub.change(|_| ());
        Ok(request)
    }

    fn list(
        &self,
        region: Region,
        source: Source,
        options: MemoryOptions,
    ) -> Result<Memory, Failed<Storage>> {
        let registration = Registration { region, source, engine: self.hub.id };
        let listed = (options.name.as_deref().map_or(Ok(()), |name| check_name("memory", name)))
            .and_then(|()| {
                self.hub.change(|state| state.publish(options.name, registration.region.key()))
            });
        match listed {
            Ok(id) => Ok(Memory::new(registration, Listing { hub: Arc::downgrade(&self.hub), id })),
            Err(error) => {
                Err(Failed::new(error, registration.revoke().expect("nothing has used it")))
            }
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.hub.fmt(f)
    }
}
