//! Endpoints: their state, their send queues and their end.

pub(crate) mod close;
mod close_deadlock;
pub(crate) mod close_state;
pub(crate) mod control;
pub(crate) mod lane;
mod lookup;
mod pending;
pub(crate) mod route;
pub(crate) mod state;
mod traffic;
mod unmatched;
