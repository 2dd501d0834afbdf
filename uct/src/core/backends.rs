//! What the hot paths need to reach a transport, resolved when an interface or a connection is set up.

use rucx_ucs::{Error, Result, Status};

use crate::transport::{Events, Transport};
use crate::{Directions, EndpointId, Handoff, InterfaceId, Span};

/// A set of interfaces fits in one word.
pub(super) const MAX_INTERFACES: usize = 64;

/// The transports of a worker's interfaces. Every slot is filled, so a look-up cannot fail.
pub(super) struct Backends([Box<dyn Transport>; MAX_INTERFACES]);

/// What a send needs to know about its endpoint.
#[derive(Clone, Copy)]
pub(super) struct SendPath {
    pub(super) endpoint: EndpointId,
    /// Messages under this length can be copied. It is zero unless the connection is up.
    pub(super) bcopy_below: u32,
    pub(super) interface: u8,
}

impl Backends {
    #[inline(always)]
    pub(super) fn at(&mut self, index: usize) -> &mut dyn Transport {
        &mut *self.0[index % MAX_INTERFACES]
    }

    #[inline(always)]
    pub(super) fn get(&mut self, index: usize) -> Option<&mut dyn Transport> {
        Some(&mut **self.0.get_mut(index)?)
    }

    #[inline(always)]
    pub(super) fn of(&mut self, interface: InterfaceId) -> &mut dyn Transport {
        self.at(interface.0.index())
    }

    pub(super) fn set(&mut self, interface: InterfaceId, transport: Box<dyn Transport>) {
        std::mem::replace(&mut self.0[interface.0.index()], transport).shut_down();
    }

    pub(super) fn clear(&mut self, interface: InterfaceId) {
        self.set(interface, Box::new(Closed));
    }
}

impl Default for Backends {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Box::new(Closed) as _))
    }
}

impl Drop for Backends {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|place| std::mem::replace(place, Box::new(Closed)).shut_down());
    }
}

/// The placeholder in a slot that has no interface, or whose interface is opened on demand and has
/// no connection yet.
pub(super) struct Closed;

impl Transport for Closed {
    fn close(&mut self, _: EndpointId, _: &Error, _: &mut Events) {}

    fn progress(&mut self, _: Directions, _: &mut Events) -> bool {
        false
    }

    fn next_message(&mut self, _: &mut Events) {}

    fn arm(&mut self, _: &mut Events) -> Result<bool> {
        Ok(true)
    }

    fn am_bcopy(
        &mut self,
        _: EndpointId,
        _: u8,
        _: u64,
        _: &[Span<'_>],
        _: usize,
    ) -> Result<Handoff> {
        Err(Status::NotConnected.into())
    }
}
