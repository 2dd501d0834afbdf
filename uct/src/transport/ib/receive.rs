//! A shared receive queue that keeps itself supplied with buffers, and grows when it runs low.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::Result;

use super::completion::{Completion, Completions, ENTRY_BYTES};
use super::device::Device;
use super::error::{check, pinned};
use super::pool::{BufferPool, PoolShape, Slot};

/// Every datagram lands behind this much room for a global routing header, present or not.
pub(crate) const GRH_BYTES: usize = 40;
/// Buffers are posted this many at a time.
const BATCH: usize = 8;

#[derive(Debug)]
pub(super) struct SharedReceiveQueue {
    raw: NonNull<sys::ibv_srq>,
    device: Arc<Device>,
}

// SAFETY: libibverbs lets any thread use a shared receive queue at any time.
unsafe impl Send for SharedReceiveQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedReceiveQueue {}

impl SharedReceiveQueue {
    pub(super) fn new(device: &Arc<Device>, depth: usize) -> Result<Self> {
        let mut wanted = sys::ibv_srq_init_attr::default();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (depth as u32, 1);
        // SAFETY: the domain is live.
        let raw = unsafe { sys::ibv_create_srq(device.protection_domain(), &mut wanted) };
        let raw = pinned(raw, depth * ENTRY_BYTES, "make a shared receive queue")?;
        Ok(Self { raw, device: device.clone() })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.as_ptr()
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: the queue pairs that use the queue hold it, and so are gone.
        self.device.destroy("shared receive queue", || unsafe { sys::ibv_destroy_srq(self.raw()) });
    }
}

/// A receive that has ended, well or not. It holds its buffer until [`Receiver::recycle`].
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) completion: Completion,
    slot: Slot,
}

impl Arrival {
    /// The bytes received, [`GRH_BYTES`] included for a datagram; or those that a write wrote.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        if self.completion.succeeded() { self.completion.0.byte_len as usize } else { 0 }
    }

    /// The immediate, if this was a write with one. Its buffer then holds nothing.
    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        let entry = &self.completion.0;
        (self.completion.succeeded() && entry.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM)
            // SAFETY: both members of the union are 32-bit integers.
            .then(|| u32::from_be(unsafe { entry.__bindgen_anon_1.imm_data }))
    }
}

/// The receiving side of all the queue pairs of an interface.
#[derive(Debug)]
pub(crate) struct Receiver {
    completions: Completions,
    queue: Arc<SharedReceiveQueue>,
    pool: BufferPool,
    buffer_bytes: usize,
    /// Buffers that the device has, or whose completions are still in the queue.
    posted: usize,
    /// Arrivals since the completion queue was last found empty.
    burst: usize,
}

impl Receiver {
    pub(super) fn new(
        queue: &Arc<SharedReceiveQueue>,
        completions: Completions,
        pool: BufferPool,
        shape: PoolShape,
    ) -> Result<Self> {
        let (queue, buffer_bytes) = (queue.clone(), shape.buffer_bytes);
        let mut receiver = Self { completions, queue, pool, buffer_bytes, posted: 0, burst: 0 };
        receiver.post_free_buffers()?;
        Ok(receiver)
    }

    /// The oldest arrival. An error means that the queues are broken.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Arrival>> {
        if self.pool.free_count() >= BATCH {
            self.post_free_buffers()?;
        }
        let Some(completion) = self.completions.next()? else {
            // A backlog of nearly every buffer may have made senders wait.
            let ran_low = self.burst + BATCH >= self.pool.capacity() || self.posted < BATCH;
            self.burst = 0;
            if ran_low && self.pool.grow() {
                self.post_free_buffers()?;
            }
            return Ok(None);
        };
        self.posted -= 1;
        self.burst += 1;
        Ok(Some(Arrival { slot: Slot(completion.id() as u32), completion }))
    }

    /// What arrived.
    #[inline]
    pub(crate) fn bytes(&self, arrival: &Arrival) -> &[u8] {
        &self.pool.bytes(&arrival.slot)[..arrival.len().min(self.buffer_bytes)]
    }

    #[inline]
    pub(crate) fn recycle(&mut self, arrival: Arrival) {
        self.pool.give_back(arrival.slot);
    }

    /// How many buffers there are.
    pub(crate) fn capacity(&self) -> usize {
        self.pool.capacity()
    }

    /// Grows to `buffers`, as far as the limits allow.
    pub(crate) fn reserve(&mut self, buffers: usize) -> Result<()> {
        while self.pool.capacity() < buffers && self.pool.grow() {}
        self.post_free_buffers()
    }

    /// Asks for an event at the next arrival. False if one is waiting already.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        self.post_free_buffers()?;
        self.completions.arm()
    }

    fn post_free_buffers(&mut self) -> Result<()> {
        while self.pool.free_count() > 0 {
            let mut pieces = [sys::ibv_sge::default(); BATCH];
            let mut requests = [sys::ibv_recv_wr::default(); BATCH];
            let mut first = ptr::null_mut();
            for (request, piece) in requests.iter_mut().zip(&mut pieces) {
                let Some(slot) = self.pool.take_free() else { break };
                *piece = self.pool.piece(&slot, self.buffer_bytes).0;
                *request = sys::ibv_recv_wr {
                    wr_id: slot.0.into(),
                    next: first,
                    sg_list: piece,
                    num_sge: 1,
                };
                first = request;
                self.posted += 1;
            }
            // SAFETY: the queue is live and as deep as the pool can grow. A posted slot exists only
            // as its request's id, so nothing looks at its buffer before the completion.
            let code =
                unsafe { sys::ibv_post_srq_recv(self.queue.raw(), first, &mut ptr::null_mut()) };
            check(code, "post receive buffers")?;
        }
        Ok(())
    }
}
