//! Sizes, times and hosts, as people type them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::{Problem, clean};
use crate::{Error, Result, Status};

/// Parses `8192`, `8k`, `8KB`, `8 KiB`, `1.5M` or `inf` (`usize::MAX`). Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<usize> {
    size(clean(text)).map_err(|problem| invalid("size", text, &problem))
}

/// Parses `500ms`, `1.5 s`, `2m` or `1h`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    duration(clean(text)).map_err(|problem| invalid("time", text, &problem))
}

/// Splits `node1`, `node1:7000`, `fd00::1` or `[fd00::1]:7000` into a host and perhaps a port.
pub fn parse_host(text: &str) -> Result<(&str, Option<u16>)> {
    host(clean(text)).map_err(|problem| invalid("address", text, &problem))
}

/// As [`parse_host`], where the port must be there.
pub fn parse_host_and_port(text: &str) -> Result<(&str, u16)> {
    let (host, port) = parse_host(text)?;
    let problem = "it has no port; write `host:port`, or for IPv6 `[address]:port`";
    port.map(|port| (host, port)).ok_or_else(|| invalid("address", text, problem))
}

/// Where to listen so that peers find this host at `host:port`. Looking a name up may block.
///
/// The result is the name's first address, except in two cases that give the wildcard address: the
/// name resolves to loopback on this host alone, as Debian's host names do, or it is this host's
/// own name and does not resolve yet, as in a pod that is not ready.
pub fn resolve(text: &str) -> Result<SocketAddr> {
    let (host, port) = parse_host_and_port(text)?;
    let found = (host, port).to_socket_addrs();
    let means_loopback = host.parse::<IpAddr>().is_ok() || is_loopback_name(host);
    match found.and_then(|mut all| all.next().ok_or(std::io::ErrorKind::NotFound.into())) {
        Ok(address) if means_loopback || !address.ip().is_loopback() => Ok(address),
        Ok(SocketAddr::V6(_)) => Ok((Ipv6Addr::UNSPECIFIED, port).into()),
        Err(error) if !is_own_name(host) => {
            Err(Error::os(format_args!("resolve {text:?}"), error).with_status(Status::InvalidAddr))
        }
        _ => Ok((Ipv4Addr::UNSPECIFIED, port).into()),
    }
}

/// Whether `name` means loopback on every host.
pub(crate) fn is_loopback_name(name: &str) -> bool {
    let names = ["localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"];
    let is_number = |label: &str| label.bytes().all(|byte| byte.is_ascii_digit());
    name.split('.').any(|label| names.iter().any(|it| it.eq_ignore_ascii_case(label)))
        || name.starts_with("127.") && name.split('.').all(is_number)
}

fn is_own_name(name: &str) -> bool {
    let first_label = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    nix::unistd::gethostname()
        .is_ok_and(|own| first_label(&own.to_string_lossy()) == first_label(name))
}

fn invalid(what: &str, text: &str, problem: &str) -> Error {
    Error::new(Status::InvalidParam, format!("bad {what} {text:?}: {problem}"))
}

/// Splits off the leading number, and lowers the case of the unit.
fn quantity(text: &str) -> Result<(&str, String), Problem> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    match number.parse::<f64>() {
        Ok(_) => Ok((number, unit.trim().to_ascii_lowercase())),
        Err(_) if text.starts_with('-') => Err("it is negative".into()),
        Err(_) => Err("it does not start with a number".into()),
    }
}

/// `number` times `scale`, rounded down, without the rounding errors of floating point.
fn scaled(number: &str, scale: u64) -> Result<u64, Problem> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let part = fraction.bytes().rfold(0, |sum, digit| (sum + u64::from(digit - b'0') * scale) / 10);
    let whole = if whole.is_empty() { Some(0) } else { whole.parse::<u64>().ok() };
    whole.and_then(|n| n.checked_mul(scale)?.checked_add(part)).ok_or("it is too large".into())
}

pub(super) fn is_infinite(text: &str) -> bool {
    ["inf", "infinity", "unlimited"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

pub(super) fn size(text: &str) -> Result<usize, Problem> {
    if is_infinite(text) {
        return Ok(usize::MAX);
    }
    let (number, unit) = quantity(text)?;
    let shift = match unit.as_str() {
        "" | "b" if number.contains('.') => return Err("bytes cannot be split".into()),
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(format!("{unit:?} is not a unit of size")),
    };
    usize::try_from(scaled(number, 1 << shift)?).map_err(|_| "it is too large".into())
}

pub(super) fn duration(text: &str) -> Result<Duration, Problem> {
    const SECOND: u64 = 1_000_000_000;
    let (number, unit) = quantity(text)?;
    let nanoseconds = match unit.as_str() {
        "ns" => 1,
        "us" | "µs" => 1_000,
        "ms" => 1_000_000,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hour" | "hours" => 3600 * SECOND,
        _ => return Err(format!("{unit:?} is not a unit of time")),
    };
    scaled(number, nanoseconds).map(Duration::from_nanos)
}

pub(super) fn host(text: &str) -> Result<(&str, Option<u16>), Problem> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
    };
    let is_ipv6 = |host: &str| {
        let (address, zone) = host.split_once('%').unwrap_or((host, "none"));
        address.parse::<Ipv6Addr>().is_ok() && is_name(zone)
    };
    let (host, port) = if let Some(rest) = text.strip_prefix('[') {
        match rest.split_once(']') {
            Some((host, "")) if is_ipv6(host) => (host, None),
            Some((host, rest)) if is_ipv6(host) && rest.starts_with(':') => (host, rest.get(1..)),
            _ => return Err("brackets must hold an IPv6 address".into()),
        }
    } else if is_ipv6(text) {
        (text, None)
    } else {
        let (host, port) = text.rsplit_once(':').map_or((text, None), |(h, p)| (h.trim(), Some(p)));
        if !is_name(host) {
            return Err(format!("{host:?} is not a host name or an IP address"));
        }
        (host, port)
    };
    let port = port.map(|port| port.trim().parse().map_err(|_| format!("{port:?} is not a port")));
    Ok((host, port.transpose()?))
}
