//! Whether to trace at all.

use rucx_ucs::unwind::contain;
use tracing::Level;

/// Whether a subscriber wants the events that follow messages.
pub(crate) fn is_on() -> bool {
    contain(|| tracing::event_enabled!(Level::TRACE)).unwrap_or(false)
}
