//! What can be the buffer of an operation.
#![allow(unsafe_code)]

use std::rc::Rc;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::{Buffer, Plain, Region, RegionSlice, Span, SpanMut};

use crate::device::DeviceBuffer;
use crate::raw::Data;

/// Memory that an operation can read: a reference, an owned buffer, or part of a region.
///
/// # Safety
///
/// The memory that `source` describes must stay valid and unchanged for as long as the value lives
/// and is not used, even if it is moved or leaked. A value with no destructor must not own it.
pub unsafe trait SendBuffer {
    /// Describes the memory.
    fn source(&mut self) -> Data;
}

/// Memory that an operation can write. A `Vec` offers its length, not its capacity.
///
/// # Safety
///
/// As for [`SendBuffer`]; the memory must also be writable, with any bytes, and otherwise unused.
pub unsafe trait RecvBuffer: SendBuffer {
    /// Describes the memory.
    fn destination(&mut self) -> Data;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for () {}
    impl<B: super::SendBuffer> Sealed for B {}
}

/// A buffer, or `()` for an operation that has none.
pub trait Operand: sealed::Sealed {
    /// What a request gives at its end: `(Result<T>, Self)`, or for `()` just the result.
    type With<T>;

    /// Puts the result and the buffer together.
    fn with<T>(self, result: Result<T>) -> Self::With<T>;
}

impl Operand for () {
    type With<T> = Result<T>;

    fn with<T>(self, result: Result<T>) -> Result<T> {
        result
    }
}

impl<B: SendBuffer> Operand for B {
    type With<T> = (Result<T>, B);

    #[inline(always)]
    fn with<T>(self, result: Result<T>) -> (Result<T>, B) {
        (result, self)
    }
}

#[inline(always)]
fn elements<T: Plain>(start: *const T, count: usize) -> Data {
    // SAFETY: every caller passes the parts of a slice, and its trait says how long that lasts.
    unsafe { Data::host(start.cast(), count * size_of::<T>()) }
}

macro_rules! buffers {
    ($([$($generics:tt)*] $type:ty: |$this:ident| $source:expr $(, $destination:expr)?;)*) => {$(
        // SAFETY: the bytes lie behind a pointer, so they stay put, and the value shuts out writers.
        unsafe impl<$($generics)*> SendBuffer for $type {
            #[inline(always)]
            fn source(&mut self) -> Data {
                let $this = self;
                $source
            }
        }
        buffers!(@recv [$($generics)*] $type: $this $($destination)?);
    )*};
    (@recv [$($generics:tt)*] $type:ty: $this:ident) => {};
    (@recv [$($generics:tt)*] $type:ty: $this:ident $destination:expr) => {
        // SAFETY: as above; the value shuts out readers too, or lets them make racy copies only.
        unsafe impl<$($generics)*> RecvBuffer for $type {
            #[inline(always)]
            fn destination(&mut self) -> Data {
                let $this = self;
                $destination
            }
        }
    };
}

buffers! {
    [T: Plain] &[T]: |it| elements(it.as_ptr(), it.len());
    [T: Plain, const N: usize] &[T; N]: |it| elements(it.as_ptr(), N);
    [T: Plain] &Vec<T>: |it| elements(it.as_ptr(), it.len());
    [T: Plain] Arc<[T]>: |it| elements(it.as_ptr(), it.len());
    [T: Plain] Arc<Vec<T>>: |it| elements(it.as_ptr(), it.len());
    [T: Plain] Rc<[T]>: |it| elements(it.as_ptr(), it.len());
    [] &str: |it| elements(it.as_ptr(), it.len());
    [] &String: |it| elements(it.as_ptr(), it.len());
    [] String: |it| elements(it.as_ptr(), it.len());
    [] &Buffer: |it| elements(it.as_ptr(), it.len());
    [] &DeviceBuffer: |it| Data::contiguous(it.span());
    [] Span<'_>: |it| Data::contiguous(*it);
    [T: Plain] &mut [T]: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len());
    [T: Plain, const N: usize] &mut [T; N]: |it| elements(it.as_ptr(), N), elements(it.as_mut_ptr(), N);
    [T: Plain] &mut Vec<T>: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len());
    [T: Plain] Vec<T>: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len());
    [T: Plain] Box<[T]>: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len());
    [] Buffer: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len());
    [] &mut Buffer: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len());
    [] DeviceBuffer: |it| Data::contiguous(it.span()), Data::contiguous(it.span_mut().as_span());
    [] &mut DeviceBuffer: |it| Data::contiguous(it.span()), Data::contiguous(it.span_mut().as_span());
    [] SpanMut<'_>: |it| Data::contiguous(it.as_span()), Data::contiguous(it.as_span());
    [] RegionSlice: |it| Data::contiguous(it.span()), Data::contiguous(it.span());
    [] &RegionSlice: |it| Data::contiguous(it.span()), Data::contiguous(it.span());
    [] &Region: |it| Data::contiguous(it.span()), Data::contiguous(it.span());
}

/// Several buffers that count as one, in order.
#[derive(Debug)]
pub struct Vectored<B>(pub Vec<B>);

impl<B> FromIterator<B> for Vectored<B> {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        Self(buffers.into_iter().collect())
    }
}

// SAFETY: each piece keeps the promise, and the vector keeps the pieces.
unsafe impl<B: SendBuffer> SendBuffer for Vectored<B> {
    fn source(&mut self) -> Data {
        Data::concat(self.0.iter_mut().map(B::source))
    }
}

// SAFETY: as above.
unsafe impl<B: RecvBuffer> RecvBuffer for Vectored<B> {
    fn destination(&mut self) -> Data {
        Data::concat(self.0.iter_mut().map(B::destination))
    }
}
