//! A rank's local state, which the protocols work with, and their ways of waiting.
//!
//! The protocols are `async` only so that they can be suspended. No waker is involved:
//! the engine polls them until they end, and sleeps on the worker when they report no activity.
#![allow(unsafe_code)]

mod control_block;
mod device_staging;
mod p2p;

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::task::Poll;

use rucx_ucp::{Context, RegionSlice, RemoteKey, Span};
use rucx_ucs::{Result, Waiter};

pub(crate) use self::control_block::{ControlBlock, KeySlot, MAX_PAYLOAD, Neighbour};
pub(crate) use self::device_staging::{download, run_in_chunks, store};
pub(crate) use self::p2p::{Connection, MAX_RECORD, Peer, PointToPoint, TagClass, check_message};
use crate::DataType;
use crate::call::{Buffer, Call, Layout, Message};
use crate::device::Accelerator;
use crate::memory::WritableSpan;

/// How often a new wait polls a control block before it returns to the engine. That takes about as
/// long as moving a cache line between cores, which is all that ranks in step wait for.
const FIRST_SPINS: u32 = 1000;

pub(crate) struct LocalRank {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) context: Context,
    pub(crate) control: ControlBlock,
    p2p: RefCell<PointToPoint>,
    pub(crate) accelerator: Accelerator,
    /// The ranks of this host, once they are known.
    pub(crate) members: RefCell<Vec<Neighbour>>,
    /// The collective that the engine wants run next.
    pub(crate) next: Cell<Option<(Call<'static>, Option<Box<Layout>>)>>,
    /// The collective has yielded, and can go on without any other rank.
    pub(crate) is_yielding: Cell<bool>,
    /// A collective has begun and has not finished.
    pub(crate) is_busy: Cell<bool>,
    /// A protocol has made progress since the engine last checked.
    pub(crate) was_active: Cell<bool>,
    /// While this is `Some`, a wait adds the ranks that it is blocked on.
    pub(crate) awaited: RefCell<Option<Vec<usize>>>,
}

/// The neighbours that a wait has not yet seen ready.
pub(crate) struct NeighbourWait<'a> {
    members: &'a [Neighbour],
    is_new: bool,
}

impl<'a> NeighbourWait<'a> {
    #[inline]
    pub(crate) fn new(members: &'a [Neighbour]) -> Self {
        Self { members, is_new: true }
    }

    /// Ready once `ready` has held for the control block of each.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        local: &LocalRank,
        ready: impl Fn(&ControlBlock) -> bool,
    ) -> Poll<()> {
        while let [first, rest @ ..] = self.members {
            if !ready(&first.control) && !self.spin(local, &ready) {
                return Poll::Pending;
            }
            self.members = rest;
            local.was_active.set(true);
        }
        Poll::Ready(())
    }

    /// Whether the first neighbour has become ready.
    #[inline]
    fn spin(&mut self, local: &LocalRank, ready: &impl Fn(&ControlBlock) -> bool) -> bool {
        let spins = if self.is_new && !Waiter::is_cpu_contended() { FIRST_SPINS } else { 0 };
        if (0..spins).any(|_| ready(&self.members[0].control)) {
            return true;
        }
        self.is_new = false;
        let missing = self.members.iter().filter(|member| !ready(&member.control));
        local.report(missing.map(|member| member.rank));
        false
    }
}

impl LocalRank {
    pub(crate) fn new(
        p2p: PointToPoint,
        context: Context,
        control: ControlBlock,
        rank: usize,
        size: usize,
    ) -> Self {
        Self {
            rank,
            size,
            context,
            control,
            p2p: RefCell::new(p2p),
            accelerator: Accelerator::default(),
            members: RefCell::default(),
            next: Cell::new(None),
            is_yielding: Cell::new(false),
            is_busy: Cell::new(true),
            was_active: Cell::new(false),
            awaited: RefCell::new(None),
        }
    }

    #[inline]
    pub(crate) fn p2p(&self) -> RefMut<'_, PointToPoint> {
        self.p2p.borrow_mut()
    }

    /// Waits until `ready` has held for the control block of each of `members`.
    #[inline]
    pub(crate) fn wait_for(
        &self,
        members: &[Neighbour],
        ready: impl Fn(&ControlBlock) -> bool,
    ) -> impl Future<Output = ()> {
        let mut missing = NeighbourWait::new(members);
        poll_fn(move |_| missing.poll(self, &ready))
    }

    /// Waits until `attempt`, which needs something of `rank`, has an answer.
    pub(crate) fn poll_for<T>(
        &self,
        rank: usize,
        mut attempt: impl FnMut(&mut PointToPoint) -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |_| {
            let Some(answer) = attempt(&mut self.p2p()).transpose() else {
                self.p2p().expect_traffic();
                self.report([rank]);
                return Poll::Pending;
            };
            self.was_active.set(true);
            Poll::Ready(answer)
        })
    }

    /// Maps an allocation of `rank`.
    pub(crate) async fn map(&self, rank: usize, key: &RemoteKey) -> Result<RegionSlice> {
        self.poll_for(rank, |p2p| p2p.map(rank, key)).await
    }

    /// Posts messages to and from ranks, and waits for them all.
    pub(crate) async fn exchange<'a>(
        &self,
        class: TagClass,
        sends: impl IntoIterator<Item = (usize, Span<'a>)>,
        receives: impl IntoIterator<Item = (usize, WritableSpan<'a>)>,
    ) -> Result<()> {
        let receives = receives.into_iter().map(|(peer, sink)| (peer, Buffer::Receive(sink)));
        let sends = sends.into_iter().map(|(peer, span)| (peer, Buffer::Send(span)));
        for (peer, buffer) in receives.chain(sends) {
            // SAFETY: the buffers outlive this future. It ends only once the class is empty or the
            // communicator has failed, and the engine abandons every transfer before it drops a protocol.
            unsafe { self.p2p().post(class, Message { peer, data_type: DataType::U8, buffer }) }?;
        }
        self.was_active.set(true);
        poll_fn(|_| match self.p2p().reap(class) {
            Ok(false) => Poll::Pending,
            reaped => Poll::Ready(reaped),
        })
        .await?;
        self.was_active.set(true);
        Ok(())
    }

    /// Waits for every copy and job of the accelerator, or for its timeout.
    pub(crate) async fn wait_for_device(&self) -> Result<()> {
        while !self.accelerator.poll()? {
            std::thread::yield_now();
            self.yield_now().await;
        }
        Ok(())
    }

    /// Returns to the engine once, so that it can check for a deadline or an abort.
    pub(crate) fn yield_now(&self) -> impl Future<Output = ()> {
        self.yield_after(1, 1)
    }

    /// [Yields](Self::yield_now) if the work just `done` was a whole `burst`.
    pub(crate) fn yield_after(&self, done: usize, burst: usize) -> impl Future<Output = ()> {
        let mut is_due = done >= burst;
        poll_fn(move |_| {
            self.was_active.set(true);
            self.is_yielding.set(is_due);
            if std::mem::take(&mut is_due) { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    /// Records the ranks that a wait is blocked on, if the engine is collecting them.
    #[inline]
    pub(crate) fn report(&self, ranks: impl IntoIterator<Item = usize>) {
        if let Some(awaited) = &mut *self.awaited.borrow_mut() {
            awaited.extend(ranks);
        }
    }
}
