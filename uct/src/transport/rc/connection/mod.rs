//! The sending side of one connection: admitting operations, staging them and posting them.

mod completion;
mod two_sided;
mod windows;

use std::collections::VecDeque;

use rucx_ucs::{Error, Result, Status};

use self::completion::Outcomes;
pub(super) use self::completion::{HeldSlot, Reply, Request};
use self::windows::Windows;
use super::RESERVED_SLOTS;
use super::handshake::{CloseNotice, Greeting, Session};
use super::outstanding::{Outstanding, Urgency};
use super::two_sided::TwoSided;
use super::tx_pools::TxPools;
use super::wire::{CREDIT_BATCH, CREDITS};
use crate::link::Link;
use crate::transport::Events;
use crate::transport::ib::{Chain, ExitGuard, Piece, QueuePair, Remote, SendFlags, Slot, Work};
use crate::{EndpointId, Event, Span, SpanMut};

bitflags::bitflags! {
    /// The resources that refused operations were waiting for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Shortage: u8 {
        const ROOM = 1;
        const CREDIT = 1 << 1;
        const BUFFER = 1 << 2;
        const WORD = 1 << 3;
        const READ = 1 << 4;
    }
}

pub(crate) struct Connection {
    pub(super) endpoint: EndpointId,
    pub(super) link: Link,
    pub(super) peer: Greeting,
    two_sided: Option<Box<TwoSided>>,
    // Both before the queue pair, which must outlast them.
    windows: Windows,
    exit_guard: Option<ExitGuard>,
    /// `None` once it is stopped, when the adapter has released every buffer.
    queue_pair: Option<QueuePair>,
    pub(super) number: u32,
    depth: usize,
    inline_bytes: usize,
    outstanding: Outstanding<Request>,
    outcomes: Outcomes,
    staged: Chain,
    batching: bool,
    /// For the next operation.
    flags: SendFlags,
    credits: u8,
    shortage: Shortage,
    /// One past the newest operation, and one past the newest copied one, which was reported
    /// complete when it was posted.
    operations_until: u64,
    copies_until: u64,
    /// One past the newest message among those.
    messages_until: u64,
    /// Whether a write has been posted since the last read that flushed.
    has_unflushed_writes: bool,
    /// The last byte of the newest such write to GPU memory, unless an operation that could signal
    /// the peer has followed it.
    gpu_byte: Option<Remote>,
    /// Flushes that wait for room for their read.
    unposted_flushes: VecDeque<u64>,
    wants_probe: bool,
    /// Whether the endpoint is on the interface's service list.
    listed: bool,
    /// Whether the queue pair is in the error state, or is to be put there; and why, once known.
    pub(super) failing: bool,
    pub(super) failure: Option<Error>,
    /// Every send and immediate that has come.
    pub(super) received: u64,
    /// The arrivals that used a credit and wait for delivery, and the credits that are yet to be
    /// returned.
    pub(super) undelivered: u8,
    pub(super) owed_credits: u8,
    /// Whether to return credits now, however few, because that send wakes the peer.
    owes_wake: bool,
}

impl Connection {
    #[allow(unsafe_code)]
    pub(super) fn new(endpoint: EndpointId, link: Link, session: Session) -> Self {
        let limits = session.queue_pair.limits();
        let depth = limits.depth - RESERVED_SLOTS;
        // SAFETY: the order of the fields and `take_queue_pair` both drop the guard first.
        let exit_guard = Some(unsafe { ExitGuard::new(&session.queue_pair, link.liveness()) });
        Self {
            two_sided: None,
            windows: Windows::default(),
            exit_guard,
            endpoint,
            link,
            peer: session.greeting,
            number: session.queue_pair.number(),
            queue_pair: Some(session.queue_pair),
            depth,
            inline_bytes: limits.inline_bytes,
            outstanding: Outstanding::new(depth),
            outcomes: Outcomes::default(),
            staged: Chain::default(),
            batching: false,
            flags: SendFlags::empty(),
            credits: CREDITS,
            shortage: Shortage::empty(),
            operations_until: 0,
            copies_until: 0,
            messages_until: 0,
            has_unflushed_writes: false,
            gpu_byte: None,
            unposted_flushes: VecDeque::new(),
            wants_probe: false,
            listed: false,
            failing: false,
            failure: None,
            received: 0,
            undelivered: 0,
            owed_credits: 0,
            owes_wake: false,
        }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.queue_pair.is_none()
    }

    pub(super) fn take_queue_pair(&mut self) -> Option<QueuePair> {
        self.exit_guard = None;
        self.queue_pair.take()
    }

    /// Ends the link of a stopped connection. A peer that lacks a message must not see a clean end.
    pub(super) fn close_link(self) {
        if self.has_undelivered() {
            self.link.abort();
        } else if let Err(error) = self.link.send(CloseNotice(self.received).pack()) {
            rucx_ucs::log!(debug, %error, "cannot send the close notice");
        }
    }

    #[inline]
    pub(super) fn is_batching(&self) -> bool {
        self.batching
    }

    /// Checks that one more operation fits, and that there is a credit if it needs one.
    #[inline(always)]
    pub(super) fn admit(&mut self, pools: &mut TxPools, needs_credit: bool) -> Result<()> {
        self.check_running()?;
        if !self.has_room(pools) {
            return Err(self.refuse(pools, Shortage::ROOM));
        }
        if needs_credit && self.credits == 0 {
            return Err(self.refuse(pools, Shortage::CREDIT));
        }
        Ok(())
    }

    #[inline]
    fn check_running(&self) -> Result<()> {
        if self.failing { Err(self.cause_of_failure()) } else { Ok(()) }
    }

    #[cold]
    pub(super) fn cause_of_failure(&self) -> Error {
        let unexplained = || Error::new(Status::EndpointFailure, "the queue pair has failed");
        self.failure.clone().unwrap_or_else(unexplained)
    }

    #[inline]
    fn has_room(&self, pools: &TxPools) -> bool {
        self.outstanding.len() < self.depth && pools.has_room_for_operation()
    }

    #[inline]
    pub(super) fn take_buffer(&mut self, pools: &mut TxPools) -> Result<Slot> {
        pools.buffers.take().ok_or_else(|| self.refuse(pools, Shortage::BUFFER))
    }

    #[inline]
    pub(super) fn take_word(&mut self, pools: &mut TxPools) -> Result<Slot> {
        pools.words.take().ok_or_else(|| self.refuse(pools, Shortage::WORD))
    }

    #[cold]
    fn refuse(&mut self, pools: &mut TxPools, shortage: Shortage) -> Error {
        self.shortage |= shortage;
        self.list(pools);
        Status::NoResource.into()
    }

    #[inline]
    pub(super) fn fits_inline(&self, len: usize) -> bool {
        len <= self.inline_bytes
    }

    /// Starts an admitted send or write of a copy of `head` and the `len` bytes of `body`, which
    /// are host memory.
    #[inline(always)]
    pub(super) fn start_copy(
        &mut self,
        pools: &mut TxPools,
        work: Work<'_>,
        head: &[u8],
        (body, len): (&[Span<'_>], usize),
        reply: Reply,
    ) -> Result<()> {
        let len = head.len() + len;
        if self.fits_inline(len) {
            let (id, flags) = self.enter_operation(pools, &work, HeldSlot::Nothing, false, reply);
            fill(self.staged.push_inline(id, work, flags, len), head, body);
        } else {
            let slot = self.take_buffer(pools)?;
            fill(pools.buffers.bytes_mut(&slot), head, body);
            let (piece, held) = (pools.buffers.piece(&slot, len), HeldSlot::Buffer(slot));
            let (id, flags) = self.enter_operation(pools, &work, held, false, reply);
            self.staged.push(id, work, flags, &[piece]);
        }
        self.post_unless_batching(pools);
        Ok(())
    }

    /// Starts an admitted operation on registered memory. `is_zcopy` says that some of it is the
    /// caller's.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        pools: &mut TxPools,
        work: Work<'_>,
        pieces: &[Piece],
        held: HeldSlot,
        is_zcopy: bool,
        reply: Reply,
    ) {
        let (id, flags) = self.enter_operation(pools, &work, held, is_zcopy, reply);
        self.staged.push(id, work, flags, pieces);
        self.post_unless_batching(pools);
    }

    #[inline(always)]
    fn enter_operation(
        &mut self,
        pools: &mut TxPools,
        work: &Work<'_>,
        held: HeldSlot,
        is_zcopy: bool,
        reply: Reply,
    ) -> (u64, SendFlags) {
        let request = Request::new(work, held, is_zcopy, reply);
        self.credits -= u8::from(request.takes_receive);
        if request.takes_receive {
            // The peer may treat this operation as the signal to revoke the key, so the byte must
            // not be read later.
            self.gpu_byte = None;
        }
        self.has_unflushed_writes |= !matches!(work, Work::Send | Work::Read(_));
        self.operations_until = self.outstanding.next_number() + 1;
        if !is_zcopy && request.reply.token().is_none() {
            self.copies_until = self.operations_until;
            if let (Work::Send, Some(guard)) = (work, &self.exit_guard) {
                self.messages_until = self.operations_until;
                guard.set(true);
            }
        }
        let urgency = request.urgency(pools);
        let (id, flags) = self.enter(pools, request, urgency);
        (id, flags | std::mem::replace(&mut self.flags, SendFlags::empty()))
    }

    /// The id and flags with which to stage `request`.
    #[inline(always)]
    fn enter(
        &mut self,
        pools: &mut TxPools,
        request: Request,
        urgency: Urgency,
    ) -> (u64, SendFlags) {
        let id =
            (self.endpoint.index() as u64) << 32 | u64::from(self.outstanding.next_number() as u32);
        pools.outstanding += 1;
        let signalled = self.outstanding.push(request.into_record(), urgency);
        pools.signals += usize::from(signalled);
        (id, if signalled { SendFlags::SIGNALLED } else { SendFlags::empty() })
    }

    /// Stages a signalled request of the transport's own.
    fn stage_own(&mut self, pools: &mut TxPools, work: Work<'_>, pieces: &[Piece]) {
        let request = Request::new(&work, HeldSlot::Nothing, false, Reply::None);
        let (id, flags) = self.enter(pools, request, Urgency::Now);
        self.staged.push(id, work, flags, pieces);
    }

    /// Stages an empty write, which only produces a completion. It needs no key and no buffer at
    /// the peer.
    fn stage_signal(&mut self, pools: &mut TxPools) {
        self.wants_probe = false;
        self.stage_own(pools, Work::Write(Remote::default()), &[]);
    }

    fn has_room_for_own(&self, pools: &TxPools) -> bool {
        self.outstanding.len() + 1 < self.depth + RESERVED_SLOTS && pools.has_room_for_own()
    }

    #[inline(always)]
    fn post_unless_batching(&mut self, pools: &mut TxPools) {
        if !self.batching {
            self.post(pools);
        }
    }

    /// Posts what is staged. If that fails, the operations end with the connection.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn post(&mut self, pools: &mut TxPools) {
        let (count, Some(queue_pair)) = (self.staged.len(), &mut self.queue_pair) else { return };
        if self.outstanding.signal_before_post(count) {
            self.staged.signal_last();
            pools.signals += 1;
        }
        // SAFETY: `outstanding` keeps each request's buffer until it has ended, the caller's memory is
        // valid until we report that it has, and nothing reads the discarded results.
        if let Err(error) = unsafe { queue_pair.post(&mut self.staged) } {
            self.fail_to_post(pools, count, error);
        }
    }

    #[cold]
    fn fail_to_post(&mut self, pools: &mut TxPools, count: usize, error: Error) {
        self.outcomes.fail_from(self.outstanding.next_number() - count as u64);
        self.fail(pools, Some(error.with_status(Status::EndpointFailure)));
    }

    pub(super) fn set_batching(&mut self, pools: &mut TxPools, batching: bool) -> Result<()> {
        self.batching = batching;
        self.check_running()?;
        if batching {
            self.list(pools);
        } else {
            self.post(pools);
        }
        Ok(())
    }

    /// Writes and sends are carried out in order. Only reads and atomics can be overtaken.
    pub(super) fn fence(&mut self) {
        self.flags = SendFlags::FENCE;
    }

    /// Notes a write of `len` bytes to a GPU. A read of host memory does not wait for that on the
    /// peer's bus, so the next flush reads the write's last byte.
    pub(super) fn wrote_to_gpu(&mut self, at: Remote, len: usize) {
        self.gpu_byte = Some(Remote { address: at.address + len as u64 - 1, ..at });
    }

    /// Call before an admitted write or atomic that will not replace `gpu_byte`. Under another key
    /// that operation may be the flag on which the peer revokes the GPU region, so the byte is read
    /// first, and the operation is fenced behind the read.
    #[inline]
    pub(super) fn read_back_before(&mut self, pools: &mut TxPools, next: Remote) {
        if let Some(at) = self.gpu_byte.take_if(|at| at.key != next.key) {
            // With the admitted operation, this takes at most one of the reserved slots.
            self.stage_own(pools, Work::Read(at), &[pools.discard.first_byte()]);
            self.post_unless_batching(pools);
            self.fence();
        }
    }

    /// Starts a flush. False if there is nothing to wait for.
    ///
    /// An acknowledged write may still be on its way from the peer's adapter to its memory. A read
    /// cannot pass it there, so one follows.
    pub(super) fn flush(&mut self, pools: &mut TxPools, token: u64) -> Result<bool> {
        self.check_running()?;
        if self.has_unflushed_writes {
            self.unposted_flushes.push_back(token);
        } else if self.operations_until > self.outstanding.ended() {
            self.outcomes.add_flush(self.operations_until, token);
            self.outstanding.await_until(self.operations_until);
        } else {
            return Ok(false);
        }
        self.post_pending(pools, true);
        self.list(pools);
        Ok(true)
    }

    /// Requests a completion for all that has been posted, or for an empty write if nothing has.
    pub(super) fn probe(&mut self, pools: &mut TxPools) {
        self.wants_probe = true;
        self.list(pools);
    }

    /// Requests a completion that frees every slot, with no further operation.
    pub(super) fn reclaim_slots(&mut self, pools: &mut TxPools) {
        self.outstanding.await_until(self.outstanding.next_number());
        if self.outstanding.lacks_signal() {
            self.list(pools);
        }
    }

    /// Requests completions for the copied operations, and returns whether any is outstanding.
    pub(super) fn flush_copies(&mut self, pools: &mut TxPools) -> bool {
        if self.copies_until > self.outstanding.ended() && !self.link.liveness().is_peer_connected()
        {
            return false;
        }
        self.outstanding.await_until(self.copies_until);
        self.post_pending(pools, true);
        !self.failing && self.copies_until > self.outstanding.ended()
    }

    /// Takes credits back, unless the peer returns more than it had.
    #[inline(always)]
    pub(super) fn add_credits(&mut self, count: u8) -> bool {
        let is_possible = count <= CREDITS - self.credits;
        if is_possible {
            self.credits += count;
        }
        is_possible
    }

    /// Whether the peer may send one more message or immediate.
    #[inline(always)]
    pub(super) fn peer_has_credit(&self) -> bool {
        self.undelivered + self.owed_credits < CREDITS
    }

    /// Notes that a message or an immediate is being delivered.
    #[inline(always)]
    pub(super) fn delivered(&mut self, pools: &mut TxPools) {
        self.undelivered -= 1;
        self.owed_credits += 1;
        if self.owed_credits >= CREDIT_BATCH || self.failing {
            self.list(pools);
        }
    }

    /// Wakes the peer after the earlier writes have landed, since RDMA writes raise no event there.
    pub(super) fn wake_peer(&mut self, pools: &mut TxPools) {
        self.owes_wake = true;
        self.list(pools);
        self.post_pending(pools, false);
    }

    fn must_return_credits(&self) -> bool {
        self.owed_credits >= CREDIT_BATCH || self.owes_wake
    }

    /// Marks the connection to be stopped. The first `error` is the one that counts.
    #[cold]
    pub(super) fn fail(&mut self, pools: &mut TxPools, error: Option<Error>) {
        self.failing = true;
        self.failure = self.failure.take().or(error);
        self.list(pools);
    }

    #[inline]
    fn list(&mut self, pools: &mut TxPools) {
        if !std::mem::replace(&mut self.listed, true) {
            pools.service_list.push(self.endpoint);
        }
    }

    /// Does the connection's deferred work: posting, returning credits and reporting room. True if
    /// it must stay on the service list.
    pub(super) fn service(&mut self, pools: &mut TxPools, events: &mut Events) -> bool {
        let has_two_sided_work = self.progress_two_sided(pools, events);
        self.post_pending(pools, false);
        let mut relieved = Shortage::empty();
        relieved.set(Shortage::ROOM, self.has_room(pools));
        relieved.set(Shortage::CREDIT, self.credits > 0);
        relieved.set(Shortage::BUFFER, pools.buffers.has_more());
        relieved.set(Shortage::WORD, pools.words.has_more());
        relieved.set(Shortage::READ, self.has_room_for_read());
        if self.shortage.intersects(relieved) && !self.failing {
            self.shortage -= relieved;
            events.push(Event::Writable { endpoint: self.endpoint });
        }
        self.listed = !self.failing
            && (self.batching
                || has_two_sided_work
                || self.wants_probe
                || self.must_return_credits()
                || !self.shortage.is_empty()
                || !self.unposted_flushes.is_empty()
                || !self.windows.closing.is_empty()
                || (self.outstanding.lacks_signal() && !self.outstanding.is_signal_under_way()));
        self.listed
    }

    /// Posts what is staged and, as far as there is room, the transport's own requests. Unless
    /// `urgent`, a missing signalled request waits for the outstanding one, since a later operation
    /// may be signalled anyway.
    fn post_pending(&mut self, pools: &mut TxPools, urgent: bool) {
        if self.failing {
            return;
        }
        if self.must_return_credits() && self.has_room_for_own(pools) {
            self.owes_wake = false;
            let piece = pools.number(std::mem::take(&mut self.owed_credits));
            self.stage_own(pools, Work::Send, &[piece]);
        }
        if !self.unposted_flushes.is_empty() && self.has_room_for_own(pools) {
            // Any read makes the peer's adapter finish its earlier writes to host memory.
            let at = self.gpu_byte.take().unwrap_or(self.peer.flush_word);
            self.stage_own(pools, Work::Read(at), &[pools.discard.first_byte()]);
            (self.has_unflushed_writes, self.operations_until) =
                (false, self.outstanding.next_number());
            for token in self.unposted_flushes.drain(..) {
                self.outcomes.add_flush(self.operations_until, token);
            }
        }
        self.stage_invalidations(pools);
        self.post(pools);
        let signal_is_due =
            self.outstanding.lacks_signal() && (urgent || !self.outstanding.is_signal_under_way());
        if (signal_is_due || self.wants_probe) && !self.failing && self.has_room_for_own(pools) {
            self.stage_signal(pools);
            self.post(pools);
        }
    }

    /// Puts the queue pair into the error state, and posts a request behind all others. Once that
    /// has ended, so have they. False if no completion can be expected.
    pub(super) fn begin_drain(&mut self, pools: &mut TxPools) -> bool {
        self.failing = true;
        self.outcomes.fail_from(self.outstanding.next_number() - self.staged.len() as u64);
        self.staged.clear();
        let Some(queue_pair) = &mut self.queue_pair else { return false };
        if let Err(error) = queue_pair.fail() {
            rucx_ucs::log!(warn, "{error}");
            return false;
        }
        if self.outstanding.len() > 0 {
            // Keep the connection's original error if this post fails.
            let failure = self.failure.clone();
            self.stage_signal(pools);
            self.post(pools);
            self.failure = failure;
        }
        true
    }

    pub(super) fn is_drained(&self) -> bool {
        self.outstanding.len() == 0
    }
}

#[inline(always)]
fn fill(bytes: &mut [u8], head: &[u8], body: &[Span<'_>]) {
    let (front, rest) = bytes.split_at_mut(head.len());
    front.copy_from_slice(head);
    SpanMut::from(rest).gather(body).expect("the core checked the pieces");
}
