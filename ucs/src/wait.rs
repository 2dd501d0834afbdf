//! The waiting policy of every blocking call: spin briefly, yield, then sleep on a doorbell.

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::{Error, Result};

/// Idle polls between two looks at the clock, when the thread has a core to itself.
const SPINS: u32 = 128;
/// The same when other threads want the core, where spinning only delays the awaited peer.
const CROWDED_SPINS: u32 = 1;
/// A yield that takes this long ran another thread.
const CROWDED_YIELD: Duration = Duration::from_nanos(1500);
/// How long to alternate spinning and yielding before going to sleep.
const AWAKE: Duration = Duration::from_micros(200);
/// A yield that takes this long gave a whole time slice to a thread that does not yield.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// How long a thread does not yield after it has lost a slice to another program.
const YIELD_BACKOFF: Duration = Duration::from_millis(250);
/// A yield that takes this long has passed through dozens of other waiters, or lost a slice.
const QUEUED_YIELD: Duration = Duration::from_micros(50);
/// How long a wait without a doorbell must have been idle before it sleeps between polls.
const BACKOFF_AFTER: Duration = Duration::from_millis(10);
/// The longest of those sleeps.
const MAX_BACKOFF: Duration = Duration::from_millis(1);
/// The scheduler favours a thread that has slept, so its next few yields say nothing about the queue.
const QUICK_YIELDS: u32 = 16;

thread_local! {
    static CROWDED: Cell<bool> = const { Cell::new(false) };
    static MAY_SHARE_CPU: Cell<bool> = const { Cell::new(true) };
    static LAST_LOST_SLICE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// When a blocking call gives up. Made from a [`Duration`], an [`Instant`], or [`Deadline::NEVER`].
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Limit);

#[derive(Clone, Copy, Debug)]
enum Limit {
    Never,
    At(Instant),
    /// Not yet turned into an instant, so that a call that succeeds at once never reads the clock.
    After(Duration),
}

impl Deadline {
    /// Waits for as long as it takes.
    pub const NEVER: Self = Self(Limit::Never);

    /// Starts the clock of a deadline made from a duration, so that several calls can share it.
    #[must_use]
    pub fn start(self) -> Self {
        match self.0 {
            Limit::After(wait) => {
                Self(Instant::now().checked_add(wait).map_or(Limit::Never, Limit::At))
            }
            _ => self,
        }
    }

    /// The time left, or `None` if there is no limit.
    pub fn remaining(self) -> Option<Duration> {
        match self.0 {
            Limit::Never => None,
            Limit::At(end) => Some(end.saturating_duration_since(Instant::now())),
            Limit::After(wait) => Some(wait),
        }
    }

    /// Whether no time is left.
    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

impl From<Duration> for Deadline {
    #[inline]
    fn from(wait: Duration) -> Self {
        Self(Limit::After(wait))
    }
}

impl From<Instant> for Deadline {
    #[inline]
    fn from(end: Instant) -> Self {
        Self(Limit::At(end))
    }
}

impl<T: Into<Deadline>> From<Option<T>> for Deadline {
    #[inline]
    fn from(limit: Option<T>) -> Self {
        limit.map_or(Self::NEVER, Into::into)
    }
}

/// What a blocking call does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStep {
    /// Poll again.
    Poll,
    /// Arm the doorbell, look once more, and sleep until [`Waiter::deadline`].
    Sleep,
    /// The deadline has passed.
    TimedOut,
}

/// The state of one blocking call. Tell it after each poll whether anything happened.
#[derive(Debug)]
pub struct Waiter {
    deadline: Deadline,
    polls: u32,
    active: bool,
    idle_since: Option<Instant>,
    yields_to_ignore: u32,
}

impl Waiter {
    /// Starts a wait. It does not read the clock.
    #[inline]
    pub fn new(deadline: impl Into<Deadline>) -> Self {
        let deadline = deadline.into();
        Self { deadline, polls: 0, active: false, idle_since: None, yields_to_ignore: 0 }
    }

    /// Whether other threads wanted this one's core at its last yield, so that spinning only delays them.
    #[inline]
    pub fn is_crowded() -> bool {
        CROWDED.get()
    }

    /// Says whether this thread's peers may be waiting for its CPU. That is assumed until it is called.
    #[inline]
    pub fn set_peers_share_cpu(may_share: bool) {
        MAY_SHARE_CPU.set(may_share);
    }

    /// What a wait that has no doorbell does in place of [`WaitStep::Sleep`]. It yields, and on a core
    /// with a long queue it also sleeps for up to a millisecond.
    ///
    /// A thread that only yields keeps its share of the core. Among a hundred such threads, the one
    /// that they all wait for would get a hundredth.
    pub fn back_off(&mut self) {
        let now = Instant::now();
        let cost = Self::yield_cpu(now);
        if let Some(pause) = self.idle_since.and_then(|since| backoff(now - since, cost)) {
            std::thread::sleep(pause);
            self.yields_to_ignore = QUICK_YIELDS;
        } else if self.yields_to_ignore > 0 {
            self.yields_to_ignore -= 1;
            CROWDED.set(true);
        }
    }

    /// Yields the CPU, unless that lately cost a time slice and no peer would gain from it.
    /// Returns how long it took.
    fn yield_cpu(now: Instant) -> Duration {
        if !is_yield_useful(now) {
            CROWDED.set(false);
            return Duration::ZERO;
        }
        std::thread::yield_now();
        let cost = now.elapsed();
        CROWDED.set(cost >= CROWDED_YIELD);
        if cost >= LOST_SLICE {
            LAST_LOST_SLICE.set(Some(now + cost));
        }
        cost
    }

    /// The deadline of this wait.
    pub fn deadline(&self) -> Deadline {
        self.deadline
    }

    /// Decides what follows a poll that did not end the wait. `active` says whether it did any work.
    #[inline]
    pub fn step(&mut self, active: bool) -> WaitStep {
        self.polls += 1;
        self.active |= active;
        let spins = if !active && CROWDED.get() { CROWDED_SPINS } else { SPINS };
        if self.polls < spins { WaitStep::Poll } else { self.pause() }
    }

    fn pause(&mut self) -> WaitStep {
        self.polls = 0;
        self.deadline = self.deadline.start();
        let now = Instant::now();
        if matches!(self.deadline.0, Limit::At(end) if now >= end) {
            return WaitStep::TimedOut;
        }
        if std::mem::take(&mut self.active) {
            self.idle_since = None;
            return WaitStep::Poll;
        }
        if now - *self.idle_since.get_or_insert(now) >= AWAKE {
            return WaitStep::Sleep;
        }
        Self::yield_cpu(now);
        WaitStep::Poll
    }
}

fn is_yield_useful(now: Instant) -> bool {
    MAY_SHARE_CPU.get() || LAST_LOST_SLICE.get().is_none_or(|lost| now - lost >= YIELD_BACKOFF)
}

/// The sleep follows the cost of the yield, so that a program which computes between its polls loses
/// no more than a few times what the crowded core has taken from it anyway.
fn backoff(idle: Duration, yield_cost: Duration) -> Option<Duration> {
    (idle >= BACKOFF_AFTER && yield_cost >= QUEUED_YIELD).then(|| (4 * yield_cost).min(MAX_BACKOFF))
}

/// Sleeps until `fd` is readable or the deadline passes, and says whether it is readable.
///
/// A signal does not end the sleep, nor lengthen it.
pub fn sleep_until_readable(fd: BorrowedFd<'_>, deadline: impl Into<Deadline>) -> Result<bool> {
    let deadline = deadline.into().start();
    loop {
        let timeout = deadline.remaining().map(Into::into);
        match ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], timeout, None) {
            Ok(ready) => return Ok(ready > 0),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(Error::os("wait for an event", errno)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn first_decision(mut waiter: Waiter, active: bool) -> WaitStep {
        std::iter::repeat_with(|| waiter.step(active)).find(|&step| step != WaitStep::Poll).unwrap()
    }

    #[test]
    fn a_lost_slice_stops_the_yielding_for_a_while_if_the_peers_are_elsewhere() {
        let now = Instant::now();
        LAST_LOST_SLICE.set(Some(now));
        assert!(is_yield_useful(now));
        Waiter::set_peers_share_cpu(false);
        assert!(!is_yield_useful(now + YIELD_BACKOFF / 2) && is_yield_useful(now + YIELD_BACKOFF));
    }

    #[test]
    fn only_a_long_wait_on_a_crowded_core_backs_off() {
        let micros = Duration::from_micros;
        assert_eq!(backoff(BACKOFF_AFTER / 2, LOST_SLICE), None);
        assert_eq!(backoff(Duration::from_secs(60), CROWDED_YIELD), None);
        assert_eq!(backoff(BACKOFF_AFTER, micros(100)), Some(micros(400)));
        assert_eq!(backoff(BACKOFF_AFTER, Duration::from_secs(1)), Some(MAX_BACKOFF));
    }

    #[test]
    fn an_idle_wait_goes_to_sleep() {
        assert_eq!(first_decision(Waiter::new(Deadline::NEVER), false), WaitStep::Sleep);
    }

    #[test]
    fn a_busy_wait_never_sleeps_and_still_times_out() {
        assert_eq!(first_decision(Waiter::new(Duration::from_millis(5)), true), WaitStep::TimedOut);
    }

    #[test]
    fn a_duration_beyond_the_clock_means_never() {
        assert_eq!(Deadline::from(Duration::MAX).start().remaining(), None);
    }

    #[test]
    fn sleep_ends_on_data_or_at_the_deadline() {
        let (mut writer, reader) = UnixStream::pair().unwrap();
        assert!(!sleep_until_readable(reader.as_fd(), Duration::from_millis(1)).unwrap());
        writer.write_all(b"x").unwrap();
        assert!(sleep_until_readable(reader.as_fd(), Deadline::NEVER).unwrap());
    }
}
