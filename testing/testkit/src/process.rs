//! Child processes that run a closure of the test, and never outlive it.

#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::{Channel, Host, Value, entry, skip, until};

/// Runs `role(parent, argument)` in a new process. See [`Process::spawn`].
pub fn spawn<A: Value>(argument: A, role: impl Fn(Channel, A) + Copy) -> Child {
    Process::new().spawn(argument, role)
}

/// Whether this process is the child of a test.
pub fn in_child() -> bool {
    entry::IN_CHILD.load(Ordering::Relaxed)
}

/// How to start a child. Namespaces need a [`sandbox`](crate::sandbox) around the test.
#[derive(Clone, Debug, Default)]
pub struct Process {
    variables: Vec<(OsString, OsString)>,
    host: Option<Host>,
    private_mounts: bool,
    private_pids: bool,
}

impl Process {
    /// A child like its parent.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets an environment variable in the child.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Puts the child on `host`: it sees that network alone, in `/sys` too.
    pub fn on(mut self, host: &Host) -> Self {
        self.host = Some(host.clone());
        self.private_mounts()
    }

    /// Gives the child a mount namespace of its own.
    pub fn private_mounts(mut self) -> Self {
        self.private_mounts = true;
        self
    }

    /// Makes the child process 1 of its own PID and IPC namespaces, as in a container.
    pub fn private_pids(mut self) -> Self {
        self.private_pids = true;
        self.private_mounts()
    }

    /// Runs `role(parent, argument)` in a new process, which exits when it returns.
    ///
    /// The closure must capture nothing (other than such closures); data goes in `argument` or
    /// over the channel. It starts as the only thread, and with every signal at its default, SIGPIPE
    /// included. The child is killed when the [`Child`] is dropped or the calling *thread* ends.
    pub fn spawn<A: Value>(&self, argument: A, role: impl Fn(Channel, A) + Copy) -> Child {
        let (mut ours, theirs) = UnixStream::pair().expect("a socket pair");
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(std::env::args_os().next().unwrap_or_default())
            .envs(self.variables.iter().map(|(name, value)| (name, value)))
            .env(entry::ENTRY, entry::locate_role(role).to_string())
            .env(skip::TEST_NAME, skip::test_name())
            .stdin(OwnedFd::from(theirs));
        let settings = self.clone();
        // SAFETY: `prepare` makes system calls only; it neither allocates nor locks.
        unsafe { command.pre_exec(move || settings.prepare().map_err(io::Error::from)) };

        #[allow(clippy::zombie_processes, reason = "`Child` reaps it by its id")]
        let mut started = command.spawn().expect("the child starts (namespaces need a sandbox)");
        drop(command);
        let mut pid = started.id().cast_signed();
        if self.private_pids {
            let mut bytes = [0; size_of::<libc::pid_t>()];
            ours.read_exact(&mut bytes).expect("the id of process 1");
            pid = libc::pid_t::from_ne_bytes(bytes);
            started.wait().expect("the go-between ends");
        }
        let mut child = Child { channel: Channel::new(ours), pid: Pid::from_raw(pid), exit: None };
        child.send(&argument);
        child
    }

    /// Runs between fork and exec.
    fn prepare(&self) -> nix::Result<()> {
        const NONE: Option<&str> = None;
        if self.private_pids {
            become_process_one()?;
        }
        set_pdeathsig(Signal::SIGKILL)?;
        if self.private_mounts {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        }
        if let Some(host) = &self.host {
            setns(host.as_fd(), CloneFlags::CLONE_NEWNET)?;
            mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), NONE)?;
        }
        if self.private_pids {
            mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), NONE)?;
        }
        Ok(())
    }
}

/// Forks a sibling in new PID and IPC namespaces and returns in it. The caller reports the
/// sibling's id on standard input, which is the channel, and exits.
fn become_process_one() -> nix::Result<()> {
    let flags = libc::CLONE_PARENT | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::SIGCHLD;
    // SAFETY: with no new stack and no shared memory, this is a fork.
    let sibling = Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })?;
    if sibling != 0 {
        // SAFETY: standard input is open until we exit.
        let channel = unsafe { BorrowedFd::borrow_raw(libc::STDIN_FILENO) };
        nix::unistd::write(channel, &(sibling as libc::pid_t).to_ne_bytes())?;
        entry::exit(0);
    }
    Ok(())
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exited: with 0 if its closure returned, with 101 if that panicked.
    Code(i32),
    /// It was ended by the signal of this number.
    Signal(i32),
}

/// A running child, which derefs to the [`Channel`] to it. Dropping it kills it.
#[derive(Debug)]
#[must_use = "dropping a child kills it"]
pub struct Child {
    channel: Channel,
    pid: Pid,
    exit: Option<Exit>,
}

impl Child {
    /// The process id, as the parent sees it.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw().cast_unsigned()
    }

    /// Sends SIGKILL and waits until the process is gone. Panics if it had already failed.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        let exit = self.wait();
        let fine = matches!(exit, Exit::Code(0) | Exit::Signal(libc::SIGKILL));
        assert!(fine, "the child had already failed ({exit:?}); its output is above");
    }

    /// Sends SIGSTOP and waits until the process has stopped.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::SIGSTOP);
        self.reap(WaitPidFlag::WUNTRACED);
        assert_eq!(self.exit, None, "the child ended before it could be stopped");
    }

    /// Lets a stopped process go on.
    pub fn resume(&mut self) {
        self.signal(Signal::SIGCONT);
    }

    /// How the process ended, if it has.
    pub fn try_wait(&mut self) -> Option<Exit> {
        self.reap(WaitPidFlag::WNOHANG);
        self.exit
    }

    /// Waits for the process to end, however it does.
    #[track_caller]
    pub fn wait(&mut self) -> Exit {
        until("the child to end", || self.try_wait().is_some());
        self.exit.expect("it has ended")
    }

    /// Waits for the process to end, and panics unless it succeeded.
    #[track_caller]
    pub fn join(self) {
        self.join_while(|| ());
    }

    /// Like [`join`](Self::join), calling `idle` meanwhile.
    #[track_caller]
    pub fn join_while(mut self, mut idle: impl FnMut()) {
        until("the child to end", || {
            idle();
            self.try_wait().is_some()
        });
        assert_eq!(self.exit, Some(Exit::Code(0)), "the child failed; its output is above");
    }

    /// Like [`join`](Self::join), for a child that does a whole test's work and so takes longer.
    #[track_caller]
    pub fn join_long(self) {
        self.join_within(10 * crate::patience());
    }

    #[track_caller]
    pub(crate) fn join_within(mut self, limit: std::time::Duration) {
        let _watchdog = crate::watchdog_after(limit);
        self.reap(WaitPidFlag::empty());
        self.join();
    }

    /// The id stays ours until the child is reaped, so no other process can be hit.
    fn signal(&self, signal: Signal) {
        if self.exit.is_none() {
            kill(self.pid, signal).expect("our own child can be signalled");
        }
    }

    fn reap(&mut self, flags: WaitPidFlag) {
        while self.exit.is_none() {
            match waitpid(self.pid, Some(flags)) {
                Ok(WaitStatus::Exited(_, code)) => self.exit = Some(Exit::Code(code)),
                Ok(WaitStatus::Signaled(_, by, _)) => self.exit = Some(Exit::Signal(by as i32)),
                Ok(_) => return,
                Err(errno) => assert_eq!(errno, Errno::EINTR, "cannot wait for the child"),
            }
        }
    }
}

impl Deref for Child {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Channel {
        &mut self.channel
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        self.reap(WaitPidFlag::empty());
    }
}
