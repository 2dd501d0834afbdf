//! Keeps rucx's descriptors off the numbers of the standard streams.

use std::os::fd::{AsRawFd, IntoRawFd};

use nix::fcntl::{OFlag, open};
use nix::libc::STDERR_FILENO;
use nix::sys::stat::Mode;

/// Occupies each of the descriptors 0 to 2 that the program has closed.
///
/// Otherwise a socket would get that number, and a stray `printf` would go to a peer. Reading or
/// writing the stand-in fails with `EBADF` as before, `dup2` replaces it, and `exec` closes it.
pub(crate) fn occupy_closed_streams() {
    while let Ok(stand_in) = open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
        && stand_in.as_raw_fd() <= STDERR_FILENO
    {
        let _kept = stand_in.into_raw_fd();
    }
}
