//! Two processes, each on a core of its own, and the shared page through which they synchronise.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Instant;

use anyhow::{Result, ensure};
use crossbeam::utils::CachePadded;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, wait, waitpid};
use nix::unistd::{ForkResult, Pid};
use rucx_ucs::cpus;

/// The most that a rank can hand to the other at once.
pub(crate) const EXCHANGE_BYTES: usize = 16 << 10;

struct Shared {
    line: CachePadded<AtomicU64>,
    barriers: [CachePadded<AtomicU64>; 2],
    letters: [(AtomicUsize, [AtomicU8; EXCHANGE_BYTES]); 2],
}

pub(crate) struct Pair {
    pub(crate) rank: usize,
    shared: &'static Shared,
    /// How often the cache line has moved between the cores.
    passes: Cell<u64>,
}

/// Zeroed pages that the ranks will share, and that are never unmapped.
pub(crate) fn shared_memory(bytes: usize) -> Result<*mut u8> {
    let bytes = NonZero::new(bytes).unwrap_or(NonZero::<usize>::MIN);
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel picks an address that nothing uses.
    Ok(unsafe { mmap_anonymous(None, bytes, access, MapFlags::MAP_SHARED) }?.as_ptr().cast())
}

/// Runs `body` in both ranks. They wait for each other by spinning, so one that fails ends both.
///
/// The process must not have started a thread.
pub(crate) fn run(has_busy_neighbour: bool, body: impl FnOnce(&Pair) -> Result<()>) -> Result<()> {
    let cpus = cpus::two_separate_cores()?;
    ensure!(cpus[0] != cpus[1], "the ranks need two CPUs");
    // SAFETY: the memory is aligned and stays, and zeroes are valid for the atomics in it.
    let shared = unsafe { &*shared_memory(size_of::<Shared>())?.cast::<Shared>() };
    let mut children = Vec::new();
    for rank in 0..2 + usize::from(has_busy_neighbour) {
        // SAFETY: this process has one thread.
        if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
            children.push(child);
            continue;
        }
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        cpus::pin(&[cpus[rank.min(1)]])?;
        if rank == 2 {
            loop {
                std::hint::black_box(());
            }
        }
        let outcome = body(&Pair { rank, shared, passes: Cell::new(0) });
        let outcome = outcome.inspect_err(|error| eprintln!("rank {rank}: {error:#}"));
        // SAFETY: it takes no pointer. The libraries' exit handlers would find them still in use.
        unsafe { nix::libc::_exit(outcome.is_err().into()) }
    }
    supervise(children)
}

fn supervise(mut children: Vec<Pid>) -> Result<()> {
    let outcome = (0..2).try_for_each(|_| {
        let status = wait()?;
        children.retain(|&child| Some(child) != status.pid());
        ensure!(matches!(status, WaitStatus::Exited(_, 0)), "a rank failed: {status:?}");
        Ok(())
    });
    for child in children {
        kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None))?;
    }
    outcome
}

impl Pair {
    /// A barrier.
    pub(crate) fn barrier(&self) {
        self.barrier_while(|| {});
    }

    /// A barrier in which the first to come calls `serve` again and again.
    pub(crate) fn barrier_while(&self, mut serve: impl FnMut()) {
        let reached = self.shared.barriers[self.rank].fetch_add(1, Release) + 1;
        while self.shared.barriers[1 - self.rank].load(Acquire) < reached {
            serve();
        }
    }

    /// Hands `ours` to the other rank, and returns what that one handed over.
    pub(crate) fn exchange(&self, ours: &[u8]) -> Vec<u8> {
        let (len, bytes) = &self.shared.letters[self.rank];
        len.store(ours.len(), Relaxed);
        bytes[..ours.len()].iter().zip(ours).for_each(|(to, &byte)| to.store(byte, Relaxed));
        self.barrier();
        let (len, bytes) = &self.shared.letters[1 - self.rank];
        let theirs = bytes[..len.load(Relaxed)].iter().map(|byte| byte.load(Relaxed)).collect();
        self.barrier();
        theirs
    }

    /// Rank 0's `value`, in both ranks.
    pub(crate) fn broadcast(&self, value: u64) -> u64 {
        let theirs = self.exchange(&value.to_ne_bytes());
        let theirs = u64::from_ne_bytes(theirs.try_into().expect("both ranks call this"));
        if self.rank == 0 { value } else { theirs }
    }

    /// How long a cache line takes from one core to the other, right now.
    pub(crate) fn line_ns(&self) -> f64 {
        const TRIPS: u64 = 40;
        self.barrier();
        // The median of several batches hides an interrupt.
        let mut batches = [(); 5].map(|()| {
            let (first, start) =
                (self.passes.replace(self.passes.get() + 2 * TRIPS), Instant::now());
            for turn in (0..TRIPS).map(|trip| first + 2 * trip + self.rank as u64) {
                while self.shared.line.load(Acquire) != turn {}
                self.shared.line.store(turn + 1, Release);
            }
            start.elapsed()
        });
        batches.sort();
        batches[batches.len() / 2].as_nanos() as f64 / (2 * TRIPS) as f64
    }
}
