//! Staging memory with a queue of its own. Every copy to or from a device goes through here.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Span, SpanMut};

use super::allocation::Allocation;
use super::{CopyQueue, Device, Direction, Placement, check_owner, quarantine};

/// A wait yields the CPU once in this many polls.
const POLLS_PER_YIELD: u32 = 64;

/// Host memory that is copied to and from one accelerator, for a layer that stages data itself.
///
/// It refuses another back end's memory, and gives up on copies that
/// [time out](super#a-device-that-is-stuck). Dropping it [waits](Self::wait).
pub struct StagingBuffer {
    /// `None` after a timeout, until the next copy.
    queue: Option<Box<dyn CopyQueue>>,
    memory: Allocation,
    ordinal: u16,
    timeout: Duration,
    is_busy: bool,
    /// When the latest copy was first found unfinished.
    busy_since: Option<Instant>,
}

impl StagingBuffer {
    /// `len` bytes for the accelerator with this ordinal, whose copies may take `timeout`.
    pub fn new(
        device: &Arc<dyn Device>,
        ordinal: u16,
        len: usize,
        timeout: Duration,
    ) -> Result<Self> {
        quarantine::check(&**device, ordinal)?;
        // The queue first, so that staging memory need not wake an accelerator that is not in use.
        let queue = Some(device.open_queue(ordinal)?);
        let memory = Allocation::new(device, len, Placement::Staging)?;
        Ok(Self { queue, memory, ordinal, timeout, is_busy: false, busy_since: None })
    }

    /// The memory. It fails while a copy that timed out may still be using it.
    pub fn span(&self) -> Result<SpanMut<'_>> {
        if self.queue.is_none() {
            quarantine::check(&**self.memory.device(), self.ordinal)?;
        }
        Ok(self.memory.span())
    }

    /// Starts a copy between all of `device` and as many bytes at `offset` in this buffer.
    ///
    /// # Safety
    ///
    /// `device` must be device memory, and writable for [`Direction::ToDevice`]. It must stay valid,
    /// and both ranges be left alone, until [`poll`](Self::poll) returns `true` or an error.
    pub unsafe fn start_copy(
        &mut self,
        offset: usize,
        device: Span<'_>,
        direction: Direction,
    ) -> Result<()> {
        let back_end = self.memory.device();
        check_owner(&**back_end, device)?;
        quarantine::check(&**back_end, self.ordinal)?;
        let host = self.memory.span().slice(offset, device.len())?.as_mut_ptr();
        let queue = match &mut self.queue {
            Some(queue) => queue,
            none => none.insert(back_end.open_queue(self.ordinal)?),
        };
        (self.is_busy, self.busy_since) = (true, None);
        // SAFETY: the memory is this back end's, and the caller lends it. After a timeout the
        // quarantine keeps rucx's own allocations. Whoever lent other memory must reset the device first.
        unsafe { queue.start_copy(host, device.as_ptr().cast_mut(), device.len(), direction) }
    }

    /// Whether every copy has finished. Fails with [`Status::TimedOut`] once that has taken too long.
    pub fn poll(&mut self) -> Result<bool> {
        let Some(queue) = self.queue.as_mut().filter(|_| self.is_busy) else { return Ok(true) };
        // Read before polling, so that time in which this process was stopped fails no finished copy.
        let waited = self.busy_since.map(|since| since.elapsed());
        let polled = queue.poll();
        self.is_busy = matches!(polled, Ok(false));
        match waited {
            _ if !self.is_busy => {}
            None => self.busy_since = Some(Instant::now()),
            Some(waited) => self.check_time(waited).inspect_err(|_| self.abandon())?,
        }
        polled
    }

    /// [Polls](Self::poll) until every copy has finished, failed or timed out.
    pub fn wait(&mut self) -> Result<()> {
        let mut polls = 0_u32;
        while !self.poll()? {
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_YIELD) {
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    /// An accelerator that is known to be stuck is not waited for again.
    fn check_time(&self, waited: Duration) -> Result<()> {
        let (device, ordinal, timeout) = (self.memory.device(), self.ordinal, self.timeout);
        if waited < timeout {
            return quarantine::check(&**device, ordinal);
        }
        let cause = format!(
            "{} device {ordinal} has not finished a copy in {timeout:?}; it may need a reset",
            device.name()
        );
        Err(Error::new(Status::TimedOut, cause))
    }

    fn abandon(&mut self) {
        self.is_busy = false;
        if let Some(queue) = self.queue.take() {
            quarantine::admit(self.memory.device(), self.ordinal, queue);
        }
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            rucx_ucs::log!(debug, %error, "a device copy failed");
        }
    }
}

impl fmt::Debug for StagingBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StagingBuffer").field("memory", &self.memory).finish_non_exhaustive()
    }
}
