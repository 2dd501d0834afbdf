//! The table of settings. `rucx info -c` and `docs/settings.md` come from it.
//!
//! A row is `"NAME" [ucx] => getter: Type as Kind = "default";`, where `[ucx]` also accepts
//! `UCX_<NAME>` and the kind parses the text. After changing it, rewrite the manual with
//! `RUCX_TEST_BLESS=1 cargo test -p rucx-ucs --lib config`.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::kinds::{
    Attempt, Auto, Count, Flag, Level, Optional, Partition, PortRange, RootAddress, Secret, Size,
    Text, Timeout, TimeoutOrNever,
};
use super::selection::{DeviceList, TransportList};
use super::{Admission, Config, Devices, Families, Kind, LogLevel, Setting, Threshold, Transports};

macro_rules! settings {
    ($(
        $(#[doc = $doc:literal])+
        $name:literal $([$ucx:ident])? => $getter:ident: $output:ty as $kind:ty = $default:literal;
    )*) => {
        /// The parsed value of every setting.
        #[derive(Clone)]
        // Not outside tests, since it would show the secret.
        #[cfg_attr(test, derive(Debug))]
        pub(super) struct Values {
            $($getter: <$kind as Kind>::Value,)*
        }

        impl Values {
            pub(super) fn defaults() -> Self {
                Self {
                    $($getter: <$kind>::parse($default, &mut Vec::new())
                        .expect(concat!("the default of ", $name, " is valid")),)*
                }
            }
        }

        pub(super) static SETTINGS: &[Setting] = &[$(Setting {
            name: $name,
            default: $default,
            meaning: concat!($($doc),+),
            syntax: <$kind>::syntax,
            is_secret: <$kind>::IS_SECRET,
            trim: <$kind>::trim,
            reads_ucx_variable: !stringify!($($ucx)?).is_empty(),
            store: |values, text, warnings| {
                values.$getter = <$kind>::parse(text, warnings)?;
                Ok(())
            },
        },)*];

        impl Config {
            $(
                $(#[doc = $doc])+
                #[doc = concat!("\n\nThe setting `", $name, "`.")]
                #[inline]
                pub fn $getter(&self) -> $output {
                    <$kind>::get(&self.inner.values.$getter)
                }
            )*
        }
    };
}

settings! {
    /// The transports that may be used, by rucx's names or by UCX's.
    "TLS" [ucx] => transports: &Transports as TransportList = "all";

    /// The network devices that may be used, such as `eth0`, `mlx5_0:1` or `mlx5_[0-3]:1`. An
    /// adapter's name without a port stands for all its ports.
    "NET_DEVICES" [ucx] => net_devices: &Devices as DeviceList = "all";

    /// The ports to listen on wherever the program names none. With `0`, the kernel chooses.
    "TCP_PORT_RANGE" [ucx] => tcp_port_range: Option<RangeInclusive<u16>> as PortRange = "0";

    /// The IP versions whose addresses a worker or a unique id offers to other hosts, best first.
    "TCP_AF_PRIO" [ucx] => tcp_families: Families as Families = "inet,inet6";

    /// How much the `rucx` command and `libucp` log to standard error. Rust programs install a
    /// `tracing` subscriber instead.
    "LOG_LEVEL" [ucx] => log_level: LogLevel as Level = "warn";

    /// How long connecting to a peer may take, handshake included. With `auto`, a host may be
    /// silent for the failure timeout plus 2 s, at least 10 s, and a stopped or busy peer is waited
    /// for.
    "CONNECT_TIMEOUT" => connect_timeout_setting: Option<Duration> as Auto<Timeout> = "auto";

    /// The outage of the network or of a peer's host after which the peer counts as failed. A peer
    /// that is only stopped or busy never does. `inf` waits as long as TCP does, and so do
    /// `libucp`'s endpoints without error handling unless this is set.
    "FAILURE_TIMEOUT" => failure_timeout: Duration as TimeoutOrNever = "20s";

    /// The secret that admits another user or host to a transfer engine or a bootstrap, in place
    /// of the key file `~/.rucx/key`. Where it is set, listeners and unique ids demand it too. It
    /// is never sent or printed. Make it long and random.
    "SECRET" => secret: Option<&[u8]> as Secret = "";

    /// Whom a transfer engine or a launched bootstrap admits: with `user`, this user on this host
    /// and whoever proves the secret. With `anyone` on both sides, nothing is checked.
    "ADMIT" => admission: Admission as Admission = "user";

    /// Messages of at least this size go by rendezvous. With `auto`, the transport's attributes
    /// decide.
    "RNDV_THRESH" [ucx] => rndv_thresh: Threshold as Threshold = "auto";

    /// The memory that a worker may spend on messages that no receive has matched yet,
    /// bookkeeping included. Past it, senders wait.
    "UNEXPECTED_LIMIT" => unexpected_limit: usize as Size = "256M";

    /// The GID index of RDMA ports. With `auto`, it is chosen for each peer, RoCE v2 first.
    "IB_GID_INDEX" [ucx] => ib_gid_index: Option<u32> as Auto<Count<u32, 0, 255>> = "auto";

    /// The InfiniBand partition. With `auto`, it is the first of which the port is a full member,
    /// or else its first.
    "IB_PKEY" [ucx] => ib_partition: Option<u16> as Auto<Partition> = "auto";

    /// The service level on InfiniBand, and the Ethernet priority on RoCE. `auto` is 0.
    "IB_SL" [ucx] => ib_service_level: Option<u8> as Auto<Count<u8, 0, 15>> = "auto";

    /// The traffic class of RDMA packets, whose top six bits are the DSCP. With `auto`, RoCE v2
    /// takes the port's global class or else 106, and other fabrics take 0.
    "IB_TRAFFIC_CLASS" [ucx] => ib_traffic_class: Option<u8> as Auto<Count<u8, 0, 255>> = "auto";

    /// Whether to call `ibv_fork_init` where the kernel needs it, as those before Linux 5.12 do.
    /// A forked child then lacks the pages of registered memory.
    "IB_FORK_INIT" [ucx] => ib_fork_init: bool as Attempt = "try";

    /// Whether to use an RDMA adapter's atomic operations where it has them.
    "IB_ATOMICS" => ib_atomics: bool as Flag = "yes";

    /// Whether buffers stay registered with RDMA adapters between operations, until their pages
    /// are replaced.
    "REG_CACHE" => reg_cache: bool as Flag = "yes";

    /// Whether `libucp` yields the core to other threads while a program polls an idle worker.
    "IDLE_YIELD" => idle_yield: bool as Flag = "yes";

    /// Where rank 0 of a bootstrap listens. Needed where the launcher names no such host.
    "ROOT" => root: Option<(&str, Option<u16>)> as RootAddress = "";

    /// A name that tells this job's bootstrap from others. Ranks that have one and no `ROOT` meet
    /// on this host. `rucx run` sets it; under other launchers it comes from their job id.
    "JOB" => job: Option<&str> as Text = "";

    /// This process's rank. `rucx run` sets it; it overrides other launchers' variables.
    "RANK" => rank: Option<usize> as Optional<Count<usize, 0, 65535>> = "";

    /// The number of ranks. `rucx run` sets it; it overrides other launchers' variables.
    "SIZE" => size: Option<usize> as Optional<Count<usize, 1, 65536>> = "";
}
