//! `rucx info`: the version, what each transport can do here, the GPUs, and the settings.
//!
//! Each section is gathered as JSON, and the text is printed from that, so that they agree.

use std::process::ExitCode;

use anyhow::Result;
use rucx_ucs::config::{Origin, canonical_transport};
use rucx_uct::{Config, Context, InterfaceAttributes, Limits, MemoryDomain, Resource, Worker};
use serde_json::{Map, Value, json};

use crate::gpus;

/// Show the version, the transports, the GPUs and the settings
///
/// With no flag, shows all but the settings.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  rucx info -d -t shm\n  rucx info -c --json")]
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

    /// Show only this transport
    #[arg(short, value_name = "NAME", requires = "devices")]
    transport: Option<String>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args, config: &Config) -> Result<ExitCode> {
    let by_default = !(args.version || args.devices || args.config);
    let mut report = Map::new();
    if args.version || by_default {
        report.insert("version".into(), env!("CARGO_PKG_VERSION").into());
        report.insert("architecture".into(), std::env::consts::ARCH.into());
    }
    if args.devices || by_default {
        report.extend(devices(config, args.transport.as_deref())?);
        if args.transport.is_none() {
            let unavailable = |error| json!({ "unavailable": gpus::explain(error) });
            report.insert("cuda".into(), gpus::survey().map_or_else(unavailable, |it| json!(it)));
        }
    }
    if args.config {
        report.insert("settings".into(), settings(config));
    }
    let report = Value::from(report);
    if args.json {
        say!("{report:#}");
    } else {
        print(&report);
    }
    Ok(ExitCode::SUCCESS)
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

fn settings(config: &Config) -> Value {
    let describe = config.entries().map(|(setting, value, origin)| {
        json!({
            "name": format!("RUCX_{}", setting.name()),
            "value": value,
            "set_by": match origin {
                Origin::Variable(name) => Some(name.clone()),
                Origin::File { variable, path } => Some(format!("{variable} in {path:?}")),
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

fn print(report: &Value) {
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
    if let Some(version) = report["version"].as_str() {
        say!("rucx {version} for {}", text(&report["architecture"]));
    }
    for domain in each(&report["domains"]) {
        say!("\nMemory domain: {}", text(&domain["name"]));
        print_fields(&domain, 2, &["name", "resources"]);
        for resource in each(&domain["resources"]) {
            let [transport, device] = ["transport", "device"].map(|name| text(&resource[name]));
            say!("\n  Transport: {transport}, device: {device}");
            print_fields(&resource, 4, &["transport", "device"]);
        }
    }
    for missing in each(&report["missing"]) {
        say!("\nNo transport {}: {}", text(&missing["transport"]), text(&missing["reason"]));
    }
    if let Some(reason) = report["cuda"]["unavailable"].as_str() {
        say!("\nNo CUDA: {reason}");
    } else if let Some(version) = report["cuda"]["version"].as_str() {
        say!("\nCUDA driver: {version}");
    }
    for gpu in each(&report["cuda"]["gpus"]) {
        say!("\n  GPU {}: {}", gpu["ordinal"], text(&gpu["name"]));
        print_fields(&gpu, 4, &["ordinal", "name"]);
    }
    for setting in each(&report["settings"]) {
        let field = |name: &str| text(&setting[name]);
        let shown = |lead: &str, name: &str| setting[name].as_str().map(|it| format!("{lead}{it}"));
        say!();
        print_wrapped("# ", "# ", &field("meaning"));
        print_wrapped("# Values: ", "#   ", &field("values"));
        let default = Some(field("default")).filter(|it| !it.is_empty()).unwrap_or("unset".into());
        let notes = [shown("; also read from ", "also"), shown("; set by ", "set_by")];
        say!("# Default: {default}{}", notes.into_iter().flatten().collect::<String>());
        say!("{}={}", field("name"), field("value"));
    }
}

fn print_fields(object: &Value, indent: usize, except: &[&str]) {
    let fields = object.as_object().into_iter().flatten();
    for (name, value) in fields.filter(|(name, _)| !except.contains(&name.as_str())) {
        let lead = format!("{:indent$}{:24}", "", name.replace('_', " ") + ":");
        print_wrapped(&lead, &" ".repeat(lead.len()), &text(value));
    }
}

fn print_wrapped(lead: &str, continuation: &str, text: &str) {
    const WIDTH: usize = 100;
    let separator = if text.contains(". ") || !text.contains(", ") { ' ' } else { ',' };
    let mut line = lead.to_owned();
    for piece in text.split_inclusive(separator) {
        if line.len() > lead.len() && line.len() + piece.trim_end().len() > WIDTH {
            say!("{}", line.trim_end());
            line = continuation.to_owned() + piece.trim_start();
        } else {
            line += piece;
        }
    }
    say!("{line}");
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_u64().map_or(number.to_string(), count),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        Value::Object(fields) if fields.values().all(|value| value == 0) => "none".into(),
        Value::Object(fields) => {
            let field =
                |(name, value): (&String, _)| format!("{} {}", name.replace('_', " "), text(value));
            fields.iter().map(field).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    }
}

/// `1000`, `64K`, or `unlimited` for more than any memory.
pub(crate) fn count(number: u64) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    match units.into_iter().find(|&(shift, _)| number > 0 && number.trailing_zeros() >= shift) {
        _ if number >= 1 << 62 => "unlimited".into(),
        Some((shift, unit)) => format!("{}{unit}", number >> shift),
        None => number.to_string(),
    }
}
