//! Callbacks that block on the engine's own thread.

use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use rucx_testkit::patience;
use rucx_xfer::{Engine, MemoryOptions, Status};

use crate::harness::{Pair, Setup};

crate::on_every_protocol!(
    a_blocking_call_in_a_callback_ends_at_its_deadline,
    the_engine_works_while_a_callback_blocks,
    a_blocking_call_in_a_callback_ends_with_its_engine,
);

/// Far longer than a waiting thread polls before it sleeps.
const PAUSE: Duration = Duration::from_millis(30);

/// Runs `action` in a callback on the thread of the near engine, and returns once it has begun.
fn in_callback<T: Send + 'static>(
    pair: &Pair,
    action: impl FnOnce() -> T + Send + 'static,
) -> Receiver<T> {
    let ((begun, has_begun), (ended, outcome)) = (channel(), channel());
    let lookup = pair.near.start_find_memory(pair.peer(), "trigger", patience()).unwrap();
    lookup.then(move |_| {
        begun.send(thread::current().name().map(str::to_owned)).unwrap();
        ended.send(action()).unwrap();
    });
    let _trigger = pair.far.register(vec![0; 8], MemoryOptions::named("trigger")).unwrap();
    assert_eq!(has_begun.recv_timeout(patience()).unwrap().as_deref(), Some("rucx-xfer"));
    outcome
}

fn near_and_peer(pair: &Pair) -> (Engine, String) {
    (pair.near.clone(), pair.peer().to_owned())
}

fn a_blocking_call_in_a_callback_ends_at_its_deadline(setup: Setup) {
    let pair = setup.pair();
    let (near, peer) = near_and_peer(&pair);
    let found = in_callback(&pair, move || near.find_memory(&peer, "missing", PAUSE));
    assert_eq!(found.recv_timeout(patience()).unwrap().unwrap_err().status(), Status::TimedOut);
}

fn the_engine_works_while_a_callback_blocks(setup: Setup) {
    let pair = setup.pair();
    let (near, peer) = near_and_peer(&pair);
    let found = in_callback(&pair, move || near.find_memory(&peer, "late", patience()));
    thread::sleep(PAUSE);
    let _started = pair.near.notify(pair.peer(), "started").start().unwrap();
    pair.far.wait_notification(patience()).unwrap();
    thread::sleep(PAUSE);
    pair.near.notify(pair.peer(), "awaited").wait(patience()).unwrap();
    let _late = pair.far.register(vec![0; 24], MemoryOptions::named("late")).unwrap();
    assert_eq!(found.recv_timeout(patience()).unwrap().unwrap().len(), 24);
}

fn a_blocking_call_in_a_callback_ends_with_its_engine(setup: Setup) {
    let pair = setup.pair();
    let lookup = pair.near.start_find_memory(pair.peer(), "missing", patience()).unwrap();
    let found = in_callback(&pair, move || lookup.wait(patience()));
    thread::sleep(PAUSE);
    drop(pair.near);
    assert_eq!(found.recv_timeout(patience()).unwrap().unwrap_err().status(), Status::Canceled);
}
