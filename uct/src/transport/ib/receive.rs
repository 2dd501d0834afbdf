//! Keeps receive queues filled with buffers, and returns their completions.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::Result;

use super::completion::{Completion, Completions, Failure};
use super::device::Device;
use super::pool::{BufferPool, PoolShape, Slot};
use super::receive_queue::{OwnQueue, ReceiveQueue, Ring, Rings, SharedQueue};

/// Every datagram lands behind this much room for a global routing header, present or not.
pub(crate) const GRH_BYTES: usize = 40;
/// Buffers are posted this many at a time.
const BATCH: usize = 8;

/// A completed receive, successful or not. It holds its buffer until [`Receiver::recycle`].
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) queue_pair: u32,
    pub(crate) contents: Contents,
    slot: Slot,
    /// Where the slot is from, if not from the pool.
    ring: Option<Arc<Ring>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Contents {
    /// This many bytes of a send, [`GRH_BYTES`] included for a datagram.
    Bytes(u32),
    /// The immediate of a write. The buffer holds nothing.
    Immediate(u32),
    Failed(Failure),
}

impl Arrival {
    #[inline(always)]
    fn new(completion: &Completion, ring: Option<Arc<Ring>>) -> Self {
        let entry = &completion.0;
        let contents = match completion.failure() {
            Some(failure) => Contents::Failed(failure),
            None if entry.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM => {
                // SAFETY: both members of the union are 32-bit integers.
                Contents::Immediate(u32::from_be(unsafe { entry.__bindgen_anon_1.imm_data }))
            }
            None => Contents::Bytes(entry.byte_len),
        };
        let slot = Slot(completion.id() as u32);
        Self { queue_pair: completion.queue_pair(), contents, slot, ring }
    }
}

/// The receiving side of all the queue pairs of an interface.
#[derive(Debug)]
pub(crate) struct Receiver {
    completions: Completions,
    source: BufferSource,
}

#[derive(Debug)]
enum BufferSource {
    Pool(Pool),
    Rings(Arc<Rings>),
}

/// The buffers of one queue that serves all peers. There are more of them when it runs low.
#[derive(Debug)]
struct Pool {
    queue: PoolQueue,
    buffers: BufferPool,
    /// Buffers that the device has, or whose completions are still in the queue.
    posted: usize,
    /// Arrivals since the completion queue was last found empty.
    burst: usize,
}

#[derive(Debug)]
enum PoolQueue {
    Shared(Arc<SharedQueue>),
    /// A queue pair's own queue, with a flag for each posted slot, since a reset discards receives
    /// with no completion.
    Own(Arc<OwnQueue>, Vec<bool>),
}

impl Receiver {
    pub(super) fn new(
        device: &Arc<Device>,
        queue: &ReceiveQueue,
        completions: Completions,
        shape: PoolShape,
    ) -> Result<Self> {
        let pool = |queue| {
            let buffers = BufferPool::new(device, shape);
            buffers.map(|buffers| Pool { queue, buffers, posted: 0, burst: 0 })
        };
        let source = match queue {
            ReceiveQueue::Shared(queue) => {
                let mut pool = pool(PoolQueue::Shared(queue.clone()))?;
                pool.post_free_buffers()?;
                BufferSource::Pool(pool)
            }
            ReceiveQueue::Single(queue, depth) => {
                BufferSource::Pool(pool(PoolQueue::Own(queue.clone(), vec![false; *depth]))?)
            }
            ReceiveQueue::Rings(rings) => BufferSource::Rings(rings.clone()),
            ReceiveQueue::Dedicated(_) => unreachable!("dedicated queues have no receiver"),
        };
        Ok(Self { completions, source })
    }

    /// The oldest arrival. An error means that the queues are broken.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Arrival>> {
        loop {
            let is_last_batch = self.poll()?;
            match self.pop() {
                None if is_last_batch => return self.end_burst().map(|()| None),
                None => {}
                arrival => return Ok(arrival),
            }
        }
    }

    /// Takes a batch of arrivals for [`pop`](Self::pop), unless some of the last is left. True if
    /// there are no more: pop them, and then call [`end_burst`](Self::end_burst).
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Result<bool> {
        if let BufferSource::Pool(pool) = &mut self.source
            && pool.buffers.free_count() >= BATCH
        {
            pool.post_free_buffers()?;
        }
        self.completions.poll()
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Arrival> {
        let pool = match &mut self.source {
            BufferSource::Pool(pool) => pool,
            BufferSource::Rings(rings) => {
                let (completion, ring) = pop_in_rings(rings, &mut self.completions)?;
                return Some(Arrival::new(&completion, Some(ring)));
            }
        };
        let arrival = Arrival::new(self.completions.pop()?, None);
        pool.posted -= 1;
        pool.burst += 1;
        if let PoolQueue::Own(_, flags) = &mut pool.queue {
            flags[arrival.slot.0 as usize] = false;
        }
        Some(arrival)
    }

    /// Adds buffers if the arrivals since the last call took nearly all, which may have made senders wait.
    #[inline(always)]
    pub(crate) fn end_burst(&mut self) -> Result<()> {
        let BufferSource::Pool(pool) = &mut self.source else { return Ok(()) };
        let burst = std::mem::take(&mut pool.burst);
        let ran_low = burst + BATCH >= pool.buffers.capacity() || pool.posted < BATCH;
        if ran_low && pool.buffers.grow() { pool.post_free_buffers() } else { Ok(()) }
    }

    /// What arrived in a send.
    #[inline(always)]
    pub(crate) fn bytes<'a>(&'a self, arrival: &'a Arrival) -> &'a [u8] {
        let Contents::Bytes(len) = arrival.contents else { return &[] };
        let buffers = match (&arrival.ring, &self.source) {
            (Some(ring), _) => &ring.buffers,
            (None, BufferSource::Pool(pool)) => &pool.buffers,
            (None, BufferSource::Rings(_)) => return &[],
        };
        buffers.bytes(&arrival.slot).get(..len as usize).unwrap_or_default()
    }

    #[inline(always)]
    pub(crate) fn recycle(&mut self, Arrival { contents, slot, ring, .. }: Arrival) {
        match (ring, &mut self.source) {
            (Some(ring), _) => recycle_in_ring(ring, slot, matches!(contents, Contents::Failed(_))),
            (None, BufferSource::Pool(pool)) => pool.buffers.give_back(slot),
            (None, BufferSource::Rings(_)) => {}
        }
    }

    /// No more arrivals than this can be waiting.
    pub(crate) fn capacity(&self) -> usize {
        match &self.source {
            BufferSource::Pool(pool) => pool.buffers.capacity(),
            BufferSource::Rings(rings) => rings.capacity(),
        }
    }

    /// Grows a pool to `buffers`, as far as the limits allow.
    pub(crate) fn reserve(&mut self, buffers: usize) -> Result<()> {
        let BufferSource::Pool(pool) = &mut self.source else { return Ok(()) };
        while pool.buffers.capacity() < buffers && pool.buffers.grow() {}
        pool.post_free_buffers()
    }

    /// Asks for an event at the next arrival. False if one is waiting already.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        self.reserve(0)?;
        self.completions.arm()
    }

    /// Posts the buffers to the interface's single queue pair, which is new or has been reset.
    /// What it had received and not handed out is dropped: some providers have done so already.
    pub(super) fn refill(&mut self) -> Result<()> {
        while self.completions.next()?.is_some() {}
        if let BufferSource::Pool(Pool {
            queue: PoolQueue::Own(_, flags), buffers, posted, ..
        }) = &mut self.source
        {
            for (index, flag) in (0..).zip(flags) {
                if std::mem::take(flag) {
                    buffers.give_back(Slot(index));
                }
            }
            *posted = 0;
        }
        self.reserve(0)
    }
}

/// The oldest polled completion whose ring still exists.
#[inline(never)]
fn pop_in_rings(rings: &Rings, completions: &mut Completions) -> Option<(Completion, Arc<Ring>)> {
    loop {
        let completion = completions.pop()?;
        if let Some(ring) = rings.find(completion.id()) {
            return Some((*completion, ring));
        }
    }
}

#[inline(never)]
fn recycle_in_ring(ring: Arc<Ring>, slot: Slot, has_failed: bool) {
    // A queue pair that has failed would only hand the buffer back again. One that refuses has
    // failed too, which its completions and events report.
    if !has_failed && let Err(error) = ring.post(slot) {
        rucx_ucs::log!(debug, "{error}");
    }
}

impl Pool {
    #[inline(never)]
    fn post_free_buffers(&mut self) -> Result<()> {
        while self.buffers.free_count() > 0 {
            let mut pieces = [sys::ibv_sge::default(); BATCH];
            let mut requests = [sys::ibv_recv_wr::default(); BATCH];
            let mut first = ptr::null_mut();
            for (request, piece) in requests.iter_mut().zip(&mut pieces) {
                let Some(slot) = self.buffers.take_free() else { break };
                *piece = self.buffers.whole(&slot).0;
                *request = sys::ibv_recv_wr {
                    wr_id: slot.0.into(),
                    next: first,
                    sg_list: piece,
                    num_sge: 1,
                };
                first = request;
                self.posted += 1;
                if let PoolQueue::Own(_, flags) = &mut self.queue {
                    flags[slot.0 as usize] = true;
                }
            }
            // SAFETY: a posted slot exists only as its request's id, so nothing looks at its buffer
            // before the completion.
            unsafe {
                match &self.queue {
                    PoolQueue::Shared(queue) => queue.post(first),
                    PoolQueue::Own(queue, _) => queue.post(first),
                }
            }?;
        }
        Ok(())
    }
}
