//! A child process with a node of some layer, which the test controls step by step.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::{Child, Process, Server, Value, patience, rdma};
use rucx_ucs::{Deadline, Result, Status, sleep_until_readable};

use crate::layers::{self, Connection, METHODS, Node, needs_rdma};

pub(crate) const ANY_PORT: &str = "127.0.0.1:0";

/// An error as it crosses between processes: the code of its status, and its cause.
pub(crate) type Failure = (i8, String);
pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn report<T>(result: Result<T>) -> Outcome<T> {
    result.map_err(|error| (error.status().code(), error.cause().into()))
}

#[track_caller]
pub(crate) fn assert_peer_failure(outcome: Outcome) {
    let (code, cause) = outcome.unwrap_err();
    assert!(Status::from_code(code).unwrap().is_peer_failure(), "status {code}: {cause}");
}

#[track_caller]
pub(crate) fn assert_fails(outcome: Outcome, status: Status, fact: &str) {
    let (code, cause) = outcome.unwrap_err();
    assert!(code == status.code() && cause.contains(fact), "status {code}: {cause}");
}

/// A length that takes the protocols for large data.
pub(crate) fn large() -> usize {
    rdma::rounds(600_001, 300_001)
}

/// A seed that has not been used yet, and that selects `method`.
pub(crate) fn seed(method: u64) -> u64 {
    static USED: AtomicU64 = AtomicU64::new(0);
    USED.fetch_add(METHODS, Relaxed) + method
}

pub(crate) fn soon() -> Deadline {
    Deadline::from(patience()).start()
}

/// What the child has.
#[derive(Default)]
pub(crate) struct Side {
    pub(crate) connections: Vec<Box<dyn Connection>>,
    pub(crate) node: Option<Box<dyn Node>>,
}

impl Side {
    pub(crate) fn node(&mut self) -> &mut dyn Node {
        self.node.as_deref_mut().expect("it has been opened")
    }

    /// The newest connection.
    pub(crate) fn connection(&mut self) -> &mut dyn Connection {
        self.connections.last_mut().expect("it has connected").as_mut()
    }

    pub(crate) fn accept(&mut self, (): ()) -> Outcome {
        report(self.node().accept(soon()).map(|connection| self.connections.push(connection)))
    }

    pub(crate) fn connect(&mut self, address: Vec<u8>) -> Outcome {
        report(
            self.node()
                .connect(&address, soon())
                .map(|connection| self.connections.push(connection)),
        )
    }

    pub(crate) fn send(&mut self, (seed, len): (u64, usize)) -> Outcome {
        report(self.connection().send(seed, len, soon()))
    }

    pub(crate) fn recv(&mut self, (seed, len): (u64, usize)) -> Outcome {
        report(self.connection().recv(seed, len, soon()))
    }

    pub(crate) fn drop_connection(&mut self, (): ()) {
        self.connections.pop();
    }

    pub(crate) fn drop_all(&mut self, (): ()) {
        *self = Self::default();
    }
}

pub(crate) struct Peer(pub(crate) Child);

impl Peer {
    /// A child that has opened nothing, and has one thread.
    pub(crate) fn spawn(process: &Process) -> Self {
        Self(process.spawn((), |parent, ()| {
            let (mut server, mut side) = (Server::new(parent), Side::default());
            loop {
                while !sleep_until_readable(server.as_fd(), Duration::from_millis(10)).unwrap() {
                    side.node.iter().for_each(|node| node.progress());
                }
                if !server.serve(&mut side) {
                    return;
                }
            }
        }))
    }

    pub(crate) fn start(case: &str, side: usize) -> Self {
        Self::start_as(&Process::new(), case, side, ANY_PORT)
    }

    pub(crate) fn start_as(process: &Process, case: &str, side: usize, address: &str) -> Self {
        let mut peer = Self::spawn(process);
        peer.open(case, side, address).unwrap();
        peer
    }

    /// Two connected peers: the server and the client.
    pub(crate) fn pair(case: &str) -> [Self; 2] {
        let [mut server, mut client] = [0, 1].map(|side| Self::start(case, side));
        connect(&mut server, &mut client).unwrap();
        [server, client]
    }

    pub(crate) fn open(&mut self, case: &str, side: usize, address: &str) -> Outcome {
        self.call((case.to_owned(), side, address.to_owned()), |own, (case, side, address)| {
            report(layers::open(&case, side, &address).map(|node| own.node = Some(node)))
        })
    }

    pub(crate) fn listen(&mut self) -> Outcome<Vec<u8>> {
        self.call((), |side, ()| report(side.node().listen()))
    }

    pub(crate) fn shares_memory(&mut self) -> bool {
        self.call((), |side, ()| side.connection().shares_memory())
    }

    /// Checks that the connection does not use shared memory, and that the layer's reasons, if it
    /// gives any, contain `fact`.
    #[track_caller]
    pub(crate) fn assert_fell_back(&mut self, fact: &str) {
        assert!(!self.shares_memory());
        if let Some(reasons) = self.call((), |side, ()| side.connection().reasons()) {
            assert!(reasons.contains(fact), "{reasons}");
        }
    }

    #[track_caller]
    pub(crate) fn call<A: Value, R: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut Side, A) -> R + Copy,
    ) -> R {
        self.0.call(argument, action)
    }

    /// Like `call`, leaving the outcome to [`both`] or to the child's `recv`.
    pub(crate) fn begin<A: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut Side, A) -> Outcome + Copy,
    ) {
        self.0.start_call(argument, action);
    }
}

/// Waits for the calls that two peers have begun. A failure may leave the other side waiting, so
/// this returns at the first one that `names_cause` accepts, or else with the last.
pub(crate) fn both(peers: [&mut Peer; 2], names_cause: impl Fn(&Failure) -> bool) -> Outcome {
    let (mut awaited, mut outcome) = (Vec::from(peers), Ok(()));
    while !awaited.is_empty() {
        let readable = awaited.iter().map(|peer| PollFd::new(peer.0.as_fd(), PollFlags::POLLIN));
        let ready =
            poll(&mut Vec::from_iter(readable), PollTimeout::try_from(2 * patience()).unwrap());
        assert_ne!(ready, Ok(0), "a call has outlasted its deadline; the other gave {outcome:?}");
        let Some(index) = awaited.iter().position(|peer| peer.0.is_ready()) else { continue };
        match awaited.swap_remove(index).0.recv::<Outcome>() {
            Err(failure) if names_cause(&failure) => return Err(failure),
            Err((code, cause)) => {
                let earlier =
                    outcome.err().map_or(String::new(), |(_, cause): Failure| cause + " / ");
                outcome = Err((code, earlier + &cause));
            }
            Ok(()) => {}
        }
    }
    outcome
}

pub(crate) fn begin_connect(server: &mut Peer, client: &mut Peer, address: Vec<u8>) {
    server.begin((), Side::accept);
    client.begin(address, Side::connect);
}

pub(crate) fn connect_to(server: &mut Peer, client: &mut Peer, address: Vec<u8>) -> Outcome {
    begin_connect(server, client, address);
    both([server, client], |_| true)
}

pub(crate) fn connect(server: &mut Peer, client: &mut Peer) -> Outcome {
    let address = server.listen()?;
    connect_to(server, client, address)
}

pub(crate) fn begin_transfer(from: &mut Peer, to: &mut Peer, method: u64, len: usize) {
    let seed = seed(method);
    from.begin((seed, len), Side::send);
    to.begin((seed, len), Side::recv);
}

pub(crate) fn transfer(from: &mut Peer, to: &mut Peer, method: u64, len: usize) -> Outcome {
    begin_transfer(from, to, method, len);
    both([from, to], |_| true)
}

/// Moves `len` bytes over the newest connections by each method, so that each side exposes an
/// allocation.
#[track_caller]
pub(crate) fn exchange(first: &mut Peer, second: &mut Peer, len: usize) {
    for method in 0..METHODS {
        let (from, to) =
            if method == 2 { (&mut *second, &mut *first) } else { (&mut *first, &mut *second) };
        if let Err(failure) = transfer(from, to, method, len) {
            panic!("moving {len} bytes in method {method} failed: {failure:?}");
        }
    }
}

/// Runs `trial(ours, theirs, we_listen)` on two new peers, with ours in each role.
pub(crate) fn in_both_roles(case: &str, mut trial: impl FnMut(Peer, Peer, bool)) {
    // One role is enough where each trial is slow.
    for we_listen in
        [true, false].into_iter().take(if needs_rdma(case) && rdma::emulated() { 1 } else { 2 })
    {
        trial(Peer::spawn(&Process::new()), Peer::start(case, 1), we_listen);
    }
}

/// The two peers as server and client.
pub(crate) fn server_and_client<'a>(
    ours: &'a mut Peer,
    theirs: &'a mut Peer,
    we_listen: bool,
) -> [&'a mut Peer; 2] {
    if we_listen { [ours, theirs] } else { [theirs, ours] }
}

/// Opens ours, and connects it.
#[track_caller]
pub(crate) fn open_and_connect(case: &str, ours: &mut Peer, theirs: &mut Peer, we_listen: bool) {
    ours.open(case, 0, ANY_PORT).unwrap();
    let [server, client] = server_and_client(ours, theirs, we_listen);
    connect(server, client).unwrap();
}

/// Opens and connects a peer that lacks some resource, and moves data. Says whether that worked. If
/// not, some side's error must have `fact` in its cause.
#[track_caller]
pub(crate) fn works_or_names(
    case: &str,
    mut ours: Peer,
    mut theirs: Peer,
    we_listen: bool,
    fact: &str,
) -> bool {
    let (names_cause, deadline) = (|(_, cause): &Failure| cause.contains(fact), soon());
    let outcome = ours.open(case, 0, ANY_PORT).and_then(|()| {
        let [server, client] = server_and_client(&mut ours, &mut theirs, we_listen);
        let address = server.listen()?;
        begin_connect(server, client, address);
        both([server, client], names_cause)?;
        (0..METHODS).try_for_each(|method| {
            begin_transfer(server, client, method, 100_000);
            both([server, client], names_cause)
        })
    });
    if let Err(failure) = &outcome {
        assert!(
            names_cause(failure),
            "{fact:?} is not named (we listen: {we_listen}): {failure:?}"
        );
        assert!(
            !deadline.has_passed(),
            "only a deadline ended it (we listen: {we_listen}): {failure:?}"
        );
    }
    outcome.is_ok()
}
