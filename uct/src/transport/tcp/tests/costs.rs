//! System calls and memory.

use std::time::Duration;

use rucx_testkit::{Usage, libc, spawn, system_calls};

use super::*;

#[test]
fn progress_without_a_connection_makes_no_system_call() {
    let child = spawn((), |_, ()| {
        let Pair { mut near, far: _far } = Pair::new();
        assert_eq!(system_calls(|| near.progress()), [libc::SYS_recvfrom]);
        near.core.close(near.endpoint());
        assert_eq!(system_calls(|| (0..100).for_each(|_| near.progress())), []);
    });
    child.join();
}

#[test]
fn a_lone_message_goes_at_once_and_a_burst_shares_system_calls() {
    let mut pair = Pair::new();
    let (endpoint, core) = (pair.near.endpoint(), &mut pair.near.core);
    let mut send = || core.am_short(endpoint, 0, 0, &[0; 8]).unwrap();
    assert_eq!(send(), Handoff::Done);
    let queued = (0..1000).filter(|_| send() == Handoff::Queued).count();
    assert!(queued > 500, "only {queued} waited for company");
    std::thread::sleep(Duration::from_millis(1));
    assert_eq!(send(), Handoff::Done);
    pair.far.until("all arrive with no call by the sender", |log| log.messages.len() == 1002);
}

#[test]
fn an_idle_endpoint_holds_under_16_kib_and_two_descriptors() {
    const CONNECTIONS: usize = 200;
    let child = spawn((), |_, ()| {
        let mut pair = Pair::new();
        let mut add_and_use = |count| {
            for _ in 0..count {
                pair.dial(&ConnectOptions::new());
                pair.exercise(&[8, 60_000, 200_000]);
                pair.near.log.operands.clear();
                pair.far.log.operands.clear();
            }
            (Usage::resident_bytes(), Usage::now().descriptors)
        };
        let (before, after) = (add_and_use(8), add_and_use(CONNECTIONS));
        let each = after.0.saturating_sub(before.0) / (2 * CONNECTIONS);
        assert!(each < 16 << 10, "{each} bytes for each endpoint");
        assert_eq!(after.1 - before.1, 2 * 2 * CONNECTIONS);
    });
    child.join_long();
}
