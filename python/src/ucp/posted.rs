//! ucp's requests as operations of a Python `Request`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pyo3::prelude::*;
use rucx_ucp::{Deferrable, Error, Kind, Operand, Result, SendBuffer, Shared, Status, TagInfo};

use crate::buffer::Buffer;
use crate::request::{Host, Operation, Progress, Request, Value};

/// Posting an operation on more bytes than this may copy for long enough to release the GIL.
const LONG_COPY: usize = 64 << 10;

/// What an operation of ucp yields.
pub(super) trait Output: Sized + Send + 'static {
    const IS_OF_RECEIVE: bool = false;

    fn into_value(self) -> Value;
}

impl Output for () {
    fn into_value(self) -> Value {
        Value::NONE
    }
}

impl Output for u64 {
    fn into_value(self) -> Value {
        Value::new(move || self)
    }
}

impl Output for TagInfo {
    const IS_OF_RECEIVE: bool = true;

    fn into_value(self) -> Value {
        Value::with(move |py| {
            Ok(crate::imports::envelope(py)?.call1((self.tag, self.len))?.unbind())
        })
    }
}

/// The buffer of an operation, or `()`.
pub(super) trait Lent: Operand + Send + Sized + 'static {
    fn split<T>(ended: Self::With<T>) -> (Result<T>, Self);
}

impl Lent for () {
    fn split<T>(ended: Result<T>) -> (Result<T>, ()) {
        (ended, ())
    }
}

impl<const WRITABLE: bool> Lent for Buffer<WRITABLE> {
    fn split<T>(ended: (Result<T>, Self)) -> (Result<T>, Self) {
        ended
    }
}

impl Lent for Vec<u8> {
    fn split<T>(ended: (Result<T>, Self)) -> (Result<T>, Self) {
        ended
    }
}

pub(super) struct Posted<T, B> {
    request: Option<rucx_ucp::Request<T, B, Shared>>,
    result: Option<Result<T>>,
    buffer: Option<B>,
    /// Makes the result. It takes the buffer if that is part of it.
    convert: fn(T, &mut Option<B>) -> Value,
}

impl<T: Output, B: Lent> Posted<T, B> {
    pub(super) fn new(
        request: rucx_ucp::Request<T, B, Shared>,
        convert: fn(T, &mut Option<B>) -> Value,
    ) -> Self {
        Self { request: Some(request), result: None, buffer: None, convert }
    }

    fn keep(&mut self, ended: B::With<T>) {
        let (result, buffer) = B::split(ended);
        (self.request, self.result, self.buffer) = (None, Some(result), Some(buffer));
    }
}

impl<T: Output, B: Lent> Operation for Posted<T, B> {
    fn poll(&mut self, waker: &Waker) -> bool {
        if let Some(request) = &mut self.request
            && let Poll::Ready(ended) = Pin::new(request).poll(&mut Context::from_waker(waker))
        {
            self.keep(ended);
        }
        self.request.is_none()
    }

    /// It leaves the result in the request, which puts a message back if it is dropped.
    fn is_done(&mut self, _: &Waker) -> bool {
        self.request.as_ref().is_none_or(rucx_ucp::Request::is_done)
    }

    fn end(&mut self, reason: Status) -> Result<Value> {
        if let Some(request) = self.request.take() {
            if reason == Status::Canceled {
                request.cancel();
            }
            self.keep(request.wait(Duration::ZERO));
        }
        match self.result.take().expect("a request ends an operation once") {
            Ok(output) => Ok((self.convert)(output, &mut self.buffer)),
            Err(error) if error.status() == Status::TimedOut && reason == Status::Canceled => {
                let cause = error.cause().replacen(Status::TimedOut.as_str(), reason.as_str(), 1);
                Err(Error::new(reason, cause))
            }
            Err(error) => Err(error),
        }
    }

    fn is_receive(&self) -> bool {
        T::IS_OF_RECEIVE
    }
}

/// The Python request for one of `host`'s.
pub(super) fn wrap<T: Output, B: Lent>(
    host: &Arc<Host>,
    request: rucx_ucp::Request<T, B, Shared>,
) -> Request {
    let posted = Posted::new(request, |output, _| output.into_value());
    Request::new(Progress::Worker(host.clone()), posted)
}

/// Starts the operation that `describe` makes of `buffer`, behind the work that a GPU has queued.
pub(super) fn start<K, const WRITABLE: bool>(
    py: Python<'_>,
    host: &Arc<Host>,
    buffer: Buffer<WRITABLE>,
    describe: impl FnOnce(Buffer<WRITABLE>) -> rucx_ucp::Operation<K, Buffer<WRITABLE>> + Send,
) -> PyResult<Request>
where
    K: Deferrable + Kind<Mode = Shared, Output: Output>,
    Buffer<WRITABLE>: SendBuffer,
{
    let (queued_work, is_long) = (buffer.queued_work()?, buffer.len() > LONG_COPY);
    let post = || match queued_work {
        Some(event) => describe(buffer).after(event).start(),
        None => describe(buffer).start(),
    };
    Ok(wrap(host, if is_long { py.detach(post) } else { post() }))
}
