//! A polled ring in memory that two processes share: one copy in, and one copy out.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;

use crate::pair::shared_memory;

/// The most of a message that one slot holds, the most that all hold, and the most slots.
const PIECE: usize = 32 << 10;
const RING_BYTES: usize = 512 << 10;
const SLOTS: usize = 1024;

/// After the fork, one rank sends through its copy of this and the other receives through its own.
/// Each slot ends in the number of the piece in it.
pub(crate) struct Ring {
    memory: *mut u8,
    stride: usize,
    /// A power of two.
    slots: u64,
    /// The number up to which the receiver has emptied the slots.
    drained: &'static AtomicU64,
    /// The sender's cached copy of that number.
    known_drained: u64,
    /// The last piece that this rank sent or received.
    number: u64,
}

impl Ring {
    /// For messages of up to `size`.
    pub(crate) fn new(size: usize) -> Result<Self> {
        let piece = size.min(PIECE);
        let stride = (piece + size_of::<u64>()).next_multiple_of(64);
        let slots = (RING_BYTES / piece.next_power_of_two()).min(SLOTS);
        // SAFETY: the page is aligned, stays mapped, and is used only through this.
        let drained = unsafe { AtomicU64::from_ptr(shared_memory(size_of::<u64>())?.cast()) };
        let memory = shared_memory(slots * stride)?;
        Ok(Self { memory, stride, slots: slots as u64, drained, known_drained: 0, number: 0 })
    }

    /// Where the next piece goes, and the word that announces it.
    #[inline(always)]
    fn next_slot(&mut self, piece: &[u8]) -> (*mut u8, &'static AtomicU64) {
        assert!(piece.len() + size_of::<u64>() <= self.stride);
        self.number += 1;
        // SAFETY: the slot lies in the memory, and its last word is aligned and only used atomically.
        unsafe {
            let start = self.memory.add((self.number & (self.slots - 1)) as usize * self.stride);
            (start, AtomicU64::from_ptr(start.add(self.stride - size_of::<u64>()).cast()))
        }
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, message: &[u8]) {
        for piece in message.chunks(PIECE) {
            let (start, announced) = self.next_slot(piece);
            while self.number - self.known_drained > self.slots {
                self.known_drained = self.drained.load(Acquire);
            }
            // SAFETY: the receiver has emptied this slot, and waits for the new number.
            copy(piece, unsafe { std::slice::from_raw_parts_mut(start, piece.len()) });
            announced.store(self.number, Release);
        }
    }

    #[inline(always)]
    pub(crate) fn receive(&mut self, message: &mut [u8]) {
        for piece in message.chunks_mut(PIECE) {
            let (start, announced) = self.next_slot(piece);
            while announced.load(Acquire) != self.number {}
            // SAFETY: the sender has filled this slot, and waits for `drained` to pass it.
            copy(unsafe { std::slice::from_raw_parts(start, piece.len()) }, piece);
            if self.number & (self.slots / 4 - 1) == 0 {
                self.drained.store(self.number, Release);
            }
        }
    }
}

/// `memcpy`, without the call for a single word.
#[inline(always)]
pub(crate) fn copy(from: &[u8], to: &mut [u8]) {
    match (<&[u8; 8]>::try_from(from), <&mut [u8; 8]>::try_from(&mut *to)) {
        (Ok(from), Ok(to)) => *to = std::hint::black_box(*from),
        _ => to.copy_from_slice(from),
    }
}
