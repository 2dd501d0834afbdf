//! Owners of what the driver allocates.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use rucx_sys::cuda::{self, CUdeviceptr, CUevent, CUstream, Context};

use crate::error::fault;
use crate::{Error, Result};

/// The error for a call that failed on an open GPU.
pub(super) fn failed(error: cuda::Error) -> Error {
    match error.code() {
        cuda::CUDA_ERROR_OUT_OF_MEMORY => fault!(Resource, "gpu", "has too little memory: {error}"),
        _ => fault!(Gpu, "gpu", "failed: {error}"),
    }
}

/// Memory on a GPU.
pub(crate) struct Buffer {
    context: Arc<Context>,
    pub(crate) address: CUdeviceptr,
    pub(super) len: usize,
}

impl Buffer {
    pub(crate) fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the result goes to a writable variable.
        let allocate = || unsafe { cuda::cuMemAlloc_v2(&mut address, len.max(1)) };
        context.enter(allocate).map_err(failed)?;
        Ok(Self { context: context.clone(), address, len })
    }

    /// A copy of `bytes`, which later work on the default stream sees.
    pub(crate) fn copy_of(context: &Arc<Context>, bytes: &[u8]) -> Result<Self> {
        let buffer = Self::new(context, bytes.len())?;
        // SAFETY: both sides have that many bytes.
        unsafe { buffer.copy(buffer.address, address_of(bytes), bytes.len()) }?;
        Ok(buffer)
    }

    /// Waits for the default stream, and fills `bytes` from the start of the buffer.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        let destination = bytes.as_mut_ptr().expose_provenance() as CUdeviceptr;
        // SAFETY: both sides have that many bytes.
        unsafe { self.copy(destination, self.address, bytes.len()) }
    }

    unsafe fn copy(&self, to: CUdeviceptr, from: CUdeviceptr, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both sides, and the copy ends before this returns.
        let copy = || unsafe {
            cuda::cuMemcpy(to, from, len)?;
            cuda::cuStreamSynchronize(cuda::CU_STREAM_LEGACY)
        };
        self.context.enter(copy).map_err(failed)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's own.
        let _ = self.context.enter(|| unsafe { cuda::cuMemFree_v2(self.address) });
    }
}

fn address_of(bytes: &[u8]) -> CUdeviceptr {
    bytes.as_ptr().expose_provenance() as CUdeviceptr
}

/// Copies to a GPU in the order of a stream, and keeps the source until the driver has read it.
pub(super) struct Uploader {
    context: Arc<Context>,
    source: Vec<u8>,
    copied: CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Uploader {}

impl Uploader {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let mut copied = ptr::null_mut();
        // SAFETY: the result goes to a writable variable.
        let create = || unsafe { cuda::cuEventCreate(&mut copied, cuda::CU_EVENT_DISABLE_TIMING) };
        context.enter(create).map_err(failed)?;
        Ok(Self { context: context.clone(), source: Vec::new(), copied })
    }

    /// Enqueues a copy of `source` to the start of `buffer`.
    ///
    /// # Safety
    ///
    /// `stream` must belong to the context, and `buffer` be kept until the stream has made the copy.
    pub(super) unsafe fn upload(
        &mut self,
        buffer: &Buffer,
        source: Vec<u8>,
        stream: CUstream,
    ) -> Result<()> {
        assert!(source.len() <= buffer.len);
        // SAFETY: the event follows each copy, and a source is dropped only after waiting for it.
        let upload = || unsafe {
            cuda::cuEventSynchronize(self.copied)?;
            self.source = source;
            cuda::cuMemcpyAsync(
                buffer.address,
                address_of(&self.source),
                self.source.len(),
                stream,
            )?;
            cuda::cuEventRecord(self.copied, stream)
        };
        self.context.enter(upload).map_err(failed)
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        // SAFETY: the event is this value's own.
        let _ = self.context.enter(|| unsafe {
            let _ = cuda::cuEventSynchronize(self.copied);
            cuda::cuEventDestroy_v2(self.copied)
        });
    }
}
