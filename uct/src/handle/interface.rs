//! The interface handle: addresses, handlers and connecting.
#![allow(unsafe_code)]

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rucx_ucs::mode::{Local, Mode, Storable, Stored};
use rucx_ucs::{Deadline, Error, Result};

use super::state::{
    Callback, EventHandler, InterfaceState, MessageHandler, Notice, ON_ACCEPT, ON_DISCONNECT,
    ON_IMMEDIATE, State,
};
use super::{Endpoint, Message, Worker};
use crate::{
    Address, ConnectOptions, Directions, InterfaceAttributes, InterfaceId, InterfaceOptions,
    MemoryDomain, Resource,
};

/// A transport on a device, open for sending and receiving.
///
/// It closes when the last handle on it or on one of its endpoints is dropped. A callback that owns
/// such a handle keeps it open until [`close`](Self::close).
pub struct Interface<M: Mode = Local> {
    pub(super) worker: Worker<M>,
    pub(super) id: InterfaceId,
    info: Arc<InterfaceInfo>,
}

/// What never changes about an interface.
struct InterfaceInfo {
    attributes: InterfaceAttributes,
    address: Address,
    resource: Resource,
    domain: MemoryDomain,
}

impl<M: Mode> Worker<M> {
    /// Opens an interface: on a transport's name, a [`Resource`](crate::Resource), or full options.
    pub fn open_interface(&self, options: impl Into<InterfaceOptions>) -> Result<Interface<M>> {
        Interface::open(self, options.into())
    }
}

impl<M: Mode> Interface<M> {
    fn open(worker: &Worker<M>, options: InterfaceOptions) -> Result<Self> {
        let (headroom, quota) = (options.headroom, Arc::new(options.retain_limit.into()));
        let mut state = worker.lock();
        let core = &mut state.core;
        let id = core.open_interface(options)?;
        let info = Arc::new(InterfaceInfo {
            attributes: core.attributes(id)?.clone(),
            address: core.address(id)?.clone(),
            resource: core.resource(id)?.clone(),
            domain: core.domain(id)?.clone(),
        });
        let slots = state.interfaces.len().max(id.0.index() + 1);
        state.interfaces.resize_with(slots, || None);
        let (handlers, callbacks) = Default::default();
        state.interfaces[id.0.index()] = Some(InterfaceState {
            id,
            handles: 1,
            handlers,
            callbacks,
            unhandled: 0,
            headroom,
            quota,
        });
        Ok(Self { worker: worker.clone(), id, info })
    }

    /// The worker that it belongs to.
    pub fn worker(&self) -> &Worker<M> {
        &self.worker
    }

    /// What it can do.
    pub fn attributes(&self) -> &InterfaceAttributes {
        &self.info.attributes
    }

    /// The address to give to peers.
    pub fn address(&self) -> &Address {
        &self.info.address
    }

    /// Its transport and device.
    pub fn resource(&self) -> &Resource {
        &self.info.resource
    }

    /// Its memory domain.
    pub fn domain(&self) -> &MemoryDomain {
        &self.info.domain
    }

    /// Says, with no I/O, whether it can reach `address`; if not, why.
    pub fn check_reachable(&self, address: &Address) -> Result<()> {
        self.worker.lock().core.check_reachable(self.id, address)
    }

    /// Starts to connect to an interface. Operations fail with `NoResource` until the connection is
    /// up.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        self.connect_with(address, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(&self, address: &Address, options: &ConnectOptions) -> Result<Endpoint<M>> {
        let mut state = self.worker.lock();
        let id = state.core.connect(self.id, address, options)?;
        Ok(Endpoint::counted(&self.worker, &mut state, self.id, id))
    }

    /// Makes an endpoint that is to be [connected to another](Endpoint::connect).
    pub fn create_endpoint(&self) -> Result<Endpoint<M>> {
        let mut state = self.worker.lock();
        let id = state.core.create_endpoint(self.id)?;
        Ok(Endpoint::counted(&self.worker, &mut state, self.id, id))
    }

    /// Sets the handler of the messages with this id. It runs inside `progress`, and may post any
    /// operation that does not block.
    pub fn set_handler(&self, id: u8, handler: impl FnMut(&mut Message<'_, M>) + Storable<M>) {
        // SAFETY: the closure is `Storable<M>`.
        self.replace_handler(id, Callback::Set(unsafe { Stored::new(Box::new(handler)) }));
    }

    /// Removes a handler. Messages with its id are then counted and dropped.
    pub fn remove_handler(&self, id: u8) {
        self.replace_handler(id, Callback::Unset);
    }

    /// How many messages were dropped because their id had no handler.
    pub fn unhandled_messages(&self) -> u64 {
        self.worker.lock().interface(self.id).map_or(0, |interface| interface.unhandled)
    }

    /// Sets the callback for incoming connections. The new endpoint stays open until the peer goes,
    /// whether or not the callback keeps a clone of it.
    pub fn on_accept(&self, mut callback: impl FnMut(&Endpoint<M>) + Storable<M>) {
        let callback = move |endpoint: &Endpoint<M>, _: &Notice| callback(endpoint);
        // SAFETY: the closure holds nothing but the user's, which is `Storable<M>`.
        self.replace_callback(ON_ACCEPT, unsafe { Stored::new(Box::new(callback)) });
    }

    /// Sets the callback for a peer's [`put_immediate`](Endpoint::put_immediate).
    pub fn on_immediate(&self, mut callback: impl FnMut(&Endpoint<M>, u32) + Storable<M>) {
        let callback = move |endpoint: &Endpoint<M>, notice: &Notice| {
            if let Notice::Immediate(value) = notice {
                callback(endpoint, *value);
            }
        };
        // SAFETY: as in `on_accept`.
        self.replace_callback(ON_IMMEDIATE, unsafe { Stored::new(Box::new(callback)) });
    }

    /// Sets the callback for the end of a connection. It runs once for each, after all that had
    /// arrived has been delivered. The status is [`NotConnected`](rucx_ucs::Status::NotConnected) if
    /// the peer closed its end, and a [peer failure](rucx_ucs::Status::is_peer_failure) if it died.
    pub fn on_disconnect(&self, mut callback: impl FnMut(&Endpoint<M>, &Error) + Storable<M>) {
        let callback = move |endpoint: &Endpoint<M>, notice: &Notice| {
            if let Notice::Disconnected(error) = notice {
                callback(endpoint, error);
            }
        };
        // SAFETY: as in `on_accept`.
        self.replace_callback(ON_DISCONNECT, unsafe { Stored::new(Box::new(callback)) });
    }

    /// Resumes progress in these directions. Both are enabled at first.
    pub fn enable_progress(&self, directions: Directions) -> Result<()> {
        self.change_progress(|current| current | directions)
    }

    /// Suspends progress in these directions.
    pub fn disable_progress(&self, directions: Directions) -> Result<()> {
        self.change_progress(|current| current - directions)
    }

    /// Arms the [descriptor](AsFd), which is the worker's. See [`Worker::arm`].
    pub fn arm(&self) -> Result<bool> {
        self.worker.arm()
    }

    /// [Flushes](Endpoint::flush) every connected endpoint, and waits for that.
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().start();
        self.connected().iter().try_for_each(|endpoint| endpoint.flush(deadline))
    }

    /// [Fences](Endpoint::fence) every connected endpoint.
    pub fn fence(&self) -> Result<()> {
        self.connected().iter().try_for_each(Endpoint::fence)
    }

    /// Closes the interface and its endpoints now, and drops its callbacks.
    pub fn close(self) {
        let leftovers = self.worker.lock().close_interface(self.id);
        drop(leftovers);
    }

    fn connected(&self) -> Vec<Endpoint<M>> {
        let mut state = self.worker.lock();
        let mut ids = state.core.endpoints_of(self.id);
        // One that has not been announced yet has no operations, and a handle's drop would close it.
        ids.retain(|id| {
            state.endpoints.contains_key(id) && state.core.check_connected(*id).is_ok()
        });
        ids.into_iter().map(|id| Endpoint::counted(&self.worker, &mut state, self.id, id)).collect()
    }

    fn change_progress(&self, change: impl FnOnce(Directions) -> Directions) -> Result<()> {
        let core = &mut self.worker.lock().core;
        core.set_progress(self.id, change(core.directions(self.id)?))
    }

    fn replace_handler(&self, id: u8, mut handler: Callback<MessageHandler<M>>) {
        if let Some(InterfaceState { handlers, .. }) = self.worker.lock().interface(self.id) {
            handlers.resize_with(handlers.len().max(usize::from(id) + 1), Callback::default);
            std::mem::swap(&mut handlers[usize::from(id)], &mut handler);
        }
    }

    fn replace_callback(&self, which: usize, callback: EventHandler<M>) {
        let mut callback = Callback::Set(callback);
        if let Some(interface) = self.worker.lock().interface(self.id) {
            std::mem::swap(&mut interface.callbacks[which], &mut callback);
        }
    }
}

impl<M: Mode> State<M> {
    pub(super) fn hold_interface(&mut self, id: InterfaceId) {
        if let Some(interface) = self.interface(id) {
            interface.handles += 1;
        }
    }

    /// The caller drops the result once the state is unlocked.
    #[must_use]
    pub(super) fn release_interface(&mut self, id: InterfaceId) -> Option<impl Sized + use<M>> {
        let interface = self.interface(id)?;
        interface.handles -= 1;
        (interface.handles == 0).then(|| self.close_interface(id))
    }
}

impl<M: Mode> Clone for Interface<M> {
    fn clone(&self) -> Self {
        self.worker.lock().hold_interface(self.id);
        Self { worker: self.worker.clone(), id: self.id, info: self.info.clone() }
    }
}

impl<M: Mode> Drop for Interface<M> {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            return;
        }
        let leftovers = self.worker.lock().release_interface(self.id);
        drop(leftovers);
    }
}

impl<M: Mode> AsFd for Interface<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.worker.as_fd()
    }
}

impl<M: Mode> fmt::Debug for Interface<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interface({})", self.resource())
    }
}
