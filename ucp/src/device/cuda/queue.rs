//! A stream of copies. Many short ones go as one launch of a kernel.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use rucx_sys::cuda as sys;
use rucx_ucs::{Error, Result, Status};

use super::address_of;
use super::gpu::Gpu;
use super::pointer::{self, Pointer};
use crate::device::{CopyQueue, CopyRange, Direction};

/// From this length on, a separate driver call costs little beside the copy itself.
const LONG: usize = 256 << 10;
/// Below this many short copies, separate driver calls are faster than a kernel launch.
const BATCH_FROM: usize = 4;
/// The most bytes for one warp of the kernel.
const WARP_BYTES: usize = 4 << 10;
const WARP_THREADS: u32 = 32;
const BLOCK_THREADS: u32 = 128;
/// The ranges in one block of pinned memory.
const LIST_LEN: usize = 8 << 10;

pub(super) struct Stream {
    gpu: Arc<Gpu>,
    stream: sys::CUstream,
    is_busy: bool,
    /// Pinned memory, from which the kernel reads its ranges.
    lists: Vec<*mut CopyRange>,
    /// How many of those places have been filled since the stream was last idle, and launched.
    filled: usize,
    launched: usize,
}

// SAFETY: the driver lets any thread use a stream, and the lists are this value's own.
unsafe impl Send for Stream {}

impl Stream {
    pub(super) fn new(gpu: Arc<Gpu>) -> Result<Self> {
        let mut stream = ptr::null_mut();
        // SAFETY: the result goes to a writable variable.
        gpu.enter(|| unsafe { sys::cuStreamCreate(&mut stream, sys::CU_STREAM_NON_BLOCKING) })?;
        Ok(Self { gpu, stream, is_busy: false, lists: Vec::new(), filled: 0, launched: 0 })
    }

    /// # Safety
    ///
    /// As for [`CopyQueue::start_batch`]. The stream's context must be current.
    unsafe fn start(&mut self, gpu: &Gpu, copies: &[CopyRange]) -> sys::Result {
        let is_batch = copies.iter().filter(|copy| copy.len < LONG).nth(BATCH_FROM - 1).is_some();
        let kernel = if is_batch { gpu.copy_kernel() } else { None };
        let (mut destinations, mut sources) = (KernelAccess::new(gpu), KernelAccess::new(gpu));
        for &CopyRange { destination, source, len } in copies {
            let (to, from) = (address_of(destination), address_of(source));
            let suits =
                |_: &_| len < LONG && destinations.covers(to, len) && sources.covers(from, len);
            let Some(kernel) = kernel.filter(suits) else {
                // SAFETY: the caller lends both ranges.
                unsafe { sys::cuMemcpyAsync(to, from, len, self.stream) }?;
                continue;
            };
            for done in (0..len).step_by(WARP_BYTES) {
                let (destination, source) =
                    (destination.wrapping_add(done), source.wrapping_add(done));
                self.push(CopyRange { destination, source, len: WARP_BYTES.min(len - done) })?;
                if self.filled.is_multiple_of(LIST_LEN) {
                    // SAFETY: the caller lends the ranges, and the kernel can reach them.
                    unsafe { self.launch(kernel) }?;
                }
            }
        }
        // SAFETY: as above.
        kernel.map_or(Ok(()), |kernel| unsafe { self.launch(kernel) })
    }

    fn push(&mut self, range: CopyRange) -> sys::Result {
        if self.filled == self.lists.len() * LIST_LEN {
            let mut list = ptr::null_mut();
            // SAFETY: the result goes to a writable variable.
            unsafe { sys::cuMemHostAlloc(&mut list, LIST_LEN * size_of::<CopyRange>(), 0) }?;
            self.lists.push(list.cast());
        }
        // SAFETY: the place lies in a list, and no launch since the stream was idle has been given it.
        unsafe { self.place(self.filled).write(range) };
        self.filled += 1;
        Ok(())
    }

    fn place(&self, index: usize) -> *mut CopyRange {
        self.lists[index / LIST_LEN].wrapping_add(index % LIST_LEN)
    }

    /// Launches the ranges that have been pushed since the last launch, which lie in one list.
    ///
    /// # Safety
    ///
    /// They must be lent to the stream, and within the kernel's reach.
    unsafe fn launch(&mut self, kernel: &sys::Kernel) -> sys::Result {
        let count = (self.filled - self.launched) as u32;
        if count == 0 {
            return Ok(());
        }
        let first = self.place(self.launched);
        self.launched = self.filled;
        let grid = [(count * WARP_THREADS).div_ceil(BLOCK_THREADS), 1, 1];
        let arguments: [*const c_void; 2] = [(&raw const first).cast(), (&raw const count).cast()];
        let shape = sys::Launch { grid, threads: BLOCK_THREADS, shared_bytes: 0 };
        // SAFETY: these are the parameters of `rucx_copy`, and the list stays until the stream is idle.
        unsafe { kernel.launch(shape, self.stream, &arguments) }
    }
}

/// Finds out what a kernel of one GPU may touch. Any other address would fault and leave the
/// program's context unusable, whereas a driver call either copies it or fails.
struct KernelAccess<'a> {
    gpu: &'a Gpu,
    /// The allocation that was last looked at, and the answer for it.
    last: Option<(Pointer, bool)>,
}

impl<'a> KernelAccess<'a> {
    fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, last: None }
    }

    fn covers(&mut self, address: u64, len: usize) -> bool {
        if !self.last.is_some_and(|(pointer, _)| pointer.contains(address, len)) {
            self.last = Pointer::at(address).map(|pointer| (pointer, self.is_mapped(&pointer)));
        }
        self.last.is_some_and(|(pointer, is_mapped)| is_mapped && pointer.contains(address, len))
    }

    fn is_mapped(&self, pointer: &Pointer) -> bool {
        if pointer.is_on_gpu() {
            return pointer.context == self.gpu.context()
                || pointer.context.is_null() && pointer.ordinal() == self.gpu.ordinal;
        }
        let mut on_gpu = 0_u64;
        let pair = (sys::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (&raw mut on_gpu).cast());
        // SAFETY: the attribute is an address.
        (unsafe { pointer::ask(pointer.start, [pair]) }) && on_gpu == pointer.start
    }
}

// SAFETY: a copy touches its two ranges, and a stream that is done or has failed runs none.
unsafe impl CopyQueue for Stream {
    unsafe fn start_copy(
        &mut self,
        host: *mut u8,
        device: *mut u8,
        len: usize,
        direction: Direction,
    ) -> Result<()> {
        let (destination, source) =
            if direction == Direction::ToHost { (host, device) } else { (device, host) };
        // SAFETY: passed on to the caller.
        unsafe { self.start_batch(&[CopyRange { destination, source, len }], direction) }
    }

    unsafe fn start_batch(&mut self, copies: &[CopyRange], _: Direction) -> Result<()> {
        let gpu = self.gpu.clone();
        self.is_busy = true;
        // SAFETY: the caller lends the ranges until `poll` says that the copies are over.
        let started = gpu.enter(|| unsafe { self.start(&gpu, copies) });
        // What an error has left unlaunched must not go with the next batch.
        self.filled = self.launched;
        started
    }

    fn poll(&mut self) -> Result<bool> {
        // SAFETY: the stream is this value's own.
        let query = || sys::is_done(unsafe { sys::cuStreamQuery(self.stream) });
        if self.is_busy && self.is_lost() {
            return Err(Error::new(Status::IoError, "the GPU was reset during a copy"));
        }
        if self.is_busy && self.gpu.enter(query)? {
            (self.is_busy, self.filled, self.launched) = (false, 0, 0);
        }
        Ok(!self.is_busy)
    }

    fn is_lost(&self) -> bool {
        !self.gpu.is_intact()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream and the lists are this value's own, and are not used again.
        self.gpu.release("a CUDA stream", || unsafe {
            sys::cuStreamSynchronize(self.stream)?;
            self.lists.iter().try_for_each(|list| sys::cuMemFreeHost(list.cast()))?;
            sys::cuStreamDestroy_v2(self.stream)
        });
    }
}
