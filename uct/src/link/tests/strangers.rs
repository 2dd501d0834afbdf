use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tracing::span;

use super::*;

/// Where a switchboard of this namespace listens: its route has the port after 18 bytes.
fn port_of(side: &Side) -> SocketAddr {
    let route = side.switchboard.route();
    ([127, 0, 0, 1], u16::from_le_bytes([route[18], route[19]])).into()
}

fn call(side: &Side, greeting: &[u8]) -> TcpStream {
    let mut stranger = TcpStream::connect(port_of(side)).unwrap();
    stranger.set_read_timeout(Some(patience())).unwrap();
    stranger.write_all(greeting).unwrap();
    stranger
}

/// What the listener said before it hung up.
fn last_words(mut stranger: TcpStream) -> Vec<u8> {
    let mut words = Vec::new();
    if let Err(error) = stranger.read_to_end(&mut words) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    words
}

fn side_with_timeout(timeout: &str) -> Side {
    Side::with(
        &TCP,
        AsyncMode::Thread,
        &Config::default().with("CONNECT_TIMEOUT", timeout).unwrap(),
    )
}

#[test]
fn bad_greetings_are_closed_at_once() {
    let side = side_with_timeout("1000s");
    let wrong_proof =
        [&b"rucx\x01\x00\x00\x10\x00"[..], &[0; 16], b"rucx\x01\x02\x00\x10\x00", &[0; 16]];
    let wrong_ticket = [&b"rucx\x01\x06\x00\x10\x00"[..], &[0; 16]].concat();
    for greeting in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], b"rX", b"rucx\x01\x00\x00\xff\xff", &wrong_ticket]
    {
        assert_eq!(last_words(call(&side, greeting)), b"");
    }
    assert_eq!(last_words(call(&side, &wrong_proof.concat())).len(), 9 + 32, "a challenge alone");
    let refusal = last_words(call(&side, b"rucx\x63"));
    assert!(String::from_utf8_lossy(&refusal).contains("version 99"));
    assert!(side.inbox.try_recv().is_err());
}

#[test]
fn silent_strangers_are_closed_at_the_deadline() {
    let side = side_with_timeout("200ms");
    for stranger in [call(&side, b""), call(&side, b"rucx\x01\x00")] {
        assert_eq!(last_words(stranger), b"");
    }
}

#[test]
fn a_crowd_of_strangers_is_bounded_and_keeps_no_peer_out() {
    let (peer, side) = (Side::new(&TCP), side_with_timeout("1000s"));
    let mut crowd: Vec<_> = (0..100).map(|index| call(&side, &b"rucx"[..index % 5])).collect();
    peer.dial(&side.card(), 1, b"");
    let _links = (peer.up(), side.up());
    for oldest in crowd.drain(..100 - gate::MAX_UNPROVEN) {
        assert_eq!(last_words(oldest), b"");
    }
    assert!(side.inbox.try_recv().is_err());
}

#[test]
fn a_wrong_listener_hears_only_a_nonce() {
    rucx_testkit::sandbox((), |()| {
        let (side, gone) = (Side::new(&TCP), Side::new(&TCP));
        let (card, port) = (gone.card(), port_of(&gone));
        drop(gone);
        let mut listener = None;
        rucx_testkit::until("the port", || {
            listener = TcpListener::bind(port).ok();
            listener.is_some()
        });
        side.dial(&card, 1, b"private");
        let (mut stream, _) = listener.unwrap().accept().unwrap();
        stream.write_all(&[&b"rucx\x01\x01\x00\x20\x00"[..], &[0; 32]].concat()).unwrap();
        assert_eq!(last_words(stream).len(), 9 + 16);
        assert_eq!(side.dial_failure().status(), Status::Unreachable);
    });
}

/// Counts the warnings that rucx logs.
struct Warnings(Arc<AtomicUsize>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        *metadata.level() <= tracing::Level::WARN
    }
    fn event(&self, _: &tracing::Event<'_>) {
        self.0.fetch_add(1, SeqCst);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_hundred_random_greetings_make_seven_log_lines() {
    let child = rucx_testkit::spawn((), |_, ()| {
        let count = Arc::new(AtomicUsize::new(0));
        tracing::subscriber::set_global_default(Warnings(Arc::clone(&count))).unwrap();
        let side = side_with_timeout("1000s");
        for seed in 0..100 {
            assert_eq!(last_words(call(&side, &rucx_testkit::pattern::bytes(seed, 64))), b"");
        }
        assert_eq!(count.load(SeqCst), 7);
    });
    child.join();
}
