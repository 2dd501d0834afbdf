//! Out-of-band requests: they take a connection's control socket, and the peer's async thread
//! answers them, whatever its worker is doing.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use rucx_ucs::Result;

use crate::Context;
use crate::context::WeakContext;

/// Answers one connection's [out-of-band requests](crate::Core::request_out_of_band).
pub trait Responder: Any + Send + Sync {
    /// Runs on the async thread, so it must not block. An answer has at most 4 KiB. An error ends
    /// the connection.
    fn answer(&self, context: &Context, request: &[u8]) -> Result<Vec<u8>>;
}

/// What makes the responders of a worker's connections.
pub(crate) struct Responders {
    /// Weak, since a link may outlive its worker.
    pub(crate) context: WeakContext,
    pub(crate) make: Box<dyn Fn() -> Arc<dyn Responder> + Send + Sync>,
}

/// A link's responder, which is made when either thread first wants it.
#[derive(Default)]
pub(super) struct LazyResponder(OnceLock<Arc<dyn Responder>>);

impl LazyResponder {
    pub(super) fn get(&self, responders: &Responders) -> &Arc<dyn Responder> {
        self.0.get_or_init(&responders.make)
    }
}

/// A peer's answer, on its way to the worker.
pub(crate) struct Answer(pub(crate) Box<[u8]>);
