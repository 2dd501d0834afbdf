//! Bytes that the async thread has read for a busy worker, within a bound.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rucx_ucs::heap;

use super::sys;

/// The most that one connection holds: many times a kernel's usual send buffer.
pub(super) const MAX_CONNECTION_BYTES: usize = 32 << 20;
/// The most that the connections of an interface hold together.
const MAX_INTERFACE_BYTES: usize = 256 << 20;
const MAX_CHUNK_BYTES: usize = 1 << 20;
/// What a chunk costs beyond its bytes.
const CHUNK_OVERHEAD: usize = 64;

/// Counts what the connections of an interface hold.
#[derive(Clone, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

pub(super) struct Spill {
    chunks: VecDeque<Vec<u8>>,
    /// How much of the first chunk has been taken.
    start: usize,
    /// This connection's share of the budget.
    held: usize,
    budget: Budget,
}

impl Spill {
    pub(super) fn new(budget: Budget) -> Self {
        Self { chunks: VecDeque::new(), start: 0, held: 0, budget }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Reads up to `wanted` bytes as one chunk, and says how many. Zero if there is no room.
    pub(super) fn fill(&mut self, socket: &TcpStream, wanted: usize) -> usize {
        let room = (MAX_CONNECTION_BYTES.saturating_sub(self.held))
            .min(MAX_INTERFACE_BYTES.saturating_sub(self.budget.0.load(Relaxed)));
        let mut chunk = heap::zeroed(wanted.min(MAX_CHUNK_BYTES).min(room)).unwrap_or_default();
        if chunk.is_empty() {
            return 0;
        }
        let Ok(Some(len @ 1..)) = sys::read(socket, &mut chunk) else { return 0 };
        chunk.truncate(len);
        self.held += cost(&chunk);
        self.budget.0.fetch_add(cost(&chunk), Relaxed);
        self.chunks.push_back(chunk);
        len
    }

    /// Offers the oldest bytes to `take`, which says how many it took.
    pub(super) fn take(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let Some(chunk) = self.chunks.front() else { return 0 };
        let len = take(&chunk[self.start..]);
        self.start += len;
        if let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() == self.start) {
            (self.start, self.held) = (0, self.held - cost(&chunk));
            self.budget.0.fetch_sub(cost(&chunk), Relaxed);
        }
        if self.chunks.is_empty() {
            self.chunks.shrink_to_fit();
        }
        len
    }

    pub(super) fn clear(&mut self) {
        (self.chunks, self.start) = Default::default();
        self.budget.0.fetch_sub(std::mem::take(&mut self.held), Relaxed);
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.clear();
    }
}

fn cost(chunk: &Vec<u8>) -> usize {
    chunk.capacity() + CHUNK_OVERHEAD
}
