//! The send resources that the connections of an interface share.

use std::sync::Arc;

use rucx_ucs::Result;

use super::wire::BUFFER_BYTES;
use crate::EndpointId;
use crate::transport::ib::{
    BufferPool, Chunk, Device, MemoryWindow, Permissions, Piece, PoolShape,
};

const BUFFERS: PoolShape = PoolShape { buffer_bytes: BUFFER_BYTES, step: 16, limit: 4096 };
const WORDS: PoolShape = PoolShape { buffer_bytes: size_of::<u64>(), step: 64, limit: 16 << 10 };
/// While at most this many buffers are in use, copied sends are not signalled to reclaim them.
const LAZY_BUFFERS: usize = 64;
const SPARE_WINDOWS: usize = 256;
/// The constants hold every value of a byte, and then the word for discarded results.
const DISCARD_OFFSET: usize = 256;

pub(crate) struct TxPools {
    /// For copies that do not fit inline.
    pub(crate) buffers: BufferPool,
    /// For the old values of atomics.
    pub(crate) words: BufferPool,
    /// The destination of eight-byte results that are discarded.
    pub(crate) discard: Piece,
    constants: Chunk,
    windows: Vec<MemoryWindow>,
    device: Arc<Device>,
    /// The requests of all connections. Each may come to need an entry of the completion queue.
    pub(crate) outstanding: usize,
    /// About how many of them are signalled. It is only a hint of when polling pays.
    pub(crate) signals: usize,
    entries: usize,
    operation_entries: usize,
    pub(crate) service_list: Vec<EndpointId>,
}

impl TxPools {
    #[allow(unsafe_code)]
    pub(crate) fn new(device: &Arc<Device>, entries: usize) -> Result<Self> {
        let constants =
            Chunk::new(device, DISCARD_OFFSET + size_of::<u64>(), Permissions::LOCAL_WRITE)?;
        let bytes: [u8; DISCARD_OFFSET] = std::array::from_fn(|value| value as u8);
        // SAFETY: the chunk is new, and longer than the array.
        unsafe { constants.start().cast::<[u8; DISCARD_OFFSET]>().write(bytes) };
        let discard = constants.start().wrapping_add(DISCARD_OFFSET);
        Ok(Self {
            buffers: BufferPool::new(device, BUFFERS)?,
            words: BufferPool::new(device, WORDS)?,
            discard: Piece::new(discard, size_of::<u64>() as u32, constants.region().local_key()),
            constants,
            windows: Vec::new(),
            device: device.clone(),
            outstanding: 0,
            signals: 0,
            entries,
            operation_entries: Self::share_of_operations(entries),
            service_list: Vec::new(),
        })
    }

    pub(super) fn take_window(&mut self) -> Result<MemoryWindow> {
        self.windows.pop().map_or_else(|| MemoryWindow::new(&self.device), Ok)
    }

    /// The window must have been invalidated.
    pub(super) fn give_back_window(&mut self, window: MemoryWindow) {
        if self.windows.len() < SPARE_WINDOWS {
            self.windows.push(window);
        }
    }

    /// How many of a completion queue's entries operations may take. The rest are for credits and
    /// signals, which free the others.
    #[inline]
    pub(crate) fn share_of_operations(entries: usize) -> usize {
        entries - entries / 4
    }

    #[inline]
    pub(crate) fn has_room_for_operation(&self) -> bool {
        self.outstanding < self.operation_entries
    }

    /// Whether a buffer should come back without waiting for a later operation's completion.
    #[inline]
    pub(super) fn wants_buffers_back(&self) -> bool {
        self.buffers.capacity() - self.buffers.free_count() > LAZY_BUFFERS
    }

    /// The last entry is for the one queue pair that is being drained.
    pub(super) fn has_room_for_own(&self) -> bool {
        self.outstanding + 1 < self.entries
    }

    /// A registered byte with this value, so that returning credits never waits for a buffer.
    pub(super) fn number(&self, value: u8) -> Piece {
        Piece::new(
            self.constants.start().wrapping_add(value.into()),
            1,
            self.constants.region().local_key(),
        )
    }
}
