//! What the handles of one worker share.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::Waker;

use rucx_ucs::mode::{Mode, Stored};
use rucx_ucs::table::Table;
use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use super::{Endpoint, Message};
use crate::{Core, EndpointId, InterfaceId, RegionSlice};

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
    // Declared first: it lets go of every buffer before `requests` frees those that it holds.
    pub(super) core: Core,
    /// By the index of the core's id.
    pub(super) interfaces: Vec<Option<InterfaceState<M>>>,
    pub(super) endpoints: FxHashMap<EndpointId, EndpointState>,
    pub(super) requests: Table<RequestState>,
    /// The operations that wait for a resource. An endpoint with an entry refuses direct sends.
    pub(super) pending: FxHashMap<EndpointId, VecDeque<Retry<M>>>,
    /// The endpoints whose pending operations are worth a try.
    pub(super) retry: VecDeque<EndpointId>,
    /// The endpoint whose pending operation is being tried.
    pub(super) retrying: Option<EndpointId>,
    /// A mark of the thread that is inside `progress`, or zero.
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

/// A callback's place, which it leaves while it runs.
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
    pub(super) lent: Vec<RegionSlice>,
    /// The unsignalled puts so far.
    pub(super) loans: u64,
}

impl EndpointState {
    pub(super) fn lend(&mut self, source: &RegionSlice) {
        self.loans += 1;
        if !self.lent.iter().any(|held| held.shares_region_with(source)) {
            self.lent.push(source.clone());
        }
    }
}

pub(super) enum RequestState {
    Running(Option<Waker>),
    /// Its handle was dropped, and this is its buffer.
    Orphaned(
        #[expect(dead_code, reason = "held until the operation completes")] Box<dyn Any + Send>,
    ),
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
