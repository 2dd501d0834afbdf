//! The kinds of value that a setting can have: how each is typed, parsed and handed out.

use std::marker::PhantomData;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::spelling::{clean, unquote};
use super::{Problem, units};

/// A kind of value. `parse` receives the result of `trim`.
pub(super) trait Kind {
    /// What a `Config` keeps.
    type Value: Clone;
    /// What its getter returns.
    type Output<'a>;
    const IS_SECRET: bool = false;

    fn trim(text: &str) -> &str {
        clean(text)
    }
    /// Completes "expected ...".
    fn syntax() -> String;
    fn parse(text: &str, warnings: &mut Vec<String>) -> Result<Self::Value, Problem>;
    fn get(value: &Self::Value) -> Self::Output<'_>;
}

/// Implements [`Kind`] for a value that is handed out by copy.
macro_rules! copied_kind {
    ($kind:ty => $value:ty, $syntax:expr, $parse:expr) => {
        impl Kind for $kind {
            type Value = $value;
            type Output<'a> = $value;

            fn syntax() -> String {
                $syntax.to_owned()
            }

            fn parse(text: &str, _: &mut Vec<String>) -> Result<$value, Problem> {
                $parse(text)
            }

            fn get(value: &$value) -> $value {
                *value
            }
        }
    };
}

/// Bytes; `inf` is `usize::MAX`.
pub(super) struct Size;
copied_kind!(Size => usize, "a size such as `8192`, `8K` or `2 MiB`, or `inf`", units::size);

/// A duration above zero.
pub(super) struct Timeout;
copied_kind!(Timeout => Duration, "a time such as `500ms`, `10s` or `2m`, up to a day", timeout);

fn timeout(text: &str) -> Result<Duration, Problem> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
    let time = units::duration(text)?;
    allowed.contains(&time).then_some(time).ok_or("it is not between 1 ms and a day".into())
}

/// A duration above zero; `inf` is `Duration::MAX`.
pub(super) struct TimeoutOrNever;
copied_kind!(
    TimeoutOrNever => Duration,
    "a time such as `500ms`, `10s` or `2m`, up to a day, or `inf`",
    |text| if units::is_infinite(text) { Ok(Duration::MAX) } else { timeout(text) }
);

/// TCP ports, or `None` for those that the kernel hands out.
pub(super) struct PortRange;

impl Kind for PortRange {
    type Value = Option<RangeInclusive<u16>>;
    type Output<'a> = Self::Value;

    fn syntax() -> String {
        "a range such as `40000-40100`, one port, or `0`".into()
    }

    fn parse(text: &str, _: &mut Vec<String>) -> Result<Self::Value, Problem> {
        let (first, last) = text.split_once(['-', '–', ':', ' ']).unwrap_or((text, text));
        let port = |text: &str| {
            let text = text.trim_matches(|c: char| c.is_whitespace() || "-–".contains(c));
            text.parse::<u16>().map_err(|_| format!("{text:?} is not a port"))
        };
        match (port(first)?, port(last)?) {
            (0, 0) => Ok(None),
            (first, last) if first <= last => Ok(Some(first.max(1)..=last)),
            _ => Err("it ends before it starts".into()),
        }
    }

    fn get(value: &Self::Value) -> Self::Value {
        value.clone()
    }
}

/// The IP versions that the setting `TCP_AF_PRIO` allows, in its order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Families {
    ipv4: Option<usize>,
    ipv6: Option<usize>,
}

impl Families {
    /// The place of `ip`'s version in the list, if it is there.
    pub fn rank(self, ip: IpAddr) -> Option<usize> {
        if ip.is_ipv4() { self.ipv4 } else { self.ipv6 }
    }
}

copied_kind!(Families => Families, "a list of `inet` and `inet6`", families);

fn families(text: &str) -> Result<Families, Problem> {
    let mut families = Families::default();
    for (rank, name) in text.split(',').map(clean).filter(|name| !name.is_empty()).enumerate() {
        match name.to_ascii_lowercase().as_str() {
            "inet" => families.ipv4.get_or_insert(rank),
            "inet6" => families.ipv6.get_or_insert(rank),
            _ => return Err(format!("{name:?} is not an address family")),
        };
    }
    (families != Families::default()).then_some(families).ok_or("it is empty".into())
}

/// Yes or no.
pub(super) struct Flag;
copied_kind!(Flag => bool, "`yes` or `no` (also `y`, `on`, `true`, `1` and their opposites)", flag);

fn flag(text: &str) -> Result<bool, Problem> {
    match text.to_ascii_lowercase().as_str() {
        "y" | "yes" | "on" | "true" | "1" => Ok(true),
        "n" | "no" | "off" | "false" | "0" => Ok(false),
        _ => Err("it is neither yes nor no".into()),
    }
}

/// A flag for a best-effort feature, which also accepts `try`.
pub(super) struct Attempt;
copied_kind!(Attempt => bool, "`try` (also `yes`) or `no`", attempt);

fn attempt(text: &str) -> Result<bool, Problem> {
    if text.eq_ignore_ascii_case("try") { Ok(true) } else { flag(text) }
}

/// An InfiniBand partition key without its full-membership bit.
pub(super) struct Partition;
copied_kind!(Partition => u16, "a key from `0x1` to `0x7fff`; a 16th bit is ignored", partition);

fn partition(text: &str) -> Result<u16, Problem> {
    let text = text.to_ascii_lowercase();
    let key = text.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
    match key.ok_or("it is not `0x` and up to four hexadecimal digits")? & 0x7fff {
        0 => Err("no partition has the number 0".into()),
        number => Ok(number),
    }
}

/// How much to log, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LogLevel {
    /// Nothing.
    Off,
    /// Failures.
    Error,
    /// Also what is probably a mistake.
    Warn,
    /// Also choices, such as that of a transport.
    Info,
    /// Also connections and protocol steps.
    Debug,
    /// Everything.
    Trace,
}

pub(super) struct Level;
copied_kind!(Level => LogLevel, "`off`, `error`, `warn`, `info`, `debug` or `trace`", level);

fn level(text: &str) -> Result<LogLevel, Problem> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "off" | "none" | "fatal" => LogLevel::Off,
        "error" => LogLevel::Error,
        "warn" | "warning" => LogLevel::Warn,
        "diag" | "info" => LogLevel::Info,
        "debug" => LogLevel::Debug,
        "trace" | "req" | "data" | "async" | "func" | "poll" => LogLevel::Trace,
        _ => return Err("there is no such level".into()),
    })
}

/// Whom a transfer engine, or a bootstrap that has no unique id, admits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Admission {
    /// This user on this host, and whoever proves the secret.
    User,
    /// Also any peer that has this setting too.
    Anyone,
}

copied_kind!(Admission => Admission, "`user` or `anyone`", admission);

fn admission(text: &str) -> Result<Admission, Problem> {
    match text.to_ascii_lowercase().as_str() {
        "user" => Ok(Admission::User),
        "anyone" => Ok(Admission::Anyone),
        _ => Err("there is no such choice".into()),
    }
}

/// A size at which a protocol changes, which may differ within a host and between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Threshold {
    intra_host: Option<usize>,
    inter_host: Option<usize>,
}

impl Threshold {
    /// The size in bytes for a peer on this host or another: `None` for `auto`, and
    /// `usize::MAX` for `inf`.
    pub fn bytes(self, same_host: bool) -> Option<usize> {
        if same_host { self.intra_host } else { self.inter_host }
    }
}

copied_kind!(
    Threshold => Threshold,
    "a size such as `8K`, `inf` or `auto`, or one for each case as in `intra:8K,inter:64K`",
    threshold
);

fn threshold(text: &str) -> Result<Threshold, Problem> {
    let (mut general, mut intra, mut inter) = (None, None, None);
    for item in text.split(',').map(clean).filter(|item| !item.is_empty()) {
        let (scope, size) = item.split_once(':').unwrap_or(("", item));
        let slot = match scope.trim().to_ascii_lowercase().as_str() {
            "" => &mut general,
            "intra" => &mut intra,
            "inter" => &mut inter,
            _ => return Err(format!("{scope:?} is neither `intra` nor `inter`")),
        };
        // UCX reads this as the largest size.
        let size = if size.trim() == "-1" { "inf" } else { size.trim() };
        if slot.replace(Auto::<Size>::parse(size, &mut Vec::new())?).is_some() {
            return Err("it gives two sizes for the same case".into());
        }
    }
    Ok(Threshold {
        intra_host: intra.or(general).flatten(),
        inter_host: inter.or(general).flatten(),
    })
}

/// A whole number from `MIN` to `MAX`.
pub(super) struct Count<T, const MIN: u32, const MAX: u32>(PhantomData<T>);

impl<T, const MIN: u32, const MAX: u32> Kind for Count<T, MIN, MAX>
where
    T: TryFrom<u32> + Copy + std::fmt::Debug + 'static,
{
    type Value = T;
    type Output<'a> = T;

    fn syntax() -> String {
        format!("a number from {MIN} to {MAX}")
    }

    fn parse(text: &str, _: &mut Vec<String>) -> Result<T, Problem> {
        let number: i128 = text.parse().map_err(|_| "it is not a whole number")?;
        let number = u32::try_from(number).ok().filter(|number| (MIN..=MAX).contains(number));
        number.and_then(|number| number.try_into().ok()).ok_or("it is out of range".into())
    }

    fn get(value: &T) -> T {
        *value
    }
}

/// `K`, or `None` for the word `auto` (if `AUTO`) or for nothing (if not).
pub(super) struct Maybe<K, const AUTO: bool>(PhantomData<K>);
pub(super) type Auto<K> = Maybe<K, true>;
pub(super) type Optional<K> = Maybe<K, false>;

impl<K: Kind, const AUTO: bool> Kind for Maybe<K, AUTO> {
    type Value = Option<K::Value>;
    type Output<'a> = Option<K::Output<'a>>;

    fn syntax() -> String {
        K::syntax() + if AUTO { ", or `auto`" } else { "" }
    }

    fn parse(text: &str, warnings: &mut Vec<String>) -> Result<Self::Value, Problem> {
        let absent = text.eq_ignore_ascii_case(if AUTO { "auto" } else { "" });
        (!absent).then(|| K::parse(text, warnings)).transpose()
    }

    fn get(value: &Self::Value) -> Self::Output<'_> {
        value.as_ref().map(K::get)
    }
}

/// Any text, or nothing.
pub(super) struct Text;

impl Kind for Text {
    type Value = String;
    type Output<'a> = Option<&'a str>;

    fn trim(text: &str) -> &str {
        unquote(text)
    }

    fn syntax() -> String {
        "any text; letter case matters".into()
    }

    fn parse(text: &str, _: &mut Vec<String>) -> Result<String, Problem> {
        Ok(text.into())
    }

    fn get(value: &String) -> Option<&str> {
        (!value.is_empty()).then_some(value)
    }
}

/// Text that is never shown.
pub(super) struct Secret;

impl Kind for Secret {
    type Value = String;
    type Output<'a> = Option<&'a [u8]>;
    const IS_SECRET: bool = true;

    fn trim(text: &str) -> &str {
        Text::trim(text)
    }

    fn syntax() -> String {
        Text::syntax()
    }

    fn parse(text: &str, _: &mut Vec<String>) -> Result<String, Problem> {
        Ok(text.into())
    }

    fn get(value: &String) -> Option<&[u8]> {
        Text::get(value).map(str::as_bytes)
    }
}

/// A host and perhaps a port, or nothing.
pub(super) struct RootAddress;

impl Kind for RootAddress {
    type Value = Option<(String, Option<u16>)>;
    type Output<'a> = Option<(&'a str, Option<u16>)>;

    fn syntax() -> String {
        "a host with an optional port, such as `node1`, `10.0.0.1:7000` or `[fd00::1]:7000`".into()
    }

    fn parse(text: &str, _: &mut Vec<String>) -> Result<Self::Value, Problem> {
        let parsed = (!text.is_empty()).then(|| units::host(text)).transpose()?;
        Ok(parsed.map(|(host, port)| (host.to_owned(), port)))
    }

    fn get(value: &Self::Value) -> Self::Output<'_> {
        value.as_ref().map(|(host, port)| (host.as_str(), *port))
    }
}
