//! What an operation can read from and write to.

use std::slice;

use rucx_ucp::{Result, Span, SpanMut};

use super::Array;
use crate::memory::{Sink, span_of, span_of_mut};
use crate::{DataType, Element};

pub(super) mod sealed {
    use super::*;

    /// The memory does not move when the value does, unless the value is a reference to it.
    pub trait Source {
        /// `None` for [`InPlace`].
        fn view(&self) -> Option<View<'_>>;
    }

    pub trait Sealed {}

    pub trait Destination: Source {
        fn view_mut(&mut self) -> ViewMut<'_>;

        /// Whether the memory can be seen other than through this value.
        fn is_shared(&self) -> bool;
    }
}

use sealed::{Destination, Sealed, Source};

/// Elements that an operation reads: `&[T]`, `&T`, `Vec<T>`, an [`Array`], a [`View`], or [`InPlace`].
pub trait Input<T>: Source {}

/// Elements that an operation writes: `&mut [T]`, `&mut T`, `Vec<T>`, an [`Array`], or a [`ViewMut`].
pub trait Output<T>: Destination {}

/// What a [`Request`](crate::Request) holds, and hands back beside its result.
///
/// | The operation was given | Its request gives |
/// |---|---|
/// | no buffer | `Result<()>` |
/// | one buffer, or [`InPlace`] and one | `(Result<()>, buffer)` |
/// | two buffers | `(Result<()>, (input, output))` |
///
/// The result of a tagged receive is a [`Received`](crate::Received) in place of `()`.
pub trait Buffers: Sealed {
    /// What the request gives, if its result is an `R`.
    type With<R>;

    /// Puts the result and the buffers together.
    fn with<R>(self, result: Result<R>) -> Self::With<R>;
}

impl Sealed for () {}
impl Buffers for () {
    type With<R> = Result<R>;

    fn with<R>(self, result: Result<R>) -> Result<R> {
        result
    }
}

impl<O> Sealed for (InPlace, O) {}
impl<O: Destination> Buffers for (InPlace, O) {
    type With<R> = (Result<R>, O);

    fn with<R>(self, result: Result<R>) -> Self::With<R> {
        (result, self.1)
    }
}

/// Lets a request hand back a buffer of this type, alone or with an output.
macro_rules! handed_back {
    ([$($generics:tt)*] $type:ty) => {
        handed_back!(@ [$($generics)*] $type);
        handed_back!(@ [O: Destination, $($generics)*] ($type, O));
    };
    (@ [$($generics:tt)*] $type:ty) => {
        impl<$($generics)*> Sealed for $type {}
        impl<$($generics)*> Buffers for $type {
            type With<R> = (Result<R>, Self);

            fn with<R>(self, result: Result<R>) -> Self::With<R> {
                (result, self)
            }
        }
    };
}
handed_back!([] View<'_>);
handed_back!([] ViewMut<'_>);

/// As an input: take it from the output buffer.
///
/// Where one side has a block for each rank and the other has a single block, pass the longer
/// buffer. The single block is this rank's own in it.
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
    pub(super) sink: Sink<'a>,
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

macro_rules! inputs {
    ($([$($generics:tt)*] $type:ty => |$this:ident| $span:expr;)*) => {$(
        handed_back!([T: Element, $($generics)*] $type);
        impl<T: Element, $($generics)*> Input<T> for $type {}
        impl<T: Element, $($generics)*> Source for $type {
            #[inline]
            fn view(&self) -> Option<View<'_>> {
                let $this = self;
                Some(View::new($span, T::DATA_TYPE))
            }
        }
    )*};
}

macro_rules! outputs {
    ($([$($generics:tt)*] $type:ty => |$this:ident| $span:expr, $is_shared:expr;)*) => {$(
        impl<T: Element, $($generics)*> Output<T> for $type {}
        impl<T: Element, $($generics)*> Destination for $type {
            #[inline]
            fn view_mut(&mut self) -> ViewMut<'_> {
                let $this = self;
                ViewMut::new($span, T::DATA_TYPE)
            }

            #[allow(unused_variables, reason = "it depends on the value only for an array")]
            fn is_shared(&self) -> bool {
                let $this = self;
                $is_shared
            }
        }
    )*};
}

inputs! {
    [] &T => |this| span_of(slice::from_ref(*this));
    [] &mut T => |this| span_of(slice::from_ref(&**this));
    [] &mut [T] => |this| span_of(this);
    [const N: usize] &mut [T; N] => |this| span_of(&**this);
    [] &mut Vec<T> => |this| span_of(this);
    [] &mut Array<T> => |this| this.bytes().span();
    [] &[T] => |this| span_of(this);
    [const N: usize] &[T; N] => |this| span_of(*this);
    [] &Vec<T> => |this| span_of(this);
    [] Vec<T> => |this| span_of(this);
    [] &Array<T> => |this| this.bytes().span();
    [] Array<T> => |this| this.bytes().span();
}

outputs! {
    [] &mut T => |this| span_of_mut(slice::from_mut(*this)), false;
    [] &mut Array<T> => |this| this.bytes().span_mut(), Array::is_shared(this);
    [] &mut [T] => |this| span_of_mut(this), false;
    [const N: usize] &mut [T; N] => |this| span_of_mut(*this), false;
    [] &mut Vec<T> => |this| span_of_mut(this), false;
    [] Vec<T> => |this| span_of_mut(this), false;
    [] &Array<T> => |this| this.bytes().span_mut(), true;
    [] Array<T> => |this| this.bytes().span_mut(), Array::is_shared(this);
}

impl<T> Input<T> for InPlace {}
impl Source for InPlace {
    #[inline]
    fn view(&self) -> Option<View<'_>> {
        None
    }
}

impl Input<Dynamic> for View<'_> {}
impl Source for View<'_> {
    #[inline]
    fn view(&self) -> Option<View<'_>> {
        Some(*self)
    }
}

impl Source for ViewMut<'_> {
    #[inline]
    fn view(&self) -> Option<View<'_>> {
        Some(View::new(self.sink.span(), self.data_type))
    }
}

impl Output<Dynamic> for ViewMut<'_> {}
impl Destination for ViewMut<'_> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut { sink: self.sink, data_type: self.data_type }
    }

    fn is_shared(&self) -> bool {
        true
    }
}
