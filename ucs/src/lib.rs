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

pub mod cpus;

pub mod descriptors;

mod error;
pub use error::{Error, Result};

pub mod fork;

#[cfg(fuzzing)]
pub mod fuzzing;

pub mod heap;

mod load;

mod log;
pub use log::log_to_stderr;

pub mod mode;

pub mod net;

mod status;
pub use status::Status;

pub mod table;

pub mod unwind;

pub mod usage;

mod wait;
pub use wait::{Deadline, WaitStep, Waiter, sleep_until_readable};

pub mod wire;
