//! A queue of copies with a timeout. Every copy by a device goes through here.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::{CopyQueue, CopyRange, Device, Direction, quarantine};

/// A wait yields the CPU once in this many polls.
const POLLS_PER_YIELD: u32 = 64;

/// One accelerator's [`CopyQueue`], which gives up on copies that
/// [time out](super#a-device-that-is-stuck). Dropping it [waits](Self::wait).
pub struct Copier {
    /// `None` after a timeout, until the next copy.
    queue: Option<Box<dyn CopyQueue>>,
    device: Arc<dyn Device>,
    ordinal: u16,
    timeout: Duration,
    is_busy: bool,
    /// When the latest copy was first found unfinished.
    busy_since: Option<Instant>,
}

impl Copier {
    /// A queue on the accelerator with this ordinal, whose copies may take `timeout`.
    pub fn new(device: &Arc<dyn Device>, ordinal: u16, timeout: Duration) -> Result<Self> {
        quarantine::check(&**device, ordinal)?;
        let (queue, device) = (Some(device.open_queue(ordinal)?), device.clone());
        Ok(Self { queue, device, ordinal, timeout, is_busy: false, busy_since: None })
    }

    /// Starts `copies`, after the earlier ones and in any order among themselves. After an error,
    /// some may have started.
    ///
    /// # Safety
    ///
    /// As for [`CopyQueue::start_batch`], until [`poll`](Self::poll) returns `true` or an error.
    pub unsafe fn start(&mut self, copies: &[CopyRange], direction: Direction) -> Result<()> {
        self.check_usable()?;
        quarantine::check(&*self.device, self.ordinal)?;
        let queue = match &mut self.queue {
            Some(queue) => queue,
            none => none.insert(self.device.open_queue(self.ordinal)?),
        };
        (self.is_busy, self.busy_since) = (true, None);
        // SAFETY: the caller lends the memory. After a timeout the quarantine keeps rucx's own
        // allocations. Whoever lent other memory must reset the device first.
        unsafe { queue.start_batch(copies, direction) }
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

    /// See [`CopyQueue::is_lost`].
    pub fn is_lost(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.is_lost())
    }

    /// Fails if memory that was allocated with this queue is gone, or a copy that timed out may
    /// still be using it.
    pub(super) fn check_usable(&self) -> Result<()> {
        match &self.queue {
            Some(queue) if queue.is_lost() => {
                let cause =
                    format!("{} device {} has been reset", self.device.name(), self.ordinal);
                Err(Error::new(Status::IoError, cause))
            }
            Some(_) => Ok(()),
            None => quarantine::check(&*self.device, self.ordinal),
        }
    }

    /// An accelerator that is known to be stuck is not waited for again.
    fn check_time(&self, waited: Duration) -> Result<()> {
        let Self { device, ordinal, timeout, .. } = self;
        if waited < *timeout {
            return quarantine::check(&**device, *ordinal);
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
            quarantine::admit(&self.device, self.ordinal, queue);
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            rucx_ucs::log!(debug, %error, "a device copy failed");
        }
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Copier").field("ordinal", &self.ordinal).finish_non_exhaustive()
    }
}
