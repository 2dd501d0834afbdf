//! What a target learns of its callers, and a caller of its target.

use rucx_testkit::{Child, heavy, patience};
use rucx_xfer::{Caller, Engine, Error, Event, MemoryOptions, Protocol, Status};

use crate::harness::{ANY_PORT, Setup, restartable};

crate::on_every_protocol!(
    a_killed_caller_is_reported_after_its_notifications_and_its_successor_is_another,
    a_caller_that_reconnects_keeps_its_id,
    a_caller_learns_that_its_target_has_died_and_restarted,
);

fn connected(engine: &Engine) -> Caller {
    match engine.wait_event(patience()).unwrap() {
        Event::CallerConnected(caller) => caller,
        other => panic!("{other:?}"),
    }
}

fn disconnected(engine: &Engine) -> (Caller, Option<Error>) {
    match engine.wait_event(patience()).unwrap() {
        Event::CallerDisconnected { caller, error } => (caller, error),
        other => panic!("{other:?}"),
    }
}

/// Makes the child's engine connect to `server` and notify it, and returns that engine's id.
fn call(child: &mut Child, server: &Engine) -> u64 {
    let notify = |(engine, _): &mut (Engine, rucx_xfer::Memory), server: String| {
        engine.connect(&server, patience()).unwrap();
        engine.notify(&server, "pages, please").wait(patience()).unwrap();
        engine.id().to_bits()
    };
    child.call(server.name().to_owned(), notify)
}

fn a_killed_caller_is_reported_after_its_notifications_and_its_successor_is_another(setup: Setup) {
    let (server, (mut child, name)) = (setup.engine(0), setup.target(&restartable(), 8));
    let id = call(&mut child, &server);
    let [listed] = &server.callers()[..] else { panic!("{:?}", server.callers()) };
    assert!(listed.is_connected() && listed.address().ip().is_loopback());
    assert_eq!((listed.name(), listed.engine_id().to_bits()), (&*name, id));

    child.stop();
    let unanswered = server.notify_caller(listed, "too late").start().unwrap();
    child.kill();
    let error = unanswered.wait(patience()).unwrap_err();
    assert!(error.status().is_peer_failure() || error.status() == Status::NotConnected, "{error}");

    assert_eq!(&connected(&server), listed);
    let Event::Notification(request) = server.wait_event(patience()).unwrap() else { panic!() };
    assert_eq!(request.caller.as_ref(), Some(listed));
    let (gone, error) = disconnected(&server);
    assert!(gone == *listed && !gone.is_connected() && server.callers().is_empty());
    assert!(error.unwrap().status().is_peer_failure());

    let mut child = setup.target(&name, 8).0;
    call(&mut child, &server);
    let successor = connected(&server);
    assert_eq!(successor.name(), name);
    assert!(successor != gone && successor.engine_id() != gone.engine_id());
    let error = server.reply(&request, "for the dead one").wait(patience()).unwrap_err();
    assert_eq!(error.status(), Status::NotConnected);
    server.notify_caller(&successor, "welcome").wait(patience()).unwrap();
    let received = child.call((), |(engine, _): &mut (Engine, rucx_xfer::Memory), ()| {
        Vec::from_iter(engine.take_notifications().into_iter().map(|it| it.bytes))
    });
    assert_eq!(received, [b"welcome"]);
}

fn a_caller_that_reconnects_keeps_its_id(setup: Setup) {
    let pair = setup.pair();
    let first = connected(&pair.far);
    pair.near.disconnect(pair.peer(), patience()).unwrap();
    assert!(matches!(disconnected(&pair.far), (caller, None) if caller == first));
    pair.near.connect(pair.peer(), patience()).unwrap();
    let second = connected(&pair.far);
    assert!(second != first && !first.is_connected() && second.is_connected());
    assert_eq!([first.engine_id(), second.engine_id()], [pair.near.id(); 2]);
    assert!(pair.near.take_events().is_empty(), "its own disconnect is no loss");

    let error = pair.near.notify_caller(&second, "not mine").start().unwrap_err();
    assert_eq!(error.status(), Status::InvalidParam);
    drop(pair.near);
    assert_eq!(disconnected(&pair.far).0, second);
}

fn a_caller_learns_that_its_target_has_died_and_restarted(setup: Setup) {
    let (engine, (mut target, name)) = (setup.engine(0), setup.target(&restartable(), 8));
    engine.connect(&name, patience()).unwrap();
    let first = engine.peer_id(&name).unwrap();
    target.kill();
    let event = engine.wait_event(patience()).unwrap();
    let Event::ConnectionLost { peer, error } = event else { panic!("{event:?}") };
    assert!(peer == name && error.status().is_peer_failure() && engine.peer_id(&name).is_err());
    let _target = setup.target(&name, 8);
    engine.connect(&name, patience()).unwrap();
    assert_ne!(engine.peer_id(&name).unwrap(), first);
}

/// At full size, the replies and the changes each outnumber what a ucp endpoint can queue.
#[test]
fn heavy_backlogs_do_not_cost_a_stopped_caller_its_connection() {
    let setup = Setup::new(Protocol::Shm, None);
    let (server, (mut child, _)) = (setup.engine(0), setup.target(ANY_PORT, 8));
    let register = |len, options| server.register(vec![0; len], options).unwrap();
    let named = |len, name| register(len, MemoryOptions::named(name));
    let replace = |len, name| register(len, MemoryOptions::named(name).replace());
    let (_unnamed, withdrawn, mut swapped) = (named(1, "lost"), named(2, "gone"), named(3, "kv"));
    call(&mut child, &server);
    let (caller, count) = (connected(&server), heavy(280_000, 20_000));
    let notify = |text| server.notify_caller(&caller, text).start().unwrap();

    child.stop();
    let replies = Vec::from_iter((0..count).map(|_| notify("reply")));
    (0..count / 2).for_each(|_| swapped = replace(4, "kv"));
    drop((withdrawn, replace(5, "lost")));
    let _late = named(6, "late");
    replies.iter().for_each(|reply| _ = reply.cancel());
    let last = notify("last");
    assert!(caller.is_connected());
    child.resume();

    let list = |(engine, _): &mut (Engine, rucx_xfer::Memory), server: String| {
        while engine.wait_notification(patience()).unwrap().bytes != b"last" {}
        let memories = engine.remote_memories(&server).unwrap();
        Vec::from_iter(
            memories.iter().map(|it| format!("{} {}", it.len(), it.name().unwrap_or("-"))),
        )
    };
    assert_eq!(child.call(server.name().to_owned(), list), ["1 -", "4 kv", "6 late"]);
    last.wait(patience()).unwrap();
    assert_eq!((server.callers(), swapped.len()), (vec![caller], 4));
}

#[test]
fn replies_that_wait_for_a_stopped_caller_arrive_in_order() {
    let setup = Setup::new(Protocol::Shm, None);
    let (server, (mut child, _)) = (setup.engine(0), setup.target(ANY_PORT, 8));
    call(&mut child, &server);
    let (caller, texts) = (connected(&server), (0..3000_u32).map(u32::to_le_bytes));
    child.stop();
    let start = |text| server.notify_caller(&caller, text).start().unwrap();
    let replies = Vec::from_iter(texts.clone().map(start));
    child.resume();
    replies.into_iter().for_each(|reply| reply.wait(patience()).unwrap());
    let received = child.call((), |(engine, _): &mut (Engine, rucx_xfer::Memory), ()| {
        Vec::from_iter(engine.take_notifications().into_iter().map(|it| it.bytes))
    });
    assert!(received.into_iter().eq(texts));
}

/// The server is stopped while changes of memory pile up, so the notification is held behind them.
#[test]
fn a_departure_never_overtakes_a_held_notification() {
    let serve = |mut parent: rucx_testkit::Channel, client: String| {
        let engine = Setup::new(Protocol::Shm, None).engine(0);
        engine.connect(&client, patience()).unwrap();
        parent.send(engine.name());
        connected(&engine);
        let event = engine.wait_event(patience()).unwrap();
        assert!(matches!(event, Event::Notification(_)), "{event:?}");
        disconnected(&engine);
    };
    let client = Setup::new(Protocol::Shm, None).engine(1);
    let mut server = rucx_testkit::spawn(client.name().to_owned(), serve);
    let name: String = server.recv();
    client.connect(&name, patience()).unwrap();
    server.stop();
    (0..3000).for_each(|_| drop(client.register(vec![0], MemoryOptions::default()).unwrap()));
    let soon = std::time::Duration::from_millis(50);
    client.notify(&name, "last words").wait(soon).unwrap_err();
    let leaving = client.start_disconnect(&name, patience()).unwrap();
    leaving.test_until(soon);
    server.resume();
    server.join();
}
