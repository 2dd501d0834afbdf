//! The kernel's `userfaultfd`, used only for its reports of pages that go away.
//!
//! A mapping is registered in write-protect mode and never protected, so it raises no fault.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use rucx_ucs::descriptors::move_high;
use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

// From `linux/userfaultfd.h`. Each argument of an ioctl is a few 64-bit words.
const API: u64 = 0xaa;
const USER_MODE_ONLY: libc::c_int = 1;
const FEATURE_WRITE_PROTECT: u64 = 1;
const FEATURE_EVENT_REMAP: u64 = 1 << 2;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const FEATURE_EVENTS: u64 = FEATURE_EVENT_REMAP | FEATURE_EVENT_REMOVE | FEATURE_EVENT_UNMAP;
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(API as u32, 0);
const IOCTL_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(API as u32, 1);
const IOCTL_CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(API as u32, 7);
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(API as u32, 0x3f);
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;

/// Addresses whose pages are gone, or are about to go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Change {
    pub(super) pages: Range<usize>,
    /// Whether the mapping has gone too.
    pub(super) is_unmapped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatchState {
    /// The range lies in one private anonymous mapping that a `userfaultfd` watches, and every
    /// change so far has been read.
    Watched,
    /// Some thread's change has not been read, or that thread has not run since.
    Changing,
    Unwatched,
}

/// A forked child closes its copy, which would keep the parent's mappings watched with no reader.
pub(super) struct Userfault(CloseOnFork<OwnedFd>);

impl Userfault {
    pub(super) fn open() -> Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })
            .map_err(|errno| Error::os("open a userfaultfd", errno))?;
        // SAFETY: the descriptor is new.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as libc::c_int) };
        let this = Self(CloseOnFork::new(move_high(fd)));
        let [_, offered, _] = this
            .control(IOCTL_API, [API, FEATURE_WRITE_PROTECT | FEATURE_EVENTS, 0])
            .map_err(|errno| Error::os("ask userfaultfd for reports of unmapping", errno))?;
        // Older kernels miscount concurrent changes. `EXACT_ADDRESS` was added after the fix, so it
        // also identifies a kernel with backports.
        if offered & FEATURE_EXACT_ADDRESS == 0 && kernel_version() < Some((5, 15)) {
            return Err(Error::new(Status::Unsupported, "the kernel is older than Linux 5.15"));
        }
        Ok(this)
    }

    /// Fails if another `userfaultfd` has any of the range.
    pub(super) fn watch(&self, pages: &Range<usize>) -> nix::Result<()> {
        let argument = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        self.control(IOCTL_REGISTER, argument).map(drop)
    }

    pub(super) fn unwatch(&self, pages: &Range<usize>) {
        // This fails only for what is no longer mapped as it was.
        _ = self.control(IOCTL_UNREGISTER, [pages.start as u64, pages.len() as u64]);
    }

    /// Issues `UFFDIO_CONTINUE`. It does nothing on anonymous memory, but its error code tells
    /// whether the range is watched and whether a report is unread.
    pub(super) fn probe(&self, pages: &Range<usize>) -> WatchState {
        match self.control(IOCTL_CONTINUE, [pages.start as u64, pages.len() as u64, 0, 0]) {
            Err(Errno::EINVAL) => WatchState::Watched,
            Err(Errno::EAGAIN) => WatchState::Changing,
            _ => WatchState::Unwatched,
        }
    }

    /// Reads one report, which lets the thread that caused it go on. This allocates nothing.
    pub(super) fn read(&self, mut note: impl FnMut(Change)) {
        let mut message = [0_usize; 4];
        if nix::unistd::read(self, message.as_mut_bytes()) != Ok(size_of_val(&message)) {
            return;
        }
        match (message.as_bytes()[0], message) {
            (EVENT_REMAP, [_, from, to, len]) => {
                note(Change { pages: from..from + len, is_unmapped: true });
                note(Change { pages: to..to + len, is_unmapped: true });
            }
            (kind, [_, start, end, _]) => {
                note(Change { pages: start..end, is_unmapped: kind != EVENT_REMOVE })
            }
        }
    }

    fn control<const N: usize>(
        &self,
        request: libc::Ioctl,
        mut argument: [u64; N],
    ) -> nix::Result<[u64; N]> {
        // SAFETY: each caller passes the words that its request takes, and none of these requests
        // changes what memory holds.
        let code = unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument.as_mut_ptr()) };
        Errno::result(code).map(|_| argument)
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = nix::sys::utsname::uname().ok()?;
    let mut numbers = system.release().to_str()?.split(['.', '-']).map(|it| it.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}
