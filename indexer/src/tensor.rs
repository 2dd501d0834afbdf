//! Borrowed tensors: a type, a shape and little-endian bytes of any alignment.

use std::fmt;

use half::f16;
use zerocopy::IntoBytes;

use crate::Result;
use crate::error::{fault, require};

/// One more than any input has, so that a shape that is cut off here is still refused.
const MAX_RANK: usize = 6;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// FP8 `e4m3fn`.
    E4M3,
    /// Signed bytes.
    I8,
    /// Raw bytes: HiFloat8, pairs of E2M1, or E8M0 scales.
    U8,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Lengths, page numbers and offsets.
    I32,
}

impl DType {
    /// The size of an element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E4M3 | Self::I8 | Self::U8 => 1,
            Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
        }
    }
}

/// Prints the name that safetensors gives the type.
impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::E4M3 => f.write_str("F8_E4M3"),
            other => write!(f, "{other:?}"),
        }
    }
}

/// A short list of axis sizes, held inline.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    sizes: [usize; MAX_RANK],
    rank: usize,
}

impl Shape {
    pub(crate) fn join(leading: &[usize], trailing: &[usize]) -> Self {
        let mut sizes = [0; MAX_RANK];
        for (slot, size) in sizes.iter_mut().zip(leading.iter().chain(trailing)) {
            *slot = *size;
        }
        Self { sizes, rank: MAX_RANK.min(leading.len() + trailing.len()) }
    }

    pub(crate) fn as_slice(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }
}

/// A row-major tensor that borrows its elements.
///
/// Nothing is checked until it is used, so that an error can say which input it was.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    dtype: DType,
    shape: Shape,
    bytes: &'a [u8],
    page_stride: Option<usize>,
    /// The elements are in a GPU's memory, so `bytes` means nothing.
    is_on_gpu: bool,
}

impl<'a> Tensor<'a> {
    /// A tensor of any type, from little-endian bytes of any alignment.
    pub fn new(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Self { dtype, shape: Shape::join(shape, &[]), bytes, page_stride: None, is_on_gpu: false }
    }

    /// A tensor of FP8 E4M3 numbers.
    pub fn e4m3(shape: &[usize], elements: &'a [u8]) -> Self {
        Self::new(DType::E4M3, shape, elements)
    }

    /// A tensor of signed bytes.
    pub fn i8(shape: &[usize], elements: &'a [i8]) -> Self {
        Self::new(DType::I8, shape, elements.as_bytes())
    }

    /// A tensor of HiFloat8 numbers, E2M1 pairs or E8M0 scales.
    pub fn u8(shape: &[usize], elements: &'a [u8]) -> Self {
        Self::new(DType::U8, shape, elements)
    }

    /// A tensor of half-precision numbers.
    pub fn f16(shape: &[usize], elements: &'a [f16]) -> Self {
        Self::new(DType::F16, shape, elements.as_bytes())
    }

    /// A tensor of single-precision numbers.
    pub fn f32(shape: &[usize], elements: &'a [f32]) -> Self {
        Self::new(DType::F32, shape, elements.as_bytes())
    }

    /// A tensor of lengths, page numbers or offsets.
    pub fn i32(shape: &[usize], elements: &'a [i32]) -> Self {
        Self::new(DType::I32, shape, elements.as_bytes())
    }

    /// Says that the pages of a paged `k` or `k_descale` start `bytes` apart. What lies between
    /// them, or after the last, is never read.
    #[must_use]
    pub fn page_stride(self, bytes: usize) -> Self {
        Self { page_stride: Some(bytes), ..self }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn on_gpu(self) -> Self {
        Self { is_on_gpu: true, ..self }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        self.shape.as_slice()
    }

    /// The sizes of a tensor that must have the axes that `axes` names, none of them empty.
    pub(crate) fn sizes(&self, name: &str, axes: &[&str]) -> Result<&[usize]> {
        let shape = self.shape();
        require!(
            shape.len() == axes.len() && !shape.contains(&0),
            Shape,
            name,
            "has shape {shape:?}, expected [{}] with no axis of size 0",
            axes.join(", ")
        );
        Ok(shape)
    }

    /// The bytes of a tensor that must be contiguous and of this type and shape.
    pub(crate) fn dense(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<&'a [u8]> {
        require!(
            self.page_stride.is_none(),
            Shape,
            name,
            "has a page stride, expected a contiguous tensor: only keys and their scales are paged"
        );
        Ok(self.paged(name, dtype, shape)?.0)
    }

    /// The bytes of a tensor that must be of this type and shape, and the stride of its first axis.
    pub(crate) fn paged(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<(&'a [u8], usize)> {
        require!(self.dtype == dtype, DType, name, "has dtype {}, expected {dtype}", self.dtype);
        let found = self.shape();
        require!(found == shape, Shape, name, "has shape {found:?}, expected {shape:?}");
        let page = shape[1..].iter().fold(dtype.bytes(), |bytes, size| bytes.saturating_mul(*size));
        let stride = self.page_stride.unwrap_or(page);
        require!(
            stride >= page,
            Shape,
            name,
            "has a page stride of {stride} bytes, expected at least a page, {page} bytes"
        );
        let needed = stride.saturating_mul(shape[0] - 1).saturating_add(page);
        if self.is_on_gpu {
            let fits = needed < 1 << 56;
            require!(fits, Shape, name, "has shape {shape:?}, which does not fit in any memory");
            return Ok((&[], stride));
        }
        let held = self.bytes.len();
        if held == needed || (held > needed && self.page_stride.is_some()) {
            return Ok((self.bytes, stride));
        }
        Err(fault!(Shape, name, "holds {held} bytes, expected {needed} for shape {shape:?}"))
    }

    /// The elements of a tensor that must be `I32` and of this shape.
    pub(crate) fn integers(&self, name: &str, shape: &[usize]) -> Result<Integers<'a>> {
        Ok(Integers(self.dense(name, DType::I32, shape)?.as_chunks().0))
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

/// The elements of an `I32` tensor, which need not be aligned.
#[derive(Clone, Copy)]
pub(crate) struct Integers<'a>(&'a [[u8; 4]]);

impl Integers<'_> {
    #[inline]
    pub(crate) fn get(self, index: usize) -> i32 {
        i32::from_le_bytes(self.0[index])
    }

    /// An element that was checked not to be negative.
    #[inline]
    pub(crate) fn size(self, index: usize) -> usize {
        self.get(index) as usize
    }
}
