//! Finding a peer's memory, by its name or by an address in it.

use std::pin::Pin;
use std::task::{Context, Poll};

use rucx_ucp::{Deadline, Result};

use crate::state::{Command, Query, State, Work};
use crate::{Engine, RemoteMemory, Request};

/// A search for a peer's memory, which has its own deadline. Wait for it, or await it on any
/// executor. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping a look-up cancels it"]
pub struct Lookup(Request);

impl Engine {
    /// All that a connected peer has registered with any right, in the order of registration.
    ///
    /// It does not wait. It shows every change that the peer made before it sent a notification
    /// that has arrived, and before the latest [`find_memory`](Self::find_memory) was called.
    pub fn remote_memories(&self, peer: &str) -> Result<Vec<RemoteMemory>> {
        self.driver.inspect(|state| Ok(state.peer_memories(peer)?.all().cloned().collect()))
    }

    /// A connected peer's memory with this name. Waits until the peer has registered it, and for
    /// a connection that is still being made.
    ///
    /// It asks the peer, so it never gives memory that was deregistered or replaced before this call,
    /// however the caller has learnt of that. If the peer has not answered by the deadline, it gives
    /// what was last heard, which is as new as the peer's latest notification.
    pub fn find_memory(
        &self,
        peer: &str,
        name: &str,
        deadline: impl Into<Deadline>,
    ) -> Result<RemoteMemory> {
        self.look_up(peer, Query::Name(name.into()), deadline.into())?.wait(Deadline::NEVER)
    }

    /// Like [`find_memory`](Self::find_memory), for the memory that holds all `len` bytes at `address`
    /// in the peer's process. [`RemoteMemory::at_address`] then gives the place.
    ///
    /// Where registrations overlap, it gives the one that starts last, and of those the newest.
    pub fn find_memory_at(
        &self,
        peer: &str,
        address: u64,
        len: u64,
        deadline: impl Into<Deadline>,
    ) -> Result<RemoteMemory> {
        self.look_up(peer, Query::Range { address, len }, deadline.into())?.wait(Deadline::NEVER)
    }

    /// Like [`find_memory`](Self::find_memory), without waiting.
    pub fn start_find_memory(
        &self,
        peer: &str,
        name: &str,
        deadline: impl Into<Deadline>,
    ) -> Result<Lookup> {
        self.look_up(peer, Query::Name(name.into()), deadline.into())
            .inspect(|_| self.driver.wake())
    }

    /// Like [`find_memory_at`](Self::find_memory_at), without waiting.
    pub fn start_find_memory_at(
        &self,
        peer: &str,
        address: u64,
        len: u64,
        deadline: impl Into<Deadline>,
    ) -> Result<Lookup> {
        let query = Query::Range { address, len };
        self.look_up(peer, query, deadline.into()).inspect(|_| self.driver.wake())
    }

    fn look_up(&self, peer: &str, query: Query, deadline: Deadline) -> Result<Lookup> {
        let (peer, work) = (rucx_ucs::config::clean(peer).into(), Work::Find { query, sync: None });
        Request::submit(&self.driver, Command::new(peer, work, deadline, None)).map(Lookup)
    }
}

impl Lookup {
    /// Whether it has ended, so that [`wait`](Self::wait) would not block.
    pub fn test(&self) -> bool {
        self.0.test()
    }

    /// Does the engine's work on this thread until it ends, and says whether it has. It goes on if not.
    pub fn test_until(&self, deadline: impl Into<Deadline>) -> bool {
        self.0.test_until(deadline)
    }

    /// Does the engine's work on this thread until it ends. This deadline acts as its own does.
    pub fn wait(self, deadline: impl Into<Deadline>) -> Result<RemoteMemory> {
        self.0.wait_in_place(deadline.into()).map(|()| self.0.found())
    }

    /// As [`Request::then`].
    pub fn then(self, callback: impl FnOnce(Result<RemoteMemory>) + Send + 'static) {
        let outcome = self.0.outcome.clone();
        outcome.then(move || {
            let lookup = self;
            callback(lookup.0.outcome.result.wait().clone().map(|()| lookup.0.found()));
        });
    }
}

rucx_ucs::impl_waitable!([] Lookup);

impl Future for Lookup {
    type Output = Result<RemoteMemory>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_ok(|()| self.0.found())
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        self.0.force_end(State::cancel);
    }
}
