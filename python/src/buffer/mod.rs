//! The memory of Python objects, borrowed with no copy by the buffer protocol or by DLPack.
//!
//! A borrow keeps the memory alive, and any thread may drop it.
#![allow(unsafe_code)]

mod dlpack;
mod exit;
mod integers;
mod owner;
mod protocol;
mod view;

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rucx_ucp::device::{CudaEvent, Event};
use rucx_ucp::{BufferLayout, MemoryKind, RecvBuffer, SendBuffer, Span, SpanMut};
use smallvec::SmallVec;

pub(crate) use self::exit::begin_exit;
pub(crate) use self::integers::Integers;
use self::owner::Owner;
pub(crate) use self::owner::watch_forks;
pub(crate) use self::view::view;
use crate::error::{OrRaise, invalid};

/// The kind of number in an array. With the size of an element, it gives the type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Number {
    Signed,
    Unsigned,
    Float,
    Bfloat,
    /// FP8 `e4m3fn`.
    E4M3,
    /// FP8 `e8m0fnu`, a scale.
    E8M0,
    /// Two of FP4 `e2m1fn` in a byte.
    E2M1Pair,
    /// Any other type, or another byte order.
    Other,
}

/// An array with any strides.
pub(crate) struct Array {
    start: *mut u8,
    pub(crate) kind: MemoryKind,
    pub(crate) is_writable: bool,
    pub(crate) number: Number,
    pub(crate) element_bytes: usize,
    pub(crate) shape: SmallVec<[usize; 5]>,
    /// In bytes. Empty if the array is row-major.
    strides: SmallVec<[isize; 5]>,
    owner: Py<PyAny>,
}

// SAFETY: the pointer is only an address, which `owner` keeps valid on every thread.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// Borrows the memory of `object`.
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let refusal = match protocol::borrow(object) {
            Some(Ok(array)) => return Ok(array),
            Some(Err(error))
                if error.is_instance_of::<pyo3::exceptions::PyValueError>(object.py()) =>
            {
                return Err(error);
            }
            // An array on a GPU may have the protocol, and refuse it.
            Some(Err(error)) => Some(error),
            None => None,
        };
        dlpack::borrow(object)?.ok_or_else(|| {
            refusal.unwrap_or_else(|| {
                PyTypeError::new_err(format!(
                    "expected bytes, an array or a tensor (the buffer protocol or DLPack), not {}",
                    object
                        .get_type()
                        .name()
                        .map_or_else(|_| "this".into(), |name| name.to_string())
                ))
            })
        })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The bytes from one index of `axis` to the next.
    pub(crate) fn stride(&self, axis: usize) -> isize {
        self.strides.get(axis).copied().unwrap_or_else(|| self.bytes_from(axis + 1) as isize)
    }

    /// The bytes in the elements of the axes from `axis` on.
    pub(crate) fn bytes_from(&self, axis: usize) -> usize {
        (self.shape.iter().skip(axis))
            .fold(self.element_bytes, |bytes, &size| bytes.saturating_mul(size))
    }

    /// Whether the axes from `axis` on are row-major, with no gaps.
    pub(crate) fn is_contiguous_from(&self, axis: usize) -> bool {
        self.shape.contains(&0)
            || (axis..self.shape.len()).all(|axis| {
                self.shape[axis] == 1 || self.stride(axis) == self.bytes_from(axis + 1) as isize
            })
    }

    /// Its bytes, if they are contiguous and allow what is asked.
    pub(crate) fn into_buffer<const WRITABLE: bool>(self) -> PyResult<Buffer<WRITABLE>> {
        if WRITABLE && !self.is_writable {
            return Err(invalid(
                "the buffer is read-only, but would be written; pass a bytearray or a writable array",
            ));
        }
        if !self.is_contiguous_from(0) {
            return Err(invalid(format!(
                "the buffer is not contiguous in row-major order: its shape is {:?} and its strides \
                 are {:?} bytes; use numpy.ascontiguousarray() or Tensor.contiguous()",
                self.shape, self.strides
            )));
        }
        let len = self.bytes_from(0);
        // SAFETY: the exporter vouches for its elements, which are these bytes.
        Ok(unsafe { Buffer::from_raw(self.owner, self.start, len, self.kind) })
    }
}

/// Contiguous memory.
pub(crate) struct Buffer<const WRITABLE: bool> {
    span: Span<'static>,
    _owner: Owner,
}

/// Contiguous memory that is only read.
pub(crate) type ReadBuffer = Buffer<false>;
/// Contiguous memory that may be written.
pub(crate) type WriteBuffer = Buffer<true>;

// SAFETY: the span is only an address, which the owner keeps valid on every thread.
unsafe impl<const WRITABLE: bool> Send for Buffer<WRITABLE> {}
// SAFETY: as above.
unsafe impl<const WRITABLE: bool> Sync for Buffer<WRITABLE> {}

impl<const WRITABLE: bool> Buffer<WRITABLE> {
    /// # Safety
    ///
    /// While `owner` lives, the range must be memory of that kind, and writable if `WRITABLE`.
    pub(crate) unsafe fn from_raw(
        owner: Py<PyAny>,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
    ) -> Self {
        // An empty tensor has a null pointer, and may claim a device that has not been opened.
        let (start, kind) =
            if len == 0 { (std::ptr::dangling_mut(), MemoryKind::Host) } else { (start, kind) };
        // SAFETY: the caller vouches for the range, and the span is lent only along with `self`.
        Self { span: unsafe { Span::from_raw_parts(start, len, kind) }, _owner: owner.into() }
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.span.as_ptr().cast_mut()
    }

    pub(crate) fn len(&self) -> usize {
        self.span.len()
    }

    pub(crate) fn kind(&self) -> MemoryKind {
        self.span.kind()
    }

    /// For a GPU's memory, the end of the work that its library had queued when it was borrowed.
    pub(crate) fn queued_work(&self) -> PyResult<Option<Arc<dyn Event>>> {
        if self.kind() == MemoryKind::Host {
            return Ok(None);
        }
        // SAFETY: null is the default stream, which DLPack's exporter has made wait for that work.
        // Its context has the buffer, which an operation keeps for longer than the event.
        let event = unsafe { CudaEvent::record(std::ptr::null_mut()) }.or_raise()?;
        Ok(Some(Arc::new(event)))
    }
}

impl<const WRITABLE: bool> FromPyObject<'_, '_> for Buffer<WRITABLE> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Array::of(&object)?.into_buffer()
    }
}

/// A copy of a short buffer of the host, such as an address, a key or a notification.
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl FromPyObject<'_, '_> for Bytes {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast::<PyBytes>() {
            return Ok(Self(bytes.as_bytes().into()));
        }
        let buffer: ReadBuffer = object.extract()?;
        let mut bytes = rucx_ucs::heap::zeroed(buffer.len()).or_raise()?;
        SpanMut::from(&mut bytes).copy_from(buffer.span).or_raise()?;
        Ok(Self(bytes))
    }
}

// SAFETY: the owner keeps the memory in place. Python code may change it meanwhile, which garbles
// the message and nothing else: rucx copies a span's bytes, and never makes a reference to them.
unsafe impl<const WRITABLE: bool> SendBuffer for Buffer<WRITABLE> {
    type Element = u8;

    fn source(&mut self) -> BufferLayout<'_> {
        BufferLayout::Contiguous(self.span)
    }
}

// SAFETY: as above. The memory is writable, and holds no Python objects, so any bytes will do.
unsafe impl RecvBuffer for WriteBuffer {
    fn destination(&mut self) -> BufferLayout<'_> {
        BufferLayout::Contiguous(self.span)
    }
}
