//! The Python package: asyncio against UCXX, and the transfer engine against NIXL.

use super::xfer::{NIXL, TESTS};
use crate::bench::programs;
use crate::bench::row::Role::{self, Ours};
use crate::bench::row::Target::Times;
use crate::bench::row::{OURS, Runs, Unit};
use crate::install::Peer;

/// The share of its lead over NIXL that the engine should keep when Python calls it.
const KEPT_FROM_RUST: f64 = 0.9;

/// The progress modes in which UCXX sleeps while it is idle, as rucx does.
const UCXX_MODES: [(&str, &str); 2] = [("UCXX", "thread"), ("UCXX, blocking", "blocking")];

pub(super) fn rows() -> Vec<Runs> {
    let mut rows = Vec::new();
    for (transport, target) in [("shm", 2.0), ("tcp", 1.5)] {
        let row = Runs::of(format!("python/{transport}/asyncio_round_trip"), Unit::MICROS);
        let ours = format!("asyncio_peers.py rucx {transport}");
        let row = script(row.target(Times(target)), (OURS, Ours), Peer::Ucxx, ours);
        rows.push(UCXX_MODES.into_iter().fold(row, |row, (label, mode)| {
            let theirs = format!("asyncio_peers.py ucxx {transport} --progress={mode}");
            script(row, (label, Role::Peer), Peer::Ucxx, theirs)
        }));
    }
    for (test, _, on_one_host, over_tcp) in TESTS {
        for (transport, flag, target) in [("shm", "", on_one_host), ("tcp", " --tcp", over_tcp)] {
            let row = Runs::of(format!("python/{transport}/xfer_{test}"), Unit::MICROS);
            let row = row.target(Times((100.0 * KEPT_FROM_RUST * target).round() / 100.0));
            let row =
                script(row, (OURS, Ours), Peer::Xfer, format!("xfer_peers.py rucx {test}{flag}"));
            rows.push(script(
                row,
                NIXL,
                Peer::Xfer,
                format!("xfer_peers.py nixl {test} --prepared{flag}"),
            ));
        }
    }
    rows
}

/// Adds a script as a contender. One of ours can import the package.
fn script(row: Runs, who: (&'static str, Role), peer: Peer, line: String) -> Runs {
    row.script(who, peer, line, ("PYTHONPATH", programs::python_package))
}
