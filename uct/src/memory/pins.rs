//! A region's registrations with adapters.

use std::any::Any;
use std::sync::OnceLock;

/// The registration of a region with one adapter.
#[derive(Debug)]
pub(crate) struct Pin {
    /// The random id of the memory domain.
    pub(crate) domain: u64,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
    /// Dropping it deregisters.
    pub(crate) registration: Box<dyn Any + Send + Sync>,
}

/// A list that only grows, so that the fast path reads it without a lock.
#[derive(Debug, Default)]
pub(super) struct Pins(OnceLock<Box<(Pin, Pins)>>);

impl Pins {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Pin> {
        std::iter::successors(self.0.get(), |node| node.1.0.get()).map(|node| &node.0)
    }

    pub(super) fn find(&self, domain: u64) -> Option<&Pin> {
        self.iter().find(|pin| pin.domain == domain)
    }

    pub(super) fn push(&self, pin: Pin) {
        let (mut node, mut list) = (Box::new((pin, Self::default())), self);
        while let Err(back) = list.0.set(node) {
            (node, list) = (back, &list.0.get().expect("`set` found it full").1);
        }
    }
}
