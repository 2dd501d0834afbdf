//! Collectives on device memory, which run on copies in the device's staging memory.
#![allow(unsafe_code)]

use rucx_ucp::device::{Direction, StagingBuffer};
use rucx_ucp::{Context, MemoryKind, Span};
use rucx_ucs::{Error, Result};

use crate::ErrorClass;
use crate::local::LocalRank;
use crate::memory::{Sink, is_on_host};

/// Host memory that stands in for one device buffer. It is kept for the next collective.
#[derive(Default)]
pub(crate) struct Mirror(Option<Allocation>);

struct Allocation {
    buffer: StagingBuffer,
    kind: MemoryKind,
    len: usize,
}

impl Mirror {
    /// Host memory with the contents of `input`.
    pub(crate) async fn fetch<'a>(
        &'a mut self,
        local: &LocalRank,
        input: Span<'a>,
    ) -> Result<Span<'a>> {
        let Some(allocation) = self.fit(local, input)? else { return Ok(input) };
        allocation.copy(local, input, Direction::ToHost).await?;
        Ok(allocation.first(input.len())?.span())
    }

    /// Host memory for what [`store`](Self::store) will copy to `output`.
    pub(crate) fn stand_in<'a>(
        &'a mut self,
        local: &LocalRank,
        output: Sink<'a>,
    ) -> Result<Sink<'a>> {
        self.fit(local, output.span())?
            .map_or(Ok(output), |allocation| allocation.first(output.len()))
    }

    pub(crate) async fn store(&mut self, local: &LocalRank, output: Sink<'_>) -> Result<()> {
        let Some(allocation) = self.fit(local, output.span())? else { return Ok(()) };
        allocation.copy(local, output.span(), Direction::ToDevice).await
    }

    /// Room for `buffer`, unless it needs none.
    fn fit(&mut self, local: &LocalRank, buffer: Span<'_>) -> Result<Option<&mut Allocation>> {
        let (kind, len) = (buffer.kind(), buffer.len());
        let (MemoryKind::Device(ordinal), 1..) = (kind, len) else { return Ok(None) };
        self.0.take_if(|allocation| allocation.kind != kind || allocation.len < len);
        if self.0.is_none() {
            let (device, timeout) =
                (local.context.device()?, local.context.config().failure_timeout());
            let buffer = StagingBuffer::new(device, ordinal, len, timeout).map_err(device_error)?;
            self.0 = Some(Allocation { buffer, kind, len });
        }
        Ok(self.0.as_mut())
    }
}

impl Allocation {
    fn first(&mut self, len: usize) -> Result<Sink<'_>> {
        Ok(self.buffer.span().map_err(device_error)?.slice(0, len)?.into())
    }

    /// `ToDevice` needs a `buffer` that came from a [`Sink`].
    async fn copy(
        &mut self,
        local: &LocalRank,
        buffer: Span<'_>,
        direction: Direction,
    ) -> Result<()> {
        assert!(!is_on_host(buffer));
        let copying = Copying(&mut self.buffer);
        // SAFETY: both ranges are borrowed for this call, and `copying` sees the copy to its end.
        unsafe { copying.0.start_copy(0, buffer, direction) }.map_err(device_error)?;
        while !copying.0.poll().map_err(device_error)? {
            local.pause().await;
        }
        Ok(())
    }
}

/// A copy in flight, which cannot be recalled: dropping this waits for its end or its timeout.
struct Copying<'a>(&'a mut StagingBuffer);

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.wait() {
            rucx_ucs::log!(debug, %error, "a device copy failed");
        }
    }
}

/// Copies host memory to memory of any kind and the same length, and waits for that.
pub(crate) fn upload(context: &Context, source: Span<'_>, sink: Sink<'_>) -> Result<()> {
    let MemoryKind::Device(ordinal) = sink.span().kind() else {
        sink.write(source);
        return Ok(());
    };
    let (device, timeout) = (context.device()?, context.config().failure_timeout());
    let copy = || {
        let mut buffer = StagingBuffer::new(device, ordinal, source.len(), timeout)?;
        buffer.span()?.copy_from(source)?;
        // SAFETY: a sink is writable, and the buffer waits for the copy before this returns.
        unsafe { buffer.start_copy(0, sink.span(), Direction::ToDevice) }?;
        buffer.wait()
    };
    copy().map_err(device_error)
}

fn device_error(error: Error) -> Error {
    ErrorClass::Device.blame(&[], error.context("cannot copy device memory"))
}
