//! ucp with its defaults and failure detection on, against UCX at its best and with that off.

use crate::bench::row::Role::{Baseline, Limit, Ours};
use crate::bench::row::Target::{All, Any, Bound, Costs, Near, Times};
use crate::bench::row::{Heat, OURS, Unit, size_name};
use crate::bench::ucx;

const LARGE: [usize; 4] = [64 << 10, 1 << 20, 16 << 20, 64 << 20];

/// rucx and each setting of UCX on one test.
fn duel(transport: &str, test: &str, bytes: usize, unit: Unit) -> Heat {
    Heat::of(format!("ucp/{transport}/{test}/{}", size_name(bytes)), unit)
        .perftest(format!("-t {test} -x {transport} -s {bytes}"))
        .ucx_perftest(&ucx::settings(transport, test), &format!("-t {test}"), bytes)
}

pub(super) fn heats() -> Vec<Heat> {
    let latency = |transport| duel(transport, "tag_lat", 8, Unit::MICROS);
    let rate = |transport| duel(transport, "tag_bw", 8, Unit::MILLION_PER_S);
    let bandwidth = |transport, bytes| duel(transport, "tag_bw", bytes, Unit::GB_PER_S);
    let footprint = |transport: &str, kib| {
        Heat::of(format!("ucp/{transport}/idle_endpoint"), Unit::cost("KiB", "kib"))
            .probe(OURS, Ours, format!("idle-endpoint {transport}"))
            .target(Bound(kib))
            .anywhere()
            .seldom()
    };
    let mut heats = vec![
        latency("shm")
            .probe("bare line", Limit, "latency 8")
            .target(Any(vec![Times(1.2, "UCX"), Costs(1.15, "bare")])),
        rate("shm").probe("bare ring", Limit, "stream 8").target(Times(2.0, "UCX")),
    ];
    heats.extend(LARGE.map(|bytes| {
        bandwidth("shm", bytes)
            .probe("bare ring", Limit, format!("stream {bytes}"))
            .target(All(vec![Times(1.0, "UCX"), Near(Times(1.7, "UCX default").into())]))
    }));
    heats.extend(LARGE.map(|bytes| {
        Heat::of(format!("ucp/shm/allocated/{}", size_name(bytes)), Unit::GB_PER_S)
            .perftest(format!("-t tag_bw -x shm --allocated -s {bytes}"))
            .probe("memcpy", Limit, format!("memcpy {bytes}"))
            .target(Times(0.85, "memcpy"))
    }));
    heats.extend(["posted", "unexpected"].map(|queue| {
        Heat::of(format!("ucp/shm/match/100000_{queue}"), Unit::cost("ns", "ns"))
            .probe(OURS, Ours, format!("matching {queue} 100000"))
            .probe("at depth 10", Baseline, format!("matching {queue} 10"))
            .target(Costs(3.0, "at depth 10"))
            .anywhere()
    }));
    heats.extend([
        footprint("shm", 64.0),
        latency("tcp")
            .probe("bare socket", Limit, "tcp-latency 8")
            .target(Any(vec![Times(1.1, "UCX"), Costs(1.15, "bare")])),
        rate("tcp").probe("bare socket", Limit, "tcp-stream 8").target(Times(5.0, "UCX")),
    ]);
    heats.extend(LARGE.map(|bytes| {
        bandwidth("tcp", bytes)
            .probe("bare socket", Limit, format!("tcp-stream {bytes}"))
            .target(Any(vec![Times(1.3, "UCX"), Times(0.9, "bare")]))
    }));
    heats.push(footprint("tcp", 16.0));
    heats
}
