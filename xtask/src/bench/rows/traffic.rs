//! The cases that benchmarks tend to flatter. In all of them, each buffer is written before its
//! send, and read after its receive.

use crate::bench::row::{Heat, Row, Unit};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const P99: Unit = Unit::cost("µs", "p99_us");

pub(super) fn heats() -> Vec<Heat> {
    ["shm", "tcp"].into_iter().flat_map(over).collect()
}

fn over(transport: &str) -> [Heat; 6] {
    let rows = |name: &str, sizes: &[usize], unit: fn(usize) -> Unit| {
        let series = format!("traffic/{transport}/{name}");
        Vec::from_iter(sizes.iter().map(|&bytes| Row::sized(&series, bytes, unit(bytes))))
    };
    let rate = |bytes| if bytes < KIB { Unit::MILLION_PER_S } else { Unit::GB_PER_S };
    let heat = |rows: Vec<Row>, ranks: usize, flags: &str| {
        Heat::new(rows)
            .perftest_on(ranks, format!("{flags} -x {transport}"))
            .ucp_peer(transport, &format!("{flags} -r {ranks}"))
    };
    let mut latencies = rows("latency", &[8, 64 * KIB], |_| Unit::MICROS);
    latencies.extend(rows("latency_p99", &[8, 64 * KIB], |_| P99));
    [
        heat(latencies, 2, "-t traffic_lat"),
        heat(rows("sleeping", &[8, 64 * KIB], |_| Unit::MICROS), 2, "-t traffic_wakeup"),
        heat(rows("one_way", &[8, 4 * KIB, 64 * KIB, MIB], rate), 2, "-t traffic_bw"),
        heat(rows("both_ways", &[8, 64 * KIB, MIB], rate), 2, "-t traffic_duplex"),
        heat(rows("7_senders", &[8, 64 * KIB], rate), 8, "-t traffic_bw"),
        heat(rows("2_threads", &[8, 64 * KIB], rate), 2, "-t traffic_bw -T 2"),
    ]
}
