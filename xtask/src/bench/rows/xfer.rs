//! The transfer engine with its defaults, against NIXL and Mooncake tuned by hand.

use crate::bench::row::Role::{self, Limit, Ours};
use crate::bench::row::Target::{Bound, Times};
use crate::bench::row::{Heat, OURS, Unit};
use crate::install::Peer;
use crate::{isolated, paths};

const BATCH: Unit = Unit::cost("µs", "median_us");

/// A test, its pieces as `rucx-probe` takes them, and its targets on one host and over tcp.
const TESTS: [(&str, &str, f64, f64); 3] = [
    ("blocks", "16384 512 1024 1024", 1.2, 1.5),
    ("rows", "656 2048 131072 2048", 3.0, 10.0),
    ("bulk", "268435456 1 1 1", 1.1, 1.2),
];

pub(super) fn heats() -> Vec<Heat> {
    let mut heats = Vec::new();
    for (test, pieces, on_one_host, over_tcp) in TESTS {
        let ours = |name: &str, flags: &str| {
            Heat::of(format!("xfer/{name}/{test}"), BATCH)
                .perftest(format!("-t xfer_{test} {flags}"))
        };
        let memcpy = |heat: Heat| heat.probe("memcpy", Limit, format!("memcpy-pieces {pieces}"));
        let nixl = format!("nixl {test} --prepared");
        // Mooncake's wheel has only TCP, so on one host it is no rival.
        let tcp = peer(ours("tcp", "-x tcp"), "tuned NIXL", format!("{nixl} --tcp"));
        heats.extend([
            memcpy(peer(ours("shm", "-x shm"), "tuned NIXL", nixl))
                .target(Times(on_one_host, "tuned")),
            peer(tcp, "tuned Mooncake", format!("mooncake {test}"))
                .target(Times(over_tcp, "tuned")),
            memcpy(ours("allocated", "-x shm --allocated")).target(Times(0.8, "memcpy")).anywhere(),
        ]);
    }
    heats.extend(["shm", "tcp"].map(|transport| {
        Heat::of(format!("xfer/{transport}/killed_target"), Unit::cost("ms", "worst_ms"))
            .probe(OURS, Ours, format!("killed-target {transport}"))
            .target(Bound(1000.0))
            .anywhere()
            .seldom()
    }));
    heats
}

fn peer(heat: Heat, label: &'static str, arguments: String) -> Heat {
    // Its start and its checks take seconds, and a figure is already a median of batches.
    heat.seldom().program((label, Role::Peer, Some(Peer::Xfer)), move |lab, _| {
        let mut python = isolated::command(Peer::Xfer.prefix()?.join("bin/python"));
        python.arg(paths::root().join("bench/peers/xfer_peers.py")).args(arguments.split(' '));
        python.arg(format!("--seconds={}", lab.time.as_secs_f64()));
        python.arg("--cpus").args(lab.cpus.map(|cpu| cpu.to_string()));
        Ok(python)
    })
}
