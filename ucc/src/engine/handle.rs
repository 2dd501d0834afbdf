//! The names of issued operations.

use std::sync::Arc;

use super::TaggedState;

/// The place of a task, or of a group, in the order of issue. The first is 1.
pub(crate) type Ticket = u64;

/// Names an operation that has been issued.
#[derive(Clone)]
pub(crate) enum Handle {
    Ticket(Ticket),
    Tagged(Arc<TaggedState>),
}

/// The first ticket, in which the ranks connect to each other.
pub(crate) const WIRE_UP: &Handle = &Handle::Ticket(1);
