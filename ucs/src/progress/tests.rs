//! Threads that wait on one queue of jobs, in each way that a leader can be idle.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use rucx_testkit::{until, watchdog};

use super::{
    Idle, PollOutcome, ProgressLock, ProgressSource, ProgressThread, SharedProgress, Sleep,
    Urgency, WaitSet,
};
use crate::{Deadline, Result};

/// Jobs are numbered as they are issued, and each poll finishes one that has been released.
#[derive(Default)]
struct Jobs {
    issued: u64,
    released: u64,
    finished: u64,
    polls: u64,
    panics_next: bool,
}

struct Engine {
    jobs: ProgressLock<Jobs>,
    set: Arc<WaitSet>,
    doorbell: Arc<EventFd>,
    thread: ProgressThread,
    hands_over: bool,
}

impl Engine {
    fn new(hands_over: bool) -> Arc<Self> {
        let doorbell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK).unwrap());
        let (set, rung) = (WaitSet::new().unwrap(), doorbell.clone());
        set.watch(doorbell.as_fd()).unwrap();
        let thread = ProgressThread::new(move || _ = rung.write(1));
        let jobs = ProgressLock::new(Jobs::default());
        let engine = Arc::new(Self { jobs, set, doorbell, thread, hands_over });
        if hands_over {
            engine.thread.start("test-progress", || engine.clone()).unwrap();
        }
        engine
    }

    fn arm(&self, jobs: &Jobs) -> Result<Option<Sleep>> {
        self.set.clone().prepare_sleep(|| {
            let _ = self.doorbell.read();
            Ok(jobs.finished == jobs.released)
        })
    }

    fn run(&self, deadline: Duration) -> bool {
        let mut jobs = self.lock();
        jobs.issued += 1;
        let job = jobs.issued;
        self.wait_locked(jobs, deadline.into(), |jobs| jobs.finished >= job).finished >= job
    }

    fn release(&self, count: u64) {
        let mut jobs = self.lock();
        jobs.released += count;
        self.doorbell.write(1).unwrap();
    }
}

impl SharedProgress for Engine {
    type State = Jobs;

    fn progress_lock(&self) -> &ProgressLock<Jobs> {
        &self.jobs
    }

    fn poll(&self, jobs: &mut Jobs) -> bool {
        assert!(!std::mem::take(&mut jobs.panics_next));
        jobs.polls += 1;
        let is_active = jobs.finished < jobs.released;
        if is_active {
            jobs.finished += 1;
            self.jobs.wake_followers();
        }
        is_active
    }

    fn idle(&self, jobs: &mut Jobs) -> Idle<'_> {
        match self.hands_over {
            true => Idle::HandOver(&self.thread),
            false => {
                self.arm(jobs).unwrap().map_or(Idle::Poll, |it| Idle::Sleep(it, Deadline::NEVER))
            }
        }
    }
}

impl ProgressSource for Arc<Engine> {
    fn poll(&mut self) -> PollOutcome {
        if self.jobs.has_leader() {
            return PollOutcome::Park(Duration::from_millis(1).into(), Urgency::Now);
        }
        self.jobs.yield_to_contenders();
        PollOutcome::Polled(Engine::poll(self, &mut self.lock_quietly()))
    }

    fn prepare_sleep(&mut self) -> Result<Option<(Sleep, Deadline)>> {
        Ok(self.arm(&self.lock_quietly())?.map(|sleep| (sleep, Deadline::NEVER)))
    }
}

#[test]
fn every_waiter_is_woken_and_nothing_polls_while_all_sleep() {
    let _watchdog = watchdog();
    for engine in [Engine::new(false), Engine::new(true)] {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50).for_each(|_| assert!(engine.run(Duration::MAX))));
            }
            until("four waits", || engine.lock().issued == 4);
            until("the polling to stop", || {
                let polls = engine.lock().polls;
                thread::sleep(Duration::from_millis(20));
                engine.set.has_leader() && engine.lock().polls == polls
            });
            let mut rng = rucx_testkit::rng();
            for _ in 0..200 {
                engine.release(1);
                thread::sleep(Duration::from_micros(rng.u64(..400)));
            }
        });
        engine.thread.stop();
    }
}

#[test]
fn a_follower_keeps_its_deadline_and_takes_over_from_a_leader_that_leaves() {
    let _watchdog = watchdog();
    let engine = Engine::new(false);
    thread::scope(|scope| {
        let leader = scope.spawn(|| engine.run(Duration::MAX));
        until("a leader", || engine.jobs.has_leader());
        assert!(!engine.run(Duration::from_millis(2)));
        let follower = scope.spawn(|| engine.run(Duration::MAX));
        until("a follower", || engine.lock().issued == 3);
        engine.release(1);
        assert!(leader.join().unwrap());
        engine.release(2);
        assert!(follower.join().unwrap());
    });
}

#[test]
fn the_thread_outlives_a_panic_and_stops_from_its_sleep() {
    let engine = Engine::new(true);
    engine.lock().panics_next = true;
    engine.release(1);
    until("the job", || engine.lock().finished == 1);
    until("the thread to sleep", || engine.set.has_leader());
    engine.thread.stop();
    assert_eq!(Arc::strong_count(&engine), 1);
}
