//! `rucx run`: starts the ranks of a job on this host.
//!
//! The ranks stay in the terminal's process group, so that they can read from it and stop with
//! it. This process adopts whatever they orphan, so that ending the job ends all of it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid};
use rucx_ucs::bootstrap::MAX_RANKS;
use rucx_ucs::{Deadline, sleep_until_readable};

use crate::child;

/// How long the other ranks get to notice a failure and say so, before SIGTERM.
const NOTICE: Duration = Duration::from_millis(200);
/// How long they get after SIGTERM, before SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
const ENDING_SIGNALS: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// Start N ranks of a program on this host
///
/// Each gets RUCX_RANK, RUCX_SIZE and RUCX_JOB, from which the bootstrap starts, and rank 0 gets
/// standard input. When one fails, the others are ended and its status is returned. Ctrl-C ends
/// them all.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  rucx run -n 4 -- sh -c 'echo $RUCX_RANK of $RUCX_SIZE'")]
pub(crate) struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS as i64))]
    ranks: u32,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let signals: SigSet = ENDING_SIGNALS.into_iter().chain([Signal::SIGCHLD]).collect();
    signals.thread_block()?;
    prctl::set_child_subreaper(true)?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mut job = Job { signals, ranks: HashMap::new(), failures: Vec::new() };
    if let Err(error) = job.start(args) {
        job.end(Signal::SIGTERM)?;
        return Err(error);
    }
    while !job.ranks.is_empty() && job.failures.is_empty() {
        if let Some(signal) = job.wait(Deadline::NEVER)? {
            job.end(signal)?;
            return Ok(ExitCode::from(128 + signal as u8));
        }
    }
    // Of failures seen at one moment, a death by a signal is the likelier cause.
    let first = job.failures.iter().min_by_key(|failure| failure.status <= 128);
    let Some(Failure { description, status }) = first.cloned() else {
        return Ok(ExitCode::SUCCESS);
    };
    let notice = Deadline::from(NOTICE).start();
    while !job.ranks.is_empty() && !notice.has_passed() && job.wait(notice)?.is_none() {}
    note!("rucx: {description}{}", if job.ranks.is_empty() { "" } else { "; ending the others" });
    job.end(Signal::SIGTERM)?;
    Ok(ExitCode::from(status))
}

#[derive(Clone)]
struct Failure {
    description: String,
    status: u8,
}

struct Job {
    signals: SignalFd,
    /// The ranks that are running.
    ranks: HashMap<Pid, u32>,
    failures: Vec<Failure>,
}

impl Job {
    fn start(&mut self, args: &Args) -> Result<()> {
        let (name, program) = (child::job_name()?, &args.command[0]);
        for rank in 0..args.ranks {
            let process = child::command(program)
                .args(&args.command[1..])
                .envs(child::rank_settings(&name, rank as usize, args.ranks as usize))
                .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
                .spawn()
                .with_context(|| format!("cannot start {program:?} as rank {rank}"))?;
            self.ranks.insert(Pid::from_raw(process.id() as i32), rank);
        }
        Ok(())
    }

    /// Sleeps until a child ends or a signal comes. Returns the signal if it asks to end the job.
    fn wait(&mut self, deadline: Deadline) -> Result<Option<Signal>> {
        sleep_until_readable(self.signals.as_fd(), deadline)?;
        let mut ending = None;
        while let Some(info) = self.signals.read_signal()? {
            ending = ending.or(ENDING_SIGNALS.into_iter().find(|&it| it as u32 == info.ssi_signo));
        }
        self.reap()?;
        Ok(ending)
    }

    /// Collects the children that have ended, and says whether any is left.
    fn reap(&mut self) -> Result<bool> {
        loop {
            let (pid, status, how) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => {
                    (pid, code as u8, format!("exited with status {code}"))
                }
                Ok(WaitStatus::Signaled(pid, signal, _)) => {
                    (pid, 128 + signal as u8, format!("was killed by {signal}"))
                }
                Ok(_) => return Ok(true),
                Err(Errno::ECHILD) => return Ok(false),
                Err(errno) => return Err(errno).context("cannot wait for the ranks"),
            };
            if let Some(rank) = self.ranks.remove(&pid).filter(|_| status != 0) {
                self.failures.push(Failure { description: format!("rank {rank} {how}"), status });
            }
        }
    }

    /// Sends `signal` to the ranks and all that they started, and then SIGKILL to what is left. A
    /// second Ctrl-C cuts the wait short.
    fn end(&mut self, signal: Signal) -> Result<()> {
        for signals in [&[signal, Signal::SIGCONT][..], &[Signal::SIGKILL], &[Signal::SIGKILL]] {
            for pid in self.processes() {
                // It may have ended since it was listed.
                signals.iter().for_each(|&signal| _ = kill(pid, signal));
            }
            let grace = Deadline::from(GRACE).start();
            while self.reap()? && !grace.has_passed() && self.wait(grace)?.is_none() {}
        }
        Ok(())
    }

    /// The ranks and, where /proc lists them, this process's other descendants.
    fn processes(&self) -> Vec<Pid> {
        let mut found: Vec<_> = self.ranks.keys().copied().collect();
        found.extend(children(getpid()).filter(|pid| !self.ranks.contains_key(pid)));
        let mut next = 0;
        while let Some(&parent) = found.get(next) {
            found.extend(children(parent));
            next += 1;
        }
        found
    }
}

fn children(parent: Pid) -> impl Iterator<Item = Pid> {
    // A /proc that belongs to another PID namespace would name other processes.
    let is_ours = std::fs::read_link("/proc/self").is_ok_and(|it| it == *getpid().to_string());
    let threads = std::fs::read_dir(format!("/proc/{parent}/task")).ok().filter(|_| is_ours);
    threads.into_iter().flatten().flatten().flat_map(|thread| {
        let list = std::fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        let pids = list.split_whitespace().filter_map(|pid| pid.parse().ok());
        pids.map(Pid::from_raw).collect::<Vec<_>>()
    })
}
