//! The transfer engine with its defaults, against NIXL and Mooncake tuned by hand.

use anyhow::Context;

use crate::bench::lab::field;
use crate::bench::row::Target::{Bound, Times};
use crate::bench::row::{OURS, Row, Unit};
use crate::install::Peer;
use crate::paths;

const BATCH: Unit = Unit::cost("µs", "median_us");

/// A test, its pieces as `rucx-probe` takes them, and its targets on one host and over tcp.
const TESTS: [(&str, &str, f64, f64); 3] = [
    ("blocks", "16384 512 1024 1024", 1.2, 1.5),
    ("rows", "656 2048 131072 2048", 3.0, 10.0),
    ("bulk", "268435456 1 1 1", 1.1, 1.2),
];

pub(super) fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (test, pieces, on_one_host, over_tcp) in TESTS {
        let ours = |name: &str, flags: &str| {
            Row::new(format!("xfer/{name}/{test}"), BATCH)
                .perftest(format!("-t xfer_{test} {flags}"))
        };
        let memcpy = |row: Row| row.probe("memcpy", format!("memcpy-pieces {pieces}"));
        let nixl = format!("nixl {test} --prepared");
        // Mooncake's wheel has only TCP, so on one host it is no rival.
        let tcp = peer(ours("tcp", "-x tcp"), "tuned NIXL", format!("{nixl} --tcp"));
        rows.extend([
            memcpy(peer(ours("shm", "-x shm"), "tuned NIXL", nixl))
                .target(Times(on_one_host, "tuned")),
            peer(tcp, "tuned Mooncake", format!("mooncake {test}"))
                .target(Times(over_tcp, "tuned")),
            memcpy(ours("allocated", "-x shm --allocated")).target(Times(0.8, "memcpy")).anywhere(),
        ]);
    }
    rows.extend(["shm", "tcp"].map(|transport| {
        Row::new(format!("xfer/{transport}/killed_target"), Unit::cost("ms", "worst_ms"))
            .probe(OURS, format!("killed-target {transport}"))
            .target(Bound(1000.0))
            .anywhere()
            .rounds(1)
    }));
    rows
}

fn peer(row: Row, label: &str, arguments: String) -> Row {
    row.contender(label, Some(Peer::Xfer), move |lab| {
        let prefix = Peer::Xfer.find().context("NIXL and Mooncake are not installed")?;
        let mut python = lab.command(prefix.join("bin/python"));
        python.arg(paths::root().join("bench/peers/xfer_peers.py")).args(arguments.split(' '));
        python.arg(format!("--seconds={}", lab.time.as_secs_f64()));
        python.arg("--cpus").args(lab.cpus.map(|cpu| cpu.to_string()));
        field(&lab.output(&mut python)?, BATCH.field)
    })
}
