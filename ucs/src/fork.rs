//! Fork safety: a forked child may drop what it has inherited, with no effect on its parent.
//!
//! The child shares rings and sockets with its parent, and lacks the threads that may have held a
//! lock at the fork. So destructors check their [`Origin`] and do nothing there. The child's copies
//! of sockets are [closed](CloseOnFork), since they would hide the parent's death from its peers.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use nix::libc;

/// The number of forks between the first process that used rucx and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// A bit for each descriptor that a child closes. Linux allows no more unless `fs.nr_open` is raised.
static MARKS: [AtomicU64; crate::descriptors::MAX_LIMIT / 64] = [const { AtomicU64::new(0) }; _];
/// The words of `MARKS` that have been used.
static MARKED_WORDS: AtomicUsize = AtomicUsize::new(0);

/// Identifies the process in which an object was made.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        watch_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this process is a forked descendant of that one. It costs one load.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self::here()
    }
}

/// A value whose destructor does not run in a forked child.
#[derive(Debug)]
pub struct LeakOnFork<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> LeakOnFork<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }

    /// Whether this is a forked child's copy.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }
}

impl<T> Deref for LeakOnFork<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for LeakOnFork<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A socket that a forked child does not keep open. In the child, its descriptor becomes an
/// unconnected socket.
#[derive(Debug)]
pub struct CloseOnFork<S: AsFd> {
    // Declared first: the number is unmarked before it can be given to another file.
    _mark: Mark,
    socket: S,
}

#[derive(Debug)]
struct Mark(usize);

/// A socket that keeps its descriptor for as long as it lives, even if it is leaked.
///
/// # Safety
///
/// The descriptor must stay open for that long. Otherwise a fork would close another file that has
/// reused its number.
pub unsafe trait OwnsDescriptor: AsFd {}

// SAFETY: each owns its descriptor, alone or by a count.
unsafe impl OwnsDescriptor for OwnedFd {}
// SAFETY: as above.
unsafe impl OwnsDescriptor for Arc<OwnedFd> {}
// SAFETY: as above.
unsafe impl OwnsDescriptor for TcpStream {}

impl<S: OwnsDescriptor> CloseOnFork<S> {
    /// Marks `socket`.
    pub fn new(socket: S) -> Self {
        watch_forks();
        let number = socket.as_fd().as_raw_fd() as usize;
        if let Some(word) = MARKS.get(number / 64) {
            MARKED_WORDS.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self { _mark: Mark(number), socket }
    }

    /// The socket, no longer marked.
    pub fn into_inner(self) -> S {
        self.socket
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        if let Some(word) = MARKS.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), SeqCst);
        }
    }
}

impl<S: AsFd> Deref for CloseOnFork<S> {
    type Target = S;

    #[inline(always)]
    fn deref(&self) -> &S {
        &self.socket
    }
}

impl<S: AsFd> AsFd for CloseOnFork<S> {
    #[inline(always)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn watch_forks() {
    // Not a `Once`, which a child could inherit while it is locked.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Relaxed) && !IS_WATCHING.swap(true, SeqCst) {
        // SAFETY: the handler uses only atomics and system calls, as a forked child must.
        if unsafe { libc::pthread_atfork(None, None, Some(enter_child)) } != 0 {
            IS_WATCHING.store(false, SeqCst);
        }
    }
}

extern "C" fn enter_child() {
    GENERATION.fetch_add(1, Relaxed);
    let words = &MARKS[..MARKED_WORDS.load(Relaxed)];
    if words.iter().all(|word| word.load(Relaxed) == 0) {
        return;
    }
    // Each number is redirected and not closed, because its owner closes it when dropped.
    // SAFETY: the call takes no pointer.
    let placeholder =
        unsafe { libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0) };
    for (index, word) in words.iter().enumerate() {
        let marks = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| placeholder >= 0 && marks >> bit & 1 == 1) {
            // SAFETY: the number belongs to a `CloseOnFork`, whose users expect this.
            unsafe { libc::dup3(placeholder, (64 * index + bit) as libc::c_int, libc::O_CLOEXEC) };
        }
    }
    if placeholder >= 0 {
        // SAFETY: it was opened above.
        unsafe { libc::close(placeholder) };
    }
}
