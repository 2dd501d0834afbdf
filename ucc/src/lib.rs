//! Collectives with NCCL's semantics: through shared memory on one host, over ucp between hosts.
//!
//! A [`Communicator`] is one rank of a job. Each of its calls describes an [`Operation`], which is
//! then waited for, started as a [`Request`], or added to a [`Group`].
//!
//! ```
//! use std::time::Duration;
//! use rucx_ucc::{Builder, Context, ReduceOp};
//!
//! let patience = Duration::from_secs(60);
//! // Under a launcher, each process calls `Communicator::from_env(patience)` instead.
//! let ranks = Builder::new(&Context::from_env()?).all_in_process(2, patience)?;
//! std::thread::scope(|scope| {
//!     for communicator in ranks {
//!         scope.spawn(move || {
//!             let (mine, mut sum) = ([communicator.rank() as f32, 1.0], [0.0; 2]);
//!             communicator.all_reduce(&mine, &mut sum, ReduceOp::Sum).wait(patience).unwrap();
//!             assert_eq!(sum, [1.0, 2.0]);
//!         });
//!     }
//! });
//! # Ok::<(), rucx_ucc::Error>(())
//! ```
//!
//! Nothing hangs. A rank that dies, aborts or passes other arguments gives every rank an error
//! that [names it](ranks_to_blame), and a timeout names the ranks that it waited for.

mod api;
mod call;
mod datatype;
mod device;
mod engine;
mod error;
mod host;
mod local;
mod memory;
mod network;
mod received;
mod reduce;
mod schedule;
mod shrink;
mod worker;

pub use half::{bf16, f16};
pub use rucx_ucp::{Context, Failed, MemoryKind, Operand, RecvBuffer, SendBuffer, Span, SpanMut};
pub use rucx_ucs::bootstrap::{Bootstrap, UniqueId};
pub use rucx_ucs::{Config, Deadline, Error, Result, Status, Waitable};

pub use self::api::{
    Array, Builder, Communicator, Dynamic, Group, InPlace, Input, Operation, Output, Request,
    Staging, View, ViewMut, Window,
};
pub use self::datatype::{Bool, Complex, DataType, Element, ReduceOp};
#[cfg(fuzzing)]
pub use self::engine::fuzzing::collectives as fuzz_collectives;
pub use self::error::{ErrorClass, ranks_to_blame};
pub use self::received::Received;

/// The version of rucx as one number, in NCCL's way: major × 10,000 + minor × 100 + patch.
pub fn version() -> u32 {
    let parts = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ];
    parts
        .iter()
        .fold(0, |number, part| 100 * number + part.parse::<u32>().expect("cargo checks versions"))
}
