//! Requests that a peer's async thread answers, for a layer that cannot wait for the peer's worker.

use std::any::Any;
use std::sync::Arc;

use rucx_ucs::Result;

use super::Core;
use crate::link::responder::{AnyContext, LinkResponder, Responders};
use crate::transport::unsupported;
use crate::{Context, EndpointId};

/// Answers one connection's [out-of-band requests](crate::Core::request_out_of_band).
pub trait Responder: Any + Send + Sync {
    /// Runs on the async thread, so it must not block. An answer has at most 4 KiB. An error ends
    /// the connection.
    fn answer(&self, context: &Context, request: &[u8]) -> Result<Vec<u8>>;
}

impl<R: Responder> LinkResponder for R {
    fn respond(&self, context: &Arc<AnyContext>, request: &[u8]) -> Result<Vec<u8>> {
        self.answer(&Context::from_erased(context), request)
    }
}

impl Core {
    /// Gives each connection its own responder, which `make` creates at first use. This applies to
    /// the interfaces that are opened afterwards.
    pub fn set_responders<R: Responder>(&mut self, make: impl Fn() -> R + Send + Sync + 'static) {
        let make = Box::new(move || Arc::new(make()) as Arc<dyn LinkResponder>);
        self.responders =
            Some(Arc::new(Responders { context: self.context.downgrade_erased(), make }));
    }

    /// The responder of a connection that has a control socket, if it is an `R`.
    pub fn responder<R: Responder>(&self, endpoint: EndpointId) -> Option<Arc<R>> {
        let responder: Arc<dyn Any + Send + Sync> =
            self.endpoints.get(endpoint.0)?.control.as_ref()?.responder()?;
        responder.downcast().ok()
    }

    /// Sends up to 4 KiB to the peer's [`Responder`]. Both workers must have
    /// [responders](Self::set_responders).
    ///
    /// Each request gets an [`Event::Answered`](crate::Event::Answered), in order, unless the
    /// connection ends. Keep at most 512 unanswered. They have no order against other operations.
    pub fn request_out_of_band(&mut self, endpoint: EndpointId, request: &[u8]) -> Result<()> {
        let entry = self.endpoint(endpoint)?;
        entry.state.check()?;
        match &entry.control {
            Some(link) => link.request(request.to_vec().into()),
            None => unsupported("control socket"),
        }
    }
}
