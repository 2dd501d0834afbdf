//! Turns the ways in which verbs fail into errors that name the cause and the remedy.

use std::ffi::c_int;
use std::fmt::Display;
use std::fs;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rucx_ucs::{Error, Result, Status};

use crate::memory::Cache;

/// For a verb that returns null and sets `errno`.
pub(super) fn created<T>(object: *mut T, action: impl Display) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::os(action, Errno::last()))
}

/// As [`created`], for a verb that pins about `bytes` of memory.
pub(super) fn pinned<T>(object: *mut T, bytes: usize, action: impl Display) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| {
        let errno = Errno::last();
        let over_limit = matches!(errno, Errno::ENOMEM | Errno::EPERM)
            .then(|| explain_limit(bytes as u64, bytes_pinned(), locked_memory_limit()?))
            .flatten();
        match over_limit {
            Some(cause) => Error::new(Status::ExceedsLimit, format!("cannot {action}: {cause}"))
                .with_source(errno),
            None => Error::os(action, errno),
        }
    })
}

/// Calls `attempt` again if it hit `RLIMIT_MEMLOCK` and the registration cache could evict
/// something.
pub(super) fn with_eviction<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    attempt().or_else(|error| {
        let has_made_room = error.status() == Status::ExceedsLimit && Cache::evict_idle();
        if has_made_room { attempt() } else { Err(error) }
    })
}

/// For a verb that returns an error number, or -1 with `errno` set.
#[inline(always)]
pub(super) fn check(code: c_int, action: impl Display) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(code, action)) }
}

#[cold]
#[inline(never)]
fn failure(code: c_int, action: impl Display) -> Error {
    let errno = if code == -1 { Errno::last() } else { Errno::from_raw(code.saturating_abs()) };
    Error::os(action, errno)
}

fn explain_limit(wanted: u64, pinned: u64, limit: u64) -> Option<String> {
    // The kernel counts whole pages, of which a range may touch one more at each end.
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok()?? as u64;
    (wanted.saturating_add(pinned + 2 * page) > limit).then(|| {
        format!(
            "{wanted} bytes must be pinned, {pinned} already are, and RLIMIT_MEMLOCK is {limit} \
             bytes; raise it (`ulimit -l unlimited`, `docker run --ulimit memlock=-1`) or \
             register less memory"
        )
    })
}

pub(super) fn locked_memory_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (limit != RLIM_INFINITY).then_some(limit)
}

fn bytes_pinned() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    let kibibytes = field.and_then(|field| field.split_whitespace().next()?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_blamed_only_when_it_is_in_the_way() {
        assert_eq!(explain_limit(1 << 20, 1 << 20, 8 << 20), None);
        let cause = explain_limit(1 << 20, 7 << 20, 8 << 20).unwrap();
        for fact in ["1048576 bytes", "7340032", "RLIMIT_MEMLOCK is 8388608", "ulimit -l"] {
            assert!(cause.contains(fact), "{cause}");
        }
    }
}
