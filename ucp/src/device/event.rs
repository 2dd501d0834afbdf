//! Points in a device's work, for which an operation can wait.

use std::fmt;
use std::sync::Arc;

use rucx_ucs::unwind::contain;
use rucx_ucs::{Error, Result, Status};

/// Work on a device, for whose end an operation can [wait](crate::Operation::after).
pub trait Event: fmt::Debug + Send + Sync {
    /// Whether the work is done. It must not block.
    fn is_done(&self) -> Result<bool>;
}

/// An [`Event`] as a layer holds it. A panic in the event fails only what waits for it, since
/// unwinding would free buffers that operations still have.
#[derive(Debug)]
pub struct ContainedEvent(Option<Arc<dyn Event>>);

impl ContainedEvent {
    /// Takes over the program's event.
    pub fn new(event: Arc<dyn Event>) -> Self {
        Self(Some(event))
    }

    /// As [`Event::is_done`]. A panic is [`InvalidParam`](Status::InvalidParam).
    pub fn is_done(&self) -> Result<bool> {
        contain(|| self.0.as_ref().map_or(Ok(true), |event| event.is_done()))
            .unwrap_or_else(|| Err(Error::new(Status::InvalidParam, "the event panicked")))
    }
}

impl Drop for ContainedEvent {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}
