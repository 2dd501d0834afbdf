//! Stands between the command and whoever started us, so that each sees the other's signals.
//!
//! The command stays in our process group, so the terminal and job control work as without us.
//! `libc` is called directly where `nix` knows no real-time signals.
#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use nix::libc::{self, c_int};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpgid, getpgrp};

/// The terminal sends these to the whole process group.
const FROM_TERMINAL: [c_int; 4] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH];

pub(super) struct Supervisor {
    signals: SignalFd,
}

pub(super) struct Ended {
    pub(super) status: ExitStatus,
    /// Whether processes that the command started have outlived it.
    pub(super) has_survivors: bool,
}

impl Supervisor {
    /// From now on, signals wait to be passed on.
    pub(super) fn new() -> Result<Self> {
        let mut signals = SigSet::all();
        // These stop the whole group when one member uses the terminal from the background.
        signals.remove(Signal::SIGTTIN);
        signals.remove(Signal::SIGTTOU);
        signals.thread_block()?;
        // Were it ignored, the kernel would discard the command's status.
        restore_default(libc::SIGCHLD);
        // Emulators lack this, and it serves only the warning.
        let _ = prctl::set_child_subreaper(true);
        Ok(Self { signals: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)? })
    }

    /// Passes signals on until the command has ended.
    pub(super) fn wait(self, command: Child) -> Result<Ended> {
        let command = Pid::from_raw(command.id() as i32);
        loop {
            let info = self.signals.read_signal().context("cannot wait for the command")?;
            let Some(info) = info else { continue };
            if info.ssi_signo as c_int != libc::SIGCHLD {
                pass_on(&info, command);
            } else if let Some(ended) = reap(command) {
                return Ok(ended);
            }
        }
    }
}

fn pass_on(info: &siginfo, command: Pid) {
    let signal = info.ssi_signo as c_int;
    // To `mpirun` and others, a second Ctrl-C means to give up on cleaning up.
    let has_it_already = info.ssi_code == libc::SI_KERNEL
        && FROM_TERMINAL.contains(&signal)
        && getpgid(Some(command)) == Ok(getpgrp());
    if !has_it_already {
        // SAFETY: this only sends a signal. The id is still the command's, which is not reaped yet.
        unsafe { libc::kill(command.as_raw(), signal) };
    }
    if signal == libc::SIGTSTP {
        deliver_here(signal);
    }
}

/// Collects the children that have ended, adopted ones included.
fn reap(command: Pid) -> Option<Ended> {
    let mut found = None;
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for the call.
        match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
            pid if pid == command.as_raw() => found = Some(ExitStatus::from_raw(status)),
            pid @ ..=0 => return found.map(|status| Ended { status, has_survivors: pid == 0 }),
            _ => {}
        }
    }
}

/// Dies of the signal that the command died of, since a shell stops its script only for that.
/// Otherwise returns the exit status.
pub(super) fn end_likewise(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // Our core would overwrite the command's.
    let _ = prctl::set_dumpable(false);
    restore_default(signal);
    deliver_here(signal);
    // The first process of a container survives that.
    ExitCode::from(128 + signal as u8)
}

fn restore_default(signal: c_int) {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Lets a blocked signal take its effect on this process.
fn deliver_here(signal: c_int) {
    let mut only = *SigSet::empty().as_ref();
    // SAFETY: `only` is an initialised set, and no handler of ours runs.
    unsafe {
        libc::sigaddset(&raw mut only, signal);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const only, std::ptr::null_mut());
    }
}
