//! A connection's open windows, through each of which its peer may read one buffer.
//!
//! A window's token completes, always with success, once the peer has no more access: when a
//! request has invalidated the window, or when it has been destroyed.

use std::collections::VecDeque;

use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use super::{Connection, HeldSlot, Reply, Request, TxPools};
use crate::Span;
use crate::transport::Events;
use crate::transport::ib::{MemoryRegion, MemoryWindow, Work};
use crate::transport::rc::outstanding::Urgency;

const MAX_OPEN: usize = 4096;

#[derive(Default)]
pub(super) struct Windows {
    open: FxHashMap<u64, Open>,
    /// The tokens of those whose invalidation waits for room.
    pub(super) closing: VecDeque<u64>,
}

struct Open {
    window: MemoryWindow,
    /// One past the newest request that names it.
    named_until: u64,
    is_closing: bool,
}

impl Windows {
    /// Ends a window whose invalidation has completed.
    pub(super) fn recycle(&mut self, token: u64, pools: &mut TxPools, events: &mut Events) {
        if let Some(open) = self.open.remove(&token) {
            pools.give_back_window(open.window);
            events.complete(token, Ok(0));
        }
    }
}

fn check_count(open: usize) -> Result<()> {
    if open < MAX_OPEN {
        return Ok(());
    }
    Err(Error::new(Status::ExceedsLimit, "the connection has too many open windows"))
}

impl Connection {
    /// Stages the binding of a window, which the next post takes along, and returns its key.
    pub(crate) fn open_window(
        &mut self,
        pools: &mut TxPools,
        (region, memory): (&MemoryRegion, Span<'_>),
        token: u64,
    ) -> Result<u32> {
        check_count(self.windows.open.len())?;
        self.admit(pools, false)?;
        let mut window = pools.take_window()?;
        let binding = window.bind(region, memory);
        let named_until = self.stage_for_window(pools, Work::Bind(&binding), Reply::None);
        self.operations_until = named_until;
        let key = window.key();
        self.windows.open.insert(token, Open { window, named_until, is_closing: false });
        self.list(pools);
        Ok(key)
    }

    /// Opens a window that this worker serves by two-sided transfers, and returns its number.
    pub(crate) fn open_two_sided_window(
        &mut self,
        memory: Span<'static>,
        local_key: u32,
        token: u64,
    ) -> Result<u32> {
        self.check_running()?;
        let server = &mut self.two_sided.get_or_insert_default().server;
        check_count(server.open_windows()).map(|()| server.open(memory, local_key, token))
    }

    pub(crate) fn close_window(&mut self, pools: &mut TxPools, token: u64) {
        if let Some(open) = self.windows.open.get_mut(&token).filter(|open| !open.is_closing) {
            open.is_closing = true;
            self.windows.closing.push_back(token);
            self.post_pending(pools, false);
        } else if let Some(two_sided) = &mut self.two_sided {
            two_sided.server.close(token);
        }
        self.list(pools);
    }

    pub(super) fn stage_invalidations(&mut self, pools: &mut TxPools) {
        while self.has_room(pools)
            && let Some(token) = self.windows.closing.pop_front()
        {
            let Some(open) = self.windows.open.get_mut(&token) else { continue };
            open.named_until = self.outstanding.next_number() + 1;
            let work = Work::Invalidate(open.window.key());
            self.stage_for_window(pools, work, Reply::Window(token));
        }
    }

    /// Binds and invalidations are always signalled, so that cancelling seldom has to wait for
    /// their completion.
    fn stage_for_window(&mut self, pools: &mut TxPools, work: Work<'_>, reply: Reply) -> u64 {
        let request = Request::new(&work, HeldSlot::Nothing, true, reply);
        let (id, flags) = self.enter(pools, request, Urgency::Now);
        self.staged.push(id, work, flags, &[]);
        self.outstanding.next_number()
    }

    /// Whether the token belongs to a window whose bind or invalidation is outstanding.
    pub(crate) fn is_window_busy(&mut self, pools: &mut TxPools, token: u64) -> bool {
        let ended = self.outstanding.ended();
        let is_busy = self.windows.open.get(&token).is_some_and(|open| open.named_until > ended);
        if is_busy && !self.failing {
            self.post(pools);
        }
        is_busy
    }

    /// Destroys the token's window, if it has one. The window must not be busy.
    pub(super) fn destroy_window(&mut self, token: u64, events: &mut Events) {
        if self.windows.open.remove(&token).is_some() {
            events.complete(token, Ok(0));
        }
    }

    /// Destroys all windows. None may be busy, unless the queue pair has failed.
    /// Two-sided reads of the peer's windows fail.
    pub(crate) fn destroy_windows(&mut self, events: &mut Events) {
        if let Some(two_sided) = self.two_sided.take() {
            self.outcomes.add_failed(two_sided.shut_down(events));
        }
        self.windows.closing.clear();
        self.windows.open.drain().for_each(|(token, _)| events.complete(token, Ok(0)));
    }
}
