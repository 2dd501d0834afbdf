//! Device memory. rucx never dereferences it: it moves through host buffers, by way of a [`Device`].
//!
//! Give a back end to [`Context::set_device`](crate::Context::set_device). Any operation then takes
//! a [`DeviceBuffer`], or a [registered](crate::Context::expose_raw) region of device memory.
#![allow(unsafe_code)]

mod allocation;
mod buffer;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "test-device")]
mod faulting;
mod slot;
mod stager;

use std::fmt;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use rucx_ucs::Result;
use rucx_uct::MemoryKind;

pub use self::buffer::DeviceBuffer;
#[cfg(feature = "cuda")]
pub use self::cuda::Cuda;
#[cfg(feature = "test-device")]
pub use self::faulting::FaultingDevice;
pub(crate) use self::slot::DeviceSlot;
pub(crate) use self::stager::{Stagers, Walk};

/// Where an allocation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// On the accelerator with this ordinal.
    Device(u16),
    /// In host memory that copies to and from the device are fast with: pinned, as a rule.
    Staging,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// From the device to staging memory.
    ToHost,
    /// From staging memory to the device.
    ToDevice,
}

/// The accelerators of one vendor.
///
/// # Safety
///
/// An allocation must be `len` bytes that nothing else uses, and staging memory must be
/// initialised host memory that is aligned to at least 8 bytes.
pub unsafe trait Device: fmt::Debug + Send + Sync {
    /// Such as `cuda`.
    fn name(&self) -> &str;

    /// Where the byte at `address` lives.
    fn kind_of(&self, address: *const u8) -> MemoryKind;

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
}

/// Copies that run in the background, in the order in which they were started: a CUDA stream.
///
/// # Safety
///
/// A copy must touch only its two ranges, and none may go on once `poll` has returned `true` or an error.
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

    /// Whether every copy has finished. It must not block.
    fn poll(&mut self) -> Result<bool>;
}

/// The back end that tests run on: a [`FaultingDevice`], or the GPUs if `RUCX_TEST_DEVICE` is `cuda`.
///
/// # Panics
///
/// If the variable names a back end that this build or this machine lacks.
#[cfg(feature = "test-device")]
#[doc(hidden)]
pub fn for_tests() -> std::sync::Arc<dyn Device> {
    match std::env::var("RUCX_TEST_DEVICE").unwrap_or_default().as_str() {
        "" => std::sync::Arc::new(FaultingDevice::default()),
        #[cfg(feature = "cuda")]
        "cuda" => std::sync::Arc::new(Cuda::new().expect("RUCX_TEST_DEVICE asks for a GPU")),
        other => panic!("RUCX_TEST_DEVICE is {other:?}, and this build has no such back end"),
    }
}
