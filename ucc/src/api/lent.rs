//! Buffers whose addresses an operation holds.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};

/// A value that can be moved while pointers taken from it are in use.
///
/// Moving a `&mut` or a `Box` asserts that it is the only way to its memory, which invalidates such
/// pointers. The compiler assumes nothing about the contents of a `MaybeUninit`.
pub(super) struct Lent<B>(MaybeUninit<B>);

impl<B> Lent<B> {
    #[inline]
    pub(super) fn new(buffers: B) -> Self {
        Self(MaybeUninit::new(buffers))
    }

    /// For taking the pointers.
    #[inline]
    pub(super) fn get_mut(&mut self) -> &mut B {
        // SAFETY: `new` initialised it.
        unsafe { self.0.assume_init_mut() }
    }

    /// For when the pointers are no longer used.
    #[inline]
    pub(super) fn into_inner(self) -> B {
        // SAFETY: `new` initialised it, and it is not dropped here.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Lent<B> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` initialised it, and `into_inner` does not let this run.
        unsafe { self.0.assume_init_drop() }
    }
}
