//! What a worker waits for on its devices: asynchronous copies, and the program's events.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use rucx_uct::{EndpointId as LaneId, RevocationObserver};
use rustc_hash::FxHashSet;

use crate::collections::range::overlap;
use crate::device::{ContainedEvent, SharedBatcher};
use crate::ids::{EndpointId, RequestId};
use crate::tag::selector::Selector;
use crate::wireup::sockets::{SocketEvent, SocketEvents};

#[derive(Default)]
pub(crate) struct DeviceWork {
    /// Whether there is anything to poll. A device cannot wake the worker, so the worker does not
    /// sleep meanwhile.
    pub(crate) is_active: bool,
    /// Each with the batcher's tickets that it waits for, in the order of their ends.
    pub(super) waiters: VecDeque<(Range<u64>, CopyWaiter)>,
    /// Receives that are posted once their event has happened.
    pub(crate) receives: Vec<(RequestId, Selector, ContainedEvent)>,
    pub(super) observer: Option<Arc<Observer>>,
}

/// The work that resumes once a batch of copies has ended.
pub(crate) enum CopyWaiter {
    /// A receive or a get that reads the peer's memory.
    Read(RequestId),
    /// The answer to a `SYNC`, with its word and its count.
    Sync(EndpointId, LaneId, u64, u64),
}

/// Delays a revocation until the copies into its region have ended, and then tells the worker.
pub(crate) struct Observer {
    batcher: Arc<SharedBatcher>,
    /// The addresses that peers have mapped. Other revocations do not wake the worker.
    reported: Mutex<FxHashSet<Range<u64>>>,
    inbox: Arc<SocketEvents>,
}

impl Observer {
    pub(super) fn new(batcher: Arc<SharedBatcher>, inbox: Arc<SocketEvents>) -> Self {
        Self { batcher, reported: Mutex::default(), inbox }
    }

    /// Tells the worker of the next revocation within `addresses`.
    pub(crate) fn report(&self, addresses: Range<u64>) {
        self.reported.lock().unwrap_or_else(PoisonError::into_inner).insert(addresses);
    }
}

impl RevocationObserver for Observer {
    fn on_revoked(&self, addresses: Range<u64>) {
        self.batcher.lock().settle_for_peers();
        let mut reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        if reported.extract_if(|it| overlap(it, &addresses)).count() > 0 {
            self.inbox.post(SocketEvent::Revoked(addresses));
        }
    }
}
