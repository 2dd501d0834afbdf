//! A job, which is one step of work for a GPU, and the trait of what runs it.
#![allow(unsafe_code)]

use rucx_ucp::Span;
use rucx_ucs::Result;

use crate::memory::WritableSpan;
use crate::{DataType, ReduceOp};

/// The most copies in a job, and the most sources of a reduction.
pub(crate) const MAX_PARTS: usize = 32;

/// The operands of one copy, or of one source of a reduction. It is `Part` of `jobs.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Operands {
    destination: u64,
    source: u64,
    len: u64,
}

/// Several copies in any order, or one reduction. It is `Job` of `jobs.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Job {
    count: u32,
    reduces: u32,
    data_type: u32,
    op: u32,
    parts: [Operands; MAX_PARTS],
}

impl Job {
    /// Leaves out the copies that have nothing to do.
    pub(crate) fn copies<'a>(
        copies: impl IntoIterator<Item = (WritableSpan<'a>, Span<'a>)>,
    ) -> Self {
        let mut job = Self::default();
        for (destination, source) in copies {
            if !source.is_empty() && destination.span().as_ptr() != source.as_ptr() {
                job.push(destination, source);
            }
        }
        job
    }

    /// Folds `sources` from first to last. `result` may be one of them.
    pub(crate) fn reduction<'a>(
        (data_type, op): (DataType, ReduceOp),
        sources: impl IntoIterator<Item = Span<'a>>,
        result: WritableSpan<'_>,
    ) -> Self {
        let (data_type, op) = op.kernel_for(data_type);
        let mut job =
            Self { reduces: 1, data_type: data_type as u32, op: op as u32, ..Self::default() };
        sources.into_iter().for_each(|source| job.push(result, source));
        job
    }

    /// Panics if the job is full, or the lengths differ.
    pub(super) fn push(&mut self, destination: WritableSpan<'_>, source: Span<'_>) {
        assert_eq!(destination.len(), source.len());
        self.parts[self.count as usize] = Operands {
            destination: destination.as_ptr().expose_provenance() as u64,
            source: source.as_ptr().expose_provenance() as u64,
            len: source.len() as u64,
        };
        self.count += 1;
    }

    pub(super) fn is_full(&self) -> bool {
        self.count as usize == MAX_PARTS
    }

    /// The bytes of the longest part.
    pub(super) fn longest(&self) -> u64 {
        self.parts.iter().map(|part| part.len).max().unwrap_or(0)
    }
}

/// Runs jobs on one GPU, one at a time.
pub(crate) trait Executor: Send + Sync {
    fn ordinal(&self) -> u16;

    /// Whether a job may touch this device memory. It asks the driver.
    fn can_access(&self, memory: Span<'_>) -> bool;

    /// # Safety
    ///
    /// It must be idle. The job's memory must be within reach, and stay valid until it is idle again.
    unsafe fn start(&self, job: &Job) -> Result<()>;

    fn is_idle(&self) -> Result<bool>;

    /// Whether the GPU has been reset, which ends every job. It asks the driver.
    fn is_lost(&self) -> bool;
}
