//! Collectives on device memory, which run on copies in the device's staging memory.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_ucp::device::{CopyQueue, Device, Direction, Placement};
use rucx_ucp::{MemoryKind, Span, SpanMut};
use rucx_ucs::{Error, Result};

use crate::ErrorClass;
use crate::desk::Desk;
use crate::memory::{Sink, is_on_host};

/// Host memory that stands in for one device buffer. It is kept for the next collective.
#[derive(Default)]
pub(crate) struct Mirror(Option<Allocation>);

struct Allocation {
    device: Arc<dyn Device>,
    kind: MemoryKind,
    queue: Box<dyn CopyQueue>,
    start: NonNull<u8>,
    len: NonZeroUsize,
}

impl Mirror {
    /// Host memory with the contents of `input`.
    pub(crate) async fn fetch<'a>(&'a mut self, desk: &Desk, input: Span<'a>) -> Result<Span<'a>> {
        let Some(allocation) = self.fit(desk, input)? else { return Ok(input) };
        allocation.copy(desk, input, Direction::ToHost).await?;
        Ok(allocation.first(input.len()).span())
    }

    /// Host memory for what [`store`](Self::store) will copy to `output`.
    pub(crate) fn stand_in<'a>(&'a mut self, desk: &Desk, output: Sink<'a>) -> Result<Sink<'a>> {
        Ok(self
            .fit(desk, output.span())?
            .map_or(output, |allocation| allocation.first(output.len())))
    }

    pub(crate) async fn store(&mut self, desk: &Desk, output: Sink<'_>) -> Result<()> {
        let Some(allocation) = self.fit(desk, output.span())? else { return Ok(()) };
        allocation.copy(desk, output.span(), Direction::ToDevice).await
    }

    /// Room for `buffer`, unless it needs none.
    fn fit(&mut self, desk: &Desk, buffer: Span<'_>) -> Result<Option<&mut Allocation>> {
        let (kind, len) = (buffer.kind(), NonZeroUsize::new(buffer.len()));
        let (MemoryKind::Device(ordinal), Some(len)) = (kind, len) else { return Ok(None) };
        self.0.take_if(|allocation| allocation.kind != kind || allocation.len < len);
        if self.0.is_none() {
            let device = desk.context.device()?.clone();
            let queue = device.open_queue(ordinal).map_err(device_error)?;
            let start = device.allocate(len, Placement::Staging).map_err(device_error)?;
            self.0 = Some(Allocation { device, kind, queue, start, len });
        }
        Ok(self.0.as_mut())
    }
}

impl Allocation {
    fn first(&mut self, len: usize) -> Sink<'_> {
        assert!(len <= self.len.get());
        // SAFETY: this is initialised host memory that only `self` owns.
        unsafe { SpanMut::from_raw_parts(self.start.as_ptr(), len, MemoryKind::Host) }.into()
    }

    /// `ToDevice` needs a `buffer` that came from a [`Sink`].
    async fn copy(&mut self, desk: &Desk, buffer: Span<'_>, direction: Direction) -> Result<()> {
        assert!(!is_on_host(buffer));
        let host = self.first(buffer.len()).as_ptr();
        let mut copying = Copying(Some(&mut *self.queue));
        // SAFETY: both ranges are borrowed for this call, and `copying` sees the copy to its end.
        unsafe {
            copying.0.as_mut().expect("just set").start_copy(
                host,
                buffer.as_ptr().cast_mut(),
                buffer.len(),
                direction,
            )
        }
        .map_err(device_error)?;
        while !copying.poll().map_err(device_error)? {
            desk.pause().await;
        }
        Ok(())
    }
}

/// A queue with a copy in flight, which cannot be recalled: dropping this waits for it.
struct Copying<'a>(Option<&'a mut dyn CopyQueue>);

impl Copying<'_> {
    fn poll(&mut self) -> Result<bool> {
        let polled = self.0.as_mut().map_or(Ok(true), |queue| queue.poll());
        self.0.take_if(|_| !matches!(polled, Ok(false)));
        polled
    }
}

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        while matches!(self.poll(), Ok(false)) {
            std::thread::yield_now();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `fit` allocated this, and no copy outlives its borrow of `self`.
        unsafe { self.device.free(self.start, self.len, Placement::Staging) };
    }
}

fn device_error(error: Error) -> Error {
    ErrorClass::Device.blame(&[], error.context("cannot copy device memory"))
}
