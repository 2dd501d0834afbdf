//! The transports, with peer-failure detection on.

use crate::bench::row::Role::{Baseline, Limit, Ours};
use crate::bench::row::Target::{All, Bound, Costs, Times};
use crate::bench::row::{Heat, OURS, Unit};
use crate::bench::ucx::{Settings, TCP_TUNED};

const UCX: Settings = ("UCX", "");
const SHM: &str = "-x posix -d memory";
const TCP: &str = "-x tcp -d lo";
const MIB: usize = 1 << 20;

pub(super) fn heats() -> Vec<Heat> {
    // Both take the same flags.
    let pair = |name: &str, unit, flags: String, bytes, settings: &[Settings]| {
        let heat = Heat::of(format!("uct/{name}"), unit).perftest(format!("{flags} -s {bytes}"));
        heat.ucx_perftest(settings, &flags, bytes)
    };
    let killed = |transport: &str| {
        Heat::of(format!("uct/{transport}/killed_peer"), Unit::cost("ms", "worst_ms"))
            .probe(OURS, Ours, format!("killed-peer {transport}"))
            .target(Bound(100.0))
            .anywhere()
            .seldom()
    };
    vec![
        pair("shm/am_lat/8", Unit::MICROS, format!("-t am_lat {SHM}"), 8, &[UCX])
            .probe("bare line", Limit, "latency 8")
            .target(All(vec![Times(1.0, "UCX"), Costs(1.15, "bare")])),
        pair("shm/am_bw/8", Unit::MILLION_PER_S, format!("-t am_bw {SHM}"), 8, &[UCX])
            .probe("bare ring", Limit, "stream 8")
            .target(Times(2.0, "UCX")),
        Heat::of("uct/shm/progress/256_idle_peers", Unit::cost("ns", "ns"))
            .probe(OURS, Ours, "idle-progress 256")
            .probe("one peer", Baseline, "idle-progress 1")
            .target(Costs(2.0, "one peer"))
            .anywhere(),
        killed("shm"),
        pair("tcp/am_lat/8", Unit::MICROS, format!("-t am_lat {TCP}"), 8, &[UCX])
            .probe("bare socket", Limit, "tcp-latency 8")
            .target(All(vec![Times(1.0, "UCX"), Costs(1.2, "bare")])),
        pair("tcp/am_bw/8", Unit::MILLION_PER_S, format!("-t am_bw {TCP}"), 8, &[UCX])
            .probe("bare socket", Limit, "tcp-stream 8")
            .target(Times(5.0, "UCX")),
        pair(
            "tcp/put_bw/1M",
            Unit::GB_PER_S,
            format!("-t put_bw -D zcopy {TCP}"),
            MIB,
            &[UCX, TCP_TUNED],
        )
        .probe("bare socket", Limit, "tcp-stream 1M")
        .target(Times(0.85, "bare")),
        killed("tcp"),
    ]
}
