//! The table of transports. Settings, `libucp`, uct's components and the test suites all come from it.

use super::spelling::clean;

/// One of rucx's transports, with UCX's names for it.
#[derive(Debug)]
pub struct TransportInfo {
    name: &'static str,
    ucx_name: &'static str,
    needs_rdma: bool,
    /// UCX's aliases. Excluding one in `TLS` excludes the transport.
    aliases: &'static [&'static str],
    /// UCX's implementations of it. Excluding one leaves the others, and so the transport.
    variants: &'static [&'static str],
}

/// Invokes the macro `$callback` with `$argument` and two lists of transports: those with domains
/// of their own, and those that share the RDMA adapters.
///
/// A row is the transport's module in `rucx_uct`, its name, and UCX's names for it.
#[cfg_attr(feature = "layers", macro_export)]
macro_rules! transport_table {
    ($($callback:ident)::+ $(, $argument:tt)?) => {
        $($callback)::+! {
            $($argument:)?
            [
                loopback "self" {}
                shm "shm" { ucx_name: "posix", aliases: &["sm", "mm"], variants: &["posix", "sysv", "xpmem"] }
                tcp "tcp" {}
            ]
            [
                rc "rc" { ucx_name: "rc_verbs", aliases: &["rc_v", "rc_verbs", "ib"], variants: &["rc_x", "rc_mlx5"] }
                ud "ud" { ucx_name: "ud_verbs", aliases: &["ud_v", "ud_verbs", "ib"], variants: &["ud_x", "ud_mlx5"] }
            ]
        }
    };
}

macro_rules! transport_infos {
    ([$($_own:ident $name:literal $fields:tt)*] [$($_rdma:ident $rdma_name:literal $rdma_fields:tt)*]) => {
        &[
            $(transport_infos!($name, false, $fields),)*
            $(transport_infos!($rdma_name, true, $rdma_fields),)*
        ]
    };
    ($name:literal, $needs_rdma:literal, { $($field:ident: $value:expr),* }) => {
        TransportInfo { $($field: $value,)* needs_rdma: $needs_rdma, ..TransportInfo::named($name) }
    };
}

static TRANSPORTS: &[TransportInfo] = transport_table!(transport_infos);

impl TransportInfo {
    const fn named(name: &'static str) -> Self {
        Self { name, ucx_name: name, needs_rdma: false, aliases: &[], variants: &[] }
    }

    /// Every transport, whether or not this machine has a device for it.
    pub fn all() -> &'static [Self] {
        TRANSPORTS
    }

    /// The transport that rucx or UCX calls `name`, in any letter case.
    pub fn find(name: &str) -> Option<&'static Self> {
        let name = clean(name);
        TRANSPORTS.iter().find(|row| row.names().any(|it| it.eq_ignore_ascii_case(name)))
    }

    /// rucx's name for it, such as `rc`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The name that `libucp` reports to programs, such as `rc_verbs`.
    pub fn ucx_name(&self) -> &'static str {
        self.ucx_name
    }

    /// Whether it runs on an RDMA adapter.
    pub fn needs_rdma(&self) -> bool {
        self.needs_rdma
    }

    /// Every name that selects it.
    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.aliases.iter().chain(self.variants).copied())
    }

    /// Whether a `^` list of the names that `is_listed` leaves it out.
    pub(super) fn is_excluded(&self, is_listed: impl Fn(&str) -> bool) -> bool {
        is_listed(self.name)
            || self.aliases.iter().any(|name| is_listed(name))
            || (self.name == "shm" && is_listed("posix") && is_listed("sysv"))
    }
}

/// rucx's name for the transport that it or UCX calls `name`: `shm` for `posix`, for example.
pub fn canonical_transport(name: &str) -> Option<&'static str> {
    TransportInfo::find(name).map(TransportInfo::name)
}
