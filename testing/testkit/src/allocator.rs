//! An allocator that counts, to prove that a path allocates nothing or that memory stays bounded.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The system's allocator, with counters. A test binary installs it:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: rucx_testkit::CountingAllocator = rucx_testkit::CountingAllocator;
///
/// assert_eq!(rucx_testkit::allocations(|| drop(std::hint::black_box(Box::new(1)))), 1);
/// ```
#[derive(Debug)]
pub struct CountingAllocator;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

fn count(bytes: usize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    HEAP_BYTES.fetch_add(bytes, Relaxed);
}

// SAFETY: every request goes to `System` unchanged, and counting neither allocates nor panics.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: our caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        count(bytes.wrapping_sub(layout.size()));
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, bytes) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `action`, and returns how often this thread allocated or reallocated meanwhile.
#[track_caller]
pub fn allocations(action: impl FnOnce()) -> usize {
    assert_installed();
    let before = ALLOCATIONS.get();
    action();
    ALLOCATIONS.get() - before
}

/// Repeats `action` until a run of it allocates nothing, and panics after
/// [`patience`](crate::patience).
///
/// With different timing a queue may grow, or a stalled sender may check that its peer is alive, so
/// no fixed number of runs is enough. A cost per operation shows in every run.
#[track_caller]
pub fn until_no_allocation(mut action: impl FnMut()) {
    crate::until("a run that allocates nothing", || allocations(&mut action) == 0);
}

/// The bytes that the whole process has allocated and not freed. Tests share their process, so
/// this means something only in a child.
#[track_caller]
pub fn heap_bytes() -> usize {
    assert_installed();
    HEAP_BYTES.load(Relaxed)
}

#[track_caller]
fn assert_installed() {
    let before = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(0_u8)));
    // The optimiser assumes that allocating has no effects.
    let after = ALLOCATIONS.with(|count| std::hint::black_box(count).replace(before));
    assert_ne!(before, after, "make `CountingAllocator` this binary's #[global_allocator]");
}
