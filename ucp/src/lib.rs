//! Tagged messages, active messages, streams and remote memory access, of any size, over whichever
//! transport is best.
//!
//! A [`Context`] holds settings and memory. A [`Worker`] is a progress engine, and
//! an [`Endpoint`] connects it to another. Each call describes an [`Operation`], which is then
//! waited for, started as a [`Request`], or awaited.
//!
//! ```
//! use std::time::Duration;
//!
//! let worker = rucx_ucp::Context::from_env()?.worker()?;
//! let endpoint = worker.connect(&worker.address())?;
//!
//! let patience = Duration::from_secs(30);
//! endpoint.send(7, b"hello").wait(patience)?;
//! let mut buffer = [0_u8; 16];
//! let received = worker.recv(7, &mut buffer).wait(patience)?;
//! assert_eq!(&buffer[..received.len], b"hello");
//! # Ok::<(), rucx_ucp::Error>(())
//! ```
//!
//! A layer that builds on ucp can embed a [`raw::Core`] instead, and pay for no handle.

mod address;
mod am;
mod api;
mod buffer;
mod collections;
mod context;
mod credit;
mod descriptor;
pub mod device;
mod eager;
mod endpoint;
mod ids;
mod info;
mod ipc;
mod options;
pub mod raw;
mod request;
mod rma;
mod rndv;
mod stream;
mod tag;
#[cfg(test)]
mod tests;
mod trace;
mod wire;
mod wireup;
mod worker;

pub use rucx_ucs::bootstrap::{Bootstrap, UniqueId};
pub use rucx_ucs::mode::{Local, Mode, Shared, Storable};
pub use rucx_ucs::{Config, Deadline, Error, Result, Status, Waitable};
pub use rucx_uct::{
    Access, AtomicOp, Buffer, BufferLayout, Failed, KeyKind, MemoryKind, Operand, PageWatch, Plain,
    RecvBuffer, Region, RegionSlice, RemoteKey, Resource, Scalar, SendBuffer, Signaller, Span,
    SpanMut, Vectored, Width,
};

pub use self::address::Address;
pub use self::api::{
    Condition, ConnectionRequest, Deferrable, Endpoint, Kind, Listener, Matched, Message,
    Operation, Packed, ProgressThread, RecvVec, Request, Scope, Scoped, Worker, kind,
};
pub use self::context::Context;
pub use self::info::{Counters, EndpointInfo, PathInfo, TagInfo, Truncated};
pub use self::options::{ConnectOptions, WorkerOptions};
pub use self::raw::{EndpointId, Extent, MAX_HEADER, Packer, Selector};
