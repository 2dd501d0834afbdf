//! Lists of transports and devices in UCX's syntax: `all`, `a,b`, or `^a,b` for all but those.

use super::spelling::is_blank;
use super::transports::{TransportInfo, canonical_transport};
use super::{Kind, Problem, clean, nearest_name};

/// UCX's transports that rucx does not have.
#[rustfmt::skip]
const UNSUPPORTED: &[&str] = &[
    "cma", "knem", "gdr_copy", "rocm", "rocm_copy", "rocm_ipc",
    "rocm_gdr", "ze", "ze_copy", "ze_ipc", "ze_gdr", "gaudi", "gaudi_gdr", "gga", "gga_mlx5",
    "rc_gda", "ugni", "ugni_rdma", "ugni_smsg", "ugni_udt", "rdmacm", "sockcm",
];

/// UCX's names for the ways to move GPU memory. In rucx they are not transports.
const CUDA: [&str; 3] = ["cuda", "cuda_copy", "cuda_ipc"];

/// UCX's inter-node transports that rucx lacks, and the substitute that keeps a job on the same
/// network.
const SUBSTITUTES: [(&str, &str); 4] =
    [("dc", "rc"), ("dc_x", "rc"), ("dc_mlx5", "rc"), ("srd", "tcp")];
/// The most names that a list of devices may stand for.
const MAX_DEVICES: usize = 4096;

#[derive(Clone, Debug)]
struct List {
    excludes: bool,
    names: Vec<String>,
}

impl List {
    fn parse(text: &str) -> Result<Self, Problem> {
        let (excludes, rest) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let mut names = Vec::new();
        for item in rest.split(|c| c == ',' || c == ';' || is_blank(c)).map(clean) {
            let name = if excludes { clean(item.trim_start_matches('^')) } else { item };
            if name.contains('^') {
                return Err("`^` must come first, and then applies to the whole list".into());
            }
            // UCX's backslash, which turns aliases off, makes no difference here.
            let name = name.trim_start_matches('\\');
            names.extend((!name.is_empty()).then(|| name.to_ascii_lowercase()));
        }
        let list = Self { excludes, names };
        match (list.has("all"), excludes) {
            (true, true) => Err("it excludes everything".into()),
            (false, _) if !list.names.is_empty() => Ok(list),
            _ => Ok(Self { excludes: true, names: Vec::new() }),
        }
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    }
}

/// The transports that the setting `TLS` allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transports {
    names: Vec<&'static str>,
    has_cuda_ipc: bool,
}

impl Transports {
    /// Whether the transport that rucx or UCX calls `name` is among them.
    pub(super) fn allows(&self, name: &str) -> bool {
        canonical_transport(name).is_some_and(|name| self.names.contains(&name))
    }

    /// Their names.
    pub fn names(&self) -> &[&'static str] {
        &self.names
    }

    /// Whether GPU memory may move between processes by CUDA IPC. As in UCX, it may not if `cuda_ipc`
    /// or `cuda` is left out with `^`, or if a list has `cuda_copy` and neither of those.
    pub fn allows_cuda_ipc(&self) -> bool {
        self.has_cuda_ipc
    }
}

pub(super) struct TransportList;

impl Kind for TransportList {
    type Value = Transports;
    type Output<'a> = &'a Transports;

    fn syntax() -> String {
        let names = TransportInfo::all().iter().map(|row| format!("`{}`", row.name()));
        let names = Vec::from_iter(names).join(", ");
        format!("`all`, a list of names from {names}, or `^` and those to leave out")
    }

    fn parse(text: &str, warnings: &mut Vec<String>) -> Result<Transports, Problem> {
        let mut list = List::parse(text)?;
        for (lacking, substitute) in SUBSTITUTES {
            if list.has(lacking) && !list.excludes && !list.has(substitute) {
                warnings.push(format!("rucx has no `{lacking}`, and uses `{substitute}` instead"));
                list.names.push(substitute.into());
            }
            list.names.retain(|name| name != lacking);
        }
        // `ud:aux` asks UCX to use a transport only for setting up another.
        let names = list.names.iter().filter(|name| !name.ends_with(":aux"));
        let names = names.filter(|name| !CUDA.contains(&name.as_str()));
        for name in names.filter(|name| canonical_transport(name).is_none()) {
            if UNSUPPORTED.contains(&name.as_str()) {
                tracing::info!("rucx has no transport `{name}`; skipping it");
            } else {
                let nearest =
                    nearest_name(name, TransportInfo::all().iter().flat_map(TransportInfo::names));
                let hint = nearest.map(|name| format!(" (did you mean `{name}`?)"));
                warnings.push(format!("{name:?} is not a transport{}", hint.unwrap_or_default()));
            }
        }
        let allowed = TransportInfo::all().iter().filter(|row| match list.excludes {
            true => !row.is_excluded(|name| list.has(name)),
            false => row.names().any(|name| list.has(name)),
        });
        let allowed: Vec<_> = allowed.map(TransportInfo::name).collect();
        if allowed.is_empty() {
            warnings.push("it leaves no transport that rucx has".into());
            return Err(warnings.join("; "));
        }
        let names_ipc = list.has("cuda_ipc") || list.has("cuda");
        let has_cuda_ipc =
            if list.excludes { !names_ipc } else { names_ipc || !list.has("cuda_copy") };
        Ok(Transports { names: allowed, has_cuda_ipc })
    }

    fn get(value: &Transports) -> &Transports {
        value
    }
}

/// The network devices that the setting `NET_DEVICES` allows.
#[derive(Clone, Debug)]
pub struct Devices(List);

impl Devices {
    /// Whether the device called `name`, such as `eth0` or `mlx5_0:1`, is among them.
    pub(super) fn allows(&self, name: &str) -> bool {
        let adapter = name.split_once(':').map_or(name, |(adapter, _port)| adapter);
        (self.0.has(name) || self.0.has(adapter)) != self.0.excludes
    }

    /// The names that were asked for, in lower case. There are none for `all` or a `^` list.
    pub fn requested(&self) -> &[String] {
        if self.0.excludes { &[] } else { &self.0.names }
    }
}

pub(super) struct DeviceList;

impl Kind for DeviceList {
    type Value = Devices;
    type Output<'a> = &'a Devices;

    fn syntax() -> String {
        "`all`, a list of names that may hold a range such as `[0-3]`, or `^` and those to leave out".into()
    }

    fn parse(text: &str, warnings: &mut Vec<String>) -> Result<Devices, Problem> {
        let List { excludes, names: patterns } = List::parse(text)?;
        let mut names = Vec::new();
        for pattern in patterns {
            if pattern.contains(|c: char| c.is_control() || "=\"'".contains(c)) {
                return Err(format!("{pattern:?} is not the name of a device"));
            }
            match split_range(&pattern) {
                Some((start, numbers, end)) => {
                    let expanded = numbers.map(|number| format!("{start}{number}{end}"));
                    names.extend(expanded.take(MAX_DEVICES + 1));
                }
                None if pattern.contains(['*', '?', '[', ']']) => {
                    warnings.push(format!(
                        "{pattern:?} matches no device; the only pattern is a range such as `[0-3]`"
                    ));
                    names.push(pattern);
                }
                None => names.push(pattern),
            }
            if names.len() > MAX_DEVICES {
                return Err(format!("it names more than {MAX_DEVICES} devices"));
            }
        }
        Ok(Devices(List { excludes, names }))
    }

    fn get(value: &Devices) -> &Devices {
        value
    }
}

/// The parts of `mlx5_[0-3]:1`.
fn split_range(pattern: &str) -> Option<(&str, std::ops::RangeInclusive<u32>, &str)> {
    let (start, rest) = pattern.split_once('[')?;
    let (range, end) = rest.split_once(']')?;
    let (first, last) = range.split_once('-')?;
    let numbers = first.parse().ok()?..=last.parse().ok()?;
    (!numbers.is_empty()).then_some((start, numbers, end))
}
