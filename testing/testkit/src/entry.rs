//! How a child finds its closure: the test binary is executed again, and an ELF constructor runs
//! the closure in place of `main`.
//!
//! Parent and child are the same executable, so the distance between two functions is the same in
//! both, wherever it is loaded. A closure that captures nothing is wholly described by its type.

#![allow(unsafe_code)]

use std::any::Any;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs::File, mem, panic};

use nix::libc;

use crate::deadline::FAILED;
use crate::{Channel, Value, test_name};

/// Holds the result of [`locate_role`].
pub(crate) const ENTRY: &str = "TESTKIT_ENTRY";

pub(crate) static IN_CHILD: AtomicBool = AtomicBool::new(false);
/// Whether this child has namespaces of its own.
pub(crate) static IN_SANDBOX: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = take_over;

/// A function that another process can be told to call, with the channel and some state.
type Entry = fn(&mut Option<Channel>, &mut dyn Any);

#[track_caller]
pub(crate) fn assert_in_sandbox() {
    assert!(IN_SANDBOX.load(Ordering::Relaxed), "call this from the body of a `sandbox`");
}

/// Names the function that receives an `A` and calls an `F` with it.
pub(crate) fn locate_role<A: Value, F: Fn(Channel, A) + Copy>(role: F) -> usize {
    locate(move |parent, _| {
        let mut parent = parent.take().expect("a child has a channel");
        let argument = parent.recv();
        role(parent, argument);
    })
}

/// Names a function that calls `closure`, for [`resolve`] in another process.
pub(crate) fn locate<F: Fn(&mut Option<Channel>, &mut dyn Any) + Copy>(_closure: F) -> usize {
    const {
        assert!(size_of::<F>() == 0, "a child's closure captures nothing: pass it an argument");
    }
    // SAFETY: `F` has no bytes and is `Copy`, and the parent held one.
    let entry: Entry = |channel, state| (unsafe { mem::zeroed::<F>() })(channel, state);
    (entry as usize).wrapping_sub(landmark())
}

/// # Safety
///
/// `distance` must come from [`locate`] in this executable.
pub(crate) unsafe fn resolve(distance: usize) -> Entry {
    // SAFETY: the sum is the address of the `Entry` that `locate` measured.
    unsafe { mem::transmute::<usize, Entry>(landmark().wrapping_add(distance)) }
}

fn landmark() -> usize {
    (&raw const CONSTRUCTOR).addr()
}

extern "C" fn take_over() {
    let Ok(distance) = env::var(ENTRY) else { return };
    // SAFETY: no other thread exists before `main`.
    unsafe { env::remove_var(ENTRY) };
    IN_CHILD.store(true, Ordering::Relaxed);

    // SAFETY: only `Process::spawn` sets the variable, to what `locate` found in this executable.
    let enter = unsafe { resolve(distance.parse().expect("a distance from `locate`")) };

    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        eprint!("in a child of {}:", test_name());
        report(panic);
    }));
    let outcome = panic::catch_unwind(|| enter(&mut Some(channel_from_stdin()), &mut ()));
    let _ = io::stdout().flush();
    exit(if outcome.is_ok() { 0 } else { FAILED });
}

/// Ends the process in one system call, without the C library's handlers.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Moves the channel off standard input, where programs that the child starts would inherit it.
fn channel_from_stdin() -> Channel {
    let socket = io::stdin().as_fd().try_clone_to_owned().expect("a spare descriptor");
    let null = File::open("/dev/null").expect("/dev/null");
    nix::unistd::dup2_stdin(null).expect("standard input can be replaced");
    Channel::new(socket.into())
}
