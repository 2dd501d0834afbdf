//! The memory of `-m cuda`, on the first visible GPU. It is filled and checked by the driver's own
//! copies, so that a fault of rucx's cannot hide itself.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ptr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result};
use rucx_sys::cuda;
use rucx_ucp::device::{Cuda, Device, Placement};
use rucx_ucp::{MemoryKind, Span, SpanMut};

/// The GPU's context, which lasts as long as the process.
fn context() -> Result<&'static cuda::Context> {
    static CONTEXT: OnceLock<cuda::Result<cuda::Context>> = OnceLock::new();
    let context = CONTEXT.get_or_init(|| cuda::Context::retain(0));
    context.as_ref().map_err(|error| *error).context("-m cuda needs a GPU")
}

pub(super) fn device() -> Result<Arc<dyn Device>> {
    context()?;
    Ok(Arc::new(Cuda::new()?))
}

/// Memory that is never freed, since requests may still use it after a test has failed. A sweep
/// thus takes twice the memory of its largest size.
pub(super) fn allocate(len: usize) -> Result<SpanMut<'static>> {
    let room = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
    let start = device()?.allocate(room, Placement::Device(0))?;
    // SAFETY: the allocation is new and stays, as does its context.
    Ok(unsafe { SpanMut::from_raw_parts(start.as_ptr(), len, MemoryKind::Device(0)) })
}

/// Copies between equally long spans of any kind, and waits for the end.
pub(super) fn copy(mut to: SpanMut<'_>, from: Span<'_>) -> Result<()> {
    assert_eq!(to.len(), from.len());
    if [to.kind(), from.kind()] == [MemoryKind::Host; 2] {
        return Ok(to.copy_from(from)?);
    }
    if to.is_empty() {
        return Ok(());
    }
    let (start, source) = (to.as_mut_ptr().expose_provenance(), from.as_ptr().expose_provenance());
    // SAFETY: both spans have this length, and are borrowed until the copy is over.
    Ok(context()?.enter(|| unsafe {
        cuda::cuMemcpy(start as u64, source as u64, to.len())?;
        cuda::cuStreamSynchronize(ptr::null_mut())
    })?)
}
