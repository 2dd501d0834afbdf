//! `rucx doctor`: what works on this host, what does not, and the remedy.

mod pair;
mod trial;

use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use clap::builder::RangedU64ValueParser;
use nix::sys::resource::{RLIM_INFINITY, Resource as Limit, getrlimit};
use rucx_ucs::config::Admission;
use rucx_ucs::net::key_file;
use rucx_uct::{Config, Context, DomainFlags, Resource, Status};

use crate::info::{count, excluding_setting};
use crate::{child, gpus};

/// How long one trial may take beyond the timeout for connecting.
const TIMEOUT: Duration = Duration::from_secs(50);
const ADAPTERS: &str = "/sys/class/infiniband";
/// Each connected peer costs at most this many descriptors.
const DESCRIPTORS_PER_PEER: u64 = 3;
const FEWEST_PEERS: u64 = 256;
/// Receive buffers take a few MiB, and registered memory takes the rest.
const LEAST_LOCKED: u64 = 8 << 20;
const AMPLE_LOCKED: u64 = 1 << 30;
/// Any caller can test guesses at the secret offline.
const SHORTEST_SECRET: usize = 16;
/// The longest message of a trial between two hosts.
const MAX_SIZE: usize = 64 << 20;

/// Try each transport between two local processes, and check the GPUs, the limits and the secret
///
/// Makes the key file ~/.rucx/key if it is needed and missing. Exits 1 if something that this host has does not work.
///
/// With --listen on one host and its name on another, tries each adapter between the two instead, and prints its latency
/// and bandwidth in a form that can be pasted into a bug report. Both hosts need the same secret.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  RUCX_TLS=shm,tcp rucx doctor\n  node1$ rucx doctor --listen\n  node2$ rucx doctor node1"
)]
pub(crate) struct Args {
    /// The host where `rucx doctor --listen` waits, with an optional port
    host: Option<String>,

    /// Wait for `rucx doctor HOST` on another host
    #[arg(short, long, conflicts_with = "host")]
    listen: bool,

    /// The TCP port on which the two hosts meet
    #[arg(short, long, default_value_t = 13338, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,

    /// The bytes in each message with which HOST's bandwidth is measured
    #[arg(short, long, default_value_t = 1 << 20, value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_SIZE as u64))]
    size: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Ok,
    /// Absent or switched off, which is no fault.
    Skipped,
    Warning,
    Failed,
}

#[derive(Default)]
struct Findings(Vec<Verdict>);

impl Findings {
    fn add(&mut self, verdict: Verdict, subject: impl std::fmt::Display, text: &str) {
        let word = ["ok", "skipped", "WARNING", "FAILED"][verdict as usize];
        say!("{word:8} {:18} {text}", subject.to_string());
        self.0.push(verdict);
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.0.iter().filter(|&&found| found == verdict).count()
    }
}

pub(crate) fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    if args.listen || args.host.is_some() {
        return pair::run(args, config);
    }
    let context = Context::new(config.clone().with("TLS", "")?.with("NET_DEVICES", "")?)?;
    let domains = context.domains();
    let resources: Vec<_> = domains.iter().flat_map(|domain| domain.resources()).collect();
    let mut findings = Findings::default();
    check_settings(&mut findings, config, &resources);
    try_transports(&mut findings, config, &resources);
    for (transport, why) in context.missing_transports() {
        findings.add(Verdict::Skipped, transport, why.cause());
    }
    check_adapters(&mut findings, &context, Path::new(ADAPTERS));
    check_ports(&mut findings, Path::new(ADAPTERS));
    check_gpus(&mut findings);
    let pins_memory =
        domains.iter().any(|it| it.attributes().flags.contains(DomainFlags::NEED_MEMH));
    check_limits(&mut findings, pins_memory)?;
    check_access(&mut findings, config);

    let [failures, warnings] = [Verdict::Failed, Verdict::Warning].map(|it| findings.count(it));
    say!("\n{} ok, {failures} failed, {warnings} with a warning", findings.count(Verdict::Ok));
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check_settings(findings: &mut Findings, config: &Config, resources: &[Resource]) {
    config.warnings().iter().for_each(|text| findings.add(Verdict::Warning, "settings", text));
    for name in config.net_devices().requested() {
        let is_named = |it: &Resource| {
            let device = it.device.to_ascii_lowercase();
            device == *name || device.split(':').next() == Some(name)
        };
        if !resources.iter().any(is_named) {
            let text = format!("NET_DEVICES names {name:?}, which `rucx info -d` does not list");
            findings.add(Verdict::Warning, "settings", &text);
        }
    }
}

fn try_transports(findings: &mut Findings, config: &Config, resources: &[Resource]) {
    let mut tried: Vec<&Resource> = Vec::new();
    for resource in resources {
        // Two processes on one host talk over loopback, whichever IP device they were given.
        let is_covered =
            resource.transport == "tcp" && tried.iter().any(|it| it.transport == "tcp");
        match excluding_setting(config, resource) {
            _ if is_covered => {}
            Some(setting) => {
                let text = format!("RUCX_{setting} or UCX_{setting} leaves it out");
                findings.add(Verdict::Skipped, resource, &text);
            }
            None => {
                tried.push(resource);
                match try_transport(resource, config) {
                    Ok(text) => findings.add(Verdict::Ok, resource, &text),
                    Err(error) => findings.add(Verdict::Failed, resource, &format!("{error:#}")),
                }
            }
        }
    }
    if tried.iter().all(|resource| resource.transport == "self") {
        let text = "none is left that reaches another process; widen TLS or NET_DEVICES";
        findings.add(Verdict::Failed, "transports", text);
    }
}

/// Runs `rucx perftest`, which checks what arrives, with a short message and a long one.
fn try_transport(Resource { transport, device, .. }: &Resource, config: &Config) -> Result<String> {
    let sides = if *transport == "self" { "-l" } else { "--pair" };
    let mut command = child::command(std::env::current_exe()?);
    command.args(["perftest", sides, "-x", transport, "-d", device]).env("RUCX_LOG_LEVEL", "off");
    command.args("-t tag_lat -s 8 -s 256K -n 20 -w 5 -E sleep --json".split(' '));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut trial = command.spawn().context("cannot start a process")?;

    // Standard error stays silent until the trial fails or ends.
    let mut stderr = trial.stderr.take().context("no pipe")?;
    let patience = config.connect_timeout() + TIMEOUT;
    if !rucx_ucs::sleep_until_readable(stderr.as_fd(), patience)? {
        trial.kill().and_then(|()| trial.wait())?;
        bail!("nothing arrived in {} s; check firewalls and the link", patience.as_secs());
    }
    let mut complaint = String::new();
    stderr.read_to_string(&mut complaint)?;
    let output = trial.wait_with_output()?;
    if !output.status.success() {
        let cause = complaint.lines().next().map(|line| line.trim_start_matches("rucx: "));
        bail!("{}", cause.map_or(output.status.to_string(), str::to_owned));
    }
    let first = output.stdout.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let result: serde_json::Value = serde_json::from_slice(first)?;
    let micros = result["median_us"].as_f64().context("the trial gave no result")?;
    let between = if sides == "-l" { "within a process" } else { "between two processes" };
    Ok(format!("8 B and 256 KiB arrive intact {between}; 8 B take about {micros:.1} µs"))
}

/// The names in a folder, in order.
fn list(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Names each of the kernel's adapters that rucx cannot use, or only in part.
fn check_adapters(findings: &mut Findings, context: &Context, adapters: &Path) {
    let unusable = context.unusable_devices();
    for name in list(adapters) {
        let subject = format!("adapter {name}");
        if let Some((_, why)) = unusable.iter().find(|(device, _)| *device == name) {
            findings.add(Verdict::Warning, subject, why.cause());
        } else if let Ok(domain) = context.domain(&name) {
            let resources = domain.resources();
            if !resources.is_empty() && resources.iter().all(|it| it.transport == "ud") {
                let text = "it has no reliable queue pairs, so it carries ud but not rc";
                findings.add(Verdict::Skipped, subject, text);
            }
        } else if !context.missing_transports().iter().any(|(_, why)| why.cause().contains(&name)) {
            let text = "libibverbs does not offer it; install its provider (on Debian, \
                        ibverbs-providers), and give a container /dev/infiniband";
            findings.add(Verdict::Warning, subject, text);
        }
    }
}

/// Reads sysfs, which lists adapters even where libibverbs is missing.
fn check_ports(findings: &mut Findings, adapters: &Path) {
    for adapter in list(adapters) {
        let ports = adapters.join(&adapter).join("ports");
        for port in list(&ports) {
            let read =
                |name| std::fs::read_to_string(ports.join(&port).join(name)).unwrap_or_default();
            let (verdict, text) = judge_port(&read("state"), read("link_layer").trim());
            findings.add(verdict, format!("port {adapter}:{port}"), &text);
        }
    }
}

/// `state` is as in sysfs, such as `4: ACTIVE`.
fn judge_port(state: &str, link_layer: &str) -> (Verdict, String) {
    let state = state.rsplit(':').next().unwrap_or_default().trim().to_ascii_lowercase();
    let remedy = match (state.as_str(), link_layer) {
        ("active", _) => return (Verdict::Ok, format!("active, on {link_layer}")),
        ("init" | "armed", _) => "start a subnet manager, such as opensm",
        (_, "Ethernet") => "bring its network interface up, and check the cable",
        _ => "check the cable and the switch",
    };
    (Verdict::Warning, format!("its state is {state:?}; {remedy}"))
}

fn check_gpus(findings: &mut Findings) {
    match gpus::survey() {
        Ok(driver) => {
            findings.add(
                Verdict::Ok,
                "cuda",
                &format!("the driver supports CUDA {}", driver.version),
            );
            for gpu in driver.gpus {
                let text = format!("{}, compute capability {}", gpu.name, gpu.compute_capability);
                findings.add(Verdict::Ok, format!("GPU {}", gpu.ordinal), &text);
            }
        }
        Err(error) if error.code() == rucx_sys::cuda::CUDA_ERROR_NO_DEVICE => {
            findings.add(Verdict::Skipped, "cuda", &gpus::explain(error));
        }
        // Host memory works all the same.
        Err(error) => {
            let text = format!("{}; check the driver with `nvidia-smi`", gpus::explain(error));
            findings.add(Verdict::Warning, "cuda", &text);
        }
    }
}

fn check_limits(findings: &mut Findings, pins_memory: bool) -> Result<()> {
    let limit = rucx_ucs::descriptors::raise_limit();
    let peers = limit / DESCRIPTORS_PER_PEER;
    let text = format!("limit {limit}, enough for about {peers} peers");
    if peers >= FEWEST_PEERS {
        findings.add(Verdict::Ok, "descriptors", &text);
    } else {
        let remedy = "`ulimit -n` as root, `nofile` in /etc/security/limits.conf, systemd's \
                      LimitNOFILE or docker's --ulimit";
        findings.add(Verdict::Warning, "descriptors", &format!("{text}; raise it with {remedy}"));
    }

    let (locked, _) = getrlimit(Limit::RLIMIT_MEMLOCK)?;
    let limit = if locked == RLIM_INFINITY {
        "no limit".into()
    } else {
        format!("limit {}", count(locked))
    };
    let remedy = "raise it with `ulimit -l unlimited`, systemd's LimitMEMLOCK or docker's --ulimit";
    let (verdict, comment) = match locked {
        _ if !pins_memory => (Verdict::Ok, "; only RDMA needs it".into()),
        AMPLE_LOCKED.. => (Verdict::Ok, String::new()),
        LEAST_LOCKED.. => (Verdict::Warning, format!(", which caps registered memory; {remedy}")),
        _ => (Verdict::Warning, format!(", which may not hold RDMA's buffers; {remedy}")),
    };
    findings.add(verdict, "locked memory", &(limit + &comment));
    Ok(())
}

fn check_access(findings: &mut Findings, config: &Config) {
    if config.admission() == Admission::Anyone {
        let text =
            "RUCX_ADMIT=anyone lets whoever reaches an engine or a job's port use its memory";
        findings.add(Verdict::Warning, "access", text);
    }
    let (verdict, text) = match config.secret() {
        Some(secret) if secret.len() < SHORTEST_SECRET => (
            Verdict::Warning,
            "RUCX_SECRET is short enough to guess; make one with `openssl rand -hex 32`".into(),
        ),
        Some(_) => (Verdict::Ok, "RUCX_SECRET is set; other hosts and users need the same".into()),
        None => judge_key_file(),
    };
    findings.add(verdict, "secret", &text);
}

fn judge_key_file() -> (Verdict, String) {
    match key_file::path().and_then(|path| Ok((key_file::load_or_create(&path)?, path))) {
        Ok((secret, path)) => {
            let fingerprint = key_file::fingerprint(&secret);
            let text = format!(
                "the key file {path:?} has the fingerprint {fingerprint}; other hosts need the same"
            );
            (Verdict::Ok, text)
        }
        Err(error) if error.status() == Status::InvalidParam => {
            (Verdict::Failed, error.to_string())
        }
        Err(error) => {
            (Verdict::Warning, format!("{error}; to reach other hosts without it, set RUCX_SECRET"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_not_active_gets_the_remedy_for_its_state() {
        assert!(judge_port("4: ACTIVE\n", "Ethernet").0 == Verdict::Ok);
        assert!(judge_port("2: INIT\n", "InfiniBand").1.contains("subnet manager"));
        assert!(judge_port("1: DOWN\n", "Ethernet").1.contains("network interface"));
    }
}
