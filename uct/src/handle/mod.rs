//! What programs hold: thin, counted handles on a [`Core`](crate::Core), in either thread mode.
//!
//! Users' code, destructors included, never runs while the state is locked.

mod dispatch;
mod endpoint;
mod interface;
mod message;
mod request;
mod state;
#[cfg(test)]
mod tests;
mod worker;

pub use interface::Interface;
pub use message::Retained;
pub use request::Request;
pub use state::{Endpoint, Message, Worker};
