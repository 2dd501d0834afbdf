//! What a process holds, for tests that look for leaks.

use std::fs;

/// A count of this process's resources. Tests share their process, so take it in a child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Open file descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
    /// Shared mappings, such as those of memfds.
    pub shared_mappings: usize,
}

impl Usage {
    /// Counts them.
    pub fn now() -> Self {
        let entries = |folder| fs::read_dir(folder).expect("/proc").count();
        let maps = fs::read_to_string("/proc/self/maps").expect("/proc");
        let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|p| p.ends_with('s'));
        Self {
            // One descriptor is that of the listing itself.
            descriptors: entries("/proc/self/fd") - 1,
            threads: entries("/proc/self/task"),
            shared_mappings: maps.lines().filter(is_shared).count(),
        }
    }

    /// The memory that this process has in RAM.
    pub fn resident_bytes() -> usize {
        own_field("VmRSS:") * 1024
    }

    /// The memory that adapters have pinned for this process.
    pub fn pinned_bytes() -> usize {
        own_field("VmPin:") * 1024
    }

    /// The most that [`resident_bytes`](Self::resident_bytes) has ever been.
    pub fn peak_resident_bytes() -> usize {
        own_field("VmHWM:") * 1024
    }

    /// How often the threads of process `pid` have gone to sleep. The count is constant while no
    /// thread wakes.
    pub fn sleeps(pid: u32) -> usize {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("the process exists");
        // A thread that has been joined may be listed, and gone by the time that it is read.
        let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
        let statuses = threads.flatten().flat_map(read);
        statuses.map(|status| field(&status, "voluntary_ctxt_switches:")).sum()
    }
}

fn own_field(name: &str) -> usize {
    field(&fs::read_to_string("/proc/self/status").expect("/proc"), name)
}

fn field(status: &str, name: &str) -> usize {
    let value = status.lines().find_map(|line| line.strip_prefix(name)).expect("a known field");
    value.trim_end_matches("kB").trim().parse().expect("a number")
}
