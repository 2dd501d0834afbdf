//! `rucx info`: the version, what each transport can do here, the GPUs, the settings, and what ucp
//! makes of them.
//!
//! Each section is gathered as JSON, and the text is printed from that, so that they agree.

mod text;
mod ucp;

use std::process::ExitCode;

use anyhow::Result;
use rucx_ucs::config::{ValueSource, canonical_transport};
use rucx_uct::{Config, Context, InterfaceAttributes, Limits, MemoryDomain, Resource, Worker};
use serde_json::{Map, Value, json};

pub(crate) use self::text::count;
use crate::gpus;
use crate::refused::{Refused, Tool};

/// Show the version, the transports, the GPUs and the settings
///
/// Takes ucx_info's flags. With none, shows the version, the transports and the GPUs.
#[derive(Debug, clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:\n  rucx info -d -t shm\n  rucx info -c --json\n  rucx info -e -P intra"
)]
pub(crate) struct Args {
    /// Show the version
    #[arg(short)]
    version: bool,

    /// Show every memory domain, transport, device and GPU, and why any is missing
    #[arg(short)]
    devices: bool,

    /// Show every setting with its value, default and meaning
    #[arg(short)]
    config: bool,

    /// Show the kernel and the CPUs
    #[arg(short)]
    system: bool,

    /// As -c, with the settings that have their default as comments
    #[arg(short = 'C')]
    comments_defaults: bool,

    /// As -c, for the settings whose names contain this
    #[arg(short = 'F', value_name = "TEXT")]
    filter: Option<String>,

    /// As -c, which always has the meanings. So is -a: no setting is hidden
    #[arg(short = 'f', short_alias = 'a')]
    full: bool,

    /// Show only this transport
    #[arg(short, value_name = "NAME", requires = "devices")]
    transport: Option<String>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    refused: Refused<UcxInfo>,

    #[command(flatten, next_help_heading = "UCP")]
    ucp: ucp::Args,
}

#[derive(Debug)]
struct UcxInfo;

impl Tool for UcxInfo {
    const REFUSED: &[(&str, &str)] = &[
        ("-b", "every build has every transport, and finds verbs and CUDA as it runs; see -d"),
        ("-y", "it lists the sizes of UCX's own structures"),
        ("-T", "it keeps no table of distances; -d shows the CPUs that are near each adapter"),
        ("-M", "`rucx perftest -l -t ucp_put_bw -s 4K..256M` measures copies"),
    ];
}

pub(crate) fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    let has_settings = args.config || args.comments_defaults || args.full || args.filter.is_some();
    let has_ucp = args.ucp.shows_anything();
    let by_default = !(args.version || args.devices || args.system || has_settings || has_ucp);
    let mut report = Map::new();
    if args.version || by_default {
        report.insert("version".into(), env!("CARGO_PKG_VERSION").into());
        report.insert("architecture".into(), std::env::consts::ARCH.into());
    }
    if args.system {
        report.insert("system".into(), system()?);
    }
    if has_ucp {
        report.extend(args.ucp.describe(config)?);
    }
    if args.devices || by_default {
        report.extend(devices(config, args.transport.as_deref())?);
        if args.transport.is_none() {
            let unavailable = |error| json!({ "unavailable": gpus::explain(error) });
            report.insert("cuda".into(), gpus::survey().map_or_else(unavailable, |it| json!(it)));
        }
    }
    if has_settings {
        report.insert("settings".into(), settings(config, args.filter.as_deref().unwrap_or("")));
    }
    let report = Value::from(report);
    if args.json {
        say!("{report:#}");
    } else {
        text::print(&report, args.comments_defaults);
    }
    Ok(ExitCode::SUCCESS)
}

fn system() -> Result<Value> {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    Ok(json!({
        "kernel": nix::sys::utsname::uname()?.release().to_string_lossy(),
        "cpu_model": model.map_or("unknown", |(_, model)| model.trim()),
        "allowed_cpus": rucx_ucs::cpus::allowed()?,
        "page_size": nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?,
    }))
}

fn devices(config: &Config, only: Option<&str>) -> Result<Map<String, Value>> {
    // What the settings leave out is described too, and marked.
    let context = Context::new(config.clone().with("TLS", "")?.with("NET_DEVICES", "")?)?;
    let worker = context.worker()?;
    let only = match only {
        Some(name) => match canonical_transport(name) {
            Some(known) => Some(known),
            None => Some(context.find_resource(name, None)?.1.transport),
        },
        None => None,
    };
    let is_wanted = |transport: &str| only.is_none_or(|only| only == transport);
    let mut domains = Vec::new();
    for domain in context.domains() {
        let resources = domain.resources().into_iter().filter(|it| is_wanted(it.transport));
        let resources: Vec<_> = resources.map(|it| resource(&worker, config, &it)).collect();
        if only.is_none() || !resources.is_empty() {
            domains.push(memory_domain(&domain, resources));
        }
    }
    let missing = context.missing_transports().into_iter().filter(|(name, _)| is_wanted(name));
    let missing = missing.map(|(name, why)| json!({ "transport": name, "reason": why.cause() }));
    Ok(Map::from_iter([("domains".into(), domains.into()), ("missing".into(), missing.collect())]))
}

/// The names of the flags that are set, in lower case.
macro_rules! names {
    ($flags:expr) => {
        Value::from_iter($flags.iter_names().map(|(name, _)| name.to_ascii_lowercase()))
    };
}

fn memory_domain(domain: &MemoryDomain, resources: Vec<Value>) -> Value {
    let attributes = domain.attributes();
    json!({
        "name": domain.name(),
        "component": attributes.component,
        "flags": names!(attributes.flags),
        "max_allocation": attributes.max_allocation,
        "max_registration": attributes.max_registration,
        "packed_key_len": attributes.packed_key_len,
        "memory_kinds": names!(attributes.memory_kinds),
        "local_cpus": attributes.local_cpus,
        "resources": resources,
    })
}

/// The setting that keeps programs from using `resource`, if one does.
pub(crate) fn excluding_setting(config: &Config, resource: &Resource) -> Option<&'static str> {
    let is_on_network = resource.device != "memory";
    if !config.allows_transport(resource.transport) {
        Some("TLS")
    } else {
        (is_on_network && !config.allows_device(&resource.device)).then_some("NET_DEVICES")
    }
}

fn resource(worker: &Worker, config: &Config, resource: &Resource) -> Value {
    let mut described = match worker.open_interface(resource) {
        Ok(interface) => interface_attributes(interface.attributes()),
        Err(error) => json!({ "error": error.cause() }),
    };
    described["transport"] = resource.transport.into();
    described["device"] = resource.device.as_str().into();
    if let Some(setting) = excluding_setting(config, resource) {
        described["excluded_by"] = setting.into();
    }
    described
}

fn interface_attributes(attributes: &InterfaceAttributes) -> Value {
    json!({
        "capabilities": names!(attributes.capabilities),
        "am": limits(&attributes.am),
        "put": limits(&attributes.put),
        "get": limits(&attributes.get),
        "tag_eager": limits(&attributes.tag.eager),
        "tag_max_rendezvous": attributes.tag.max_rendezvous,
        "tag_max_receives": attributes.tag.max_receives,
        "atomics32": names!(attributes.atomics32),
        "atomics64": names!(attributes.atomics64),
        "device_address_len": attributes.device_address_len,
        "interface_address_len": attributes.interface_address_len,
        "endpoint_address_len": attributes.endpoint_address_len,
        "max_private_data": attributes.max_private_data,
        "overhead_ns": attributes.overhead_ns,
        "latency_ns": attributes.latency_ns,
        "latency_growth_ns": attributes.latency_growth_ns,
        "bandwidth_gb_per_s": attributes.bandwidth / 1e9,
        "priority": attributes.priority,
    })
}

fn limits(limits: &Limits) -> Value {
    json!({
        "max_short": limits.max_short,
        "max_bcopy": limits.max_bcopy,
        "min_zcopy": limits.min_zcopy,
        "max_zcopy": limits.max_zcopy,
        "alignment": limits.alignment,
        "mtu": limits.mtu,
        "max_header": limits.max_header,
        "max_iov": limits.max_iov,
    })
}

/// Those with `filter` in their variable's name, which holds UCX's too.
fn settings(config: &Config, filter: &str) -> Value {
    let filter = filter.trim().to_ascii_uppercase();
    let wanted = config.entries().filter(|it| format!("RUCX_{}", it.0.name()).contains(&filter));
    let describe = wanted.map(|(setting, value, origin)| {
        json!({
            "name": format!("RUCX_{}", setting.name()),
            "value": value,
            "set_by": match origin {
                ValueSource::Variable(name) => Some(name.clone()),
                ValueSource::File { variable, path } => Some(format!("{variable} in {path:?}")),
                _ => None,
            },
            "default": setting.default_text(),
            "meaning": setting.meaning(),
            "values": setting.syntax(),
            "also": setting.reads_ucx_variable().then(|| format!("UCX_{}", setting.name())),
        })
    });
    describe.collect()
}
