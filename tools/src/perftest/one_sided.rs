//! Put, get and atomics, as either layer's tests run and check them.

use std::sync::atomic::Ordering::Acquire;

use anyhow::{Result, ensure};
use rucx_uct::{AtomicOp, RegionSlice, Width};

use super::options::WaitMode;
use super::{Meter, Session, Shape, Workload, pattern};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Put,
    /// Each side polls the last byte of its memory, and then puts to the other's.
    PutAndAnswer,
    Get,
    Add,
    /// Each side polls its word, and then adds to the other's.
    AddAndAnswer,
    FetchAdd,
    Swap,
    CompareSwap,
}

impl Kind {
    pub(super) fn is_atomic(self) -> bool {
        !matches!(self, Self::Put | Self::PutAndAnswer | Self::Get)
    }

    pub(super) fn fetches(self) -> bool {
        matches!(self, Self::FetchAdd | Self::Swap | Self::CompareSwap)
    }

    /// Every atomic raises its word by one, so that the word ends at their number.
    #[inline(always)]
    pub(super) fn raise(self, old: u64) -> AtomicOp {
        match self {
            Self::Swap => AtomicOp::Swap(old + 1),
            Self::CompareSwap => AtomicOp::CompareSwap { expected: old, new: old + 1 },
            _ => AtomicOp::Add(1),
        }
    }
}

pub(super) fn width(bytes: usize) -> Result<Width> {
    match bytes {
        4 => Ok(Width::U32),
        8 => Ok(Width::U64),
        _ => misuse!("an atomic has 4 or 8 bytes, not {bytes}"),
    }
}

/// A layer's connection to the other side.
pub(super) trait Connection {
    fn transport(&self) -> &'static str;

    /// Makes progress once. If the other side has gone, this call or a later one fails.
    fn progress(&self) -> Result<()>;

    /// Makes progress until `condition` holds, in the way that `-E` asks for.
    fn wait(&self, condition: impl FnMut() -> bool) -> Result<()>;

    /// Whether such operations end with no progress of their target.
    fn is_one_sided(&self, kind: Kind) -> bool;

    fn flush(&self) -> Result<()>;

    /// Ends the other side's sleep, which a plain store to its memory does not.
    fn wake(&self) -> Result<()>;

    /// Ends one [`await_signal`](Self::await_signal) on the other side.
    fn signal(&self) -> Result<()>;

    fn await_signal(&self) -> Result<()>;
}

/// A layer's way of doing the operation under test.
pub(super) trait Operations {
    /// Starts one, after `earlier` others on the same memory.
    fn post(&mut self, earlier: u64) -> Result<()>;

    /// Waits for all, and returns what the last atomic fetched.
    fn drain(&mut self) -> Result<u64>;

    /// The local memory has changed from `offset` on.
    fn refresh(&mut self, _offset: usize) -> Result<()> {
        Ok(())
    }

    /// Copies what gets have read into the local memory.
    fn collect(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The memory of one side.
pub(super) struct Memory {
    /// The operand of this side's puts and gets.
    pub(super) local: RegionSlice,
    /// What the other side reaches: as long as `local`, and then up to a whole word.
    pub(super) target: RegionSlice,
}

pub(super) fn measure(
    session: &mut Session,
    link: &impl Connection,
    kind: Kind,
    memory: Memory,
    operations: impl Operations,
) -> Result<()> {
    let bytes = memory.local.len();
    let answers = matches!(kind, Kind::PutAndAnswer | Kind::AddAndAnswer);
    if answers && bytes == 0 {
        misuse!("this test needs a byte to poll");
    }
    let shape = if answers { Shape::PingPong } else { Shape::Stream };
    let (is_client, is_server) = (session.is_client(), session.is_server());
    let sleeps = session.params.wait == WaitMode::Sleep;
    // With `-l`, the target's progress is the client's.
    let is_passive = session.params.passive_target && is_client != is_server;
    if is_passive && answers {
        misuse!("-o is for tests in which only the client acts; here the server answers");
    }
    if is_passive && !link.is_one_sided(kind) {
        misuse!("-o would hang: on {}, this test needs its target's progress", link.transport());
    }
    let mut test = OneSided {
        link,
        kind,
        memory,
        operations,
        is_client,
        is_server,
        is_passive,
        sleeps,
        done: 0,
    };
    session.measure(link.transport(), bytes, shape, &mut test)
}

struct OneSided<'a, L, O> {
    link: &'a L,
    kind: Kind,
    memory: Memory,
    operations: O,
    is_client: bool,
    is_server: bool,
    /// The server makes no progress.
    is_passive: bool,
    sleeps: bool,
    /// The operations since the memory was cleared.
    done: u64,
}

impl<L: Connection, O: Operations> OneSided<'_, L, O> {
    /// In each round, the last byte of a put and the first of a word change.
    fn ping_pong(&mut self, numbers: std::ops::Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        let Self { link, kind, memory, operations, is_client, sleeps, .. } = self;
        let is_put = *kind == Kind::PutAndAnswer;
        let end = memory.local.len() - 1;
        let polled = if is_put || cfg!(target_endian = "big") { end } else { 0 };
        let word = memory.target.atomic_u64(polled / 8 * 8)?;
        for number in numbers {
            let mark = (number + 1) as u8;
            let has_arrived = || word.load(Acquire).to_ne_bytes()[polled % 8] == mark;
            if !*is_client {
                link.wait(has_arrived)?;
            }
            if is_put {
                memory.local.write(end, &[mark])?;
                operations.refresh(end)?;
            }
            operations.post(number)?;
            if *sleeps {
                operations.drain()?;
                link.wake()?;
            }
            meter.tick();
            if *is_client {
                link.wait(has_arrived)?;
            }
        }
        operations.drain()?;
        link.flush()
    }

    fn check_word(&mut self) -> Result<()> {
        let target = &self.memory.target;
        let (word, mask) = match width(self.memory.local.len())? {
            Width::U32 => (target.span_mut().apply(AtomicOp::Or(0), Width::U32)?, u32::MAX.into()),
            Width::U64 => (target.atomic_u64(0)?.load(Acquire), u64::MAX),
        };
        let expected = self.done & mask;
        ensure!(word == expected || !self.is_server, "the word is {word}, not {expected}");
        if self.kind.fetches() && self.is_client {
            let (fetched, expected) = (self.operations.drain()?, (self.done - 1) & mask);
            ensure!(fetched == expected, "the last operation fetched {fetched}, not {expected}");
        }
        Ok(())
    }
}

impl<L: Connection, O: Operations> Workload for OneSided<'_, L, O> {
    fn prepare(&mut self, seed: u64) -> Result<()> {
        self.done = 0;
        let is_get = self.kind == Kind::Get;
        pattern::fill_region(&self.memory.local, (!is_get).then_some(seed))?;
        pattern::fill_region(&self.memory.target, is_get.then_some(seed))?;
        self.operations.refresh(0)
    }

    fn run(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let numbers = self.done..self.done + meter.iterations();
        self.done = numbers.end;
        if matches!(self.kind, Kind::PutAndAnswer | Kind::AddAndAnswer) {
            return self.ping_pong(numbers, meter);
        }
        if self.is_client {
            for number in numbers {
                self.operations.post(number)?;
                meter.tick();
            }
            self.operations.drain()?;
            self.link.flush()?;
        }
        if self.is_passive {
            return Ok(());
        }
        if self.is_client {
            self.link.signal()?;
        }
        // The target makes progress throughout, which some transports need.
        if self.is_server { self.link.await_signal() } else { Ok(()) }
    }

    fn check(&mut self, seed: u64) -> Result<()> {
        let Memory { local, target } = &self.memory;
        match self.kind {
            Kind::PutAndAnswer => pattern::check_region(target, local.len() - 1, seed),
            Kind::Put if self.is_server => pattern::check_region(target, local.len(), seed),
            Kind::Get if self.is_client => {
                self.operations.collect()?;
                pattern::check_region(local, local.len(), seed)
            }
            Kind::Put | Kind::Get => Ok(()),
            _ => self.check_word(),
        }
    }

    fn progress(&mut self) -> Result<()> {
        if self.is_passive && self.is_server { Ok(()) } else { self.link.progress() }
    }
}
