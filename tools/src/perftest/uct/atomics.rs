//! `add_lat`, `add_mr`, `fadd`, `swap` and `cswap`. Each operation raises the word by one, so it
//! ends at their number.

use std::sync::atomic::Ordering::Acquire;

use anyhow::{Result, ensure};
use rucx_uct::{AtomicOp, Failed, Region, RemoteKey, Width};

use super::link::{self, Link, Window};
use crate::perftest::{Meter, Session, Shape, Workload};

#[derive(Clone, Copy)]
pub(super) enum Atomic {
    Add,
    /// Each side polls its word, and then adds to the other's.
    AddAndAnswer,
    /// The operation that raises a word which holds the given value.
    Fetch(fn(u64) -> AtomicOp),
}

pub(super) fn run(session: &mut Session, atomic: Atomic) -> Result<()> {
    let link = Link::connect(session)?;
    let shape =
        if matches!(atomic, Atomic::AddAndAnswer) { Shape::PingPong } else { Shape::Stream };
    let op = if let Atomic::Fetch(op) = atomic { op(0) } else { AtomicOp::Add(1) };
    for size in session.params.sizes() {
        let width = match size.bytes() {
            4 => Width::U32,
            8 => Width::U64,
            bytes => misuse!("an atomic has 4 or 8 bytes, not {bytes}"),
        };
        ensure!(
            link.interface.attributes().atomics(width).contains(op.kind()),
            "{} lacks this atomic at {} bytes; `rucx info -d` shows what it has",
            link.interface.resource(),
            width.bytes(),
        );
        let (target, key) = link.target(session, width.bytes())?;
        let window = Window::new(0, session.params.outstanding(1));
        let mut test = Atomics { link: &link, atomic, width, target, key, window, done: 0 };
        session.measure(link.transport(), width.bytes(), shape, &mut test)?;
    }
    Ok(())
}

struct Atomics<'a> {
    link: &'a Link,
    atomic: Atomic,
    width: Width,
    target: Region,
    key: RemoteKey,
    /// The values that the latest operations fetched.
    window: Window<u64>,
    /// The operations since the word was cleared.
    done: u64,
}

impl Atomics<'_> {
    /// What the word holds after `count` operations.
    fn after(&self, count: u64) -> u64 {
        if self.width == Width::U32 { (count as u32).into() } else { count }
    }

    #[inline(always)]
    fn word(&self) -> Option<u64> {
        match self.width {
            Width::U32 => self.target.atomic_u32(0).map(|word| word.load(Acquire).into()).ok(),
            Width::U64 => self.target.atomic_u64(0).map(|word| word.load(Acquire)).ok(),
        }
    }

    #[inline(always)]
    fn post(&mut self, old: u64) -> Result<()> {
        let Self { link, width, ref key, .. } = *self;
        match self.atomic {
            Atomic::Fetch(op) => self.window.start(link, |spare| {
                let request = link.endpoint.atomic_fetch(op(old), width, key, 0);
                request.map_err(|error| Failed::new(error, spare))
            }),
            _ => link.post(|| link.endpoint.atomic_post(AtomicOp::Add(1), width, key, 0)),
        }
    }
}

impl Workload for Atomics<'_> {
    fn prepare(&mut self, _: u64) -> Result<()> {
        self.done = 0;
        link::fill(&self.target, None)
    }

    fn run(&mut self, meter: &mut Meter<'_>) -> Result<()> {
        let (link, numbers) = (self.link, self.done..self.done + meter.iterations());
        self.done = numbers.end;
        if matches!(self.atomic, Atomic::AddAndAnswer) {
            for old in numbers {
                let new = Some(self.after(old + 1));
                if !link.is_client {
                    link.wait(|| self.word() == new)?;
                }
                self.post(old)?;
                meter.tick();
                if link.is_client {
                    link.wait(|| self.word() == new)?;
                }
            }
            return link.flush();
        }
        if link.is_client {
            for old in numbers {
                self.post(old)?;
                link.pace(old)?;
                meter.tick();
            }
            self.window.drain(link)?;
        }
        link.end_one_sided()
    }

    fn check(&mut self, _: u64) -> Result<()> {
        let (word, expected) = (self.word().unwrap_or(0), self.after(self.done));
        ensure!(word == expected || !self.link.is_server, "the word is {word}, not {expected}");
        if matches!(self.atomic, Atomic::Fetch(_)) && self.link.is_client {
            let expected = self.after(self.done - 1);
            let fetched = self.window.drain(self.link)?.last().copied().unwrap_or(0);
            ensure!(fetched == expected, "the last operation fetched {fetched}, not {expected}");
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        self.link.progress()
    }
}
