//! How uct and ucp scale to many peers and deep queues, and how soon they notice a dead peer.

use crate::bench::row::Role::{Limit, Ours};
use crate::bench::row::Target::{AtMost, Times};
use crate::bench::row::{OURS, Runs, Unit};

const NANOS: Unit = Unit::cost("ns", "ns");

pub(super) fn rows() -> Vec<Runs> {
    let mut rows = vec![
        Runs::of("uct/shm/progress/256_idle_peers", NANOS)
            .probe(OURS, Ours, "idle-progress 256")
            .probe("one peer", Limit, "idle-progress 1")
            .target(Times(0.5)),
    ];
    rows.extend(["posted", "unexpected"].map(|queue| {
        Runs::of(format!("ucp/shm/match/100000_{queue}"), NANOS)
            .probe(OURS, Ours, format!("matching {queue} 100000"))
            .probe("at depth 10", Limit, format!("matching {queue} 10"))
            .target(Times(1.0 / 3.0))
    }));
    for (transport, kib) in [("shm", 64.0), ("tcp", 16.0)] {
        rows.extend([
            Runs::of(format!("uct/{transport}/killed_peer"), Unit::cost("ms", "worst_ms"))
                .probe(OURS, Ours, format!("killed-peer {transport}"))
                .target(AtMost(100.0))
                .seldom(),
            Runs::of(format!("ucp/{transport}/idle_endpoint"), Unit::cost("KiB", "kib"))
                .probe(OURS, Ours, format!("idle-endpoint {transport}"))
                .target(AtMost(kib))
                .seldom(),
        ]);
    }
    rows
}
