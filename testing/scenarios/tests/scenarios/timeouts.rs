//! What the peer sees when an operation times out.

use std::time::Duration;

use rucx_testkit::{patience, until};
use rucx_ucp::{Context, Status};

use crate::layers::config;

#[test]
fn a_senders_timeout_reaches_the_receiver_as_a_cancellation() {
    const LEN: usize = 32 << 20;
    for transport in ["shm", "tcp"] {
        let context = Context::new(config(&format!("ucp {transport} NET_DEVICES=lo"), 0)).unwrap();
        let [sender, receiver] = [(); 2].map(|()| context.worker().unwrap());
        let endpoint = sender.connect(&receiver.address()).unwrap();
        let send = endpoint.send(7, vec![1_u8; LEN]).start();
        let target = context.expose(vec![0_u8; LEN], rucx_ucp::Access::ALL).unwrap();
        let receive = receiver.recv(7, target.slice(0, LEN).unwrap()).start();
        let drive_both = || _ = (sender.progress(), receiver.progress());
        until("the first bytes", || {
            drive_both();
            let mut first = [0];
            target.read(0, &mut first).unwrap();
            first == [1]
        });
        assert_eq!(send.wait(Duration::ZERO).0.unwrap_err().status(), Status::TimedOut);
        until("the receive to fail", || {
            drive_both();
            receive.is_done()
        });
        assert_eq!(receive.wait(patience()).0.unwrap_err().status(), Status::Canceled);
    }
}
