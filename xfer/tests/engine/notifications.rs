//! Replies, long notifications, and awaiting what arrives.

use std::time::Duration;

use rucx_testkit::{patience, pattern, rdma};
use rucx_xfer::{Engine, Event, MAX_NOTIFICATION, Memory, MemoryOptions, Protocol, Status};

use crate::harness::{ANY_PORT, Setup, block_on};

crate::on_every_protocol!(
    replies_go_back_and_forth_over_one_connection,
    long_notifications_arrive_whole_and_in_order,
    a_long_notification_that_is_refused_or_cut_short_leaves_no_trace,
    tasks_await_notifications_events_and_completions,
);

fn replies_go_back_and_forth_over_one_connection(setup: Setup) {
    let pair = setup.pair();
    let (client, server) = (&pair.near, &pair.far);
    client.notify(pair.peer(), "request").wait(patience()).unwrap();
    let request = server.wait_notification(patience()).unwrap();
    let _pages = server.register(vec![0; 8], MemoryOptions::named("pages")).unwrap();
    server.reply(&request, "grant").wait(patience()).unwrap();

    let grant = client.wait_notification(patience()).unwrap();
    assert_eq!((&*grant.from, grant.engine_id, &grant.caller), (pair.peer(), server.id(), &None));
    assert_eq!(
        (&*grant.bytes, client.remote_memories(pair.peer()).unwrap().len()),
        (&b"grant"[..], 1)
    );
    client.reply(&grant, "done").wait(patience()).unwrap();
    let done = server.wait_notification(patience()).unwrap();
    assert_eq!((&*done.bytes, done.engine_id), (&b"done"[..], client.id()));
    assert!(done.caller == request.caller && server.connections().is_empty());
    let statistics = client.statistics(pair.peer()).unwrap();
    assert_eq!((statistics.notifications_sent, statistics.notifications_received), (2, 1));

    client.disconnect(pair.peer(), patience()).unwrap();
    client.connect(pair.peer(), patience()).unwrap();
    let error = client.reply(&grant, "stale").wait(patience()).unwrap_err();
    assert_eq!(error.status(), Status::NotConnected);
}

fn long_notifications_arrive_whole_and_in_order(setup: Setup) {
    let (pair, fragment) = (setup.pair(), (32 << 10) - 64);
    let longest = rdma::rounds(MAX_NOTIFICATION, 256 << 10);
    let lengths = [longest, 0, fragment, 1, fragment + 1, 2 * fragment, 3];
    let texts = Vec::from_iter((0..).zip(lengths).map(|(seed, len)| pattern::bytes(seed, len)));
    let caller = &pair.far.callers()[0];
    let mut requests = Vec::new();
    for text in &texts {
        requests.push(pair.near.notify(pair.peer(), &**text).start().unwrap());
        requests.push(pair.far.notify_caller(caller, &**text).start().unwrap());
    }
    requests.into_iter().for_each(|request| request.wait(patience()).unwrap());
    for engine in [&pair.near, &pair.far] {
        assert!(engine.take_notifications().iter().map(|it| &it.bytes).eq(&texts));
    }
}

fn a_long_notification_that_is_refused_or_cut_short_leaves_no_trace(setup: Setup) {
    let long = |seed| pattern::bytes(seed, rdma::rounds(MAX_NOTIFICATION, 256 << 10));
    let engine = setup.engine(0);
    let full = Engine::with_options(ANY_PORT, &setup.options(1).max_notifications(1)).unwrap();
    engine.connect(full.name(), patience()).unwrap();
    let notify = |bytes| engine.notify(full.name(), bytes).wait(patience());
    for seed in 0..2 {
        notify(long(seed)).unwrap();
        assert_eq!(notify(long(9)).unwrap_err().status(), Status::ExceedsLimit);
        assert!(full.take_notifications().into_iter().map(|it| it.bytes).eq([long(seed)]));
    }
    // An adapter serves a stopped process, and cancelling on one costs the connection.
    if setup.protocol == Protocol::RoceHost {
        return;
    }

    let (mut target, peer) = setup.target(ANY_PORT, 8);
    engine.connect(&peer, patience()).unwrap();
    target.stop();
    let error = engine.notify(&peer, long(1)).wait(Duration::from_millis(100)).unwrap_err();
    assert_eq!(error.status(), Status::TimedOut);
    target.resume();
    engine.notify(&peer, long(2)).wait(patience()).unwrap();
    let is_alone = target.call((), |(engine, _): &mut (Engine, Memory), ()| {
        let received = engine.take_notifications().into_iter().map(|it| it.bytes);
        received.eq([pattern::bytes(2, MAX_NOTIFICATION)])
    });
    assert!(is_alone);
}

#[test]
fn unread_notifications_are_bounded_in_bytes() {
    let pair = Setup::new(Protocol::Shm, None).pair();
    let notify = |len| pair.near.notify(pair.peer(), vec![0; len]).wait(patience());
    (0..16).for_each(|_| notify(MAX_NOTIFICATION).unwrap());
    assert_eq!(notify(1).unwrap_err().status(), Status::ExceedsLimit);
    pair.far.wait_notification(patience()).unwrap();
    notify(MAX_NOTIFICATION).unwrap();
}

fn tasks_await_notifications_events_and_completions(setup: Setup) {
    let (client, server, count) = (setup.engine(0), setup.engine(1), rdma::rounds(50_u8, 5));
    let peer = server.name().to_owned();
    block_on(async {
        let echo = tokio::spawn(async move {
            loop {
                match server.next_event().await.unwrap() {
                    Event::Notification(request) => {
                        server.reply(&request, &*request.bytes).start().unwrap().await.unwrap();
                    }
                    Event::CallerDisconnected { .. } => break,
                    _ => {}
                }
            }
        });
        client.start_connect(&peer, patience()).unwrap().await.unwrap();
        // All wait at once, beside one that gives up.
        let takers = Vec::from_iter((0..count).map(|_| tokio::spawn(client.next_notification())));
        tokio::time::timeout(Duration::from_millis(1), client.next_notification())
            .await
            .unwrap_err();
        for number in 0..count {
            client.notify(&peer, [number]).tag(number.into()).start().unwrap();
            let ended = client.next_completions().await.unwrap();
            assert!(matches!(&ended[..], [it] if it.tag == number.into() && it.result.is_ok()));
        }
        let mut echoes = Vec::new();
        for taker in takers {
            echoes.extend(taker.await.unwrap().unwrap().bytes);
        }
        echoes.sort_unstable();
        assert!(echoes.into_iter().eq(0..count));
        client.start_disconnect(&peer, patience()).unwrap().await.unwrap();
        echo.await.unwrap();
    });
}

#[test]
fn a_future_gets_what_its_dropped_engine_left_and_then_fails() {
    let pair = Setup::new(Protocol::Shm, None).pair();
    pair.near.notify(pair.peer(), "left").wait(patience()).unwrap();
    block_on(async {
        let (first, second) = (pair.far.next_notification(), pair.far.next_notification());
        let waiting = tokio::spawn(pair.far.next_completions());
        tokio::task::yield_now().await;
        drop(pair.far);
        assert_eq!(waiting.await.unwrap().unwrap_err().status(), Status::Canceled);
        let left = first.await.unwrap();
        assert!(left.bytes == b"left" && !left.caller.unwrap().is_connected());
        assert_eq!(second.await.unwrap_err().status(), Status::Canceled);
    });
}
