//! The communicator: its properties, its error state, and finalize, destroy and abort.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rucx_ucp::Context;
use rucx_ucs::{Deadline, Error, Result};

use super::Array;
use crate::call::Collective;
use crate::engine::{Resources, Sequencer, Tombstone, WIRE_UP};
use crate::error::aborted;
use crate::shrink::History;

/// One rank's membership of a group of processes, or threads, that run collectives together.
///
/// Operations run in the order of issue, and every rank must issue the same collectives in the same
/// order. Any thread may use a communicator.
///
/// A wrong argument fails only that call. Any other failure is final, and spreads to every rank:
/// all that is pending ends with its first cause, and so does all that is issued later. What is
/// left to do then is to [`shrink`](Self::shrink), or to drop the communicator.
///
/// Dropping it leaves in good order, after [aborting](Self::abort) if requests are still running.
pub struct Communicator {
    pub(super) sequencer: Arc<Sequencer>,
    context: Context,
    rank: usize,
    size: usize,
    device: Option<u16>,
    extras: Mutex<Extras>,
    pub(super) shrinks: Mutex<History>,
    /// The tombstones of the communicators that were shrunk to make this one.
    pub(super) tombstones: Vec<Arc<Tombstone>>,
}

#[derive(Default)]
pub(super) struct Extras {
    last_error: Option<Error>,
    /// By [`Staging`](crate::Staging).
    pub(super) staged: [Option<Array<u8>>; 2],
}

impl Communicator {
    /// Connects to the ranks that have these addresses.
    pub(super) fn assemble(
        context: &Context,
        resources: Resources,
        (rank, device): (usize, Option<u16>),
        addresses: &[Vec<u8>],
        deadline: Deadline,
    ) -> Result<Self> {
        let sequencer = Sequencer::new(resources, rank, addresses)
            .and_then(|sequencer| sequencer.wait(WIRE_UP, deadline).map(|()| sequencer))
            .map_err(|error| error.context("cannot form the communicator"))?;
        Ok(Self::new(context, sequencer, (rank, device), addresses.len()))
    }

    pub(super) fn new(
        context: &Context,
        sequencer: Arc<Sequencer>,
        (rank, device): (usize, Option<u16>),
        size: usize,
    ) -> Self {
        Self {
            sequencer,
            context: context.clone(),
            rank,
            size,
            device,
            extras: Mutex::default(),
            shrinks: Mutex::default(),
            tombstones: Vec::new(),
        }
    }

    /// The tombstones that a communicator made from this one keeps too.
    pub(super) fn inherited_tombstones(&self) -> Vec<Arc<Tombstone>> {
        self.tombstones.iter().filter(|tombstone| tombstone.has_outsider()).cloned().collect()
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The accelerator that this rank was [given](crate::Builder::devices), if any.
    pub fn device(&self) -> Option<u16> {
        self.device
    }

    /// The ranks that share memory with this one, itself included, in ascending order.
    pub fn local_ranks(&self) -> Vec<usize> {
        self.sequencer.neighbours()
    }

    /// The settings and the memory that this communicator shares with those made from it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Checks for failures, without blocking. The error is the communicator's failure if it has failed,
    /// and [`InProgress`](crate::Status::InProgress) while operations are running.
    pub fn async_error(&self) -> Result<()> {
        self.sequencer.check()
    }

    /// The communicator's failure, or else the last error that an operation was refused with.
    pub fn last_error(&self) -> Option<Error> {
        self.sequencer.failure().cloned().or_else(|| self.extras().last_error.clone())
    }

    /// Gives back the staging and scratch memory. All ranks call it, and then only
    /// [`resume`](Self::resume). The connections stay, and so does all that users hold.
    pub fn suspend(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.without_buffers(Collective::Suspend).wait(deadline)?;
        self.extras().staged = Default::default();
        Ok(())
    }

    /// Makes a [suspended](Self::suspend) communicator usable again. All ranks call it.
    pub fn resume(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.without_buffers(Collective::Resume).wait(deadline)
    }

    /// Refuses new operations, and waits until those issued have ended and no rank needs this one.
    pub fn finalize(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.note(self.sequencer.finalize(deadline.into()))
    }

    /// [Finalizes](Self::finalize) the communicator and frees it.
    pub fn destroy(self, deadline: impl Into<Deadline>) -> Result<()> {
        self.finalize(deadline)
    }

    /// Fails the communicator now, from any thread and with no other rank's help.
    ///
    /// Pending operations end with [`Canceled`](crate::Status::Canceled), and their buffers are
    /// free on return. The other ranks get an error that names this one.
    pub fn abort(&self) {
        self.sequencer.fail(aborted(self.rank));
    }

    /// Remembers an error for [`last_error`](Self::last_error).
    #[inline]
    pub(super) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.extras().last_error = Some(error.clone()))
    }

    pub(super) fn extras(&self) -> MutexGuard<'_, Extras> {
        self.extras.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let history = self.shrinks.get_mut().unwrap_or_else(PoisonError::into_inner);
        let linger = self.context.config().connect_timeout();
        self.sequencer.close(linger.into(), history.tombstone.upgrade());
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size)
    }
}
