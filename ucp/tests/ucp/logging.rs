//! What a program's subscriber is told, and that it cannot upset the operations that it runs in.

use rucx_testkit::{Entry, Errno, Log, libc, patience, restrict, spawn};
use rucx_ucp::raw::{Core, Data, Posted, SendMode};
use rucx_ucp::{Access, AtomicOp, Config, Context, Status, Worker, WorkerOptions};

use crate::harness::drive;

fn context(transport: &str) -> Context {
    Context::new(Config::default().with("TLS", transport).unwrap()).unwrap()
}

/// What the events say of the one message that was sent with `tag`.
fn course(events: &[Entry], tag: &str) -> Vec<String> {
    let sent = events.iter().find(|it| it.text == "sent" && it.get("tag") == Some(tag)).unwrap();
    let is_its = |it: &&Entry| it.get("id") == Some(sent.get("id").unwrap());
    events.iter().filter(is_its).map(|it| it.text.clone()).collect()
}

#[test]
fn one_id_follows_a_message_on_both_sides() {
    let child = spawn((), |_, ()| {
        let log = Log::install();
        for transport in ["shm", "tcp"] {
            let context = context(transport);
            let (near, far) = (context.worker().unwrap(), context.worker().unwrap());
            let endpoint = near.connect(&far.address()).unwrap();
            endpoint.connected().wait(patience()).unwrap();

            let posted = far.recv(1, vec![0_u8; 8]).start();
            endpoint.send(2, b"early").wait(patience()).unwrap();
            endpoint.send(1, b"awaited").wait(patience()).unwrap();
            posted.wait(patience()).0.unwrap();
            far.recv(2, &mut [0_u8; 8]).wait(patience()).unwrap();
            let long = far.recv(3, vec![0_u8; 1 << 20]).start();
            let send = endpoint.send(3, vec![7_u8; 1 << 20]).start();
            let flush = endpoint.flush().start();
            rucx_testkit::until("the rendezvous", || {
                near.progress();
                far.progress();
                long.is_done() && send.is_done() && flush.is_done()
            });

            let events = log.take_events();
            let small = |third| ["sent", "send completed", "arrived", third, "receive completed"];
            let mut courses = ["1", "2", "3"].map(|tag| course(&events, tag));
            // The two sides end in either order.
            courses
                .iter_mut()
                .for_each(|course| course.sort_by_key(|it| it != "sent" && it != "send completed"));
            assert_eq!(courses[0], small("matched"));
            assert_eq!(courses[1], small("stored as unexpected"));
            assert_eq!(courses[2][..4], small("matched")[..4]);
            assert_eq!(courses[2][4..], ["RTR sent", "RTR arrived", "receive completed"]);
            for (event, span) in [("RTR sent", "rendezvous"), ("flush completed", "flush")] {
                let event = events.iter().find(|it| it.text == event).unwrap();
                assert_eq!(event.parent.as_deref(), Some(span));
            }
        }
        let spans = log.spans();
        assert!(spans.iter().all(|span| span.is_closed));
        let outcomes = |name: &str| {
            let spans = spans.iter().filter(|span| span.text == name);
            Vec::from_iter(
                spans.map(|span| span.get("outcome").unwrap_or("none").split('/').next().unwrap()),
            )
        };
        assert_eq!(outcomes("wire-up"), ["shm", "tcp"]);
        assert_eq!(outcomes("rendezvous"), ["ok"; 4]);
        assert_eq!(outcomes("flush")[0], "ok");
    });
    child.join();
}

#[test]
fn a_traced_send_still_leaves_within_its_call() {
    let child = spawn((), |_, ()| {
        let log = Log::install();
        let mut core = Core::new(&context("self"), &Default::default()).unwrap();
        let endpoint = core.connect(&core.address().clone(), &Default::default()).unwrap();
        core.progress();
        core.refuse_to_queue(true);
        // SAFETY: the bytes are static.
        let mut send = |mode| unsafe { core.tag_send(endpoint, 1, Data::host(&7, 1), mode) };
        assert!(matches!(send(SendMode::Auto), Ok(Posted::Done(_))));
        assert_eq!(send(SendMode::Rendezvous).unwrap_err().status(), Status::NoResource);
        assert_eq!(course(&log.take_events(), "1"), ["sent", "send completed"]);
    });
    child.join();
}

#[test]
fn a_subscriber_that_panics_loses_only_its_events() {
    let child = spawn((), |_, ()| {
        let log = Log::install();
        log.panic_every(1);
        for transport in ["shm", "tcp"] {
            let context = context(transport);
            let (near, far) = (context.worker().unwrap(), context.worker().unwrap());
            let endpoint = near.connect(&far.address()).unwrap();
            endpoint.send(1, b"first").wait(patience()).unwrap();
            assert_eq!(far.recv(1, &mut [0_u8; 8]).wait(patience()).unwrap().len, 5);
            drop(far);
            while endpoint.send(1, &vec![0_u8; 100_000]).wait(patience()).is_ok() {}
            endpoint.disconnected().wait(patience()).unwrap();
        }
        assert!(log.take_events().len() >= 4);
    });
    child.join();
}

#[test]
fn falling_back_to_a_slower_transport_gives_one_warning_with_the_cause() {
    let child = spawn((), |_, ()| {
        let log = Log::install();
        let context = context("shm,tcp");
        let (near, far) = (context.worker().unwrap(), context.worker().unwrap());
        let connect_thrice = |worker: &rucx_ucp::Worker| {
            for _ in 0..3 {
                worker.connect(&far.address()).unwrap().connected().wait(patience()).unwrap();
            }
            let warnings = log.take_events().into_iter().filter(|event| event.is_warning);
            Vec::from_iter(warnings.map(|event| format!("{event:?}")))
        };
        assert_eq!(connect_thrice(&near), [""; 0]);

        restrict::refuse(&[libc::SYS_memfd_create], Errno::EPERM);
        let failed_dials = connect_thrice(&near);
        let failed_opening = connect_thrice(&context.worker().unwrap());
        for warnings in [failed_dials, failed_opening] {
            let [warning] = &warnings[..] else { panic!("{warnings:?}") };
            assert!(warning.contains("shm") && warning.contains("EPERM"), "{warning}");
        }
    });
    child.join();
}

#[test]
fn a_passive_target_logs_what_it_served_once() {
    let child = spawn((), |_, ()| {
        let log = Log::install();
        for (transport, peer_leaves_first) in [("shm", true), ("tcp", true), ("shm", false)] {
            let options = WorkerOptions::new().passive_targets(true);
            let near = Worker::new(&context(transport), &options).unwrap();
            let far = Worker::new(&context(transport), &options.log_traffic(true)).unwrap();
            let region = far.context().expose(vec![0_u8; 100], Access::ALL).unwrap();
            let (endpoint, key) = (near.connect(&far.address()).unwrap(), region.key());
            let fetch = || endpoint.fetch(AtomicOp::Add(1), &key, 0);
            // The target's async thread applies the first two, and its worker the third.
            (0..2).for_each(|_| _ = fetch().wait(patience()).unwrap());
            let put = endpoint.put(vec![1_u8; 30], &key, 8).start();
            let get = endpoint.get(vec![0_u8; 50], &key, 8).start();
            let (atomic, flush) = (fetch().start(), endpoint.flush().start());
            drive(&[&near, &far], || atomic.is_done() && get.is_done() && flush.is_done());
            drop((put, get, atomic, flush));

            let mut lines = Vec::new();
            let mut collect = || {
                let is_traffic = |it: &Entry| it.text == format!("traffic over {transport}:");
                lines.extend(log.take_events().into_iter().filter(is_traffic));
                !lines.is_empty()
            };
            if peer_leaves_first {
                drop((endpoint, near));
                drive(&[&far], &mut collect);
            }
            drop((region, far));
            collect();
            let fields = ["peer_bytes_put", "peer_bytes_got", "peer_atomics", "bytes_put"];
            let counts = lines.iter().map(|line| fields.map(|name| line.get(name).unwrap()));
            assert_eq!(Vec::from_iter(counts), [["30", "50", "3", "0"]], "{transport}");
        }
    });
    child.join();
}
