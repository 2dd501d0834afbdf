//! The send queue: datagrams are staged, posted as one chain, and forgotten.
//!
//! Each is copied, into its request or into a registered buffer. So pinned memory is bounded by
//! the queue's depth, and a stalled peer, whose messages wait elsewhere, holds none of it.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use rucx_ucs::{Error, Result};

use crate::transport::ib::{
    AddressHandle, BufferPool, Chain, Completions, Device, LocalPort, PoolShape, Port, QueuePair,
    Queues, Receiver, SendFlags, SendLimits, Slot, Work,
};

pub(super) const DEPTH: usize = 256;
/// What the queue pair is asked to take inline.
pub(super) const INLINE_BYTES: usize = crate::transport::ib::MAX_INLINE;
/// One request in this many is signalled, and frees those before it.
const SIGNAL_PERIOD: u64 = 16;

/// A peer's queue pair. It goes back through [`SendQueue::retire`], since requests point into it.
pub(super) struct Destination {
    port: AddressHandle,
    queue_pair: u32,
    /// The number of the last request that named it.
    last_request: u64,
}

impl Destination {
    pub(super) fn new(port: AddressHandle, queue_pair: u32) -> Self {
        Self { port, queue_pair, last_request: 0 }
    }
}

pub(super) struct SendQueue {
    // First, so that it is dropped before everything that its requests point to.
    queue_pair: QueuePair,
    port: LocalPort,
    completions: Completions,
    chain: Chain,
    buffers: BufferPool,
    /// Requests are numbered from 1. All up to this one are over.
    completed: u64,
    /// The later ones, each with its buffer unless it is inline.
    outstanding: VecDeque<Option<Slot>>,
    /// On a device that ends requests in any order, which of those are over, by their numbers.
    ended_early: Option<Box<[bool; DEPTH]>>,
    /// A buffer for the next datagram, which `has_room` has set aside.
    spare: Option<Slot>,
    retired: Vec<Destination>,
}

impl SendQueue {
    pub(super) fn new(
        device: &Arc<Device>,
        queues: &Queues,
        receiver: &mut Receiver,
        port: &Port,
        completions: Completions,
    ) -> Result<Self> {
        let wanted = SendLimits { depth: DEPTH, pieces: 1, inline_bytes: INLINE_BYTES };
        let shape = PoolShape { buffer_bytes: port.address.mtu(), step: DEPTH / 4, limit: DEPTH };
        Ok(Self {
            queue_pair: QueuePair::datagram(queues, receiver, port.local(), wanted)?,
            port: port.local(),
            completions,
            chain: Chain::default(),
            buffers: BufferPool::new(device, shape)?,
            completed: 0,
            outstanding: VecDeque::with_capacity(DEPTH),
            ended_early: device.is_efa().then(|| Box::new([false; DEPTH])),
            spare: None,
            retired: Vec::new(),
        })
    }

    pub(super) fn queue_pair(&self) -> u32 {
        self.queue_pair.number()
    }

    /// Whether a datagram can be staged. If not, a completion is on its way.
    #[inline]
    pub(super) fn has_room(&mut self) -> bool {
        if self.spare.is_none() {
            self.spare = self.buffers.take();
        }
        self.spare.is_some() && self.outstanding.len() < self.queue_pair.limits().depth
    }

    /// Stages a copy of `datagram`, after [`has_room`](Self::has_room) has said yes.
    #[inline]
    pub(super) fn stage(&mut self, to: &mut Destination, datagram: &[u8]) {
        let number = self.completed + self.outstanding.len() as u64 + 1;
        let flags = if number.is_multiple_of(SIGNAL_PERIOD) {
            SendFlags::SIGNALLED
        } else {
            SendFlags::empty()
        };
        let (work, len) =
            (Work::SendTo { port: &to.port, queue_pair: to.queue_pair }, datagram.len());
        let slot = self.spare.take_if(|_| len > self.queue_pair.limits().inline_bytes);
        match &slot {
            Some(slot) => {
                self.buffers.bytes_mut(slot)[..len].copy_from_slice(datagram);
                self.chain.push(number, work, flags, &[self.buffers.piece(slot, len)]);
            }
            None => self.chain.push_inline(number, work, flags, len).copy_from_slice(datagram),
        }
        self.outstanding.push_back(slot);
        to.last_request = number;
    }

    /// Posts what is staged, with one doorbell. An error means that the queue pair is unusable.
    #[inline]
    pub(super) fn post(&mut self, receiver: &mut Receiver) -> Result<()> {
        // SAFETY: sends write nothing, and `retire` keeps a handle until its last request is over.
        unsafe { self.queue_pair.post(&mut self.chain) }
            .or_else(|error| self.restart(receiver, &error))
    }

    /// Frees the requests that are over. An error means that the queues are unusable.
    #[inline]
    pub(super) fn reclaim(&mut self, receiver: &mut Receiver) -> Result<()> {
        while !self.outstanding.is_empty()
            && let Some(completion) = self.completions.next()?
        {
            // Those of requests from before a restart may still turn up.
            if completion.id() > self.completed {
                let last = match (&mut self.ended_early, completion.failure()) {
                    (None, None) => completion.id(),
                    (None, Some(failure)) => return self.restart(receiver, &failure.error()),
                    (_, Some(failure)) if failure.was_flushed() => {
                        return self.restart(receiver, &failure.error());
                    }
                    // On such a device (EFA), a failed request is only a lost datagram.
                    (Some(ended), _) => {
                        ended[completion.id() as usize % DEPTH] = true;
                        let is_over = |next: &u64| mem::take(&mut ended[*next as usize % DEPTH]);
                        (self.completed + 1..).take_while(is_over).last().unwrap_or(self.completed)
                    }
                };
                self.release((last - self.completed) as usize);
            }
        }
        Ok(())
    }

    /// Asks for an event when a request completes. False if one has already.
    pub(super) fn arm(&mut self) -> Result<bool> {
        self.completions.arm()
    }

    pub(super) fn retire(&mut self, destination: Destination) {
        if destination.last_request > self.completed {
            self.retired.push(destination);
        }
    }

    /// One failed request stops a queue pair, which all peers share. It starts again under the
    /// same number, and what it held counts as lost on the way.
    #[cold]
    pub(super) fn restart(&mut self, receiver: &mut Receiver, cause: &Error) -> Result<()> {
        rucx_ucs::log!(debug, %cause, "restarting the datagram queue pair");
        self.chain.clear();
        self.queue_pair.restart_datagram(receiver, self.port)?;
        self.ended_early.iter_mut().for_each(|ended| ended.fill(false));
        while self.completions.next()?.is_some() {}
        self.release(self.outstanding.len());
        Ok(())
    }

    fn release(&mut self, count: usize) {
        self.outstanding.drain(..count).flatten().for_each(|slot| self.buffers.give_back(slot));
        self.completed += count as u64;
        self.retired.retain(|destination| destination.last_request > self.completed);
    }
}
