//! What can be the buffer of an operation, in every layer.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use rucx_ucs::Result;
use smallvec::SmallVec;

use super::{Buffer, MemoryKind, Plain, Region, RegionSlice, Scalar, Span, SpanMut};

/// Memory that an operation can read: a reference, an owned buffer, or part of a region.
///
/// # Safety
///
/// The memory that `source` describes must stay valid and unchanged for as long as the value lives
/// and is not used, even if it is moved or leaked. A value with no destructor must not own it.
pub unsafe trait SendBuffer {
    /// The type of its elements: `u8` for bytes, and `()` if it is packed.
    type Element;
    /// Whether it is always [one range](BufferLayout::Contiguous), as a collective needs.
    const IS_CONTIGUOUS: bool = true;

    /// Describes the memory. It must not use the worker, which may be locked during this call.
    fn source(&mut self) -> BufferLayout<'_>;
}

/// Memory that an operation can write. A `Vec` offers its length, not its capacity.
///
/// # Safety
///
/// As for [`SendBuffer`]; the memory must also be writable, with any bytes, and otherwise unused.
pub unsafe trait RecvBuffer: SendBuffer {
    /// Describes the memory. It must not use the worker, which may be locked during this call.
    fn destination(&mut self) -> BufferLayout<'_>;

    /// Whether the memory can be seen other than through this value.
    fn is_shared(&self) -> bool {
        false
    }
}

/// Where the bytes of a buffer are.
pub enum BufferLayout<'a> {
    /// One range of any kind of memory.
    Contiguous(Span<'a>),
    /// Several ranges, one after the other.
    Vectored(Vec<Span<'a>>),
    /// Data that is not memory. Only `ucp` takes it, and drops it when the operation completes.
    Packed(BorrowedPacker<'a>),
}

/// A packer that may point into a buffer, and so cannot be used once the borrow of that has ended.
///
/// ```compile_fail,E0505
/// # use rucx_uct::{BufferLayout, SendBuffer};
/// fn outlive(mut buffer: impl SendBuffer) {
///     let BufferLayout::Packed(packer) = buffer.source() else { return };
///     drop(buffer);
///     drop(packer);
/// }
/// ```
pub struct BorrowedPacker<'a>(Box<dyn Packer>, PhantomData<&'a mut ()>);

impl BorrowedPacker<'_> {
    /// Wraps a packer. It may be dropped after its buffer, and must not touch that then.
    pub fn new(packer: Box<dyn Packer>) -> Self {
        Self(packer, PhantomData)
    }

    /// The packer, with no lifetime.
    ///
    /// # Safety
    ///
    /// Its methods may be called only while the buffer exists and nothing else uses it.
    pub unsafe fn unbound(self) -> Box<dyn Packer> {
        self.0
    }
}

impl fmt::Debug for BorrowedPacker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Packed").field(&self.0.packed_len()).finish()
    }
}

impl<'a> BufferLayout<'a> {
    #[inline]
    fn pieces<P>(self, convert: impl Fn(Span<'a>) -> P) -> SmallVec<[P; 1]> {
        match self {
            Self::Contiguous(span) => [convert(span)].into(),
            Self::Vectored(spans) => Vec::from_iter(spans.into_iter().map(convert)).into(),
            Self::Packed(_) => panic!("a buffer of bytes is not packed"),
        }
    }
}

#[inline]
pub(crate) fn sources(buffer: &mut impl SendBuffer<Element = u8>) -> SmallVec<[Span<'_>; 1]> {
    buffer.source().pieces(|span| span)
}

#[inline]
pub(crate) fn destinations(
    buffer: &mut impl RecvBuffer<Element = u8>,
) -> SmallVec<[SpanMut<'_>; 1]> {
    // SAFETY: `RecvBuffer` promises that the memory is writable, and otherwise unused.
    buffer.destination().pieces(|span| unsafe { SpanMut::assume_writable(span) })
}

impl fmt::Debug for BufferLayout<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Contiguous(span) => span.fmt(f),
            Self::Vectored(spans) => spans.fmt(f),
            Self::Packed(packer) => packer.fmt(f),
        }
    }
}

/// Data that its owner turns into bytes, and back, a fragment at a time.
///
/// Fragments may come in any order, and one may be asked for again. The methods run inside the
/// worker, and must not use it.
pub trait Packer: Send {
    /// The number of bytes that it packs into, or has room to unpack.
    fn packed_len(&self) -> usize;

    /// Writes the bytes from `offset` on into `fragment`, and returns how many: at least one.
    fn pack(&mut self, offset: usize, fragment: &mut [u8]) -> Result<usize>;

    /// Takes the bytes from `offset` on.
    fn unpack(&mut self, offset: usize, fragment: &[u8]) -> Result<()>;
}

/// What a request of `ucp` or `ucc` holds, and hands back beside its result.
///
/// | The operation was given | Its request gives |
/// |---|---|
/// | no buffer | `Result<T>` |
/// | one buffer | `(Result<T>, buffer)` |
/// | an input and an output | `(Result<T>, (input, output))` |
pub trait Operand {
    /// What the request gives, if its result is a `T`.
    type With<T>;
    /// What is handed back if this is the input and `O` the output.
    type And<O>;

    /// Puts the result and the buffers together.
    fn with<T>(self, result: Result<T>) -> Self::With<T>;

    /// Puts the input and the output together.
    fn and<O>(self, output: O) -> Self::And<O>;
}

impl Operand for () {
    type With<T> = Result<T>;
    type And<O> = O;

    fn with<T>(self, result: Result<T>) -> Result<T> {
        result
    }

    fn and<O>(self, output: O) -> O {
        output
    }
}

impl<B: SendBuffer> Operand for B {
    type With<T> = (Result<T>, B);
    type And<O> = (B, O);

    #[inline(always)]
    fn with<T>(self, result: Result<T>) -> (Result<T>, B) {
        (result, self)
    }

    fn and<O>(self, output: O) -> (B, O) {
        (self, output)
    }
}

impl<I: Operand, B> Operand for (I, B) {
    type With<T> = (Result<T>, I::And<B>);
    type And<O> = (Self, O);

    fn with<T>(self, result: Result<T>) -> Self::With<T> {
        (result, self.0.and(self.1))
    }

    fn and<O>(self, output: O) -> (Self, O) {
        (self, output)
    }
}

#[inline(always)]
fn elements<'a, T: Plain>(start: *const T, count: usize) -> Span<'a> {
    // SAFETY: every caller passes the parts of a slice, and its trait says how long that lasts.
    unsafe { Span::from_raw_parts(start.cast(), count * size_of::<T>(), MemoryKind::Host) }
}

/// Each row is a type, its element and its source. A buffer that can be written also has its
/// destination, and whether it is shared.
macro_rules! buffers {
    ($(
        [$($generics:tt)*] $type:ty, $element:ty:
        |$this:ident| $source:expr $(, $destination:expr, $is_shared:literal)?;
    )*) => {$(
        // SAFETY: the bytes lie behind a pointer, so they stay put, and the value shuts out writers.
        unsafe impl<$($generics)*> SendBuffer for $type {
            type Element = $element;

            #[inline(always)]
            fn source(&mut self) -> BufferLayout<'_> {
                let $this = self;
                BufferLayout::Contiguous($source)
            }
        }
        buffers!(@recv [$($generics)*] $type: $this $($destination, $is_shared)?);
    )*};
    (@recv [$($generics:tt)*] $type:ty: $this:ident) => {};
    (@recv [$($generics:tt)*] $type:ty: $this:ident $destination:expr, $is_shared:literal) => {
        // SAFETY: as above; the value shuts out readers too, or lets them make racy copies only.
        unsafe impl<$($generics)*> RecvBuffer for $type {
            #[inline(always)]
            fn destination(&mut self) -> BufferLayout<'_> {
                let $this = self;
                BufferLayout::Contiguous($destination)
            }

            fn is_shared(&self) -> bool {
                $is_shared
            }
        }
    };
}

buffers! {
    [T: Scalar] &T, T: |it| elements(*it, 1);
    [T: Plain] &[T], T: |it| elements(it.as_ptr(), it.len());
    [T: Plain, const N: usize] &[T; N], T: |it| elements(it.as_ptr(), N);
    [T: Plain] &Vec<T>, T: |it| elements(it.as_ptr(), it.len());
    [T: Plain] Arc<[T]>, T: |it| elements(it.as_ptr(), it.len());
    [T: Plain] Arc<Vec<T>>, T: |it| elements(it.as_ptr(), it.len());
    [T: Plain] Rc<[T]>, T: |it| elements(it.as_ptr(), it.len());
    [] &str, u8: |it| elements(it.as_ptr(), it.len());
    [] &String, u8: |it| elements(it.as_ptr(), it.len());
    [] String, u8: |it| elements(it.as_ptr(), it.len());
    [] &Buffer, u8: |it| elements(it.as_ptr(), it.len());
    [] Span<'_>, u8: |it| *it;
    [T: Scalar] &mut T, T: |it| elements(&raw const **it, 1), elements(&raw mut **it, 1), false;
    [T: Plain] &mut [T], T: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len()), false;
    [T: Plain, const N: usize] &mut [T; N], T: |it| elements(it.as_ptr(), N), elements(it.as_mut_ptr(), N), false;
    [T: Plain] &mut Vec<T>, T: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len()), false;
    [T: Plain] Vec<T>, T: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len()), false;
    [T: Plain] Box<[T]>, T: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len()), false;
    [] Buffer, u8: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len()), false;
    [] &mut Buffer, u8: |it| elements(it.as_ptr(), it.len()), elements(it.as_mut_ptr(), it.len()), false;
    [] SpanMut<'_>, u8: |it| it.as_span(), it.as_span(), true;
    [] RegionSlice, u8: |it| it.span(), it.span(), true;
    [] &RegionSlice, u8: |it| it.span(), it.span(), true;
    [] &Region, u8: |it| it.span(), it.span(), true;
}

/// Several buffers that count as one, in order. None of them may be packed.
#[derive(Clone, Debug)]
pub struct Vectored<B>(pub Vec<B>);

impl<B> Vectored<B> {
    fn concat(&mut self, describe: impl Fn(&mut B) -> BufferLayout<'_>) -> BufferLayout<'_> {
        let buffers = match &mut self.0[..] {
            [only] => return describe(only),
            buffers => buffers,
        };
        let mut spans = Vec::with_capacity(buffers.len());
        for buffer in buffers {
            match describe(buffer) {
                BufferLayout::Contiguous(span) => spans.push(span),
                BufferLayout::Vectored(pieces) => spans.extend(pieces),
                BufferLayout::Packed(_) => panic!("packed data cannot be a piece of a vector"),
            }
        }
        BufferLayout::Vectored(spans)
    }
}

impl<B> FromIterator<B> for Vectored<B> {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        Self(buffers.into_iter().collect())
    }
}

// SAFETY: each piece keeps the promise, and the vector keeps the pieces.
unsafe impl<B: SendBuffer> SendBuffer for Vectored<B> {
    type Element = B::Element;
    const IS_CONTIGUOUS: bool = false;

    #[inline]
    fn source(&mut self) -> BufferLayout<'_> {
        self.concat(B::source)
    }
}

// SAFETY: as above.
unsafe impl<B: RecvBuffer> RecvBuffer for Vectored<B> {
    #[inline]
    fn destination(&mut self) -> BufferLayout<'_> {
        self.concat(B::destination)
    }

    fn is_shared(&self) -> bool {
        self.0.iter().any(B::is_shared)
    }
}
