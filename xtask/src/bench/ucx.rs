//! UCX as a contender, measured by its own `ucx_perftest`.

use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, ensure};

use super::lab::Lab;
use super::row::{OURS, Row, Unit};
use crate::install::Peer;
use crate::paths;

/// Each run takes a new port, since the last one may linger.
static NEXT_PORT: AtomicU16 = AtomicU16::new(14_000);

/// A label, and the variables that it stands for. Under rucx's own, `libucp` is preloaded.
pub(super) type Settings = (&'static str, &'static str);

/// Cross-memory attach, which is best for some sizes and placements.
pub(super) const SHM_DEFAULT: Settings = ("UCX default", "UCX_TLS=sm,self");
/// Two copies through larger segments. At 64k, UCX 1.22 hangs or loses data.
pub(super) const SHM_TUNED: Settings = ("UCX tuned", "UCX_TLS=posix,self UCX_MM_SEG_SIZE=32k");
pub(super) const TCP_DEFAULT: Settings = ("UCX default", "UCX_TLS=tcp UCX_NET_DEVICES=lo");
pub(super) const TCP_TUNED: Settings = (
    "UCX tuned",
    "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=1m UCX_TCP_RX_SEG_SIZE=1m \
     UCX_RNDV_THRESH=inf",
);

impl Row {
    /// Adds `ucx_perftest ARGUMENTS -s BYTES`, once for each of `settings`.
    pub(super) fn ucx(mut self, settings: &[Settings], arguments: &str, bytes: usize) -> Self {
        for &(label, variables) in settings {
            let (arguments, unit) = (format!("{arguments} -s {bytes}"), self.unit);
            let messages = if arguments.contains("_lat") { 2.0 } else { 1.0 };
            // It cannot run for a given time, so each run's pace sets the length of the next.
            let is_tcp = variables.contains("tcp") || arguments.contains("tcp");
            let mut each_us =
                if is_tcp { 5.0 + bytes as f64 / 3e3 } else { 0.1 + bytes as f64 / 1e4 };
            self = self.contender(label, Some(Peer::Ompi), move |lab| {
                let iterations = (lab.time.as_secs_f64() * 1e6 / each_us / messages) as u64;
                each_us = mean_us(lab, (label, variables), &arguments, iterations.max(4))?;
                Ok(match unit {
                    Unit::GB_PER_S => bytes as f64 / each_us / 1e3,
                    Unit::MILLION_PER_S => 1.0 / each_us,
                    _ => each_us,
                })
            });
        }
        self
    }
}

/// The time of one message, over the whole run.
fn mean_us(
    lab: &Lab,
    (label, variables): Settings,
    arguments: &str,
    iterations: u64,
) -> Result<f64> {
    let program = Peer::Ompi.find().context("UCX is not installed")?.join("bin/ucx_perftest");
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let libucp = paths::target().join("release/libucp.so");
    // The loader would only warn, and run UCX.
    ensure!(label != OURS || libucp.is_file(), "{} has not been built", libucp.display());
    let warmup = (iterations / 4).clamp(2, 10_000);
    let side = |cpu: usize| -> Command {
        let mut command = lab.command(&program);
        command.envs(variables.split_whitespace().filter_map(|it| it.split_once('=')));
        // Looking for GPUs and adapters only slows its start.
        command.env("UCX_MODULES", "cma");
        if label == OURS {
            command.env("LD_PRELOAD", &libucp);
        }
        let common = format!("{arguments} -n {iterations} -w {warmup} -p {port} -c {cpu} -f -v");
        command.args(common.split(' '));
        command
    };
    let server = lab.start(&mut side(lab.cpus[0]))?.listening_on(port)?;
    let csv = lab.output(side(lab.cpus[1]).arg("127.0.0.1"))?;
    server.finish()?;
    parse(&csv).with_context(|| format!("cannot read ucx_perftest's output: {csv:?}"))
}

/// The last column, messages a second, has more digits than the latency has.
fn parse(csv: &str) -> Option<f64> {
    let numbers = |line: &str| -> Option<Vec<f64>> {
        line.split(',').map(|cell| cell.trim().parse().ok()).collect()
    };
    let [_, _, _, latency, _, _, _, rate] = csv.lines().rev().find_map(numbers)?[..] else {
        return None;
    };
    Some(if latency < 10.0 { 1e6 / rate } else { latency })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_time_of_a_message_is_read_from_the_last_line_of_figures() {
        let fast = "iterations,a,b\n1000,0.396,0.4,0.400,17.40,17.40,2280753,2500000\nwarning";
        assert_eq!(super::parse(fast), Some(0.4));
        assert_eq!(super::parse("   4,9.0,9.0,30000.500,1.0,1.0,33,33"), Some(30000.5));
        assert_eq!(super::parse("no figures"), None);
    }
}
