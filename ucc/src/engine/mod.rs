//! The engine of one rank: tasks run in the order of issue, and those of one group together.
//!
//! Each group, or lone task, has a ticket, which is its sequence number. Tickets succeed in order
//! until something fails; then all later ones have failed, and their buffers are free. Tagged
//! messages stand outside that order.
#![allow(unsafe_code)]

#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod handle;
mod host_copies;
mod matcher;
mod on_stream;
mod requeue;
mod resources;
mod sequencer;
mod serve;
mod tagged;
mod task;
mod tombstone;
mod uneven;
mod watchers;

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rucx_ucp::Region;
use rucx_ucp::raw::Sleep;
use rucx_ucs::{Error, Result, Status};

pub(crate) use self::handle::{Handle, Ticket, WIRE_UP};
use self::requeue::Requeued;
pub(crate) use self::requeue::Withdrawal;
use self::resources::RankAddress;
pub(crate) use self::resources::Resources;
pub(crate) use self::sequencer::{Sequencer, failing_on_panic};
use self::tagged::Tagged;
pub(crate) use self::tagged::{TaggedMessage, TaggedState};
use self::task::OnStream;
pub(crate) use self::task::Task;
pub(crate) use self::tombstone::Tombstone;
pub(crate) use self::watchers::Watchers;
use crate::call::{Call, Layout, Message};
use crate::device::StreamExclusion;
use crate::error::{aborted, lost, timeout};
use crate::local::{ControlBlock, LocalRank, Peer, PointToPoint, TagClass};
use crate::worker::Worker;

/// A wait on shared memory progresses the worker only this often, as that may cost a system call.
const POLLS_PER_PROGRESS: u32 = 100;

struct Engine {
    /// `None` after a failure.
    protocols: Option<Pin<Box<dyn Future<Output = Result<Infallible>>>>>,
    local: Rc<LocalRank>,
    /// The tasks of the tickets behind the running one.
    queue: VecDeque<(Ticket, Task)>,
    /// The collectives of the running ticket that have not begun.
    collectives: VecDeque<(Call<'static>, Option<Box<Layout>>)>,
    /// Set if the running ticket is on a stream of the program.
    on_stream: Option<on_stream::Phase>,
    /// The last unfinished ticket that has device memory and is on no CUDA stream.
    off_stream: Option<(Ticket, StreamExclusion)>,
    issued: Ticket,
    /// The ticket after this one is running, if it has been issued.
    succeeded: Ticket,
    /// Unlike tickets, these count the same on every rank.
    collectives_issued: u64,
    tagged: Tagged,
    /// The watchers of the tickets that have not ended.
    watchers: BTreeMap<Ticket, Watchers>,
    /// The watchers of all that has ended, until the sequencer releases them.
    due: Watchers,
    /// Oldest first, for each sender.
    requeued: Vec<Requeued>,
    idle_polls: u32,
    /// A thread sleeps on the worker for this engine, and the neighbours know it.
    is_asleep: bool,
    _control: Arc<Region>,
}

// SAFETY: all holders of the `Rc` are in here, so it moves as a whole. The local rank and the protocols
// hold only `Send` values, and pointers to memory that is valid on any thread.
unsafe impl Send for Engine {}

impl Engine {
    /// Wire-up is the first ticket.
    fn new(resources: Resources, rank: usize, addresses: &[Vec<u8>]) -> Result<Self> {
        let parse = |(rank, address): (usize, &Vec<u8>)| {
            RankAddress::parse(address).map_err(|error| lost(rank, error))
        };
        let addresses = addresses.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
        let Resources { client, control: (slab, offset) } = resources;
        let context = client.worker().context().clone();
        let control = ControlBlock::new(slab.slice(offset, ControlBlock::LEN)?)?;
        let peers = addresses.iter().map(|peer| {
            let (address, is_near) =
                ((peer.worker.clone(), peer.id), peer.is_near(&addresses[rank]));
            Peer::new(address, is_near, peer.unexpected_limit, addresses.len())
        });
        let p2p = PointToPoint::new(client, control.clone(), rank, peers.collect());
        let local = Rc::new(LocalRank::new(p2p, context, control, rank, addresses.len()));
        let served = local.clone();
        Ok(Self {
            protocols: Some(Box::pin(async move { serve::serve(&served, addresses).await })),
            local,
            queue: VecDeque::new(),
            collectives: VecDeque::new(),
            on_stream: None,
            off_stream: None,
            issued: 1,
            succeeded: 0,
            collectives_issued: 0,
            tagged: Tagged::default(),
            watchers: BTreeMap::new(),
            due: Watchers::default(),
            requeued: Vec::new(),
            idle_polls: 0,
            is_asleep: false,
            _control: slab,
        })
    }

    /// Issues `tasks` as one group. The engine must not have failed.
    #[inline]
    fn submit(&mut self, tasks: impl IntoIterator<Item = Task>) -> Ticket {
        self.issued += 1;
        for task in tasks {
            self.collectives_issued += task.collectives();
            if self.issued == self.succeeded + 1 {
                self.begin(task);
            } else {
                self.queue.push_back((self.issued, task));
            }
        }
        self.issued
    }

    #[inline(always)]
    fn begin(&mut self, task: Task) {
        self.idle_polls = 0;
        match task {
            Task::Collective(call, layout) if self.local.is_busy.get() => {
                self.collectives.push_back((call, layout))
            }
            Task::Collective(call, layout) => self.begin_collective((call, layout)),
            Task::Message(message) => self.begin_message(message),
            Task::Tagged(message) => self.begin_tagged(*message),
            Task::OnStream(on_stream) => self.begin_on_stream(*on_stream),
        }
    }

    #[inline(never)]
    fn begin_message(&mut self, message: Message<'static>) {
        if self.has_failed() {
            return;
        }
        if !self.requeued.is_empty()
            && let Some(received) = self.receive_requeued(message)
        {
            return received.unwrap_or_else(|error| drop(self.local.p2p().fail(error)));
        }
        // SAFETY: a task's memory is valid until its ticket has ended, which takes an empty class or
        // a failure. `advance` finds any error as the stored failure.
        let _ = unsafe { self.local.p2p().post(TagClass::User, message) };
    }

    #[inline]
    fn begin_collective(&self, collective: (Call<'static>, Option<Box<Layout>>)) {
        self.local.next.set(Some(collective));
        self.local.is_busy.set(true);
    }

    fn worker(&self) -> Arc<Worker> {
        self.local.p2p().client().worker().clone()
    }

    #[inline]
    fn has_failed(&self) -> bool {
        self.local.p2p().failure().is_some()
    }

    fn failure(&self) -> Option<Error> {
        self.local.p2p().failure().cloned()
    }

    #[inline]
    fn has_work(&self) -> bool {
        self.unfinished() > 0 && self.protocols.is_some()
    }

    /// The tickets and tagged messages that have not ended.
    #[inline]
    fn unfinished(&self) -> u64 {
        self.issued - self.succeeded + self.tagged.pending as u64
    }

    #[inline]
    fn is_running(&self, handle: &Handle) -> bool {
        self.protocols.is_some()
            && match handle {
                Handle::Ticket(ticket) => self.succeeded < *ticket,
                Handle::Tagged(state) => state.outcome().is_none(),
            }
    }

    /// Keeps `watchers` until the operation has ended.
    fn watch(&mut self, handle: &Handle, watchers: Watchers) {
        match handle {
            _ if !self.is_running(handle) => self.due.append(watchers),
            Handle::Ticket(ticket) => self.watchers.entry(*ticket).or_default().append(watchers),
            Handle::Tagged(state) => state.watchers().append(watchers),
        }
    }

    /// Does what can be done without waiting, and says whether anything happened.
    #[inline]
    fn poll(&mut self) -> bool {
        let mut active = self.advance();
        self.idle_polls += u32::from(!active);
        if self.has_work()
            && (self.idle_polls >= POLLS_PER_PROGRESS
                || self.tagged.pending > 0
                || self.local.p2p().needs_progress())
        {
            active |= self.progress();
        }
        active
    }

    /// [`poll`](Self::poll), but it always progresses the worker.
    fn progress(&mut self) -> bool {
        self.idle_polls = 0;
        let active = self.local.p2p().progress();
        active | self.check_peers()
    }

    /// [`progress`](Self::progress), where another thread has driven the worker.
    fn catch_up(&mut self) -> bool {
        self.local.p2p().update();
        self.check_peers()
    }

    fn check_peers(&mut self) -> bool {
        if !self.local.p2p().has_any_peer_ended() {
            return self.advance();
        }
        let reports = self.local.p2p().peer_failure();
        // Data that arrived before the report is delivered first, however often the collective yields.
        let mut missing = self.find_awaited().into_iter();
        let has_left = missing.find(|&rank| self.local.p2p().has_left(rank));
        if let Some(error) =
            reports.or_else(|| has_left.map(|rank| lost(rank, Status::NotConnected.into())))
            && !self.local.is_yielding.get()
        {
            self.fail(error);
        }
        self.local.was_active.take()
    }

    #[inline]
    fn advance(&mut self) -> bool {
        if self.tagged.pending > 0 {
            self.advance_tagged();
        }
        if let Err(error) = self.run_tickets() {
            self.fail(error);
        }
        self.local.was_active.take()
    }

    #[inline]
    fn run_tickets(&mut self) -> Result<()> {
        if self.has_failed() {
            return self.failure().map_or(Ok(()), Err);
        }
        while let (true, Some(protocols)) = (self.succeeded < self.issued, &mut self.protocols) {
            if self.local.is_busy.get()
                && let Poll::Ready(Err(error)) =
                    protocols.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return Err(error);
            }
            if self.local.is_busy.get() {
                return self.local.p2p().reap(TagClass::User).map(drop);
            }
            if let Some(collective) = self.collectives.pop_front() {
                self.begin_collective(collective);
                continue;
            }
            if !self.local.p2p().reap(TagClass::User)? {
                break;
            }
            if self.on_stream.is_some() {
                if self.advance_on_stream()? {
                    continue;
                }
                break;
            }
            self.succeeded += 1;
            self.local.was_active.set(true);
            if self.off_stream.is_some() || !self.watchers.is_empty() || !self.queue.is_empty() {
                self.next_ticket()?;
            }
        }
        Ok(())
    }

    /// Releases what waited for the ticket that has just succeeded, and begins the next one.
    #[inline(never)]
    fn next_ticket(&mut self) -> Result<()> {
        if self.off_stream.is_some() {
            self.move_requeued_to_host()?;
        }
        self.off_stream.take_if(|(last, _)| *last == self.succeeded);
        if let Some(entry) = self.watchers.first_entry().filter(|it| *it.key() == self.succeeded) {
            self.due.append(entry.remove());
        }
        while let Some((_, task)) =
            self.queue.pop_front_if(|(ticket, _)| *ticket == self.succeeded + 1)
        {
            self.begin(task);
        }
        self.failure().map_or(Ok(()), Err)
    }

    /// Advances once more, and returns the ranks whose update in shared memory is still missing.
    fn find_awaited(&mut self) -> Vec<usize> {
        self.local.awaited.replace(Some(Vec::new()));
        let active = self.advance();
        self.local.was_active.set(active);
        self.local.awaited.take().unwrap_or_default()
    }

    /// Fails, unless the operation ends at the last moment.
    #[cold]
    fn time_out(&mut self, handle: &Handle) {
        self.progress();
        let mut awaited = self.find_awaited();
        if self.is_running(handle) {
            let awaited_by =
                |state: &Arc<TaggedState>| state.awaited(self.local.rank, self.local.size);
            match handle {
                Handle::Tagged(state) => awaited = awaited_by(state),
                Handle::Ticket(_) => {
                    awaited.extend(self.local.p2p().awaited());
                    awaited.extend(self.tagged_on_stream().flat_map(awaited_by));
                }
            }
            awaited.sort_unstable();
            awaited.dedup();
            self.fail(timeout(&awaited));
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        // First, so that no message is left in flight on memory that the protocols own.
        self.local.p2p().fail(error);
        self.protocols = None;
        self.abort_device();
        self.off_stream = None;
        self.local.next.take();
        self.queue.clear();
        self.requeued.clear();
        self.collectives.clear();
        self.abort_tagged();
        std::mem::take(&mut self.watchers).into_values().for_each(|it| self.due.append(it));
    }

    /// Permission to sleep, unless there is work.
    fn prepare_sleep(&mut self) -> Option<Sleep> {
        if self.progress() {
            return None;
        }
        let sleep = self.worker().lock().core.prepare_sleep();
        let sleep = sleep.map_err(|error| self.fail(error)).ok()??;
        self.announce_sleep().then_some(sleep)
    }

    /// Asks the neighbours to wake the worker, which is armed. False if there is work after all.
    fn announce_sleep(&mut self) -> bool {
        self.is_asleep = true;
        self.local.control.announce_sleep();
        // A neighbour that updated its control block before the flag was set has sent no wake-up.
        let is_idle = !self.catch_up() && self.has_work();
        if !is_idle {
            self.end_sleep();
        }
        is_idle
    }

    fn end_sleep(&mut self) {
        if std::mem::take(&mut self.is_asleep) {
            self.local.control.end_sleep();
        }
    }

    /// Ends the sleep of another thread, which must poll the engine again.
    #[cold]
    fn wake_sleeper(&mut self) {
        self.end_sleep();
        self.worker().lock().core.wake_sleepers();
    }

    /// The neighbours that may still be reading this rank's part of a finished collective.
    fn stragglers(&self) -> Vec<usize> {
        let (finished, p2p) = (self.local.control.finished(), self.local.p2p());
        let members = self.local.members.borrow();
        let behind = members.iter().filter(|member| {
            member.control.finished() < finished && !member.control.is_abandoned()
        });
        behind.map(|member| member.rank).filter(|&rank| !p2p.has_left(rank)).collect()
    }
}

impl Drop for Engine {
    /// The worker lives on, and must not keep a message on the protocols' memory.
    fn drop(&mut self) {
        if self.has_work() {
            self.fail(aborted(self.local.rank));
        }
    }
}
