//! A queue of requests, any of which can leave in constant time.
//!
//! A request that is removed from the middle is only marked, and skipped when it reaches the front.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::lazy_box::Empty;
use crate::ids::RequestId;

/// An entry of a [`Queue`].
pub(crate) trait Queued {
    fn request(&self) -> RequestId;
}

impl Queued for RequestId {
    fn request(&self) -> RequestId {
        *self
    }
}

impl Queued for Option<RequestId> {
    fn request(&self) -> RequestId {
        self.unwrap_or(RequestId::NONE)
    }
}

impl Queued for (u64, RequestId) {
    fn request(&self) -> RequestId {
        self.1
    }
}

pub(crate) struct Queue<T> {
    /// The front entry is never a removed one.
    entries: VecDeque<T>,
    /// The removed requests that are still in `entries`. Boxed, to keep endpoints small.
    left: Option<Box<FxHashSet<RequestId>>>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: 'static> Empty for Queue<T> {
    const EMPTY: &'static Self = &Self::new();
}

impl<T> Queue<T> {
    pub(crate) const fn new() -> Self {
        Self { entries: VecDeque::new(), left: None }
    }
}

impl<T: Queued> Queue<T> {
    /// The number of entries, which may count removed ones. It is exact if it is 0 or 1.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The exact number of entries.
    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        self.entries.len() - self.left.as_ref().map_or(0, |left| left.len())
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&T> {
        self.entries.front()
    }

    /// The last entry, which may be a removed one.
    pub(crate) fn back(&self) -> Option<&T> {
        self.entries.back()
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, entry: T) {
        self.entries.push_back(entry);
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        let entry = self.entries.pop_front();
        if self.left.is_some() {
            self.sweep();
        }
        entry
    }

    pub(crate) fn pop_front_if(&mut self, wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        if wanted(self.entries.front_mut()?) { self.pop_front() } else { None }
    }

    /// Takes out a request that is in the queue, unless the queue has been cleared since.
    pub(crate) fn remove(&mut self, id: RequestId) {
        let is_it = |entry: &mut T| entry.request() == id;
        if !self.is_empty() && self.pop_front_if(is_it).is_none() {
            if self.entries.pop_back_if(is_it).is_none() {
                self.left.get_or_insert_default().insert(id);
            }
            self.sweep();
        }
    }

    /// Drops the removed entries: those at the front, or all once they are half the queue.
    #[cold]
    fn sweep(&mut self) {
        let Some(left) = &mut self.left else { return };
        while self.entries.pop_front_if(|entry| left.remove(&entry.request())).is_some() {}
        if 2 * left.len() > self.entries.len() {
            self.entries.retain(|entry| !left.contains(&entry.request()));
            left.clear();
        }
        self.left.take_if(|left| left.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use rucx_testkit::for_seeds;

    use super::*;

    #[test]
    fn it_behaves_like_a_list_and_holds_at_most_twice_as_much() {
        for_seeds(20, |rng| {
            let (mut queue, mut list) = (Queue::default(), VecDeque::new());
            for id in (1..2000).map(RequestId::from_bits) {
                match rng.u8(..if id.to_bits() < 1000 { 8 } else { 5 }) {
                    0 => assert_eq!(queue.pop_front(), list.pop_front()),
                    1 | 2 if !list.is_empty() => {
                        queue.remove(list.remove(rng.usize(..list.len())).unwrap());
                    }
                    _ => {
                        queue.push_back(id);
                        list.push_back(id);
                    }
                }
                assert_eq!((queue.front(), queue.waiting()), (list.front(), list.len()));
                assert!(queue.len() <= 2 * list.len());
            }
        });
    }
}
