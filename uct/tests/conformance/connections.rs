//! Making and closing connections between processes.

use std::time::Duration;

use rucx_testkit::{Usage, pattern, rdma, until};
use rucx_uct::*;

use crate::harness::{Case, Far, Form, Pair, Side, assert_fails};

crate::group!(connections:
    a_peer_that_makes_no_progress_accepts_and_gets_the_private_data,
    a_worker_that_is_dropped_before_it_has_seen_a_connection_ends_it,
    endpoints_connect_to_each_other,
    two_dials_with_one_key_make_one_connection,
    an_interface_can_connect_to_itself,
    poll_mode_needs_no_thread,
    an_address_with_the_wrong_token_is_refused,
    dialling_a_stopped_or_dead_peer_fails,
    close_delivers_what_was_sent_and_then_says_goodbye,
    many_connections_to_one_interface_stay_apart,
    closing_gives_every_resource_back,
);

pub(crate) fn a_peer_that_makes_no_progress_accepts_and_gets_the_private_data(case: Case<'_>) {
    let (mut near, mut far) = (Side::open(case, 0), Far::start(case));
    far.child.call((), |far: &mut Side, ()| far.paused = true);
    let limit = near.attributes.max_private_data;
    let too_much = ConnectOptions::new().private_data(vec![0; limit + 1]);
    assert_fails(near.try_connect(&far.address, &too_much), Status::InvalidParam);

    near.connect(&far.address, &ConnectOptions::new().private_data(pattern::bytes(9, limit)));
    near.send(Form::Short, 1, 8);
    far.call(&mut near, (limit, far.address.worker_id()), |far, (limit, worker)| {
        let endpoint = far.accept();
        assert_eq!(far.core.peer(endpoint).unwrap().private_data, pattern::bytes(9, limit));
        assert_eq!(far.core.id(), worker);
        far.expect(1, 8);
        far.send(Form::Short, 2, 8);
    });
    near.expect(2, 8);
}

pub(crate) fn a_worker_that_is_dropped_before_it_has_seen_a_connection_ends_it(case: Case<'_>) {
    let (mut near, unaware) = (Side::open(case, 0), Side::open(case, 1));
    // It outlives the worker, and must not keep its connections.
    let _signaller = unaware.core.signaller();
    near.connect(unaware.core.address(unaware.interface).unwrap(), &ConnectOptions::new());
    let Side { core, context: _context, .. } = unaware;
    drop(core);
    let error = near.disconnection();
    assert!(error.status() == Status::NotConnected || error.status().is_peer_failure(), "{error}");
}

/// Both sides send and receive one message, and neither has been handed another connection.
fn greet(side: &mut Side) {
    side.send(Form::Short, 3, 8);
    side.expect(3, 8);
    assert!(side.log.accepted.iter().all(|&accepted| accepted == side.endpoint()));
    side.log.accepted.clear();
}

pub(crate) fn endpoints_connect_to_each_other(case: Case<'_>) {
    fn create(side: &mut Side, (): ()) -> Vec<u8> {
        side.endpoint = Some(side.core.create_endpoint(side.interface).unwrap());
        assert_fails(side.try_send(Form::Short, 0, 0), Status::NotConnected);
        side.core.endpoint_address(side.endpoint()).unwrap().to_bytes()
    }
    fn connect(side: &mut Side, address: Vec<u8>) {
        let address = EndpointAddress::from_bytes(&address).unwrap();
        side.core.connect_to_endpoint(side.endpoint(), &address, &ConnectOptions::new()).unwrap();
    }
    let mut pair = Pair::new(case);
    for round in 0..rdma::rounds(20, 4) {
        let (near_address, far_address) = (create(&mut pair.near, ()), pair.far((), create));
        if round % 2 == 0 {
            pair.both(near_address, connect, |near| connect(near, far_address));
        } else {
            connect(&mut pair.near, far_address);
            pair.near.retry(|core, endpoint| core.check_connected(endpoint)).unwrap();
            pair.far(near_address, connect);
        }
        pair.both((), |far, ()| greet(far), greet);
    }
}

pub(crate) fn two_dials_with_one_key_make_one_connection(case: Case<'_>) {
    fn dial(side: &mut Side, (address, key): (Vec<u8>, u64)) {
        side.connect(
            &Address::from_bytes(&address).unwrap(),
            &ConnectOptions::new().pairing_key(key.into()),
        );
        greet(side);
    }
    let mut pair = Pair::new(case);
    let far_address = pair.far((), |far, ()| far.address().to_bytes());
    for key in 0..rdma::rounds(30, 5) {
        pair.both((pair.near.address().to_bytes(), key), dial, |near| {
            dial(near, (far_address.clone(), key))
        });
    }
}

pub(crate) fn an_interface_can_connect_to_itself(case: Case<'_>) {
    let mut side = Side::open(case, 0);
    let dialled = side.connect(&side.address(), &ConnectOptions::new());
    side.send(Form::Short, 1, 8);
    assert_ne!(side.accept(), dialled);
    side.expect(1, 8);
    side.send(Form::Short, 2, 8);
    side.endpoint = Some(dialled);
    side.expect(2, 8);
}

pub(crate) fn poll_mode_needs_no_thread(case: Case<'_>) {
    let (mut near, mut far) = Pair::apart(Case::new(&case.with("ASYNC=poll")));
    near.send(Form::Short, 1, 8);
    far.call(&mut near, (), |far, ()| {
        far.expect(1, 8);
        assert_eq!(Usage::now().threads, 1);
    });
    far.child.kill();
    assert!(near.disconnection().status().is_peer_failure());
}

pub(crate) fn an_address_with_the_wrong_token_is_refused(case: Case<'_>) {
    let (mut near, mut far) = (Side::open(case, 0), Far::start(case));
    let mut bytes = far.address.to_bytes();
    *bytes.last_mut().unwrap() ^= 1;
    let refused = near.try_connect(&Address::from_bytes(&bytes).unwrap(), &ConnectOptions::new());
    assert!(!refused.unwrap_err().cause().is_empty());
    far.join(&mut near);
    far.call(&mut near, (), |far, ()| {
        assert!(far.log.accepted.is_empty() && far.log.disconnected.is_empty())
    });
}

pub(crate) fn dialling_a_stopped_or_dead_peer_fails(case: Case<'_>) {
    let (mut near, mut far) = (Side::open(case, 0), Far::start(case));
    far.child.stop();
    let briefly = ConnectOptions::new().timeout(Duration::from_millis(200));
    let error = near.try_connect(&far.address, &briefly).unwrap_err();
    assert!(matches!(error.status(), Status::TimedOut | Status::Unreachable), "{error}");
    far.child.kill();
    assert_fails(near.try_connect(&far.address, &ConnectOptions::new()), Status::Unreachable);
    assert_fails(near.try_send(Form::Short, 0, 0), Status::Unreachable);
}

pub(crate) fn close_delivers_what_was_sent_and_then_says_goodbye(case: Case<'_>) {
    let mut pair = Pair::new(case);
    // A message that the closing side never reads must not turn the goodbye into a reset.
    pair.near.send(Form::Short, 0, 8);
    pair.far((), |far, ()| {
        (0..300).for_each(|seed| far.send(Form::Bcopy, seed, 100));
        far.flush().unwrap();
        far.core.close(far.endpoint());
        far.log.messages.clear();
        assert_fails(far.try_send(Form::Short, 0, 0), Status::NotConnected);
    });
    assert_fails(Err::<(), _>(pair.near.disconnection()), Status::NotConnected);
    assert_eq!(pair.near.log.messages.len(), 300);
    (0..300).for_each(|seed| pair.near.expect(seed, 100));
    assert_fails(pair.near.try_send(Form::Short, 0, 0), Status::NotConnected);
    pair.near.core.close(pair.near.endpoint());
    pair.reconnect();
    pair.assert_usable();
}

pub(crate) fn many_connections_to_one_interface_stay_apart(case: Case<'_>) {
    const EACH: u64 = 30;
    let mut hub = Side::open(case, 0);
    let mut peers: Vec<_> = (0..3).map(|_| Far::start(case)).collect();
    let connections = rdma::rounds(24_u64, 3);
    for (number, peer) in (0..).zip(&mut peers) {
        let names: Vec<u64> = (number * connections..(number + 1) * connections).collect();
        peer.child.start_call((hub.address().to_bytes(), names), |far: &mut Side, (hub, names)| {
            let hub = Address::from_bytes(&hub).unwrap();
            let named = |name: &u64| ConnectOptions::new().private_data(name.to_le_bytes());
            let endpoints: Vec<_> =
                names.iter().map(|name| far.connect(&hub, &named(name))).collect();
            for turn in 0..EACH {
                for (name, &endpoint) in names.iter().zip(&endpoints) {
                    far.endpoint = Some(endpoint);
                    far.send(Form::Bcopy, name * EACH + turn, 100);
                }
            }
        });
    }
    let mut turns = vec![0; 3 * connections as usize];
    for _ in 0..3 * connections * EACH {
        let message = hub.receive();
        let name = &hub.core.peer(message.envelope.endpoint).unwrap().private_data;
        let name = u64::from_le_bytes(name[..].try_into().unwrap());
        assert_eq!(message.envelope.header, name * EACH + turns[name as usize]);
        pattern::check(&message.payload, message.envelope.header);
        turns[name as usize] += 1;
    }
    peers.iter_mut().for_each(|peer| peer.finish(&mut hub));
}

pub(crate) fn closing_gives_every_resource_back(case: Case<'_>) {
    fn usage(_: &mut Side, (): ()) -> (usize, usize, usize) {
        let Usage { descriptors, threads, shared_mappings } = Usage::now();
        (descriptors, threads, shared_mappings)
    }
    let mut pair = Pair::new(case);
    let churn = |pair: &mut Pair| {
        pair.assert_usable();
        pair.near.core.close(pair.near.endpoint());
        pair.far((), |far, ()| {
            far.disconnection();
            far.core.close(far.endpoint());
        });
        pair.reconnect();
    };
    churn(&mut pair);
    let level = pair.far((), usage);
    (0..rdma::rounds(100, 10)).for_each(|_| churn(&mut pair));
    until("descriptors, threads and mappings to return to their level", || {
        let now = pair.far((), usage);
        now.0 <= level.0 && now.1 <= level.1 && now.2 <= level.2
    });
}
