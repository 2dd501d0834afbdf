//! The safe API: thin handles on a [`raw::Core`](crate::raw::Core), for one thread or for many.

mod active;
mod after;
mod condition;
mod context;
mod driver;
mod endpoint;
mod held;
mod inbox;
mod listener;
mod message;
mod operation;
mod packed;
mod recv_vec;
mod request;
mod rma;
mod scope;
mod stream;
mod tag;
mod worker;

pub use self::after::Deferrable;
pub use self::condition::Condition;
pub use self::driver::ProgressThread;
pub use self::endpoint::Endpoint;
pub use self::listener::{ConnectionRequest, Listener};
pub use self::message::Message;
pub use self::operation::{Kind, Operation};
pub use self::packed::Packed;
pub use self::recv_vec::RecvVec;
pub use self::request::Request;
pub use self::scope::{Scope, Scoped};
pub use self::tag::Matched;
pub use self::worker::Worker;

/// The kinds of [`Operation`]. Programs seldom need to name them.
pub mod kind {
    pub use super::active::MessageSend;
    pub use super::after::After;
    pub use super::endpoint::Close;
    pub use super::message::MessageRecv;
    pub use super::rma::{Fetch, Flush, FlushAll, Get, Put, Update};
    pub use super::stream::{StreamRead, StreamReadExact, StreamWrite};
    pub use super::tag::{MatchedRecv, TagRecv, TagSend};
}
