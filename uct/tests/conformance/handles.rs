//! The safe handles that programs use: handlers, retained messages, requests and the pending queue.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::thread;

use rucx_testkit::{patience, pattern, rdma};
use rucx_uct::*;

use crate::harness::{Case, assert_fails};

crate::group!(handles:
    a_retained_message_outlives_its_handler_within_a_quota,
    a_message_with_no_handler_is_counted,
    pending_operations_run_in_order_once_there_is_room,
    a_request_hands_its_buffer_back_whatever_happens,
    a_panic_in_a_handler_leaves_the_worker_usable,
    handles_may_be_dropped_in_any_order,
    threads_share_a_worker,
    nothing_is_delivered_on_an_endpoint_that_has_been_closed,
);

/// An endpoint, and the interface at its other end, on one worker.
fn connected<M: Mode>(
    case: Case<'_>,
    adjust: fn(InterfaceOptions) -> InterfaceOptions,
) -> (Worker<M>, Endpoint<M>, Interface<M>) {
    let worker = Worker::new(&case.context()).unwrap();
    let receiver = worker.open_interface(adjust(case.interface(1))).unwrap();
    let sender = match case.transport() {
        "self" => receiver.clone(),
        _ => worker.open_interface(case.interface(0)).unwrap(),
    };
    let endpoint = sender.connect(receiver.address()).unwrap();
    endpoint.wait_connected(patience()).unwrap();
    (worker, endpoint, receiver)
}

fn send<M: Mode>(endpoint: &Endpoint<M>, id: u8, seed: u64, len: usize) {
    let payload = pattern::bytes(seed, len);
    endpoint
        .worker()
        .retry(patience(), || endpoint.am_bcopy(id, seed, &[(&payload).into()]))
        .unwrap();
}

/// Sets a handler that checks that the patterns 0, 1, 2… arrive, and returns their count.
fn count_patterns(interface: &Interface, id: u8) -> Rc<Cell<u64>> {
    let count = Rc::new(Cell::new(0));
    let seen = count.clone();
    interface.set_handler(id, move |message| {
        assert_eq!(message.header(), seen.get());
        pattern::check(&message.to_vec().unwrap(), seen.get());
        seen.set(seen.get() + 1);
    });
    count
}

pub(crate) fn a_retained_message_outlives_its_handler_within_a_quota(case: Case<'_>) {
    let (worker, endpoint, receiver) =
        connected::<Local>(case, |options| options.headroom(24).retain_limit(10_000));
    let outcomes = Rc::new(RefCell::new(Vec::new()));
    let log = outcomes.clone();
    receiver.set_handler(1, move |message| log.borrow_mut().push(message.retain()));

    // Far more than any ring holds go by while the first are kept.
    let count = rdma::rounds(3000, 300);
    (0..count).for_each(|seed| send(&endpoint, 1, seed, 900));
    worker.wait_until(patience(), || outcomes.borrow().len() as u64 == count).unwrap();
    let (kept, refused): (Vec<_>, Vec<_>) = outcomes.take().into_iter().partition(Result::is_ok);
    assert!((5..=10).contains(&kept.len()), "{} messages of 924 bytes in 10,000", kept.len());
    refused.into_iter().for_each(|outcome| drop(assert_fails(outcome, Status::ExceedsLimit)));
    for (seed, mut retained) in (0..).zip(kept.into_iter().flatten()) {
        assert_eq!((retained.header(), retained.headroom()), (seed, &[0; 24][..]));
        retained.headroom_mut().fill(0xff);
        pattern::check(retained.payload(), seed);
    }

    send(&endpoint, 1, 0, 900);
    worker.wait_until(patience(), || !outcomes.borrow().is_empty()).unwrap();
    assert!(outcomes.borrow()[0].is_ok(), "releasing gives the quota back");
}

pub(crate) fn a_message_with_no_handler_is_counted(case: Case<'_>) {
    let (worker, endpoint, receiver) = connected::<Local>(case, |options| options);
    let (count, removed) = (count_patterns(&receiver, 1), count_patterns(&receiver, 0));
    receiver.remove_handler(0);
    [0, 2, 255, 1].into_iter().for_each(|id| send(&endpoint, id, 0, 100));
    worker.wait_until(patience(), || count.get() == 1).unwrap();
    assert_eq!((receiver.unhandled_messages(), removed.get()), (3, 0));
}

pub(crate) fn pending_operations_run_in_order_once_there_is_room(case: Case<'_>) {
    const PENDING: u64 = 200;
    let (worker, endpoint, receiver) = connected::<Local>(case, |options| options);
    let (count, len) = (count_patterns(&receiver, 1), receiver.attributes().am.max_bcopy.min(8000));
    let attempt = move |endpoint: &Endpoint, seed| {
        endpoint.am_bcopy(1, seed, &[(&pattern::bytes(seed, len)).into()])
    };

    // A second try might succeed, since tcp's async thread makes room.
    let (queued, refusal) =
        (0..1 << 20).find_map(|seed| Some((seed, attempt(&endpoint, seed).err()?))).unwrap();
    assert!(refusal.is_no_resource(), "{refusal}");
    for seed in queued..queued + PENDING {
        endpoint.when_ready(move |endpoint| attempt(endpoint, seed)).unwrap();
    }
    // It must not overtake them.
    send(&endpoint, 1, queued + PENDING, 0);
    worker.wait_until(patience(), || count.get() == queued + PENDING + 1).unwrap();
}

pub(crate) fn a_request_hands_its_buffer_back_whatever_happens(case: Case<'_>) {
    let (worker, endpoint, receiver) = connected::<Local>(case, |options| options);
    let limits = receiver.attributes().am;
    let too_long = vec![0; limits.max_header + 1];
    let (error, buffer) = endpoint.am_zcopy(1, 0, &too_long, vec![7; 8]).unwrap_err().into_parts();
    assert_eq!((error.status(), buffer), (Status::InvalidParam, vec![7; 8]));
    if limits.max_zcopy == 0 {
        return;
    }

    let arrivals = Rc::new(RefCell::new(Vec::new()));
    let log = arrivals.clone();
    receiver.set_handler(1, move |message| {
        log.borrow_mut().push(message.receive_into(0, vec![0; message.len()]).unwrap())
    });
    let context = worker.context();
    let source =
        context.expose(pattern::bytes(1, limits.max_zcopy.min(2 << 20)), Access::READ).unwrap();
    context.domains().iter().try_for_each(|domain| domain.attach(&source)).unwrap();
    let post = || {
        worker
            .retry(patience(), || {
                Ok(endpoint.am_zcopy(1, 0, &[], source.slice(0, source.len())?)?)
            })
            .unwrap()
    };

    assert_eq!(post().wait(patience()).unwrap().as_ptr(), source.as_ptr());
    drop(post());
    std::mem::forget(post());
    drop(source);
    worker.wait_until(patience(), || arrivals.borrow().len() == 3).unwrap();
    arrivals
        .take()
        .into_iter()
        .for_each(|arrival| pattern::check(&arrival.wait(patience()).unwrap(), 1));
}

pub(crate) fn a_panic_in_a_handler_leaves_the_worker_usable(case: Case<'_>) {
    let (worker, endpoint, receiver) = connected::<Local>(case, |options| options);
    let count = count_patterns(&receiver, 1);
    receiver.set_handler(2, |_| panic::resume_unwind(Box::new("from the handler")));
    [(1, 0), (2, 0), (1, 1)].into_iter().for_each(|(id, seed)| send(&endpoint, id, seed, 100));
    let wait = || worker.wait_until(patience(), || count.get() == 2).unwrap();
    let panic = panic::catch_unwind(AssertUnwindSafe(wait)).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"from the handler"));
    wait();
}

pub(crate) fn handles_may_be_dropped_in_any_order(case: Case<'_>) {
    rucx_testkit::for_seeds(rdma::rounds(24, 6), |rng| {
        let (worker, endpoint, receiver) = connected::<Local>(case, |options| options);
        let count = count_patterns(&receiver, 1);
        send(&endpoint, 1, 0, 100);
        let flush = endpoint.start_flush().unwrap();
        let mut handles: Vec<Box<dyn std::any::Any>> = vec![
            Box::new(worker.context()),
            Box::new(worker),
            Box::new(endpoint),
            Box::new(receiver),
            Box::new(flush),
        ];
        rng.shuffle(&mut handles);
        while handles.pop().is_some() {
            handles
                .iter()
                .filter_map(|handle| handle.downcast_ref::<Worker>())
                .for_each(|worker| _ = worker.progress());
        }
        assert_eq!(Rc::strong_count(&count), 1, "the handler went with the last handle");
    });
}

pub(crate) fn threads_share_a_worker(case: Case<'_>) {
    const THREADS: usize = 4;
    let (worker, endpoint, receiver) = connected::<Shared>(case, |options| options);
    let counts = Arc::new(Mutex::new([0; THREADS]));
    for id in 0..THREADS {
        let counts = counts.clone();
        receiver.set_handler(id as u8, move |message| {
            let count = &mut counts.lock().unwrap()[id];
            pattern::check(&message.to_vec().unwrap(), *count);
            *count += 1;
        });
    }
    thread::scope(|scope| {
        for id in 0..THREADS {
            let (worker, endpoint, counts) = (&worker, &endpoint, &counts);
            scope.spawn(move || {
                for seed in 0..rdma::rounds(1000, 50) {
                    send(endpoint, id as u8, seed, 300);
                    // Any thread may run the handler, and must then wake this one.
                    let deadline = Deadline::from(patience()).start();
                    worker.wait_until(deadline, || counts.lock().unwrap()[id] > seed).unwrap();
                    assert!(!deadline.has_passed(), "a wake-up was lost");
                }
            });
        }
    });
}

pub(crate) fn nothing_is_delivered_on_an_endpoint_that_has_been_closed(case: Case<'_>) {
    let (worker, endpoint, receiver) = connected::<Local>(case, |options| options);
    let delivered = Rc::new(Cell::new(0));
    let count = delivered.clone();
    receiver.set_handler(1, move |message| {
        count.set(count.get() + 1);
        message.endpoint().close();
    });
    // All ten wait in the transport before the first is delivered.
    receiver.disable_progress(Directions::RECEIVE).unwrap();
    (0..10).for_each(|seed| send(&endpoint, 1, seed, 100));
    let _ = worker.wait_until(std::time::Duration::from_millis(100), || false);
    receiver.enable_progress(Directions::RECEIVE).unwrap();
    worker.wait_until(patience(), || endpoint.check_connected().is_err()).unwrap();
    (0..1000).for_each(|_| _ = worker.progress());
    assert_eq!(delivered.get(), 1);
}
