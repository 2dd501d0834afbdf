//! A process of the soak. It has one worker and one engine, and a thread for each activity.
//!
//! A wrong byte is a panic, which ends the process and with it the soak. An error is only reported:
//! the supervisor knows whether it had a cause.

mod departure;
mod job;
mod payload;
mod session;
mod task;
mod transfers;

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::{panic, process};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::{Channel, Usage, heap_bytes};
use rucx_ucp::{Context, Selector, Shared, Worker};

use self::task::Task;
use self::transfers::NodeEngine;
use crate::protocol::{Command, Event, Incarnation, Kind, Received, Report, Resources};

struct Node {
    incarnation: Incarnation,
    worker: Worker<Shared>,
    transfers: NodeEngine,
    supervisor: Mutex<Channel>,
    /// The call that each thread is in, and its activity.
    calls: Mutex<HashMap<ThreadId, (u64, &'static str)>>,
}

pub(crate) fn run(supervisor: Channel, incarnation: Incarnation) {
    let describe = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        describe(panic);
        process::exit(101);
    }));
    let commands = supervisor.as_fd().try_clone_to_owned().unwrap();
    let node = &Node {
        incarnation,
        worker: Context::from_env().unwrap().shared_worker().unwrap(),
        transfers: NodeEngine::open(incarnation).unwrap(),
        supervisor: supervisor.into(),
        calls: Mutex::default(),
    };
    node.report(&Report::Ready {
        address: node.worker.address().to_bytes(),
        resources: node.resources(),
    });

    thread::scope(|scope| {
        let mut running = HashMap::new();
        loop {
            // Waiting with the channel locked would hold up the reports.
            if poll(&mut [PollFd::new(commands.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
                .is_err()
            {
                continue;
            }
            let command = node.supervisor.lock().unwrap().recv();
            match command {
                Command::Begin(assignment) => {
                    let (notices, inbox) = mpsc::channel();
                    let name =
                        format!("{:?} {} on {incarnation:?}", assignment.kind, assignment.activity);
                    let (activity, task) =
                        (assignment.activity, Task::new(node, assignment, inbox));
                    let thread = thread::Builder::new().name(name);
                    let thread = thread.spawn_scoped(scope, move || run_activity(&task)).unwrap();
                    running.insert(activity, (notices, thread));
                }
                Command::Pass(activity, notice) => {
                    // The activity may have ended meanwhile.
                    let _ = running.get(&activity).map(|(notices, _)| notices.send(notice));
                }
                Command::Measure => {
                    running.drain().for_each(|(_, (_, thread))| thread.join().unwrap());
                    node.drain();
                    node.report(&Report::Resources(node.resources()));
                }
                Command::Exit => process::exit(0),
                Command::Explain => {
                    eprintln!("{incarnation:?} is in {:?}", node.calls.lock().unwrap().values())
                }
            }
            running.retain(|_, (_, thread)| !thread.is_finished());
        }
    });
}

fn run_activity(task: &Task<'_>) {
    let mut delivered = Received::default();
    let outcome = match (task.assignment.kind, task.assignment.rank) {
        (Kind::Session, _) => session::run(task, &mut delivered),
        (Kind::Departure, 0) => departure::receive(task, &mut delivered),
        (Kind::Departure, _) => departure::send(task),
        (Kind::Job, _) => job::run(task),
        (Kind::Transfers, 0) => transfers::issue(task),
        (Kind::Transfers, _) => transfers::serve(task, &mut delivered),
    };
    task.check(outcome);
    task.report(Event::Ended(delivered));
}

impl Node {
    fn report(&self, report: &Report) {
        self.supervisor.lock().unwrap().send(report);
    }

    /// Releases what ended activities have left: it claims their unexpected messages, and
    /// disconnects the engine.
    fn drain(&self) {
        while self.worker.progress() > 0
            || self.worker.claim(Selector::ANY).now().unwrap().is_some()
        {}
        self.transfers.disconnect_all();
        #[allow(unsafe_code, reason = "what the allocator keeps would pass for a leak")]
        // SAFETY: the call has no preconditions.
        unsafe {
            nix::libc::malloc_trim(0)
        };
    }

    fn resources(&self) -> Resources {
        let Usage { descriptors, threads, shared_mappings } = Usage::now();
        Resources {
            descriptors,
            threads,
            shared_mappings,
            unexpected_bytes: self.worker.unexpected_bytes(),
            heap_bytes: heap_bytes(),
            resident_bytes: Usage::resident_bytes(),
        }
    }
}
