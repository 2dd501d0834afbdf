//! Keeps receive queues supplied with buffers, and hands out what arrives in them.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::Result;

use super::completion::{Completion, Completions};
use super::device::Device;
use super::pool::{BufferPool, PoolShape, Slot};
use super::receive_queue::{OwnQueue, ReceiveQueue, Ring, Rings, SharedQueue};

/// Every datagram lands behind this much room for a global routing header, present or not.
pub(crate) const GRH_BYTES: usize = 40;
/// Buffers are posted this many at a time.
const BATCH: usize = 8;

/// A receive that has ended, well or not. It holds its buffer until [`Receiver::recycle`].
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) completion: Completion,
    slot: Slot,
    /// Where the slot is from, if not from the pool.
    ring: Option<Arc<Ring>>,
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
    supply: Supply,
    buffer_bytes: usize,
}

#[derive(Debug)]
enum Supply {
    Pool(Pool),
    Rings(Arc<Rings>),
}

/// The buffers of one queue that serves all peers. There are more of them when it runs low.
#[derive(Debug)]
struct Pool {
    queue: PoolQueue,
    buffers: BufferPool,
    buffer_bytes: usize,
    /// Buffers that the device has, or whose completions are still in the queue.
    posted: usize,
    /// Arrivals since the completion queue was last found empty.
    burst: usize,
}

#[derive(Debug)]
enum PoolQueue {
    Shared(Arc<SharedQueue>),
    /// It comes with a flag for each slot that is posted, since a reset takes those without a word.
    Own(Arc<OwnQueue>, Vec<bool>),
}

impl Receiver {
    pub(super) fn new(
        device: &Arc<Device>,
        queue: &ReceiveQueue,
        completions: Completions,
        shape: PoolShape,
    ) -> Result<Self> {
        let buffer_bytes = shape.buffer_bytes;
        let pool = |queue| {
            let buffers = BufferPool::new(device, shape);
            buffers.map(|buffers| Pool { queue, buffers, buffer_bytes, posted: 0, burst: 0 })
        };
        let supply = match queue {
            ReceiveQueue::Shared(queue) => {
                let mut pool = pool(PoolQueue::Shared(queue.clone()))?;
                pool.post_free_buffers()?;
                Supply::Pool(pool)
            }
            ReceiveQueue::Single(queue, depth) => {
                Supply::Pool(pool(PoolQueue::Own(queue.clone(), vec![false; *depth]))?)
            }
            ReceiveQueue::Rings(rings) => Supply::Rings(rings.clone()),
        };
        Ok(Self { completions, supply, buffer_bytes })
    }

    /// The oldest arrival. An error means that the queues are broken.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Arrival>> {
        match &mut self.supply {
            Supply::Pool(pool) => pool.next(&mut self.completions),
            Supply::Rings(rings) => next_in_rings(rings, &mut self.completions),
        }
    }

    /// What arrived.
    #[inline]
    pub(crate) fn bytes<'a>(&'a self, arrival: &'a Arrival) -> &'a [u8] {
        let buffers = match (&arrival.ring, &self.supply) {
            (Some(ring), _) => &ring.buffers,
            (None, Supply::Pool(pool)) => &pool.buffers,
            (None, Supply::Rings(_)) => return &[],
        };
        &buffers.bytes(&arrival.slot)[..arrival.len().min(self.buffer_bytes)]
    }

    #[inline]
    pub(crate) fn recycle(&mut self, Arrival { completion, slot, ring }: Arrival) {
        match (ring, &mut self.supply) {
            (None, Supply::Pool(pool)) => pool.buffers.give_back(slot),
            // A queue pair that has failed would only hand the buffer back again.
            (Some(ring), _) if completion.succeeded() => recycle_in_ring(&ring, slot),
            _ => {}
        }
    }

    /// No more arrivals than this can be waiting.
    pub(crate) fn capacity(&self) -> usize {
        match &self.supply {
            Supply::Pool(pool) => pool.buffers.capacity(),
            Supply::Rings(rings) => rings.capacity(),
        }
    }

    /// Grows a pool to `buffers`, as far as the limits allow.
    pub(crate) fn reserve(&mut self, buffers: usize) -> Result<()> {
        let Supply::Pool(pool) = &mut self.supply else { return Ok(()) };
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
        if let Supply::Pool(Pool { queue: PoolQueue::Own(_, flags), buffers, posted, .. }) =
            &mut self.supply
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

#[inline(never)]
fn next_in_rings(rings: &Rings, completions: &mut Completions) -> Result<Option<Arrival>> {
    while let Some(completion) = completions.next()? {
        if let ring @ Some(_) = rings.find(completion.id()) {
            return Ok(Some(Arrival { slot: Slot(completion.id() as u32), completion, ring }));
        }
    }
    Ok(None)
}

#[inline(never)]
fn recycle_in_ring(ring: &Ring, slot: Slot) {
    // A queue pair that refuses has failed, which its completions and events report.
    if let Err(error) = ring.post(slot) {
        rucx_ucs::log!(debug, "{error}");
    }
}

impl Pool {
    #[inline]
    fn next(&mut self, completions: &mut Completions) -> Result<Option<Arrival>> {
        if self.buffers.free_count() >= BATCH {
            self.post_free_buffers()?;
        }
        let Some(completion) = completions.next()? else {
            // A backlog of nearly every buffer may have made senders wait.
            let ran_low = self.burst + BATCH >= self.buffers.capacity() || self.posted < BATCH;
            self.burst = 0;
            if ran_low && self.buffers.grow() {
                self.post_free_buffers()?;
            }
            return Ok(None);
        };
        self.posted -= 1;
        self.burst += 1;
        let slot = Slot(completion.id() as u32);
        if let PoolQueue::Own(_, flags) = &mut self.queue {
            flags[slot.0 as usize] = false;
        }
        Ok(Some(Arrival { slot, completion, ring: None }))
    }

    fn post_free_buffers(&mut self) -> Result<()> {
        while self.buffers.free_count() > 0 {
            let mut pieces = [sys::ibv_sge::default(); BATCH];
            let mut requests = [sys::ibv_recv_wr::default(); BATCH];
            let mut first = ptr::null_mut();
            for (request, piece) in requests.iter_mut().zip(&mut pieces) {
                let Some(slot) = self.buffers.take_free() else { break };
                *piece = self.buffers.piece(&slot, self.buffer_bytes).0;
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
