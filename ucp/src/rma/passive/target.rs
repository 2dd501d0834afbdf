//! The target's side: what its worker and its async thread share about one connection.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rucx_ucs::{Result, Status};
use rucx_uct::{Access, Context, MemoryKind, RegionId, Responder, Signaller};
use zerocopy::{FromBytes, IntoBytes};

use super::{Applied, Item, MAX_ITEMS, Summary};
use crate::wire;

/// Once this many refusals wait for the worker to repeat them, the async thread stops applying atomics.
const MAX_REFUSALS: usize = 1024;

pub(crate) struct AtomicResponder {
    counts: Mutex<Counts>,
    worker: Signaller,
}

#[derive(Default)]
struct Counts {
    applied: u64,
    received: u64,
    /// The atomics that took effect on the async thread.
    out_of_band: u64,
    /// The worker has refused an atomic. No answer may overtake that refusal, so the async thread
    /// confirms no message from then on.
    has_refused: bool,
    /// The messages that the async thread has refused and the worker has not reached, by number.
    refusals: VecDeque<(u64, Status)>,
}

impl AtomicResponder {
    pub(crate) fn new(worker: Signaller) -> Self {
        Self { counts: Mutex::default(), worker }
    }

    /// Has the worker `apply` the next atomic message, unless the async thread has done so. `apply`
    /// says whether the atomic took effect.
    ///
    /// If the async thread has refused it, this gives its number and the reason. The worker must
    /// repeat those, since its next `SYNCED` can overtake the async thread's answer.
    pub(crate) fn on_message(
        &self,
        apply: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<(u64, Status)>> {
        let mut counts = self.lock();
        counts.received += 1;
        if counts.received > counts.applied {
            counts.applied = counts.received;
            counts.has_refused |= !apply()?;
        }
        let received = counts.received;
        Ok(counts.refusals.pop_front_if(|(number, _)| *number == received))
    }

    pub(crate) fn applied_out_of_band(&self) -> u64 {
        self.lock().out_of_band
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Responder for AtomicResponder {
    fn answer(&self, context: &Context, request: &[u8]) -> Result<Vec<u8>> {
        let (mut counts, mut answer) = (self.lock(), vec![0; size_of::<Summary>()]);
        for bytes in request.chunks(size_of::<Item>()).take(MAX_ITEMS) {
            let Item { number, word, atomic } =
                Item::read_from_bytes(bytes).map_err(|_| wire::violation("a truncated atomic"))?;
            if number != 0 && (number != counts.applied + 1 || counts.has_refused) {
                continue;
            }
            if number != 0 && counts.refusals.len() == MAX_REFUSALS {
                break;
            }
            let (op, width) = atomic.operation()?;
            let region = RegionId::from_bytes(atomic.region);
            let target = context.resolve(region, atomic.offset, width.bytes(), Access::ATOMIC);
            let old = target.and_then(|target| {
                target.write(|mut memory| match memory.kind() {
                    MemoryKind::Host => memory.apply(op, width),
                    // Only the worker has queues for a device.
                    _ => Err(Status::Unsupported.into()),
                })
            });
            let status = old.as_ref().map_or_else(|error| error.status(), |_| Status::Ok);
            if number != 0 && status == Status::Unsupported {
                break;
            }
            if number != 0 && status != Status::Ok {
                counts.refusals.push_back((number, status));
            }
            counts.applied = counts.applied.max(number);
            counts.out_of_band += u64::from(status == Status::Ok);
            let reply = wire::Reply { status: status.code().into(), value: old.unwrap_or(0) };
            answer.extend(Applied { number, word, flags: atomic.flags.into(), reply }.as_bytes());
        }
        let applied = if counts.has_refused { 0 } else { counts.applied };
        let summary = Summary { applied, received: counts.received };
        answer[..size_of::<Summary>()].copy_from_slice(summary.as_bytes());
        if answer.len() > size_of::<Summary>() {
            // The worker may be sleeping until one of these words changes.
            self.worker.signal();
        }
        Ok(answer)
    }
}
