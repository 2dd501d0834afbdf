//! A session: the part of a CUDA stream in which one operation or group (a ticket) runs.
//!
//! The call that issues the ticket enqueues one kernel there. When the stream reaches it, the kernel
//! says so in pinned memory, runs the jobs that it finds there, and ends when the session is closed.
//! So nothing is submitted to the GPU later, where it could queue behind work that waits for this.

use std::sync::Arc;

use rucx_ucp::Span;
use rucx_ucp::device::{Direction, Export};
use rucx_ucs::Result;

use super::StreamExclusion;
use super::bounce::BounceBuffer;
use super::deferred::Deferral;
use super::job::Executor;
use crate::memory::{Part, WritableSpan};

/// The staging memory of each direction: two slots of this length.
pub(crate) const SLOT: usize = 4 << 20;

/// The address of a `CUstream` that the program has vouched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CudaStream(pub(crate) usize);

/// The kernels of one communicator's sessions, which run one after the other.
pub(crate) trait SessionKernels: Executor {
    /// Whether the work before the session in its stream has ended.
    fn has_arrived(&self, session: u64) -> bool;

    /// Fails if no kernel can run any more. Of these methods only this calls the driver.
    fn probe(&self) -> Result<()>;

    /// Ends the kernels up to this one's, whether or not they have begun.
    fn close(&self, session: u64);

    /// Four slots of pinned memory that jobs can reach.
    fn staging(&self) -> WritableSpan<'_>;
}

pub(crate) struct Session {
    pub(super) kernel: Arc<dyn SessionKernels>,
    pub(super) number: u64,
    /// The handles of the collectives' buffers, as far as they have any.
    pub(super) exports: Vec<Export>,
    /// For the buffers that have none.
    pub(super) bounce: Option<Arc<BounceBuffer>>,
    pub(super) exclusion: StreamExclusion,
    pub(super) _deferral: Deferral,
}

impl Session {
    pub(super) fn executor(&self) -> Arc<dyn Executor> {
        self.kernel.clone()
    }

    /// Closes it. The exclusion goes first, so a program that has waited for its stream is refused nothing.
    pub(super) fn end(self) {
        drop(self.exclusion);
        self.kernel.close(self.number);
    }

    pub(super) fn close(&self) {
        self.kernel.close(self.number);
    }

    pub(super) fn staging(&self, direction: Direction) -> WritableSpan<'_> {
        self.kernel.staging().block(usize::from(direction != Direction::ToHost), 2 * SLOT)
    }

    pub(super) fn export_of(&self, buffer: Span<'_>) -> Option<Export> {
        let address = buffer.as_ptr().addr() as u64;
        self.exports.iter().find(|export| export.contains(address, buffer.len())).copied()
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Session({})", self.number)
    }
}
