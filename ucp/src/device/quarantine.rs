//! Copies that a device has not finished in time, and the memory that they may still touch.
//!
//! A copy cannot be recalled. So until it ends, its accelerator takes no new copy, which the old one
//! could overwrite, and no memory of its back end is freed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rucx_ucs::{Error, Result, Status};

use super::block::Block;
use super::{CopyQueue, Device};

struct Overdue {
    queue: Box<dyn CopyQueue>,
    device: Arc<dyn Device>,
    ordinal: u16,
    /// Blocks that their owners have dropped since.
    deferred: Vec<Block>,
}

static OVERDUE: Mutex<Vec<Overdue>> = Mutex::new(Vec::new());
/// Lets the checks skip the lock while no copy is overdue.
static IS_ANY_OVERDUE: AtomicBool = AtomicBool::new(false);

fn lock() -> MutexGuard<'static, Vec<Overdue>> {
    OVERDUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a queue whose copies are overdue until they end.
pub(super) fn admit(device: &Arc<dyn Device>, ordinal: u16, queue: Box<dyn CopyQueue>) {
    let mut overdue = lock();
    overdue.push(Overdue { queue, device: device.clone(), ordinal, deferred: Vec::new() });
    IS_ANY_OVERDUE.store(true, Release);
}

/// Fails while the accelerator has an overdue copy.
pub(super) fn check(device: &dyn Device, ordinal: u16) -> Result<()> {
    let is_here = |copy: &Overdue| {
        copy.ordinal == ordinal && copy.device.address_space() == device.address_space()
    };
    if !has_overdue_copies() || !lock().iter().any(is_here) {
        return Ok(());
    }
    let cause = format!(
        "{} device {ordinal} still has not finished a copy that timed out; it may need a reset",
        device.name()
    );
    Err(Error::new(Status::TimedOut, cause))
}

/// Frees a block, now or once its back end has no overdue copy.
pub(super) fn free(block: Block) {
    if has_overdue_copies() {
        let space = block.device.address_space();
        if let Some(copy) = lock().iter_mut().find(|copy| copy.device.address_space() == space) {
            return copy.deferred.push(block);
        }
    }
    block.free();
}

/// Drops the overdue queues whose copies have ended, and says whether there may be others.
fn has_overdue_copies() -> bool {
    if !IS_ANY_OVERDUE.load(Acquire) {
        return false;
    }
    let mut overdue = lock();
    let ended =
        Vec::from_iter(overdue.extract_if(.., |copy| !matches!(copy.queue.poll(), Ok(false))));
    IS_ANY_OVERDUE.store(!overdue.is_empty(), Release);
    drop(overdue);
    ended.into_iter().flat_map(|copy| copy.deferred).for_each(free);
    true
}
