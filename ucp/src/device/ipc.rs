//! Handles with which one process reads another's device memory, as in CUDA IPC.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryKind, Span};

/// Names a whole allocation of device memory to other processes on this host.
///
/// It gives every right to all of the allocation, so only processes of the same user may get it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Export {
    /// The allocation's first address in its own process.
    pub start: u64,
    /// Its length in bytes.
    pub len: u64,
    /// Tells it from every other allocation that its process has had.
    pub id: u64,
    /// What else its back end needs to open it.
    pub handle: [u8; Self::HANDLE_LEN],
}

impl Export {
    /// The length of [`handle`](Self::handle).
    pub const HANDLE_LEN: usize = 72;
    /// The length as bytes.
    pub const LEN: usize = 24 + Self::HANDLE_LEN;

    /// The export as it travels.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Packed([self.start, self.len, self.id], self.handle))
    }

    /// The export that these bytes spell. The back end checks it when it opens it.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let Packed([start, len, id], handle) = zerocopy::transmute!(bytes);
        Self { start, len, id, handle }
    }

    /// The allocation's addresses in its own process.
    pub fn addresses(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.len)
    }

    /// Whether `len` bytes at this address of its own process lie within the allocation.
    pub fn contains(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset <= self.len && len as u64 <= self.len - offset
    }
}

#[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
struct Packed([u64; 3], [u8; Export::HANDLE_LEN]);

/// An [`Export`] that has been opened. Its owner's memory stays allocated while a clone of this lives.
#[derive(Clone, Debug)]
pub struct Import {
    memory: Span<'static>,
    exported_start: u64,
    mapping: Option<Arc<dyn Any + Send + Sync>>,
}

impl Import {
    /// Says that the accelerator `ordinal` finds `export` at `start`, for as long as `mapping` lives.
    /// An export of this very process has no mapping.
    ///
    /// # Safety
    ///
    /// All of the export's length must be device memory there.
    pub unsafe fn new(
        export: &Export,
        ordinal: u16,
        start: *const u8,
        mapping: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        let (len, kind) = (export.len as usize, MemoryKind::Device(ordinal));
        // SAFETY: the caller vouches for the range, and the span never outlives `mapping`.
        let memory = unsafe { Span::from_raw_parts(start, len, kind) };
        Self { memory, exported_start: export.start, mapping }
    }

    /// The `len` bytes that their owner has at `address`.
    pub fn span(&self, address: u64, len: usize) -> Result<Span<'_>> {
        self.memory.get(address.wrapping_sub(self.exported_start) as usize, len).ok_or_else(|| {
            let cause = format!("{len} bytes at {address:#x} lie outside the peer's allocation");
            Error::new(Status::OutOfRange, cause)
        })
    }

    /// Whether the memory is this process's own. Its owner may then free it at any time, which
    /// fails a single copy, but would make a kernel or a batch fault.
    pub fn is_local(&self) -> bool {
        self.mapping.is_none()
    }
}
