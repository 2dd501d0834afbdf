//! ucp with its defaults and failure detection on, against UCX at its best and with that off.

use crate::bench::row::Target::{All, Any, Bound, Costs, Near, Times};
use crate::bench::row::{OURS, Row, Unit, size_name};
use crate::bench::ucx::{SHM_DEFAULT, SHM_TUNED, TCP_DEFAULT, TCP_TUNED};

const LARGE: [usize; 4] = [64 << 10, 1 << 20, 16 << 20, 64 << 20];

/// rucx and both settings of UCX on one test.
fn duel(layer: &str, transport: &str, test: &str, bytes: usize, unit: Unit) -> Row {
    let settings =
        if transport == "shm" { [SHM_DEFAULT, SHM_TUNED] } else { [TCP_DEFAULT, TCP_TUNED] };
    Row::new(format!("{layer}/{transport}/{test}/{}", size_name(bytes)), unit)
        .perftest(format!("-t {test} -x {transport} -s {bytes}"))
        .ucx(&settings, &format!("-t {test}"), bytes)
}

pub(super) fn rows() -> Vec<Row> {
    let latency = |transport| duel("ucp", transport, "tag_lat", 8, Unit::MICROS);
    let rate = |transport| duel("ucp", transport, "tag_bw", 8, Unit::MILLION_PER_S);
    let bandwidth = |transport, bytes| duel("ucp", transport, "tag_bw", bytes, Unit::GB_PER_S);
    let footprint = |transport: &str, kib| {
        Row::new(format!("ucp/{transport}/idle_endpoint"), Unit::cost("KiB", "kib"))
            .probe(OURS, format!("idle-endpoint {transport}"))
            .target(Bound(kib))
            .anywhere()
            .rounds(1)
    };
    let mut rows = vec![
        latency("shm")
            .probe("bare line", "line")
            .target(Any(vec![Times(1.2, "UCX"), Costs(1.15, "bare")])),
        rate("shm").probe("bare ring", "ring").target(Times(2.0, "UCX")),
    ];
    rows.extend(LARGE.map(|bytes| {
        bandwidth("shm", bytes)
            .probe("bare pipeline", format!("pipelined-copy {bytes}"))
            .target(All(vec![Times(1.0, "UCX"), Near(Times(1.7, "UCX default").into())]))
    }));
    rows.extend(LARGE.map(|bytes| {
        Row::new(format!("ucp/shm/allocated/{}", size_name(bytes)), Unit::GB_PER_S)
            .perftest(format!("-t tag_bw -x shm --allocated -s {bytes}"))
            .probe("memcpy", format!("memcpy {bytes}"))
            .target(Times(0.85, "memcpy"))
    }));
    rows.extend(["posted", "unexpected"].map(|queue| {
        Row::new(format!("ucp/shm/match/100000_{queue}"), Unit::cost("ns", "ns"))
            .probe(OURS, format!("matching {queue} 100000"))
            .probe("at depth 10", format!("matching {queue} 10"))
            .target(Costs(3.0, "at depth 10"))
            .anywhere()
    }));
    rows.extend([
        footprint("shm", 64.0),
        latency("tcp")
            .probe("bare socket", "tcp-latency 8")
            .target(Any(vec![Times(1.1, "UCX"), Costs(1.15, "bare")])),
        rate("tcp").target(Times(5.0, "UCX")),
    ]);
    rows.extend(LARGE.map(|bytes| {
        bandwidth("tcp", bytes)
            .probe("bare socket", format!("tcp-stream {bytes}"))
            .target(Any(vec![Times(1.3, "UCX"), Times(0.9, "bare")]))
    }));
    rows.push(footprint("tcp", 16.0));
    rows
}

/// Latency and bandwidth from 8 B to 256 MiB, for the plots.
pub(super) fn sweep() -> Vec<Row> {
    let sizes = || [8].into_iter().chain((6..=28).step_by(2).map(|power| 1 << power));
    let mut rows = Vec::new();
    for transport in ["shm", "tcp"] {
        for (test, unit) in [("tag_lat", Unit::MICROS), ("tag_bw", Unit::GB_PER_S)] {
            rows.extend(sizes().map(|bytes| {
                duel("sweep", transport, test, bytes, unit)
                    .target(Costs(1.05, "UCX"))
                    .point_of(format!("{transport}/{test}"), bytes)
            }));
        }
    }
    rows
}
