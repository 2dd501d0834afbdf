//! What a send needs to know about its endpoint's connection.

use rucx_uct::{Core as Uct, EndpointId as LaneId, RemoteKey};

use crate::rma::state::Method;

/// The main connection, once it can send, with the limits of its transport that the small-message
/// path needs.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) lane: LaneId,
    pub(crate) transport: usize,
    /// Messages under this length are eager, and one fragment.
    pub(crate) whole_below: usize,
    /// Messages under this length can leave within the call. It is zero while the endpoint has
    /// queued sends, a fence or no credit, or is closing.
    pub(crate) inline_below: usize,
    /// The most data in one fragment of an access.
    pub(crate) fragment: u32,
    /// How accesses go where the key allows it.
    pub(crate) best_method: Method,
}

impl Route {
    /// Whether `len` bytes make one fragment.
    #[inline(always)]
    pub(crate) fn fits(&self, len: usize) -> bool {
        (1..=self.fragment as usize).contains(&len)
    }

    /// How accesses reach the region of `key`.
    #[inline(always)]
    pub(crate) fn method_for(&self, uct: &mut Uct, key: &RemoteKey) -> Method {
        match self.best_method {
            Method::Mapped if key.is_mappable() => Method::Mapped,
            Method::Native if uct.reaches(self.lane, key) => Method::Native,
            _ => Method::Emulated,
        }
    }
}
