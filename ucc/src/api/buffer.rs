//! What an operation can read from and write to: ucp's buffers, with a type for their elements.
#![allow(unsafe_code)]

use rucx_ucp::{BufferLayout, Operand, RecvBuffer, Result, SendBuffer, Span, SpanMut};

use super::Array;
use crate::memory::WritableSpan;
use crate::{DataType, Element};

pub(super) mod sealed {
    use super::{View, ViewMut};

    pub trait Source<T> {
        /// `None` for [`InPlace`](super::InPlace).
        fn view(&mut self) -> Option<View<'_>>;
    }

    pub trait Destination<T>: super::RecvBuffer {
        fn view_mut(&mut self) -> ViewMut<'_>;
    }
}

use sealed::{Destination, Source};

/// Elements that an operation reads: [`InPlace`], a [`View`], or any contiguous [`SendBuffer`] of `T`,
/// such as `&[T]`, `&T`, `Vec<T>` or an [`Array`].
///
/// ```compile_fail,E0080
/// fn send(communicator: &rucx_ucc::Communicator) {
///     let _ = communicator.send(rucx_ucp::Vectored(vec![vec![0_u8]; 2]), 1).start();
/// }
/// std::hint::black_box(send as fn(_));
/// ```
pub trait Input<T>: Source<T> {}

impl<T, B: Source<T>> Input<T> for B {}

/// Elements that an operation writes: a [`ViewMut`], or any contiguous [`RecvBuffer`] of `T`, such as
/// `&mut [T]`, `&mut T`, `Vec<T>` or an [`Array`].
pub trait Output<T>: Destination<T> {}

impl<T, B: Destination<T>> Output<T> for B {}

/// As an input: take it from the output buffer.
///
/// Where one side has a block for each rank and the other has a single block, pass the longer
/// buffer. The single block is this rank's own in it. The request hands back only the output.
#[derive(Clone, Copy, Debug)]
pub struct InPlace;

/// The element type of a [`View`] or a [`ViewMut`], which is known only at run time.
#[derive(Debug)]
pub enum Dynamic {}

/// An input of any type, in any memory: on a device, or behind a foreign pointer.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(super) span: Span<'a>,
    pub(super) data_type: DataType,
}

/// An output of any type, in any memory.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(super) sink: WritableSpan<'a>,
    pub(super) data_type: DataType,
}

impl<'a> View<'a> {
    /// The elements in `span`. They need not be aligned, but there must be a whole number of them.
    pub fn new(span: Span<'a>, data_type: DataType) -> Self {
        Self { span, data_type }
    }
}

impl<'a> ViewMut<'a> {
    /// The elements in `span`. They need not be aligned, but there must be a whole number of them.
    pub fn new(span: SpanMut<'a>, data_type: DataType) -> Self {
        Self { sink: span.into(), data_type }
    }
}

#[inline(always)]
fn contiguous<B: SendBuffer>(layout: BufferLayout<'_>) -> Span<'_> {
    const { assert!(B::IS_CONTIGUOUS, "the buffer of a collective must be contiguous") };
    let BufferLayout::Contiguous(span) = layout else { panic!("the buffer is not contiguous") };
    span
}

impl<T: Element, B: SendBuffer<Element = T>> Source<T> for B {
    #[inline]
    fn view(&mut self) -> Option<View<'_>> {
        Some(View::new(contiguous::<B>(self.source()), T::DATA_TYPE))
    }
}

impl<T: Element, B: RecvBuffer<Element = T>> Destination<T> for B {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        // SAFETY: `RecvBuffer` promises that the memory is writable.
        let sink = unsafe { WritableSpan::from_span(contiguous::<B>(self.destination())) };
        ViewMut { sink, data_type: T::DATA_TYPE }
    }
}

impl<T> Source<T> for InPlace {
    #[inline]
    fn view(&mut self) -> Option<View<'_>> {
        None
    }
}

impl Operand for InPlace {
    type With<T> = Result<T>;
    type And<O> = O;

    fn with<T>(self, result: Result<T>) -> Result<T> {
        result
    }

    fn and<O>(self, output: O) -> O {
        output
    }
}

impl Source<Dynamic> for View<'_> {
    #[inline]
    fn view(&mut self) -> Option<View<'_>> {
        Some(*self)
    }
}

impl Destination<Dynamic> for ViewMut<'_> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut { sink: self.sink, data_type: self.data_type }
    }
}

/// Each row is a type, its element and its memory. One that can be written also says if it is shared.
macro_rules! buffers {
    ($(
        [$($generics:tt)*] $type:ty, $element:ty: |$this:ident| $span:expr $(, $is_shared:expr)?;
    )*) => {$(
        // SAFETY: the value keeps or borrows the memory, which no reference covers.
        unsafe impl<$($generics)*> SendBuffer for $type {
            type Element = $element;

            #[inline]
            fn source(&mut self) -> BufferLayout<'_> {
                let $this = self;
                BufferLayout::Contiguous($span)
            }
        }
        buffers!(@recv [$($generics)*] $type: $this $($is_shared)?);
    )*};
    (@recv [$($generics:tt)*] $type:ty: $this:ident) => {};
    (@recv [$($generics:tt)*] $type:ty: $this:ident $is_shared:expr) => {
        // SAFETY: as above. It is writable, and its other users make racy copies only.
        unsafe impl<$($generics)*> RecvBuffer for $type {
            #[inline]
            fn destination(&mut self) -> BufferLayout<'_> {
                self.source()
            }

            #[allow(unused_variables, reason = "it depends on the value only for an array")]
            fn is_shared(&self) -> bool {
                let $this = self;
                $is_shared
            }
        }
    };
}

buffers! {
    [] View<'_>, Dynamic: |it| it.span;
    [] ViewMut<'_>, Dynamic: |it| it.sink.span(), true;
    [T: Element] &Array<T>, T: |it| it.bytes().span(), true;
    [T: Element] &mut Array<T>, T: |it| it.bytes().span(), it.has_other_users();
    [T: Element] Array<T>, T: |it| it.bytes().span(), it.has_other_users();
}
