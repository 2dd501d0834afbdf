//! Two threads on two cores, running batches of work until the time is up.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam::utils::CachePadded;
use rucx_ucs::cpus;

/// Where and for how long a probe runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bench {
    pub(crate) cpus: [usize; 2],
    pub(crate) time: Duration,
}

/// How long each batch took. The first, which warms up, is left out.
pub(crate) struct Batches(Vec<Duration>);

impl Batches {
    pub(crate) fn mean_ns(&self, operations: u64) -> f64 {
        let total: Duration = self.0.iter().sum();
        total.as_nanos() as f64 / (self.0.len() as u64 * operations) as f64
    }

    pub(crate) fn median_ns(mut self, operations: u64) -> f64 {
        self.0.sort();
        self.0[self.0.len() / 2].as_nanos() as f64 / operations as f64
    }
}

impl Bench {
    /// Calls `batch` with 0, 1, 2 and so on, on the second core.
    pub(crate) fn alone(self, mut batch: impl FnMut(u64) -> Result<()>) -> Result<Batches> {
        cpus::pin(&self.cpus[1..])?;
        batch(0)?;
        let (start, mut times) = (Instant::now(), Vec::new());
        let mut last = start;
        while times.len() < 2 || last - start < self.time {
            batch(times.len() as u64 + 1)?;
            let now = Instant::now();
            times.push(now - std::mem::replace(&mut last, now));
        }
        Ok(Batches(times))
    }

    /// Like [`alone`](Self::alone) for `lead`, while the first core calls `follow` as often.
    ///
    /// Each waits for the other by spinning, so a failure of either ends the process.
    pub(crate) fn together(
        self,
        mut lead: impl FnMut(u64) -> Result<()>,
        mut follow: impl FnMut(u64) -> Result<()> + Send,
    ) -> Result<Batches> {
        ensure!(self.cpus[0] != self.cpus[1], "this probe needs two CPUs");
        cpus::pin(&self.cpus[..1])?;
        // Twice the number of batches begun, plus one after the last.
        let begun = CachePadded::new(AtomicU64::new(0));
        let follower = || {
            for batch in 0.. {
                let mut state = 0;
                while state <= 2 * batch {
                    state = begun.load(Ordering::Acquire);
                }
                if state == 2 * batch + 1 {
                    break;
                }
                follow(batch).unwrap_or_else(|error| crate::fail(&error));
            }
        };
        std::thread::scope(|scope| {
            let follower = std::thread::Builder::new().spawn_scoped(scope, follower);
            let follower = follower.context("cannot start a thread")?;
            let batches = self.alone(|batch| {
                begun.store(2 * (batch + 1), Ordering::Release);
                lead(batch)
            });
            let batches = batches.unwrap_or_else(|error| crate::fail(&error));
            begun.fetch_add(1, Ordering::Release);
            follower.join().map(|()| batches).map_err(|_| anyhow!("a thread panicked"))
        })
    }
}
