//! The queues that receive buffers are posted to: a shared one, or a queue pair's own.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, Weak};

use rucx_sys as sys;
use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use super::completion::ENTRY_BYTES;
use super::device::Device;
use super::error::{check, pinned, with_eviction};
use super::pool::{BufferPool, PoolShape, Slot};
use crate::sync::lock;

/// Where the queue pairs of an interface get their receive buffers.
#[derive(Clone, Debug)]
pub(super) enum ReceiveQueue {
    Shared(Arc<SharedQueue>),
    /// The interface has one queue pair, whose own queue has this depth.
    Single(Arc<OwnQueue>, usize),
    /// Each queue pair has buffers of its own, since the device has no shared receive queues.
    Rings(Arc<Rings>),
    /// The one queue pair's user posts up to this many buffers itself.
    Dedicated(usize),
}

#[derive(Debug)]
pub(super) struct SharedQueue {
    raw: NonNull<sys::ibv_srq>,
    device: Arc<Device>,
}

// SAFETY: libibverbs lets any thread use a shared receive queue at any time.
unsafe impl Send for SharedQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedQueue {}

impl SharedQueue {
    pub(super) fn new(device: &Arc<Device>, depth: usize) -> Result<Self> {
        let mut wanted = sys::ibv_srq_init_attr::default();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (depth as u32, 1);
        let raw = with_eviction(|| {
            // SAFETY: the domain is live.
            let raw = unsafe { sys::ibv_create_srq(device.protection_domain(), &mut wanted) };
            pinned(raw, depth * ENTRY_BYTES, "make a shared receive queue")
        })?;
        Ok(Self { raw, device: device.clone() })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.as_ptr()
    }

    /// # Safety
    ///
    /// `first` is a list of requests, whose buffers nothing looks at before their completions.
    pub(super) unsafe fn post(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        // SAFETY: the queue is live, and the caller vouches for the rest.
        let code = unsafe { sys::ibv_post_srq_recv(self.raw(), first, &mut ptr::null_mut()) };
        check(code, "post receive buffers")
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: the queue pairs that use the queue hold it, and so are gone.
        self.device.destroy("shared receive queue", || unsafe { sys::ibv_destroy_srq(self.raw()) });
    }
}

/// The receive queue of one queue pair, which it may outlive.
#[derive(Debug, Default)]
pub(super) struct OwnQueue(Mutex<Option<NonNull<sys::ibv_qp>>>);

// SAFETY: libibverbs lets any thread post to a queue pair.
unsafe impl Send for OwnQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnQueue {}

impl OwnQueue {
    /// # Safety
    ///
    /// [`detach`](Self::detach) is called before the queue pair is destroyed.
    pub(super) unsafe fn attach(&self, queue_pair: NonNull<sys::ibv_qp>) {
        *lock(&self.0) = Some(queue_pair);
    }

    pub(super) fn detach(&self) {
        *lock(&self.0) = None;
    }

    /// Does nothing once the queue pair is gone.
    ///
    /// # Safety
    ///
    /// As for [`SharedQueue::post`].
    pub(super) unsafe fn post(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        let attached = lock(&self.0);
        let Some(queue_pair) = *attached else { return Ok(()) };
        // SAFETY: the queue pair is live while it is attached, and the caller vouches for the rest.
        let code = unsafe { sys::ibv_post_recv(queue_pair.as_ptr(), first, &mut ptr::null_mut()) };
        check(code, "post receive buffers")
    }
}

/// The buffers of one reliable queue pair. They are posted by whichever thread makes it, so that
/// the peer can send before the worker polls.
#[derive(Debug)]
pub(super) struct Ring {
    pub(super) queue: OwnQueue,
    pub(super) buffers: BufferPool,
    /// The top half of its requests' ids. A queue pair's number would be reused too soon.
    serial: u32,
}

impl Ring {
    pub(super) fn depth(&self) -> usize {
        self.buffers.capacity()
    }

    /// Posts every buffer, to a queue pair that is new.
    pub(super) fn fill(&self) -> Result<()> {
        (0..self.depth() as u32).try_for_each(|index| self.post(Slot(index)))
    }

    pub(super) fn post(&self, slot: Slot) -> Result<()> {
        let mut piece = self.buffers.whole(&slot).0;
        let wr_id = u64::from(self.serial) << 32 | u64::from(slot.0);
        let mut request =
            sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut piece, num_sge: 1 };
        // SAFETY: a posted slot exists only as its request's id, so nothing looks at its buffer.
        unsafe { self.queue.post(&mut request) }
    }
}

/// The rings of an interface. Each lasts as long as its queue pair, or an arrival in it.
#[derive(Debug)]
pub(super) struct Rings {
    device: Arc<Device>,
    shape: PoolShape,
    /// How many the completion queue has room for.
    limit: usize,
    /// The last serial number, and the rings by theirs.
    table: Mutex<(u32, FxHashMap<u32, Weak<Ring>>)>,
}

impl Rings {
    /// Rings of `shape.step` buffers each, for a completion queue of `entries`.
    pub(super) fn new(device: &Arc<Device>, shape: PoolShape, entries: usize) -> Self {
        // Some entries are kept for the completions that destroyed queue pairs leave behind.
        let limit = (entries - entries / 16) / shape.step;
        let shape = PoolShape { limit: shape.step, ..shape };
        Self { device: device.clone(), shape, limit, table: Mutex::default() }
    }

    pub(super) fn add(&self) -> Result<Arc<Ring>> {
        let buffers = BufferPool::new(&self.device, self.shape)?;
        let (serial, rings) = &mut *lock(&self.table);
        rings.retain(|_, ring| ring.strong_count() > 0);
        if rings.len() >= self.limit {
            let cause = format!(
                "{} has no shared receive queues, so an interface has at most {} reliable \
                 connections; use ud",
                self.device.name(),
                self.limit
            );
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        *serial = serial.wrapping_add(1);
        let ring = Arc::new(Ring { queue: OwnQueue::default(), buffers, serial: *serial });
        rings.insert(*serial, Arc::downgrade(&ring));
        Ok(ring)
    }

    /// The ring that posted the request with this id, unless it is gone.
    pub(super) fn find(&self, request: u64) -> Option<Arc<Ring>> {
        lock(&self.table).1.get(&((request >> 32) as u32))?.upgrade()
    }

    /// The most buffers that there can be.
    pub(super) fn capacity(&self) -> usize {
        self.limit * self.shape.step
    }
}
