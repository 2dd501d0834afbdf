//! The user's code panics while the worker has a buffer, which must then be given up or leaked.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rucx_testkit::patience;
use rucx_ucp::device::Event;
use rucx_ucp::*;

use crate::harness::*;

struct NoDeadline;

impl From<NoDeadline> for Deadline {
    fn from(_: NoDeadline) -> Self {
        panic!("the conversion fails")
    }
}

/// Packs eight bytes, and runs a function whenever it does.
struct Meddler(fn());

impl Packer for Meddler {
    fn packed_len(&self) -> usize {
        8
    }

    fn pack(&mut self, _: usize, fragment: &mut [u8]) -> Result<usize> {
        (self.0)();
        Ok(fragment.len())
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_deadline_that_panics_leaves_no_receive_behind() {
    let (pair, mut borrowed) = (Pair::connected("self"), [0_u8; 8]);
    let blocking = || pair.b.recv(7, &mut borrowed).wait(NoDeadline);
    assert!(catch_unwind(AssertUnwindSafe(blocking)).is_err());
    let request = pair.b.recv(7, vec![0_u8; 8]).start();
    assert!(catch_unwind(AssertUnwindSafe(|| request.wait(NoDeadline))).is_err());

    pair.ok(pair.to_b.send(7, &[9_u8; 8]).start());
    assert_eq!((pair.get(pair.b.probe(7)).len, borrowed), (8, [0; 8]));
}

#[test]
fn a_panic_whose_payload_panics_fails_only_its_message() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("the payload fails too")
        }
    }

    let pair = Pair::connected("self");
    let send = pair.to_b.send(1, Packed::new(Meddler(|| panic_any(Bomb))));
    assert_eq!(status(send.wait(patience())), Status::InvalidParam);
    pair.to_b.flush().wait(patience()).unwrap();
}

#[test]
fn a_request_that_ends_within_a_packer_keeps_its_buffer() {
    type Pending = Request<(), Rc<[u8]>>;
    thread_local!(static PENDING: Cell<Option<Pending>> = const { Cell::new(None) });

    let pair = Pair::connected("self");
    let endings: [fn(); 2] =
        [|| drop(PENDING.take()), || drop(PENDING.take().map(|it| it.wait(patience())))];
    for ending in endings {
        let buffer: Rc<[u8]> = vec![1; 8].into();
        PENDING.set(Some(pair.to_b.send_sync(2, buffer.clone()).start()));
        let send = pair.to_b.send(1, Packed::new(Meddler(ending)));
        assert_eq!(status(send.wait(patience())), Status::InvalidParam);
        assert_eq!(Rc::strong_count(&buffer), 2);
    }
}

/// Panics once it has said "not yet" so often, and also in its drop if the flag is set.
#[derive(Debug)]
struct FailingEvent(AtomicU32, bool);

impl Event for FailingEvent {
    fn is_done(&self) -> Result<bool> {
        assert_ne!(self.0.fetch_sub(1, Relaxed), 0, "the event fails");
        Ok(false)
    }
}

impl Drop for FailingEvent {
    fn drop(&mut self) {
        assert!(!self.1, "the event fails again");
    }
}

#[test]
fn an_event_that_panics_fails_only_its_operation() {
    let pair = Pair::connected("self");
    for polls in [0, 50] {
        // The worker has the last reference only to an event that outlasts the post.
        let event = || Arc::new(FailingEvent(polls.into(), polls > 0));
        let send = pair.to_b.send(1, vec![1_u8; 8]).after(event()).start();
        assert_eq!(status(send.wait(patience()).0), Status::InvalidParam);
        let receive = pair.b.recv(1, vec![0_u8; 8]).after(event()).start();
        assert_eq!(status(receive.wait(patience()).0), Status::InvalidParam);
    }
    pair.ok(pair.to_b.send(1, &[2_u8; 3]).start());
    assert_eq!(pair.get(pair.b.probe(1)).len, 3);
}

#[test]
fn a_handler_that_panics_loses_no_message_of_the_receive_that_was_waiting() {
    let waits: [fn(&Worker) -> Result<()>; 3] = [
        |worker| worker.recv(7, [0_u8; 8].to_vec()).wait(patience()).map(drop),
        |worker| worker.recv(7, [0_u8; 8].to_vec()).start().wait(patience()).0.map(drop),
        |worker| {
            worker.scope(patience(), |it| {
                drop(worker.recv(7, vec![0_u8; 8]).start_in(it));
                Ok(())
            })
        },
    ];
    for wait in waits {
        let pair = Pair::connected("shm");
        let worker = pair.b.clone();
        pair.b.set_handler(1, move |_| {
            // This completes the receive, whose message is next in the ring.
            worker.progress();
            panic!("the handler fails")
        });
        pair.to_b.send_message(1, b"", b"").wait(patience()).unwrap();
        pair.to_b.send(7, &[9_u8; 8]).wait(patience()).unwrap();
        let mut received = [0_u8; 8];
        assert!(catch_unwind(AssertUnwindSafe(|| wait(&pair.b))).is_err());
        pair.b.recv(7, &mut received).wait(Duration::ZERO).unwrap();
        assert_eq!(received, [9; 8]);
        pair.b.remove_handler(1);
    }
}
