//! NVIDIA's driver API, from a `libcuda.so.1` that is loaded at run time.
//!
//! The functions have the driver's names and contracts. Each gives an [`Error`] where the driver
//! fails, is absent, or is too old to have it. Only the driver's own name is opened, since
//! `libcuda.so` is often the toolkit's stub.

mod context;
mod functions;
mod kernel;
mod types;

pub use self::context::{Context, enter};
pub use self::functions::*;
pub use self::kernel::{Kernel, Launch, Module};
pub use self::types::*;
