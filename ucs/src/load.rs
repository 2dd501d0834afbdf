//! Finding out whether the host has many times more threads to run than cores.

use nix::unistd::{SysconfVar, sysconf};

/// The runnable threads for each core from which a host counts as overloaded.
const THREADS_PER_CORE: u64 = 8;

/// Whether the host is overloaded at this moment. Without `/proc` this is false.
pub(crate) fn is_overloaded() -> bool {
    let cores = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
    let text = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    runnable_threads(&text).is_some_and(|count| count >= THREADS_PER_CORE * cores.cast_unsigned())
}

fn runnable_threads(loadavg: &str) -> Option<u64> {
    loadavg.split(' ').nth(3)?.split_once('/')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_that_of_this_moment_and_not_an_average() {
        assert_eq!(runnable_threads("0.20 0.18 0.12 193/480 11206\n"), Some(193));
        assert_eq!(runnable_threads(""), None);
    }
}
