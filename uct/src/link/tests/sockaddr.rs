use std::net::SocketAddr;
use std::time::Duration;

use super::*;
use crate::sockaddr::{Dial, Listener, MAX_DATA, PendingDial, Reply, Request};

struct Fixture {
    events: AsyncContext,
    config: Config,
}

impl Fixture {
    fn new(secret: &str) -> Self {
        let config = Config::default().with("SECRET", secret).unwrap();
        Self { events: AsyncContext::new(AsyncMode::Thread).unwrap(), config }
    }

    fn listen(&self, address: &str) -> (Listener, Receiver<Request>) {
        let ((post, requests), address) = (channel(), address.parse().unwrap());
        let on_request = move |request| post.send(request).unwrap();
        (Listener::bind(&self.events, &self.config, address, on_request).unwrap(), requests)
    }

    fn start(&self, dial: Dial) -> (PendingDial, Receiver<Result<Reply>>) {
        let (post, outcome) = channel();
        (dial.start(&self.events, &self.config, move |it| post.send(it).unwrap()).unwrap(), outcome)
    }
}

fn next<T>(receiver: &Receiver<T>) -> T {
    receiver.recv_timeout(patience()).unwrap()
}

#[test]
fn the_largest_request_and_reply_travel_by_host_name() {
    let fixture = Fixture::new("sesame");
    let (listener, requests) = fixture.listen("127.0.0.1:0");
    let dial = Dial::new(format!("localhost:{}", listener.local_addr().port()));
    let (pending, outcome) = fixture.start(dial.data([1; MAX_DATA]));
    let request = next(&requests);
    let client: SocketAddr = request.peer_addr();
    assert_eq!(request.data(), [1; MAX_DATA]);
    assert_eq!(pending.addresses(), Some((client, listener.local_addr())));
    request.accept(&[2; MAX_DATA]).unwrap();
    let reply = next(&outcome).unwrap();
    assert_eq!(reply.data(), [2; MAX_DATA]);
    assert_eq!((reply.local_addr(), reply.peer_addr()), (client, listener.local_addr()));
}

#[test]
fn a_request_can_be_rejected_dropped_or_left_waiting() {
    // Where no other test forks, which would keep the caller's socket open for a moment.
    rucx_testkit::spawn((), |_, ()| reject_drop_and_keep_waiting()).join();
}

fn reject_drop_and_keep_waiting() {
    let fixture = Fixture::new("");
    let (listener, requests) = fixture.listen("127.0.0.1:0");
    let dial = Dial::new(listener.local_addr());
    let (_pending, outcome) = fixture.start(dial.clone());
    next(&requests).reject("closed for lunch");
    let error = next(&outcome).unwrap_err();
    assert_eq!((error.status(), error.cause().contains("lunch")), (Status::Rejected, true));
    let (_pending, outcome) = fixture.start(dial.clone());
    drop(next(&requests));
    assert_eq!(next(&outcome).unwrap_err().status(), Status::Rejected);
    let (_pending, outcome) = fixture.start(dial.timeout(Duration::from_secs(2)));
    let request = next(&requests);
    assert_eq!(next(&outcome).unwrap_err().status(), Status::TimedOut);
    assert_eq!(request.accept(b"late").unwrap_err().status(), Status::NotConnected);
}

#[test]
fn secrets_must_agree() {
    for (ours, theirs) in [("a", "b"), ("a", ""), ("", "b")] {
        let (server, client) = (Fixture::new(theirs), Fixture::new(ours));
        let (listener, requests) = server.listen("127.0.0.1:0");
        let (_pending, outcome) = client.start(Dial::new(listener.local_addr()));
        let error = next(&outcome).unwrap_err();
        assert_eq!(
            (error.status(), error.cause().contains("RUCX_SECRET")),
            (Status::Rejected, true)
        );
        assert!(requests.try_recv().is_err());
    }
}

#[test]
fn a_dial_waits_for_a_late_listener_only_if_asked_to() {
    rucx_testkit::sandbox((), |()| {
        let (fixture, dial) = (Fixture::new(""), Dial::new("[::1]:7000"));
        let (_patient, patient) = fixture.start(dial.clone().retry(true).timeout(patience()));
        let (_hasty, hasty) = fixture.start(dial);
        assert_eq!(next(&hasty).unwrap_err().status(), Status::Unreachable);
        let (listener, requests) = fixture.listen("[::]:7000");
        next(&requests).accept(b"here").unwrap();
        assert_eq!(next(&patient).unwrap().data(), b"here");
        let second = Listener::bind(&fixture.events, &fixture.config, listener.local_addr(), drop);
        assert_eq!(second.unwrap_err().status(), Status::Busy);
    });
}

#[test]
fn a_dropped_listener_frees_its_port_at_once() {
    rucx_testkit::sandbox((), |()| {
        let (fixture, address) = (Fixture::new(""), "127.0.0.1:7000".parse().unwrap());
        for pause in 0..2000 {
            let _listener =
                Listener::bind(&fixture.events, &fixture.config, address, drop).unwrap();
            // Sooner or later this ends while the async thread is at work on the socket.
            (0..pause).for_each(|_| std::hint::spin_loop());
        }
    });
}

#[test]
fn a_destination_may_be_a_name_and_have_trimmings() {
    let fixture = Fixture::new("");
    let (listener, requests) = fixture.listen("127.0.0.1:0");
    let port = listener.local_addr().port();
    for destination in [format!(" '127.0.0.1:{port}', "), format!("LocalHost : {port}")] {
        let (_pending, outcome) = fixture.start(Dial::new(destination));
        next(&requests).accept(b"here").unwrap();
        assert_eq!(next(&outcome).unwrap().data(), b"here");
    }
}

#[test]
fn a_malformed_dial_is_refused_at_once() {
    let fixture = Fixture::new("");
    let too_much = Dial::new("127.0.0.1:1").data([0; MAX_DATA + 1]);
    for dial in [Dial::new("localhost"), Dial::new(":1"), Dial::new("localhost:65536"), too_much] {
        let error = dial.start(&fixture.events, &fixture.config, drop).unwrap_err();
        assert_eq!(error.status(), Status::InvalidParam);
    }
}
