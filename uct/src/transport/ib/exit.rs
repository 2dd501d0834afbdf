//! Delivering completed sends when the process exits with reliable queue pairs still open.
//!
//! The kernel destroys a queue pair with all that it holds. So `exit` posts an empty write behind
//! the unacknowledged messages, and waits until that has ended or the peer has gone. The worker may
//! be running on another thread meanwhile, so this uses only verbs, which any thread may call.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rucx_sys as sys;
use rucx_ucs::spawn_without_signals;

use super::queue_pair::QueuePair;
use crate::link::Liveness;
use crate::per_process::PerProcess;
use crate::sync::lock;

/// Set in the id of each write that `exit` posts, and in no other request's.
const EXIT_WRITE: u64 = 1 << 63;
const CHECK_PAUSE: Duration = Duration::from_micros(500);
/// Only a peer that has no receive buffer takes this long. It may be exiting too, and waiting for ours.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// A signal handler that exits may have interrupted the holder of a lock, ours or the provider's.
const LOCK_TIME: Duration = Duration::from_secs(5);

static OPEN: PerProcess<Mutex<BTreeMap<u64, Entry>>> = PerProcess::new();
static ROUNDS: AtomicU64 = AtomicU64::new(0);

/// Unlike an `atexit` handler, this runs after all of the program's own, which may still send.
#[used]
// SAFETY: the section holds pointers to C functions that take no arguments.
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

struct Entry {
    queue_pair: NonNull<sys::ibv_qp>,
    peer: Liveness,
    has_messages: Arc<AtomicBool>,
    is_posted: bool,
}

// SAFETY: libibverbs lets any thread use a queue pair.
unsafe impl Send for Entry {}

/// Has `exit` wait for one queue pair's messages.
#[derive(Debug)]
pub(crate) struct ExitGuard {
    id: u64,
    has_messages: Arc<AtomicBool>,
}

impl ExitGuard {
    /// # Safety
    ///
    /// The guard must be dropped before the queue pair.
    pub(crate) unsafe fn new(queue_pair: &QueuePair, peer: Liveness) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(EXIT_WRITE);
        let (id, has_messages) = (NEXT_ID.fetch_add(1, Relaxed), Arc::<AtomicBool>::default());
        let (queue_pair, shared) = (queue_pair.raw(), has_messages.clone());
        let entry = Entry { queue_pair, peer, has_messages: shared, is_posted: false };
        lock(OPEN.get_or_default()).insert(id, entry);
        Self { id, has_messages }
    }

    /// Says whether there are messages that have not been acknowledged.
    #[inline]
    pub(crate) fn set(&self, has_messages: bool) {
        self.has_messages.store(has_messages, Relaxed);
    }

    /// Handles a completion that a worker has polled, and returns whether it belongs to a write
    /// that `exit` posted.
    pub(crate) fn take_completion(id: u64) -> bool {
        let open = OPEN.get().filter(|_| id & EXIT_WRITE != 0);
        open.map(|open| lock(open).remove(&id)).is_some()
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        if let Some(open) = OPEN.get() {
            lock(open).remove(&self.id);
        }
    }
}

impl Entry {
    fn is_awaited(&self) -> bool {
        self.has_messages.load(Relaxed) && self.peer.is_peer_connected()
    }

    /// Posts the write unless it is under way, and adds the ids of the requests that have ended.
    fn advance(&mut self, id: u64, ended: &mut Vec<u64>) {
        let mut write = sys::ibv_send_wr {
            wr_id: id,
            opcode: sys::IBV_WR_RDMA_WRITE,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        let (pair, mut batch) = (self.queue_pair.as_ptr(), [sys::ibv_wc::default(); 64]);
        // SAFETY: the queue pair, which holds its completion queue, outlives its entry. The write
        // has no memory, and the batch has room for as many as are asked for.
        let count = unsafe {
            self.is_posted = self.is_posted
                || sys::ibv_post_send(pair, &mut write, &mut std::ptr::null_mut()) == 0;
            sys::ibv_poll_cq((*pair).send_cq, batch.len() as i32, batch.as_mut_ptr())
        };
        match usize::try_from(count) {
            Ok(count) => ended.extend(batch[..count].iter().map(|entry| entry.wr_id)),
            Err(_) => ended.push(id),
        }
    }
}

extern "C" fn at_exit() {
    let Some(open) = OPEN.get() else { return };
    rucx_ucs::unwind::contain(|| {
        let has_messages = |entry: &Entry| entry.has_messages.load(Relaxed);
        if open.try_lock().is_ok_and(|open| !open.values().any(has_messages)) {
            return;
        }
        let Ok(thread) = spawn_without_signals("rucx-exit", || deliver_all(open)) else { return };
        let (mut rounds, mut since) = (0, Instant::now());
        while !thread.is_finished() && since.elapsed() < LOCK_TIME {
            std::thread::sleep(CHECK_PAUSE);
            let now = ROUNDS.load(Relaxed);
            if std::mem::replace(&mut rounds, now) != now {
                since = Instant::now();
            }
        }
    });
}

fn deliver_all(open: &Mutex<BTreeMap<u64, Entry>>) {
    let (start, mut ended) = (Instant::now(), Vec::new());
    loop {
        let mut open = lock(open);
        open.retain(|_, entry| entry.is_awaited());
        open.iter_mut().for_each(|(&id, entry)| entry.advance(id, &mut ended));
        ended.drain(..).for_each(|id| drop(open.remove(&id)));
        let peers = open.len();
        drop(open);
        if peers == 0 {
            return;
        }
        if start.elapsed() > MAX_WAIT {
            return rucx_ucs::log!(
                warn,
                "exiting with undelivered messages: {peers} rc peers are not receiving"
            );
        }
        ROUNDS.fetch_add(1, Relaxed);
        std::thread::sleep(CHECK_PAUSE);
    }
}
