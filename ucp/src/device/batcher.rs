//! A worker's asynchronous copies: staged writes to a device, and direct copies.
//!
//! Copies are gathered, and go to the device in batches. Each call that adds copies gets a ticket,
//! a sequence number by which its caller learns of their completion. The lock is for a thread that
//! revokes a region, which must see the end of the copies into it.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Span, SpanMut};

use super::{CopyRange, DeviceSlot, Direction, Import, StagingBuffer};

const STAGING_AREA: usize = 2 << 20;
/// Staged bytes go to the device once there are this many, so that its copy overlaps their arrival.
const STAGED_BATCH: usize = 256 << 10;
/// With one batch running and one behind it the device never idles, and later copies can gather.
const BATCHES_IN_FLIGHT: u32 = 2;

/// The copies of one accelerator.
struct Queue {
    ordinal: u16,
    staging: StagingBuffer,
    /// The bytes of `staging` that copies may still read, and of those the ones not yet started.
    used: usize,
    unstarted: usize,
    gathered: Vec<CopyRange>,
    direction: Direction,
}

// SAFETY: the gathered ranges name memory that was lent to the queue, on any thread.
unsafe impl Send for Queue {}

impl Queue {
    fn gather(&mut self, range: CopyRange, direction: Direction) -> Result<()> {
        if direction != self.direction {
            self.start()?;
            self.direction = direction;
        }
        self.gathered.push(range);
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        if self.gathered.is_empty() {
            return Ok(());
        }
        // SAFETY: `Batcher` gathers only what its callers lend until it has finished or failed.
        let started = unsafe { self.staging.copier.start(&self.gathered, self.direction) };
        self.gathered.clear();
        self.unstarted = 0;
        started
    }

    fn stage(&mut self, destination: Span<'_>, source: Span<'_>) -> Result<()> {
        let mut done = 0;
        while done < source.len() {
            if self.used == STAGING_AREA {
                self.start().and_then(|()| self.staging.wait())?;
                self.used = 0;
            }
            let len = (source.len() - done).min(STAGING_AREA - self.used).min(STAGED_BATCH);
            let range = self.staging.range(
                self.used,
                destination.slice(done, len)?,
                Direction::ToDevice,
            )?;
            self.staging.span()?.slice(self.used, len)?.copy_from(source.slice(done, len)?)?;
            self.gather(range, Direction::ToDevice)?;
            (self.used, self.unstarted, done) = (self.used + len, self.unstarted + len, done + len);
            if self.unstarted >= STAGED_BATCH {
                self.start()?;
            }
        }
        Ok(())
    }
}

/// The batcher of one worker.
pub(crate) struct SharedBatcher(Mutex<Batcher>);

impl SharedBatcher {
    pub(crate) fn new(device: &DeviceSlot, timeout: Duration) -> Self {
        Self(Mutex::new(Batcher {
            device: device.clone(),
            timeout,
            open: Vec::new(),
            imports: Vec::new(),
            tickets: Tickets::default(),
            peers_writes: 0,
            batches: 0,
            failed: None,
            is_failure_new: false,
        }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Batcher> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts of tickets: `taken >= started >= finished`.
#[derive(Default)]
struct Tickets {
    taken: u64,
    started: u64,
    finished: u64,
}

pub(crate) struct Batcher {
    device: DeviceSlot,
    timeout: Duration,
    // Before the imports, so that the copies end first.
    open: Vec<Queue>,
    /// What unfinished copies read, each with the last ticket that does.
    imports: Vec<(Import, u64)>,
    tickets: Tickets,
    /// One past the last ticket that writes to a region.
    peers_writes: u64,
    /// How many batches have been started since the devices were last idle.
    batches: u32,
    /// Operations share a queue, so a failure concerns all the tickets that were unfinished.
    failed: Option<(Range<u64>, Error)>,
    is_failure_new: bool,
}

impl Batcher {
    /// The ticket that the next copies get.
    pub(crate) fn next_ticket(&self) -> u64 {
        self.tickets.taken
    }

    /// Copies the host bytes of `source`, which is free on return, to `destination`.
    ///
    /// # Safety
    ///
    /// `destination` must stay valid until its ticket has an outcome.
    pub(crate) unsafe fn write(
        &mut self,
        ordinal: u16,
        destination: SpanMut<'_>,
        source: Span<'_>,
    ) -> Result<()> {
        // Checked first, since a wrong buffer must not fail the other operations of the batch.
        super::check_owner(&**self.device.get()?, destination.as_span())?;
        self.add(ordinal, |queue| queue.stage(destination.as_span(), source))
    }

    /// Has the accelerator `ordinal` make `copies`, whose sources lie in `import` if there is one.
    ///
    /// # Safety
    ///
    /// As for [`CopyQueue::start_batch`](super::CopyQueue::start_batch), until the ticket has an outcome.
    pub(crate) unsafe fn copy(
        &mut self,
        ordinal: u16,
        copies: &[CopyRange],
        direction: Direction,
        import: Option<&Import>,
    ) -> Result<()> {
        self.imports.extend(import.map(|import| (import.clone(), self.tickets.taken)));
        let must_go_singly = import.is_some_and(Import::is_local);
        self.add(ordinal, |queue| {
            copies.iter().try_for_each(|&copy| match must_go_singly {
                // SAFETY: passed on to the caller.
                true => unsafe { queue.staging.copier.start(&[copy], direction) },
                false => queue.gather(copy, direction),
            })
        })
    }

    fn add(&mut self, ordinal: u16, add: impl FnOnce(&mut Queue) -> Result<()>) -> Result<()> {
        self.open.retain(|queue| !queue.staging.is_lost());
        let position = self.open.iter().position(|queue| queue.ordinal == ordinal);
        if position.is_none() {
            let staging =
                StagingBuffer::new(self.device.get()?, ordinal, STAGING_AREA, self.timeout)?;
            let (gathered, direction) = (Vec::new(), Direction::ToDevice);
            self.open.push(Queue { ordinal, staging, used: 0, unstarted: 0, gathered, direction });
        }
        let position = position.unwrap_or(self.open.len() - 1);
        self.tickets.taken += 1;
        add(&mut self.open[position]).inspect_err(|error| self.fail(error))
    }

    /// Starts what has been gathered, unless the devices have enough to do.
    pub(crate) fn start(&mut self) {
        if self.batches < BATCHES_IN_FLIGHT {
            self.start_all();
        }
    }

    fn start_all(&mut self) {
        if self.tickets.started < self.tickets.taken {
            (self.tickets.started, self.batches) = (self.tickets.taken, self.batches + 1);
            let _ = self.open.iter_mut().try_for_each(Queue::start).inspect_err(|it| self.fail(it));
        }
    }

    /// Notes what has finished and starts more, and says whether anything is left.
    pub(crate) fn progress(&mut self) -> bool {
        if self.tickets.finished < self.tickets.started {
            let all = |all: bool, queue: &mut Queue| Ok(queue.staging.poll()? && all);
            match self.open.iter_mut().try_fold(true, all) {
                Ok(true) => self.note_idle(),
                Ok(false) => {}
                Err(error) => self.fail(&error),
            }
        }
        self.start();
        self.tickets.finished < self.tickets.taken
    }

    /// Notes that the copies so far include some into regions.
    pub(crate) fn note_peers_writes(&mut self) {
        self.peers_writes = self.tickets.taken;
    }

    /// Waits for the copies into regions.
    pub(crate) fn settle_for_peers(&mut self) {
        if self.tickets.finished < self.peers_writes {
            self.settle();
        }
    }

    /// Waits for every copy.
    pub(crate) fn settle(&mut self) {
        self.start_all();
        match self.open.iter_mut().try_for_each(|queue| queue.staging.wait()) {
            Ok(()) => self.note_idle(),
            Err(error) => self.fail(&error),
        }
    }

    fn note_idle(&mut self) {
        (self.tickets.finished, self.batches) = (self.tickets.started, 0);
        self.imports.retain(|&(_, ticket)| ticket >= self.tickets.finished);
        self.open.iter_mut().filter(|it| it.unstarted == 0).for_each(|queue| queue.used = 0);
    }

    /// Ends every unfinished ticket with `error`, once no copy is running.
    #[cold]
    fn fail(&mut self, error: &Error) {
        let mut is_stuck = error.status() == Status::TimedOut;
        for queue in &mut self.open {
            (queue.gathered, queue.unstarted) = (Vec::new(), 0);
            is_stuck |= queue.staging.wait().is_err_and(|it| it.status() == Status::TimedOut);
        }
        if is_stuck {
            // A copy that cannot be recalled may still read them.
            std::mem::forget(std::mem::take(&mut self.imports));
        }
        let first = self.failed.as_ref().map_or(self.tickets.finished, |(old, _)| old.start);
        (self.failed, self.is_failure_new) =
            (Some((first..self.tickets.taken, error.clone())), true);
        self.tickets.started = self.tickets.taken;
        self.note_idle();
    }

    /// How the copies of `tickets` have ended, if they have.
    pub(crate) fn outcome(&self, tickets: &Range<u64>) -> Option<Result<()>> {
        let overlaps =
            |failed: &Range<u64>| failed.start < tickets.end && tickets.start < failed.end;
        let failure = self.failed.as_ref().filter(|(failed, _)| overlaps(failed));
        (tickets.end <= self.tickets.finished)
            .then(|| failure.map_or(Ok(()), |(_, error)| Err(error.clone())))
    }

    /// The failure that has not been [taken](Self::take_failure) yet.
    pub(crate) fn check(&self) -> Result<()> {
        let failure = self.failed.as_ref().filter(|_| self.is_failure_new);
        failure.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// The caller must fail every operation whose staged writes may have shared the queue.
    pub(crate) fn take_failure(&mut self) -> Option<Error> {
        let failure = self.check().err();
        self.is_failure_new = false;
        failure
    }
}
