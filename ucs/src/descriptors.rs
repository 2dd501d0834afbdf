//! Keeps rucx's file descriptors out of the range that the program's `select` needs.
//!
//! The usual soft limit of 1,024 exists for `select`, which takes no higher number. A large job
//! needs more descriptors than that, so rucx raises the limit and keeps its own above 1,023. The
//! program's files then get the numbers that they would get without rucx.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::libc::{FD_SETSIZE, STDERR_FILENO};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use nix::sys::timerfd::TimerFd;

/// The first number that `select` cannot take.
const FIRST_HIGH: RawFd = FD_SETSIZE as RawFd;
/// Linux's default ceiling. Some containers allow a billion, and some programs loop up to the limit.
pub(crate) const MAX_LIMIT: usize = 1 << 20;

/// Raises the soft `RLIMIT_NOFILE` to the hard one, up to 2^20, and returns the limit then in force.
pub fn raise_limit() -> u64 {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return FD_SETSIZE as u64 };
    let wanted = hard.min(MAX_LIMIT as u64);
    if soft < wanted && setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).is_ok() {
        return wanted;
    }
    soft
}

/// Moves a new descriptor above the numbers of `select`. It stays where it is if there is no room.
///
/// Every descriptor that rucx keeps goes through here, except one that the program is to wait on.
#[must_use]
pub fn move_high(fd: OwnedFd) -> OwnedFd {
    if fd.as_raw_fd() >= FIRST_HIGH { fd } else { duplicate_high(&fd).unwrap_or(fd) }
}

/// A second descriptor for the same file, [high](move_high) if there is room.
pub fn duplicate(fd: impl AsFd) -> std::io::Result<OwnedFd> {
    duplicate_high(&fd).or_else(|_| fd.as_fd().try_clone_to_owned())
}

fn duplicate_high(fd: impl AsFd) -> nix::Result<OwnedFd> {
    let number = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(FIRST_HIGH))?;
    // SAFETY: the kernel just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// A new eventfd that does not block, with a [high](move_high) descriptor.
pub fn eventfd() -> std::io::Result<OwnedFd> {
    Ok(move_high(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into()))
}

/// A timerfd with a [high](move_high) descriptor.
pub(crate) fn move_timer_high(timer: TimerFd) -> TimerFd {
    // SAFETY: the duplicate is a timerfd that nothing else owns.
    duplicate_high(&timer).map_or(timer, |fd| unsafe { TimerFd::from_raw_fd(fd.into_raw_fd()) })
}

/// Occupies each of the descriptors 0 to 2 that the program has closed.
///
/// Otherwise a socket would get that number, and a stray `printf` would go to a peer. Reading or
/// writing the placeholder fails with `EBADF` as before, `dup2` replaces it, and `exec` closes it.
pub(crate) fn occupy_closed_streams() {
    while let Ok(placeholder) = open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
        && placeholder.as_raw_fd() <= STDERR_FILENO
    {
        let _kept = placeholder.into_raw_fd();
    }
}
