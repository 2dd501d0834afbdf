//! Services that every rucx layer shares.
//!
//! ```
//! use rucx_ucs::{Error, Status};
//!
//! let error = Error::new(Status::Unreachable, "no route to rank 3");
//! assert_eq!(error.status().code(), -6);
//! assert_eq!(error.to_string(), "no route to rank 3");
//! ```

mod async_context;
pub use async_context::{AsyncContext, AsyncMode, Interest, Timer, Watch, spawn_without_signals};

pub mod bootstrap;

pub mod config;
pub use config::Config;

mod error;
pub use error::{Error, Result};

#[cfg(fuzzing)]
pub mod fuzzing;

mod load;

mod log;

pub mod mode;

#[cfg_attr(not(feature = "layers"), allow(dead_code, unreachable_pub))]
mod request;
#[cfg(feature = "layers")]
pub use request::Callback;
pub use request::Waitable;

mod status;
pub use status::Status;
mod stderr_log;
pub use stderr_log::log_to_stderr;

pub mod unwind;

mod wait;
pub use wait::{Deadline, WaitStep, Waiter, sleep_until_readable};

// Only the layers above use these, so a program that depends on this crate alone does not see them.
#[cfg(feature = "layers")]
pub mod cpus;
#[cfg(feature = "layers")]
pub mod descriptors;
#[cfg(not(feature = "layers"))]
#[allow(dead_code, unreachable_pub)]
mod descriptors;
#[cfg(feature = "layers")]
pub mod fork;
#[cfg(not(feature = "layers"))]
#[allow(dead_code, unreachable_pub)]
mod fork;
#[cfg(feature = "layers")]
pub mod heap;
#[cfg(not(feature = "layers"))]
#[allow(dead_code, unreachable_pub)]
mod heap;
#[cfg(feature = "layers")]
pub mod net;
#[cfg(not(feature = "layers"))]
#[allow(dead_code, unreachable_pub, unused_imports)]
mod net;
#[cfg(feature = "layers")]
pub mod progress;
#[cfg(feature = "layers")]
pub mod table;
#[cfg(not(feature = "layers"))]
#[allow(dead_code, unreachable_pub)]
mod table;
#[cfg(feature = "layers")]
pub mod usage;
#[cfg(feature = "layers")]
pub mod wire;
#[cfg(not(feature = "layers"))]
#[allow(dead_code, unreachable_pub)]
mod wire;
