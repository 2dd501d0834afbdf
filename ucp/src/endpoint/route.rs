//! What a send needs to know about its endpoint's connection.

use rucx_uct::EndpointId as LaneId;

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
}
