//! An interface that has an address from the start, and a transport only from its first connection.
//!
//! The first handshake opens the transport, on whichever thread it runs. If no handshake succeeds,
//! the transport closes with the last of them, so an adapter that reaches no peer pins no memory.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use rucx_ucs::{Error, Result, Status};

use crate::ConnectOptions;
use crate::link::probe::Probe;
use crate::link::{Negotiator, Opaque, Packet, Reaction};
use crate::sync::lock;
use crate::transport::{Opened, Transport};

/// Wraps the transport's negotiator, and opens the transport on first use.
pub(super) struct OnDemand {
    open: Box<dyn Fn() -> Result<Opened> + Send + Sync>,
    current: Mutex<Weak<Instance>>,
}

/// An open transport. Handshakes keep it alive, and after the first success so does the interface.
pub(super) struct Instance {
    negotiator: Arc<dyn Negotiator>,
    /// `None` once the worker has taken it.
    backend: Mutex<Option<Box<dyn Transport>>>,
}

/// A handshake's state or session, with the transport that made it.
pub(super) struct Wrapped {
    // First, so that a queue pair is dropped before its receive buffers.
    pub(super) inner: Opaque,
    pub(super) instance: Arc<Instance>,
}

impl OnDemand {
    pub(super) fn new(open: impl Fn() -> Result<Opened> + Send + Sync + 'static) -> Self {
        Self { open: Box::new(open), current: Mutex::default() }
    }

    /// Runs a first step of a handshake, after opening the transport if need be.
    fn begin(
        &self,
        step: impl FnOnce(&dyn Negotiator) -> Result<(Opaque, Packet)>,
    ) -> Result<(Opaque, Packet)> {
        let mut current = lock(&self.current);
        let instance = match current.upgrade() {
            Some(instance) => instance,
            None => {
                let Opened { backend, wireup, .. } = (self.open)()?;
                let (_, negotiator) = wireup.ok_or(Status::Unsupported)?;
                Arc::new(Instance { negotiator, backend: Mutex::new(Some(backend)) })
            }
        };
        *current = Arc::downgrade(&instance);
        drop(current);
        let (inner, packet) = step(&*instance.negotiator)?;
        Ok((Box::new(Wrapped { inner, instance }), packet))
    }
}

impl Instance {
    /// Takes the transport, unless it has been taken. `watch` is called with its descriptor first,
    /// and may fail.
    pub(super) fn take_backend(
        &self,
        watch: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<Option<Box<dyn Transport>>> {
        let mut backend = lock(&self.backend);
        backend.as_ref().and_then(|backend| backend.descriptor()).map(watch).transpose()?;
        Ok(backend.take())
    }
}

impl Negotiator for OnDemand {
    fn offer(&self, options: &ConnectOptions) -> Result<(Opaque, Packet)> {
        self.begin(|negotiator| negotiator.offer(options))
    }

    fn answer(&self, offer: Packet) -> Result<(Opaque, Packet)> {
        self.begin(|negotiator| negotiator.answer(offer))
    }

    fn finish(&self, state: Opaque, answer: Packet) -> Result<Opaque> {
        let Wrapped { inner, instance } = *state.downcast().expect("`offer` wrapped it");
        Ok(Box::new(Wrapped { inner: instance.negotiator.finish(inner, answer)?, instance }))
    }

    fn needs_confirmation(&self) -> bool {
        lock(&self.current).upgrade().is_some_and(|it| it.negotiator.needs_confirmation())
    }

    fn probe(&self, session: &Opaque, is_asked: bool) -> Result<Option<Box<dyn Probe>>> {
        let Wrapped { inner, instance } = session.downcast_ref().expect("it has been wrapped");
        instance.negotiator.probe(inner, is_asked)
    }

    fn control(&self, packet: Packet) -> Result<Reaction> {
        let instance = lock(&self.current).upgrade();
        let closed = || Error::new(Status::NotConnected, "the interface has been closed");
        instance.ok_or_else(closed)?.negotiator.control(packet)
    }
}
