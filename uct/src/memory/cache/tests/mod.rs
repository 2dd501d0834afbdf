//! Every way to replace pages, against an adapter that only numbers its registrations.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use nix::errno::Errno;
use nix::libc::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE};
use rucx_testkit::{Usage, restrict, skip, spawn, until};

use super::userfault::Userfault;
use super::*;

const LEN: usize = 256 << 10;
/// A whole page on any machine.
const PART: usize = 64 << 10;
static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Numbering;
struct Charge(usize);

impl Drop for Charge {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.0, Ordering::SeqCst);
    }
}

impl Adapter for Numbering {
    fn has_pinned(&self, memory: Span<'_>) -> bool {
        memory.pin(1).is_some()
    }

    unsafe fn pin_locally(&self, memory: Span<'_>) -> Result<Option<Pin>> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Ok((!self.has_pinned(memory)).then(|| {
            PINNED_BYTES.fetch_add(memory.len(), Ordering::SeqCst);
            let (local_key, charge) = (NEXT.fetch_add(1, Ordering::SeqCst), Charge(memory.len()));
            Pin { domain: 1, local_key, remote_key: 0, registration: Box::new(charge) }
        }))
    }
}

/// Runs `test` in a process of its own.
macro_rules! with_cache {
    ($test:expr) => {
        if let Err(error) = Userfault::open() {
            skip!(hardware: format!("{error}"), "a kernel that allows userfaultfd");
        }
        spawn((), |_, ()| {
            let test: fn(Cache) = $test;
            // Only the main thread's allocations move the break.
            std::thread::spawn(move || test(running_cache())).join().unwrap()
        })
        .join_long()
    };
}

/// A cache whose threads have started, and so map nothing into the holes that a test leaves.
fn running_cache() -> Cache {
    let (cache, start) = (Cache::open().unwrap(), map(LEN));
    sure_key(&cache, start, LEN);
    map_at(start, LEN);
    until("the eviction", || PINNED_BYTES.load(Ordering::SeqCst) == 0);
    cache
}

fn register(cache: &Cache, start: *mut c_void, len: usize) -> Option<RegionSlice> {
    // SAFETY: nothing reads or writes through the span or the result.
    unsafe {
        cache.register(Span::from_raw_parts(start.cast(), len, MemoryKind::Host), &[&Numbering])
    }
}

/// The number of the registration that serves these bytes.
fn key(cache: &Cache, start: *mut c_void, len: usize) -> Option<u32> {
    register(cache, start, len).map(|slice| slice.span().pin(1).unwrap().local_key)
}

/// As `key`, for memory that is cacheable. A look-up fails while any thread is unmapping.
fn sure_key(cache: &Cache, start: *mut c_void, len: usize) -> u32 {
    let mut found = None;
    until("a registration", || {
        found = key(cache, start, len);
        found.is_some()
    });
    found.unwrap()
}

fn map_with(at: *mut c_void, len: usize, flags: i32, fd: i32) -> *mut c_void {
    // SAFETY: the tests name only addresses that they have mapped, and hold no reference to them.
    let start = unsafe { libc::mmap(at, len, libc::PROT_READ | libc::PROT_WRITE, flags, fd, 0) };
    assert_ne!(start, libc::MAP_FAILED, "{}", Errno::last());
    start
}

fn map(len: usize) -> *mut c_void {
    map_with(null_mut(), len, MAP_PRIVATE | MAP_ANONYMOUS, -1)
}

fn map_at(at: *mut c_void, len: usize) {
    map_with(at, len, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1);
}

const WAYS: [&str; 12] = [
    "munmap",
    "munmap of a part",
    "mmap over it",
    "mremap away",
    "mremap onto it",
    "mremap that shrinks",
    "mremap that keeps the mapping",
    "MADV_DONTNEED",
    "MADV_DONTNEED_LOCKED",
    "MADV_FREE",
    "shmat over it",
    "more changes than the log holds",
];

/// Leaves other pages at some of the `LEN` bytes at `start`.
fn replace(way: &str, start: *mut c_void) {
    let part = start.wrapping_byte_add(LEN - PART);
    // SAFETY: the test has mapped the range, and holds no reference to it.
    unsafe {
        let remap = |from, to: *mut c_void, flags| {
            assert_eq!(libc::mremap(from, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to), to)
        };
        match way {
            "munmap" => (assert_eq!(libc::munmap(start, LEN), 0), map_at(start, LEN)).1,
            "munmap of a part" => (assert_eq!(libc::munmap(part, PART), 0), map_at(part, PART)).1,
            "mmap over it" => map_at(part, PART),
            "mremap away" => (remap(start, map(LEN), 0), map_at(start, LEN)).1,
            "mremap onto it" => remap(map(LEN), start, 0),
            "mremap that shrinks" => {
                assert_eq!(libc::mremap(start, LEN, LEN - PART, 0), start);
                map_at(part, PART);
            }
            "mremap that keeps the mapping" => remap(start, map(LEN), libc::MREMAP_DONTUNMAP),
            "MADV_DONTNEED" => assert_eq!(libc::madvise(part, PART, libc::MADV_DONTNEED), 0),
            "MADV_DONTNEED_LOCKED" => {
                // Before Linux 5.18 there is no such advice.
                if libc::madvise(part, PART, libc::MADV_DONTNEED_LOCKED) != 0 {
                    replace("MADV_DONTNEED", start);
                }
            }
            "MADV_FREE" => assert_eq!(libc::madvise(part, PART, libc::MADV_FREE), 0),
            // The kernel reports none of this.
            "shmat over it" => {
                let id = libc::shmget(libc::IPC_PRIVATE, PART, 0o600);
                assert_eq!(libc::shmat(id, part, libc::SHM_REMAP), part);
                assert_eq!(libc::shmctl(id, libc::IPC_RMID, null_mut()) | libc::shmdt(part), 0);
                map_at(part, PART);
            }
            _ => (0..1100).for_each(|_| replace("MADV_DONTNEED", start)),
        }
    }
}

#[test]
fn replaced_pages_are_registered_anew_whichever_thread_replaced_them() {
    with_cache!(|cache| {
        for (way, is_elsewhere) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
            let start = map(LEN);
            let before = sure_key(&cache, start, LEN);
            assert_eq!(sure_key(&cache, start.wrapping_byte_add(5), LEN - 9), before, "{way}");
            // The lock keeps the evictor out, so that the look-up finds the changes waiting.
            let (guard, address) = (lock(&cache.0.shared.state), start.expose_provenance());
            let change = move || replace(way, std::ptr::with_exposed_provenance_mut(address));
            if is_elsewhere {
                std::thread::spawn(change).join().unwrap()
            } else {
                change()
            }
            drop(guard);
            let after = sure_key(&cache, start, LEN);
            assert!(after > before && after == sure_key(&cache, start, LEN), "{way}");
        }
    });
}

#[test]
fn a_heap_that_shrinks_and_grows_is_registered_anew() {
    with_cache!(|cache| {
        // SAFETY: no other thread moves the break meanwhile.
        let grow = |by: isize| unsafe { libc::sbrk(by) };
        let start = grow(0).wrapping_byte_add(PART);
        let before = (grow(2 * LEN as isize), sure_key(&cache, start, LEN)).1;
        grow(-2 * LEN as isize);
        grow(2 * LEN as isize);
        assert!(sure_key(&cache, start, LEN) > before);
    });
}

#[test]
fn an_address_that_another_thread_has_just_unmapped_is_never_a_hit() {
    with_cache!(|cache| {
        let rounds = || {
            let mut seen = Vec::new();
            for _ in 0..500 {
                let start = map(LEN);
                seen.extend(key(&cache, start, LEN));
                // SAFETY: this thread has just mapped it.
                assert_eq!(unsafe { libc::munmap(start, LEN) }, 0);
            }
            seen
        };
        let mut seen = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(rounds)).map(|thread| thread.join().unwrap()).concat()
        });
        seen.sort_unstable();
        assert!(!seen.is_empty() && seen.windows(2).all(|pair| pair[0] != pair[1]));
    });
}

#[test]
fn freed_pages_are_unpinned_with_no_further_call() {
    with_cache!(|cache| {
        let start = map(LEN);
        sure_key(&cache, start, LEN);
        assert_eq!(PINNED_BYTES.load(Ordering::SeqCst), LEN);
        replace("munmap", start);
        until("the eviction", || PINNED_BYTES.load(Ordering::SeqCst) == 0);
    });
}

#[test]
fn memory_that_could_change_unreported_is_not_cached() {
    with_cache!(|cache| {
        let file = nix::sys::memfd::memfd_create("file", nix::sys::memfd::MFdFlags::empty());
        let file = file.unwrap();
        nix::unistd::ftruncate(&file, LEN as i64).unwrap();
        let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
        let shared = libc::MAP_SHARED;
        for (flags, fd) in [(shared | MAP_ANONYMOUS, -1), (shared, fd), (MAP_PRIVATE, fd)] {
            let start = map(LEN);
            sure_key(&cache, start, LEN);
            map_with(start, PART, flags | MAP_FIXED, fd);
            assert_eq!(key(&cache, start, LEN), None);
        }
        let (programs, start) = (Userfault::open().unwrap(), map(LEN));
        programs.watch(&(start.addr()..start.addr() + LEN)).unwrap();
        assert_eq!(key(&cache, start, LEN), None);
    });
}

#[test]
fn a_mapping_that_was_partly_used_can_still_be_remapped_whole() {
    with_cache!(|cache| {
        let start = map(LEN);
        sure_key(&cache, start.wrapping_byte_add(PART), PART);
        replace("mremap away", start);
    });
}

#[test]
fn the_cache_keeps_to_half_of_the_limit_and_evicts_the_oldest_idle_entry() {
    with_cache!(|cache| {
        restrict::locked_memory(6 * LEN as u64);
        let all = map(8 * LEN);
        let buffer = |index: usize| all.wrapping_byte_add(index * LEN);
        let held = register(&cache, buffer(0), LEN).unwrap();
        let keys = [0, 1, 2, 1, 3].map(|index| sure_key(&cache, buffer(index), LEN));
        assert_eq!(PINNED_BYTES.load(Ordering::SeqCst), 3 * LEN);
        assert_eq!([0, 1].map(|index| sure_key(&cache, buffer(index), LEN)), keys[..2]);
        assert!(sure_key(&cache, buffer(2), LEN) > keys[4]);
        assert_eq!(key(&cache, buffer(4), 4 * LEN), None);
        assert!(Cache::evict_idle());
        assert_eq!(PINNED_BYTES.load(Ordering::SeqCst), held.len());
    });
}

#[test]
fn a_forked_child_has_a_cache_of_its_own_and_leaves_its_parents_alone() {
    with_cache!(|cache| {
        let start = map(LEN);
        let before = sure_key(&cache, start, LEN);
        // SAFETY: the child ends with `_exit`.
        match unsafe { nix::unistd::fork() }.unwrap() {
            nix::unistd::ForkResult::Child => {
                let own = Cache::open().unwrap();
                let first = sure_key(&own, start, LEN);
                replace("munmap", start);
                let is_right = first > before && sure_key(&own, start, LEN) > first;
                // SAFETY: it takes no pointer.
                unsafe { libc::_exit((!is_right).into()) }
            }
            nix::unistd::ForkResult::Parent { child } => {
                let exited = nix::sys::wait::WaitStatus::Exited(child, 0);
                assert_eq!(nix::sys::wait::waitpid(child, None), Ok(exited));
            }
        }
        assert_eq!(sure_key(&cache, start, LEN), before);
    });
}

#[test]
fn the_last_user_leaves_no_thread_descriptor_or_watch_behind() {
    with_cache!(|cache| {
        drop(cache);
        let (before, start) = (Usage::now(), map(LEN));
        sure_key(&Cache::open().unwrap(), start, LEN);
        until("the threads' end", || Usage::now().threads <= before.threads);
        assert_eq!(Usage::now().descriptors, before.descriptors);
        assert_eq!(PINNED_BYTES.load(Ordering::SeqCst), 0);
        replace("munmap", start);
    });
}

#[test]
fn there_is_no_cache_where_the_call_is_refused() {
    spawn((), |_, ()| {
        restrict::refuse(&[libc::SYS_userfaultfd], Errno::EPERM);
        assert!(Cache::open().unwrap_err().to_string().contains("userfaultfd"));
    })
    .join();
}

#[test]
fn a_watch_ends_with_every_way_to_replace_its_pages_and_with_no_other_change() {
    with_cache!(|cache| {
        for way in WAYS {
            let (start, other) = (map(LEN), map(LEN));
            // SAFETY: nothing reads or writes through the span.
            let memory = unsafe { Span::from_raw_parts(start.cast(), LEN, MemoryKind::Host) };
            let watch = cache.watch(memory).unwrap();
            map_at(other, LEN);
            assert!(cache.is_unchanged(&watch), "{way}");
            replace(way, start);
            assert!(!cache.is_unchanged(&watch), "{way}");
        }
    });
}
