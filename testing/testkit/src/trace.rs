//! Lists a thread's system calls: seccomp reports each to a supervisor, which lets it go on.

#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, mpsc};
use std::{mem, thread};

use nix::errno::Errno;
use nix::libc;

use crate::restrict::assert_in_child;

/// Runs `action`, and returns the numbers of the system calls that this thread made meanwhile.
///
/// For child processes only: from the first use on, each call of this thread, and of the threads
/// that it starts afterwards, takes a detour through another thread.
#[track_caller]
pub fn system_calls(action: impl FnOnce()) -> Vec<libc::c_long> {
    thread_local!(static TRACER: OnceCell<Tracer> = const { OnceCell::new() });
    assert_in_child();
    TRACER.with(|tracer| {
        let tracer = tracer.get_or_init(Tracer::attach);
        tracer.shared.recording.store(true, Ordering::SeqCst);
        action();
        tracer.shared.recording.store(false, Ordering::SeqCst);
        tracer.calls.try_iter().collect()
    })
}

struct Tracer {
    shared: Arc<Shared>,
    calls: mpsc::Receiver<libc::c_long>,
}

struct Shared {
    /// Handed over through memory, since the traced thread can make no call until it is served.
    listener: AtomicI32,
    recording: AtomicBool,
}

impl Tracer {
    fn attach() -> Self {
        let shared = Arc::new(Shared { listener: (-1).into(), recording: false.into() });
        let (record, calls) = mpsc::sync_channel(1 << 16);
        let traced = nix::unistd::gettid().as_raw().cast_unsigned();
        let supervisor = Arc::clone(&shared);
        thread::spawn(move || {
            let listener = || supervisor.listener.load(Ordering::SeqCst);
            crate::until("the filter", || listener() >= 0);
            loop {
                serve(listener(), |call| {
                    if call.pid == traced && supervisor.recording.load(Ordering::SeqCst) {
                        let _ = record.try_send(call.data.nr.into());
                    }
                });
            }
        });
        shared.listener.store(report_every_call(), Ordering::SeqCst);
        Self { shared, calls }
    }
}

/// Installs the filter on this thread, and returns the descriptor on which calls are reported.
fn report_every_call() -> RawFd {
    nix::sys::prctl::set_no_new_privs().expect("privileges can be given up");
    let code = (libc::BPF_RET | libc::BPF_K) as u16;
    let mut notify = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &raw mut notify };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: `program` describes one instruction, and both outlive the call.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    Errno::result(listener).expect("the kernel can report system calls") as RawFd
}

/// Waits for one call, shows it to `observe`, and lets it go on.
fn serve(listener: RawFd, observe: impl FnOnce(&libc::seccomp_notif)) {
    // SAFETY: the struct is all integers, and the kernel wants it zeroed.
    let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this request fills a `seccomp_notif`.
    if unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } != 0 {
        // A signal withdrew the call, or every traced thread has ended.
        return thread::sleep(std::time::Duration::from_millis(1));
    }
    observe(&call);
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let mut verdict = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
    // SAFETY: this request reads a `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut verdict) };
}
