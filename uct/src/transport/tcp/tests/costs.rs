//! System calls and memory.

use std::os::fd::AsFd;
use std::time::Duration;

use rucx_testkit::{Usage, libc, patience, spawn, system_calls};
use rucx_ucs::sleep_until_readable;

use super::*;

#[test]
fn progress_without_a_connection_makes_no_system_call() {
    let child = spawn((), |_, ()| {
        let Pair { mut near, far: _far } = Pair::new();
        assert_eq!(system_calls(|| near.progress()).len(), 1);
        near.core.close(near.endpoint());
        assert_eq!(system_calls(|| (0..100).for_each(|_| near.progress())), []);
    });
    child.join();
}

#[test]
fn a_busy_socket_is_read_directly_until_it_goes_quiet_or_the_worker_sleeps() {
    let child = spawn((), |_, ()| {
        let mut pair = Pair::new();
        pair.dial(&ConnectOptions::new());
        let is_direct =
            |node: &mut Node| system_calls(|| node.progress()).contains(&libc::SYS_recvfrom);
        let keep_busy = |pair: &mut Pair| {
            for header in 0..40 {
                pair.near.core.am_short(pair.near.endpoint(), 0, header, &[]).unwrap();
                assert_eq!(pair.next_message().0, header);
            }
            assert!(is_direct(&mut pair.far));
        };
        keep_busy(&mut pair);
        (0..2000).for_each(|_| pair.far.progress());
        assert!(!is_direct(&mut pair.far));

        keep_busy(&mut pair);
        assert!(pair.far.core.arm().unwrap());
        pair.near.core.am_short(pair.near.endpoint(), 0, 0, &[]).unwrap();
        assert!(sleep_until_readable(pair.far.core.as_fd(), patience()).unwrap());
    });
    child.join();
}

#[test]
fn arming_looks_for_a_reply_only_after_a_send() {
    let mut pair = Pair::new();
    assert!(pair.far.core.arm().unwrap());
    pair.near.core.am_short(pair.near.endpoint(), 0, 7, &[]).unwrap();
    assert!(sleep_until_readable(pair.far.core.as_fd(), patience()).unwrap());
    assert!(pair.far.core.arm().unwrap(), "it has read a socket though it awaits no reply");

    pair.far.core.am_short(pair.far.endpoint(), 0, 8, &[]).unwrap();
    assert!(!pair.far.core.arm().unwrap(), "it has missed the reply");
    assert_eq!(pair.next_message().0, 7);
}

#[test]
fn a_lone_message_goes_at_once_and_a_burst_shares_system_calls() {
    let mut pair = Pair::new();
    let (endpoint, core) = (pair.near.endpoint(), &mut pair.near.core);
    let mut send = || core.am_short(endpoint, 0, 0, &[0; 8]).unwrap();
    assert_eq!(send(), Handoff::Done);
    let queued = (0..1000).filter(|_| send() == Handoff::Queued).count();
    assert!(queued > 500, "only {queued} waited for company");
    pair.far.until("all arrive with no call by the sender", |log| log.messages.len() == 1001);
    // This waits for the async thread, which notes the time of its write only afterwards.
    pair.near.core.has_undelivered(endpoint);
    std::thread::sleep(Duration::from_millis(1));
    assert_eq!(pair.near.core.am_short(endpoint, 0, 0, &[0; 8]).unwrap(), Handoff::Done);
}

#[test]
fn no_thread_wakes_once_a_burst_and_a_flush_are_over() {
    let mut child = spawn((), |mut parent, ()| {
        let mut pair = Pair::new();
        let (endpoint, core) = (pair.near.endpoint(), &mut pair.near.core);
        (0..1000).for_each(|_| _ = core.am_short(endpoint, 0, 0, &[0; 1000]));
        let flush = pair.near.flush();
        pair.near.until("the flush completes", |log| log.results.contains_key(&flush));
        parent.barrier();
        parent.barrier();
    });
    child.barrier();
    until("the process to stay asleep", || {
        let before = Usage::sleeps(child.pid());
        // Longer than any pause of tcp's timers.
        std::thread::sleep(Duration::from_millis(600));
        Usage::sleeps(child.pid()) == before
    });
    child.barrier();
    child.join();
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
