//! `rucx doctor HOST`: tries each adapter between two hosts, and prints a report in Markdown.
//!
//! The hosts meet over the bootstrap, swap their descriptions, and derive the same list of trials.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use nix::sys::resource::{RLIM_INFINITY, Resource as Limit, getrlimit};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_ucs::config::parse_host;
use rucx_ucs::{Config, Deadline};
use rucx_uct::{Capabilities, Context, DomainFlags, InterfaceOptions};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Args;
use super::trial::{self, Figures};
use crate::info::{count, excluding_setting};
use crate::output::describe;

const SERVER: usize = 0;
const CLIENT: usize = 1;

#[derive(Serialize, Deserialize)]
struct Host {
    /// Its name, its kernel, rucx's version and its limit on locked memory.
    summary: String,
    /// Why transports are missing.
    notes: Vec<String>,
    ports: Vec<Port>,
    message_bytes: usize,
}

/// A transport on one port of an adapter, or on every network device.
#[derive(Serialize, Deserialize)]
struct Port {
    transport: String,
    device: Option<String>,
    subnet: u16,
    gigabits: Option<f64>,
    /// The link layer, the board and the firmware.
    hardware: String,
}

pub(super) fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    let mut job = meet(args, config)?;
    let [server, client] = swap(&mut job, &survey(config, args.size)?)?;
    let is_client = job.rank() == CLIENT;
    for (side, host) in [("Client", &client), ("Server", &server)] {
        say!("{side}: {}", plain(&host.summary));
        let mut lines = Vec::from_iter(
            host.ports
                .iter()
                .filter_map(|port| Some(format!("{}: {}", port.device.as_ref()?, port.hardware))),
        );
        lines.dedup();
        lines.iter().chain(&host.notes).for_each(|line| say!("- {}", plain(line)));
        say!();
    }
    let size = client.message_bytes.clamp(1, super::MAX_SIZE);
    say!(
        "| Transport | Client | Server | Latency, 8 B | Bandwidth, {} B | Link rate | Of the link |",
        count(size as u64)
    );
    say!("|---|---|---|--:|--:|--:|--:|");
    let (trials, mut failures) = (plan(&client.ports, &server.ports), Vec::new());
    for &[near, far] in &trials {
        let outcome = try_pair(&mut job, config, if is_client { near } else { far }, size)?;
        let [here, there] = [near, far].map(|it| plain(it.device.as_deref().unwrap_or("any")));
        let link = near.gigabits.zip(far.gigabits).map(|(near, far)| near.min(far));
        let rate = link.map_or_else(String::new, |link| format!("{link} Gb/s"));
        let figures = match outcome {
            Ok(Figures { latency_us, gigabits }) => {
                let share =
                    link.map_or_else(String::new, |it| format!("{:.0}%", 100.0 * gigabits / it));
                format!("{latency_us:.2} µs | {gigabits:.2} Gb/s | {rate} | {share}")
            }
            Err(cause) => {
                failures.push(format!(
                    "{} from {here} to {there}: {}",
                    near.transport,
                    plain(&cause)
                ));
                format!("FAILED | | {rate} |")
            }
        };
        say!("| {} | {here} | {there} | {figures} |", plain(&near.transport));
    }
    if trials.is_empty() {
        failures.push("the hosts have no transport in common; widen TLS or NET_DEVICES".into());
    }
    say!();
    failures.iter().for_each(|failure| say!("- FAILED: {}", plain(failure)));
    // The server's exit would end the bootstrap under a client that is still reading.
    let _ = job.barrier(trial::TIMEOUT);
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn meet(args: &Args, config: &Config) -> Result<Bootstrap> {
    let Some(server) = &args.host else {
        note!("Waiting on port {} for `rucx doctor HOST` on the other host...", args.port);
        let everywhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, args.port));
        return Ok(Bootstrap::join_at(&[everywhere], SERVER, 2, config, Deadline::NEVER)?);
    };
    let (host, port) = parse_host(server)?;
    let addresses = (host, port.unwrap_or(args.port)).to_socket_addrs();
    let addresses = Vec::from_iter(addresses.with_context(|| format!("cannot resolve {host}"))?);
    Bootstrap::join_at(&addresses, CLIENT, 2, config, config.connect_timeout())
        .with_context(|| format!("cannot meet a `rucx doctor --listen` on {server}"))
}

/// The server's value and the client's.
fn swap<T: Serialize + DeserializeOwned>(job: &mut Bootstrap, value: &T) -> Result<[T; 2]> {
    let all = job.all_gather(&serde_json::to_vec(value)?, 3 * trial::TIMEOUT);
    let all = all.context("lost the other host")?;
    let read = |rank: usize| {
        serde_json::from_slice(&all[rank]).context("the other host runs another version of rucx")
    };
    Ok([read(SERVER)?, read(CLIENT)?])
}

/// Removes control characters from the other host's text, which could drive the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn read_line(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

fn survey(config: &Config, message_bytes: usize) -> Result<Host> {
    let context = Context::new(config.clone())?;
    let (worker, mut ports, mut notes) = (context.worker()?, Vec::new(), Vec::new());
    for domain in context.domains() {
        let is_adapter = domain.attributes().flags.contains(DomainFlags::NEED_MEMH);
        for resource in domain.resources() {
            let is_covered = ports.iter().any(|it: &Port| it.transport == resource.transport);
            if is_covered && !is_adapter || excluding_setting(config, &resource).is_some() {
                continue;
            }
            let interface =
                match worker.open_interface(InterfaceOptions::from(&resource).on_demand()) {
                    Ok(it) if it.attributes().capabilities.contains(Capabilities::INTER_NODE) => it,
                    Ok(_) => continue,
                    Err(error) => {
                        notes.push(format!("no {resource}: {error}"));
                        continue;
                    }
                };
            let number = resource.device.rsplit(':').next().unwrap_or_default();
            let read =
                |file: &str| read_line(&format!("/sys/class/infiniband/{}/{file}", domain.name()));
            let rate = read(&format!("ports/{number}/rate"));
            let firmware =
                read("fw_ver").filter(|it| !it.is_empty()).map(|it| format!("firmware {it}"));
            let facts = [
                read(&format!("ports/{number}/link_layer")),
                rate.clone(),
                read("board_id"),
                firmware,
            ];
            ports.push(Port {
                transport: resource.transport.into(),
                device: is_adapter.then(|| resource.device.clone()),
                subnet: interface.attributes().subnet,
                gigabits: rate.and_then(|rate| rate.split(' ').next()?.parse().ok()),
                hardware: Vec::from_iter(facts.into_iter().flatten()).join(", "),
            });
        }
    }
    notes
        .extend(context.missing_transports().iter().map(|(name, why)| format!("no {name}: {why}")));
    let [name, kernel] = ["hostname", "osrelease"]
        .map(|file| read_line(&format!("/proc/sys/kernel/{file}")).unwrap_or_default());
    let locked = match getrlimit(Limit::RLIMIT_MEMLOCK)?.0 {
        RLIM_INFINITY => "unlimited".into(),
        bytes => count(bytes),
    };
    let version = env!("CARGO_PKG_VERSION");
    let summary = format!("{name}, Linux {kernel}, rucx {version}, locked memory {locked}");
    Ok(Host { summary, notes, ports, message_bytes })
}

/// Pairs every port of each host with the other's that it most likely reaches: one on its subnet,
/// or else the one at the same position in its list.
fn plan<'a>(client: &'a [Port], server: &'a [Port]) -> Vec<[&'a Port; 2]> {
    let place = |ports: &[Port], index: usize| {
        ports[..index].iter().filter(|it| it.transport == ports[index].transport).count()
    };
    let partner = |own: &[Port], index: usize, other: &[Port]| {
        let alike = (0..other.len()).filter(|&it| other[it].transport == own[index].transport);
        alike.min_by_key(|&it| {
            (other[it].subnet != own[index].subnet, place(other, it) != place(own, index))
        })
    };
    let mut pairs =
        Vec::from_iter((0..client.len()).filter_map(|it| Some((it, partner(client, it, server)?))));
    for index in 0..server.len() {
        if pairs.iter().all(|pair| pair.1 != index) {
            pairs.extend(partner(server, index, client).map(|near| (near, index)));
        }
    }
    pairs.into_iter().map(|(near, far)| [&client[near], &server[far]]).collect()
}

/// Runs one trial on both hosts. Only the loss of the other host is an outer error.
fn try_pair(
    job: &mut Bootstrap,
    config: &Config,
    port: &Port,
    size: usize,
) -> Result<Result<Figures, String>> {
    let worker =
        trial::open(config, &port.transport, port.device.as_deref()).map_err(|it| describe(&it));
    let address = worker.as_ref().map(|it| it.address().to_string()).map_err(String::clone);
    let (worker, [server, client]) = match (worker, swap(job, &address)?) {
        (Ok(worker), [Ok(server), Ok(client)]) => (worker, [server, client]),
        (_, [Err(cause), _]) => return Ok(Err(format!("on the server: {cause}"))),
        (Err(cause), _) | (_, [_, Err(cause)]) => return Ok(Err(cause)),
    };
    let outcome = match job.rank() {
        CLIENT => trial::measure(&worker, &server, size).map(Some),
        _ => trial::serve(&worker, &client, size).map(|()| None),
    };
    // A side that has failed drops its worker now, which ends the other's wait.
    let _worker = outcome.is_ok().then_some(worker);
    Ok(match swap(job, &outcome.map_err(|error| describe(&error)))? {
        [_, Ok(figures)] => figures.ok_or_else(|| "the client measured nothing".into()),
        [Err(there), Err(here)] if there != here => Err(format!("{here}; on the server: {there}")),
        [_, Err(cause)] => Err(cause),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_port_is_tried_against_its_likely_partner() {
        let ports = |list: &[(&str, &str, u16)]| {
            Vec::from_iter(list.iter().map(|&(transport, device, subnet)| Port {
                transport: transport.into(),
                device: Some(device.into()),
                subnet,
                gigabits: None,
                hardware: String::new(),
            }))
        };
        let client = ports(&[("rc", "a", 1), ("rc", "b", 2), ("ud", "c", 1)]);
        let server = ports(&[("rc", "x", 2), ("rc", "y", 1), ("rc", "z", 1)]);
        let names = |pair: [&Port; 2]| pair.map(|it| it.device.clone().unwrap()).concat();
        assert_eq!(
            Vec::from_iter(plan(&client, &server).into_iter().map(names)),
            ["ay", "bx", "az"]
        );
    }
}
