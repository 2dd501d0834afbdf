//! What only shm has: hints, the pool, descriptors in flight, and rings that a peer can corrupt.

#[cfg(loom)]
mod model;

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rucx_testkit::{patience, pattern};
use rucx_ucs::{Error, Status};

use super::bulk::RESIDENT_RINGS;
use super::layout::{BULK_BYTES, MAX_MESSAGE, POOL_BYTES, RingLayout};
use super::ring::{Kind, Record};
use crate::{Address, Context, Endpoint, Interface};

/// An interface with `count` connections to itself, and the headers and errors that it has seen.
struct Star {
    interface: Interface,
    endpoints: Vec<Endpoint>,
    headers: Rc<RefCell<Vec<u64>>>,
    errors: Rc<RefCell<Vec<Error>>>,
}

impl Star {
    fn new(count: usize) -> Self {
        let interface =
            Context::from_env().unwrap().worker().unwrap().open_interface("shm").unwrap();
        let (headers, errors) =
            (Rc::new(RefCell::new(Vec::new())), Rc::new(RefCell::new(Vec::new())));
        let (seen, failures) = (headers.clone(), errors.clone());
        interface.set_handler(0, move |message| {
            assert_eq!(message.to_vec().unwrap(), pattern::bytes(message.header(), message.len()));
            seen.borrow_mut().push(message.header());
        });
        interface.on_disconnect(move |_, error| failures.borrow_mut().push(error.clone()));
        let mut star = Self { endpoints: Vec::new(), interface, headers, errors };
        star.endpoints = star.connect_to(&star, count);
        star
    }

    fn connect_to(&self, peer: &Self, count: usize) -> Vec<Endpoint> {
        let connect = |_| {
            let endpoint = self.interface.connect(peer.interface.address()).unwrap();
            endpoint.wait_connected(patience()).unwrap();
            endpoint
        };
        (0..count).map(connect).collect()
    }

    /// Waits for `count` messages, and returns their headers, sorted.
    fn receive(&self, count: usize) -> Vec<u64> {
        let have_come = || self.headers.borrow().len() >= count;
        self.interface.worker().wait_until(patience(), have_come).unwrap();
        let mut headers = self.headers.take();
        headers.sort_unstable();
        headers
    }

    fn round_trip(&self, index: usize, len: usize) {
        let (worker, payload) = (self.interface.worker(), pattern::bytes(index as u64, len));
        worker
            .retry(patience(), || {
                self.endpoints[index].am_bcopy(0, index as u64, &[(&payload).into()])
            })
            .unwrap();
        worker.wait_until(patience(), || !self.headers.borrow().is_empty()).unwrap();
        assert_eq!(self.headers.take(), [index as u64]);
    }

    /// Long enough for every ring to stop being polled.
    fn idle(&self) {
        (0..10_000).for_each(|_| _ = self.interface.worker().progress());
    }
}

/// Runs `body` in a process of its own, where every ring that is mapped is the test's.
macro_rules! alone {
    ($body:block) => {
        rucx_testkit::spawn((), |_, ()| $body).join()
    };
}

/// The path through which each mapped ring segment can be opened, or `None` without the privilege.
fn ring_files() -> Option<Vec<std::fs::File>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps
        .lines()
        .filter(|line| line.contains("rucx-rings"))
        .filter_map(|line| line.split(' ').next());
    ranges
        .map(|range| {
            std::fs::File::options().write(true).open(format!("/proc/self/map_files/{range}")).ok()
        })
        .collect()
}

/// A page that is mapped twice counts once.
fn resident_shared_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = status.lines().find(|line| line.starts_with("Pss_Shmem:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn a_ring_that_is_not_polled_is_found_by_the_next_progress() {
    let star = Star::new(70);
    for index in [0, 69, 33, 64] {
        star.idle();
        star.endpoints[index].am_short(0, index as u64, &[]).unwrap();
        star.interface.worker().progress();
        assert_eq!(star.headers.take(), [index as u64]);
    }
}

/// The most that a sender's long payloads take, while its peers read.
const BUDGET: usize = RESIDENT_RINGS * BULK_BYTES + POOL_BYTES;
/// More connections than the pool has room for a payload of each.
const MANY_PEERS: usize = 48;

/// Sends two numbered payloads, or as many as there is room for, and counts them.
fn fill(endpoint: &Endpoint, first: u64) -> u64 {
    let send = |&number: &u64| {
        let payload = pattern::bytes(number, MAX_MESSAGE);
        let sent = endpoint.am_bcopy(0, number, &[(&payload).into()]);
        sent.inspect_err(|error| assert!(error.is_no_resource(), "{error}")).is_ok()
    };
    (first..first + 2).take_while(send).count() as u64
}

#[test]
fn long_payloads_to_many_peers_share_a_bounded_pool() {
    alone!({
        let star = Star::new(MANY_PEERS);
        for _ in 0..4 {
            (0..MANY_PEERS).for_each(|index| star.round_trip(index, MAX_MESSAGE));
        }
        let resident = resident_shared_bytes();
        assert!(resident < BUDGET, "{resident} bytes are resident");
    });
}

#[test]
fn peers_that_do_not_read_hold_up_no_other_and_lose_nothing() {
    alone!({
        let (star, busy) = (Star::new(3), Star::new(0));
        let crowd = star.connect_to(&busy, MANY_PEERS);
        let mut sent = Vec::new();
        for (first, endpoint) in (0..).step_by(2).zip(&crowd) {
            // Once the pool is full this sleeps, and only the alarm can wake it.
            let some = || Some(fill(endpoint, first)).filter(|&count| count > 0);
            let retry = || some().ok_or(Status::NoResource.into());
            sent.extend(first..first + star.interface.worker().retry(patience(), retry).unwrap());
        }
        (0..30).for_each(|round| star.round_trip(round % 3, MAX_MESSAGE));
        let stalled = resident_shared_bytes();
        assert_eq!(busy.receive(sent.len()), sent);
        rucx_testkit::until("the rings of the stall have been given back", || {
            busy.idle();
            star.idle();
            resident_shared_bytes() + 2 * BULK_BYTES < stalled
        });
    });
}

/// Each side sleeps whenever the pool is full, and only its peer's credits or the alarm wake it.
#[test]
fn many_streams_in_both_directions_lose_no_payload_and_no_wake_up() {
    const MESSAGES: u64 = 8 * MANY_PEERS as u64;
    rucx_testkit::for_seeds(2, |rng| {
        let (addresses, done) = (Mutex::new([None, None]), AtomicUsize::new(0));
        let side = |me: usize, lens: Vec<usize>| {
            let star = Star::new(0);
            addresses.lock().unwrap()[me] = Some(star.interface.address().clone());
            let peer = || addresses.lock().unwrap()[1 - me].clone();
            rucx_testkit::until("the peer has an address", || peer().is_some());
            let endpoints =
                [(); MANY_PEERS].map(|()| star.interface.connect(&peer().unwrap()).unwrap());
            for ((number, len), endpoint) in (0..).zip(lens).zip(endpoints.iter().cycle()) {
                let payload = pattern::bytes(number, len);
                let send = || endpoint.am_bcopy(0, number, &[(&payload).into()]);
                star.interface.worker().retry(patience(), send).unwrap();
            }
            assert_eq!(star.receive(MESSAGES as usize), Vec::from_iter(0..MESSAGES));
            done.fetch_add(1, SeqCst);
            rucx_testkit::until("the peer has all its messages", || done.load(SeqCst) == 2);
        };
        std::thread::scope(|scope| {
            for me in 0..2 {
                let lens = (0..MESSAGES).map(|_| rng.usize(..=MAX_MESSAGE)).collect();
                scope.spawn(move || side(me, lens));
            }
        });
    });
}

#[test]
fn payloads_in_the_pool_outlive_their_senders_close() {
    let (star, slow) = (Star::new(3), Star::new(0));
    let mut endpoints = star.connect_to(&slow, RESIDENT_RINGS + 1);
    let sent: u64 = (0..).step_by(2).zip(&endpoints).map(|(first, it)| fill(it, first)).sum();
    endpoints.pop().unwrap().close();
    (0..30).for_each(|round| star.round_trip(round % 3, MAX_MESSAGE));
    assert_eq!(slow.receive(sent as usize), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn what_departed_peers_held_in_the_pool_is_free_again() {
    alone!({
        let star = Star::new(0);
        let streams = star.connect_to(&star, RESIDENT_RINGS);
        streams.iter().for_each(|endpoint| assert_eq!(fill(endpoint, 0), 2));
        let descriptors = rucx_testkit::Usage::now().descriptors;
        for _ in 0..MANY_PEERS {
            let peer = Star::new(0);
            let endpoint = star.connect_to(&peer, 1).remove(0);
            assert_eq!(fill(&endpoint, 0), 2);
            endpoint.close();
        }
        rucx_testkit::until("the closed connections are gone", || {
            star.idle();
            rucx_testkit::Usage::now().descriptors <= descriptors
        });
    });
}

#[test]
fn another_user_gets_long_payloads_and_never_the_pool() {
    rucx_testkit::require_root!();
    let star = Star::new(0);
    let mut child = rucx_testkit::spawn((), |mut parent, ()| {
        rucx_testkit::restrict::user(61_002);
        let star = Star::new(0);
        parent.send(&star.interface.address().to_bytes());
        assert_eq!(star.receive(8), [0, 1, 2, 3, 4, 5, 6, 7]);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.matches("rucx-pool").count(), 1, "{maps}");
    });
    let address = Address::from_bytes(&child.recv::<Vec<u8>>()).unwrap();
    let endpoints = [0, 2, 4, 6].map(|first| {
        let endpoint = star.interface.connect(&address).unwrap();
        endpoint.wait_connected(patience()).unwrap();
        assert_eq!(fill(&endpoint, first), 2);
        endpoint
    });
    child.join();
    drop(endpoints);
}

/// Root is exempt from the kernel's limit on descriptors in flight.
#[test]
fn a_dial_waits_while_the_user_has_too_many_descriptors_in_flight() {
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
    alone!({
        if rucx_testkit::is_root() {
            rucx_testkit::restrict::user(61_003);
        }
        rucx_testkit::restrict::descriptors(128);
        let (star, file) = (Star::new(0), std::fs::File::open("/dev/null").unwrap());
        let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
        let (fds, byte) = ([file.as_raw_fd(); 200], [std::io::IoSlice::new(b"x")]);
        let rights = [ControlMessage::ScmRights(&fds)];
        let pass = || sendmsg::<()>(near.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None);
        assert_eq!((0..2).find_map(|_| pass().err()), Some(rucx_testkit::Errno::ETOOMANYREFS));

        let endpoint = star.interface.connect(star.interface.address()).unwrap();
        let early = endpoint.wait_connected(Duration::from_millis(100));
        assert_eq!(early.unwrap_err().status(), Status::TimedOut);
        drop(far);
        endpoint.wait_connected(patience()).unwrap();
    });
}

#[test]
fn a_record_that_points_outside_the_pool_is_corruption() {
    let _probe = Star::new(1);
    if ring_files().is_none() {
        rucx_testkit::skip!("a mapped memfd cannot be reopened", "run as root");
    }
    for (offset, len) in [(POOL_BYTES - 7, 8), (u32::MAX as usize, 0), (0, MAX_MESSAGE + 1)] {
        rucx_testkit::spawn((len as u64) << 32 | offset as u64, |_, place| {
            let (star, ring) = (Star::new(1), RingLayout::new(true).ring as u64);
            let record = Record { kind: Kind::Pooled, id: 0, header: 0, len: 8 };
            let (file, pooled_descriptor) = (ring_files().unwrap().remove(0), record.descriptor(0));
            for (at, word) in [(ring + 16, place), (ring, pooled_descriptor)] {
                std::os::unix::fs::FileExt::write_all_at(&file, &word.to_ne_bytes(), at).unwrap();
            }
            rucx_testkit::until("the receiver has failed", || {
                star.interface.worker().progress();
                star.errors.borrow().iter().any(|error| error.cause().contains("corrupt"))
            });
            assert!(star.headers.borrow().is_empty());
        })
        .join();
    }
}

#[test]
fn a_corrupt_ring_fails_only_its_own_connection() {
    let _probe = Star::new(1);
    if ring_files().is_none() {
        rucx_testkit::skip!("a mapped memfd cannot be reopened", "run as root");
    }
    alone!({
        let mut star = Star::new(1);
        let tested = ring_files().unwrap().remove(0);
        star.endpoints.push(star.interface.connect(star.interface.address()).unwrap());
        star.round_trip(1, 8);
        std::os::unix::fs::FileExt::write_all_at(&tested, &[0x5a; 40 << 10], 0).unwrap();
        // Garbage rings no doorbell, so this polls instead of sleeping.
        rucx_testkit::until("both ends have failed", || {
            star.interface.worker().progress();
            star.errors.borrow().len() == 2
        });
        let errors = star.errors.take();
        assert!(errors.iter().any(|error| error.status() == Status::IoError && error.cause().contains("corrupt")), "{errors:?}");
        assert!(star.endpoints[0].am_short(0, 0, &[]).is_err_and(|error| !error.is_no_resource()));
        star.round_trip(1, 8);
    });
}
