//! Programs that fork, as Python's `multiprocessing` does.
#![allow(unsafe_code, reason = "forking is unsafe")]

use std::io::Read;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use rucx_testkit::{Process, libc, patience, pattern, rdma, until};
use rucx_ucp::{Access, Context};

use crate::layers::{self, config, layer};
use crate::peer::*;

crate::run!(everywhere and ucp_rc ucp_ud: a_child_that_drops_everything_does_no_harm);
crate::run!(everywhere and ucp_rc: an_orphan_does_not_hide_its_parents_death);
crate::run!(everywhere: a_child_can_start_afresh);
crate::run!([ucp_shm ucp_tcp]: a_child_can_drop_requests_and_messages_while_a_thread_has_the_worker);

/// Runs `action` in a forked child, which then exits.
fn in_fork(action: impl FnOnce()) -> Pid {
    // SAFETY: glibc's allocator works in a forked child, and the rest is what is being tested.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action));
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
    }
}

/// Kills a forked child, unless it has been waited for.
struct Forked(Pid);

impl Forked {
    #[track_caller]
    fn join(self) {
        let mut status = WaitStatus::StillAlive;
        until("the forked child to end", || {
            status = waitpid(self.0, Some(WaitPidFlag::WNOHANG)).unwrap();
            status != WaitStatus::StillAlive
        });
        let pid = std::mem::ManuallyDrop::new(self).0;
        assert_eq!(status, WaitStatus::Exited(pid, 0));
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

fn a_child_that_drops_everything_does_no_harm(case: &str) {
    let [mut server, mut client] = Peer::pair(case);
    exchange(&mut server, &mut client, 100_000);
    let address = server.listen().unwrap();
    for peer in [&mut server, &mut client] {
        peer.call((), |side, ()| Forked(in_fork(|| side.drop_all(()))).join());
    }
    exchange(&mut server, &mut client, 100_000);

    // A sleeper is still woken, and a listener still listens.
    let seed = seed(0);
    server.begin((seed, 8), Side::recv);
    std::thread::sleep(Duration::from_millis(50));
    client.call((seed, 8), Side::send).unwrap();
    server.0.recv::<Outcome>().unwrap();
    connect_to(&mut server, &mut Peer::start(case, 1), address).unwrap();
}

fn an_orphan_does_not_hide_its_parents_death(case: &str) {
    let mut survivor = Peer::start(case, 0);
    for parent_listens in [true, false].into_iter().take(rdma::rounds(2, 1)) {
        // Below the ephemeral ports, so that no other socket gets it once it is free.
        let own = format!("127.0.0.1:{}", 16_100 + u16::from(parent_listens));
        let mut parent = Peer::start_as(&Process::new(), case, 1, &own);
        let [server, client] = server_and_client(&mut parent, &mut survivor, parent_listens);
        connect(server, client).unwrap();
        parent.listen().unwrap();
        // It waits on the test's channel, and so ends when `parent` is dropped.
        parent.call((), |_, ()| {
            // A child closes its copies of the sockets when it first runs.
            let (mut started, announcement) = std::io::pipe().unwrap();
            in_fork(|| {
                drop(announcement);
                wait_for_the_test_to_end();
            });
            started.read_to_end(&mut Vec::new()).unwrap();
        });
        parent.0.kill();
        assert_peer_failure(survivor.call((seed(0), 8), Side::recv));
        if matches!(layer(case), "ucp" | "xfer") {
            Peer::start_as(&Process::new(), case, 1, &own).listen().unwrap();
        }
    }
}

fn wait_for_the_test_to_end() {
    // The lowest descriptor after the standard streams. A hang-up is reported without being asked for.
    let mut channel = libc::pollfd { fd: 3, events: 0, revents: 0 };
    // SAFETY: the list has one entry.
    unsafe { libc::poll(&raw mut channel, 1, 3 * patience().as_millis() as libc::c_int) };
}

fn a_child_can_start_afresh(case: &str) {
    let [mut server, mut client] = Peer::pair(case);
    server.call(case.to_owned(), |side, case| {
        let address = side.node().listen().unwrap();
        let child = Forked(in_fork(|| {
            *side = Side {
                node: Some(layers::open(&case, 1, ANY_PORT).unwrap()),
                connections: Vec::new(),
            };
            side.connect(address).and_then(|()| side.send((1, large()))).unwrap();
            // The parent's last message may be lost to an exit, so this side does not leave first.
            let _ = side.recv((4, 8));
        }));
        side.accept(()).and_then(|()| side.recv((1, large()))).unwrap();
        let _ = side.send((4, 8));
        child.join();
        side.drop_connection(());
    });
    exchange(&mut server, &mut client, 8);
}

fn a_child_can_drop_requests_and_messages_while_a_thread_has_the_worker(case: &str) {
    let context = Context::new(config(case, 0)).unwrap();
    let [a, b] = [(); 2].map(|()| context.shared_worker().unwrap());
    let threads = [&a, &b].map(|worker| worker.spawn_progress_thread().unwrap());
    let (to_b, listener) = (a.connect(&b.address()).unwrap(), b.listen(ANY_PORT).unwrap());
    let region = context.allocate(100_000, Access::ALL).unwrap();
    to_b.put(pattern::bytes(1, 100_000), &region.key(), 0).acknowledged().wait(patience()).unwrap();

    let sends = [
        to_b.send(1, pattern::bytes(2, large())).start(),
        to_b.send_message(2, b"", pattern::bytes(3, large())).start(),
    ];
    let (matched, message) =
        (b.claim(1).wait(patience()).unwrap(), b.next_message(2).wait(patience()).unwrap());
    let (receive, caller) =
        (b.recv(3, vec![0_u8; 1]).start(), a.dial(listener.local_addr()).unwrap());
    let request = listener.request().wait(patience()).unwrap();
    let mut inherited = Some((
        sends,
        matched,
        message,
        receive,
        request,
        caller,
        listener,
        region,
        to_b,
        threads,
        a,
        b.clone(),
    ));

    // Another thread is inside the worker at most of these forks.
    let (is_over, busy) = (std::sync::atomic::AtomicBool::new(false), b.clone());
    std::thread::scope(|scope| {
        let order = std::sync::atomic::Ordering::Relaxed;
        scope.spawn(|| {
            while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                busy.progress();
            }
        });
        let forks = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            (0..5).for_each(|_| Forked(in_fork(|| inherited = None)).join());
        }));
        is_over.store(true, order);
        forks.unwrap();
    });

    let (sends, matched, message, receive, request, caller, _listener, region, to_b, _threads, ..) =
        inherited.unwrap();
    let mut bytes = vec![0_u8; large()];
    matched.recv(&mut bytes).wait(patience()).unwrap();
    pattern::check(&bytes, 2);
    message.recv(&mut bytes).wait(patience()).unwrap();
    pattern::check(&bytes, 3);
    sends.into_iter().for_each(|send| send.wait(patience()).0.unwrap());
    to_b.get(&mut bytes[..100_000], &region.key(), 0).wait(patience()).unwrap();
    pattern::check(&bytes[..100_000], 1);
    let _accepted = request.accept().unwrap();
    caller.send(3, b"x").wait(patience()).unwrap();
    receive.wait(patience()).0.unwrap();
}
