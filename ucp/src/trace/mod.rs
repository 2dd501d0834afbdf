//! Spans for wire-up, rendezvous and flush, and trace-level events that follow a message.
//!
//! The paths of small messages ask no subscriber. An endpoint asks once, when it is made. If it is
//! traced, its inline limit stays zero and its lanes hand whole messages to the eager protocol, so
//! that its messages pass the calls here.

mod level;
mod messages;

pub(crate) use self::level::is_on;
pub(crate) use self::messages::{Envelope, Traces};
