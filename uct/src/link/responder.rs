//! Out-of-band requests: they travel on a connection's control socket, and the peer's async thread
//! answers them, whatever its worker is doing.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use rucx_ucs::Result;

/// The context of a link's worker. The core chooses its type.
pub(crate) type AnyContext = dyn Any + Send + Sync;

/// A [`Responder`](crate::Responder) as a link calls it.
pub(crate) trait LinkResponder: Any + Send + Sync {
    fn respond(&self, context: &Arc<AnyContext>, request: &[u8]) -> Result<Vec<u8>>;
}

/// What makes the responders of a worker's connections.
pub(crate) struct Responders {
    /// Weak, since a link may outlive its worker.
    pub(crate) context: Weak<AnyContext>,
    pub(crate) make: Box<dyn Fn() -> Arc<dyn LinkResponder> + Send + Sync>,
}

/// A link's responder, which is made when either thread first wants it.
#[derive(Default)]
pub(super) struct LazyResponder(OnceLock<Arc<dyn LinkResponder>>);

impl LazyResponder {
    pub(super) fn get(&self, responders: &Responders) -> &Arc<dyn LinkResponder> {
        self.0.get_or_init(&responders.make)
    }
}

/// A peer's answer, on its way to the worker.
pub(crate) struct Answer(pub(crate) Box<[u8]>);
