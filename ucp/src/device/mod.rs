//! Device memory. rucx never dereferences it: a [`Device`] copies it, or an adapter does.
//!
//! Any operation takes a [`DeviceBuffer`], or a [registered](crate::Context::expose_raw) region of
//! device memory. A context's back end is CUDA, unless it is [given](crate::Context::set_device) another.
//!
//! # A device that is stuck
//!
//! An operation whose copy takes longer than `RUCX_FAILURE_TIMEOUT` fails with
//! [`Status::TimedOut`]. A copy cannot be recalled, so until it ends, further copies on that
//! accelerator fail at once, and a [`DeviceBuffer`] that is dropped stays allocated. Whoever lends
//! device memory through an `unsafe` call must likewise synchronise or reset the device after that
//! error, before freeing or reusing the memory.
#![allow(unsafe_code)]

mod allocation;
mod batcher;
mod block;
mod buffer;
mod copier;
#[cfg(feature = "cuda")]
mod cuda;
mod event;
#[cfg(feature = "test-device")]
mod faulting;
mod ipc;
mod quarantine;
mod slot;
mod stager;
mod staging;

use std::any::Any;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::ptr::{self, NonNull};

use rucx_ucs::{Error, Result, Status};
pub use rucx_uct::DmaBuf;
use rucx_uct::{MemoryKind, Span};

pub(crate) use self::batcher::{Batcher, SharedBatcher};
pub use self::buffer::DeviceBuffer;
pub use self::copier::Copier;
#[cfg(feature = "cuda")]
pub use self::cuda::{Cuda, CudaEvent};
pub use self::event::{ContainedEvent, Event};
#[cfg(feature = "test-device")]
pub use self::faulting::FaultingDevice;
pub use self::ipc::{Export, Import};
pub(crate) use self::slot::DeviceSlot;
pub(crate) use self::stager::Stagers;
pub use self::staging::StagingBuffer;

/// Where an allocation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// On the accelerator with this ordinal.
    Device(u16),
    /// Likewise, but the CPU can touch it too, as with `cudaMallocManaged`.
    Managed(u16),
    /// In host memory that copies to and from the device are fast with: pinned, as a rule.
    Staging,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// From the device to staging or pinned memory.
    ToHost,
    /// From staging or pinned memory to the device.
    ToDevice,
    /// From device memory, which may be [imported](Device::import), to device memory.
    OnDevice,
}

impl Direction {
    pub(crate) fn from_device_to(kind: MemoryKind) -> Self {
        if kind == MemoryKind::Host { Self::ToHost } else { Self::OnDevice }
    }
}

/// One copy of a batch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CopyRange {
    /// Where the bytes go.
    pub destination: *mut u8,
    /// Where they come from.
    pub source: *const u8,
    /// How many there are.
    pub len: usize,
}

impl CopyRange {
    /// The copy of `source` to `destination`, as far as both reach.
    pub fn new(destination: Span<'_>, source: Span<'_>) -> Self {
        let len = source.len().min(destination.len());
        Self { destination: destination.as_ptr().cast_mut(), source: source.as_ptr(), len }
    }
}

/// The accelerators of one vendor. With only the required methods, all data is staged on the host.
///
/// # Safety
///
/// An allocation must be `len` bytes that nothing else uses, and staging memory must be
/// initialised host memory that is aligned to at least 8 bytes. Back ends with the same
/// [address space](Self::address_space) must be able to copy each other's memory. One that pins or
/// imports memory must have queues that can copy it. No method may panic.
pub unsafe trait Device: fmt::Debug + Send + Sync {
    /// Such as `cuda`.
    fn name(&self) -> &str;

    /// An id for the memory that this back end can copy. It is the address of an object that is
    /// aligned to 8 bytes and lives as long as the back end. The default is the back end's own
    /// address, so it copies only its own [`DeviceBuffer`]s.
    fn address_space(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Where the byte at `address` lives.
    fn kind_of(&self, address: *const u8) -> MemoryKind;

    /// Whether the byte at `address` is managed memory: it has a device's kind, but the CPU can touch it.
    fn is_managed(&self, _address: *const u8) -> bool {
        false
    }

    /// Allocates memory.
    fn allocate(&self, len: NonZeroUsize, placement: Placement) -> Result<NonNull<u8>>;

    /// Frees memory.
    ///
    /// # Safety
    ///
    /// The arguments must be those of an allocation by this device that nothing uses any more.
    unsafe fn free(&self, start: NonNull<u8>, len: NonZeroUsize, placement: Placement);

    /// Opens a queue for copies to and from the accelerator with this ordinal.
    fn open_queue(&self, ordinal: u16) -> Result<Box<dyn CopyQueue>>;

    /// Makes sure that what the program's synchronous calls write to the allocation at `address`,
    /// before and after this one, is there for queues, peers and adapters once they return.
    fn prepare(&self, _address: *const u8) -> Result<()> {
        Ok(())
    }

    /// An accelerator in use that can copy this host memory where it lies, if it is pinned.
    fn pinned_for(&self, _memory: Span<'_>) -> Option<u16> {
        None
    }

    /// Pins host memory for the accelerator with this ordinal, until the result is dropped.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped for as long, and no copy of it be under way at the end.
    unsafe fn pin(&self, _memory: Span<'_>, _ordinal: u16) -> Result<Box<dyn Any + Send + Sync>> {
        Err(Status::Unsupported.into())
    }

    /// A handle with which other processes on this host can open the allocation around `address`.
    fn export(&self, _address: *const u8) -> Result<Export> {
        Err(Status::Unsupported.into())
    }

    /// Opens an export for the queues of the accelerator with this ordinal.
    ///
    /// # Safety
    ///
    /// It must come from a process of this user, on this host.
    unsafe fn import(&self, _export: &Export, _ordinal: u16) -> Result<Import> {
        Err(Status::Unsupported.into())
    }

    /// The directory under `/sys/devices` of the accelerator with this ordinal. Large transfers of
    /// its memory take the adapters that are nearest in the PCI tree.
    fn device_path(&self, _ordinal: u16) -> Option<PathBuf> {
        None
    }

    /// The dma-buf with which an adapter can register this device memory. With none, the adapter is
    /// given its address. After an error it is not asked.
    fn dma_buf(&self, _memory: Span<'_>) -> Result<Option<DmaBuf>> {
        Ok(None)
    }
}

/// Copies that run in the background, in the order in which they were started: a CUDA stream.
///
/// # Safety
///
/// A copy must touch only its two ranges, and none may go on once `poll` has returned `true` or an error.
/// No method may panic.
pub unsafe trait CopyQueue: Send {
    /// Starts a copy of `len` bytes, without waiting for it.
    ///
    /// # Safety
    ///
    /// `host` must be staging memory and `device` device memory, both valid for `len` bytes and left
    /// alone until [`poll`](Self::poll) returns `true` or an error.
    unsafe fn start_copy(
        &mut self,
        host: *mut u8,
        device: *mut u8,
        len: usize,
        direction: Direction,
    ) -> Result<()>;

    /// Starts several copies, which may run in any order among themselves.
    ///
    /// # Safety
    ///
    /// Each range must be memory as `direction` says, valid and left alone until
    /// [`poll`](Self::poll) returns `true` or an error.
    unsafe fn start_batch(&mut self, copies: &[CopyRange], direction: Direction) -> Result<()> {
        copies.iter().try_for_each(|&CopyRange { destination, source, len }| {
            let (host, device) = match direction {
                Direction::ToHost => (destination, source.cast_mut()),
                Direction::ToDevice => (source.cast_mut(), destination),
                Direction::OnDevice => return Err(Status::Unsupported.into()),
            };
            // SAFETY: passed on to the caller.
            unsafe { self.start_copy(host, device, len, direction) }
        })
    }

    /// Whether every copy has finished. It must not block.
    fn poll(&mut self) -> Result<bool>;

    /// Whether the program has reset the accelerator, which ends its queues and frees its staging memory.
    fn is_lost(&self) -> bool {
        false
    }
}

/// Fails with [`Status::InvalidParam`] if `span` lies in a [`DeviceBuffer`] that `device` cannot copy.
pub fn check_owner(device: &dyn Device, span: Span<'_>) -> Result<()> {
    if span.may_be_in_address_space(device.address_space()) {
        return Ok(());
    }
    let cause = format!(
        "the device buffer belongs to another back end than this context's ({}); allocate it with \
         the one that was given to `Context::set_device`",
        device.name()
    );
    Err(Error::new(Status::InvalidParam, cause))
}

/// Makes device memory fit for queues, peers and adapters to use.
pub(crate) fn prepare(device: &dyn Device, memory: Span<'_>) -> Result<()> {
    check_owner(device, memory)?;
    if memory.is_empty() { Ok(()) } else { device.prepare(memory.as_ptr()) }
}

/// The back end that tests run on: a [`FaultingDevice`], or the GPUs if `RUCX_TEST_DEVICE` is `cuda`.
///
/// # Panics
///
/// If the variable names a back end that this build or this machine lacks.
#[cfg(feature = "test-device")]
pub fn for_tests() -> std::sync::Arc<dyn Device> {
    match std::env::var("RUCX_TEST_DEVICE").unwrap_or_default().as_str() {
        "" => std::sync::Arc::new(FaultingDevice::default()),
        #[cfg(feature = "cuda")]
        "cuda" => std::sync::Arc::new(Cuda::new().expect("RUCX_TEST_DEVICE asks for a GPU")),
        other => panic!("RUCX_TEST_DEVICE is {other:?}, and this build has no such back end"),
    }
}
