//! `rc` on a cable that loses and delays packets.

use rucx_testkit::{patience, pattern, require_rdma, skip};
use rucx_uct::{AtomicOp, Status, Width};

use crate::datagrams::Impaired;
use crate::failures::require_cable;
use crate::side::{RECORDED, contents, drive, pair};

#[test]
fn every_operation_takes_effect_once_under_loss() {
    const ROUNDS: u64 = 70;
    let [here, there] = pair("rc", require_cable!());
    let endpoint = here.connect(there.interface.address());
    let (source, data, counter) = (
        here.region(pattern::bytes(1, 5000)),
        there.region(vec![0; 5000]),
        there.region(vec![0; 8]),
    );
    let cable = Impaired::new("loss 3%");
    for round in 0..ROUNDS {
        endpoint.put_unsignalled(&source, &data.key(), 0).unwrap();
        endpoint.atomic_post(AtomicOp::Add(1), Width::U64, &counter.key(), 0).unwrap();
        drive(&[&here, &there], "a credit", || endpoint.am_short(RECORDED, round, &[]).is_ok());
    }
    endpoint.flush(patience()).unwrap();
    drive(&[&there], "every message", || there.messages() >= ROUNDS as usize);
    assert!(cable.dropped_packets() > 0);
    assert!(there.seen.borrow().headers.iter().copied().eq(0..ROUNDS));
    assert_eq!(contents(&counter), ROUNDS.to_ne_bytes());
    pattern::check(&contents(&data), 1);
}

/// The goodbye goes over loopback, and so overtakes the adapter's acknowledgement.
#[test]
fn a_peer_that_closes_confirms_what_it_received_and_no_more() {
    let [here, there] = pair("rc", require_cable!());
    let endpoint = here.connect(there.interface.address());
    let cable = Impaired::new("delay 2s");
    endpoint.am_short(RECORDED, 0, &[]).unwrap();
    let received = endpoint.start_flush().unwrap();
    there.worker.wait_until(patience(), || there.messages() == 1).unwrap();
    cable.change("delay 2s loss 100%");
    endpoint.am_short(RECORDED, 1, &[]).unwrap();
    let too_late = endpoint.start_flush().unwrap();
    drop(there);
    received.wait(patience()).unwrap();
    assert_eq!(too_late.wait(patience()).unwrap_err().status(), Status::NotConnected);
}
