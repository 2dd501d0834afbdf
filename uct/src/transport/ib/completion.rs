//! Completion queues, and the channel that wakes a sleeping worker for them.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::{Error, Result, Status};

use super::device::{Device, set_non_blocking, text};
use super::error::{check, created, pinned, with_eviction};

/// What an entry takes in an adapter's ring, for the message about the locked-memory limit.
pub(super) const ENTRY_BYTES: usize = 64;
const BATCH: usize = 16;

/// A descriptor that becomes readable when an armed queue gets a completion.
#[derive(Debug)]
pub(crate) struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

// SAFETY: libibverbs lets any thread use a channel at any time.
unsafe impl Send for CompletionChannel {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    pub(super) fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { sys::ibv_create_comp_channel(device.context()) };
        let channel =
            Self { raw: created(raw, "make a completion channel")?, device: device.clone() };
        set_non_blocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Reads every event. Each is acknowledged at once, or destroying its queue would wait for it.
    /// To sleep, call this and then arm the queues.
    pub(crate) fn clear(&self) {
        let (mut queue, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and so is a queue with an unacknowledged event.
        unsafe {
            while sys::ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut unused) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: the queues on the channel hold it, and so are gone.
        self.device.destroy("completion channel", || unsafe {
            sys::ibv_destroy_comp_channel(self.raw.as_ptr())
        });
    }
}

#[derive(Debug)]
pub(super) struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    channel: Arc<CompletionChannel>,
}

// SAFETY: libibverbs lets any thread use a completion queue at any time.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub(super) fn new(
        channel: &Arc<CompletionChannel>,
        entries: usize,
        cpu: usize,
    ) -> Result<Self> {
        let (context, events) = (channel.device.context(), channel.raw.as_ptr());
        let vector = (cpu % channel.device.interrupt_vectors()) as i32;
        let raw = with_eviction(|| {
            // SAFETY: the context and the channel are live, and the vector exists.
            let raw = unsafe {
                sys::ibv_create_cq(context, entries as i32, ptr::null_mut(), events, vector)
            };
            pinned(raw, entries * ENTRY_BYTES, "make a completion queue")
        })?;
        Ok(Self { raw, channel: channel.clone() })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: the queue pairs that use the queue hold it, and so are gone.
        self.channel
            .device
            .destroy("completion queue", || unsafe { sys::ibv_destroy_cq(self.raw()) });
    }
}

/// Takes a queue's completions in batches, and hands them out one by one.
pub(crate) struct Completions {
    queue: Arc<CompletionQueue>,
    batch: Box<[Completion; BATCH]>,
    next: usize,
    len: usize,
}

impl Completions {
    pub(super) fn new(queue: &Arc<CompletionQueue>) -> Self {
        Self { queue: queue.clone(), batch: Box::default(), next: 0, len: 0 }
    }

    /// The oldest completion. An error means that the queue is broken.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Option<&Completion>> {
        self.poll()?;
        Ok(self.pop())
    }

    /// Takes a batch from the queue, unless some of the last is left. True if that emptied the queue.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<bool> {
        if self.next < self.len {
            return Ok(false);
        }
        // SAFETY: the queue is live, and the batch has room for as many entries as are asked for.
        let count = unsafe {
            sys::ibv_poll_cq(self.queue.raw(), BATCH as i32, self.batch.as_mut_ptr().cast())
        };
        if count < 0 {
            return Err(broken_queue());
        }
        (self.next, self.len) = (0, count as usize);
        Ok(self.len < BATCH)
    }

    /// The oldest completion that has been polled.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<&Completion> {
        if self.next >= self.len {
            return None;
        }
        self.next += 1;
        Some(&self.batch[(self.next - 1) % BATCH])
    }

    /// Asks for an event at the next completion. False if one is waiting already.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        // SAFETY: the queue is live.
        check(unsafe { sys::ibv_req_notify_cq(self.queue.raw(), 0) }, "arm a completion queue")?;
        // What came before the request gives no event.
        self.poll()?;
        Ok(self.next == self.len)
    }
}

#[cold]
fn broken_queue() -> Error {
    Error::new(Status::LinkFailure, "cannot poll a completion queue")
}

impl std::fmt::Debug for Completions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.queue.fmt(f)
    }
}

/// The end of one work request.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Completion(pub(super) sys::ibv_wc);

impl Completion {
    /// The id that the request was staged with.
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of the local queue pair.
    #[inline]
    pub(crate) fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    #[inline]
    fn succeeded(&self) -> bool {
        self.0.status == sys::IBV_WC_SUCCESS
    }

    /// The bytes that a receive which has succeeded took in.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.byte_len as usize
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<Failure> {
        (!self.succeeded()).then_some(Failure { status: self.0.status, vendor: self.0.vendor_err })
    }
}

/// Why a work request has failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    status: sys::ibv_wc_status,
    vendor: u32,
}

impl Failure {
    /// Whether the request failed only because its queue pair was in the error state.
    pub(crate) fn was_flushed(self) -> bool {
        self.status == sys::IBV_WC_WR_FLUSH_ERR
    }

    /// The error, unless an earlier failure of the queue pair is the cause.
    pub(crate) fn own_cause(self) -> Option<Error> {
        (!self.was_flushed()).then(|| self.error())
    }

    #[cold]
    pub(crate) fn error(self) -> Error {
        let (status, meaning) = match self.status {
            sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_RNR_RETRY_EXC_ERR => {
                (Status::EndpointTimeout, "the peer does not answer; it died, or the link is down")
            }
            sys::IBV_WC_REM_ACCESS_ERR => {
                (Status::InvalidAddr, "the peer's adapter refused the key, which may be revoked")
            }
            sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_REM_OP_ERR => {
                (Status::EndpointFailure, "the peer's adapter could not carry out a request")
            }
            sys::IBV_WC_LOC_PROT_ERR => {
                (Status::InvalidAddr, "local memory was revoked while a request used it")
            }
            sys::IBV_WC_WR_FLUSH_ERR => (Status::EndpointFailure, "the queue pair has failed"),
            _ => (Status::EndpointFailure, "the adapter failed a request"),
        };
        // SAFETY: the function returns a C string for any value.
        let name = unsafe { text(sys::ibv_wc_status_str(self.status)) };
        Error::new(status, format!("{meaning} ({name}, vendor code {:#x})", self.vendor))
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "request {:#x} of queue pair {}: {}", self.id(), self.queue_pair(), self.0.status)
    }
}
