//! The transfer engine with its defaults, against NIXL and Mooncake tuned by hand.

use crate::bench::programs;
use crate::bench::row::Role::{self, Limit, Ours};
use crate::bench::row::Target::{AtMost, Times};
use crate::bench::row::{OURS, Runs, Unit};
use crate::install::Peer;

pub(super) const NIXL: (&str, Role) = ("tuned NIXL", Role::Peer);

/// A test, its pieces as `rucx-probe` takes them, and its targets on one host and over tcp.
pub(super) const TESTS: [(&str, &str, f64, f64); 3] = [
    ("blocks", "16384 512 1024 1024", 1.2, 1.5),
    ("rows", "656 2048 131072 2048", 3.0, 10.0),
    ("bulk", "268435456 1 1 1", 1.1, 1.2),
];

pub(super) fn rows() -> Vec<Runs> {
    let mut rows = Vec::new();
    for (test, pieces, on_one_host, over_tcp) in TESTS {
        let ours = |name: &str, flags: &str| {
            Runs::of(format!("xfer/{name}/{test}"), Unit::MICROS)
                .perftest(1, format!("--pair -t xfer_{test} {flags}"))
        };
        let memcpy = |row: Runs| row.probe("memcpy", Limit, format!("memcpy-pieces {pieces}"));
        let nixl = format!("nixl {test} --prepared");
        // Mooncake's wheel has only TCP, so on one host it is no rival.
        let tcp = python(ours("tcp", "-x tcp"), NIXL, &format!("{nixl} --tcp"));
        rows.extend([
            memcpy(python(ours("shm", "-x shm"), NIXL, &nixl)).target(Times(on_one_host)),
            python(tcp, ("tuned Mooncake", Role::Peer), &format!("mooncake {test}"))
                .target(Times(over_tcp)),
            memcpy(ours("allocated", "-x shm --allocated")).target(Times(0.8)),
        ]);
    }
    for (test, ..) in TESTS {
        for (name, flag) in [("", ""), ("tcp/", " --tcp")] {
            let row = Runs::of(format!("xfer/nixl_on_libucp/{name}{test}"), Unit::MICROS);
            let arguments = format!("nixl {test} --prepared{flag}");
            let libraries = [(OURS, Ours), NIXL].into_iter();
            rows.push(
                libraries.fold(row.target(Times(1.0)), |row, who| python(row, who, &arguments)),
            );
        }
    }
    rows.extend(["shm", "tcp"].map(|transport| {
        Runs::of(format!("xfer/{transport}/killed_target"), Unit::cost("ms", "worst_ms"))
            .probe(OURS, Ours, format!("killed-target {transport}"))
            .target(AtMost(1000.0))
            .seldom()
    }));
    rows
}

/// Adds `xfer_peers.py ARGUMENTS`. As a contender of ours, it has `libucp` preloaded.
fn python(row: Runs, who: (&'static str, Role), arguments: &str) -> Runs {
    row.script(
        who,
        Peer::Xfer,
        format!("xfer_peers.py {arguments}"),
        ("LD_PRELOAD", programs::libucp),
    )
}
