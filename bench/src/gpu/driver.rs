//! The driver's own memory and copies, which are the references.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use rucx_sys::cuda::{self, CUdeviceptr, CUstream, Context};
use rucx_ucp::device::{Cuda, Device};
use rucx_ucp::{MemoryKind, Span, SpanMut};

use crate::memory::Place;
use crate::rows::Row;
use crate::shape::Batch;

/// GPU 0's context, which then lasts as long as the process, as an application's does.
fn context() -> Result<&'static Context> {
    static CONTEXT: OnceLock<cuda::Result<Context>> = OnceLock::new();
    Ok(CONTEXT.get_or_init(|| Context::retain(0)).as_ref().map_err(|error| *error)?)
}

/// rucx's back end, in a process that uses the GPU.
pub(crate) fn device() -> Result<Arc<dyn Device>> {
    context()?;
    Ok(Arc::new(Cuda::new()?))
}

pub(crate) fn gpu_name() -> Result<String> {
    let (mut device, mut name) = (0, [0_u8; 256]);
    // SAFETY: the results go to writable variables, of the stated size.
    unsafe {
        cuda::cuInit(0)?;
        cuda::cuDeviceGet(&mut device, 0)?;
        cuda::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)?;
    }
    Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
}

/// Whether anything in this process has called `cuInit`. Asking does not load the driver.
pub(crate) fn is_initialised() -> Result<bool> {
    let is_loaded = std::fs::read_to_string("/proc/self/maps")?.contains("libcuda");
    // SAFETY: the result goes to a writable variable.
    Ok(is_loaded && unsafe { cuda::cuDeviceGetCount(&mut 0) }.is_ok())
}

/// Copies between any two kinds of memory, and waits for the end.
pub(crate) fn copy(to: SpanMut<'_>, from: Span<'_>) -> Result<()> {
    assert_eq!(to.len(), from.len());
    let [start, source] =
        [to.as_mut_ptr().cast_const(), from.as_ptr()].map(<*const u8>::expose_provenance);
    // SAFETY: both spans have this length, and are borrowed until the copy is over.
    Ok(context()?.enter(|| unsafe {
        cuda::cuMemcpy(start as u64, source as u64, to.len())?;
        cuda::cuStreamSynchronize(ptr::null_mut())
    })?)
}

/// GPU memory or pinned memory, straight from the driver.
pub(crate) struct Allocation {
    start: CUdeviceptr,
    len: usize,
    is_on_gpu: bool,
}

impl Allocation {
    /// Zeroed pinned memory.
    pub(crate) fn pinned(len: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the result goes to a writable variable, and only what was allocated is zeroed.
        context()?.enter(|| unsafe {
            cuda::cuMemHostAlloc(&mut start, len, 0)
                .map(|()| start.cast::<u8>().write_bytes(0, len))
        })?;
        Ok(Self { start: start.expose_provenance() as u64, len, is_on_gpu: false })
    }

    fn on_gpu(len: usize) -> Result<Self> {
        let mut start = 0;
        // SAFETY: the result goes to a writable variable.
        context()?.enter(|| unsafe { cuda::cuMemAlloc_v2(&mut start, len) })?;
        Ok(Self { start, len, is_on_gpu: true })
    }

    pub(crate) fn span_mut(&mut self) -> SpanMut<'_> {
        let kind = if self.is_on_gpu { MemoryKind::Device(0) } else { MemoryKind::Host };
        let start = ptr::with_exposed_provenance_mut(self.start as usize);
        // SAFETY: the memory is this value's own, and of that kind.
        unsafe { SpanMut::from_raw_parts(start, self.len, kind) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's own, and every copy has been waited for.
        let free = || unsafe {
            match self.is_on_gpu {
                true => cuda::cuMemFree_v2(self.start),
                false => cuda::cuMemFreeHost(ptr::with_exposed_provenance_mut(self.start as usize)),
            }
        };
        let _ = context().map(|context| context.enter(free));
    }
}

/// A row's batches within one process, with pinned memory for any host memory.
pub(crate) struct Reference {
    memories: [Allocation; 2],
    stream: CUstream,
    item: usize,
    is_read: bool,
}

impl Reference {
    pub(crate) fn new(row: &Row) -> Result<Self> {
        let allocate = |side: usize| {
            let len = row.shape.lens()[side];
            let is_on_gpu = row.places[side] == Place::Gpu;
            let mut memory =
                if is_on_gpu { Allocation::on_gpu(len) } else { Allocation::pinned(len) }?;
            // Fill the source with a pattern, since a GPU may copy constant bytes faster.
            if is_on_gpu && row.is_read() == (side == 1) {
                crate::memory::fill(memory.span_mut(), true)?;
            }
            anyhow::Ok(memory)
        };
        let (memories, mut stream) = ([allocate(0)?, allocate(1)?], ptr::null_mut());
        // SAFETY: the result goes to a writable variable.
        let create = || unsafe { cuda::cuStreamCreate(&mut stream, cuda::CU_STREAM_NON_BLOCKING) };
        context()?.enter(create)?;
        Ok(Self { memories, stream, item: row.shape.item, is_read: row.is_read() })
    }

    /// Times `cuMemcpyDtoD` for a single piece on the GPU, or else a `cuMemcpyAsync` for each
    /// piece. One synchronisation follows either.
    pub(crate) fn time(&self, batch: &Batch) -> Result<Duration> {
        let is_inside = |offset, memory: &Allocation| offset + self.item <= memory.len;
        let [ours, theirs] = &self.memories;
        assert!(
            batch.iter().all(|&[here, there]| is_inside(here, ours) && is_inside(there, theirs))
        );
        let ends = |&[here, there]: &[usize; 2]| {
            let (here, there) = (ours.start + here as u64, theirs.start + there as u64);
            if self.is_read { (here, there) } else { (there, here) }
        };
        // SAFETY: the pieces lie in this value's memory, and their copies are waited for.
        Ok(context()?.enter(|| unsafe {
            let start = Instant::now();
            if batch.len() == 1 && ours.is_on_gpu && theirs.is_on_gpu {
                let (to, from) = ends(&batch[0]);
                cuda::cuMemcpyDtoD_v2(to, from, self.item)?;
                cuda::cuStreamSynchronize(ptr::null_mut())?;
            } else {
                let copy = |(to, from)| cuda::cuMemcpyAsync(to, from, self.item, self.stream);
                let started = batch.iter().map(ends).try_for_each(copy);
                started.and(cuda::cuStreamSynchronize(self.stream))?;
            }
            Ok(start.elapsed())
        })?)
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: the stream is this value's own, and idle.
        let _ = context().map(|it| it.enter(|| unsafe { cuda::cuStreamDestroy_v2(self.stream) }));
    }
}
