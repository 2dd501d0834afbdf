//! What a message costs on an adapter, as the shim counts it, and what its receiver may reach.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::verbs_shim::{self, count};
use rucx_testkit::{patience, pattern, require_rdma, restrict};
use rucx_ucp::*;

use crate::harness::*;

const MIB: usize = 1 << 20;

/// The shim's profile of an adapter that has no memory windows.
const NO_WINDOWS: &str = "broadcom";

/// Runs `test` in a child whose verbs are counted.
macro_rules! counted {
    ($test:block) => {
        counted!("soft-roce", $test)
    };
    ($profile:expr, $test:block) => {
        require_rdma!();
        verbs_shim::process($profile).spawn((), |_, ()| $test).join_long()
    };
}

/// What `action` adds to these counts.
fn added<const N: usize>(names: [&str; N], action: impl FnOnce()) -> [u64; N] {
    let before = names.map(count);
    action();
    std::array::from_fn(|index| count(names[index]) - before[index])
}

/// Sends one buffer into the other.
fn exchange<S: SendBuffer + 'static, R: RecvBuffer + 'static>(
    pair: &Pair,
    (source, room): (S, R),
) -> (S, R) {
    let (receive, send) = (pair.b.recv(1, room).start(), pair.to_b.send(1, source).start());
    (pair.ok(send).1, pair.ok(receive).1)
}

/// The heap buffers of a message of `len` bytes, which have been used once.
fn warm_buffers(pair: &Pair, len: usize) -> (Vec<u8>, Vec<u8>) {
    exchange(pair, (pattern::bytes(1, len), vec![0_u8; len]))
}

#[test]
fn a_small_message_is_one_post_and_one_completion() {
    counted!({
        let pair = Pair::connected("rc");
        for len in [8, 4096] {
            let mut buffers = warm_buffers(&pair, len);
            let [posts, completions] = added(["posts", "completions"], || {
                for _ in 0..64 {
                    buffers = exchange(&pair, std::mem::take(&mut buffers));
                    pair.ok(pair.to_a.send(2, vec![0_u8; len]).start());
                    pair.ok(pair.a.recv(2, vec![0_u8; len]).start());
                }
            });
            // One send in 64 is signalled, and ucp returns credit now and then.
            assert!(
                (128..=132).contains(&posts) && completions <= posts + 6,
                "{posts} {completions}"
            );
        }
    });
}

#[test]
fn repeated_large_messages_register_nothing_and_are_read_in_one_piece() {
    counted!({
        let pair = Pair::connected("rc");
        for len in [64 << 10, MIB] {
            let mut buffers = warm_buffers(&pair, len);
            let names = [
                "registrations",
                "sends",
                "reads",
                "binds",
                "invalidations",
                "posts",
                "completions",
            ];
            let counts = added(names, || {
                (0..3).for_each(|_| buffers = exchange(&pair, std::mem::take(&mut buffers)));
            });
            // A read through a buffer of the transport's takes only 8 KiB.
            assert_eq!(counts, [0, 2, 1, 1, 1, 5, 5].map(|each| 3 * each), "{len} bytes");
            assert_eq!(count("last_read_address"), buffers.0.as_ptr().addr() as u64);
            pattern::check(&buffers.1, 1);
        }
    });
}

#[test]
fn a_region_is_never_registered_again_and_goes_by_zero_copy_from_16_kib() {
    counted!({
        let pair = Pair::connected("rc REG_CACHE=no");
        let source = pair.a.context().expose(pattern::bytes(1, MIB), Access::empty()).unwrap();
        let room = pair.b.context().allocate(MIB, Access::ALL).unwrap();
        pair.settle();
        for (offset, len) in [(5, 16 << 10), (4096, 300 << 10)] {
            let parts = (source.slice(offset, len).unwrap(), room.slice(offset, len).unwrap());
            let counts = added(["registrations", "reads"], || drop(exchange(&pair, parts)));
            assert_eq!(counts, [0, 1]);
            assert!(contents(&room)[offset..][..len] == contents(&source)[offset..][..len]);
        }
        source.revoke().unwrap();
    });
}

#[test]
fn a_send_that_is_given_up_closes_its_window_and_keeps_the_connection() {
    counted!({
        let pair = Pair::connected("rc");
        let source = pair.a.context().expose(vec![1; 64 << 10], Access::empty()).unwrap();
        pair.settle();
        let send = pair.to_b.send(7, source.clone()).start();
        pair.get(pair.b.probe(7));
        assert_eq!(status(send.wait(Duration::ZERO).0), Status::TimedOut);
        // The kernel refuses this while a window is bound.
        assert_eq!(added(["deregistrations"], || drop(source.revoke().unwrap())), [1]);
        pattern::check(&warm_buffers(&pair, 64 << 10).1, 1);
    });
}

#[test]
fn without_windows_large_messages_are_sent_into_their_receives_and_register_nothing() {
    counted!(NO_WINDOWS, {
        let pair = Pair::connected("rc");
        let names = ["registrations", "sends", "reads", "binds", "posts"];
        for len in [64 << 10, MIB] {
            let mut buffers = warm_buffers(&pair, len);
            buffers.1.fill(0);
            // The RTS, the request for the bytes, all of them in one send, and the RTR.
            let counts = added(names, || buffers = exchange(&pair, std::mem::take(&mut buffers)));
            assert_eq!(counts, [0, 4, 0, 0, 4], "{len} bytes");
            pattern::check(&buffers.1, 1);
        }
        let source = pair.a.context().expose(pattern::bytes(2, MIB), Access::empty()).unwrap();
        let room = pair.b.context().allocate(MIB, Access::ALL).unwrap();
        let parts = (source.slice(5, 16 << 10).unwrap(), room.slice(5, 16 << 10).unwrap());
        assert_eq!(added(names, || drop(exchange(&pair, parts))), [0, 4, 0, 0, 4]);
        assert!(contents(&room)[5..][..16 << 10] == contents(&source)[5..][..16 << 10]);

        // Pieces that are not registered have the message pushed.
        let room = scattered(&vec![0; 300 << 10]);
        let room = exchange(&pair, (source.slice(0, 300 << 10).unwrap(), room)).1;
        assert!(room.0.concat() == contents(&source)[..300 << 10]);
    });
}

#[test]
fn without_windows_a_receive_is_given_up_while_its_sender_is_busy_and_loses_nothing() {
    counted!(NO_WINDOWS, {
        const LEN: usize = 64 << 10;
        let pair = Pair::connected("rc");
        warm_buffers(&pair, LEN);
        let sends = [1, 2].map(|tag| pair.to_b.send(tag, pattern::bytes(tag, LEN)).start());
        pair.get(pair.b.probe(2));
        // Both buffers are with the adapter, and the sender makes no progress.
        let [given_up, other] = [1, 2].map(|tag| pair.b.recv(tag, vec![0_u8; LEN]).start());
        let (result, untouched) = given_up.wait(Duration::ZERO);
        assert_eq!(status(result), Status::TimedOut);

        pattern::check(&pair.ok(other).1, 2);
        pattern::check(&pair.ok(pair.b.recv(1, vec![0_u8; LEN]).start()).1, 1);
        sends.into_iter().for_each(|send| drop(pair.ok(send)));
        assert!(untouched == [0; LEN]);
    });
}

#[test]
fn without_windows_a_send_that_is_given_up_fails_only_its_receive() {
    counted!(NO_WINDOWS, {
        const LEN: usize = 64 << 10;
        let pair = Pair::connected("rc");
        let send = pair.to_b.send(7, pattern::bytes(1, LEN)).start();
        pair.get(pair.b.probe(7));
        let receive = pair.b.recv(7, vec![0_u8; LEN]).start();
        assert_eq!(status(send.wait(Duration::ZERO).0), Status::TimedOut);
        let (result, room) = pair.wait(receive);
        assert_eq!(status(result), Status::Canceled);
        assert!(room == [0; LEN]);
        pattern::check(&warm_buffers(&pair, LEN).1, 1);
    });
}

/// Starts a message of 1 MiB, and stops once the receiver has asked for its bytes.
fn requested_message(pair: &Pair) -> (Request<(), Vec<u8>>, Request<TagInfo, Vec<u8>>) {
    let (source, room) = warm_buffers(pair, MIB);
    let send = pair.to_b.send(7, source).start();
    pair.get(pair.b.probe(7));
    (send, pair.b.recv(7, room).start())
}

/// Drives the sender alone until it has posted the bytes.
fn serve(pair: &Pair) {
    let before = count("posted_bytes");
    drive(&[&pair.a], || count("posted_bytes") - before >= MIB as u64);
}

#[test]
fn without_windows_the_data_wakes_a_receiver_that_sleeps() {
    counted!(NO_WINDOWS, {
        let pair = Pair::connected("rc");
        let (send, receive) = requested_message(&pair);
        drive(&[&pair.b], || pair.b.arm().unwrap());
        serve(&pair);
        let mut descriptor = [PollFd::new(pair.b.as_fd(), PollFlags::POLLIN)];
        assert_eq!(poll(&mut descriptor, PollTimeout::try_from(patience()).unwrap()), Ok(1));
        pair.ok(receive);
        pair.ok(send);
    });
}

#[test]
fn without_windows_a_send_that_is_given_up_halfway_never_delivers_later_bytes() {
    counted!(NO_WINDOWS, {
        let pair = Pair::connected("rc");
        let (send, receive) = requested_message(&pair);
        serve(&pair);
        let (result, mut source) = send.wait(Duration::ZERO);
        assert_eq!(status(result), Status::TimedOut);
        source.fill(0xee);
        let (result, room) = pair.wait(receive);
        assert!(matches!(status(result), Status::Ok | Status::Canceled));
        // The room held the same pattern before.
        pattern::check(&room, 1);
        pattern::check(&warm_buffers(&pair, 64 << 10).1, 1);
    });
}

#[test]
fn buffers_whose_pages_were_replaced_carry_their_new_bytes() {
    counted!({
        const LEN: usize = 128 << 10;
        let pair = Pair::connected("rc");
        let map = |at: *mut u8, flags| {
            let (rights, flags) = (
                libc::PROT_READ | libc::PROT_WRITE,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags,
            );
            // SAFETY: the address is null, or this test's own mapping with no reference to it.
            unsafe { libc::mmap(at.cast(), 2 * LEN, rights, flags, -1, 0).cast::<u8>() }
        };
        let start = map(std::ptr::null_mut(), 0);
        for (seed, (way, registrations)) in
            [("", 2), ("", 0), ("mmap", 2), ("madvise", 2), ("fork", 0)].into_iter().enumerate()
        {
            // SAFETY: the mapping is this test's own, and the child only sleeps until it is killed.
            let child = unsafe {
                match way {
                    "mmap" => assert_eq!(map(start, libc::MAP_FIXED), start),
                    "madvise" => {
                        assert_eq!(libc::madvise(start.cast(), 2 * LEN, libc::MADV_DONTNEED), 0)
                    }
                    _ => {}
                }
                (way == "fork").then(|| libc::fork()).inspect(|&pid| {
                    if pid == 0 {
                        libc::sleep(60);
                        libc::_exit(0);
                    }
                })
            };
            // SAFETY: the mapping is never unmapped, and the last round's slices are gone.
            let (source, room) =
                unsafe { std::slice::from_raw_parts_mut(start, 2 * LEN) }.split_at_mut(LEN);
            source.copy_from_slice(&pattern::bytes(seed as u64, LEN));
            room.fill(0);
            let counts = added(["registrations"], || {
                pattern::check(exchange(&pair, (&*source, room)).1, seed as u64);
            });
            assert_eq!(counts, [registrations], "{way}");
            if let Some(pid) = child.filter(|&pid| pid > 0) {
                // SAFETY: the process is this test's child, and the status may be null.
                unsafe {
                    (libc::kill(pid, libc::SIGKILL), libc::waitpid(pid, std::ptr::null_mut(), 0))
                };
            }
        }
    });
}

#[test]
fn nothing_stays_registered_where_userfaultfd_is_refused() {
    counted!({
        restrict::refuse(&[libc::SYS_userfaultfd], Errno::EPERM);
        let pair = Pair::connected("rc");
        pattern::check(&warm_buffers(&pair, 64 << 10).1, 1);
        let buffers = warm_buffers(&pair, 256 << 10);
        let counts = added(["registrations", "deregistrations"], || {
            pattern::check(&exchange(&pair, buffers).1, 1);
        });
        assert_eq!(counts, [2, 2]);
    });
}

#[test]
fn the_cache_gives_way_to_a_region_that_needs_its_locked_memory() {
    counted!({
        restrict::locked_memory(8 << 20);
        let pair = Pair::connected("rc");
        let _cached = warm_buffers(&pair, MIB);
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
        let pinned: usize = pinned.trim().trim_end_matches(" kB").parse().unwrap();
        let beyond_what_is_left = (9 << 20) - (pinned << 10);
        pair.a.context().expose(vec![0; beyond_what_is_left], Access::ALL).unwrap();
    });
}
