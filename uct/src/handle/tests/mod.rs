//! What the handles promise on any transport: drop order, panics, re-entry and threads.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rucx_testkit::patience;

use crate::{Context, Endpoint, Interface, InterfaceOptions, Status, Worker};

fn looped(options: impl Into<InterfaceOptions>) -> (Worker, Interface, Endpoint) {
    let worker = Context::from_env().unwrap().worker().unwrap();
    let interface = worker.open_interface(options).unwrap();
    let endpoint = interface.connect(interface.address()).unwrap();
    endpoint.wait_connected(patience()).unwrap();
    (worker, interface, endpoint)
}

fn record_headers(interface: &Interface, id: u8) -> Rc<RefCell<Vec<u64>>> {
    let headers = Rc::new(RefCell::new(Vec::new()));
    let seen = headers.clone();
    interface.set_handler(id, move |message| seen.borrow_mut().push(message.header()));
    headers
}

#[test]
fn an_endpoint_outlives_the_handles_of_its_parents() {
    let (worker, interface, endpoint) = looped("shm");
    let headers = record_headers(&interface, 0);
    drop((worker, interface));
    endpoint.am_short(0, 5, &[]).unwrap();
    endpoint.worker().wait_until(patience(), || *headers.borrow() == [5]).unwrap();
    drop(endpoint);
    assert_eq!(Rc::strong_count(&headers), 1, "the last handle did not free the handler");
}

#[test]
fn a_panicking_handler_is_removed_and_the_worker_goes_on() {
    let (worker, interface, endpoint) = looped("shm");
    let (headers, held) = (record_headers(&interface, 0), endpoint.clone());
    interface.set_handler(1, move |_| panic!("{held:?}"));
    [(1, 1), (0, 2), (1, 3), (0, 4)]
        .into_iter()
        .for_each(|(id, header)| endpoint.am_short(id, header, &[]).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| worker.wait_until(patience(), || false))).is_err());
    worker.wait_until(patience(), || *headers.borrow() == [2, 4]).unwrap();
    assert_eq!(interface.unhandled_messages(), 1);
}

#[test]
fn a_handler_that_closes_its_interface_can_no_longer_read() {
    let (worker, interface, endpoint) = looped("shm");
    let (outcome, mut own) = (Rc::new(Cell::new(None)), Some(interface.clone()));
    let seen = outcome.clone();
    interface.set_handler(0, move |message| {
        own.take().unwrap().close();
        seen.set(Some(message.to_vec().is_err()));
    });
    endpoint.am_short(0, 0, &[1; 1000]).unwrap();
    worker.wait_until(patience(), || outcome.get().is_some()).unwrap();
    assert_eq!(outcome.get(), Some(true));
    assert_eq!(endpoint.am_short(0, 0, &[]).unwrap_err().status(), Status::NotConnected);
}

#[test]
fn a_handler_may_send_to_itself_but_not_wait() {
    let (worker, interface, endpoint) = looped("self");
    let (headers, own) = (record_headers(&interface, 1), worker.clone());
    interface.set_handler(0, move |message| {
        (0..200).for_each(|header| message.reply_short(1, header, &[2; 1000]).unwrap());
        assert_eq!(message.to_vec().unwrap(), [1; 1000]);
        assert_eq!(own.progress(), 0);
        assert_eq!(own.wait_until(patience(), || false).unwrap_err().status(), Status::Busy);
    });
    endpoint.am_short(0, 0, &[1; 1000]).unwrap();
    worker.wait_until(patience(), || headers.borrow().len() == 200).unwrap();
}

#[test]
fn retained_messages_count_against_the_quota_until_they_are_dropped() {
    let (worker, interface, endpoint) =
        looped(InterfaceOptions::new("self").headroom(8).retain_limit(2500));
    let kept = Rc::new(RefCell::new(Vec::new()));
    let keeper = kept.clone();
    interface.set_handler(0, move |message| keeper.borrow_mut().push(message.retain()));
    for _ in 0..2 {
        (0..3).for_each(|_| endpoint.am_short(0, 0, &[1; 1000]).unwrap());
        worker.wait_until(patience(), || kept.borrow().len() == 3).unwrap();
        let statuses: Vec<_> =
            kept.take().into_iter().map(|kept| kept.err().map(|error| error.status())).collect();
        assert_eq!(statuses, [None, None, Some(Status::ExceedsLimit)]);
    }
}

#[test]
fn threads_that_share_a_worker_each_wake_for_their_own_reply() {
    const THREADS: u64 = 4;
    let worker = Context::from_env().unwrap().shared_worker().unwrap();
    let interface = worker.open_interface("shm").unwrap();
    let replies: Arc<[AtomicU64; THREADS as usize]> = Arc::default();
    let counters = replies.clone();
    interface.set_handler(0, move |message| {
        _ = counters[message.header() as usize].fetch_add(1, SeqCst)
    });
    let (address, replies, worker) = (interface.address(), &replies, &worker);
    std::thread::scope(|scope| {
        for counter in replies.iter() {
            scope.spawn(move || {
                (1..=50).for_each(|round| {
                    worker.wait_until(patience(), || counter.load(SeqCst) >= round).unwrap()
                });
            });
        }
        let peer = worker.context().worker().unwrap().open_interface("shm").unwrap();
        let endpoint = peer.connect(address).unwrap();
        for message in 0..50 * THREADS {
            peer.worker()
                .retry(patience(), || endpoint.am_short(0, message % THREADS, &[]))
                .unwrap();
            std::thread::sleep(Duration::from_micros(message % 7 * 100));
        }
    });
    assert!(replies.iter().all(|counter| counter.load(SeqCst) == 50));
}

#[test]
fn a_signal_ends_a_sleep() {
    let worker = Context::from_env().unwrap().worker().unwrap();
    let (signaller, flag) = (worker.signaller(), &AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            flag.store(1, SeqCst);
            signaller.signal();
        });
        worker.wait_until(crate::Deadline::NEVER, || flag.load(SeqCst) == 1).unwrap();
    });
}

#[test]
fn idle_threads_on_one_worker_do_not_keep_waking_each_other() {
    let mut child = rucx_testkit::spawn((), |mut parent, ()| {
        let worker = Context::from_env().unwrap().shared_worker().unwrap();
        let (_interface, done) = (worker.open_interface("shm").unwrap(), AtomicU64::new(0));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| worker.wait_until(patience(), || done.load(SeqCst) == 1).unwrap());
            }
            parent.barrier();
            parent.barrier();
            done.store(1, SeqCst);
            worker.signaller().signal();
        });
    });
    child.barrier();
    rucx_testkit::until("a fifth of a second passes with no wake-up", || {
        let before = rucx_testkit::Usage::sleeps(child.pid());
        std::thread::sleep(Duration::from_millis(200));
        rucx_testkit::Usage::sleeps(child.pid()) == before
    });
    child.barrier();
    child.join();
}

fn is_readable(worker: &Worker) -> bool {
    rucx_ucs::sleep_until_readable(std::os::fd::AsFd::as_fd(worker), Duration::ZERO).unwrap()
}

fn arm(worker: &Worker) {
    rucx_testkit::until("the worker is armed and quiet", || {
        worker.progress() == 0 && worker.arm().unwrap() && !is_readable(worker)
    });
}

#[test]
fn an_event_loop_is_woken_by_a_call_that_disarms_its_worker() {
    let (worker, _interface, endpoint) = looped("self");
    arm(&worker);
    endpoint.when_ready(|_| Ok(())).unwrap();
    assert!(is_readable(&worker));
}

#[test]
fn an_event_loop_is_woken_by_the_first_refusal_after_arming() {
    let (worker, interface, _) = looped("shm");
    let peer = worker.context().worker().unwrap().open_interface("shm").unwrap();
    let endpoint = interface.connect(peer.address()).unwrap();
    endpoint.wait_connected(patience()).unwrap();
    // One line of the ring always stays free.
    (0..255).for_each(|_| endpoint.am_short(0, 0, &[]).unwrap());
    arm(&worker);
    assert!(endpoint.am_short(0, 0, &[]).unwrap_err().is_no_resource());
    assert!(is_readable(&worker));
}

#[test]
fn a_streamed_message_lands_in_more_pieces_than_one_system_call_takes() {
    let (worker, interface, endpoint) = looped("tcp");
    let (payload, landing) =
        (rucx_testkit::pattern::bytes(1, 2 << 20), Rc::new(RefCell::new(None)));
    let started = landing.clone();
    interface.set_handler(0, move |message| {
        *started.borrow_mut() =
            message.receive_into(0, crate::Vectored(vec![vec![0; 32]; 1 << 16])).ok()
    });
    let _send = endpoint.am_zcopy(0, 0, &[], payload.clone()).unwrap();
    worker.wait_until(patience(), || landing.borrow().is_some()).unwrap();
    assert!(landing.take().unwrap().wait(patience()).unwrap().0.concat() == payload);
}
