//! A field that takes one word until it is first changed, which keeps an unused endpoint small.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

/// A type whose default value is available as a `static`.
pub(crate) trait Empty: Default + 'static {
    const EMPTY: &'static Self;
}

impl<T: 'static> Empty for Vec<T> {
    const EMPTY: &'static Self = &Vec::new();
}

impl<T: 'static> Empty for VecDeque<T> {
    const EMPTY: &'static Self = &VecDeque::new();
}

/// Reads as an empty `T`. The first mutable borrow allocates.
#[derive(Default)]
pub(crate) struct LazyBox<T>(Option<Box<T>>);

impl<T: Empty> Deref for LazyBox<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or(T::EMPTY)
    }
}

impl<T: Empty> DerefMut for LazyBox<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}
