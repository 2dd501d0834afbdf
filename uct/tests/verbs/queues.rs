//! Send queues, credits and the shared queues of `rc`, at their limits.

use rucx_testkit::{patience, require_rdma};
use rucx_uct::{ConnectOptions, Status};

use crate::side::{RECORDED, contents, drive, fill, pair};

#[test]
fn a_send_queue_is_as_deep_as_was_asked() {
    let [here, there] = pair("rc", require_rdma!());
    let target = there.region(vec![0; 8]);
    let key = target.key();
    for depth in [1, 5, 1000] {
        let endpoint =
            here.connect_with(there.interface.address(), &ConnectOptions::new().queue_depth(depth));
        let put = |count: u64| endpoint.put_short(&count.to_ne_bytes(), &key, 0);
        assert_eq!(fill(put), depth as usize);
        here.worker.retry(patience(), || put(depth.into())).unwrap();
        endpoint.flush(patience()).unwrap();
        assert_eq!(contents(&target), u64::from(depth).to_ne_bytes());
    }
    for depth in [0, u32::MAX] {
        let options = ConnectOptions::new().queue_depth(depth);
        let connected = here.interface.connect_with(there.interface.address(), &options);
        let error = connected.and_then(|endpoint| endpoint.wait_connected(patience())).unwrap_err();
        assert!(
            error.status() == Status::InvalidParam && error.cause().contains("queue depth"),
            "{error:?}"
        );
    }
}

#[test]
fn a_peer_that_makes_no_progress_holds_up_messages_but_not_puts() {
    let [here, there] = pair("rc", require_rdma!());
    let endpoint = here.connect(there.interface.address());
    let credits = fill(|header| endpoint.am_short(RECORDED, header, &[]));
    endpoint.flush(patience()).unwrap();
    assert!(endpoint.am_short(RECORDED, 0, &[]).unwrap_err().is_no_resource());

    let target = there.region(vec![0; 1]);
    endpoint.put_short(&[9], &target.key(), 0).unwrap();
    endpoint.flush(patience()).unwrap();
    assert_eq!(contents(&target), [9]);

    there.worker.wait_until(patience(), || there.messages() == credits).unwrap();
    here.worker.retry(patience(), || endpoint.am_short(RECORDED, 0, &[])).unwrap();
}

#[test]
fn more_credits_than_receive_buffers_lose_nothing() {
    const PEERS: u64 = 8;
    let [here, there] = pair("rc", require_rdma!());
    let endpoints = (0..PEERS).map(|_| here.connect(there.interface.address())).collect::<Vec<_>>();
    let send = |(peer, endpoint): (u64, &rucx_uct::Endpoint)| {
        fill(|count| endpoint.am_short(RECORDED, count * PEERS + peer, &[]))
    };
    let total: usize = (0..).zip(&endpoints).map(send).sum();
    drive(&[&here, &there], "every message", || there.messages() == total);
    for peer in 0..PEERS {
        let seen = there.seen.borrow();
        let counts = seen
            .headers
            .iter()
            .filter(|&header| header % PEERS == peer)
            .map(|header| header / PEERS);
        assert!(counts.eq(0..total as u64 / PEERS));
    }
}

/// Each flushed request takes an entry of the completion queue, signalled or not.
#[test]
fn deep_queues_that_fail_together_do_not_overrun_the_completion_queue() {
    let [here, there] = pair("rc", require_rdma!());
    let options = ConnectOptions::new().queue_depth(8192);
    let [first, second, third, survivor] =
        [(); 4].map(|()| here.connect_with(there.interface.address(), &options));
    let (target, revoked) = (there.region(vec![0; 1]), there.region(vec![0; 1]));
    let stale_key = revoked.key();
    revoked.revoke().unwrap();

    let counts = [&first, &second, &third]
        .map(|it| it.batch(|| fill(|_| it.put_short(&[1], &stale_key, 0))).unwrap());
    assert!(counts[0] == 8192 && (1..8192).contains(&counts[1]) && counts[2] == 0, "{counts:?}");
    for _ in 0..2 {
        assert!(here.next_disconnection().0.status() != Status::LinkFailure);
    }
    here.worker.retry(patience(), || survivor.put_short(&[2], &target.key(), 0)).unwrap();
    survivor.flush(patience()).unwrap();
    assert_eq!(contents(&target), [2]);
}
