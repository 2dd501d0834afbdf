//! A worker's state and the objects that it owns. The modules of the C functions build on these, and
//! nothing here calls one of them.

pub(crate) mod am_handler;
pub(crate) mod endpoint;
pub(crate) mod event_fd;
pub(crate) mod request;
pub(crate) mod worker;
