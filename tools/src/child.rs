//! Processes that this command starts. None outlives it.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{getpid, getppid};

/// A command whose process is killed when this one ends, even by SIGKILL. Start it from the main
/// thread, because the kernel ties it to the thread.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let parent = getpid();
    let mut command = Command::new(program);
    let prepare = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != parent {
            return Err(Errno::ESRCH.into());
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: between fork and exec, `prepare` only makes system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
    command
}

/// A name that no other job has.
pub(crate) fn job_name() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(rucx_ucs::wire::random()?)))
}

/// The settings that make a process `rank` of `size` in the job called `job`.
pub(crate) fn rank_settings(job: &str, rank: usize, size: usize) -> [(&'static str, String); 3] {
    [("RUCX_JOB", job.into()), ("RUCX_RANK", rank.to_string()), ("RUCX_SIZE", size.to_string())]
}
