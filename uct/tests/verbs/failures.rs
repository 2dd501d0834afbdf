//! Peers that go away, cables that are cut, and queue pairs that fail.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rucx_testkit::{patience, pattern, require_rdma, skip, spawn, until};
use rucx_uct::{Address, Config, InterfaceOptions, RemoteKey, Status};

use crate::TRANSPORTS;
use crate::side::{RECORDED, Side, contents, drive, fill, pair, queue_pairs};

const FAILURE_TIMEOUT: Duration = Duration::from_secs(2);
/// Long enough for an emulated machine, and shorter than the default failure timeout.
const NOTICED_WITHIN: Duration = Duration::from_secs(15);

pub(crate) fn short_timeouts(transport: &str, port: &str) -> Side {
    let config = Config::default()
        .with("FAILURE_TIMEOUT", format!("{}s", FAILURE_TIMEOUT.as_secs()))
        .unwrap();
    Side::open(config, InterfaceOptions::new(transport).device(port)).unwrap()
}

/// The guest's cable, unplugged until this is dropped.
pub(crate) struct Unplugged;

impl Unplugged {
    pub(crate) fn new() -> Self {
        Self::ip("link set veth1 down");
        Self
    }

    fn ip(arguments: &str) {
        assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
    }
}

impl Drop for Unplugged {
    fn drop(&mut self) {
        Self::ip("link set veth1 up");
        // The link has lost its fixed neighbour, and a verbs connection waits only a second for ARP.
        Self::ip("neighbour replace 10.78.0.1 lladdr 02:00:00:00:00:01 dev veth1 nud permanent");
        until("both ports to come back", || {
            ["rxe0", "rxe1"].iter().all(|device| {
                let read = |file| {
                    std::fs::read_to_string(format!(
                        "/sys/class/infiniband/{device}/ports/1/{file}"
                    ))
                };
                read("state").is_ok_and(|state| state.contains("ACTIVE"))
                    && read("gids/1").is_ok_and(|gid| gid.contains("ffff"))
            })
        });
    }
}

macro_rules! require_cable {
    () => {{
        let ports = require_rdma!();
        if std::env::var_os("SOFTROCE_GUEST").is_none() {
            skip!(
                rucx_testkit::rdma::NO_DEVICE.to_owned() + " whose cable a test may cut",
                "`cargo xtask vm` has one"
            );
        }
        ports
    }};
}
pub(crate) use require_cable;

#[derive(Clone, Copy, PartialEq)]
enum Departure {
    Exit,
    Kill,
    CutCable,
}

/// The peer sends three messages and then makes no more progress, so that what we send piles up.
fn peer_goes_away(transport: &str, ports: [&str; 2], departure: Departure) {
    let here = short_timeouts(transport, ports[0]);
    let arguments =
        (transport.to_owned(), ports[1].to_owned(), here.interface.address().to_bytes());
    let mut peer =
        spawn(arguments, |mut parent, (transport, port, address): (String, String, Vec<u8>)| {
            let side = short_timeouts(&transport, &port);
            let region = side.region(vec![0; 16 << 20]);
            let endpoint = side.connect(&Address::from_bytes(&address).unwrap());
            (0..3).for_each(|header| {
                side.worker.retry(patience(), || endpoint.am_short(RECORDED, header, &[])).unwrap()
            });
            endpoint.flush(patience()).unwrap();
            parent.send(&region.key().to_bytes());
            parent.recv::<()>();
            std::process::exit(0);
        });
    let accepted = std::rc::Rc::new(std::cell::OnceCell::new());
    let slot = accepted.clone();
    here.interface.on_accept(move |endpoint| slot.set(endpoint.clone()).unwrap());
    // Only rc receives with no progress, and so has the messages still waiting when the peer goes.
    let key: Vec<u8> = peer.recv_while(|| {
        _ = accepted.get().is_none_or(|_| transport != "rc") && here.worker.progress() > 0
    });
    here.worker.wait_until(patience(), || accepted.get().is_some()).unwrap();
    let (endpoint, key) = (accepted.get().unwrap(), RemoteKey::from_bytes(&key).unwrap());

    let _unplugged = (departure == Departure::CutCable).then(Unplugged::new);
    match departure {
        Departure::Exit => {
            peer.send(&());
            peer.join();
        }
        Departure::Kill => peer.kill(),
        Departure::CutCable => {}
    }
    let started = Instant::now();
    let local = here.region(vec![0; 1 << 20]);
    let transfers = endpoint.reaches(&key).then(|| {
        [
            endpoint.put_zcopy(local.clone(), &key, 0).unwrap(),
            endpoint.get_zcopy(local.clone(), &key, 0).unwrap(),
        ]
    });
    assert!(fill(|header| endpoint.am_short(RECORDED, header, &[])) > 0);
    let flush = endpoint.start_flush().unwrap();

    let (error, messages_before) = here.next_disconnection();
    assert!(error.status().is_peer_failure(), "{error:?}");
    assert!(started.elapsed() < NOTICED_WITHIN);
    assert_eq!(messages_before, 3);
    assert!(flush.is_done() && flush.wait(patience()).unwrap_err().status().is_peer_failure());
    for transfer in transfers.into_iter().flatten() {
        assert!(
            transfer.is_done() && transfer.wait(patience()).unwrap_err().status().is_peer_failure()
        );
    }
    assert!(endpoint.am_short(RECORDED, 0, &[]).unwrap_err().status().is_peer_failure());
    local.revoke().unwrap();
    endpoint.clone().close();
    here.worker.progress();
    assert!(here.seen.borrow().disconnections.is_empty());
}

#[test]
fn a_peer_that_exits_fails_all_that_is_pending() {
    let ports = require_rdma!();
    TRANSPORTS.iter().for_each(|transport| peer_goes_away(transport, ports, Departure::Exit));
}

#[test]
fn a_peer_that_is_killed_fails_all_that_is_pending() {
    let ports = require_rdma!();
    TRANSPORTS.iter().for_each(|transport| peer_goes_away(transport, ports, Departure::Kill));
}

#[test]
fn a_cut_cable_fails_all_that_is_pending() {
    let ports = require_cable!();
    TRANSPORTS.iter().for_each(|transport| peer_goes_away(transport, ports, Departure::CutCable));
}

/// The control connection runs over loopback here, so only the port's event can tell.
#[test]
fn a_port_that_goes_down_fails_idle_connections_and_serves_again_later() {
    let ports = require_cable!();
    let [here, there] = ports.map(|port| short_timeouts("rc", port));
    let _idle = here.connect(there.interface.address());

    let unplugged = Unplugged::new();
    assert!(here.next_disconnection().0.status().is_peer_failure());
    let refusal = here
        .interface
        .connect(there.interface.address())
        .and_then(|it| it.wait_connected(patience()))
        .unwrap_err();
    assert!(
        refusal.status() == Status::Unreachable && refusal.cause().contains("cable"),
        "{refusal:?}"
    );
    assert!(here.interface.domain().resources().is_empty());
    drop(unplugged);

    let endpoint = here.connect(there.interface.address());
    endpoint.am_short(RECORDED, 5, &[]).unwrap();
    drive(&[&here, &there], "the message", || there.messages() == 1);
}

#[test]
fn a_failed_queue_pair_fails_only_its_endpoint_and_completes_everything() {
    let [here, there] = pair("rc", require_rdma!());
    let [doomed, healthy] = [(); 2].map(|()| here.connect(there.interface.address()));
    let (source, target) = (here.region(pattern::bytes(1, 4096)), there.region(vec![0; 4096]));
    let revoked = there.region(vec![0; 4096]);
    let stale_key = revoked.key();
    let handed_back = revoked.revoke().unwrap();

    let put = |key: &RemoteKey| doomed.put_zcopy(source.clone(), key, 0).unwrap();
    let [before, refused, after] =
        doomed.batch(|| [put(&target.key()), put(&stale_key), put(&target.key())]).unwrap();
    before.wait(patience()).unwrap();
    for request in [refused, after] {
        assert_eq!(request.wait(patience()).unwrap_err().status(), Status::InvalidAddr);
    }
    assert_eq!(here.next_disconnection().0.status(), Status::InvalidAddr);
    assert!(there.next_disconnection().0.status().is_peer_failure());
    assert_eq!(*handed_back, [0; 4096]);

    pattern::check(
        &healthy.get_bcopy(vec![0u8; 4096], &target.key(), 0).unwrap().wait(patience()).unwrap(),
        1,
    );
    healthy.am_short(RECORDED, 0, &[]).unwrap();
    drive(&[&here, &there], "the message", || there.messages() == 1);
}

#[test]
fn a_cancelled_get_writes_no_more() {
    let [here, there] = pair("rc", require_rdma!());
    let endpoint = here.connect(there.interface.address());
    let (source, destination) = (there.region(vec![1; 32 << 20]), here.region(vec![0; 32 << 20]));
    let cancelled = endpoint.get_zcopy(destination.clone(), &source.key(), 0).unwrap().cancel();
    destination.write(0, &vec![2; 32 << 20]).unwrap();
    if let Err(failed) = cancelled {
        assert_eq!(failed.status(), Status::Canceled);
        assert!(here.next_disconnection().0.cause().contains("cancelled"));
        assert!(there.next_disconnection().0.status().is_peer_failure());
    }
    assert!(contents(&destination) == vec![2; 32 << 20]);
}

#[test]
fn a_cancelled_put_does_not_take_a_completed_message_with_it() {
    let [here, there] = pair("rc", require_rdma!());
    let endpoint = here.connect(there.interface.address());
    let (source, destination) = (here.region(vec![1; 2 << 20]), there.region(vec![0; 2 << 20]));
    let put = endpoint.put_zcopy(source.slice(0, 2 << 20).unwrap(), &destination.key(), 0).unwrap();
    endpoint.am_short(RECORDED, 7, &[]).unwrap();
    let _ = put.cancel();
    drive(&[&there], "the message", || there.messages() == 1);
}

#[test]
fn closed_connections_give_their_queue_pairs_back() {
    let [here, there] = pair("rc", require_rdma!());
    if std::env::var_os("SOFTROCE_GUEST").is_none() {
        skip!(
            rucx_testkit::rdma::NO_DEVICE.to_owned() + " that no other test is using",
            "`cargo xtask vm` has one"
        );
    }
    let others = queue_pairs("RC");
    let new_queue_pairs = || queue_pairs("RC").difference(&others).count();
    for round in 0..20 {
        let endpoint = here.connect(there.interface.address());
        if round == 0 {
            assert_eq!(new_queue_pairs(), 2);
        }
        endpoint.am_short(RECORDED, round, &[]).unwrap();
        endpoint.flush(patience()).unwrap();
        endpoint.close();
        let (error, messages) = there.next_disconnection();
        assert_eq!((error.status(), messages as u64), (Status::NotConnected, round + 1));
    }
    drive(&[&here, &there], "the queue pairs to go", || new_queue_pairs() == 0);
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_that_drops_everything_leaves_its_parent_connected() {
    let ports = require_rdma!().map(str::to_owned);
    let child = spawn(ports, |_, ports: [String; 2]| {
        let [here, there] = pair("rc", [&ports[0], &ports[1]]);
        let (endpoint, target) =
            (here.connect(there.interface.address()), there.region(vec![0; 1]));
        endpoint.am_short(RECORDED, 0, &[]).unwrap();
        endpoint.flush(patience()).unwrap();
        drive(&[&here, &there], "the first message", || there.messages() == 1);

        // SAFETY: the async threads are idle, so they hold no lock that the child needs.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            drop((endpoint, target, here, there));
            std::process::exit(0);
        };
        assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));

        endpoint.put_short(&[1], &target.key(), 0).unwrap();
        endpoint.am_short(RECORDED, 1, &[]).unwrap();
        drive(&[&here, &there], "the second message", || there.messages() == 2);
        assert_eq!(contents(&target), [1]);
    });
    child.join_long();
}
