//! What only shm has: hints, bulk rings that are given back, and rings that a peer can corrupt.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rucx_testkit::{patience, pattern};
use rucx_ucs::{Error, Status};

use super::layout::MAX_MESSAGE;
use crate::{Context, Endpoint, Interface};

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
        let connect = |_| {
            let endpoint = interface.connect(interface.address()).unwrap();
            endpoint.wait_connected(patience()).unwrap();
            endpoint
        };
        Self { endpoints: (0..count).map(connect).collect(), interface, headers, errors }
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

fn resident_shared_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssShmem:")).unwrap();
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

#[test]
fn idle_bulk_rings_are_given_back_and_work_again() {
    alone!({
        let star = Star::new(32);
        (0..32).for_each(|index| (0..4).for_each(|_| star.round_trip(index, MAX_MESSAGE)));
        for _ in 0..3 {
            star.idle();
            std::thread::sleep(Duration::from_millis(110));
        }
        // Both ends are mapped here, so every page counts twice.
        let (resident, eight_rings) = (resident_shared_bytes() / 2, 8 * 4 * MAX_MESSAGE);
        assert!(
            (eight_rings / 2..2 * eight_rings).contains(&resident),
            "{resident} bytes are resident"
        );
        (0..32).for_each(|index| star.round_trip(index, MAX_MESSAGE));
    });
}

#[test]
fn a_corrupt_ring_fails_only_its_own_connection() {
    let _probe = Star::new(1);
    if ring_files().is_none() {
        rucx_testkit::skip!("a mapped memfd cannot be reopened", "run as root");
    }
    alone!({
        let mut star = Star::new(1);
        let victim = ring_files().unwrap().remove(0);
        star.endpoints.push(star.interface.connect(star.interface.address()).unwrap());
        star.round_trip(1, 8);
        std::os::unix::fs::FileExt::write_all_at(&victim, &[0x5a; 40 << 10], 0).unwrap();
        // Nothing rings for garbage, so this polls instead of sleeping.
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
