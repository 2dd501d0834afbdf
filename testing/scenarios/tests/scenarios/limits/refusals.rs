//! Everything up to a limit is accepted. One more is refused at once, by an error that names the
//! limit.

use std::fmt::Debug;

use rucx_testkit::{heavy, patience, spawn, until};
use rucx_ucp::{ConnectOptions, MAX_HEADER, Result, Status};
use rucx_xfer::{ConnectionState, MemoryOptions, Piece};

use super::setup::{connect, engine, self_endpoint, worker};

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, status: Status, limit: usize) {
    let error = result.unwrap_err();
    assert_eq!(error.status(), status, "{error}");
    assert!(error.cause().contains(&limit.to_string()), "no limit of {limit} in: {error}");
}

#[test]
fn operations_that_wait_on_an_endpoint() {
    const LIMIT: usize = 1 << 18;
    let (worker, idle) = (worker("shm"), worker("shm"));
    let endpoint = connect(&worker, &idle);
    let (mut waiting, send) = (Vec::new(), || endpoint.send(7, "").start());
    while waiting.len() < LIMIT {
        let request = send();
        if request.is_done() {
            request.wait(patience()).0.unwrap();
        } else {
            waiting.push(request);
        }
    }
    assert_refused(send().wait(patience()).0, Status::NoResource, LIMIT);
    waiting[LIMIT / 2].cancel();
    assert!(!send().is_done(), "a cancelled operation makes room");
}

#[test]
fn headers_and_private_data() {
    let worker = worker("self");
    let endpoint = self_endpoint(&worker);
    let send = |len| endpoint.send_message(1, &vec![0; len], "").wait(patience());
    send(MAX_HEADER).unwrap();
    assert_refused(send(MAX_HEADER + 1), Status::InvalidParam, MAX_HEADER);

    let listener = worker.listen("127.0.0.1:0").unwrap();
    let options = |len| ConnectOptions::new().private_data(vec![1; len]);
    let _endpoint = worker.dial_with(listener.local_addr(), &options(1024)).unwrap();
    assert_eq!(listener.request().wait(patience()).unwrap().private_data(), [1; 1024]);
    let too_long = worker.dial_with(listener.local_addr(), &options(1025));
    assert_refused(too_long, Status::InvalidParam, 1024);
}

#[test]
fn registrations_of_an_engine() {
    const LIMIT: usize = 1 << 16;
    let engine = engine("shm");
    let register = || Ok(engine.register(vec![0], MemoryOptions::private())?);
    let mut memories = Vec::from_iter((0..LIMIT).map(|_| register().unwrap()));
    assert_refused(register(), Status::ExceedsLimit, LIMIT);
    memories.pop();
    register().unwrap();
}

#[test]
fn heavy_pieces_and_requests_of_an_engine() {
    const PIECES: usize = 1 << 24;
    const REQUESTS: usize = 1 << 20;
    let (near, far) = (engine("shm"), engine("shm"));
    let _target = far.register(vec![0], MemoryOptions::named("byte")).unwrap();
    near.connect(far.name(), patience()).unwrap();
    let remote = near.find_memory(far.name(), "byte", patience()).unwrap();
    let local = near.register(vec![0], MemoryOptions::private()).unwrap();
    let empty = Piece::new(local.at(0), remote.at(0), 0);
    let write = |count| near.write(far.name(), std::iter::repeat_n(empty, count));

    let (pieces, requests) = heavy((PIECES, REQUESTS), (1000, 1000));
    write(pieces).wait(patience()).unwrap();
    // A tagged request is outstanding until its completion is taken.
    (0..requests).for_each(|tag| drop(write(1).tag(tag as u64).start().unwrap()));
    if requests == REQUESTS {
        assert_refused(write(PIECES + 1).start(), Status::ExceedsLimit, PIECES);
        assert_refused(write(1).start(), Status::ExceedsLimit, REQUESTS);
    }
    let mut left = requests;
    while left > 0 {
        left -= near.wait_completions(patience()).unwrap().len();
    }
    write(1).wait(patience()).unwrap();
}

/// If updates were dropped instead, the peer would keep a wrong list of the registered memory.
#[test]
fn heavy_updates_for_a_stopped_peer_are_delivered_or_end_its_connection() {
    const LIMIT: usize = 1 << 18;
    let (target, changes) = (engine("shm"), heavy(LIMIT + 4096, 4096));
    let mut caller = spawn(target.name().to_owned(), |mut parent, name: String| {
        let engine = engine("shm");
        engine.connect(&name, patience()).unwrap();
        parent.send(&());
        while !parent.is_ready() {
            std::thread::sleep(patience() / 1000);
        }
        let is_up = || matches!(engine.connection(&name), ConnectionState::Connected);
        until("the news or the end", || {
            let memories = engine.remote_memories(&name).unwrap_or_default();
            memories.iter().any(|memory| memory.name() == Some("last")) || !is_up()
        });
        parent.send(&is_up());
    });
    caller.recv::<()>();
    caller.stop();
    for _ in 0..changes / 2 {
        drop(target.register(vec![0], MemoryOptions::default()).unwrap());
    }
    let _last = target.register(vec![0], MemoryOptions::named("last")).unwrap();
    caller.resume();
    caller.send(&());
    assert_eq!(caller.recv::<bool>(), changes < LIMIT);
}
