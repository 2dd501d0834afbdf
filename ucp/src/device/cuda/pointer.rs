//! What the driver knows about an address. Asking needs no context, and initialises nothing.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use rucx_sys::cuda as sys;
use rucx_uct::MemoryKind;

/// The allocation around an address: on a GPU, managed, or pinned on the host.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pointer {
    /// Null for memory from a pool or from `cuMemCreate`.
    pub(super) context: sys::CUcontext,
    pub(super) start: u64,
    pub(super) len: usize,
    /// The buffer id, which the driver never reuses within a process.
    pub(super) id: u64,
    memory_type: c_uint,
    ordinal: c_int,
    // The driver writes a byte or a word to each of these, depending on its release.
    is_managed: c_uint,
    is_exportable: c_uint,
    has_sync_memops: c_uint,
}

/// Asks for each attribute, with the place for its answer.
///
/// # Safety
///
/// Each place must have room for its attribute.
#[inline]
pub(super) unsafe fn ask<const N: usize>(address: u64, pairs: [(c_int, *mut c_void); N]) -> bool {
    let (attributes, places) = (pairs.map(|pair| pair.0), pairs.map(|pair| pair.1));
    // SAFETY: the caller vouches for the places, and any address may be asked about.
    unsafe {
        sys::cuPointerGetAttributes(N as c_uint, attributes.as_ptr(), places.as_ptr(), address)
    }
    .is_ok()
}

/// libucp calls this for every buffer, so it queries few attributes.
#[inline]
pub(super) fn kind_of(address: u64) -> MemoryKind {
    let (mut memory_type, mut ordinal): (c_uint, c_int) = (0, 0);
    let pairs = [
        (sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut memory_type).cast()),
        (sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast()),
    ];
    // SAFETY: both attributes are 32-bit integers.
    if unsafe { ask(address, pairs) } && memory_type == sys::CU_MEMORYTYPE_DEVICE {
        MemoryKind::Device(ordinal as u16)
    } else {
        MemoryKind::Host
    }
}

impl Pointer {
    /// `None` for ordinary host memory.
    pub(super) fn at(address: u64) -> Option<Self> {
        let mut it = Self {
            context: ptr::null_mut(),
            start: 0,
            len: 0,
            id: 0,
            memory_type: 0,
            ordinal: 0,
            is_managed: 0,
            is_exportable: 0,
            has_sync_memops: 0,
        };
        let pairs = [
            (sys::CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut it.context).cast()),
            (sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut it.start).cast()),
            (sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut it.len).cast()),
            (sys::CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut it.id).cast()),
            (sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut it.memory_type).cast()),
            (sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut it.ordinal).cast()),
            (sys::CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut it.is_managed).cast()),
            (
                sys::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                (&raw mut it.is_exportable).cast(),
            ),
            (sys::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, (&raw mut it.has_sync_memops).cast()),
        ];
        // SAFETY: each field has the type that `cuda.h` gives for its attribute, or is wider.
        (unsafe { ask(address, pairs) } && it.memory_type != 0).then_some(it)
    }

    /// Managed memory counts, since not every GPU lets the CPU touch it while a kernel runs.
    pub(super) fn is_on_gpu(&self) -> bool {
        self.memory_type == sys::CU_MEMORYTYPE_DEVICE
    }

    pub(super) fn ordinal(&self) -> u16 {
        self.ordinal as u16
    }

    pub(super) fn is_managed(&self) -> bool {
        self.is_managed != 0
    }

    pub(super) fn is_exportable(&self) -> bool {
        self.is_exportable != 0
    }

    pub(super) fn has_sync_memops(&self) -> bool {
        self.has_sync_memops != 0
    }

    pub(super) fn contains(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start) as usize;
        offset <= self.len && len <= self.len - offset
    }
}
