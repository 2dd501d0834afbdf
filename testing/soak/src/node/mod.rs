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
use self::transfers::Depot;
use crate::protocol::{Kind, Level, Life, News, Order, Receipt, Report};

struct Node {
    life: Life,
    worker: Worker<Shared>,
    depot: Depot,
    supervisor: Mutex<Channel>,
    /// The call that each thread is in, and its activity.
    calls: Mutex<HashMap<ThreadId, (u64, &'static str)>>,
}

pub(crate) fn run(supervisor: Channel, life: Life) {
    let describe = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        describe(panic);
        process::exit(101);
    }));
    let orders = supervisor.as_fd().try_clone_to_owned().unwrap();
    let node = &Node {
        life,
        worker: Context::from_env().unwrap().shared_worker().unwrap(),
        depot: Depot::open(life).unwrap(),
        supervisor: supervisor.into(),
        calls: Mutex::default(),
    };
    node.report(&Report::Ready { address: node.worker.address().to_bytes(), level: node.level() });

    thread::scope(|scope| {
        let mut running = HashMap::new();
        loop {
            // Waiting with the channel locked would hold up the reports.
            if poll(&mut [PollFd::new(orders.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
                .is_err()
            {
                continue;
            }
            let order = node.supervisor.lock().unwrap().recv();
            match order {
                Order::Begin(part) => {
                    let (notes, inbox) = mpsc::channel();
                    let name = format!("{:?} {} on {life:?}", part.kind, part.activity);
                    let (activity, task) = (part.activity, Task::new(node, part, inbox));
                    let thread = thread::Builder::new().name(name);
                    let thread = thread.spawn_scoped(scope, move || play(&task)).unwrap();
                    running.insert(activity, (notes, thread));
                }
                Order::Pass(activity, note) => {
                    // The activity may have ended meanwhile.
                    let _ = running.get(&activity).map(|(notes, _)| notes.send(note));
                }
                Order::Measure => {
                    running.drain().for_each(|(_, (_, thread))| thread.join().unwrap());
                    node.tidy();
                    node.report(&Report::Level(node.level()));
                }
                Order::Exit => process::exit(0),
                Order::Explain => {
                    eprintln!("{life:?} is in {:?}", node.calls.lock().unwrap().values())
                }
            }
            running.retain(|_, (_, thread)| !thread.is_finished());
        }
    });
}

fn play(task: &Task<'_>) {
    let mut receipt = Receipt::default();
    let outcome = match (task.part.kind, task.part.rank) {
        (Kind::Session, _) => session::run(task, &mut receipt),
        (Kind::Departure, 0) => departure::receive(task, &mut receipt),
        (Kind::Departure, _) => departure::send(task),
        (Kind::Job, _) => job::run(task),
        (Kind::Transfers, 0) => transfers::issue(task),
        (Kind::Transfers, _) => transfers::serve(task, &mut receipt),
    };
    task.check(outcome);
    task.tell(News::Ended(receipt));
}

impl Node {
    fn report(&self, report: &Report) {
        self.supervisor.lock().unwrap().send(report);
    }

    /// Does what a program owes: it takes the messages of sessions that it left, and disconnects.
    fn tidy(&self) {
        while self.worker.progress() > 0
            || self.worker.claim(Selector::ANY).now().unwrap().is_some()
        {}
        self.depot.disconnect_all();
        #[allow(unsafe_code, reason = "what the allocator keeps would pass for a leak")]
        // SAFETY: the call has no preconditions.
        unsafe {
            nix::libc::malloc_trim(0)
        };
    }

    fn level(&self) -> Level {
        let Usage { descriptors, threads, shared_mappings } = Usage::now();
        Level {
            descriptors,
            threads,
            shared_mappings,
            unexpected_bytes: self.worker.unexpected_bytes(),
            heap_bytes: heap_bytes(),
            resident_bytes: Usage::resident_bytes(),
        }
    }
}
