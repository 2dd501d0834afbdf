//! A `libcuda.so.1` for tests, written from the documentation of NVIDIA's driver API. It proves a
//! program's logic, and nothing about hardware.
//!
//! - Device memory faults on the CPU, and other processes can open it through IPC handles.
//! - Work finishes as late as the documentation allows, so a missing wait reads stale data.
//! - A call in the wrong context fails. One whose result NVIDIA leaves undefined also prints why.
//! - A kernel is replaced by a model of it, from `models`.
//!
//! `settings` lists what the variable `CUDA_STAND_IN` changes. `api` has the exported functions,
//! which act on the one `Driver` of the process.

mod api;
mod backing;
mod calls;
mod driver;
mod error;
mod handle;
mod memory;
mod models;
mod ptx;
mod queue;
mod settings;
mod snapshot;
mod thread;
