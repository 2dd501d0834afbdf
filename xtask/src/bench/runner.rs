//! Runs the contenders' programs: on two cores, with a time limit.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::programs;
use crate::isolated::{self, Running};

/// About how long a separate run is timed.
const RUN_TIME: Duration = Duration::from_millis(100);

pub(super) struct Runner {
    pub(super) cpus: [usize; 2],
    /// A program that is silent for this long has hung.
    pub(super) patience: Duration,
}

impl Runner {
    pub(super) fn new(patience: Duration) -> Result<Self> {
        let mut runner = Self { cpus: [0; 2], patience };
        let cpus = runner.output(runner.program("rucx-probe").arg("cpus"))?;
        runner.cpus = serde_json::from_str(&cpus).context("cannot read the two CPUs")?;
        Ok(runner)
    }

    /// One of the workspace's programs, with its default settings.
    pub(super) fn program(&self, name: &str) -> Command {
        isolated::command(programs::built(name))
    }

    /// `rucx perftest`, under `rucx run` if there are several ranks.
    pub(super) fn perftest(&self, ranks: usize, arguments: &str) -> Command {
        let (mut command, [first, second]) = (self.program("rucx"), self.cpus);
        if ranks > 1 {
            command.args(["run", "-n", &ranks.to_string()]).arg(programs::built("rucx"));
        }
        command.args(["perftest", "--json", &format!("-c{first},{second}")]);
        command.arg(format!("--time={}ms", self.millis())).args(arguments.split_whitespace());
        command
    }

    pub(super) fn millis(&self) -> u128 {
        RUN_TIME.as_millis()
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
        Ok(Running::start(command, self.patience)?.while_it_prints())
    }

    /// The standard output of `command`, which must succeed in time.
    pub(super) fn output(&self, command: &mut Command) -> Result<String> {
        self.start(command)?.finish()
    }
}

/// The processor, for readers of the figures.
pub(super) fn machine() -> String {
    let description = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let entry = |name: &str| {
        let mut entries = description.lines().filter_map(|line| line.split_once(':'));
        entries.find(|entry| entry.0.trim() == name).map(|entry| entry.1.trim())
    };
    let is_virtual = entry("flags").is_some_and(|flags| flags.contains("hypervisor"));
    let model = entry("cpu family").zip(entry("model"));
    format!(
        "two {}cores of {}{}",
        if is_virtual { "virtual " } else { "" },
        entry("model name").unwrap_or(std::env::consts::ARCH),
        model
            .map(|(family, model)| format!(" (family {family}, model {model})"))
            .unwrap_or_default()
    )
}

/// The number called `name` in the last line of JSON in `output` that has one.
pub(super) fn field(output: &str, name: &str) -> Result<f64> {
    let number = |line| serde_json::from_str::<serde_json::Value>(line).ok()?[name].as_f64();
    output.lines().rev().find_map(number).with_context(|| format!("no {name} in {output:?}"))
}
