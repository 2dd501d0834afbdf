//! The worker: its state, its transports, its progress loop and the table of protocols.

pub(crate) mod device_work;
mod devices;
mod dispatch;
pub(crate) mod event;
#[cfg(fuzzing)]
pub mod fuzzing;
mod progress;
pub(crate) mod protocol;
pub(crate) mod rails;
pub(crate) mod state;
pub(crate) mod transports;
