//! What each transport does natively: active messages, put, get and atomics, with its limits.
//!
//! A [`Context`] holds memory domains and regions. A [`Worker`] opens an [`Interface`] on a
//! transport and a device, and connects an [`Endpoint`] to a peer's [`Address`]. No operation
//! blocks: one that cannot start fails with [`Status::NoResource`], to be tried again after
//! [`Worker::progress`].
//!
//! ```
//! use std::{cell::Cell, rc::Rc, time::Duration};
//! use rucx_uct::Context;
//!
//! # fn main() -> rucx_uct::Result<()> {
//! let worker = Context::from_env()?.worker()?;
//! let interface = worker.open_interface("shm")?;
//!
//! let received = Rc::new(Cell::new(0));
//! let total = received.clone();
//! interface.set_handler(7, move |message| total.set(message.header() + message.len() as u64));
//!
//! let endpoint = interface.connect(interface.address())?;
//! let deadline = Duration::from_secs(10);
//! worker.retry(deadline, || endpoint.am_short(7, 100, b"hello"))?;
//! worker.wait_until(deadline, || received.get() == 105)?;
//! # Ok(())
//! # }
//! ```
//!
//! A layer that builds on uct embeds a [`Core`] instead, and pays for no handle.

mod adaptive_spin;
mod address;
mod attributes;
mod context;
mod core;
mod domain;
mod event;
mod failed;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handle;
mod link;
mod mailbox;
mod memory;
mod options;
mod per_process;
mod resource;
mod services;
#[cfg(feature = "simulation")]
pub mod simulation;
mod sync;
mod transport;

pub use rucx_ucs::mode::{Local, Mode, Shared, Storable};
pub use rucx_ucs::progress::Sleep;
pub use rucx_ucs::{Config, Deadline, Error, Result, Status, Waitable};

pub use self::address::{Address, EndpointAddress};
pub use self::attributes::{
    Capabilities, DomainAttributes, DomainFlags, InterfaceAttributes, Limits, MemoryKinds,
    TagLimits,
};
pub use self::context::Context;
pub use self::core::{Core, Delivery, EventSink, PeerInfo, Responder};
pub use self::domain::MemoryDomain;
pub use self::event::{EndpointId, Envelope, Event, Handoff, InterfaceId, Posted};
pub use self::failed::Failed;
pub use self::handle::{Endpoint, Interface, Message, Request, Retained, Worker};
pub use self::link::sockaddr;
pub use self::mailbox::Signaller;
pub use self::memory::{
    Access, Accessor, AtomicOp, AtomicOps, BorrowedPacker, Buffer, BufferLayout, DmaBuf, HostSpan,
    KeyKind, Mapping, MemoryKind, Operand, Packer, PageWatch, Plain, RecvBuffer, Region,
    RegionBound, RegionId, RegionSlice, RemoteKey, RevocationObserver, Scalar, SendBuffer, Span,
    SpanMut, Target, Vectored, Width,
};
pub use self::options::{ConnectOptions, Directions, InterfaceOptions};
pub use self::resource::Resource;
