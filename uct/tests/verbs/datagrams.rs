//! `ud` on a cable that really loses, repeats and reorders packets.

use std::cell::Cell;
use std::process::Command;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rucx_testkit::{patience, pattern, require_rdma, skip, spawn, until};
use rucx_uct::{Address, Status};

use crate::failures::{Unplugged, require_cable, short_timeouts};
use crate::side::{RECORDED, Side, drive, pair, queue_pairs};

/// Impairs both directions of the guest's cable, until it is dropped.
pub(crate) struct Impaired;

impl Impaired {
    pub(crate) fn new(netem: &str) -> Self {
        let cable = Self;
        cable.change(netem);
        cable
    }

    pub(crate) fn change(&self, netem: &str) {
        Self::on_both_ends("qdisc replace", &format!("root netem {netem}"));
    }

    pub(crate) fn dropped_packets(&self) -> u64 {
        let statistics = Self::on_both_ends("-s qdisc show", "");
        let counts = statistics.split("dropped ").skip(1).filter_map(|rest| rest.split(',').next());
        counts.map(|count| count.parse::<u64>().unwrap()).sum()
    }

    fn on_both_ends(action: &str, what: &str) -> String {
        let run = |device| {
            let arguments = format!("{action} dev {device} {what}");
            let output = Command::new("tc").args(arguments.split_whitespace()).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        ["veth0", "veth1"].map(run).concat()
    }
}

impl Drop for Impaired {
    fn drop(&mut self) {
        Self::on_both_ends("qdisc del", "root");
    }
}

#[test]
fn streams_between_sleeping_workers_survive_loss_duplication_and_reordering() {
    const COUNT: u64 = 600;
    fn stream(port: &str, meet: &mut dyn FnMut(Vec<u8>) -> Vec<u8>) -> Side {
        let side = Side::new("ud", port);
        let limit = side.interface.attributes().am.max_bcopy;
        let message = move |seed| pattern::bytes(seed, seed as usize * 977 % (limit + 1));
        let arrived = Rc::new(Cell::new(0));
        let count = arrived.clone();
        side.interface.set_handler(RECORDED, move |found| {
            assert_eq!(found.header(), count.get());
            assert!(found.to_vec().unwrap() == message(count.replace(count.get() + 1)));
        });
        let endpoint =
            side.connect(&Address::from_bytes(&meet(side.interface.address().to_bytes())).unwrap());
        for seed in 0..COUNT {
            side.worker
                .retry(patience(), || endpoint.am_bcopy(RECORDED, seed, &[(&message(seed)).into()]))
                .unwrap();
        }
        endpoint.flush(patience()).unwrap();
        side.worker.wait_until(patience(), || arrived.get() == COUNT).unwrap();
        // Neither polls from here on, so a last acknowledgement that was lost stays lost.
        meet(Vec::new());
        side
    }
    let [here, there] = require_cable!();
    let cable = Impaired::new("loss 10% duplicate 5% delay 1ms reorder 25%");
    let mut child = spawn(there.to_owned(), |mut parent, port| {
        drop(stream(&port, &mut |ours| parent.exchange(&ours)))
    });
    stream(here, &mut |ours| child.exchange(&ours));
    child.join();
    assert!(cable.dropped_packets() > COUNT / 10);
}

#[test]
fn a_worker_that_sleeps_still_retransmits() {
    let [here, there] = require_cable!();
    let side = Side::new("ud", here);
    let mut child = spawn(there.to_owned(), |mut parent, port| {
        let side = Side::new("ud", &port);
        parent.send(&side.interface.address().to_bytes());
        side.worker.wait_until(patience(), || side.messages() == 1).unwrap();
    });
    let endpoint = side.connect(&Address::from_bytes(&child.recv::<Vec<u8>>()).unwrap());
    // While the peer is stopped, not even the control connection wakes us.
    child.stop();
    let cable = Impaired::new("loss 100%");
    endpoint.am_short(RECORDED, 0, &[]).unwrap();
    let (start, signaller) = (Instant::now(), side.worker.signaller());
    let has_retried = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            until("four tries", || cable.dropped_packets() >= 4);
            has_retried.store(true, Ordering::SeqCst);
            signaller.signal();
        });
        side.worker.wait_until(patience(), || has_retried.load(Ordering::SeqCst)).unwrap();
    });
    // The timeout doubles up to half a second.
    let tries = cable.dropped_packets();
    assert!(tries < 25 + 2 * start.elapsed().as_secs(), "{tries} tries");
    drop(cable);
    child.resume();
    endpoint.flush(patience()).unwrap();
    child.join();
}

#[test]
fn a_fabric_that_drops_everything_between_live_workers_fails_the_connection() {
    let [here, there] = require_cable!().map(|port| short_timeouts("ud", port));
    let endpoint = here.connect(there.interface.address());
    let _cable = Impaired::new("loss 100%");
    endpoint.am_short(RECORDED, 0, &[]).unwrap();
    let ended = |side: &Side| !side.seen.borrow().disconnections.is_empty();
    drive(&[&here, &there], "both sides to notice", || ended(&here) && ended(&there));
    let (error, _) = here.next_disconnection();
    assert!(
        error.status() == Status::EndpointTimeout && error.cause().contains("fabric"),
        "{error}"
    );
    assert!(there.next_disconnection().0.status().is_peer_failure());
}

#[test]
fn a_short_outage_loses_nothing() {
    let [here, there] = pair("ud", require_cable!());
    let endpoint = here.connect(there.interface.address());
    let unplugged = Unplugged::new();
    for header in 0..40 {
        endpoint.am_short(RECORDED, header, &[]).unwrap();
        thread::sleep(Duration::from_millis(5));
        here.worker.progress();
    }
    assert_eq!((there.worker.progress(), there.messages()).1, 0);
    drop(unplugged);
    drive(&[&here, &there], "every message", || there.messages() == 40);
    assert!(there.seen.borrow().headers.iter().copied().eq(0..40));
}

#[test]
fn small_messages_sent_just_before_a_close_arrive_though_their_datagrams_are_lost() {
    let [here, there] = pair("ud", require_cable!());
    let endpoint = here.connect(there.interface.address());
    let _cable = Impaired::new("loss 100%");
    (0..40).for_each(|header| endpoint.am_short(RECORDED, header, &[0; 64]).unwrap());
    endpoint.close();
    let (error, messages) = there.next_disconnection();
    assert_eq!((error.status(), messages), (Status::NotConnected, 40));
}

#[test]
fn every_peer_shares_one_queue_pair() {
    let [here, there] = pair("ud", require_cable!());
    let before = queue_pairs("UD");
    // Together their windows overrun the send queue and the receive buffers.
    let endpoints: Vec<_> = (0..24).map(|_| here.connect(there.interface.address())).collect();
    for header in 0..32 {
        endpoints.iter().for_each(|endpoint| {
            endpoint.am_bcopy(RECORDED, header, &[(&[1; 300]).into()]).unwrap()
        });
    }
    drive(&[&here, &there], "every message", || there.messages() == 24 * 32);
    assert!(before.len() >= 2 && queue_pairs("UD").is_subset(&before));
}
