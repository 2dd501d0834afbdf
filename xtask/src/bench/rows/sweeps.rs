//! Tags, active messages, put and get from 8 B to 256 MiB, through Rust and through libucp.

use super::{SWEEP, limit};
use crate::bench::row::{Heat, Role, Row, Unit};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// One process pair runs each list. The cores seldom stay put for a whole sweep.
const SMALL: [usize; 7] = [8, 64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB];
const LARGE: [usize; 4] = [256 * KIB, MIB, 4 * MIB, 16 * MIB];
/// Each takes about a second, and has a process pair to itself.
const HUGE: [usize; 2] = [64 * MIB, 256 * MIB];

/// A series, and its test.
const TESTS: [(&str, &str); 6] = [
    ("tag_lat", "tag_lat"),
    ("tag_bw", "tag_bw"),
    ("am_lat", "ucp_am_lat"),
    ("am_bw", "ucp_am_bw"),
    ("put_bw", "ucp_put_bw"),
    ("get_bw", "ucp_get"),
];

pub(super) fn heats() -> Vec<Heat> {
    let mut heats = Vec::new();
    for (transport, memory) in [("shm", "heap"), ("shm", "allocated"), ("tcp", "heap")] {
        let is_allocated = memory == "allocated";
        for (name, test) in TESTS.into_iter().filter(|it| !is_allocated || !it.0.starts_with("am"))
        {
            let (series, is_latency) =
                (format!("{SWEEP}{transport}/{memory}/{name}"), name.ends_with("lat"));
            let (unit, window) = if is_latency { (Unit::MICROS, 1) } else { (Unit::GB_PER_S, 32) };
            let [ours, theirs] = if is_allocated { ["--allocated", "-a"] } else { [""; 2] };
            let heat = |sizes: &[usize]| {
                // A short message crosses a ring wherever it comes from.
                let is_one_copy = is_allocated && (name != "tag_bw" || sizes != SMALL);
                let (label, probe) = limit(transport, is_one_copy, is_latency);
                Heat::new(sizes.iter().map(|&bytes| Row::sized(&series, bytes, unit)))
                    .perftest(format!("-t {test} -x {transport} -O {window} {ours}"))
                    .ucp_peer(transport, &format!("-t {test} {theirs}"))
                    .probe(label, Role::Limit, probe)
                    .brief()
            };
            heats.extend([heat(&SMALL), heat(&LARGE)]);
            heats.extend(HUGE.map(|bytes| heat(&[bytes]).seldom()));
        }
    }
    heats
}
