//! Where contenders run: on two cores, with a time limit.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::programs;
use crate::isolated::{self, Running};

#[derive(Clone, Copy)]
pub(super) struct Lab {
    /// The server's CPU and the client's.
    pub(super) cpus: [usize; 2],
    /// About how long each size of a run should be timed.
    pub(super) time: Duration,
    /// A run that takes this much longer has hung.
    pub(super) patience: Duration,
}

/// The error of a run that failed or hung, with what it had printed by then.
#[derive(Debug)]
pub(super) struct Unfinished {
    pub(super) stdout: String,
    pub(super) cause: String,
}

impl std::fmt::Display for Unfinished {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Unfinished {}

impl Lab {
    pub(super) fn new(time: Duration, patience: Duration) -> Result<Self> {
        let mut lab = Self { cpus: [0; 2], time, patience };
        let placement = lab.output(lab.program("rucx-probe").arg("placement"))?;
        lab.cpus = [field(&placement, "first_cpu")?, field(&placement, "second_cpu")?]
            .map(|cpu| cpu as usize);
        Ok(lab)
    }

    /// One of the workspace's programs, with its default settings.
    pub(super) fn program(&self, name: &str) -> Command {
        isolated::command(programs::built(name))
    }

    /// `rucx perftest`, under `rucx run` if there are several ranks.
    pub(super) fn perftest(&self, ranks: usize, arguments: &str, sizes: &[usize]) -> Command {
        let mut command = self.program("rucx");
        if ranks > 1 {
            command.args(["run", "-n", &ranks.to_string()]).arg(programs::built("rucx"));
        }
        command.args(["perftest", "--json"]).args(self.cpus_and_time());
        command.args(arguments.split_whitespace());
        command.args(sizes.iter().map(|bytes| format!("-s{bytes}")));
        command
    }

    /// Flags that `rucx perftest` and `rucx-probe` share.
    pub(super) fn cpus_and_time(&self) -> [String; 2] {
        let [first, second] = self.cpus;
        [format!("-c{first},{second}"), format!("--time={}ms", self.millis())]
    }

    pub(super) fn millis(&self) -> u128 {
        self.time.as_millis().max(1)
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
        // No run has as many sizes as this.
        Running::start(command, self.patience + 16 * self.time)
    }

    /// The standard output of `command`, which must succeed in time.
    pub(super) fn output(&self, command: &mut Command) -> Result<String> {
        let ended = self.start(command)?.wait_or_kill()?;
        let stdout = ended.stdout.clone();
        match ended.succeeded() {
            Ok(_) => Ok(stdout),
            Err(error) => Err(Unfinished { stdout, cause: error.to_string() }.into()),
        }
    }
}

/// The number called `name` in the last line of JSON in `output` that has one.
pub(super) fn field(output: &str, name: &str) -> Result<f64> {
    let number = |line| serde_json::from_str::<serde_json::Value>(line).ok()?[name].as_f64();
    output.lines().rev().find_map(number).with_context(|| format!("no {name} in {output:?}"))
}
