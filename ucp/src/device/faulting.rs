//! A device for tests, whose addresses fault when the CPU touches them.
//!
//! Each allocation is an inaccessible range with its contents in a shadow. A copy happens only when
//! its queue has been polled twice, so that code which forgets to wait gets stale bytes.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rucx_ucs::{Error, Result, Status};
use rucx_uct::MemoryKind;

use super::{CopyQueue, Device, Direction, Placement};

/// The contents of each allocation, by its address.
#[derive(Debug, Default)]
struct Shadows(Mutex<BTreeMap<usize, Vec<u8>>>);

impl Shadows {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<usize, Vec<u8>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, address: usize, len: usize, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut shadows = self.lock();
        let nearest = shadows.range_mut(..=address).next_back();
        let bytes =
            nearest.and_then(|(start, bytes)| bytes.get_mut(address - start..)?.get_mut(..len));
        bytes.map(visit).ok_or_else(|| {
            Error::new(
                Status::InvalidAddr,
                format!("{len} bytes at {address:#x} are not on the device"),
            )
        })
    }
}

/// A device that needs no hardware. Touching its memory with the CPU raises SIGSEGV.
#[derive(Debug, Default)]
pub struct FaultingDevice {
    shadows: Arc<Shadows>,
    is_stuck: Arc<AtomicBool>,
}

impl FaultingDevice {
    /// While it is stuck, no copy finishes.
    pub fn set_stuck(&self, is_stuck: bool) {
        self.is_stuck.store(is_stuck, Relaxed);
    }
}

// SAFETY: allocations are fresh mappings, and queues copy within the ranges that they are given.
unsafe impl Device for FaultingDevice {
    fn name(&self) -> &str {
        "faulting"
    }

    fn kind_of(&self, address: *const u8) -> MemoryKind {
        self.shadows.with(address.addr(), 1, |_| MemoryKind::Device(0)).unwrap_or_default()
    }

    fn allocate(&self, len: NonZeroUsize, placement: Placement) -> Result<NonNull<u8>> {
        let protection = match placement {
            Placement::Device(_) | Placement::Managed(_) => ProtFlags::PROT_NONE,
            Placement::Staging => ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        };
        // SAFETY: the kernel chooses the address, so no existing mapping is touched.
        let start = unsafe { mmap_anonymous(None, len, protection, MapFlags::MAP_PRIVATE) }
            .map_err(|errno| Error::os(format_args!("map {len} bytes"), errno))?;
        if placement != Placement::Staging {
            self.shadows.lock().insert(start.addr().get(), vec![0; len.get()]);
        }
        Ok(start.cast())
    }

    unsafe fn free(&self, start: NonNull<u8>, len: NonZeroUsize, _: Placement) {
        self.shadows.lock().remove(&start.addr().get());
        // SAFETY: the caller passes a mapping that `allocate` made and that nothing uses.
        if let Err(errno) = unsafe { munmap(start.cast(), len.get()) } {
            rucx_ucs::log!(warn, "cannot unmap test device memory: {errno}");
        }
    }

    fn open_queue(&self, _: u16) -> Result<Box<dyn CopyQueue>> {
        let (shadows, is_stuck) = (self.shadows.clone(), self.is_stuck.clone());
        Ok(Box::new(Queue { shadows, is_stuck, copies: Vec::new(), polled: false }))
    }
}

struct Queue {
    shadows: Arc<Shadows>,
    is_stuck: Arc<AtomicBool>,
    copies: Vec<(*mut u8, *mut u8, usize, Direction)>,
    polled: bool,
}

// SAFETY: the pointers name memory that `start_copy`'s caller lent to the queue, on any thread.
unsafe impl Send for Queue {}

// SAFETY: `poll` performs or discards every copy before it returns `true` or an error.
unsafe impl CopyQueue for Queue {
    unsafe fn start_copy(
        &mut self,
        host: *mut u8,
        device: *mut u8,
        len: usize,
        direction: Direction,
    ) -> Result<()> {
        self.copies.push((host, device, len, direction));
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        self.polled = !self.polled;
        if self.polled || self.is_stuck.load(Relaxed) {
            return Ok(false);
        }
        for (host, device, len, direction) in self.copies.drain(..) {
            // SAFETY: `start_copy`'s caller keeps `len` bytes at `host` valid until this poll.
            self.shadows.with(device.addr(), len, |shadow| unsafe {
                match direction {
                    Direction::ToHost => host.copy_from_nonoverlapping(shadow.as_ptr(), len),
                    _ => host.copy_to_nonoverlapping(shadow.as_mut_ptr(), len),
                }
            })?;
        }
        Ok(true)
    }
}
