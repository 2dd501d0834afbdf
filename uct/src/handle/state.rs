//! The state that the handles of one worker share, and the handle types that its callbacks receive.
//!
//! The handles' methods are in the other files of this module.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::Waker;

use rucx_ucs::mode::{Local, Mode, Stored};
use rucx_ucs::progress::WaitSet;
use rucx_ucs::table::Table;
use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use crate::{Core, EndpointId, InterfaceId, RegionSlice};

/// A payload up to this long is copied out before its handler runs.
pub(super) const SHORT: usize = crate::memory::copy::SHORT;

/// A set of interfaces that make progress together. Clones refer to the same worker.
///
/// A `Worker<Local>` takes no lock and stays on its thread:
///
/// ```compile_fail,E0277
/// let worker = rucx_uct::Context::from_env().unwrap().worker().unwrap();
/// std::thread::spawn(move || worker.progress());
/// ```
///
/// A `Worker<Shared>`, with its interfaces, endpoints and requests, is `Send + Sync`:
///
/// ```
/// let worker = rucx_uct::Context::from_env().unwrap().shared_worker().unwrap();
/// let interface = worker.open_interface("self").unwrap();
/// std::thread::spawn(move || interface.worker().progress()).join().unwrap();
/// ```
///
/// So its handlers must be `Send`:
///
/// ```compile_fail,E0277
/// let worker = rucx_uct::Context::from_env().unwrap().shared_worker().unwrap();
/// let count = std::rc::Rc::new(std::cell::Cell::new(0));
/// worker.open_interface("self").unwrap().set_handler(0, move |_| count.set(1));
/// ```
#[derive(Clone)]
pub struct Worker<M: Mode = Local> {
    pub(super) state: M::Handle<State<M>>,
    pub(super) wait_set: Arc<WaitSet>,
}

/// One end of a two-way connection. Clones refer to the same endpoint, and compare equal.
///
/// Every operation may fail with [`NoResource`](Status::NoResource), having done nothing: try it again after
/// progress, with [`Worker::retry`], or through [`when_ready`](Self::when_ready). Dropping the last
/// handle [closes](Self::close) it.
pub struct Endpoint<M: Mode = Local> {
    pub(super) worker: Worker<M>,
    pub(super) interface: InterfaceId,
    pub(super) id: EndpointId,
}

/// An active message, for the length of its handler. Its payload is still where the transport put
/// it, so the handler can look at the header first and then say where the bytes go.
// The envelope's fields lie apart, so that they are copied one by one. A wider load of words that
// the transport has just stored would stall.
#[repr(C)]
pub struct Message<'a, M: Mode = Local> {
    pub(super) header: u64,
    pub(super) worker: &'a Worker<M>,
    pub(super) len: usize,
    pub(super) interface: InterfaceId,
    pub(super) resident: usize,
    pub(super) id: u8,
    pub(super) endpoint: EndpointId,
    pub(super) short: [u8; SHORT],
}

pub(super) type MessageHandler<M> = Stored<M, dyn FnMut(&mut Message<'_, M>)>;
pub(super) type EventHandler<M> = Stored<M, dyn FnMut(&Endpoint<M>, &Notice)>;
pub(super) type Retry<M> = Stored<M, dyn FnMut(&Endpoint<M>) -> Result<()>>;

/// An event for one of an interface's callbacks.
pub(super) enum Notice {
    Accepted,
    Immediate(u32),
    Disconnected(Error),
}

/// The place of each kind of [`Notice`] in `InterfaceState::callbacks`.
pub(super) const ON_ACCEPT: usize = 0;
pub(super) const ON_IMMEDIATE: usize = 1;
pub(super) const ON_DISCONNECT: usize = 2;

pub(super) struct State<M: Mode> {
    // Declared first, so that it releases every buffer before `requests` frees them.
    pub(super) core: Core,
    /// By the index of the core's id.
    pub(super) interfaces: Vec<Option<InterfaceState<M>>>,
    pub(super) endpoints: FxHashMap<EndpointId, EndpointState>,
    pub(super) requests: Table<RequestState<M>>,
    /// The operations that wait for a resource. An endpoint with an entry refuses direct sends.
    pub(super) pending: FxHashMap<EndpointId, VecDeque<Retry<M>>>,
    /// The endpoints whose pending operations are worth a try.
    pub(super) retry: VecDeque<EndpointId>,
    /// The endpoint whose pending operation is being tried.
    pub(super) retrying: Option<EndpointId>,
    /// An id of the thread that is inside `progress`, or zero.
    pub(super) dispatcher: usize,
}

pub(super) struct InterfaceState<M: Mode> {
    pub(super) id: InterfaceId,
    /// Its own handles and those of its endpoints.
    pub(super) handles: usize,
    pub(super) handlers: Vec<Callback<MessageHandler<M>>>,
    pub(super) callbacks: [Callback<EventHandler<M>>; 3],
    pub(super) unhandled: u64,
    pub(super) headroom: usize,
    /// The bytes that may still be retained.
    pub(super) quota: Arc<AtomicUsize>,
}

/// The slot of a callback, which is moved out while it runs.
#[derive(Default)]
pub(super) enum Callback<T> {
    #[default]
    Unset,
    Running,
    Set(T),
}

#[derive(Default)]
pub(super) struct EndpointState {
    pub(super) handles: usize,
    /// An accepted endpoint lives until its peer goes, whether or not anyone has a handle.
    pub(super) accepted: bool,
    /// A slice of each region that an unsignalled put may still be reading.
    pub(super) unflushed_sources: Vec<RegionSlice>,
    /// The unsignalled puts so far.
    pub(super) unsignalled_puts: u64,
}

impl EndpointState {
    pub(super) fn hold_source(&mut self, source: &RegionSlice) {
        self.unsignalled_puts += 1;
        if !self.unflushed_sources.iter().any(|held| held.shares_region_with(source)) {
            self.unflushed_sources.push(source.clone());
        }
    }
}

pub(super) enum RequestState<M: Mode> {
    Running(Option<Waker>),
    /// Its handle is gone, and the callback has its buffer.
    Detached(rucx_ucs::Callback<u64, M>),
    Done(Result<u64>),
}

impl<T> Callback<T> {
    #[inline]
    pub(super) fn start(&mut self) -> Option<T> {
        if !matches!(self, Self::Set(_)) {
            return None;
        }
        let Self::Set(callback) = std::mem::replace(self, Self::Running) else { return None };
        Some(callback)
    }

    /// Takes back a callback that has run, unless it has been replaced or removed meanwhile.
    #[inline]
    pub(super) fn finish(&mut self, callback: T) -> Option<T> {
        if !matches!(self, Self::Running) {
            return Some(callback);
        }
        *self = Self::Set(callback);
        None
    }
}

impl<M: Mode> State<M> {
    #[inline]
    pub(super) fn interface(&mut self, id: InterfaceId) -> Option<&mut InterfaceState<M>> {
        self.interfaces.get_mut(id.0.index())?.as_mut().filter(|interface| interface.id == id)
    }

    /// Runs an operation of the core, unless pending ones are ahead of it.
    #[inline(always)]
    pub(super) fn post<T>(
        &mut self,
        endpoint: EndpointId,
        operation: impl FnOnce(&mut Core) -> Result<T>,
    ) -> Result<T> {
        if !self.pending.is_empty() && self.is_behind_pending(endpoint) {
            return Err(Status::NoResource.into());
        }
        let outcome = operation(&mut self.core);
        if outcome.is_ok() {
            self.core.wake_sleepers();
        }
        outcome
    }

    #[inline(always)]
    pub(super) fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        self.post(
            endpoint,
            #[inline(always)]
            |core| core.am_short(endpoint, id, header, payload).map(drop),
        )
    }

    #[cold]
    fn is_behind_pending(&self, endpoint: EndpointId) -> bool {
        self.pending.contains_key(&endpoint)
            && (self.retrying != Some(endpoint) || self.dispatcher != thread_mark::<M>())
    }

    /// Closes an endpoint. The caller drops the result once the state is unlocked.
    #[must_use]
    pub(super) fn close_endpoint(&mut self, endpoint: EndpointId) -> Option<VecDeque<Retry<M>>> {
        self.core.close(endpoint);
        self.endpoints.remove(&endpoint);
        self.pending.remove(&endpoint)
    }

    /// Closes an interface. The caller drops the result once the state is unlocked.
    #[must_use]
    pub(super) fn close_interface(&mut self, id: InterfaceId) -> impl Sized + use<M> {
        let pending: Vec<_> = self
            .core
            .endpoints_of(id)
            .into_iter()
            .map(|endpoint| self.close_endpoint(endpoint))
            .collect();
        self.core.close_interface(id);
        (
            pending,
            self.interfaces
                .get_mut(id.0.index())
                .and_then(|slot| slot.take_if(|interface| interface.id == id)),
        )
    }
}

/// A number, never zero, that no other live thread that can reach the worker has.
#[inline]
pub(super) fn thread_mark<M: Mode>() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    if M::IS_SHARED { MARK.with(|mark| std::ptr::from_ref(mark).addr()) } else { 1 }
}
