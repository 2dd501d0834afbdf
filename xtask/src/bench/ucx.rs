//! UCX as a contender, measured by its own `ucx_perftest` or by `bench/peers/ucp_peer.c`.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result};
use serde_json::json;

use super::lab::Lab;
use super::programs;
use super::row::{Heat, LIBUCP, OURS, Role};
use crate::install::Peer;
use crate::isolated;

/// Each run takes a new port, since the last one may linger.
static NEXT_PORT: AtomicU16 = AtomicU16::new(14_000);

/// A label, and the variables that it stands for. Under ours, `libucp` is preloaded.
pub(super) type Settings = (&'static str, &'static str);

/// Looking for GPUs and adapters, and hooking `mmap`, only slow UCX's start: by 0.4 s.
pub(super) const QUICK_START: [(&str, &str); 2] = [("UCX_MODULES", "cma"), ("UCX_MEM_EVENTS", "n")];

/// Cross-memory attach, which is best for some sizes and placements.
const SHM_DEFAULT: Settings = ("UCX default", "UCX_TLS=sm,self");
/// Two copies through larger segments. At 64k, UCX 1.22 hangs or loses data.
const SHM_TUNED: Settings = ("UCX tuned", "UCX_TLS=posix,self UCX_MM_SEG_SIZE=32k");
const TCP_DEFAULT: Settings = ("UCX default", "UCX_TLS=tcp UCX_NET_DEVICES=lo");
pub(super) const TCP_TUNED: Settings = (
    "UCX tuned",
    "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=1m UCX_TCP_RX_SEG_SIZE=1m \
     UCX_RNDV_THRESH=inf",
);

const TCP_256K: Settings = (
    "UCX 256k",
    "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k \
     UCX_RNDV_THRESH=inf",
);
/// Without it, a large active message is put together in a buffer of UCX's, at a third of the speed.
const TCP_RENDEZVOUS: Settings = (
    "UCX rendezvous",
    "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=1m UCX_TCP_RX_SEG_SIZE=1m",
);

/// UCX's defaults for `shm` or `tcp`, and the tunings that can be best for a test.
pub(super) fn settings(transport: &str, test: &str) -> Vec<Settings> {
    match transport {
        "shm" => vec![SHM_DEFAULT, SHM_TUNED],
        _ if test.contains("ucp_am") => vec![TCP_DEFAULT, TCP_TUNED, TCP_RENDEZVOUS],
        _ => vec![TCP_DEFAULT, TCP_TUNED, TCP_256K],
    }
}

/// The same, after `libucp` with its defaults under the label `ours`.
pub(super) fn with_libucp(ours: &'static str, transport: &str, test: &str) -> Vec<Settings> {
    let mut settings = settings(transport, test);
    settings.insert(0, (ours, settings[0].1));
    settings
}

fn who(label: &'static str) -> (&'static str, Role, Option<Peer>) {
    (label, if [OURS, LIBUCP].contains(&label) { Role::Ours } else { Role::Peer }, Some(Peer::Ompi))
}

fn command(program: &Path, (label, variables): Settings) -> Result<Command> {
    let mut command = isolated::command(program);
    command.envs(variables.split_whitespace().filter_map(|it| it.split_once('=')));
    command.envs(QUICK_START);
    if who(label).1 == Role::Ours {
        command.env("LD_PRELOAD", programs::libucp()?);
    }
    Ok(command)
}

impl Heat {
    /// Adds `ucp_peer ARGUMENTS` on libucp with its defaults, and on UCX with each of its settings.
    pub(super) fn ucp_peer(self, transport: &str, arguments: &str) -> Self {
        with_libucp(LIBUCP, transport, arguments).into_iter().fold(self, |heat, settings| {
            let arguments = arguments.to_owned();
            heat.program(who(settings.0), move |lab, sizes| {
                let mut command = command(&programs::on_ucx("ucp_peer")?, settings)?;
                let [cpus, _] = lab.cpus_and_time();
                command
                    .args([cpus, format!("-m{}", lab.millis())])
                    .args(arguments.split_whitespace());
                command.args(sizes.iter().map(|bytes| format!("-s{bytes}")));
                Ok(command)
            })
        })
    }

    /// Adds `ucx_perftest ARGUMENTS -s BYTES`, once for each of `settings`.
    pub(super) fn ucx_perftest(self, settings: &[Settings], arguments: &str, bytes: usize) -> Self {
        settings.iter().fold(self, |heat, &settings| {
            let arguments = format!("{arguments} -s {bytes}");
            let messages = if arguments.contains("_lat") { 2.0 } else { 1.0 };
            // It cannot run for a given time, so each run's pace sets the length of the next.
            let is_tcp = settings.1.contains("tcp") || arguments.contains("tcp");
            let mut each_us =
                if is_tcp { 5.0 + bytes as f64 / 3e3 } else { 0.1 + bytes as f64 / 1e4 };
            heat.contender(who(settings.0), move |lab, _| {
                let iterations = (lab.time.as_secs_f64() * 1e6 / each_us / messages) as u64;
                each_us = mean_us(lab, settings, &arguments, iterations.max(4))?;
                let gb_per_s = bytes as f64 / each_us / 1e3;
                let figures =
                    json!({ "mean_us": each_us, "gb_per_s": gb_per_s, "million_per_s": 1.0 / each_us });
                Ok(figures.to_string())
            })
        })
    }
}

/// The time of one message, over the whole run.
fn mean_us(lab: &Lab, settings: Settings, arguments: &str, iterations: u64) -> Result<f64> {
    let program = Peer::Ompi.prefix()?.join("bin/ucx_perftest");
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let warmup = (iterations / 4).clamp(2, 10_000);
    let side = |cpu: usize| -> Result<Command> {
        let mut command = command(&program, settings)?;
        let common = format!("{arguments} -n {iterations} -w {warmup} -p {port} -c {cpu} -f -v");
        command.args(common.split(' '));
        Ok(command)
    };
    let server = lab.start(&mut side(lab.cpus[0])?)?.listening_on(port)?;
    let csv = lab.output(side(lab.cpus[1])?.arg("127.0.0.1"))?;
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
