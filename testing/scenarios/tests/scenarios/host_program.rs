//! The host program keeps its signals, its allocator and its descriptors, and may log everything.
#![allow(unsafe_code, reason = "signal handlers are unsafe")]

use std::fs;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rucx_testkit::{Errno, libc};
use rucx_ucs::config::LogLevel;
use rucx_ucs::{Status, log_to_stderr, spawn_without_signals};

use crate::peer::*;

crate::run!(everywhere and ucp_rc: the_host_keeps_its_signals, empty_transfers_work_with_verbose_logs);
crate::run!(everywhere: closed_standard_streams_stay_out_of_connections);

static TICKS: AtomicUsize = AtomicUsize::new(0);
static FAULTS: AtomicUsize = AtomicUsize::new(0);
static GUARD_PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(null_mut());

extern "C" fn on_tick(_: libc::c_int) {
    TICKS.fetch_add(1, SeqCst);
}

extern "C" fn on_fault(_: libc::c_int) {
    FAULTS.fetch_add(1, SeqCst);
    // SAFETY: the page is the test's own.
    unsafe { libc::mprotect(GUARD_PAGE.load(SeqCst), 1, libc::PROT_READ) };
}

/// Installs handlers that interrupt system calls, and starts a timer.
fn take_signals() {
    let action =
        |handler| SigAction::new(SigHandler::Handler(handler), SaFlags::empty(), SigSet::empty());
    let period = libc::timeval { tv_sec: 0, tv_usec: 2000 };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the handlers use only atomics and a system call, and `timer` outlives its use.
    unsafe {
        sigaction(Signal::SIGSEGV, &action(on_fault)).unwrap();
        sigaction(Signal::SIGALRM, &action(on_tick)).unwrap();
        assert_eq!(libc::setitimer(libc::ITIMER_REAL, &raw const timer, null_mut()), 0);
    }
    SigSet::from(Signal::SIGUSR1).thread_block().unwrap();
}

fn touch_a_guard_page() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, and the handler makes it readable.
    unsafe {
        GUARD_PAGE.store(libc::mmap(null_mut(), 1, libc::PROT_NONE, flags, -1, 0), SeqCst);
        GUARD_PAGE.load(SeqCst).cast::<u8>().read_volatile();
    }
}

/// Each signal's handler and whether it is blocked, and the code at the allocator's entries.
fn snapshot(_: &mut Side, (): ()) -> (Vec<(usize, bool)>, Vec<[u8; 16]>) {
    let mask = SigSet::thread_get_mask().unwrap();
    let disposition = |signal: Signal| {
        // SAFETY: zeros are a valid `sigaction`, and this call only fills it.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal as libc::c_int, std::ptr::null(), &raw mut action);
            action
        };
        (action.sa_sigaction, mask.contains(signal))
    };
    // SAFETY: each is a function of the C library, whose code is readable.
    let code = |name: &std::ffi::CStr| unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<[u8; 16]>().read()
    };
    let entries = [c"malloc", c"free", c"mmap", c"munmap", c"mremap", c"madvise", c"brk"];
    (Signal::iterator().map(disposition).collect(), entries.map(code).into())
}

/// The open descriptors that a program started from here would inherit.
fn inheritable(_: &mut Side, (): ()) -> Vec<i32> {
    let numbers = fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap());
    // SAFETY: the call takes no pointer.
    numbers.filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } == 0).collect()
}

fn the_host_keeps_its_signals(case: &str) {
    in_both_roles(case, |mut ours, mut theirs, we_listen| {
        ours.call((), |_, ()| take_signals());
        let (signals, descriptors) = (ours.call((), snapshot), ours.call((), inheritable));
        open_and_connect(case, &mut ours, &mut theirs, we_listen);
        exchange(&mut ours, &mut theirs, large());
        assert_eq!(ours.call((), inheritable), descriptors);
        ours.call((), |_, ()| {
            touch_a_guard_page();
            // As when one of rucx's threads copies to memory that a garbage collector watches.
            spawn_without_signals("guarded", touch_a_guard_page).unwrap().join().unwrap();
            assert_eq!(FAULTS.load(SeqCst), 2);
        });

        // SIGPIPE has its default action in every child.
        theirs.0.kill();
        assert_peer_failure(
            ours.call((), |side, ()| (0..1 << 20).try_for_each(|_| side.send((0, 8)))),
        );

        let mut silent = Peer::start(case, 1);
        let [server, client] = server_and_client(&mut ours, &mut silent, we_listen);
        connect(server, client).unwrap();
        ours.call((), |side, ()| {
            let (start, ticks, wait) =
                (Instant::now(), TICKS.load(SeqCst), Duration::from_millis(100));
            let error = side.connection().recv(0, 8, (start + wait).into()).unwrap_err();
            assert_eq!(error.status(), Status::TimedOut, "{error}");
            assert!(start.elapsed() >= wait && TICKS.load(SeqCst) > ticks);
        });
        assert_eq!(ours.call((), snapshot), signals);
    });
}

fn empty_transfers_work_with_verbose_logs(case: &str) {
    let [mut server, mut client] = [0, 1].map(|side| {
        let mut peer = Peer::spawn(&Default::default());
        peer.call((), |_, ()| {
            nix::unistd::dup2_stderr(fs::File::options().write(true).open("/dev/null").unwrap())
                .unwrap();
            log_to_stderr(LogLevel::Trace);
        });
        peer.open(case, side, ANY_PORT).unwrap();
        peer
    });
    connect(&mut server, &mut client).unwrap();
    [0, 1, 0].into_iter().for_each(|len| exchange(&mut server, &mut client, len));
}

fn closed_standard_streams_stay_out_of_connections(case: &str) {
    in_both_roles(case, |mut ours, mut theirs, we_listen| {
        // SAFETY: nothing here owns the standard streams.
        ours.call((), |_, ()| (0..3).for_each(|stream| _ = unsafe { libc::close(stream) }));
        open_and_connect(case, &mut ours, &mut theirs, we_listen);
        let errors = ours.call((), |_, ()| {
            let null = fs::File::open("/dev/null").unwrap();
            // SAFETY: the text has this length, and a daemon may replace its standard streams.
            [0, 1, 2].map(|stream| unsafe {
                let error =
                    Errno::result(libc::write(stream, c"a stray line".as_ptr().cast(), 12)).err();
                libc::dup2(null.as_raw_fd(), stream);
                error.map(|errno| errno as i32)
            })
        });
        assert_eq!(errors, [Some(libc::EBADF); 3]);
        exchange(&mut ours, &mut theirs, large());
    });
}
