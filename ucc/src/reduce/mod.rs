//! Reductions with vector instructions, chosen at run time.
//!
//! Sources are folded from first to last, so a result depends on their order alone, and every
//! instruction set gives the same bits.
#![allow(unsafe_code)]

mod convert;
mod kernels;
mod racy;
#[cfg(test)]
mod tests;

use std::mem::MaybeUninit;
use std::ptr;

use rucx_ucp::{MemoryKind, Span, SpanMut};

pub(crate) use self::kernels::InstructionSet;
use self::kernels::Kernels;
use crate::memory::{WritableSpan, is_on_host, pieces};
use crate::{DataType, ReduceOp};

/// The bytes of partial results that are worked on at a time. They stay in the first-level cache.
const BLOCK: usize = 4096;

#[repr(align(64))]
struct Block(MaybeUninit<[u8; BLOCK]>);

/// What the numbers in a buffer are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// The user's elements: an input, or a finished result.
    Element,
    /// The result for some of the ranks: `f32` for the 16-bit types, and not yet divided.
    Partial,
}

/// One operation on one type, from one form to another.
#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    kernels: Kernels,
    /// The kernels' type.
    scalar: DataType,
    /// The scalars in one element: two in a complex number, and its bytes for a bitwise operation.
    scalars_per_element: usize,
    ranks: usize,
    from: Form,
    to: Form,
}

impl Reducer {
    /// From elements to elements. An average divides by `ranks`.
    #[inline]
    pub(crate) fn new(
        set: InstructionSet,
        data_type: DataType,
        op: ReduceOp,
        ranks: usize,
    ) -> Self {
        let (scalar, op) = op.kernel_for(data_type);
        let scalars_per_element = data_type.bytes() >> scalar.bytes().ilog2();
        let kernels = set.kernels(scalar, op);
        Self { kernels, scalar, scalars_per_element, ranks, from: Form::Element, to: Form::Element }
    }

    #[inline]
    pub(crate) fn between(self, from: Form, to: Form) -> Self {
        Self { from, to, ..self }
    }

    /// The bytes in one element of a source.
    #[inline]
    pub(crate) fn source_size(&self) -> usize {
        self.scalars_per_element * self.scalar_size(self.from)
    }

    /// The bytes in one element of the result.
    #[inline]
    pub(crate) fn result_size(&self) -> usize {
        self.scalars_per_element * self.scalar_size(self.to)
    }

    #[inline]
    fn scalar_size(&self, form: Form) -> usize {
        if form == Form::Partial { self.scalar.partial().bytes() } else { self.scalar.bytes() }
    }

    /// Changes the form of a single source.
    pub(crate) fn convert(&self, source: Span<'_>, result: WritableSpan<'_>) {
        self.fold(1, |_| source, result, None);
    }

    /// Fills `result`, and `copy` too, from `sources` buffers. Either may be one of the sources.
    #[inline]
    pub(crate) fn fold<'a>(
        &self,
        sources: usize,
        source: impl Fn(usize) -> Span<'a>,
        result: WritableSpan<'_>,
        copy: Option<WritableSpan<'_>>,
    ) {
        let count = result.len() >> self.scalar_size(self.to).ilog2();
        let source_len = count * self.scalar_size(self.from);
        let source = |index| start_of(source(index), source_len).cast_const();
        let copy = copy.map_or(ptr::null_mut(), |copy| start_of(copy.span(), result.len()));
        let result = start_of(result.span(), 0);
        // SAFETY: `start_of` checked each buffer, and sinks are writable.
        unsafe {
            match self.needed_kernels() {
                Kernels { combine, widen: None, divide: None, narrow: None } if sources == 2 => {
                    combine(result, copy, source(0), source(1), count);
                }
                _ => self.fold_blocks(sources, &source, [result, copy], count),
            }
        }
    }

    /// The kernels, without the conversions that the two forms do not need.
    #[inline]
    fn needed_kernels(&self) -> Kernels {
        Kernels {
            widen: self.kernels.widen.filter(|_| self.from == Form::Element),
            narrow: self.kernels.narrow.filter(|_| self.to == Form::Element),
            divide: self.kernels.divide.filter(|_| self.to == Form::Element),
            ..self.kernels
        }
    }

    /// # Safety
    ///
    /// Each buffer must be valid for `count` scalars, unless `copy` is null.
    #[inline(never)]
    unsafe fn fold_blocks(
        &self,
        sources: usize,
        source: &dyn Fn(usize) -> *const u8,
        [result, copy]: [*mut u8; 2],
        count: usize,
    ) {
        let Kernels { widen, divide, narrow, .. } = self.needed_kernels();
        let needs_finish = narrow.is_some() || divide.is_some();
        let (source_size, result_size) = (self.scalar_size(self.from), self.scalar_size(self.to));

        let mut blocks = [const { Block(MaybeUninit::uninit()) }; 2];
        let [total, widened] = blocks.each_mut().map(|block| block.0.as_mut_ptr().cast::<u8>());
        for range in pieces(count, BLOCK >> self.scalar_size(Form::Partial).ilog2()) {
            let len = range.len();
            // SAFETY: the caller vouches for `count` numbers, of which `range` is a part.
            // A block holds `len` partial results, and is written before it is read.
            unsafe {
                let load = |index, block: *mut u8| {
                    let numbers = source(index).add(range.start * source_size);
                    widen.map_or(numbers, |widen| {
                        widen(block, numbers, len);
                        block
                    })
                };
                let offset = range.start * result_size;
                let out = result.add(offset);
                let mut so_far = load(0, total);
                for index in 1..sources {
                    let into = if index + 1 == sources && !needs_finish { out } else { total };
                    (self.kernels.combine)(
                        into,
                        ptr::null_mut(),
                        so_far,
                        load(index, widened),
                        len,
                    );
                    so_far = into;
                }
                if let Some(divide) = divide {
                    divide(total, so_far, len, self.ranks);
                    so_far = total;
                }
                match narrow {
                    Some(narrow) => narrow(out, so_far, len),
                    None if so_far != out => copy_bytes(so_far, out, len * result_size),
                    None => {}
                }
                if !copy.is_null() {
                    copy_bytes(out, copy.add(offset), len * result_size);
                }
            }
        }
    }
}

/// The address of `len` bytes of host memory. Panics if `span` has fewer.
#[inline(always)]
fn start_of(span: Span<'_>, len: usize) -> *mut u8 {
    assert!(is_on_host(span) && span.len() >= len);
    span.as_ptr().cast_mut()
}

/// # Safety
///
/// Both must be host memory that is valid for `len` bytes, and the same range or apart.
unsafe fn copy_bytes(source: *const u8, destination: *mut u8, len: usize) {
    // SAFETY: passed on to the caller. Spans may cover memory that others are changing.
    unsafe {
        WritableSpan::from(SpanMut::from_raw_parts(destination, len, MemoryKind::Host))
            .write(Span::from_raw_parts(source, len, MemoryKind::Host));
    }
}
