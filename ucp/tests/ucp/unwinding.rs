//! The user's code panics while the worker has a buffer, which must then be given up or leaked.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::rc::Rc;

use rucx_testkit::patience;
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
