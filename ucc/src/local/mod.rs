//! What the protocols work with, and the ways in which they wait.
//!
//! The protocols are `async` only so that they can be put down in the middle. No waker is involved:
//! the engine polls them until they end, and sleeps on the worker when they report no activity.
#![allow(unsafe_code)]

mod control_block;
mod fabric;

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::task::Poll;

use rucx_ucp::{Context, RegionSlice, RemoteKey, Span};
use rucx_ucs::{Result, Waiter};

pub(crate) use self::control_block::{ControlBlock, KeySlot, MAX_PAYLOAD, Neighbour};
pub(crate) use self::fabric::{Connection, Fabric, MAX_RECORD, Peer, TagClass, check_message};
use crate::DataType;
use crate::call::{Buffer, Call, Layout, Message};
use crate::device::Accelerator;
use crate::memory::Sink;

/// How often a new wait looks at a word before it returns to the engine. That takes about as long
/// as a cache line's journey between cores, which is all that ranks in step wait for.
const FIRST_LOOKS: u32 = 1000;

pub(crate) struct LocalRank {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) context: Context,
    pub(crate) control: ControlBlock,
    fabric: RefCell<Fabric>,
    pub(crate) accelerator: Accelerator,
    /// The ranks of this host, once they are known.
    pub(crate) members: RefCell<Vec<Neighbour>>,
    /// The collective that the engine wants run next.
    pub(crate) next: Cell<Option<(Call<'static>, Option<Box<Layout>>)>>,
    /// The collective has stopped of its own accord, and can go on without any other rank.
    pub(crate) is_pausing: Cell<bool>,
    /// A collective has been handed over and has not finished.
    pub(crate) is_busy: Cell<bool>,
    /// Something has moved since the engine last asked.
    pub(crate) was_active: Cell<bool>,
    /// While this is `Some`, a wait adds the ranks that it lacks.
    pub(crate) inquiry: RefCell<Option<Vec<usize>>>,
}

/// The neighbours that a wait has not yet seen ready.
pub(crate) struct Missing<'a> {
    members: &'a [Neighbour],
    is_new: bool,
}

impl<'a> Missing<'a> {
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
            if !ready(&first.control) && !self.look_again(local, &ready) {
                return Poll::Pending;
            }
            self.members = rest;
            local.was_active.set(true);
        }
        Poll::Ready(())
    }

    /// Whether the first neighbour has become ready.
    #[inline]
    fn look_again(&mut self, local: &LocalRank, ready: &impl Fn(&ControlBlock) -> bool) -> bool {
        let looks = if self.is_new && !Waiter::is_crowded() { FIRST_LOOKS } else { 0 };
        if (0..looks).any(|_| ready(&self.members[0].control)) {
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
        fabric: Fabric,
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
            fabric: RefCell::new(fabric),
            accelerator: Accelerator::default(),
            members: RefCell::default(),
            next: Cell::new(None),
            is_pausing: Cell::new(false),
            is_busy: Cell::new(true),
            was_active: Cell::new(false),
            inquiry: RefCell::new(None),
        }
    }

    #[inline]
    pub(crate) fn fabric(&self) -> RefMut<'_, Fabric> {
        self.fabric.borrow_mut()
    }

    /// Waits until `ready` has held for the control block of each of `members`.
    #[inline]
    pub(crate) fn wait_for(
        &self,
        members: &[Neighbour],
        ready: impl Fn(&ControlBlock) -> bool,
    ) -> impl Future<Output = ()> {
        let mut missing = Missing::new(members);
        poll_fn(move |_| missing.poll(self, &ready))
    }

    /// Waits until `attempt`, which needs something of `rank`, has an answer.
    pub(crate) fn ask<T>(
        &self,
        rank: usize,
        mut attempt: impl FnMut(&mut Fabric) -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |_| {
            let Some(answer) = attempt(&mut self.fabric()).transpose() else {
                self.fabric().expect_traffic();
                self.report([rank]);
                return Poll::Pending;
            };
            self.was_active.set(true);
            Poll::Ready(answer)
        })
    }

    /// Maps an allocation of `rank`.
    pub(crate) async fn map(&self, rank: usize, key: &RemoteKey) -> Result<RegionSlice> {
        self.ask(rank, |fabric| fabric.map(rank, key)).await
    }

    /// Posts messages to and from ranks, and waits for them all.
    pub(crate) async fn exchange<'a>(
        &self,
        class: TagClass,
        sends: impl IntoIterator<Item = (usize, Span<'a>)>,
        receives: impl IntoIterator<Item = (usize, Sink<'a>)>,
    ) -> Result<()> {
        let receives = receives.into_iter().map(|(peer, sink)| (peer, Buffer::Receive(sink)));
        let sends = sends.into_iter().map(|(peer, span)| (peer, Buffer::Send(span)));
        for (peer, buffer) in receives.chain(sends) {
            // SAFETY: the buffers outlive this future. It ends only once the class is empty or the
            // fabric has failed, and the engine fails the fabric before it drops a busy protocol.
            unsafe {
                self.fabric().post(class, Message { peer, data_type: DataType::U8, buffer })
            }?;
        }
        self.was_active.set(true);
        poll_fn(|_| match self.fabric().reap(class) {
            Ok(false) => Poll::Pending,
            reaped => Poll::Ready(reaped),
        })
        .await?;
        self.was_active.set(true);
        Ok(())
    }

    /// Lets a deadline or an abort have its turn.
    pub(crate) fn pause(&self) -> impl Future<Output = ()> {
        self.pause_after(1, 1)
    }

    /// [Pauses](Self::pause) if the work just `done` was a whole `burst`.
    pub(crate) fn pause_after(&self, done: usize, burst: usize) -> impl Future<Output = ()> {
        let mut is_due = done >= burst;
        poll_fn(move |_| {
            self.was_active.set(true);
            self.is_pausing.set(is_due);
            if std::mem::take(&mut is_due) { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    /// Names the ranks that a wait lacks, if the engine is asking.
    #[inline]
    pub(crate) fn report(&self, ranks: impl IntoIterator<Item = usize>) {
        if let Some(awaited) = &mut *self.inquiry.borrow_mut() {
            awaited.extend(ranks);
        }
    }
}
