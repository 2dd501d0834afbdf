//! Device memory in collectives: copies to and from the host, kernels, and the order of a stream.
//!
//! The ranks of one host read each other's GPU memory (`host::ipc`). All else is
//! staged (`local::device_staging`). Operations on a stream run in a `session`.
#![allow(unsafe_code)]
#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA has kernels"))]

mod accelerator;
mod bounce;
#[cfg(feature = "cuda")]
mod cuda;
mod deferred;
mod exclusion;
mod importer;
mod job;
mod queue;
mod session;

use std::sync::Arc;

use rucx_ucp::device::{Device, Direction, StagingBuffer};
use rucx_ucp::{Context, MemoryKind, Span};
use rucx_ucs::{Error, Result, Status};

pub(crate) use self::accelerator::Accelerator;
pub(crate) use self::bounce::BOUNCE_LEN;
#[cfg(feature = "cuda")]
pub(crate) use self::cuda::Launcher;
pub(crate) use self::exclusion::{StreamExclusion, StreamExclusions};
use self::job::Executor;
pub(crate) use self::job::{Job, MAX_PARTS};
pub(crate) use self::session::SLOT;
pub(crate) use self::session::{CudaStream, Session};
use crate::ErrorClass;
use crate::memory::WritableSpan;

/// Without CUDA no operation can be given a stream.
#[cfg(not(feature = "cuda"))]
#[derive(Default)]
pub(crate) struct Launcher(());

#[cfg(not(feature = "cuda"))]
impl Launcher {
    pub(crate) fn reuse(&mut self, _: Option<Arc<bounce::BounceBuffer>>) {}

    pub(crate) fn prepare(
        &mut self,
        _: &Context,
        _: CudaStream,
        _: &[Span<'_>],
        _: impl Iterator<Item = Span<'static>>,
        _: StreamExclusion,
    ) -> Result<Session> {
        Err(Status::Unsupported.into())
    }

    pub(crate) fn launch(&mut self, _: CudaStream) -> Result<()> {
        Err(Status::Unsupported.into())
    }
}

/// An executor with a stream of its own, on a GPU that has one of this rank's buffers.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
fn open_executor(device: &dyn Device, ordinal: u16) -> Result<Arc<dyn Executor>> {
    #[cfg(feature = "cuda")]
    if cuda::is_back_end(device) {
        return Ok(Arc::new(cuda::OwnStream::new(ordinal)?));
    }
    Err(Error::new(Status::Unsupported, format!("the back end {} has no kernels", device.name())))
}

/// Copies host memory to memory of any kind and the same length, and waits for that.
pub(crate) fn upload(context: &Context, source: Span<'_>, sink: WritableSpan<'_>) -> Result<()> {
    let (MemoryKind::Device(ordinal), 1..) = (sink.span().kind(), sink.len()) else {
        if sink.len() > 0 {
            sink.write(source);
        }
        return Ok(());
    };
    let (device, timeout) = (context.device()?, context.config().failure_timeout());
    let copy = || {
        device.prepare(sink.as_ptr())?;
        let mut buffer = StagingBuffer::new(device, ordinal, source.len(), timeout)?;
        buffer.span()?.copy_from(source)?;
        // SAFETY: `sink` is writable, and the buffer waits for the copy before this returns.
        unsafe { buffer.start_copy(0, sink.span(), Direction::ToDevice) }?;
        let copied = buffer.wait();
        deferred::free(buffer);
        copied
    };
    copy().map_err(device_error)
}

/// Copies device memory to the heap, and waits for that.
pub(crate) fn read_back(context: &Context, source: Span<'_>) -> Result<Vec<u8>> {
    let mut bytes = rucx_ucs::heap::zeroed(source.len())?;
    let (MemoryKind::Device(ordinal), 1..) = (source.kind(), source.len()) else {
        return Ok(bytes);
    };
    let (device, timeout) = (context.device()?, context.config().failure_timeout());
    let mut copy = || {
        let mut buffer = StagingBuffer::new(device, ordinal, source.len(), timeout)?;
        // SAFETY: it is device memory, and the buffer waits for the copy before this returns.
        unsafe { buffer.start_copy(0, source, Direction::ToHost) }?;
        let copied = buffer.wait().and_then(|()| buffer.span());
        let copied =
            copied.map(|staged| WritableSpan::from(&mut bytes[..]).write(staged.as_span()));
        deferred::free(buffer);
        copied
    };
    copy().map_err(device_error)?;
    Ok(bytes)
}

pub(crate) fn device_error(error: Error) -> Error {
    ErrorClass::Device.blame(&[], error.context("cannot work on device memory"))
}
