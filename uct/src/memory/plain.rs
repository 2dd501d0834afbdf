//! Element types that can be read and written as bytes.
#![allow(unsafe_code)]

use std::slice;

/// An element type that is nothing but its bytes: a number, `f16`, `bf16`, or an array of them.
///
/// # Safety
///
/// It must have no padding and no interior mutability, and any bytes must be a value of it.
pub unsafe trait Plain: Copy + Send + Sync + 'static {}

/// A [`Plain`] type that is no array, so that a reference to it is a buffer of one element.
pub trait Scalar: Plain {}

macro_rules! plain {
    ($($type:ty)*) => {$(
        // SAFETY: it is a number, with a value for every bit pattern.
        unsafe impl Plain for $type {}
        impl Scalar for $type {}
    )*};
}
plain!(u8 i8 u16 i16 u32 i32 u64 i64 u128 i128 usize isize f32 f64 half::f16 half::bf16);
// SAFETY: an array adds no padding.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline]
pub(super) fn bytes_of<T: Plain>(elements: &[T]) -> &[u8] {
    // SAFETY: `Plain` promises that every byte is initialised, and stays as it is while borrowed.
    unsafe { slice::from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)) }
}

#[inline]
pub(super) fn bytes_of_mut<T: Plain>(elements: &mut [T]) -> &mut [u8] {
    // SAFETY: as above, and that whatever is written leaves valid elements.
    unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) }
}
