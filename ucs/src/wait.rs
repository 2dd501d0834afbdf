//! The waiting policy of every blocking call: spin briefly, yield, then sleep on a doorbell.

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::{Error, Result, load};

/// Idle polls between two readings of the clock, when the thread has a core to itself.
const SPINS: u32 = 128;
/// The same when other threads want the core, where spinning only delays the awaited peer.
const CONTENDED_SPINS: u32 = 1;
/// A yield that takes this long ran another thread.
const CONTENDED_YIELD: Duration = Duration::from_nanos(1500);
/// After this many yields in a row that ran no other thread, a wait only spins at first: a message
/// that arrives during the system call would be late.
const IDLE_YIELDS_BEFORE_SPIN: u32 = 32;
/// For how long it spins. A wait that lasts longer starts the count again.
const SPIN: Duration = Duration::from_micros(10);
/// How long to alternate spinning and yielding before going to sleep.
const AWAKE: Duration = Duration::from_micros(200);
/// A yield that takes this long gave a whole time slice to a thread that does not yield.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// How long a thread does not yield after it has lost a slice to another program.
const YIELD_BACKOFF: Duration = Duration::from_millis(250);
/// How long a wait without a doorbell is idle before it checks the host's load, and the time
/// between two such checks.
const LOAD_PERIOD: Duration = Duration::from_millis(10);
/// The longest sleep of such a wait.
const MAX_BACKOFF: Duration = Duration::from_millis(8);

thread_local! {
    static CONTENDED: Cell<bool> = const { Cell::new(false) };
    static IDLE_YIELDS: Cell<u32> = const { Cell::new(0) };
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
    /// Whether it has not yet yielded since then.
    is_spinning: bool,
    /// The idle time at which [`back_off`](Self::back_off) next checks the load.
    load_check_at: Duration,
}

impl Waiter {
    /// Starts a wait. It does not read the clock.
    #[inline]
    pub fn new(deadline: impl Into<Deadline>) -> Self {
        Self {
            deadline: deadline.into(),
            polls: 0,
            active: false,
            idle_since: None,
            is_spinning: true,
            load_check_at: LOAD_PERIOD,
        }
    }

    /// Whether other threads wanted this one's core at its last yield, so that spinning only delays them.
    #[inline]
    pub fn is_cpu_contended() -> bool {
        CONTENDED.get()
    }

    /// Says whether this thread's peers may be waiting for its CPU. That is assumed until it is called.
    #[inline]
    pub fn set_peers_share_cpu(may_share: bool) {
        MAY_SHARE_CPU.set(may_share);
    }

    /// Replaces [`WaitStep::Sleep`] in a wait that has no doorbell: it yields the CPU.
    ///
    /// A yielding thread keeps its share of the core, so among a hundred waiters the thread that
    /// they wait for gets only a hundredth. On an overloaded host this therefore sleeps instead, if
    /// `may_sleep` returns true: for a sixteenth of the wait so far, and at most 8 ms.
    pub fn back_off(&mut self, may_sleep: impl FnOnce() -> bool) {
        self.back_off_if(|| load::is_overloaded() && may_sleep());
    }

    fn back_off_if(&mut self, should_sleep: impl FnOnce() -> bool) {
        let idle = self.idle_since.map_or(Duration::ZERO, |since| since.elapsed());
        if idle >= self.load_check_at {
            if should_sleep() {
                // Makes the next idle poll back off too, with no spinning.
                CONTENDED.set(true);
                return std::thread::sleep((idle / 16).min(MAX_BACKOFF));
            }
            self.load_check_at = idle + LOAD_PERIOD;
        }
        Self::yield_cpu();
    }

    /// Yields the CPU, unless that lately cost a time slice and no peer would gain from it.
    fn yield_cpu() {
        let now = Instant::now();
        if !is_yield_useful(now) {
            return CONTENDED.set(false);
        }
        std::thread::yield_now();
        let cost = now.elapsed();
        CONTENDED.set(cost >= CONTENDED_YIELD);
        IDLE_YIELDS.set(if CONTENDED.get() { 0 } else { IDLE_YIELDS.get().saturating_add(1) });
        if cost >= LOST_SLICE {
            LAST_LOST_SLICE.set(Some(now + cost));
        }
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
        let spins = if !active && CONTENDED.get() { CONTENDED_SPINS } else { SPINS };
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
            (self.idle_since, self.is_spinning) = (None, true);
            return WaitStep::Poll;
        }
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle >= AWAKE {
            return WaitStep::Sleep;
        }
        self.is_spinning = self.is_spinning && keeps_spinning(idle);
        if !self.is_spinning {
            Self::yield_cpu();
        }
        WaitStep::Poll
    }
}

/// Whether a wait that has been idle for this long skips its yield.
fn keeps_spinning(idle: Duration) -> bool {
    let is_alone = IDLE_YIELDS.get() >= IDLE_YIELDS_BEFORE_SPIN && !CONTENDED.get();
    if is_alone && idle >= SPIN {
        IDLE_YIELDS.set(0);
    }
    is_alone && idle < SPIN
}

fn is_yield_useful(now: Instant) -> bool {
    MAY_SHARE_CPU.get() || LAST_LOST_SLICE.get().is_none_or(|lost| now - lost >= YIELD_BACKOFF)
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
    fn a_thread_that_has_its_core_to_itself_spins_until_that_fails_once() {
        assert!(!keeps_spinning(Duration::ZERO));
        IDLE_YIELDS.set(IDLE_YIELDS_BEFORE_SPIN);
        assert!(keeps_spinning(Duration::ZERO) && keeps_spinning(SPIN / 2));
        assert!(!keeps_spinning(SPIN) && !keeps_spinning(Duration::ZERO));
    }

    #[test]
    fn only_a_long_wait_backs_off_and_it_goes_on_until_the_load_has_passed() {
        let mut waiter = Waiter::new(Deadline::NEVER);
        waiter.back_off_if(|| panic!("a new wait has looked at the load"));
        let (start, idle) = (Instant::now(), 20 * LOAD_PERIOD);
        waiter.idle_since = Some(start - idle);
        (0..2).for_each(|_| waiter.back_off_if(|| true));
        assert!(start.elapsed() >= 2 * MAX_BACKOFF && Waiter::is_cpu_contended());
        waiter.back_off_if(|| false);
        assert!(waiter.load_check_at > idle + LOAD_PERIOD);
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
