//! Real acceptors and diallers, against peers that the tests play by hand.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use rucx_testkit::patience;

use super::*;
use crate::{AsyncContext, AsyncMode, Config, Error, Result, Status};

const REQUEST: &[u8] = b"the dialler's address";
const ANSWER: &[u8] = b"the acceptor's address";
const HELLO_BYTES: usize = 11 + 27;
const CHALLENGE_BYTES: usize = 11 + 49;

fn token() -> Credentials {
    Credentials::token(Service::Interface, [7; 16])
}

fn secret(secret: &str) -> Credentials {
    Credentials::user(Service::Engine, &Config::default().with("SECRET", secret).unwrap())
}

struct Server {
    _acceptor: Acceptor,
    address: SocketAddr,
    requests: Receiver<Vec<u8>>,
}

impl Server {
    fn new(credentials: Credentials) -> Self {
        Self::with_timeout(credentials, "1000s")
    }

    /// Its socket has no alias, so every client is treated as one from another host.
    fn with_timeout(credentials: Credentials, timeout: &str) -> Self {
        let socket =
            ListenSocket::tcp(([127, 0, 0, 1], 0).into(), &token(), &Config::default()).unwrap();
        let (address, (post, requests)) = (socket.local_addr().unwrap(), channel());
        let config = Config::default().with("CONNECT_TIMEOUT", timeout).unwrap();
        let events = AsyncContext::new(AsyncMode::Thread).unwrap();
        let acceptor =
            Acceptor::builder(credentials, &config).start(&events, socket, move |_, mut client| {
                post.send(client.request.bytes).unwrap();
                client.channel.send_last(Kind::Answer, &[ANSWER]);
            });
        Self { _acceptor: acceptor.unwrap(), address, requests }
    }

    fn greet(&self, greeting: &[u8]) -> TcpStream {
        let mut stranger = TcpStream::connect(self.address).unwrap();
        stranger.set_read_timeout(Some(patience())).unwrap();
        stranger.write_all(greeting).unwrap();
        stranger
    }
}

fn call(address: SocketAddr, credentials: Credentials) -> Result<Vec<u8>> {
    let outcome = block_on(move |io| async move {
        Call::new(&[address.into()], &credentials, after(patience()))
            .send(&io, REQUEST, |_| ())
            .await
    });
    outcome.map(|(_, answer)| answer)
}

/// What the other end said before it hung up.
fn last_words(mut stream: TcpStream) -> Vec<u8> {
    let mut words = Vec::new();
    if let Err(error) = stream.read_to_end(&mut words) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    words
}

fn frame(kind: Kind, body: &[u8]) -> Vec<u8> {
    Frame::encode(kind, &[body], 0).to_vec()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[track_caller]
fn assert_rejected(error: &Error, fact: &str) {
    assert!(error.status() == Status::Rejected && error.cause().contains(fact), "{error:?}");
}

/// Calls a listener that reads the hello and sends `reply`. Also returns all else that the listener
/// received.
fn call_impostor(credentials: Credentials, reply: &[u8]) -> (Error, Vec<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        let dialler = scope.spawn(|| call(listener.local_addr().unwrap(), credentials));
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; HELLO_BYTES]).unwrap();
        stream.write_all(reply).unwrap();
        (dialler.join().unwrap().unwrap_err(), last_words(stream))
    })
}

/// Calls `server` through a relay, which inverts the answering side's byte at `damage`. Also gives
/// what the relay saw from the dialler and from the acceptor.
fn call_through_relay(
    server: &Server,
    credentials: Credentials,
    damage: usize,
) -> (Result<Vec<u8>>, [Vec<u8>; 2]) {
    let copy = |from: &TcpStream, mut to: &TcpStream, damage: usize| {
        let mut seen = Vec::new();
        #[allow(clippy::unbuffered_bytes, reason = "each byte is passed on at once")]
        for byte in from.bytes().map_while(Result::ok) {
            _ = to.write(&[if seen.len() == damage { !byte } else { byte }]);
            seen.push(byte);
        }
        _ = to.shutdown(Shutdown::Write);
        seen
    };
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        let dialler = scope.spawn(|| call(relay.local_addr().unwrap(), credentials));
        let (near, far) = (relay.accept().unwrap().0, server.greet(b""));
        let seen = thread::scope(|scope| {
            let back = scope.spawn(|| copy(&far, &near, damage));
            [copy(&near, &far, usize::MAX), back.join().unwrap()]
        });
        (dialler.join().unwrap(), seen)
    })
}

#[test]
fn a_proof_serves_one_key_one_service_and_one_job() {
    let root = |job| Credentials::token(Service::Bootstrap, [7; 16]).for_job(job);
    for (ours, theirs, fact) in [
        (token(), Credentials::token(Service::Interface, [8; 16]), "another process answered"),
        (root(""), token(), "this is a job's root, not a worker's interface"),
        (root("a"), root("b"), "belongs to another job"),
        (secret("a"), secret("a\0"), "RUCX_SECRET is not the same"),
    ] {
        let server = Server::new(ours.clone());
        assert_rejected(&call(server.address, theirs).unwrap_err(), fact);
        assert!(server.requests.try_recv().is_err());
        assert_eq!(call(server.address, ours).unwrap(), ANSWER);
        assert_eq!(server.requests.try_recv().unwrap(), REQUEST);
    }
}

#[test]
fn a_recorded_handshake_is_worthless_to_either_side() {
    let server = Server::new(token());
    let (outcome, [from_dialler, from_acceptor]) = call_through_relay(&server, token(), usize::MAX);
    assert_eq!((&outcome.unwrap()[..], server.requests.try_iter().count()), (ANSWER, 1));

    assert_eq!(last_words(server.greet(&from_dialler)).len(), CHALLENGE_BYTES);
    let (error, heard) = call_impostor(token(), &from_acceptor[..CHALLENGE_BYTES]);
    assert_rejected(&error, "another process answered");
    assert_eq!(heard, b"");

    // The acceptor also refuses its own proof, reflected.
    let (mut stranger, mut challenge) =
        (server.greet(&from_dialler[..HELLO_BYTES]), [0; CHALLENGE_BYTES]);
    stranger.read_exact(&mut challenge).unwrap();
    let reflected = [frame(Kind::Proof, &challenge[11 + 17..]), frame(Kind::Request, REQUEST)];
    stranger.write_all(&reflected.concat()).unwrap();
    assert_eq!(last_words(stranger), b"");
    assert!(server.requests.try_recv().is_err());
}

#[test]
fn a_relay_can_neither_read_nor_change_what_a_secret_guards() {
    let server = Server::new(secret("sesame"));
    let (outcome, seen) = call_through_relay(&server, secret("sesame"), usize::MAX);
    assert_eq!(outcome.unwrap(), ANSWER);
    assert!(!contains(&seen.concat(), b"address") && !contains(&seen.concat(), b"sesame"));
    let (outcome, _) = call_through_relay(&server, secret("sesame"), CHALLENGE_BYTES + 20);
    assert!(outcome.unwrap_err().cause().contains("changed on the way"));
}

#[test]
fn neither_side_can_talk_the_other_out_of_the_secret() {
    // A listener that offers no authentication, or claims kernel credentials over TCP.
    for method in [0, 1] {
        let challenge = frame(Kind::Challenge, &[&[0; 16][..], &[method], &[0; 32]].concat());
        let (error, heard) = call_impostor(secret("sesame"), &challenge);
        assert_rejected(&error, "offered no proof of the secret");
        assert_eq!(heard, b"");
    }
    // A dialler that claims both exemptions must still prove `RUCX_SECRET`.
    let job = digest("").to_le_bytes();
    let hello = frame(Kind::Hello, &[&[0; 16][..], &job, &[Service::Engine as u8, 1, 1]].concat());
    let (server, mut challenge) = (Server::new(secret("sesame")), [0; CHALLENGE_BYTES]);
    server.greet(&hello).read_exact(&mut challenge).unwrap();
    assert_eq!(challenge[11 + 16], credentials::AuthMethod::Setting as u8);
}

#[test]
fn another_release_is_told_both_versions_on_either_side() {
    let both = "speaks version 99 of rucx's protocol and this one version 2";
    assert!(contains(&last_words(Server::new(token()).greet(b"rucx\x63")), both.as_bytes()));
    assert_rejected(&call_impostor(token(), b"rucx\x63").0, both);
}

#[test]
fn bad_greetings_are_closed_at_once() {
    let server = Server::new(token());
    let too_long = b"rucx\x02\x00\x00\xff\xff\xff\xff";
    let (short, wrong_ticket) = (frame(Kind::Hello, &[0; 3]), frame(Kind::Attach, &[0; 32]));
    for greeting in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"rX", too_long, &short, &wrong_ticket] {
        assert_eq!(last_words(server.greet(greeting)), b"");
    }
    assert!(server.requests.try_recv().is_err());
}

#[test]
fn silent_strangers_are_closed_at_the_deadline() {
    let server = Server::with_timeout(token(), "200ms");
    for stranger in [server.greet(b""), server.greet(b"rucx\x02\x00")] {
        assert_eq!(last_words(stranger), b"");
    }
}

#[test]
fn a_crowd_of_strangers_is_bounded_and_keeps_no_peer_out() {
    let server = Server::new(token());
    let mut crowd: Vec<_> = (0..100).map(|index| server.greet(&b"rucx"[..index % 5])).collect();
    assert_eq!(call(server.address, token()).unwrap(), ANSWER);
    for oldest in crowd.drain(..100 - MAX_UNAUTHENTICATED) {
        assert_eq!(last_words(oldest), b"");
    }
    assert_eq!(server.requests.try_iter().count(), 1);
}

#[test]
fn a_hundred_random_greetings_make_seven_log_lines() {
    let child = rucx_testkit::spawn((), |_, ()| {
        let log = rucx_testkit::Log::install();
        let server = Server::new(token());
        for seed in 0..100 {
            assert_eq!(last_words(server.greet(&rucx_testkit::pattern::bytes(seed, 64))), b"");
        }
        assert_eq!(log.take_events().iter().filter(|event| event.is_warning).count(), 7);
    });
    child.join();
}
