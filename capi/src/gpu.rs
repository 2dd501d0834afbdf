//! Finding out where a program's buffer is, since MPI and NIXL do not say.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rucx_ucp::device::{Cuda, Device, DeviceBuffer, Direction, Placement, StagingBuffer};
use rucx_ucp::{Config, MemoryKind, Result, Span, SpanMut};

use crate::bindings::*;
use crate::boundary::{invalid, unsupported};
use crate::rocm;

/// A bit that no `ucp_op_attr_t` uses, and that says that any pointer may be a GPU's.
pub(crate) const MAY_BE_ON_GPU: ucp_op_attr_t = 1 << 31;

/// [`MAY_BE_ON_GPU`] if this host has a GPU's driver. It is ORed into each operation's mask, so a
/// host with no driver pays no extra branch.
static DETECTION: AtomicU32 = AtomicU32::new(0);

const CUDA: Cuda = Cuda::ON_DEMAND;
static DEVICE: LazyLock<Arc<dyn Device>> = LazyLock::new(|| Arc::new(CUDA));

/// The program may load CUDA after `ucp_init`, and nothing would say so. So this loads it first.
pub(crate) fn look_for_drivers() {
    if Cuda::has_driver() | rocm::is_loaded() {
        DETECTION.store(MAY_BE_ON_GPU, Relaxed);
    }
}

#[inline(always)]
pub(crate) fn detection() -> ucp_op_attr_t {
    DETECTION.load(Relaxed)
}

/// The bits of `ucp_context_attr_t::memory_types`.
pub(crate) fn memory_types() -> u64 {
    let cuda = 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED;
    1 << UCS_MEMORY_TYPE_HOST | if Cuda::has_driver() { cuda } else { 0 }
}

/// Where the byte at `start` is, given the type that the program says it has, if any.
#[inline(always)]
pub(crate) fn kind_of(
    start: *const c_void,
    given: Option<ucs_memory_type_t>,
) -> Result<MemoryKind> {
    match given {
        Some(UCS_MEMORY_TYPE_HOST) => Ok(MemoryKind::Host),
        None if detection() == 0 => Ok(MemoryKind::Host),
        _ => detect(start.cast(), given.unwrap_or(UCS_MEMORY_TYPE_UNKNOWN)),
    }
}

#[inline(never)]
fn detect(start: *const u8, given: ucs_memory_type_t) -> Result<MemoryKind> {
    match given {
        UCS_MEMORY_TYPE_UNKNOWN if rocm::is_on_gpu(start) => Err(unsupported("AMD GPU memory")),
        UCS_MEMORY_TYPE_UNKNOWN | UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED => {
            match CUDA.kind_of(start) {
                MemoryKind::Host if given == UCS_MEMORY_TYPE_CUDA && !Cuda::has_driver() => {
                    Err(unsupported("CUDA memory on a host with no CUDA driver"))
                }
                kind => Ok(kind),
            }
        }
        UCS_MEMORY_TYPE_ROCM_MANAGED | UCS_MEMORY_TYPE_ZE_HOST | UCS_MEMORY_TYPE_ZE_MANAGED => {
            Ok(MemoryKind::Host)
        }
        _ => Err(unsupported("the memory of any GPU but NVIDIA's")),
    }
}

/// Distinguishes successive GPU allocations at these addresses. Host memory gives 0.
pub(crate) fn allocation_id(start: *const u8, len: usize, kind: MemoryKind) -> u64 {
    // A range from `cuMemMap` may be several allocations.
    let id_at = |offset| CUDA.allocation_id(start.wrapping_add(offset)).unwrap_or(0);
    if kind == MemoryKind::Host { 0 } else { id_at(0) ^ id_at(len - 1).rotate_left(32) }
}

/// What UCX calls the type of this memory.
pub(crate) fn type_of(memory: Span<'_>) -> ucs_memory_type_t {
    match memory.kind() {
        MemoryKind::Host => UCS_MEMORY_TYPE_HOST,
        _ if CUDA.is_managed(memory.as_ptr()) => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_CUDA,
    }
}

/// Allocates on the calling thread's GPU, or gives `None` for a type that the host has.
pub(crate) fn allocate(
    len: usize,
    given: Option<ucs_memory_type_t>,
) -> Result<Option<DeviceBuffer>> {
    let placement = match given.unwrap_or(UCS_MEMORY_TYPE_HOST) {
        UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN => return Ok(None),
        UCS_MEMORY_TYPE_CUDA => Placement::Device,
        UCS_MEMORY_TYPE_CUDA_MANAGED => Placement::Managed,
        _ => return Err(unsupported("allocating on any GPU but NVIDIA's")),
    };
    if !Cuda::has_driver() {
        return Err(unsupported("CUDA memory on a host with no CUDA driver"));
    }
    DeviceBuffer::placed(&DEVICE, placement(CUDA.current().unwrap_or(0)), len).map(Some)
}

/// Fills `word`, of up to 8 bytes, from `place`, which may be on a GPU.
#[inline(always)]
pub(crate) unsafe fn load(place: *const c_void, word: &mut [u8]) -> Result<()> {
    match kind_of(place, None)? {
        MemoryKind::Host => word.as_mut_ptr().copy_from_nonoverlapping(place.cast(), word.len()),
        kind => copy_word(place, kind, word, Direction::ToHost)?,
    }
    Ok(())
}

/// Stores `word`, of up to 8 bytes, at `place`, which may be on a GPU.
#[inline(always)]
pub(crate) unsafe fn store(place: *mut c_void, word: &mut [u8]) -> Result<()> {
    match kind_of(place, None)? {
        MemoryKind::Host => word.as_ptr().copy_to_nonoverlapping(place.cast(), word.len()),
        kind => copy_word(place, kind, word, Direction::ToDevice)?,
    }
    Ok(())
}

#[cold]
unsafe fn copy_word(
    place: *const c_void,
    kind: MemoryKind,
    word: &mut [u8],
    direction: Direction,
) -> Result<()> {
    static STAGING: Mutex<Vec<(MemoryKind, StagingBuffer)>> = Mutex::new(Vec::new());
    let MemoryKind::Device(ordinal) = kind else { return Err(invalid("it is no GPU's memory")) };
    CUDA.prepare(place.cast())?;
    let mut all = STAGING.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|(_, staging)| !staging.is_lost());
    let position = all.iter().position(|staging| staging.0 == kind).unwrap_or(all.len());
    if position == all.len() {
        let timeout = Config::default().failure_timeout();
        all.push((kind, StagingBuffer::new(&DEVICE, ordinal, size_of::<u64>(), timeout)?));
    }
    let (staging, len) = (&mut all[position].1, word.len());
    staging.span()?.copy_from(Span::from(&*word))?;
    staging.start_copy(0, Span::from_raw_parts(place.cast(), len, kind), direction)?;
    staging.wait()?;
    SpanMut::from(word).copy_from(staging.span()?.as_span().slice(0, len)?)
}
