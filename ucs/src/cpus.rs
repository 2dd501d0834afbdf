//! The CPUs that a thread may run on, and their cache.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::{Error, Result, Status};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs that this thread may run on, in ascending order.
pub fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD).map_err(|errno| Error::os("list the CPUs", errno))?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

/// Confines this thread, and those that it starts later, to `cpus`. An empty list changes nothing.
pub fn pin(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    let listed = cpus.iter().try_for_each(|&cpu| set.set(cpu));
    listed.and_then(|()| sched_setaffinity(THIS_THREAD, &set)).map_err(|_| {
        let cause = format!("cannot run on CPU {cpus:?}: it does not exist, or is not allowed");
        Error::new(Status::InvalidParam, cause)
    })
}

/// The first two allowed CPUs that are not threads of one core. Where there are no such two, the
/// first two, or the only one twice.
pub fn two_separate_cores() -> Result<[usize; 2]> {
    let core = |cpu: usize| {
        std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")).ok()
    };
    let allowed = allowed()?;
    let first = allowed.first().copied().unwrap_or(0);
    let apart = allowed.iter().find(|&&cpu| core(cpu) != core(first));
    Ok([first, *apart.or(allowed.get(1)).unwrap_or(&first)])
}

/// The size of the first CPU's level 3 cache, if it has one that the kernel describes.
pub fn level_3_cache_bytes() -> Option<usize> {
    // On AMD, `sysconf` adds up the caches of a whole socket, which no one core can use.
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
    crate::config::parse_size(size.trim()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_thread_has_one_cpu() {
        let pinned = std::thread::spawn(|| {
            let [_, last] = two_separate_cores().unwrap();
            pin(&[last]).unwrap();
            assert_eq!(pin(&[1 << 20]).unwrap_err().status(), Status::InvalidParam);
            assert_eq!(
                (allowed().unwrap(), two_separate_cores().unwrap()),
                (vec![last], [last; 2])
            );
        });
        pinned.join().unwrap();
    }
}
