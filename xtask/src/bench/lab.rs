//! Where contenders run: on two cores, with a time limit.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::isolated::{self, Running};
use crate::paths;

/// A run that takes this much longer than it is timed for has hung.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Lab {
    /// The server's CPU and the client's.
    pub(super) cpus: [usize; 2],
    /// About how long a run should be timed.
    pub(super) time: Duration,
}

impl Lab {
    pub(super) fn new(time: Duration) -> Result<Self> {
        let mut lab = Self { cpus: [0; 2], time };
        let placement = lab.output(lab.program("rucx-probe").arg("placement"))?;
        lab.cpus = [field(&placement, "first_cpu")?, field(&placement, "second_cpu")?]
            .map(|cpu| cpu as usize);
        Ok(lab)
    }

    /// One of the workspace's programs, with its default settings.
    pub(super) fn program(&self, name: &str) -> Command {
        self.command(paths::target().join("release").join(name))
    }

    /// Any program, without the settings of rucx and UCX that the environment may hold.
    pub(super) fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        isolated::command(program)
    }

    /// Flags that `rucx perftest` and `rucx-probe` share.
    pub(super) fn cpus_and_time(&self) -> [String; 2] {
        let [first, second] = self.cpus;
        [format!("-c{first},{second}"), format!("--time={}ms", self.time.as_millis())]
    }

    /// How long a cache line takes from one of the two cores to the other, right now.
    pub(super) fn line_ns(&self) -> Result<f64> {
        let [cpus, _] = self.cpus_and_time();
        field(&self.output(self.program("rucx-probe").args([&cpus, "placement"]))?, "line_ns")
    }

    /// The seconds that other programs, or other virtual machines, have had of the two cores.
    /// Only the difference between two readings means anything.
    pub(super) fn seconds_lost(&self) -> Result<f64> {
        const TICKS_PER_SECOND: f64 = 100.0;
        let statistics = std::fs::read_to_string("/proc/stat").context("cannot read /proc/stat")?;
        let mut seconds = 0.0;
        for cpu in self.cpus.map(|cpu| format!("cpu{cpu} ")) {
            let line = statistics.lines().find_map(|line| line.strip_prefix(&cpu)).unwrap_or("");
            // User, nice, system and stolen time.
            let ticks = [0, 1, 2, 7].map(|n| line.split(' ').nth(n)?.parse::<f64>().ok());
            seconds += ticks.into_iter().flatten().sum::<f64>() / TICKS_PER_SECOND;
        }
        for ours in [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN] {
            let usage = getrusage(ours)?;
            seconds -= (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6;
        }
        Ok(seconds)
    }

    /// Starts `command`. It ends, with all that it has started, when the result is dropped.
    pub(super) fn start(&self, command: &mut Command) -> Result<Running> {
        Running::start(command, PATIENCE + self.time)
    }

    /// The standard output of `command`, which must succeed in time.
    pub(super) fn output(&self, command: &mut Command) -> Result<String> {
        self.start(command)?.finish()
    }
}

/// The number called `name` in the last line of JSON in `output` that has one.
pub(super) fn field(output: &str, name: &str) -> Result<f64> {
    let number = |line| serde_json::from_str::<serde_json::Value>(line).ok()?[name].as_f64();
    output.lines().rev().find_map(number).with_context(|| format!("no {name} in {output:?}"))
}
